"""Whole `learn` calls with WorkerVecEnv, beside SB3's vector envs and envpool. It uses wall time: run it alone.

A virtual machine's speed drifts from second to second, so the sides take turns, with one short call each.
"""

import gc
import multiprocessing
import os
import time
from collections import Counter
from multiprocessing.connection import Connection
from typing import Any

import gymnasium as gym
import numpy as np
from common import Results
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_npg import TRPO, WorkerVecEnv

CORES = os.process_cpu_count()
N_ENVS = {"HalfCheetah-v5": max(8, CORES), "Hopper-v5": max(8, CORES), "Ant-v5": max(8, CORES), "CartPole-v1": 64}
TURNS = 12
TURN_STEPS = 8192  # so each side learns for about as long as `learn()` does by default
PROJECTED_CORES = (16, 256)


class Phases(KVWriter):
    """Adds up the seconds that the log gives for each phase."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()

    def write(self, values: dict[str, Any], excluded: Any, step: int = 0) -> None:
        self.seconds["critic"] += values.get("time/critic", 0)


class Run:
    """Default TRPO on one vector env."""

    def __init__(self, env: Any) -> None:
        self.model = TRPO("MlpPolicy", env, seed=0).learn(1)  # a first update, for caches and lazy imports
        self.phases = Phases()
        self.model.set_logger(Logger(None, [self.phases]))
        collect = self.model._collect

        def timed_collect(*arguments: Any, **keywords: Any) -> Any:
            start = time.perf_counter()
            rollout = collect(*arguments, **keywords)
            self.phases.seconds["stepping"] += time.perf_counter() - start
            return rollout

        self.model._collect = timed_collect

    def seconds_a_step(self, n_steps: int = TURN_STEPS) -> float:
        first, start = self.model.num_timesteps, time.perf_counter()
        self.model.learn(n_steps, reset_num_timesteps=False)
        seconds = time.perf_counter() - start
        self.phases.seconds["all"] += seconds
        return seconds / (self.model.num_timesteps - first)

    def close(self) -> None:
        self.model.env.close()


class SeparateRuns:
    """A run of its own on each core. They share nothing, so their gain is all that the machine has to give."""

    def __init__(self, task: str) -> None:
        context = multiprocessing.get_context("fork")
        self.pipes = []
        for _ in range(CORES):
            ours, theirs = context.Pipe()
            context.Process(target=self.serve, args=(task, theirs), daemon=True).start()
            self.pipes.append(ours)
        for pipe in self.pipes:
            pipe.recv()

    @staticmethod
    def serve(task: str, pipe: Connection) -> None:
        run = Run(make_vec_env(task, N_ENVS[task]))
        pipe.send("ready")
        while pipe.recv() == "learn":
            pipe.send(run.seconds_a_step())

    def seconds_a_step(self) -> float:
        for pipe in self.pipes:
            pipe.send("learn")
        return max(pipe.recv() for pipe in self.pipes) / CORES

    def close(self) -> None:
        for pipe in self.pipes:
            pipe.send("stop")


def sides(task: str) -> dict[str, Any]:
    gc.collect()  # a forked process would crash in freeing the last task's envpool
    n_envs = N_ENVS[task]
    found = {
        "separate runs": SeparateRuns(task),
        "Dummy": Run(make_vec_env(task, n_envs)),
        "Worker": Run(make_vec_env(task, n_envs, vec_env_cls=WorkerVecEnv)),
    }
    if task != "CartPole-v1":
        import envpool

        forking = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
        found["Subproc"] = Run(make_vec_env(task, n_envs, **forking))
        found["envpool"] = Run(envpool.make_gymnasium(task, num_envs=n_envs, seed=0))
    return found


def compare(task: str) -> dict[str, Any]:
    runs = sides(task)
    turns = np.array([[run.seconds_a_step() for run in runs.values()] for _ in range(TURNS)])
    seconds = dict(zip(runs, turns.T, strict=True))
    found: dict[str, Any] = {"steps_a_second": 1 / seconds["Dummy"].mean()}
    for side in runs.keys() - {"Dummy"}:
        found[side] = {
            "gain": seconds["Dummy"].sum() / seconds[side].sum(),
            "gain_in_fastest_turns": seconds["Dummy"].min() / seconds[side].min(),  # when least disturbed
        }
    found |= shares(runs["Dummy"].phases.seconds) | traffic(runs["Worker"].model)
    for run in runs.values():
        run.close()
    return found


def shares(seconds: Counter[str]) -> dict[str, Any]:
    """Amdahl's law, from a run in one process. The critic's fit overlaps the rollout, and messages count as free."""
    stepping, critic = seconds["stepping"] / seconds["all"], seconds["critic"] / seconds["all"]
    serial = 1 - stepping - critic
    gains = {n_cores: 1 / (serial + max(stepping / n_cores, critic)) for n_cores in PROJECTED_CORES}
    return {"serial_share": serial, "projected_gain": gains}


def traffic(model: TRPO) -> dict[str, float]:
    pool = model.env.pool
    return {
        "bytes_to_a_worker_a_rollout": pool.bytes_sent / len(pool.workers) / model._n_updates,
        "bytes_back_a_step": pool.bytes_received / model.num_timesteps,
    }


class Waiting(gym.Wrapper):
    """As an env behind a socket does."""

    def step(self, action: Any) -> Any:
        time.sleep(0.005)
        return super().step(action)


def waiting_run(n_workers: int, n_steps: int) -> dict[str, float]:
    keywords = {"vec_env_cls": WorkerVecEnv, "vec_env_kwargs": {"n_workers": n_workers}, "wrapper_class": Waiting}
    run = Run(make_vec_env("CartPole-v1", 32, **keywords))
    found = {"steps_a_second": 1 / run.seconds_a_step(n_steps)}
    run.close()
    return found


if __name__ == "__main__":
    results = Results("workers", __doc__)
    for task in N_ENVS:
        results.measure(f"{CORES} cores {task}", compare, task)
    # One worker spends over 99% of its time in the env, so a longer run would not change its rate.
    results.measure(f"{CORES} cores waiting, 1 worker", waiting_run, 1, 2048)
    results.measure(f"{CORES} cores waiting, 32 workers", waiting_run, 32, TURNS * TURN_STEPS)
