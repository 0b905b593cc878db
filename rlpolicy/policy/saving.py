"""A policy's own checkpoint, reading one back, and refusing one whose weights would mean something else."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import lightning
import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from rlpolicy.arguments import default_of, option_names
from rlpolicy.checkpoints.format import section_of
from rlpolicy.checkpoints.migrations import saved_network_options
from rlpolicy.credentials import refuse_hidden
from rlpolicy.errors import CheckpointError, NonFiniteError
from rlpolicy.networks.custom import already_imported
from rlpolicy.spaces.choose import codec_for, image_names
from rlpolicy.spaces.keys import view_of

if TYPE_CHECKING:
    from rlpolicy.policy.policy import Policy

AnyPolicy = TypeVar("AnyPolicy", bound="Policy")

NETWORK_OPTIONS = (
    *("hidden_sizes", "activation", "normalize_observations", "memory", "memory_size", "use_prev_action"),
    *("use_prev_reward", "frame_stack", "action_tree", "allow_nop", "actions_per_step", "autoregressive_actions"),
    *("dueling", "layer_norm"),
)
"""The arguments that decide what a weight means."""


def checkpoint_of(policy: "Policy") -> dict[str, Any]:
    """What a Trainer's checkpoint would hold of the policy, without the run's loops, callbacks and data."""
    policy.require_spaces()
    learns = any(weight.requires_grad for weight in policy.parameters())
    checkpoint = {
        "pytorch-lightning_version": lightning.__version__,
        "state_dict": policy.state_dict(),
        "hyper_parameters": dict(policy.hparams),
        "optimizer_states": [optimizer.state_dict() for optimizer in policy.current_optimizers()] if learns else [],
    }
    policy.on_save_checkpoint(checkpoint)
    return checkpoint


def restore(
    checkpoint: dict[str, Any], cls: type[AnyPolicy], overrides: Mapping[str, Any], strict: bool | None = None
) -> AnyPolicy:
    """A policy of class `cls` with the checkpoint's arguments, weights and counters."""
    refuse_other_class(checkpoint, cls)
    arguments = cls.arguments_from(section_of(checkpoint)["policy"], overrides)
    with torch.random.fork_rng(devices=[]):  # first weights are drawn, only to be overwritten
        try:
            policy = cls(**arguments)
        except TypeError as error:
            raise CheckpointError(f"{cls.__name__} does not take the checkpoint's arguments: {error}.") from error
        policy.restore_from(checkpoint, strict)
    return policy


def refuse_other_class(checkpoint: dict[str, Any], cls: type["Policy"]) -> None:
    """Stop if `cls` is another algorithm than the saved one, and so does not take its options."""
    saved = section_of(checkpoint)["policy"]
    kind = saved["class"].rpartition(".")[2]
    if kind not in (base.__name__ for base in cls.__mro__) and set(saved["init_args"]) - option_names(cls):
        raise CheckpointError(
            f"The checkpoint holds a {kind!s:.80}, which a {cls.__name__} cannot load or resume. Use that class. "
            "Only a new run, with init_from, can change the algorithm."
        )


def saved_class(checkpoint: dict[str, Any]) -> type["Policy"]:
    """The checkpoint's policy class, among those already imported: a file never chooses code to import."""
    return class_at(section_of(checkpoint)["policy"]["class"])


def class_to_load(checkpoint: dict[str, Any], cls: type[AnyPolicy]) -> type[AnyPolicy]:
    """The saved class if it derives from `cls`, which would play its weights as another policy. Otherwise `cls`."""
    try:
        saved = saved_class(checkpoint)
    except CheckpointError:
        if cls.__base__ is LightningModule:  # `Policy` itself is no algorithm
            raise
        return cls
    return saved if issubclass(saved, cls) else cls


def class_at(path: str) -> type["Policy"]:
    """The already imported policy class that was saved as `path`."""
    from rlpolicy.policy.policy import Policy

    loaded = list(_descendants(Policy))
    exact = [cls for cls in loaded if f"{cls.__module__}.{cls.__qualname__}" == path]
    # A class in a script is `__main__.Name` while the script runs, and `script.Name` when it is imported.
    moved = [
        cls
        for cls in loaded
        if path == f"__main__.{cls.__qualname__}"
        or (cls.__module__ == "__main__" and path.endswith(f".{cls.__qualname__}"))
    ]
    if not exact and len(moved) != 1:
        raise CheckpointError(
            f"The checkpoint holds a {path!r}, and loading a file never imports code. If you trust that class, "
            "import it before rp.load, or name it on the command line with --model."
        )
    return (exact or moved)[-1]


