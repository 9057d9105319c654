"""SBX's SAC and PPO for eight minutes on the MuJoCo tasks. Run it in SBX's own environment, on one core."""

import warnings
from typing import Any

from common import Results, curve, evaluate
from sbx import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

TASKS = ("HalfCheetah", "Hopper", "Walker2d", "Ant", "Humanoid", "Swimmer")
SEEDS = (401, 402, 403)
MARKS = (60, 120, 240, 360, 420, 480)


def build(side: str, task: str, seed: int) -> Any:
    """Both are set up for the wall clock, with eight envs. On Swimmer they have the Zoo's discount."""
    env = make_vec_env(f"{task}-v5", 8, seed=seed)
    gamma = 0.9999 if task == "Swimmer" else 0.99
    if side == "SAC":
        return SAC("MlpPolicy", env, learning_rate=1e-3, tau=0.02, learning_starts=5000, gamma=gamma, seed=seed)
    settings = {"n_steps": 256, "batch_size": 128}
    return PPO("MlpPolicy", VecNormalize(env, gamma=gamma), **settings, gamma=gamma, seed=seed)


def run(side: str, task: str, seed: int) -> list[tuple[float, int, float]]:
    model = build(side, task, seed)
    return curve(model, MARKS, lambda: evaluate(model, f"{task}-v5", 10))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    results = Results("sbx_peer", __doc__)
    for seed in SEEDS:
        for side in ("SAC", "PPO"):
            for task in TASKS:
                results.measure(f"{side} {task} seed {seed}", run, side, task, seed)
