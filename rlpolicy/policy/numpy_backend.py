"""Running a small `Model` in numpy.

Acting passes a handful of rows through a small network at every step, and torch spends several times
longer dispatching that than computing it. The numpy backend does the same sums on views of the same weights.
It takes only the exact module types below, because a subclass or a hook may change what a module computes.

The functions are closures over arrays and numbers, never over a module or a function of this file. So they can be
sent to a runner process that does not import torch.
"""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.utils._pytree import tree_leaves

from rlpolicy.batch import as_tensors
from rlpolicy.networks.critics import DuelingHead, QuantileHead
from rlpolicy.networks.encoders import FlatEncoder, NestedEncoder, OneHotEncoder, SetEncoder, StackEncoder
from rlpolicy.networks.layers import ELU, GaussianHead
from rlpolicy.networks.memory import ColumnFeatures, Memory
from rlpolicy.networks.normalizers import OBSERVATION_CLIP, ObservationNormalizer, RewardScale
from rlpolicy.policy.model import Model, encoded_ids

Function = Callable[[Any], np.ndarray]

# Past this size the arithmetic outweighs dispatch, and torch's threads or device do it better.
_MAX_WEIGHTS = 2**18
_MAX_COPIED_WEIGHTS = 2**20
_MAX_PRODUCTS = 2**23  # rows times weights; one core takes about as long for these as a round trip to a GPU does


class _Unsupported(Exception):
    pass


def _view(tensor: Tensor) -> np.ndarray:
    if tensor.dtype != torch.float32 or tensor.numel() > _MAX_WEIGHTS:
        raise _Unsupported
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


def _layer_norm(module: nn.LayerNorm) -> list[Function]:
    if module.bias is None or len(module.normalized_shape) != 1:
        raise _Unsupported
    weight, bias, eps = _view(module.weight)[None], _view(module.bias)[None], np.float32(module.eps)
    averaging = np.full((weight.size, 1), 1 / weight.size, np.float32)  # a product is several times faster than `mean`

    def layer_norm(x: np.ndarray) -> np.ndarray:
        centred = x - x.dot(averaging)
        return centred / np.sqrt((centred * centred).dot(averaging) + eps) * weight + bias

    return [layer_norm]


def _elu(module: nn.ELU) -> list[Function]:
    zero, alpha = np.zeros((), np.float32), np.float32(module.alpha)
    return [lambda x: np.maximum(x, zero) + alpha * np.expm1(np.minimum(x, zero))]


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

    def one_hot(x: np.ndarray) -> np.ndarray:
        features = np.zeros((len(x), len(category)), np.float32)
        features.put(x.reshape(len(x), -1) + offsets + np.arange(0, features.size, len(category))[:, None], 1)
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


def _quantile_means(module: QuantileHead) -> list[Function]:
    averaging = np.full(module.count, 1 / module.count, np.float32)
    return [*_steps(module.layers), lambda x: x.reshape(len(x), -1, len(averaging)).dot(averaging)]


def _columns(module: ColumnFeatures) -> list[Function]:
    source, category = module.source.cpu().numpy(), _view(module.category)
    return [lambda x: np.where(category < 0, x[:, source], x[:, source] == category).astype(np.float32)]