def _descendants(cls: type["Policy"]) -> Iterator[type["Policy"]]:
    for child in cls.__subclasses__():
        yield child
        yield from _descendants(child)


def saved_arguments(saved: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's `describe_call` with a user's `overrides`. Nothing that only the file names is imported."""
    if missing := [name for name in saved["unsaved"] if name not in overrides]:
        raise CheckpointError(
            f"The policy's arguments {missing} are not plain data, so the checkpoint does not hold them. "
            "Pass them to rp.load as keyword arguments."
        )
    arguments = {**saved["init_args"], **overrides}
    refuse_hidden({"model": arguments})
    if arguments.get("encoder") is not None and "encoder" not in overrides:
        arguments["encoder"] = already_imported(arguments["encoder"])
    return arguments


def refuse_non_finite(policy: "Policy", state_dict: Mapping[str, Any]) -> None:
    """Stop before ruined weights replace a good checkpoint."""
    weights = dict(policy.named_parameters())
    for name, tensor in state_dict.items():
        # A buffer may be infinite on purpose, as a best return so far is at first.
        if isinstance(tensor, Tensor) and (~tensor.isfinite() if name in weights else tensor.isnan()).any():
            raise NonFiniteError(
                f"{name} is NaN or infinite at step {policy.counters.steps:,}, so no checkpoint was "
                "written. The last one stays. Try a lower lr."
            )


def shape_of(name: str, state: Mapping[str, Any]) -> list[int] | str:
    """What must be equal for a saved entry to fit. A normaliser's own state is longer if it has an origin."""
    if name not in state:
        return "missing"
    return "present" if name.endswith("normalizer._extra_state") else list(getattr(state[name], "shape", ()))


def refuse_other_shapes(saved: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    """Stop unless two state dicts have the same entries, with the same shapes."""
    for name in [*own, *saved]:
        if shape_of(name, saved) != shape_of(name, own):
            raise CheckpointError(
                f"The checkpoint is for other networks: {name} is {shape_of(name, saved)} there and "
                f"{shape_of(name, own)} here. Leave the class and its network options as they were."
            )


def has_saved_keys(policy: "Policy", description: Mapping[str, Any], network: str) -> bool:
    """Whether a built policy's `"actor"` or `"critic"` sees what it saw in a checkpoint."""
    saved = view_of(policy.observation_codec, description["keys"][network], f"The checkpoint's {network}_keys")
    return saved.paths == getattr(policy, f"{network}_view").paths


def refuse_other_keys(policy: "Policy", description: Mapping[str, Any], network: str) -> None:
    """Stop unless `has_saved_keys`. Other keys of the same sizes would fit the weights."""
    if not has_saved_keys(policy, description, network):
        raise CheckpointError(
            f"The checkpoint's {network} saw {description['keys'][network] or 'the whole observation'}, but this one "
            f"sees {getattr(policy, f'{network}_view')}. Leave {network}_keys out, to keep those."
        )


def refuse_other_options(policy: "Policy", description: Mapping[str, Any]) -> None:
    """Stop if an option of a built policy would give a checkpoint's weights another meaning."""
    cls, kind = type(policy), description["policy"]["class"].rpartition(".")[2]
    given = [name for name in policy.init_args if name in NETWORK_OPTIONS and kind == cls.__name__]
    saved = saved_network_options(description, {name: default_of(cls, name) for name in given})
    # The shapes of the weights tell of hidden_sizes, and a tree's mode only limits what is drawn.
    own = {k: v for k, v in policy.network_options().items() if k not in ("hidden_sizes", "action_tree")}
    if policy.images is not None:
        chosen = codec_for(policy.observation_space, "obs", policy.images)  # type: ignore[arg-type]
        own["images"], saved["images"] = image_names(chosen), image_names(policy.observation_codec)
    for name, value in own.items():
        if saved.get(name, value) != value:
            raise CheckpointError(
                f"The checkpoint's {kind} has {name}={saved[name]!r}, but this {type(policy).__name__} has "
                f"{value!r}. Give it the same, or its weights would mean something else."
            )
