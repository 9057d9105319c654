"""How often `assess` is wrong, and how often it finds a clear improvement. The logs come without propensities."""

import warnings

import numpy as np
from common import Results
from intervals import truth
from judged_tasks import STUDIES, simulated
from logged_tasks import land

from sb3_npg import FQI, assess

SEEDS = range(501, 511)
CLEAR_GAIN = 0.05  # of the logs' value


def given(name: str, target: str, seed: int) -> str:
    study = STUDIES[name]
    np.random.seed(seed)
    data = study.logs(study.logging, seed).replace(propensities=None)
    return assess(study.targets()[target], data, gamma=study.gamma, seed=seed, progress_bar=False).verdict


def overfitted(seed: int) -> dict[str, float | str]:
    """Textbook FQI on an expert's LunarLander logs picks actions that the logs never took, and crashes."""
    logs, value, _ = simulated("LunarLander-v3", 30_000, 40)
    train, test = logs(land, seed).replace(propensities=None).split(0.6, seed)
    model = FQI("MlpPolicy", None, train, conservatism=0, seed=seed).learn()
    verdict = assess(model, test, progress_bar=False).verdict
    return {"verdict": verdict, "value": value(model.action_probabilities), "logs": value(land)}


def show(results: Results) -> None:
    worse = [row["verdict"] for row in results.starting("overfitted") if row["value"] < row["logs"]]
    print(f"textbook FQI on LunarLander, where it is worse than the logs: {worse}")
    clear = []
    for name, study in STUDIES.items():
        for target in [*study.supported, *study.unsupported]:
            logged = results.rows[f"truth {name}, logging"]
            gain = (results.rows[f"truth {name}, {target}"] - logged) / abs(logged)
            verdicts = results.starting(f"{name}, {target}, seed")
            print(f"{name}, {target}: gains {gain:+.0%};", {found: verdicts.count(found) for found in set(verdicts)})
            worse += verdicts if gain < 0 else []
            clear += verdicts if gain > CLEAR_GAIN and target in study.supported else []
    print(f'Truly worse: "better" in {worse.count("better")} of {len(worse)}')
    print(f'Supported and clearly better: "better" in {clear.count("better")} of {len(clear)}')


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    results = Results("verdicts", __doc__)
    pairs = [(name, target) for name, study in STUDIES.items() for target in study.targets()]
    results.measure_all(truth, {"truth " + ", ".join(pair): pair for pair in pairs})
    results.measure_all(overfitted, {f"overfitted, seed {seed}": (seed,) for seed in SEEDS})
    cases = [(name, target, seed) for seed in SEEDS for name, target in pairs if target != "logging"]
    results.measure_all(given, {"{}, {}, seed {}".format(*case): case for case in cases})
    show(results)
