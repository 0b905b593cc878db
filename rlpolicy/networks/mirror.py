"""Small networks, run in numpy.

Acting passes a handful of rows through a small network at every step, and torch spends several times
longer dispatching that than computing it. A mirror does the same sums on views of the same weights.
Only the exact module types below are mirrored: a subclass or a hook may change what a module computes.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from rlpolicy.networks.encoders import FlatEncoder, NestedEncoder, OneHotEncoder
from rlpolicy.networks.layers import GaussianHead
from rlpolicy.networks.memory import ColumnFeatures, Memory
from rlpolicy.networks.normalizers import OBSERVATION_CLIP, ObservationNormalizer, RewardScale
from rlpolicy.networks.q_functions import DuelingHead

Function = Callable[[Any], np.ndarray]

# Past this size the arithmetic outweighs dispatch, and torch's threads or device do it better.
_MAX_WEIGHTS = 2**18


class _NotMirrored(Exception):
    pass


def _view(tensor: Tensor) -> np.ndarray:
    if tensor.dtype != torch.float32 or tensor.numel() > _MAX_WEIGHTS:
        raise _NotMirrored
    return tensor.detach().cpu().numpy()


def _linear(module: nn.Linear) -> list[Function]:
    weight = _view(module.weight).T
    if module.bias is None:
        return [lambda x: x.dot(weight)]
    bias = _view(module.bias)[None]

    def linear(x: np.ndarray) -> np.ndarray:
        y = x.dot(weight)
        y += bias
        return y

    return [linear]


def _normalizer(module: ObservationNormalizer) -> list[Function]:
    mean, inverse_std = _view(module.mean)[None], _view(module.inverse_std)[None]
    low, high = np.array(-OBSERVATION_CLIP, np.float32), np.array(OBSERVATION_CLIP, np.float32)
    return [lambda x: np.minimum(np.maximum((x - mean) * inverse_std, low), high)]


def _flat(module: FlatEncoder) -> list[Function]:
    size = module.out_features
    return [lambda x: x.reshape(-1, size), *([] if module.normalizer is None else _steps(module.normalizer))]


def _one_hot(module: OneHotEncoder) -> list[Function]:
    category = _view(module.features.category)
    offsets = np.flatnonzero(category == 0)

    @lru_cache(maxsize=1)
    def starts(rows: int) -> np.ndarray:
        return np.arange(rows)[:, None] * len(category) + offsets

    def one_hot(x: np.ndarray) -> np.ndarray:
        features = np.zeros((len(x), len(category)), np.float32)
        features.put(x.reshape(len(x), -1) + starts(len(x)), 1)
        return features

    return [one_hot]


def _nested(module: NestedEncoder) -> list[Function]:
    parts = [(key, _chain(_steps(part))) for key, part in zip(module.keys, module.parts, strict=True)]
    return [lambda x: np.concatenate([part(x[key]) for key, part in parts], 1)]


def _gaussian(module: GaussianHead) -> list[Function]:
    log_std = _view(module.log_std)[None]

    def with_log_std(mean: np.ndarray) -> np.ndarray:
        return np.concatenate((mean, log_std if len(mean) == 1 else log_std.repeat(len(mean), 0)), 1)

    return [*_steps(module.mean), with_log_std]


def _dueling(module: DuelingHead) -> list[Function]:
    value, advantage = _chain(_steps(module.value)), _chain(_steps(module.advantage))

    def dueling(x: np.ndarray) -> np.ndarray:
        advantages = advantage(x)
        return advantages + (value(x) - np.add.reduce(advantages, 1, keepdims=True) / advantages.shape[1])

    return [dueling]


def _columns(module: ColumnFeatures) -> list[Function]:
    source, category = module.source.cpu().numpy(), _view(module.category)
    return [lambda x: np.where(category < 0, x[:, source], x[:, source] == category).astype(np.float32)]


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 0.5 * np.tanh(0.5 * x) + 0.5  # which cannot overflow


def _memory(module: Memory) -> list[Function]:
    """One step, from `(features, state)` to the new state."""
    drive, recur, size = _chain(_steps(module.input)), _chain(_steps(module.hidden)), module.size

    def lstm(pair: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        features, state = pair
        sums = drive(features) + recur(state[:, :size])
        admit, keep, _, show = _sigmoid(sums).reshape(-1, 4, size).swapaxes(0, 1)
        cell = keep * state[:, size:] + admit * np.tanh(sums[:, 2 * size : 3 * size])
        return np.concatenate([show * np.tanh(cell), cell], 1)

    def gru(pair: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        features, state = pair
        outer, inner = drive(features), recur(state)
        gates = _sigmoid(outer[:, :-size] + inner[:, :-size])
        new = np.tanh(outer[:, -size:] + gates[:, :size] * inner[:, -size:])
        return new + gates[:, size:] * (state - new)

    return [lstm if module.is_lstm else gru]


def _reward_scale(module: RewardScale) -> list[Function]:
    scale = _view(module.scale)
    return [lambda x: x * scale]


_BUILDERS: dict[type, Callable[[Any], list[Function]]] = {
    nn.Sequential: lambda module: [step for child in module for step in _steps(child)],
    nn.Linear: _linear,
    nn.Tanh: lambda _: [np.tanh],
    nn.ReLU: lambda _: [partial(np.maximum, np.zeros((), np.float32))],
    ObservationNormalizer: _normalizer,
    FlatEncoder: _flat,
    OneHotEncoder: _one_hot,
    NestedEncoder: _nested,
    GaussianHead: _gaussian,
    DuelingHead: _dueling,
    ColumnFeatures: _columns,
    Memory: _memory,
    RewardScale: _reward_scale,
}
MIRRORED = frozenset(_BUILDERS)


def is_altered(module: nn.Module) -> bool:
    """Whether a hook or a patch changes what calling this one module does."""
    # Under DDP, Lightning patches `forward` for each step, and leaves the class's own behind as an attribute.
    is_patched = "forward" in module.__dict__ and getattr(module.forward, "__func__", None) is not type(module).forward
    return bool(module._forward_hooks or module._forward_pre_hooks or is_patched)


def _steps(module: nn.Module) -> list[Function]:
    if type(module) not in _BUILDERS or is_altered(module):
        raise _NotMirrored
    return _BUILDERS[type(module)](module)


def mirror(*modules: nn.Module) -> Function | None:
    """The modules, one after another, as a numpy function; `None` if one of them cannot be mirrored.

    On the CPU it follows later in-place changes of the weights. From another device it is a snapshot.
    """
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return None
    try:
        return _chain([step for module in modules for step in _steps(module)])
    except _NotMirrored:
        return None


def _chain(steps: list[Function]) -> Function:
    def run(x: Any) -> np.ndarray:
        for step in steps:
            x = step(x)
        return x

    return run


def fingerprint(root: nn.Module) -> list[Any]:
    """Equal for as long as the mirrors of the modules in `root` stay true."""
    marks: list[Any] = []
    modules: list[Any] = [root]
    for module in modules:
        state = module.__dict__
        marks.append(len(state["_forward_hooks"]) + len(state["_forward_pre_hooks"]))
        if "forward" in state:
            marks.append(is_altered(module))
        for tensors in (state["_parameters"], state["_buffers"]):
            if tensors:
                marks += [tensor.data_ptr() for tensor in tensors.values() if tensor is not None]
        if state["_modules"]:
            modules += [child for child in state["_modules"].values() if child is not None]
    return marks + modules[1:]
