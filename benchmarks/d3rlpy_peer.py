"""Run by other scripts in d3rlpy's own environment: from ./data.npz to (seconds, return) in ./curve.json."""

import json
import sys
import time
from functools import partial
from pathlib import Path

import d3rlpy
import gymnasium as gym
import numpy as np
import torch

EVERY = 100
EVALUATED_AFTER = (100, 200, 300, 500, 700, 1000, 1500, 2000, 3000, 4000, 6000, 8000, 10_000)  # updates
BOX_EVALUATED_AFTER = (100, 200, 3000, 6000, 9000, 12_000)
# Its defaults are for Atari: they copy the target network every 8,000 updates, and do not scale the observations.
FOR_SMALL_TASKS = {
    "learning_rate": 1e-3,
    "batch_size": 128,
    "target_update_interval": 200,
    "observation_scaler": d3rlpy.preprocessing.StandardObservationScaler(),
}
# The papers take a million updates. For far fewer, a higher rate and quicker targets do better.
FOR_FEW_UPDATES = {
    "actor_learning_rate": 1e-3,
    "critic_learning_rate": 1e-3,
    "tau": 0.02,
    "observation_scaler": d3rlpy.preprocessing.StandardObservationScaler(),
}
PEERS = {
    "CQL": partial(d3rlpy.algos.DiscreteCQLConfig, **FOR_SMALL_TASKS),
    # The default beta of 0.5 flattens its clone of the logs, and it then crashes the lander. The paper's is 0.01.
    "BCQ": partial(d3rlpy.algos.DiscreteBCQConfig, beta=0.01, **FOR_SMALL_TASKS),
    "TD3+BC": partial(d3rlpy.algos.TD3PlusBCConfig, **FOR_FEW_UPDATES),
    "IQL": partial(
        d3rlpy.algos.IQLConfig,
        reward_scaler=d3rlpy.preprocessing.ReturnBasedRewardScaler(multiplier=1000.0),
        **FOR_FEW_UPDATES,
    ),
}


def evaluate(model: d3rlpy.algos.QLearningAlgoBase, env_id: str, n_episodes: int) -> float:
    """On the same episodes as `Simulated.value`."""
    envs = [gym.make(env_id) for _ in range(n_episodes)]
    live = {env: env.reset(seed=10**6 + index)[0] for index, env in enumerate(envs)}
    total = 0.0
    while live:
        for env, action in zip(list(live), model.predict(np.array(list(live.values()))), strict=True):
            live[env], reward, terminated, truncated, _ = env.step(action if action.ndim else int(action))
            total += float(reward)
            if terminated or truncated:
                del live[env]
    return total / n_episodes


name, env_id, n_episodes, seed = sys.argv[1:]
torch.set_num_threads(1)
d3rlpy.seed(int(seed))
data = np.load("data.npz")
dataset = d3rlpy.dataset.MDPDataset(
    *(data[name] for name in ("observations", "actions", "rewards", "terminated", "truncated"))
)
model, curve, excluded = PEERS[name]().create(), [], time.process_time()
marks = EVALUATED_AFTER if data["actions"].ndim == 1 else BOX_EVALUATED_AFTER
quiet = {"show_progress": False, "logger_adapter": d3rlpy.logging.NoopAdapterFactory()}
for epoch, _ in model.fitter(dataset, marks[-1], EVERY, **quiet):
    if epoch * EVERY in marks:
        now = time.process_time()
        curve.append((now - excluded, evaluate(model, env_id, int(n_episodes))))
        excluded += time.process_time() - now
# The first span also pays for lazy imports, which our side does not count: charge it as much as the second.
start_up = 2 * curve[0][0] - curve[1][0]
Path("curve.json").write_text(json.dumps([(seconds - start_up, value) for seconds, value in curve]))
