"""Recording the operators that a function runs, and the memory that each reads and writes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tag, Tensor
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
# These take only a shape and a type from their tensor.
_FILLED = {aten.zeros_like, aten.ones_like, aten.full_like, aten.new_zeros, aten.new_ones, aten.new_full}


class NotReplayable(Exception):
    """The function's operators, or their shapes, may differ from one call to the next."""


class View(NamedTuple):
    """A tensor, as a place in one of a `Recording`'s buffers."""

    buffer: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def mapped(function: Callable[[Any], Any], value: Any, kind: type = View) -> Any:
    """An operator's argument, with `function` applied to each `kind` in it. Lists become tuples."""
    if isinstance(value, kind):
        return function(value)
    return tuple(mapped(function, item, kind) for item in value) if isinstance(value, list | tuple) else value


def leaves(value: Any, kind: type = View) -> Iterator[Any]:
    """Each `kind` in an operator's argument or result."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item, kind)


@dataclass
class Operation:
    """One call of an operator.

    Attributes:
        arguments: All of them by name, in the operator's order, with a `View` for each tensor.
        results: One for each tensor that it returns, or `None` where that is no new memory.
        changed: The buffers that it changes in place.
        is_pure: Whether it does nothing but compute its results from its arguments.
    """

    operator: Any
    arguments: dict[str, Any]
    results: tuple[View | None, ...]
    changed: set[int]
    is_pure: bool

    @property
    def read(self) -> set[int]:
        return {view.buffer for view in leaves(tuple(self.arguments.values()))}

    @property
    def made(self) -> set[int]:
        return {view.buffer for view in leaves(self.results)}


@dataclass
class Recording:
    """What one call of a function did. Making a view moves no data, so it leaves no operation.

    Attributes:
        sizes: The bytes of each buffer.
        inputs: The buffer of each input, or `None` for one that is no tensor.
        outside: The buffers that were neither passed in nor made by an operation.
    """

    operations: list[Operation] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    inputs: list[int | None] = field(default_factory=list)
    outside: dict[int, torch.UntypedStorage] = field(default_factory=dict)


def record(function: Callable[..., Any], inputs: Sequence[Any], numbers: Sequence[int] = ()) -> Recording:
    """Run `function` once to see what it does, and then undo that: it changes no input and draws no random number.

    Of its tensors it may read as Python numbers only those at the places in `numbers`.
    """
    recorder = _Recorder(inputs, numbers)
    # A graph switches these with plain calls, so one that fails halfway would leave them switched.
    grad_mode, autocast = torch.enable_grad(), torch.autocast("cpu", enabled=torch.is_autocast_enabled("cpu"))
    try:
        with grad_mode, autocast, torch.random.fork_rng(devices=[]), recorder:
            function(*inputs)
    finally:
        for tensor, before in reversed(recorder.originals):
            tensor.data.copy_(before)
    return recorder.recording


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Any], numbers: Sequence[int]) -> None:
        super().__init__()
        self.recording = Recording()
        self.originals: list[tuple[Tensor, Tensor]] = []
        self._buffers: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()
        self._numbers = [inputs[place] for place in numbers]
        self.recording.inputs = [self._view(x, is_new=True).buffer if isinstance(x, Tensor) else None for x in inputs]
        self._lasting = set(self.recording.inputs)

    def _view(self, tensor: Tensor, is_new: bool = False) -> View:
        is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.layout == torch.strided
        if not is_plain or tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor():
            raise NotReplayable("it has a tensor that is not plain memory on the CPU")
        storage = tensor.untyped_storage()
        if storage not in self._buffers:
            self._buffers[storage] = buffer = len(self.recording.sizes)
            self.recording.sizes.append(storage.nbytes())
            if not is_new:
                self.recording.outside[buffer] = storage
                self._lasting.add(buffer)
        offset = int(tensor.storage_offset())
        return View(self._buffers[storage], offset, tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is aten.lift_fresh.default:  # `torch.tensor([1, 2])`, which each call makes anew
            operator = aten.clone.default
        if operator is aten._local_scalar_dense.default:
            if not any(args[0] is number for number in self._numbers):
                raise NotReplayable("it reads a tensor as a Python number, as .item() and float() do")
            return args[0].item()
        parameters, tags, kwargs = operator._schema.arguments, operator.tags, kwargs or {}
        given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
        given = {parameter.name: given.get(parameter.name, parameter.default_value) for parameter in parameters}
        _refuse_unless_static(operator, given)
        arguments = {name: mapped(self._view, value, Tensor) for name, value in given.items()}
        changed = set() if Tag.inplace_view in tags else self._prepare_changes(operator, given)

        output = operator(*args, **kwargs)
        results = tuple(
            None if tensor is None or tensor.untyped_storage() in self._buffers else self._view(tensor, is_new=True)
            for tensor in leaves(output, Tensor | None)  # type: ignore[arg-type]
        )
        is_pure = operator.namespace == "aten" and not changed and Tag.nondeterministic_seeded not in tags
        if operator.overloadpacket in _FILLED and output.numel():
            operator, arguments = aten.full.default, {"size": tuple(output.shape), "fill_value": output.max().item()}
            arguments["dtype"] = output.dtype
        if any(results) or changed or output is None:  # the last is a check, such as an assertion
            self.recording.operations.append(Operation(operator, arguments, results, changed, is_pure and any(results)))
        return output

    def _prepare_changes(self, operator: Any, given: dict[str, Any]) -> set[int]:
        """The buffers that `operator` is about to change. What outlasts the call is copied first."""
        names = [each.name for each in operator._schema.arguments if each.alias_info and each.alias_info.is_write]
        if "batch_norm" in operator.name():  # it changes these without declaring so
            names += ["running_mean", "running_var"]
        changed = set()
        for tensor in leaves([given.get(name) for name in names], Tensor):
            changed.add(buffer := self._view(tensor).buffer)
            if buffer in self._lasting:
                self.originals.append((tensor, tensor.clone()))
        return changed


def _refuse_unless_static(operator: Any, given: dict[str, Any]) -> None:
    if operator is aten.index.Tensor:
        depends_on_data = any(index.dtype in (torch.bool, torch.uint8) for index in leaves(given["indices"], Tensor))
    else:
        depends_on_data = Tag.dynamic_output_shape in operator.tags or Tag.data_dependent_output in operator.tags
    if depends_on_data:
        raise NotReplayable(f"the shape or the Python value that {operator} gives depends on the data")
    if operator.overloadpacket in (aten.resize_, aten.resize_as_, aten.set_) or given.get("generator") is not None:
        raise NotReplayable(f"it calls {operator}")
