"""Returns with default settings, on seeds that no tuning used."""

from typing import Any

import gymnasium as gym
import numpy as np
import sb3_contrib
from common import Results, evaluate, time_to_return
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.env_util import make_vec_env

from sb3_npg import API, CPI, NPG, TRPO, tabular
from sb3_npg.data.vector import VectorAdapter

SEEDS = range(101, 106)
OTHER_SEEDS = range(201, 206)  # for Pendulum and FrozenLake, whose results on SEEDS informed the defaults


def final_return(seed: int, algorithm: Any, env: str, steps: int, settings: dict[str, Any]) -> float:
    return evaluate(algorithm("MlpPolicy", env, seed=seed, **settings).learn(steps), env)


def share_of_optimum(seed: int, algorithm: Any, steps: int) -> dict[str, float]:
    """By exact evaluation, of the stochastic policy and of its most likely actions."""
    mdp = tabular.TabularMDP.from_env("FrozenLake-v1", gamma=0.99)
    table = algorithm("TabularPolicy", "FrozenLake-v1", seed=seed).learn(steps).action_probabilities(np.arange(16))
    policies = {"stochastic": table, "deterministic": table.argmax(axis=1)}
    return {
        name: tabular.evaluate(mdp, policy).value / tabular.policy_iteration(mdp).value
        for name, policy in policies.items()
    }


class Taxi(ActionMasker):
    def __init__(self) -> None:
        super().__init__(gym.make("Taxi-v4"), lambda env: env.unwrapped.action_mask(env.unwrapped.s))

    def step(self, action: int) -> Any:
        if not self.action_masks()[action]:
            raise RuntimeError("A forbidden action was taken")
        return super().step(action)


def masked_taxi(seed: int, algorithm: Any, steps: int) -> float:
    model = algorithm("MlpPolicy", make_vec_env(Taxi, 8), seed=seed).learn(steps)
    return evaluate_policy(model, make_vec_env(Taxi, 10, seed=10_000), 200)[0]


def on_vector_env(seed: int, algorithm: Any) -> float:
    env = VectorAdapter(gym.make_vec("CartPole-v1", 64))
    return evaluate(algorithm("MlpPolicy", env, n_steps=128, seed=seed).learn(160_000), "CartPole-v1")


def lander(seed: int, algorithm: Any) -> dict[str, Any]:
    model = algorithm("MlpPolicy", "LunarLander-v3", seed=seed)
    return time_to_return(model, "LunarLander-v3", 200, 1_000_000, 50_000, confirm=50)


if __name__ == "__main__":
    results = Results("learning", __doc__)

    def measure(row: str, n_seeds: int, function: Any, *arguments: Any) -> None:
        for seed in (OTHER_SEEDS if "Pendulum" in row or "FrozenLake" in row else SEEDS)[:n_seeds]:
            results.measure(f"{row} seed {seed}", function, seed, *arguments)

    for algorithm in (NPG, TRPO):
        for env, steps, n_seeds in (
            ("CartPole-v1", 100_000, 5),
            ("Pendulum-v1", 300_000, 3),
            ("HalfCheetah-v5", 300_000, 3),
        ):
            measure(f"{algorithm.__name__} {env} {steps}", n_seeds, final_return, algorithm, env, steps, {})
    for algorithm in (CPI, API):
        for oracle in ("regression", "classification"):
            measure(
                f"{algorithm.__name__} {oracle} CartPole-v1 100000",
                5,
                final_return,
                algorithm,
                "CartPole-v1",
                100_000,
                {"oracle": oracle},
            )
        measure(f"{algorithm.__name__} Acrobot-v1 200000", 5, final_return, algorithm, "Acrobot-v1", 200_000, {})
    for algorithm in (NPG, CPI, API):
        measure(f"{algorithm.__name__} FrozenLake-v1 200000", 5, share_of_optimum, algorithm, 200_000)
    for algorithm in (TRPO, CPI):
        measure(f"{algorithm.__name__} masked Taxi-v4 300000", 3, masked_taxi, algorithm, 300_000)
    measure("TRPO vector CartPole 160000", 3, on_vector_env, TRPO)
    measure("peer vector CartPole 160000", 3, on_vector_env, sb3_contrib.TRPO)
    measure("CPI LunarLander-v3", 5, lander, CPI)
