"""Steps a second of our TRPO beside sb3-contrib's, with the same env, n_envs, n_steps and network.

Each side runs in a process of its own, for its peak memory. This uses wall time: run it on an idle machine.
"""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import gymnasium as gym
import numpy as np
from common import Results, use_one_thread

ZOO = {"cg_max_steps": 25, "n_critic_updates": 20}  # the Zoo's MuJoCo settings that are not the peer's defaults
# name: (env, n_envs, updates, settings of both sides, settings of the peer)
CASES: dict[str, tuple[str, int, int, dict[str, Any], dict[str, Any]]] = {
    "CartPole-v1": ("CartPole-v1", 1, 8, {"n_steps": 2048}, {}),
    "HalfCheetah-v5": ("HalfCheetah-v5", 2, 6, {"n_steps": 1024}, {**ZOO, "target_kl": 0.04}),
    "Hopper-v5": ("Hopper-v5", 2, 6, {"n_steps": 1024}, ZOO),
    "256x256 network": ("HalfCheetah-v5", 2, 3, {"n_steps": 1024, "policy_kwargs": {"net_arch": [256, 256]}}, ZOO),
    "64 envs": ("CartPole-v1", 64, 3, {"n_steps": 256}, {}),
    "CnnPolicy": ("images", 4, 1, {"n_steps": 128}, {}),
    "64 envs, Gymnasium vector": ("vector", 64, 6, {"n_steps": 128}, {}),
    "64 envs, envpool": ("envpool", 64, 6, {"n_steps": 128}, {}),
}


class Images(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8), gym.spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action: int) -> Any:
        return self.np_random.integers(256, size=(4, 84, 84), dtype=np.uint8), float(action), False, False, {}


def make_env(name: str, n_envs: int) -> Any:
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    from sb3_npg.data.vector import VectorAdapter

    if name == "vector":
        return VectorAdapter(gym.make_vec("CartPole-v1", n_envs))
    if name == "envpool":
        import envpool

        return VectorAdapter(envpool.make_gymnasium("CartPole-v1", num_envs=n_envs, num_threads=1, seed=0))
    env = make_vec_env(Images if name == "images" else name, n_envs)
    return VecNormalize(env) if name.endswith("-v5") else env


def one_side(case: str, ours: bool, one_thread: bool) -> dict[str, float]:
    library = __import__("sb3_npg" if ours else "sb3_contrib")
    if one_thread:
        use_one_thread()
    name, n_envs, updates, shared, of_peer = CASES[case]
    env, in_env = make_env(name, n_envs), 0.0
    untimed_step = env.step

    def step(actions: Any) -> Any:
        nonlocal in_env
        start = time.perf_counter()
        result = untimed_step(actions)
        in_env += time.perf_counter() - start
        return result

    env.step = step
    model = library.TRPO(
        "CnnPolicy" if name == "images" else "MlpPolicy",
        env,
        seed=0,
        device="cpu",
        **shared,
        **({} if ours else of_peer),
    )
    model.learn(1)  # a first update, for caches and lazy imports
    in_env, start, steps = 0.0, time.perf_counter(), updates * n_envs * model.n_steps
    model.learn(steps, reset_num_timesteps=False)
    total, megabytes = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"steps_a_second": steps / total, "us_outside_env": 1e6 * (total - in_env) / steps, "peak_mb": megabytes}


def compare(case: str, one_thread: bool) -> dict[str, Any]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        ours, peer = (pool.submit(one_side, case, side, one_thread).result() for side in (True, False))
    ratios = {
        "speed": ours["steps_a_second"] / peer["steps_a_second"],
        "outside_env": peer["us_outside_env"] / ours["us_outside_env"],
    }
    return {**ratios, "ours": ours, "peer": peer}


if __name__ == "__main__":
    results = Results("throughput", __doc__, one_thread=False)
    for case in CASES:
        results.measure(f"{case} / one thread", compare, case, True)
    for case in list(CASES)[:3]:
        results.measure(f"{case} / default threads", compare, case, False)
