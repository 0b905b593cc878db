"""The traced path on the CPU: running a graph as a flat list of kernel calls, on memory that is laid out once.

There are three steps. `trace_operators` runs the graph once and lists torch's operators. `_optimize` shortens that
list and gives its buffers their memory. `_Program` binds each operator to a kernel from `kernels`.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tag, Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode

from rlpolicy.strategies.kernels import Call, aten, calls_for, leaves, prefers_contiguous_copy

# An input this large, such as a rollout of images, is not kept alive while the next one is collected.
_LARGE_INPUT_BYTES = 2**20
# A constant has memory of its own for the whole run, so a larger one is computed again in memory that is shared.
_MAX_CONSTANT_BYTES = 2**16
# These take only a shape and a type from their tensor.
_FILL_OPERATORS = {aten.zeros_like, aten.ones_like, aten.full_like, aten.new_zeros, aten.new_ones, aten.new_full}


class NotStaticError(Exception):
    """The function's operators, or their shapes, may differ from one call to the next."""


class StaticExecutor:
    """Runs a function that changes tensors in place, without autograd, torch's dispatch or allocation.

    The function's operators are traced when it is first bound, and again when the inputs' layout or a Python number
    has changed. A function that is not static is called as it is, with a warning.

    Args:
        number_inputs: The indices of the inputs that are Python numbers in tensors. Their values become constants.
        has_fixed_shapes: False if some shapes are known to depend on the data.
    """

    def __init__(
        self, function: Callable[..., Any], number_inputs: Sequence[int] = (), has_fixed_shapes: bool = True
    ) -> None:
        self._function, self._number_inputs, self._has_fixed_shapes = function, number_inputs, has_fixed_shapes
        self._program: _Program | None = None
        self._is_static = True

    def bind(self, inputs: Sequence[Any]) -> Callable[[int], None]:
        """A function that runs it a given number of times on these inputs, until the next `bind` or `release`."""
        if self._program is not None and self._program.accepts(inputs):
            self._program.bind(inputs)
        elif self._is_static:
            self._program = None  # frees its memory before the next one is laid out
            try:
                if not self._has_fixed_shapes:
                    raise NotStaticError("a tensor's shape depends on the data, as that of x[mask] does")
                self._program = _Program(self._function, inputs, self._number_inputs)
            except Exception as error:  # an error of the function itself is raised again when it is called
                self._is_static = False
                reason = str(error) if isinstance(error, NotStaticError) else repr(error)
                warnings.warn(f"The traced update runs through autograd, which is slower: {reason}.", stacklevel=1)
        if self._program is not None:
            return self._program.run

        def call(repeats: int) -> None:
            for _ in range(repeats):
                self._function(*inputs)

        return call

    def release(self) -> None:
        """Drop the references to large inputs."""
        if self._program is not None:
            self._program.release()


# Tracing the operators.


class TensorRef(NamedTuple):
    """A tensor, as a place in one of an `OperatorTrace`'s buffers."""

    buffer: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def _map_leaves(function: Callable[[Any], Any], value: Any, kind: type) -> Any:
    """An operator's argument, with `function` applied to each `kind` in it. Lists become tuples."""
    if isinstance(value, kind):
        return function(value)
    return tuple(_map_leaves(function, item, kind) for item in value) if isinstance(value, list | tuple) else value


@dataclass
class OperatorCall:
    """One call of an operator.

    Attributes:
        arguments: All of them by name, in the operator's order, with a `TensorRef` for each tensor.
        results: One for each tensor that it returns, or `None` where that tensor has no new memory.
        mutated: The buffers that it changes in place.
        is_pure: Whether it does nothing but compute its results from its arguments.
    """

    operator: Any
    arguments: dict[str, Any]
    results: tuple[TensorRef | None, ...]
    mutated: set[int]
    is_pure: bool

    @property
    def reads(self) -> set[int]:
        """The buffers of its arguments."""
        return {ref.buffer for ref in leaves(tuple(self.arguments.values()), TensorRef)}

    @property
    def creates(self) -> set[int]:
        """The buffers of its results."""
        return {ref.buffer for ref in leaves(self.results, TensorRef)}


@dataclass
class OperatorTrace:
    """What one call of a function did. Making a view moves no data, so it is not among the calls.

    Attributes:
        sizes: The bytes of each buffer.
        inputs: The buffer of each input, or `None` for one that is not a tensor.
        external: The memory of the buffers that were neither passed in nor created by a call.
    """

    calls: list[OperatorCall] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    inputs: list[int | None] = field(default_factory=list)
    external: dict[int, UntypedStorage] = field(default_factory=dict)


