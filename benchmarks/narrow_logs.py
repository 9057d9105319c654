"""FQI beside d3rlpy's DiscreteCQL and DiscreteBCQ, on logs that rarely explore.

For the d3rlpy rows, set D3RLPY_PYTHON to a Python that has d3rlpy and Box2D.
"""

import json
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
from common import Results, clock
from logged_tasks import TASKS, with_noise

from sb3_npg import FQI, Transitions

ENV_IDS = {"LunarLander": "LunarLander-v3", "CartPole": "CartPole-v1"}
PEERS = ("CQL", "BCQ")
SEEDS = (301, 302, 303)
RANDOMNESS = 0.05
LEVEL_POINTS = 4  # the peer's level is the mean of this many of its last evaluations


@cache
def logs(task: str, seed: int) -> Transitions:
    return TASKS[task].logs(with_noise(TASKS[task].expert, RANDOMNESS), seed)


def ours(task: str, seed: int) -> dict[str, float]:
    data = logs(task, seed)
    start = clock()
    model = FQI("MlpPolicy", None, data, seed=seed).learn()
    return {"seconds": clock() - start, "return": TASKS[task].value(model.action_probabilities)}


def d3rlpy_curve(name: str, data: Transitions, env_id: str, n_episodes: int, seed: int) -> list[tuple[float, float]]:
    script = Path(__file__).with_name("d3rlpy_peer.py").resolve()
    command = [os.environ["D3RLPY_PYTHON"], script, name, env_id, str(n_episodes), str(seed)]
    with tempfile.TemporaryDirectory() as folder:
        data.save(f"{folder}/data.npz")
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        return json.loads(Path(folder, "curve.json").read_text())


def peer(name: str, task: str, seed: int) -> list[tuple[float, float]]:
    return d3rlpy_curve(name, logs(task, seed), ENV_IDS[task], TASKS[task].n_episodes, seed)


def show(results: Results, task: str) -> None:
    for name in PEERS:
        if curves := results.starting(f"{task} {name}"):
            seconds, returns = np.mean(curves, axis=0).T
            level = returns[-LEVEL_POINTS:].mean()
            levelled = seconds[np.argmax(returns >= level)]
            print(f"{task} {name}: {level:.0f} after {seconds[-1]:.0f} s, first reached after {levelled:.1f} s")
    for row in results.starting(f"{task} ours"):
        print(f"{task} ours: {row['return']:.0f} after {row['seconds']:.1f} s")


if __name__ == "__main__":
    results = Results("narrow_logs", __doc__)
    for task in ENV_IDS:
        for seed in SEEDS:
            results.measure(f"{task} ours seed {seed}", ours, task, seed)
            for name in PEERS if "D3RLPY_PYTHON" in os.environ else ():
                results.measure(f"{task} {name} seed {seed}", peer, name, task, seed)
        show(results, task)
