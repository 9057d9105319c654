"""Bare NPG for a million steps on the MuJoCo tasks, and the same with each of its defaults set otherwise in turn."""

from typing import Any

import numpy as np
from common import Results, clock, evaluate
from stable_baselines3.common.env_util import make_vec_env

from sb3_npg import NPG

TASKS = ("HalfCheetah", "Hopper", "Walker2d", "Ant", "Humanoid", "Swimmer")
SEEDS = (401, 402, 403)
# The first four are what one action dimension would get. They are tried on HalfCheetah, which has six.
ABLATIONS: dict[str, dict[str, Any]] = {
    "defaults": {},
    "KL": {"target_kl": lambda remaining: 0.05 / (1 + 15 * (1 - remaining)) ** 0.5},
    "first noise": {"policy_kwargs": {"log_std_init": np.log(0.5)}},
    "log_std_rate": {"log_std_rate": 1.0},
    "gae_lambda": {"gae_lambda": 0.95},
    "fixed rollout": {"n_steps": 128},
}


def train(task: str, n_steps: int, seed: int, settings: dict[str, Any]) -> dict[str, float]:
    model, start = NPG("MlpPolicy", make_vec_env(f"{task}-v5", 8), seed=seed, **settings), clock()
    model.learn(n_steps)
    return {"seconds": clock() - start, "score": evaluate(model, f"{task}-v5", 10)}


if __name__ == "__main__":
    results = Results("long_defaults", __doc__)
    for seed in SEEDS:
        for task in TASKS:
            results.measure(f"1M {task} seed {seed}", train, task, 1_000_000, seed, {})
        for name, settings in ABLATIONS.items():
            results.measure(f"ablation seed {seed} {name}", train, "HalfCheetah", 300_000, seed, settings)
