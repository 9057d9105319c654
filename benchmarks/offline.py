"""FQI and FQE on stored data."""

import tempfile
from typing import Any

import gymnasium as gym
import numpy as np
from common import Results, clock
from sklearn.ensemble import ExtraTreesRegressor
from stable_baselines3.common.env_util import make_vec_env

from sb3_npg import FQE, FQI, NPG, Transitions
from sb3_npg.envs.car_on_hill import GAMMA, score


def hill_data(seed: int) -> Transitions:
    data = Transitions.collect("CarOnHill-v0", 75_000, seed=seed)
    return data[: data.episode_starts[1000]]


def our_trees(seed: int) -> dict[str, float]:
    data, start = hill_data(seed), clock()
    model = FQI("TreePolicy", None, data, gamma=GAMMA, seed=seed).learn()
    return {"seconds": clock() - start, "score": score(lambda observations: model.predict(observations)[0])}


def textbook_trees(seed: int) -> dict[str, float]:
    data, start = hill_data(seed), clock()
    targets, forests = (
        data.rewards,
        [ExtraTreesRegressor(50, random_state=np.random.RandomState(seed)) for _ in range(2)],
    )

    def q(observations: np.ndarray) -> np.ndarray:
        return np.column_stack([forest.predict(observations) for forest in forests])

    for _ in range(20):
        for action, forest in enumerate(forests):
            forest.fit(data.observations[data.actions == action], targets[data.actions == action])
        targets = data.rewards + GAMMA * ~data.terminated * q(data.next_observations).max(axis=1)
    return {"seconds": clock() - start, "score": score(lambda observations: q(observations).argmax(axis=1))}


def pendulum_ranking(seed: int) -> dict[str, list[float]]:
    """Five stages of one NPG run, judged from their pooled logs. The truth is the mean discounted return."""
    model, policies = NPG("MlpPolicy", make_vec_env("Pendulum-v1", 8), target_kl=0.02, seed=seed), []

    def discounted(policy: Any) -> float:
        return float(
            (
                Transitions.collect(make_vec_env("Pendulum-v1", 100), 20_000, policy, 0).rewards.reshape(100, 200)
                @ 0.99 ** np.arange(200)
            ).mean()
        )

    for goal in (-np.inf, -450, -370, -280, -190):
        while (truth := discounted(model)) < goal:
            model.learn(1024, reset_num_timesteps=False)
        with tempfile.TemporaryFile() as file:
            model.save(file)
            policies.append((truth, NPG.load(file)))
    logs = Transitions.concatenate(
        [Transitions.collect(make_vec_env("Pendulum-v1", 10), 10_000, policy, seed) for _, policy in policies]
    )
    estimates = [FQE("MlpPolicy", None, logs, policy, seed=seed).learn().estimate() for _, policy in policies]
    return {
        "truth": [truth for truth, _ in policies],
        "estimates": [found.value for found in estimates],
        "errors": [found.standard_error for found in estimates],
    }


if __name__ == "__main__":
    gym.logger.min_level = gym.logger.ERROR
    results = Results("offline", __doc__)
    for seed in (101, 102, 103):
        results.measure(f"hill ours seed {seed}", our_trees, seed)
        results.measure(f"hill textbook seed {seed}", textbook_trees, seed)
        results.measure(f"pendulum FQE seed {seed}", pendulum_ranking, seed)