def trace_operators(
    function: Callable[..., Any], inputs: Sequence[Any], number_inputs: Sequence[int] = ()
) -> OperatorTrace:
    """Run `function` once to see what it does, and then undo that: it changes no input and draws no random number.

    The only tensors that it may read as Python numbers are the inputs at the indices `number_inputs`.
    """
    tracer = _OperatorTracer(inputs, number_inputs)
    # A graph switches these modes with plain calls, so one that fails halfway would leave them switched.
    grad_mode, autocast = torch.enable_grad(), torch.autocast("cpu", enabled=torch.is_autocast_enabled("cpu"))
    try:
        with grad_mode, autocast, torch.random.fork_rng(devices=[]), tracer:
            function(*inputs)
    finally:
        tracer.undo()
    return tracer.trace


class _OperatorTracer(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Any], number_inputs: Sequence[int]) -> None:
        super().__init__()
        self.trace = OperatorTrace()
        self._backups: list[tuple[Tensor, Tensor]] = []
        self._buffers: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()
        self._numbers = [inputs[index] for index in number_inputs]
        self.trace.inputs = [self._ref(x, is_new=True).buffer if isinstance(x, Tensor) else None for x in inputs]
        self._persistent = set(self.trace.inputs)

    def undo(self) -> None:
        """Restore the tensors that outlast the call."""
        for tensor, backup in reversed(self._backups):
            tensor.data.copy_(backup)

    def _ref(self, tensor: Tensor, is_new: bool = False) -> TensorRef:
        is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.layout == torch.strided
        if not is_plain or tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor():
            raise NotStaticError("it has a tensor that is not plain memory on the CPU")
        storage = tensor.untyped_storage()
        if storage not in self._buffers:
            self._buffers[storage] = buffer = len(self.trace.sizes)
            self.trace.sizes.append(storage.nbytes())
            if not is_new:
                self.trace.external[buffer] = storage
                self._persistent.add(buffer)
        offset = int(tensor.storage_offset())
        return TensorRef(self._buffers[storage], offset, tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is aten.lift_fresh.default:  # `torch.tensor([1, 2])`, which each call makes anew
            operator = aten.clone.default
        if operator is aten._local_scalar_dense.default:
            if not any(args[0] is number for number in self._numbers):
                raise NotStaticError("it reads a tensor as a Python number, as .item() and float() do")
            return args[0].item()
        parameters, tags, kwargs = operator._schema.arguments, operator.tags, kwargs or {}
        given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
        given = {parameter.name: given.get(parameter.name, parameter.default_value) for parameter in parameters}
        _check_static(operator, given)
        arguments = {name: _map_leaves(self._ref, value, Tensor) for name, value in given.items()}
        mutated = set() if Tag.inplace_view in tags else self._back_up_mutated(operator, given)

        output = operator(*args, **kwargs)
        results = tuple(
            None if tensor is None or tensor.untyped_storage() in self._buffers else self._ref(tensor, is_new=True)
            for tensor in leaves(output, Tensor | None)
        )
        is_pure = operator.namespace == "aten" and not mutated and Tag.nondeterministic_seeded not in tags
        if operator.overloadpacket in _FILL_OPERATORS and output.numel():
            operator = aten.full.default
            arguments = {"size": tuple(output.shape), "fill_value": output.max().item(), "dtype": output.dtype}
        if any(results) or mutated or output is None:  # a call with no output is a check, such as an assertion
            self.trace.calls.append(OperatorCall(operator, arguments, results, mutated, is_pure and any(results)))
        return output

    def _back_up_mutated(self, operator: Any, given: dict[str, Any]) -> set[int]:
        """Return the buffers that `operator` is about to change, and back up those that outlast the call."""
        names = [each.name for each in operator._schema.arguments if each.alias_info and each.alias_info.is_write]
        if "batch_norm" in operator.name():  # it changes these without declaring so
            names += ["running_mean", "running_var"]
        mutated = set()
        for tensor in leaves([given.get(name) for name in names], Tensor):
            buffer = self._ref(tensor).buffer
            mutated.add(buffer)
            if buffer in self._persistent:
                self._backups.append((tensor, tensor.clone()))
        return mutated


def _check_static(operator: Any, given: dict[str, Any]) -> None:
    if operator is aten.index.Tensor:
        depends_on_data = any(index.dtype in (torch.bool, torch.uint8) for index in leaves(given["indices"], Tensor))
    else:
        depends_on_data = Tag.dynamic_output_shape in operator.tags or Tag.data_dependent_output in operator.tags
    if depends_on_data:
        raise NotStaticError(f"the shape or the Python value that {operator} gives depends on the data")
    if operator.overloadpacket in (aten.resize_, aten.resize_as_, aten.set_) or given.get("generator") is not None:
        raise NotStaticError(f"it calls {operator}")


# Optimizing the trace.


def _optimize(trace: OperatorTrace) -> tuple[list[OperatorCall], list[OperatorCall], dict[int, UntypedStorage]]:
    """The calls to make once, those to make at every run, and the memory of each buffer that is not an input."""
    persistent = {buffer for buffer in (*trace.inputs, *trace.external) if buffer is not None}
    calls = _drop_unused(_drop_repeats(_copy_transposed_weights(trace)), persistent)
    mutated = {buffer for call in calls for buffer in call.mutated}
    constants, once, always = set[int](), [], []
    for call in calls:
        is_small = all(trace.sizes[buffer] <= _MAX_CONSTANT_BYTES for buffer in call.creates)
        if call.is_pure and is_small and call.reads <= constants and not call.creates & mutated:
            constants |= call.creates
            once.append(call)
        else:
            always.append(call)
    memory = {buffer: UntypedStorage(trace.sizes[buffer]) for buffer in constants}
    return once, always, memory | trace.external | _allocate(always, trace.sizes)


def _copy_transposed_weights(trace: OperatorTrace) -> list[OperatorCall]:
    """A small product is up to three times faster from a copy of a layer's transposed weights than from a view."""
    calls = []
    for call in trace.calls:
        if call.operator in (aten.mm.default, aten.addmm.default):
            left, right = call.arguments.get("mat1") or call.arguments["self"], call.arguments["mat2"]
            if prefers_contiguous_copy(left.shape[0], right.shape, right.strides):
                inner, columns = right.shape
                copy = TensorRef(len(trace.sizes), 0, right.shape, (columns, 1), right.dtype)
                trace.sizes.append(inner * columns * right.dtype.itemsize)
                calls.append(OperatorCall(aten.clone.default, {"self": right}, (copy,), set(), is_pure=True))
                call = replace(call, arguments=call.arguments | {"mat2": copy})
        calls.append(call)
    return calls


def _drop_repeats(calls: list[OperatorCall]) -> list[OperatorCall]:
    """Where a call repeats an earlier one on unchanged arguments, its readers take the earlier result."""
    mutated = {buffer for call in calls for buffer in call.mutated}
    versions: dict[int, int] = defaultdict(int)
    earlier: dict[str, OperatorCall] = {}
    same_as: dict[int, int] = {}

    def redirect(ref: TensorRef) -> TensorRef:
        return ref._replace(buffer=same_as[ref.buffer]) if ref.buffer in same_as else ref

    kept = []
    for call in calls:
        arguments = {name: _map_leaves(redirect, value, TensorRef) for name, value in call.arguments.items()}
        call = replace(call, arguments=arguments)
        for buffer in call.mutated:
            versions[buffer] += 1
        if call.is_pure and not call.creates & mutated:
            layouts = [ref and ref[1:] for ref in call.results]
            # As text, because 1, 1.0 and True are equal as numbers, but give results of different types.
            key = repr((call.operator, arguments, layouts, [versions[buffer] for buffer in sorted(call.reads)]))
            first = earlier.setdefault(key, call)
            if first is not call:
                pairs = zip(leaves(call.results, TensorRef), leaves(first.results, TensorRef), strict=True)
                same_as |= {repeat.buffer: original.buffer for repeat, original in pairs}
                continue
        kept.append(call)
    return kept


def _drop_unused(calls: list[OperatorCall], persistent: set[int]) -> list[OperatorCall]:
    needed, kept = set(persistent), []
    for call in reversed(calls):
        if not call.is_pure or call.creates & needed:
            needed |= call.reads
            kept.append(call)
    return kept[::-1]


def _allocate(calls: list[OperatorCall], sizes: list[int]) -> dict[int, UntypedStorage]:
    """Memory for each result. It reuses memory that nothing reads any more, so that a run's work stays in the cache.

    A result never shares memory with the arguments of its own call, so a kernel may use it as scratch space.
    """
    last_use = {buffer: index for index, call in enumerate(calls) for buffer in call.reads | call.creates}
    memory: dict[int, UntypedStorage] = {}
    free: dict[int, list[UntypedStorage]] = defaultdict(list)  # by size
    for index, call in enumerate(calls):
        for buffer in sorted(call.creates):
            needed = sizes[buffer]
            fitting = [size for size, storages in free.items() if storages and needed <= size <= 4 * needed]
            memory[buffer] = free[min(fitting)].pop() if fitting else UntypedStorage(needed)
        for buffer in sorted(call.reads | call.creates):
            if last_use[buffer] == index and buffer in memory:
                free[memory[buffer].nbytes()].append(memory[buffer])
    return memory


# Binding the calls to kernels.


class _Program:
    """An optimized trace as a flat list of kernel calls. When an input moves, only its readers are bound again."""

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Any], number_inputs: Sequence[int]) -> None:
        trace = trace_operators(function, inputs, number_inputs)
        once, self._calls, self._memory = _optimize(trace)
        self._layout = _layout(inputs)
        self._numbers = {index: inputs[index].item() for index in number_inputs}
        self._input_of = {buffer: index for index, buffer in enumerate(trace.inputs) if buffer is not None}
        self._addresses: dict[int, int] = {}
        self._tensors: dict[int, dict[TensorRef, Tensor]] = defaultdict(dict)
        self._readers: dict[int, set[int]] = defaultdict(set)
        for index, call in enumerate(self._calls):
            for buffer in call.reads:
                self._readers[buffer].add(index)
        self._kernels_by_call: list[list[Call] | None] = [None] * len(self._calls)
        self._kernels: list[Call] = []
        with torch.inference_mode():
            _run_kernels([kernel for call in once for kernel in self._lower(call)], 1)
        self.bind(inputs)

    def accepts(self, inputs: Sequence[Any]) -> bool:
        """Whether the trace holds for these inputs."""
        return _layout(inputs) == self._layout and all(inputs[at].item() == x for at, x in self._numbers.items())

    def bind(self, inputs: Sequence[Any]) -> None:
        """Work on these inputs from now on."""
        for buffer, index in self._input_of.items():
            address = inputs[index].data_ptr()
            if self._addresses.get(buffer) != address:
                self._unbind(buffer)
                # Holding the memory keeps any other tensor from getting its address.
                self._addresses[buffer], self._memory[buffer] = address, inputs[index].untyped_storage()
        if not self._kernels:
            with torch.inference_mode():
                pairs = zip(self._kernels_by_call, self._calls, strict=True)
                self._kernels_by_call = [self._lower(call) if kernels is None else kernels for kernels, call in pairs]
            self._kernels = [kernel for kernels in self._kernels_by_call for kernel in kernels or ()]

    def run(self, repeats: int) -> None:
        _run_kernels(self._kernels, repeats)

    def release(self) -> None:
        for buffer in [buffer for buffer in self._addresses if self._memory[buffer].nbytes() > _LARGE_INPUT_BYTES]:
            self._unbind(buffer)
            del self._addresses[buffer], self._memory[buffer]

    def _unbind(self, buffer: int) -> None:
        self._tensors.pop(buffer, None)
        for index in self._readers[buffer]:
            self._kernels_by_call[index] = None
            self._kernels = []

    def _lower(self, call: OperatorCall) -> list[Call]:
        arguments = {name: _map_leaves(self._tensor, value, TensorRef) for name, value in call.arguments.items()}
        return calls_for(call.operator, arguments, _map_leaves(self._tensor, call.results, TensorRef))

    def _tensor(self, ref: TensorRef) -> Tensor:
        known = self._tensors[ref.buffer]
        if ref not in known:
            empty = torch.empty(0, dtype=ref.dtype, device="cpu")
            known[ref] = empty.set_(self._memory[ref.buffer], ref.offset, ref.shape, ref.strides)
        return known[ref]


def _layout(inputs: Sequence[Any]) -> list[Any]:
    """All that a trace assumes of its inputs, including which share memory, but not the numbers that it reads."""
    first: dict[UntypedStorage, int] = {}
    return [
        (x.shape, x.stride(), x.storage_offset(), x.dtype, first.setdefault(x.untyped_storage(), index))
        if isinstance(x, Tensor)
        else repr(x)
        for index, x in enumerate(inputs)
    ]


def _run_kernels(kernels: list[Call], repeats: int) -> None:
    with torch.inference_mode(), np.errstate(all="ignore"):  # torch too gives infinities and NaNs without a warning
        for _ in range(repeats):
            for kernel in kernels:
                kernel()
