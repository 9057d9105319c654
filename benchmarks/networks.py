"""TRPO with other networks than the plain one: the cost of a step on HalfCheetah, and the return."""

from common import Results, clock, evaluate
from stable_baselines3.common.env_util import make_vec_env
from torch import nn

from sb3_npg import TRPO

VARIANTS = {
    "Tanh": {},
    "ELU": {"policy_kwargs": {"activation_fn": nn.ELU}},
    "SiLU": {"policy_kwargs": {"activation_fn": nn.SiLU}},
    "LayerNorm": {"policy_kwargs": {"activation_fn": lambda: nn.Sequential(nn.LayerNorm(64), nn.Tanh())}},
    "gSDE": {"use_sde": True, "sde_sample_freq": 4, "policy_kwargs": {"log_std_init": -2.5}},
}
CHEETAH_STEPS = 150_000


def cheetah(name: str, seed: int) -> dict[str, float]:
    model, start = TRPO("MlpPolicy", make_vec_env("HalfCheetah-v5", 8), seed=seed, **VARIANTS[name]), clock()
    model.learn(CHEETAH_STEPS)
    return {
        "microseconds_a_step": 1e6 * (clock() - start) / model.num_timesteps,
        "return": evaluate(model, "HalfCheetah-v5", 5),
    }


if __name__ == "__main__":
    results = Results("networks", __doc__)
    for seed in (401, 402, 403):
        for name in VARIANTS:
            results.measure(f"HalfCheetah {name} seed {seed}", cheetah, name, seed)
