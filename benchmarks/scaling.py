"""How the time and memory of default FQI grow with the rows and with the actions."""

import resource

import numpy as np
import psutil
from common import Results, clock

from sb3_npg import FQI, Transitions

ITERATIONS = 2
SIZES = [(10**6, 4), (10**7, 4), (30_000, 100), (30_000, 1000)]


def logs(policy: str, n_rows: int, n_actions: int) -> Transitions:
    """Four rows in five take an action that depends on the state."""
    rng = np.random.default_rng(0)
    states = rng.random((2, n_rows, 4), np.float32)
    usual = (states[0, :, 0] * n_actions).astype(int) % n_actions
    actions = np.where(rng.random(n_rows) < 0.8, usual, rng.integers(n_actions, size=n_rows))
    rewards = states[0, :, 1] + rng.standard_normal(n_rows, np.float32)
    if policy == "TabularPolicy":
        states = (1000 * states[:, :, 0]).astype(int)
    return Transitions(states[0], actions, rewards, states[1], rng.random(n_rows) < 0.01)


def measure(policy: str, n_rows: int, n_actions: int) -> dict[str, float]:
    """In a process of its own. The time includes the set-up, and the peak is what the fit adds to the data."""
    data = logs(policy, n_rows, n_actions)
    size = sum(value.nbytes for value in vars(data).values() if isinstance(value, np.ndarray))
    before, start = psutil.Process().memory_info().rss, clock()
    FQI(policy, None, data, seed=0).learn(ITERATIONS)
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"seconds": clock() - start, "data_mb": size / 2**20, "added_mb": (peak - before) / 2**20}


if __name__ == "__main__":
    results = Results("scaling", __doc__)
    for policy in ("TabularPolicy", "MlpPolicy", "LinearPolicy", "BoostedPolicy", "TreePolicy"):
        for n_rows, n_actions in SIZES:
            results.measure_all(measure, {f"{policy} {n_rows} rows {n_actions} actions": (policy, n_rows, n_actions)})
