"""Recurrent TRPO beside sb3-contrib's RecurrentPPO, each with its Zoo settings: seconds to a return."""

import warnings

import popgym  # noqa: F401
from common import Results, curve, evaluate, time_to_return, zoo_model
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn

SEEDS = (401, 402, 403)
# The goal, the steps between two evaluations, and the seconds after which a run is given up. The goals are near the
# Zoo's published returns for RecurrentPPO.
TASKS = {
    "CartPoleNoVel-v1": (475, 4096, 600),
    "PendulumNoVel-v1": (-250, 8192, 600),
    "MountainCarContinuousNoVel-v0": (90, 8192, 100),
}
# These have no published return, so the goal is what the peer has after two minutes. It has our discount, and otherwise
# the Zoo's settings for CartPoleNoVel with more envs and fewer epochs, which suit the wall clock.
POPGYM = ("popgym-RepeatPreviousEasy-v0", "popgym-CountRecallEasy-v0")
POPGYM_PEER = {"n_envs": 32, "n_steps": 52, "batch_size": 416, "n_epochs": 4, "gamma": 0.9, "gae_lambda": 0.5}
POPGYM_PEER |= {"learning_rate": 3e-3, "clip_range": 0.2, "normalize": False}


class Flatten(FlattenExtractor):
    """For the peer. With categories, SB3 gives the width as NumPy's integer, which torch's LSTM refuses."""

    @property
    def features_dim(self) -> int:
        return int(super().features_dim)


def race(algorithm: str, env_id: str, seed: int) -> dict[str, float | None]:
    goal, every, most_seconds = TASKS[env_id]
    model, n_steps = zoo_model(algorithm, env_id, seed)
    return time_to_return(model, env_id, goal, n_steps, every, most_seconds=most_seconds)


def popgym_curve(algorithm: str, env_id: str, seed: int) -> list[tuple[float, int, float]]:
    if algorithm == "ppo_lstm":
        network = {"activation_fn": nn.ReLU, "lstm_hidden_size": 64, "net_arch": [64], "ortho_init": False}
        network["features_extractor_class"] = Flatten
        model, _ = zoo_model(algorithm, env_id, seed, "CartPoleNoVel-v1", policy_kwargs=network, **POPGYM_PEER)
        marks = range(5, 121, 5)
    else:
        model, _ = zoo_model(algorithm, env_id, seed)
        marks = range(2, 31, 2)
    return curve(model, marks, lambda: evaluate(model, env_id, 50), goal=0.99)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    results = Results("memory", __doc__)
    for seed in SEEDS:
        for algorithm in ("npg_trpo", "ppo_lstm"):
            for env_id in TASKS:
                results.measure(f"{env_id} {algorithm} seed {seed}", race, algorithm, env_id, seed)
            for env_id in POPGYM:
                results.measure(f"{env_id} {algorithm} seed {seed}", popgym_curve, algorithm, env_id, seed)