def _memory(module: Memory) -> list[Function]:
    """One step, from `(features, state)` to the new state."""
    from_input, from_hidden, size = _chain(_steps(module.input)), _chain(_steps(module.hidden)), module.size

    def sigmoid(x: np.ndarray) -> np.ndarray:
        return 0.5 * np.tanh(0.5 * x) + 0.5  # which cannot overflow

    def lstm(pair: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        features, state = pair
        sums = from_input(features) + from_hidden(state[:, :size])
        input_gate, forget_gate, _, output_gate = sigmoid(sums).reshape(-1, 4, size).swapaxes(0, 1)
        cell = forget_gate * state[:, size:] + input_gate * np.tanh(sums[:, 2 * size : 3 * size])
        return np.concatenate([output_gate * np.tanh(cell), cell], 1)

    def gru(pair: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        features, state = pair
        outer, inner = from_input(features), from_hidden(state)
        gates = sigmoid(outer[:, :-size] + inner[:, :-size])
        new = np.tanh(outer[:, -size:] + gates[:, :size] * inner[:, -size:])
        return new + gates[:, size:] * (state - new)

    return [lstm if module.is_lstm else gru]


def _reward_scale(module: RewardScale) -> list[Function]:
    scale = _view(module.scale)
    return [lambda x: x * scale]


_BUILDERS: dict[type, Callable[[Any], list[Function]]] = {
    nn.Sequential: lambda module: [step for child in module for step in _steps(child)],
    nn.Linear: _linear,
    nn.LayerNorm: _layer_norm,
    nn.ELU: _elu,
    ELU: _elu,
    nn.Tanh: lambda _: [np.tanh],
    nn.ReLU: lambda _: [partial(np.maximum, np.zeros((), np.float32))],
    ObservationNormalizer: _normalizer,
    FlatEncoder: _flat,
    OneHotEncoder: _one_hot,
    NestedEncoder: _nested,
    GaussianHead: _gaussian,
    DuelingHead: _dueling,
    QuantileHead: _quantile_means,
    ColumnFeatures: _columns,
    Memory: _memory,
    RewardScale: _reward_scale,
}
# A copy of any other type could go out of date unnoticed, through an attribute that is no tensor.
_COPIED = {*_BUILDERS, Model, SetEncoder, StackEncoder, nn.ModuleList, nn.SiLU}


def is_altered(module: nn.Module) -> bool:
    """Whether a hook or a patch changes what calling this one module does."""
    # Under DDP, Lightning patches `forward` for each step, and leaves the class's own behind as an attribute.
    is_patched = "forward" in module.__dict__ and getattr(module.forward, "__func__", None) is not type(module).forward
    return bool(module._forward_hooks or module._forward_pre_hooks or is_patched)


def _global_hooks() -> int:
    return len(torch_module._global_forward_hooks) + len(torch_module._global_forward_pre_hooks)


def _steps(module: nn.Module) -> list[Function]:
    if type(module) not in _BUILDERS or is_altered(module):
        raise _Unsupported
    return _BUILDERS[type(module)](module)


def _chain(steps: list[Function]) -> Function:
    def run(x: Any) -> np.ndarray:
        for step in steps:
            x = step(x)
        return x

    return run


def numpy_function(*modules: nn.Module) -> Function | None:
    """CPU modules, one after another, in numpy; `None` if one has no numpy form. It follows changes of the weights."""
    if _global_hooks():
        return None
    try:
        return _chain([step for module in modules for step in _steps(module)])
    except _Unsupported:
        return None


StepFunction = Callable[[Mapping[str, Any]], tuple[np.ndarray, np.ndarray | None]]


def _numpy_step(model: Model) -> StepFunction | None:
    """`Model.step` in numpy, for a model with a history."""
    modules = {name: module for name, module in model.named_children() if name != "critic"}
    parts: dict[str, Any] = {name: numpy_function(module) for name, module in modules.items()}
    if None in parts.values():
        return None
    history = model.history
    ids = encoded_ids(torch.arange(history.agents), history).float().numpy()

    def step(inputs: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray | None]:
        features, state = [parts["encoder"](inputs["obs"])], None
        if "prev_actions" in inputs:
            features.append(parts["action_features"](inputs["prev_actions"]))
        if "prev_rewards" in inputs:
            rewards = inputs["prev_rewards"][:, None]
            features.append(np.sign(rewards) * np.log(np.abs(rewards) + 1))
        if "agent_ids" in inputs:
            features.append(ids[inputs["agent_ids"]])
        if "memory" in parts:
            state = parts["memory"]((np.concatenate(features, 1), inputs["state_in"]))
            features.append(state[:, : history.memory[0]])
        return parts["actor"](np.concatenate(features, 1)), state

    return step


class CpuCopy:
    """A small model's copy on the CPU, where a few rows cost less than a round trip to a GPU does.

    Its tensors are views of one flat tensor, which a single transfer fills.

    Attributes:
        model: The copy.
    """

    def __init__(self, model: Model, is_pinned: bool) -> None:
        tensors: list[Tensor] = [*model.parameters(), *model.buffers()]
        floats = [tensor for tensor in tensors if tensor.is_floating_point()]
        sizes = [tensor.numel() for tensor in floats]
        self._flat = torch.empty(sum(sizes), dtype=torch.float32, pin_memory=is_pinned)
        copies: dict[int, Any] = {id(tensor): tensor.cpu() for tensor in tensors if not tensor.is_floating_point()}
        for tensor, piece in zip(floats, self._flat.split(sizes), strict=True):
            view = piece.view(tensor.shape)
            copies[id(tensor)] = nn.Parameter(view, False) if isinstance(tensor, nn.Parameter) else view
        self._sources = [tensor.detach().view(-1) for tensor in floats]
        self._weights = sum(p.numel() for name, p in model.named_parameters() if not name.startswith("critic."))
        self.model = copy.deepcopy(model, copies)
        self.pull()

    @staticmethod
    def can_copy(model: Model) -> bool:
        """Whether the model is small, and made only of known module types."""
        tensors: list[Tensor] = [*model.parameters(), *model.buffers()]
        return (
            not _global_hooks()
            and all(type(module) in _COPIED and not is_altered(module) for module in model.modules())
            and all(t.is_contiguous() and (t.dtype == torch.float32 or not t.is_floating_point()) for t in tensors)
            and sum(tensor.numel() for tensor in tensors) <= _MAX_COPIED_WEIGHTS
        )

    def pull(self) -> None:
        """Take the newest weights."""
        self._flat.copy_(torch.cat(self._sources))

    def step(self, inputs: Mapping[str, Any]) -> tuple[Tensor, Tensor | None]:
        """`Model.step` of the copy, for numpy inputs."""
        return self.model.step(as_tensors(inputs))

    def suits(self, obs: Any) -> bool:
        """Whether the CPU is the quicker place for so many observations."""
        rows = len(obs if hasattr(obs, "shape") else tree_leaves(obs)[0])
        return rows * self._weights <= _MAX_PRODUCTS


class Backend:
    """The quick ways to run one model. Each is `None` where the model does not allow it.

    Attributes:
        model: The model itself, in torch, which is the reference.
        head: Its `actor`.
        cpu_copy: For a model that is not on the CPU. The numpy functions then read this copy's weights.
        outputs: From stored observations to the distribution's inputs, for a model with no history.
        value: From stored observations to `[row, 1]` values, for the same.
        step: `Model.step`, for a model with a history.
    """

    def __init__(self, model: Model, device: torch.device) -> None:
        self.model, self.head = model, model.actor
        self.cpu_copy: CpuCopy | None = None
        self.outputs: Function | None = None
        self.value: Function | None = None
        self.step: StepFunction | None = None
        if device.type != "cpu":
            if not CpuCopy.can_copy(model):
                return
            self.cpu_copy = CpuCopy(model, is_pinned=device.type == "cuda")
            model = self.cpu_copy.model
        if type(model) is not Model:
            return
        if model.history.is_empty:
            self.outputs = numpy_function(model.encoder, model.actor)
            self.value = None if model.critic is None else numpy_function(model.encoder, model.critic)
        else:
            self.step = _numpy_step(model)


def fingerprint(root: nn.Module) -> list[Any]:
    """A value that stays equal for as long as a `Backend` of the modules in `root` stays right."""
    marks: list[Any] = [_global_hooks()]
    modules: list[Any] = [root]
    for module in modules:  # `compute_single_action` runs this at every call, and plain loops are the fastest
        state = module.__dict__
        if state["_forward_hooks"] or state["_forward_pre_hooks"] or "forward" in state:
            marks.append((id(module), is_altered(module)))
        for tensors in (state["_parameters"], state["_buffers"]):
            if tensors:
                for tensor in tensors.values():
                    if tensor is not None:
                        marks.append(tensor.data_ptr())
        if state["_modules"]:
            for child in state["_modules"].values():
                if child is not None:
                    modules.append(child)
    return marks + modules[1:]
