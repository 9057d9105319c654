"""Seconds to a return: CPI and growing-batch FQI on their defaults, beside PPO and DQN on their Zoo settings."""

import io
from typing import Any

import numpy as np
from common import Results, clock, time_to_return, zoo_model

from sb3_npg import CPI, FQI

TASKS = {
    "CartPole-v1": (475, 100_000, 2000),
    "Acrobot-v1": (-100, 200_000, 4000),
}  # goal, most steps, steps between evaluations


def race(name: str, env: str, seed: int) -> dict[str, Any]:
    goal, limit, every = TASKS[env]
    model, limit = (
        ({"cpi": CPI, "fqi": FQI}[name]("MlpPolicy", env, seed=seed), limit)
        if name in ("cpi", "fqi")
        else zoo_model(name, env, seed)
    )
    return time_to_return(model, env, goal, 50_000 if name == "fqi" else limit, every)


def growth() -> dict[str, Any]:
    """CPI's speed and file size after 100 and after 1,000 iterations."""
    model, found = CPI("MlpPolicy", "Acrobot-v1", n_steps=256, seed=101), {}
    for iterations in (100, 1000):
        model.learn(256 * (iterations - 50) - model.num_timesteps, reset_num_timesteps=False)
        start, sizes = clock(), []
        for _ in range(50):  # the size cycles as components are added and distilled
            model.learn(256, reset_num_timesteps=False)
            paused = clock()
            model.save(file := io.BytesIO())
            sizes.append(len(file.getvalue()))
            start += clock() - paused
        found[iterations] = {
            "steps_a_second": 50 * 256 / (clock() - start),
            "smallest_bytes": min(sizes),
            "largest_bytes": max(sizes),
        }
    return found


if __name__ == "__main__":
    results = Results("races", __doc__)
    results.measure("cpi growth", growth)
    for env in TASKS:
        for name in ("cpi", "ppo", "dqn", "fqi")[: 4 if env == "CartPole-v1" else 3]:
            runs = [results.measure(f"{env} {name} seed {seed}", race, name, env, seed) for seed in range(101, 106)]
            if all(runs):
                print(f"{env} {name}: median {np.median([run['seconds'] or np.inf for run in runs]):.1f} s")
