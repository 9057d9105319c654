"""`assess` on real logs: the samples of the Open Bandit Dataset (Saito, Aihara, Matsutani and Narita 2021).

The random policy is judged from the Thompson-sampling policy's logs. The data, and the estimators that ours are
compared with, come with the `obp` package.
"""

import warnings
from importlib import metadata

import numpy as np
import pandas as pd
from common import Results
from obp.ope import DoublyRobust, InverseProbabilityWeighting, SelfNormalizedInverseProbabilityWeighting
from scipy.stats import binomtest

from sb3_npg import FQE, Transitions, assess

OBSERVATION = ["position", *(f"user_feature_{index}" for index in range(4))]


def logs(policy: str, campaign: str) -> pd.DataFrame:
    return pd.read_csv(
        str(metadata.distribution("obp").locate_file(f"obp/dataset/obd/{policy}/{campaign}/{campaign}.csv"))
    )


def campaign_row(campaign: str) -> dict[str, list[float]]:
    frame = logs("bts", campaign).astype({"position": "category"})
    data = Transitions.from_dataframe(
        frame, OBSERVATION, "item_id", "click", terminated=True, propensity="propensity_score"
    )
    n_items = int(data.action_space.n)

    def uniform(observations: np.ndarray) -> np.ndarray:
        return np.full((len(observations), n_items), 1 / n_items)

    report = assess(uniform, data, progress_bar=False)
    fitted = np.zeros((len(data), n_items, 1))  # the same cross-fitted rewards that `assess` used
    for rows, q_function in FQE("MlpPolicy", None, data, uniform, seed=0).case().folds:
        fitted[rows, :, 0] = q_function.stage(0)[0].evaluate(data.observations[rows]).clip(0, 1)
    inputs = {
        "reward": data.rewards,
        "action": data.actions,
        "pscore": data.propensities,
        "action_dist": uniform(data.observations)[:, :, None],
        "estimated_rewards_by_reg_model": fitted,
    }
    theirs = {
        "importance sampling": InverseProbabilityWeighting(),
        "self-normalised importance sampling": SelfNormalizedInverseProbabilityWeighting(),
        "doubly robust": DoublyRobust(),
    }
    clicks = logs("random", campaign).click
    own_rate = binomtest(int(clicks.sum()), len(clicks))
    differences = [report.estimates[name].value - peer.estimate_policy_value(**inputs) for name, peer in theirs.items()]
    return {
        "its own click rate": [own_rate.statistic, *own_rate.proportion_ci()],
        **{name: list(found[:3]) for name, found in report.estimates.items()},
        "differences from obp": differences,
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    results = Results("open_bandit", __doc__)
    for campaign in ("all", "men", "women"):
        results.measure(campaign, campaign_row, campaign)
