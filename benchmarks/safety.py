"""FQI and FPI on logs of every quality: their true value, by default and with conservatism=0, beside the logs'."""

import warnings
from functools import cache

import numpy as np
from common import Results, clock
from logged_tasks import TASKS, with_noise

from sb3_npg import FPI, FQI, DivergenceError, Transitions

FOR_BOXES = ("MlpPolicy", "TreePolicy", "BoostedPolicy", "LinearPolicy")
FOR_STATES = ("TabularPolicy", *FOR_BOXES)
# For each task: the logs' shares of random actions, and the function classes. FPI runs with the first of them.
CASES = {
    "LunarLander": ((0.05, 0.3, 1), FOR_BOXES),
    "CartPole": ((0, 0.5, 1), FOR_BOXES),
    "one-step": ((0, 1), FOR_BOXES),
    "Sepsis-5k": ((0,), ("TabularPolicy", "MlpPolicy")),
    "Sepsis-50k": ((0,), ("TabularPolicy",)),
    "Acrobot": ((0, 0.5, 1), FOR_BOXES),
    "FrozenLake8x8": ((0, 0.3, 1), FOR_STATES),
}
ALGORITHMS = {"FQI": FQI, "FPI": FPI}
SEEDS = (301, 302, 303)
LINEAR_SEEDS = (311, 312, 313)  # the others informed its default
SAFE_LOSS = 0.05  # of the distance between the random and the best policy


@cache
def logged_value(task: str, randomness: float) -> float:
    return TASKS[task].value(with_noise(TASKS[task].expert, randomness))


@cache
def distance(task: str) -> float:
    return TASKS[task].best() - logged_value(task, 1)


@cache
def logs(task: str, randomness: float, seed: int) -> Transitions:
    """Without propensities, as most logs come."""
    return TASKS[task].logs(with_noise(TASKS[task].expert, randomness), seed).replace(propensities=None)


def case(algorithm: str, task: str, randomness: float, policy: str, seed: int) -> dict[str, float | None]:
    """A value is None if the fit diverged."""
    found: dict[str, float | None] = {"logs": logged_value(task, randomness), "distance": distance(task)}
    data = logs(task, randomness, seed)
    for name, conservatism in (("default", None), ("textbook", 0)):
        start = clock()
        try:
            model = ALGORITHMS[algorithm](policy, None, data, conservatism=conservatism, seed=seed).learn()
        except DivergenceError:
            found[name] = None
            continue
        found[f"{name} seconds"] = clock() - start
        found[name] = TASKS[task].value(model.action_probabilities)
    return found


def gain(row: dict[str, float], name: str) -> float:
    return -np.inf if row[name] is None else (row[name] - row["logs"]) / row["distance"]


def show(rows: dict[str, dict[str, float]]) -> None:
    for name in ("default", "textbook"):
        gains = {key: gain(row, name) for key, row in rows.items()}
        worst = min(gains, key=gains.__getitem__)
        n_safe = sum(value >= -SAFE_LOSS for value in gains.values())
        print(f"{name}: safe in {n_safe} of {len(rows)}. The worst gain is {gains[worst]:.2f}, in {worst}")
    helped = [row for row in rows.values() if gain(row, "textbook") > 0]
    kept = [min(gain(row, "default"), gain(row, "textbook")) for row in helped]
    share = sum(kept) / sum(gain(row, "textbook") for row in helped)
    print(f"In the {len(helped)} cases where the textbook beats the logs, the default keeps {share:.0%} of its gain")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    results = Results("safety", __doc__)
    cases = {
        f"{algorithm} {task} {share} {policy} seed {seed}": (algorithm, task, share, policy, seed)
        for seeds in zip(SEEDS, LINEAR_SEEDS, strict=True)
        for task, (shares, policies) in CASES.items()
        for share in shares
        for algorithm in ALGORITHMS
        for policy in (policies if algorithm == "FQI" else policies[:1])
        for seed in [seeds[policy == "LinearPolicy"]]
    }
    results.measure_all(case, cases)
    for algorithm in ALGORITHMS:
        print(algorithm)
        show({name: row for name, row in results.rows.items() if name.startswith(algorithm)})
