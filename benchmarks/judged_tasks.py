"""Logs, policies to judge from them, and those policies' true discounted values."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from logged_tasks import TASKS, OneStep, Policy, Sepsis, balance, cross_the_lake, draw, land, with_noise
from stable_baselines3.common.env_util import make_vec_env

from sb3_npg import Transitions
from sb3_npg.tabular import TabularMDP, evaluate, policy_iteration


class Study(NamedTuple):
    logs: Callable[[Policy, int], Transitions]
    value: Callable[[Policy], float]
    gamma: float
    logging: Policy
    supported: dict[str, Policy]  # besides the logging policy itself
    unsupported: dict[str, Policy]
    classes: tuple[str, ...]

    def targets(self) -> dict[str, Policy]:
        return {"logging": self.logging, **self.supported, **self.unsupported}


@dataclass(frozen=True)
class Clinic:
    """A marker rises by itself, and a dose lowers it. Both cost, and a high marker may end the treatment."""

    has_amounts: bool  # any dose from 0 to 2, or else 0, 1 or 2
    n_steps: int
    n_episodes: int
    GAMMA = 0.9

    def _run(self, policy: Policy, n_episodes: int, n_steps: int, seed: int) -> list[np.ndarray]:
        rng, steps = np.random.default_rng(seed), []
        states = rng.normal([140, 60, 0], [15, 12, 1], (n_episodes, 3)).astype(np.float32)  # marker, age, noise
        is_alive = np.ones(n_episodes, bool)
        for _ in range(n_steps):
            actions = policy(states).clip(0, 2) if self.has_amounts else draw(policy(states), rng)
            doses, following = actions.reshape(-1), states.copy()
            response = 8 + 4 * np.tanh((states[:, 1] - 60) / 12)
            following[:, 0] += 0.2 * (170 - states[:, 0]) - response * doses + 4 * rng.standard_normal(n_episodes)
            following[:, 2] = rng.standard_normal(n_episodes)
            ends = rng.random(n_episodes) < 0.02 + 0.2 * (following[:, 0] > 160)
            rewards = -np.abs(following[:, 0] - 125) / 15 - 0.2 * doses**2 - 0.3 * rng.exponential(size=n_episodes)
            steps.append((states, actions, rewards, following, ends | (n_steps == 1), is_alive))
            states, is_alive = following, is_alive & ~ends
        return [np.stack(column, axis=1) for column in zip(*steps, strict=True)]

    def logs(self, policy: Policy, seed: int) -> Transitions:
        *columns, is_alive = self._run(policy, self.n_episodes, self.n_steps, seed)
        space = spaces.Box(0, 2, (1,)) if self.has_amounts else spaces.Discrete(3)
        return Transitions(*(column[is_alive] for column in columns), action_space=space)

    def value(self, policy: Policy) -> float:
        n_steps = 1 if self.n_steps == 1 else 80
        _, _, rewards, _, _, is_alive = self._run(policy, 40_000 if n_steps > 1 else 10**6, n_steps, seed=10**6)
        return float(((rewards * is_alive) @ self.GAMMA ** np.arange(n_steps)).mean())


def dose(slope: float, base: float, spread: float) -> Policy:
    def policy(states: np.ndarray) -> np.ndarray:
        return (base + slope * np.tanh((states[:, :1] - 135) / 15) + spread * np.random.randn(len(states), 1)).clip(
            0, 2
        )

    return policy


def by_threshold(first: float, second: float) -> Policy:
    return lambda states: np.eye(3)[np.digitize(states[:, 0], [first, second])]


def simulated(env_id: str, n_rows: int, n_episodes: int) -> tuple[Callable[..., Any], Callable[..., Any], float]:
    def logs(policy: Policy, seed: int) -> Transitions:
        return Transitions.collect(make_vec_env(env_id, 4), n_rows, policy, seed=100 * seed)

    def value(policy: Policy) -> float:
        """With no time limit, as FQE defines it."""
        rng, envs = np.random.default_rng(0), [gym.make(env_id).unwrapped for _ in range(n_episodes)]
        live, total = {env: env.reset(seed=10**6 + index)[0] for index, env in enumerate(envs)}, 0.0
        for step in range(800):
            for env, action in zip(list(live), draw(policy(np.array(list(live.values()))), rng), strict=True):
                live[env], reward, terminated, _, _ = env.step(int(action))
                total += 0.99**step * float(reward)
                if terminated:
                    del live[env]
            if not live:
                break
        return total / n_episodes

    return logs, value, 0.99


def _cartpole_value(policy: Policy) -> float:
    """Its estimates are precise, so the truth needs more episodes than single envs can give."""
    rng, n_episodes = np.random.default_rng(0), 100_000
    envs = gym.make_vec("CartPole-v1", n_episodes, "vector_entry_point", max_episode_steps=10**6)
    observations, is_alive, total = envs.reset(seed=10**6)[0], np.ones(n_episodes, bool), 0.0
    for step in range(1000):
        observations, _, terminated, _, _ = envs.step(draw(policy(observations), rng))
        total += 0.99**step * is_alive.mean()
        is_alive &= ~terminated
        if not is_alive.any():
            break
    return total


@cache
def _lake() -> TabularMDP:
    return TabularMDP.from_env(gym.make("FrozenLake8x8-v1"), gamma=0.99)


def _lake_value(policy: Policy) -> float:
    states = np.minimum(np.arange(_lake().n_states), 63)
    return evaluate(_lake(), policy(states)).value


@cache
def _best_treatment() -> np.ndarray:
    return policy_iteration(Sepsis.mdp()).policy


def _best_offer(traits: np.ndarray) -> np.ndarray:
    return np.eye(4)[OneStep.means(traits).argmax(axis=1)]


def _of(task: Any, gamma: float) -> tuple[Callable[..., Any], Callable[..., Any], float]:
    return task.logs, task.value, gamma


SMOOTH = ("LinearPolicy", "TreePolicy", "MlpPolicy")
TABLE = ("TabularPolicy",)
_offers, _sepsis, _clinic = OneStep(4000), Sepsis(5000), partial(Clinic, n_steps=30, n_episodes=400)
_amounts = (
    dose(0.4, 0.7, 0.2),
    {"more": dose(0.4, 0.85, 0.1), "less": dose(0.3, 0.55, 0)},
    {"bolder": dose(0.4, 1.3, 0), "far": dose(-0.5, 1.5, 0)},
)
STUDIES = {
    "offers": Study(
        *_of(_offers, 0.99), _offers.expert, {"best": _best_offer, "random": with_noise(_best_offer, 1)}, {}, SMOOTH
    ),
    "one dose": Study(*_of(Clinic(True, 1, 3000), 0.9), *_amounts, SMOOTH),
    "doses": Study(*_of(_clinic(True), 0.9), *_amounts, SMOOTH),
    "pills": Study(
        *_of(_clinic(False), 0.9),
        with_noise(by_threshold(135, 160), 0.3),
        {"earlier": with_noise(by_threshold(120, 145), 0.1), "later": by_threshold(145, 165)},
        {},
        SMOOTH,
    ),
    "strict pills": Study(
        *_of(_clinic(False), 0.9),
        by_threshold(135, 160),
        {},
        {"earlier": by_threshold(128, 150), "none": by_threshold(900, 999)},
        SMOOTH,
    ),
    "CartPole": Study(
        simulated("CartPole-v1", 10_000, 0)[0],
        _cartpole_value,
        0.99,
        with_noise(balance, 0.7),
        {"steadier": with_noise(balance, 0.55), "random": with_noise(balance, 1), "expert": balance},
        {},
        SMOOTH,
    ),
    "LunarLander": Study(
        *simulated("LunarLander-v3", 20_000, 1000), with_noise(land, 0.2), {"expert": land}, {}, ("MlpPolicy",)
    ),
    "FrozenLake8x8": Study(
        TASKS["FrozenLake8x8"].logs,
        _lake_value,
        0.99,
        with_noise(cross_the_lake, 0.2),
        {"expert": cross_the_lake, "noisier": with_noise(cross_the_lake, 0.4)},
        {"down": lambda states: np.eye(4)[np.ones(len(states), int)]},
        TABLE,
    ),
    "Sepsis": Study(
        *_of(_sepsis, 0.99),
        _sepsis.expert,
        {},
        {"best": lambda states: _best_treatment()[states], "random": with_noise(_sepsis.expert, 1)},
        TABLE,
    ),
}
