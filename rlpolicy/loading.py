"""Policies from checkpoints: a whole one with `load`, or its weights as a new run's start with `warm_start`."""

import re
from typing import Any

import torch
from torch import Tensor

from rlpolicy.algorithms import ALGORITHMS
from rlpolicy.checkpoints.files import read_checkpoint
from rlpolicy.checkpoints.format import section_of
from rlpolicy.checkpoints.migrations import saved_network_options
from rlpolicy.errors import CheckpointError
from rlpolicy.multiagent.container import MultiAgent
from rlpolicy.networks.encoders import ImageEncoder
from rlpolicy.policy.model import ACTING_MODULES
from rlpolicy.policy.off_policy import TwinCriticPolicy
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.saving import has_saved_keys, restore, saved_class, shape_of
from rlpolicy.spaces.agents import listed
from rlpolicy.spaces.choose import codec_for, leaves_of, space_from
from rlpolicy.storage import PathOrUrl, as_path

MODELS = ALGORITHMS | {"MultiAgent": MultiAgent}
"""The classes that have short names."""


def class_name(cls: type[Policy]) -> str:
    """The short name of a built-in class, or the import path of any other."""
    return cls.__name__ if cls in MODELS.values() else f"{cls.__module__}.{cls.__qualname__}"


def load(path: PathOrUrl, cls: type[Policy] | None = None, **overrides: Any) -> Policy:
    """Load a policy onto the CPU, ready to act or to train further. No code in the file is run.

    Args:
        path: A checkpoint, or a run's folder. It may be a URL.
        cls: The class to build. By default the saved one, which must be built in or already imported.
        **overrides: Constructor arguments that replace the saved ones.
    """
    checkpoint = read_checkpoint(path)
    return restore(checkpoint, cls or saved_class(checkpoint), overrides)


# What belongs to a run's progress, and not to its networks.
_PROGRESS = ("kl_adaptation", "updates_since_copy", "updates_since_actor")

# Options that give a weight its first value, with that weight and their default. One that the user has changed wins.
_FIRST_VALUES = {"alpha": ("log_alpha", 1.0), "log_std_init": (".log_std", -0.5)}


