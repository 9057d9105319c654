"""`CnnPolicy` on 4x84x84 images: default TRPO beside PPO with the Zoo's settings for Atari."""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from common import Results, curve, training_return, use_one_thread, zoo_model
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from sb3_npg import TRPO

SEEDS = (401, 402, 403)
GOAL = 0.9
ZOO = {"n_steps": 128, "n_epochs": 4, "batch_size": 256, "learning_rate": 2.5e-4, "clip_range": 0.1, "ent_coef": 0.01}


class Catch(gym.Env):
    """A ball falls through a 7x7 grid, and pays 1 if the paddle is under it. It shows the last four frames."""

    observation_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gym.spaces.Discrete(3)

    def _draw(self) -> np.ndarray:
        self.frames = np.concatenate([self.frames[1:], np.zeros((1, 84, 84), np.uint8)])
        for row, column, shade in ((self.row, self.column, 255), (6, self.paddle, 128)):
            self.frames[-1, 12 * row : 12 * row + 12, 12 * column : 12 * column + 12] = shade
        return self.frames

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.row, self.column, self.paddle = 0, *self.np_random.integers(7, size=2).tolist()
        self.frames = np.zeros((4, 84, 84), np.uint8)
        return self._draw(), {}

    def step(self, action: int) -> Any:
        self.row += 1
        self.paddle = min(max(self.paddle + int(action) - 1, 0), 6)
        has_landed = self.row == 6
        return self._draw(), float(has_landed and self.paddle == self.column), has_landed, False, {}


def catch(side: str, seed: int, device: str) -> dict[str, float]:
    use_one_thread()
    kind, settings = (PPO, ZOO) if side == "PPO" else (TRPO, {})
    model = kind("CnnPolicy", make_vec_env(Catch, 8), seed=seed, device=device, **settings)
    seconds, steps, score = curve(model, range(2, 241, 2), lambda: training_return(model), GOAL)[-1]
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"seconds": seconds, "steps_a_second": steps / seconds, "return": score, "peak_mb": megabytes}


def in_a_new_process(*arguments: Any) -> dict[str, float]:
    """For its own peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(catch, *arguments).result()


def atari(game: str, seed: int) -> list[tuple[float, int, float]]:
    """The shipped config, for a few minutes."""
    model, _ = zoo_model("npg_trpo", game, seed)
    return curve(model, range(30, 121, 30), lambda: training_return(model))


if __name__ == "__main__":
    results = Results("pixels", __doc__)
    for device in ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",):
        for seed in SEEDS:
            for side in ("TRPO", "PPO"):
                results.measure(f"{device} {side} seed {seed}", in_a_new_process, side, seed, device)
    results.measure("Atari Breakout", atari, "BreakoutNoFrameskip-v4", SEEDS[0])
