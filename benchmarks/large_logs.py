"""Seconds for `assess` and for `from_dataframe`, as the logs grow."""

import tracemalloc

import numpy as np
import pandas as pd
from common import Results, clock

from sb3_npg import Transitions, assess

EPISODE_ROWS = 50


def assessing(n_rows: int, n_actions: int) -> dict[str, float]:
    """Eight readings, and propensities that must be estimated."""
    rng = np.random.default_rng(0)
    states = rng.standard_normal((n_rows + 1, 8), np.float32)

    def usual(observations: np.ndarray) -> np.ndarray:
        return ((np.tanh(observations[:, 0]) + 1) / 2.001 * n_actions).astype(int)

    actions = np.where(rng.random(n_rows) < 0.5, usual(states[:-1]), rng.integers(n_actions, size=n_rows))
    rewards = (actions == usual(states[:-1])) + states[:-1, 1]
    data = Transitions(states[:-1], actions, rewards, states[1:], rng.random(n_rows) < 1 / EPISODE_ROWS)
    start = clock()
    assess(usual, data, progress_bar=False)
    return {"seconds": clock() - start}


def reading(n_rows: int) -> dict[str, float]:
    """Shuffled rows, with ids, dates, wards, drugs and flags all as text. The peak is what NumPy allocates."""
    rng = np.random.default_rng(0)
    patients, days = np.divmod(rng.permutation(n_rows), EPISODE_ROWS)

    def text(labels: list[str], numbers: np.ndarray) -> pd.Series:
        return pd.Series(labels).take(numbers).reset_index(drop=True)

    columns = {
        "id": text([f"P{number}" for number in range(n_rows // EPISODE_ROWS)], patients),
        "day": text(list(pd.date_range("2024", periods=EPISODE_ROWS).strftime("%Y-%m-%d")), days),
        "ward": text(["ICU", "icu ", "North", "South", "East"], rng.integers(5, size=n_rows)),
        "age": rng.integers(20, 90, n_rows),
        "lactate": np.where(rng.random(n_rows) < 0.1, np.nan, rng.random(n_rows)),
        "drug": text(["aspirin", "heparin", "none"], rng.integers(3, size=n_rows)),
        "r": rng.random(n_rows),
        "ended": text(["no", "Yes"], 1 * (days == EPISODE_ROWS - 1)),
    }
    arguments = pd.DataFrame(columns), ["age", "lactate", "ward"], "drug", "r", "id", "day", "ended"
    tracemalloc.start()
    Transitions.from_dataframe(*arguments)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    start = clock()
    Transitions.from_dataframe(*arguments)
    return {"seconds": clock() - start, "peak_mb": peak / 2**20}


if __name__ == "__main__":
    results = Results("large_logs", __doc__)
    for n_rows in (500_000, 5_000_000):
        results.measure(f"from_dataframe {n_rows} rows", reading, n_rows)
    for n_rows, n_actions in ((10**5, 4), (10**6, 4), (3 * 10**6, 4), (10**5, 40), (10**5, 400)):
        results.measure(f"assess {n_rows} rows {n_actions} actions", assessing, n_rows, n_actions)
