"""How often FQE's 95% interval holds the true value, and how wide it is. The logs come without propensities."""

import warnings

import numpy as np
from common import Results
from judged_tasks import STUDIES

from sb3_npg import FQE, DivergenceError

SEEDS = range(401, 411)


def truth(study: str, target: str) -> float:
    np.random.seed(0)
    return STUDIES[study].value(STUDIES[study].targets()[target])


def run(name: str, target: str, policy: str, seed: int) -> list[float] | None:
    """None if the fit diverged, so that there is no interval."""
    study = STUDIES[name]
    np.random.seed(seed)
    data = study.logs(study.logging, seed).replace(propensities=None)
    try:
        return list(FQE(policy, None, data, study.targets()[target], gamma=study.gamma, seed=seed).learn().estimate())
    except DivergenceError:
        return None


def show(results: Results, cells: list[tuple[str, str, str]]) -> None:
    covered: dict[str, list[bool]] = {}
    widths: dict[str, list[float]] = {}
    for name, target, policy in cells:
        true, runs = results.rows.get(f"truth {name}, {target}"), results.starting(f"{name}, {target}, {policy}")
        if true is None or not any(runs):
            continue
        values, lows, highs, _ = np.array([found for found in runs if found]).T
        slack = 1e-3 * abs(true)  # the results file keeps four digits
        holds = (lows - slack <= true) & (true <= highs + slack)
        width = np.median(highs - lows) / max(2 * 1.96 * values.std(ddof=1), slack)
        covered.setdefault(policy, []).extend(holds)
        if target not in STUDIES[name].unsupported:
            widths.setdefault(policy, []).append(width)
        print(
            f"{name}, {target}, {policy}: covers {holds.sum()} of {len(holds)} ({len(runs) - len(holds)} diverged), "
            f"width {width:.1f} times the spread; truth {true:.4g}, mean {values.mean():.4g} +- {values.std():.2g}"
        )
    for policy, holds in covered.items():
        print(f"{policy}: covers {np.mean(holds):.0%} of {len(holds)}, median width {np.median(widths[policy]):.2f}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    results = Results("intervals", __doc__)
    pairs = [(name, target) for name, study in STUDIES.items() for target in study.targets()]
    cells = [(name, target, policy) for name, target in pairs for policy in STUDIES[name].classes]
    results.measure_all(truth, {"truth " + ", ".join(pair): pair for pair in pairs})
    results.measure_all(run, {f"{', '.join(cell)}, seed {seed}": (*cell, seed) for seed in SEEDS for cell in cells})
    show(results, cells)
