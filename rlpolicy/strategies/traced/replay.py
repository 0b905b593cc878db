"""Running a graph by replaying the operators of one recorded call."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpolicy.strategies.traced.kernels import Call, calls_for
from rlpolicy.strategies.traced.planning import plan
from rlpolicy.strategies.traced.recording import NotReplayable, Operation, View, mapped, record

# An input this large, such as a rollout of images, is not kept alive while the next is made.
_LARGE_BYTES = 2**20


class Replay:
    """Runs a function of tensors that changes them in place, without autograd, dispatch through Python or allocation.

    The function is recorded when it is first bound, and again when the inputs' layout or a Python number has
    changed. One that cannot be replayed is called as it is, with a warning.

    Args:
        numbers: The places of the inputs that are Python numbers in tensors. Their values become constants.
        has_fixed_shapes: False if some are known to depend on the data.
    """

    def __init__(
        self, function: Callable[..., Any], numbers: Sequence[int] = (), has_fixed_shapes: bool = True
    ) -> None:
        self._function, self._numbers, self._has_fixed_shapes = function, numbers, has_fixed_shapes
        self._program: _Program | None = None
        self._is_replayable = True

    def bind(self, inputs: Sequence[Any]) -> Callable[[int], None]:
        """A function that runs it so many times on these inputs. It holds until the next `bind` or `release`."""
        if self._is_replayable and not (self._program is not None and self._program.take(inputs)):
            self._program = None
            try:
                if not self._has_fixed_shapes:
                    raise NotReplayable("a tensor's shape depends on the data, as that of x[mask] does")
                self._program = _Program(self._function, inputs, self._numbers)
            except Exception as error:  # a fault of the function itself comes again when it is called
                self._is_replayable = False
                reason = str(error) if isinstance(error, NotReplayable) else repr(error)
                warnings.warn(f"The traced update runs through autograd, which is slower: {reason}.", stacklevel=1)
        if self._program is not None:
            return self._program.run

        def call(repeats: int) -> None:
            for _ in range(repeats):
                self._function(*inputs)

        return call

    def release(self) -> None:
        """Let go of the large inputs."""
        if self._program is not None:
            self._program.release()


def _layout(inputs: Sequence[Any]) -> list[Any]:
    """All that a recording assumes of its inputs, but for the numbers that it reads from tensors."""
    first: dict[torch.UntypedStorage, int] = {}
    return [
        (x.shape, x.stride(), x.storage_offset(), x.dtype, first.setdefault(x.untyped_storage(), place))
        if isinstance(x, Tensor)
        else repr(x)
        for place, x in enumerate(inputs)
    ]


class _Program:
    """A recording as a flat list of calls, each bound to its memory."""

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Any], numbers: Sequence[int]) -> None:
        recording = record(function, inputs, numbers)
        once, self._operations, self._memory = plan(recording)
        self._layout, self._numbers = _layout(inputs), {place: inputs[place].item() for place in numbers}
        self._places = {buffer: place for place, buffer in enumerate(recording.inputs) if buffer is not None}
        self._addresses: dict[int, int] = {}
        self._tensors: dict[int, dict[View, Tensor]] = defaultdict(dict)
        self._users: dict[int, set[int]] = defaultdict(set)
        for index, operation in enumerate(self._operations):
            for buffer in operation.read:
                self._users[buffer].add(index)
        self._lowered: list[list[Call] | None] = [None] * len(self._operations)
        self._calls: list[Call] = []
        with torch.inference_mode():
            _run([call for operation in once for call in self._lower(operation)], 1)
        self.take(inputs)

    def _tensor(self, view: View) -> Tensor:
        known = self._tensors[view.buffer]
        if view not in known:
            place = self._memory[view.buffer], view.offset, view.shape, view.strides
            known[view] = torch.empty(0, dtype=view.dtype, device="cpu").set_(*place)
        return known[view]

    def _lower(self, operation: Operation) -> list[Call]:
        arguments = {name: mapped(self._tensor, value) for name, value in operation.arguments.items()}
        return calls_for(operation.operator, arguments, mapped(self._tensor, operation.results))

    def take(self, inputs: Sequence[Any]) -> bool:
        """Work on these inputs from now on, if the recording holds for them."""
        if _layout(inputs) != self._layout or any(inputs[at].item() != x for at, x in self._numbers.items()):
            return False
        for buffer, place in self._places.items():
            if self._addresses.get(buffer) != (address := inputs[place].data_ptr()):
                self._forget(buffer)
                # Holding the memory keeps any other tensor from getting its address.
                self._addresses[buffer], self._memory[buffer] = address, inputs[place].untyped_storage()
        if not self._calls:
            with torch.inference_mode():
                pairs = zip(self._lowered, self._operations, strict=True)
                self._lowered = [self._lower(operation) if calls is None else calls for calls, operation in pairs]
            self._calls = [call for calls in self._lowered for call in calls or ()]
        return True

    def _forget(self, buffer: int) -> None:
        self._tensors.pop(buffer, None)
        for index in self._users[buffer]:
            self._lowered[index], self._calls = None, []

    def release(self) -> None:
        for buffer in [buffer for buffer in self._addresses if self._memory[buffer].nbytes() > _LARGE_BYTES]:
            self._forget(buffer)
            del self._addresses[buffer], self._memory[buffer]

    def run(self, repeats: int) -> None:
        _run(self._calls, repeats)


def _run(calls: list[Call], repeats: int) -> None:
    with torch.inference_mode(), np.errstate(all="ignore"):  # torch gives infinities and NaNs in silence too
        for _ in range(repeats):
            for call in calls:
                call()
