"""The shipped classic-control and Box2D configs, beside the Zoo's own for TRPO. Each runs for its own length."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from common import Results

from sb3_npg.zoo.jobs import Job
from sb3_npg.zoo.sweep import run_all

ENVS = (
    "CartPole-v1",
    "Acrobot-v1",
    "Pendulum-v1",
    "MountainCar-v0",
    "MountainCarContinuous-v0",
    "LunarLander-v3",
    "LunarLanderContinuous-v3",
    "BipedalWalker-v3",
)
ALGOS = ("trpo", "npg", "npg_trpo")
SEEDS = (101, 102, 103)


def job_of(algo: str, env: str, seed: int) -> Job:
    return Job(algo, env, seed, ("--eval-freq", "-1", "--verbose", "0"), clock="cpu")


def measure(job: Job) -> Any:
    return json.loads((run_all([job], Path("logs/configs"), workers=1)[job] / "result.json").read_text())


if __name__ == "__main__":
    results = Results("configs", __doc__)
    for seed in SEEDS:
        for env in ENVS:
            for algo in ALGOS:
                results.measure(f"{env} {algo} seed {seed}", measure, job_of(algo, env, seed))
    for env in ENVS:
        for algo in ALGOS:
            if runs := results.starting(f"{env} {algo} "):
                scores, seconds = ([run[name] for run in runs] for name in ("score", "seconds"))
                print(f"{env} {algo}: {np.mean(scores):.1f} in {np.mean(seconds):.1f} s, from {scores}")
