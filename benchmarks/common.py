"""What the benchmarks share: a results file that fills as they run, a clock, and evaluation."""

import argparse
import json
import multiprocessing
import platform
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

RESULTS = Path(__file__).with_name("results")
LIBRARIES = (
    "stable_baselines3",
    "sb3_contrib",
    "rl_zoo3",
    "torch",
    "numpy",
    "scipy",
    "scikit-learn",
    "gymnasium",
    "mujoco",
)
clock = time.process_time  # with one thread this is wall time on a free core, whatever else the machine does


class Results:
    """Rows by name, in results/<name>.json. A row that is there is not measured again, unless --again is given."""

    def __init__(self, name: str, description: str | None, one_thread: bool = True) -> None:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("only", nargs="*", help="measure only the rows whose names contain one of these")
        parser.add_argument("--again", action="store_true", help="measure rows that the results file already has")
        parser.add_argument("--jobs", type=int, default=1, help="processes, for scripts whose rows are not timings")
        self.args, self.path = parser.parse_args(), RESULTS / f"{name}.json"
        if one_thread:
            use_one_thread()

    @property
    def rows(self) -> dict[str, Any]:
        return json.loads(self.path.read_text())["rows"] if self.path.exists() else {}

    def starting(self, prefix: str) -> list[Any]:
        return [row for name, row in self.rows.items() if name.startswith(prefix)]

    def wants(self, row: str) -> bool:
        return any(part in row for part in self.args.only or [""]) and (self.args.again or row not in self.rows)

    def measure(self, row: str, function: Callable[..., Any], *arguments: Any) -> Any:
        if self.wants(row):
            self.store(row, function(*arguments))
            print(row, self.rows[row], flush=True)
        return self.rows.get(row)

    def measure_all(self, function: Callable[..., Any], cases: dict[str, tuple[Any, ...]]) -> None:
        """`cases` gives each row's arguments."""
        with ProcessPoolExecutor(self.args.jobs, multiprocessing.get_context("fork")) as pool:
            rows = {pool.submit(function, *arguments): row for row, arguments in cases.items() if self.wants(row)}
            for finished in as_completed(rows):
                self.store(rows[finished], finished.result())

    def store(self, row: str, value: Any) -> None:
        rounded = json.loads(json.dumps(value, default=float), parse_float=lambda text: float(f"{float(text):.4g}"))
        installed = {name: found.version for name in LIBRARIES for found in metadata.distributions(name=name)}
        setup = {"python": platform.python_version(), **installed}
        lines = [
            f"  {json.dumps(name)}: {json.dumps(row)}" for name, row in sorted({**self.rows, row: rounded}.items())
        ]
        self.path.write_text(f'{{"setup": {json.dumps(setup)},\n "rows": {{\n' + ",\n".join(lines) + "\n}}\n")


def use_one_thread() -> None:
    import torch
    from threadpoolctl import threadpool_limits

    torch.set_num_threads(1)
    threadpool_limits(1)


def evaluate(model: Any, env: Any, n_episodes: int = 20, **kwargs: Any) -> float:
    """The mean return of deterministic episodes, on seeds that training does not use."""
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import VecNormalize, sync_envs_normalization

    envs = make_vec_env(env, n_episodes, seed=10_000)
    if getattr(model, "_vec_normalize_env", None) is not None:
        envs = VecNormalize(envs, training=False)
        sync_envs_normalization(model.get_env(), envs)
    return float(np.mean(evaluate_policy(model, envs, n_episodes, **kwargs)[0]))


def zoo_model(algo: str, env_id: str, seed: int, config_id: str | None = None, **changes: object) -> tuple[Any, int]:
    """A model and its number of steps, as RL Zoo would build them. `config_id` borrows another id's settings."""
    import contextlib
    import io
    import tempfile

    import yaml
    from rl_zoo3 import exp_manager

    from sb3_npg.zoo.manager import Manager, install

    install()
    given = (
        yaml.safe_load(Path(exp_manager.__file__).with_name("hyperparams").joinpath(f"{algo}.yml").read_text())[
            config_id
        ]
        if config_id
        else {}
    ) | changes
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        manager = Manager(
            argparse.Namespace(), algo, env_id, folder, eval_freq=-1, hyperparams=given, seed=seed, verbose=0
        )
        return manager.setup_experiment()[0], manager.n_timesteps


def time_to_return(
    model: Any, env: Any, goal: float, limit: int, every: int, confirm: int = 0, most_seconds: float = np.inf
) -> dict[str, float | None]:
    """Train until an evaluation reaches `goal`. Evaluation is not timed. Seconds are None if it never does.

    An evaluation has 10 episodes. With `confirm`, one that passes is repeated with that many, and must pass again.
    """
    found: dict[str, Any] = {"seconds": None, "steps": 0, "return": None}
    excluded, start = 0.0, clock()

    def reached() -> bool:
        nonlocal excluded
        now = clock()
        found["steps"], found["return"] = model.num_timesteps, evaluate(model, env, 10)
        if confirm and found["return"] >= goal:
            found["return"] = evaluate(model, env, confirm)
        if found["return"] >= goal:
            found["seconds"] = now - start - excluded
        excluded += clock() - now
        return found["seconds"] is not None

    def goes_on(*_: object) -> bool:
        has_time = clock() - start - excluded < most_seconds
        return has_time and (model.num_timesteps < found["steps"] + every or not reached())

    model.learn(limit, goes_on)
    if found["seconds"] is None:
        found["gave_up_after"] = clock() - start - excluded
        reached()
    return found


def curve(
    model: Any, marks: Sequence[float], score: Callable[[], float], goal: float = np.inf, limit: int = 10**8
) -> list[tuple[float, int, float]]:
    """Train, and note the seconds, the steps and `score()` at each of `marks` seconds. Scoring is not timed.

    Training ends at the last mark, or with the first score that reaches `goal`.
    """
    points: list[tuple[float, int, float]] = []
    start = clock()

    def goes_on(*_: object) -> bool:
        nonlocal start
        seconds = clock() - start
        if seconds < marks[len(points)]:
            return True
        points.append((seconds, model.num_timesteps, score()))
        start = clock() - seconds
        return len(points) < len(marks) and not points[-1][2] >= goal

    model.learn(limit, goes_on)
    return points


def training_return(model: Any) -> float:
    """The mean of the last 100 episodes, or 0 before the first has ended."""
    return float(np.mean([episode["r"] for episode in model.ep_info_buffer] or [0]))


def seconds_to(goal: float, points: Sequence[Sequence[float]]) -> float:
    return next((seconds for seconds, _, score in points if score >= goal), np.inf)
