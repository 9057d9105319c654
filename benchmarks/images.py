"""MinAtar: the seconds that we need for the return that PPO, or DQN, has after four minutes with the same network."""

import warnings
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from common import Results, curve, evaluate, seconds_to, training_return
from minatar.gym import BaseEnv
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

import sb3_npg

GAMES = ("breakout", "space_invaders", "asterix", "freeway", "seaquest")
SEEDS = (401, 402, 403)
PEERS = {"TRPO": "PPO", "CPI": "DQN", "FQI": "DQN"}
PEERS_SECONDS = 240
OUR_SECONDS = 140


class SmallCnn(BaseFeaturesExtractor):
    """The network of MinAtar's paper."""

    def __init__(self, space: gym.spaces.Box) -> None:
        super().__init__(space, features_dim=128)
        self.layers = nn.Sequential(
            nn.Conv2d(space.shape[2], 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(1024, 128), nn.ReLU()
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.layers(images.permute(0, 3, 1, 2))


def make_game(game: str) -> gym.Env:
    return gym.wrappers.TimeLimit(BaseEnv(game, use_minimal_action_set=True), 3000)


def build(side: str, game: str, seed: int) -> Any:
    def envs(n_envs: int) -> Any:
        return make_vec_env(partial(make_game, game), n_envs, seed=seed)

    shared = {"policy_kwargs": {"features_extractor_class": SmallCnn, "net_arch": []}, "seed": seed}
    if side == "PPO":
        settings = {"n_steps": 64, "n_epochs": 4, "batch_size": 256, "ent_coef": 0.01, "learning_rate": 1e-3}
        return PPO("MlpPolicy", envs(32), **settings, **shared)
    if side == "DQN":
        # The paper's settings, with fewer and larger batches and a higher rate, which suit the wall clock.
        settings = {"learning_rate": 5e-4, "batch_size": 64, "train_freq": 1, "target_update_interval": 1000}
        exploring = {"learning_starts": 5000, "exploration_fraction": 1e-3, "exploration_final_eps": 0.05}
        return DQN("MlpPolicy", envs(8), buffer_size=100_000, **settings, **exploring, **shared)
    settings = {"TRPO": {}, "CPI": {"n_steps": 32, "gae_lambda": 0.8}, "FQI": {"double": False}}[side]
    return getattr(sb3_npg, side)("MlpPolicy", envs(32), **settings, **shared)


def run(side: str, game: str, seed: int, goal: float = np.inf) -> list[tuple[float, int, float]]:
    """Policies that explore by themselves are scored by their training return, and the others by 30 greedy episodes."""
    model = build(side, game, seed)
    limit = OUR_SECONDS if side in PEERS else PEERS_SECONDS
    if side in ("DQN", "FQI", "CPI"):
        return curve(model, range(20, limit + 1, 20), lambda: evaluate(model, partial(make_game, game), 30), goal)
    return curve(model, range(5, limit + 1, 5), lambda: training_return(model), goal)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    results = Results("images", __doc__)
    for seed in SEEDS:
        for peer, games in (("PPO", GAMES), ("DQN", GAMES[:2])):
            for game in games:
                results.measure(f"{peer} {game} seed {seed}", run, peer, game, seed)
    for side, peer in PEERS.items():
        for game in GAMES:
            if peers_runs := results.starting(f"{peer} {game} "):
                goal = float(np.mean([points[-1][2] for points in peers_runs]))
                runs = [results.measure(f"{side} {game} seed {seed}", run, side, game, seed, goal) for seed in SEEDS]
                print(f"{side} {game}: seconds to {goal:.1f}", [seconds_to(goal, points) for points in runs if points])
