"""rsl_rl's PPO with the networks and recipe of one of our configs."""

import importlib.util
import math
import sys
from typing import Any


def require_rsl_rl() -> None:
    """Stop before anything is measured if rsl_rl is missing."""
    if not importlib.util.find_spec("rsl_rl"):
        sys.exit("This comparison needs rsl_rl. In the checkout, run: pip install -e '.[bench]'")


def runner_for(env: Any, model: dict[str, Any], data: dict[str, Any], groups: dict[str, list[str]]) -> Any:
    """An `OnPolicyRunner` that logs nothing. `model` and `data` are the arguments of `rp.PPO` and its DataModule."""
    from rsl_rl.runners import OnPolicyRunner

    network = {"hidden_dims": model["hidden_sizes"], "activation": model["activation"], "obs_normalization": True}
    gaussian = {"class_name": "GaussianDistribution", "init_std": math.exp(model["log_std_init"]), "std_type": "log"}
    algorithm = {
        "class_name": "PPO",
        "num_learning_epochs": data["epochs"],
        "num_mini_batches": env.num_envs * data["rollout_steps"] // data["minibatch_size"],
        "learning_rate": model["lr"],
        "desired_kl": model["lr_kl_target"],
        "entropy_coef": model["entropy_coeff"],
        "value_loss_coef": model["vf_loss_coeff"],
        "max_grad_norm": model["grad_clip"],
    }  # γ, λ and both clips are the same by default
    config = {
        "num_steps_per_env": data["rollout_steps"],
        "obs_groups": groups,
        "algorithm": algorithm,
        "actor": {"class_name": "MLPModel", **network, "distribution_cfg": gaussian},
        "critic": {"class_name": "MLPModel", **network},
    }
    return OnPolicyRunner(env, config)