def members_of(section: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """What a checkpoint says of each of its policies, by name; a lone policy's is empty."""
    return section.get("members") or {"": section}


def warm_start(policy: Policy, path: PathOrUrl, data: Any = None) -> str:
    """Copy a checkpoint's weights and normalisers into a policy, which may be of another algorithm.

    Optimizers, counters and schedules stay the policy's own. A `MultiAgent`'s members take the weights that were
    saved under their names, or all those of a lone policy.

    Args:
        policy: Its actor must have the layout of the saved one. A critic is copied if both have one.
        path: A checkpoint, or a run's folder. It may be a URL.
        data: A DataModule, for the spaces of a policy that has none yet. Without it they are the checkpoint's.

    Returns:
        A sentence that says what was copied.
    """
    checkpoint = read_checkpoint(path := as_path(path))
    saved, weights = members_of(section_of(checkpoint)), checkpoint["state_dict"]
    if "" in saved and (data is None or getattr(data, "infers_spaces", False)) and not hasattr(policy, "policies"):
        policy.take_networks(saved[""])
    if data is not None:
        policy.take_spaces_of(data)
    own: dict[str, Policy] = policy.built() if hasattr(policy, "policies") else {"": policy}  # type: ignore[operator]
    only = next(iter(saved)) if len(saved) == 1 and "" in (*saved, *own) else None
    sources = {name: name if only is None else only for name in own if only is not None or name in saved}
    if only == "" and len(own) > 1:  # a frozen member has its own checkpoint, or is an opponent
        sources = dict.fromkeys(policy.possible_learners(), "")
    if not sources:
        raise CheckpointError(
            f"{path} holds the policies {listed(saved)}, and none of them has a namesake here. "
            "Use a MultiAgent with those names."
        )
    plans = {}
    for name, source in sources.items():
        prefix = f"policies.{source}." if source else ""
        tensors = {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}
        plans[name] = _fitting(own[name], saved[source], tensors)
    said = []
    for name, tensors in plans.items():  # only now, so that a refusal changes nothing
        member = own[name]
        member.take_first_weights(tensors, saved[sources[name]])
        trained = {key.partition(".")[0] for key, weight in member.named_parameters() if weight.requires_grad}
        copied = trained & {key.partition(".")[0] for key in tensors}
        fresh = f" (new: {', '.join(sorted(trained - copied))})" if trained - copied else ""
        said.append(f"{name}: " * bool(name) + ", ".join([*sorted(copied), "normalisers"]) + fresh)
    return f"Starting from {path}: {'; '.join(said)}."


def _fitting(policy: Policy, description: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The saved tensors that mean the same in `policy`."""
    policy.require_spaces()
    policy.take_networks(description)
    kind = description["policy"]["class"].rpartition(".")[2]
    own = policy.state_dict()
    if isinstance(policy, TwinCriticPolicy):
        keeps_spread = not _has_new_value(policy, "log_std_init", description)
        tensors = _in_reward_units(_with_head_of(own, tensors, keeps_spread))
    theirs, ours = (
        {key: shape_of(key, state) for key in state if key.partition(".")[0] in ACTING_MODULES}
        for state in (tensors, own)
    )
    if differing := [key for key in (*ours, *theirs) if ours.get(key) != theirs.get(key)]:
        key, fix = differing[0], _fix_for(policy, differing[0], description)
        raise CheckpointError(
            f"The checkpoint's {kind} has another actor than this {type(policy).__name__}: {key} is "
            f"{theirs.get(key, 'missing')} there and {ours.get(key, 'missing')} here. {fix}"
        )
    # A module comes whole or not at all.
    partial = {key.partition(".")[0] for key in own if shape_of(key, tensors) != shape_of(key, own)}
    modules, saved = ({key.partition(".")[0] for key in state} for state in (own, tensors))
    # The reward scale is the critic's unit, which is another one in an algorithm that also values actions.
    if not has_saved_keys(policy, description, "critic"):
        partial |= {"critic", "critics", "target_critics", "central_critic", "target_critic"}
    if (
        partial & {"critic", "critic_encoder"}
        or "critic" not in modules
        or ("critics" in modules) != ("critics" in saved)
    ):
        partial |= {"critic", "critic_encoder", "reward_scale"}
    fitting = {key: tensors[key] for key in own if key.partition(".")[0] not in (*partial, *_PROGRESS)}
    for option, (suffix, _) in _FIRST_VALUES.items():
        if _has_new_value(policy, option, description):
            fitting = {key: tensor for key, tensor in fitting.items() if not key.endswith(suffix)}
    # A target network that the checkpoint lacks starts as a copy, as it does in a new run. It gets no running
    # moments: it observes nothing, so each iteration would put its normaliser back to those.
    targets = [key for key in own if key.startswith("target.") and not key.endswith("_extra_state")]
    sources = {key: key.removeprefix("target.") for key in targets if key not in fitting}
    return fitting | {key: fitting[source] for key, source in sources.items() if source in fitting}


def _fix_for(policy: Policy, key: str, description: dict[str, Any]) -> str:
    """What to change so that the weight `key` fits a checkpoint's."""
    saved_options, saved_space = saved_network_options(description), space_from(description["spaces"]["observation"])
    codecs = codec_for(saved_space, "obs"), policy.observation_codec
    saved_fields, fields = ([leaf.path.removeprefix("obs.") for leaf in leaves_of(codec)] for codec in codecs)
    if saved_fields != fields:
        return (
            f"It observed {listed(saved_fields)}, and this one {listed(fields)}. Give both runs the same "
            "observation_keys; on recorded data too, where every recorded key is used unless that is set."
        )
    if not key.startswith("actor."):
        return "Give it the checkpoint's encoder."
    sizes, usual = saved_options.get("hidden_sizes"), [] if isinstance(policy.encoder, ImageEncoder) else [64, 64]
    theirs, ours = (usual if each is None else list(each) for each in (sizes, policy.hidden_sizes))
    if theirs != ours:
        return f"Use its hidden_sizes ({theirs})."
    return "BC, MARWIL and IQL can start PPO, SAC or TD3; TD3BC can start SAC or TD3; and CQL can start SAC or DQN."


def _has_new_value(policy: Policy, option: str, description: dict[str, Any]) -> bool:
    """Whether one of the `_FIRST_VALUES` is neither its default nor what the checkpoint's run had."""
    default = _FIRST_VALUES[option][1]
    value = default if option in policy.unset else getattr(policy, option, default)
    return value not in (default, description["policy"]["init_args"].get(option))


def _with_head_of(own: dict[str, Tensor], saved: dict[str, Tensor], keeps_spread: bool) -> dict[str, Tensor]:
    """`saved`, with the last layer of a Gaussian actor laid out as in the `own` weights of a SAC or a TD3.

    Both pass its mean through tanh. Only the deviation of a cloned policy is learned, and so worth keeping.
    """
    head = next((key.removesuffix("log_std") for key in saved if re.fullmatch(r"actor\.\d+\.log_std", key)), "")
    is_cloned = f"{head}mean.weight" in saved
    mean = f"{head}mean." if is_cloned else f"{head}mean.0."
    if not {f"{mean}weight", f"{mean}bias"} <= saved.keys():
        return saved
    weight, bias = saved[f"{mean}weight"], saved[f"{mean}bias"]
    others = {key: tensor for key, tensor in saved.items() if not key.startswith(head)}
    if is_cloned and f"{head}mean.0.weight" in own:
        layer = {"mean.0.weight": weight, "mean.0.bias": bias, "log_std": own[f"{head}log_std"]}
    elif f"{head}weight" in own:
        log_std = saved[f"{head}log_std"] if is_cloned and keeps_spread else own[f"{head}bias"][len(bias) :].to(bias)
        layer = {"weight": torch.cat([weight, torch.zeros_like(weight)]), "bias": torch.cat([bias, log_std])}
    else:
        return saved
    return others | {head + name: tensor for name, tensor in layer.items()}


def _in_reward_units(saved: dict[str, Tensor]) -> dict[str, Tensor]:
    """`saved`, with twin critics that give plain returns. Those of IQL count in units of its reward scale."""
    layers = [int(key.split(".")[3]) for key in saved if re.fullmatch(r"critics\.heads\.0\.\d+\.weight", key)]
    last = re.compile(rf"(target_)?critics\.heads\.\d+\.{max(layers, default=0)}\.\w+")
    return saved | {key: saved[key] * saved["reward_scale.scale"] for key in saved if last.fullmatch(key)}
