"""Default FPI beside d3rlpy's TD3+BC and IQL, on MuJoCo logs in the manner of D4RL's medium and medium-replay.

For the d3rlpy rows, set D3RLPY_PYTHON to a Python that has d3rlpy and MuJoCo.
"""

import os
from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy as np
from common import Results, clock, evaluate, training_return
from narrow_logs import d3rlpy_curve
from stable_baselines3.common.env_util import make_vec_env

from sb3_npg import FPI, TRPO, Transitions

MEDIUM = {"HalfCheetah": 2500, "Hopper": 1200, "Walker2d": 1500}  # the training return at which TRPO is stopped
ROWS = 100_000
SEEDS = (401, 402, 403)
FOLDER = Path("logs/box_logs")


def record(task: str, seed: int) -> None:
    """The medium logs are of the last policy. The replay has an equal share of rows from each policy on the way."""
    env_id = f"{task}-v5"
    model, policies = TRPO("MlpPolicy", make_vec_env(env_id, 8), stats_window_size=16, seed=seed), []
    while not policies or training_return(model) < MEDIUM[task]:
        policies.append(deepcopy(model.learn(8192, reset_num_timesteps=False).policy))
    replay = [
        Transitions.collect(env_id, ROWS // len(policies), policy, seed + place)
        for place, policy in enumerate(policies)
    ]
    FOLDER.mkdir(parents=True, exist_ok=True)
    Transitions.concatenate(replay).save(FOLDER / f"{task}-replay-{seed}.npz")
    Transitions.collect(env_id, ROWS, model, seed).save(FOLDER / f"{task}-medium-{seed}.npz")


def logs(task: str, kind: str, seed: int) -> Transitions:
    path = FOLDER / f"{task}-{kind}-{seed}.npz"
    if not path.exists():
        record(task, seed)
    return Transitions.load(path)


def ours(task: str, kind: str, seed: int) -> dict[str, float]:
    data = logs(task, kind, seed)
    lengths = np.diff(data.episode_starts, append=len(data))
    is_whole = (lengths == 1000) | data.terminated[data.episode_starts + lengths - 1]
    start = clock()
    model = FPI("MlpPolicy", None, data, seed=seed).learn()
    seconds = clock() - start
    return {
        "seconds": seconds,
        "return": evaluate(model, f"{task}-v5", 10),
        "logs": data.episode_returns[is_whole].mean(),
    }


def peer(name: str, task: str, kind: str, seed: int) -> list[tuple[float, float]]:
    return d3rlpy_curve(name, logs(task, kind, seed), f"{task}-v5", 10, seed)


if __name__ == "__main__":
    results = Results("box_logs", __doc__)
    for seed in SEEDS:
        for name in ("ours", "TD3+BC", "IQL") if "D3RLPY_PYTHON" in os.environ else ("ours",):
            for task in MEDIUM:
                for kind in ("medium", "replay"):
                    run = ours if name == "ours" else partial(peer, name)
                    results.measure(f"{name} seed {seed} {task} {kind}", run, task, kind, seed)
