"""How much memory a policy's networks and its steps take, and which option or space is the cause."""

from typing import TYPE_CHECKING

import torch
from torch import nn

from rlpolicy.errors import ConfigError
from rlpolicy.memory_limit import Need, refuse_past_memory
from rlpolicy.networks.layers import MAX_LAYER_WEIGHTS, sketching

if TYPE_CHECKING:
    from rlpolicy.policy.policy import Policy

_TRAINING_COPIES = 4  # a weight, its gradient and Adam's two moments
_OBSERVATION_COPIES = 3  # as collected, and as obs and new_obs
_OUTPUT_COPIES = 3  # the actor's outputs as each step gave them and as one array, and the noise that actions come from
_SMALL_COLUMNS = 100  # bytes


def build_within_limits(policy: "Policy", may_only_act: bool) -> None:
    """Call `policy.build`. Large networks are first built with layers that take no memory, and counted.

    A policy that `may_only_act` needs room for its weights alone. Any run of it counts again.
    """
    random_state = torch.get_rng_state()
    with sketching() as sketch:
        try:
            policy.build()
        except Exception:
            if sketch.is_real:  # else a user's code may have run such a layer; any other error comes again below
                raise
    if (layer := sketch.too_large) is not None:
        raise ConfigError(
            f"A layer of {layer.in_features:,} by {layer.out_features:,} is past the limit of "
            f"{MAX_LAYER_WEIGHTS:,} weights. {_cause(policy, layer)}"
        )
    if not sketch.is_real:
        refuse_past_memory([network_need(policy, trains=not may_only_act)])
        torch.set_rng_state(random_state)
        policy.build()


def network_need(policy: "Policy", trains: bool = True) -> Need:
    """The weights and the targets; and if it `trains`, the gradients and the optimizer's state."""
    weights = [weight for weight in policy.parameters() if not nn.parameter.is_lazy(weight)]
    size = sum(w.numel() * w.element_size() * (_TRAINING_COPIES if trains and w.requires_grad else 1) for w in weights)
    what = f"{'Training' if trains else 'Loading'} networks of {sum(weight.numel() for weight in weights):,} weights"
    largest = max(_layers(policy), key=lambda layer: layer.in_features * layer.out_features, default=None)
    return Need(size, what, _cause(policy, largest))


def minibatch_need(policy: "Policy", rows: int) -> Need:
    """A minibatch's observations, and the features that the backward pass keeps."""
    layers = [layer for layer in _layers(policy) if layer.weight.requires_grad]
    widest = max(layers, key=lambda layer: max(layer.in_features, layer.out_features), default=None)
    features = sum(layer.out_features for layer in layers) + max((layer.in_features for layer in layers), default=0)
    is_wide = 4 * features > max(rows, _observation_bytes(policy))
    fix = f"Lower minibatch_size. {_cause(policy, widest)}" if is_wide else "Lower minibatch_size."
    return Need(rows * (2 * _observation_bytes(policy) + 4 * features), f"A minibatch of {rows:,} steps", fix)


def rollout_step_bytes(policy: "Policy") -> int:
    """What a rollout takes for one step of one agent, while it is put together."""
    outputs = _OUTPUT_COPIES * 4 * policy.distribution.input_size + 8 * len(policy.action_columns)
    return _OBSERVATION_COPIES * _observation_bytes(policy) + outputs + 4 * sum(policy.history.memory) + _SMALL_COLUMNS


def large_space(policy: "Policy", bytes_per_output: int) -> str:
    """A sentence, with a trailing space, on the space that makes a stored step large; or nothing if none does."""
    observed, outputs = _observation_bytes(policy), policy.distribution.input_size
    if max(observed, outputs * bytes_per_output) < 10_000:
        return ""
    if observed > outputs * bytes_per_output:
        return f"Each observation of {policy.observation_space!r:.200} takes {observed / 1e3:,.0f} kB. "
    return f"Each step keeps {outputs:,} numbers for the action space {policy.action_space!r:.200}. "


def _observation_bytes(policy: "Policy") -> int:
    own = policy.observation_codec.allocate(1).nbytes * policy.frame_stack
    return own + sum(each.codec.allocate(1).nbytes for name, each in policy.preprocessors().items() if name != "obs")


def _layers(policy: "Policy") -> list[nn.Linear]:
    return [module for module in policy.modules() if type(module) is nn.Linear]


def _cause(policy: "Policy", layer: nn.Linear | None) -> str:
    """Sentences on where the longer side of a layer comes from, and what to change."""
    own = policy.encoder_setting is not None and layer in getattr(policy.encoder, "modules", tuple)()
    if layer is None or own:
        return "Make your own networks smaller."
    if policy.memory is not None and layer is policy.memory.hidden:
        return "Lower memory_size."
    side = max(layer.in_features, layer.out_features)
    for option in ("hidden_sizes", "critic_hidden_sizes"):
        if side in (getattr(policy, option) or ()):
            return f"Choose fewer or smaller {option}."
    if side == layer.out_features and not side % max(policy.distribution.input_size - policy.distribution.means, 1):
        return f"The action space {policy.action_space!r:.200} needs {side:,} outputs. Use fewer actions."
    return (
        f"The observation space {policy.observation_space!r:.200} gives {side:,} features. Make it smaller, or give "
        "the policy an encoder of your own, such as an embedding for ids."
    )
