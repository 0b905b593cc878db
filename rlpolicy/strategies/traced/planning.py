"""Shortening a recording, and giving its buffers their memory."""

from collections import defaultdict
from dataclasses import replace

import torch

from rlpolicy.strategies.products import gains_from_a_copy
from rlpolicy.strategies.traced.recording import Operation, Recording, View, aten, leaves, mapped

# A constant has memory of its own for the whole run, so a larger one is computed again in memory that is shared.
_MAX_CONSTANT_BYTES = 2**16


def plan(recording: Recording) -> tuple[list[Operation], list[Operation], dict[int, torch.UntypedStorage]]:
    """The operations to run once, those to run at every call, and the memory of each buffer that is no input."""
    lasting = {buffer for buffer in (*recording.inputs, *recording.outside) if buffer is not None}
    operations = _without_unused(_without_repeats(_with_weights_by_rows(recording)), lasting)
    changed = set[int]().union(*(operation.changed for operation in operations))
    constants, once, always = set[int](), [], []
    for operation in operations:
        is_small = all(recording.sizes[buffer] <= _MAX_CONSTANT_BYTES for buffer in operation.made)
        if operation.is_pure and is_small and operation.read <= constants and not operation.made & changed:
            constants |= operation.made
            once.append(operation)
        else:
            always.append(operation)
    memory = {buffer: torch.UntypedStorage(recording.sizes[buffer]) for buffer in constants}
    return once, always, memory | recording.outside | _shared_memory(always, recording.sizes)


def _with_weights_by_rows(recording: Recording) -> list[Operation]:
    """A small product is up to three times quicker from a copy of a layer's transposed weights than from a view."""
    operations = []
    for operation in recording.operations:
        if operation.operator in (aten.mm.default, aten.addmm.default):
            left, right = operation.arguments.get("mat1") or operation.arguments["self"], operation.arguments["mat2"]
            if gains_from_a_copy(left.shape[0], right.shape, right.strides):
                inner, columns = right.shape
                copy = View(len(recording.sizes), 0, right.shape, (columns, 1), right.dtype)
                recording.sizes.append(inner * columns * right.dtype.itemsize)
                operations.append(Operation(aten.clone.default, {"self": right}, (copy,), set(), True))
                operation = replace(operation, arguments=operation.arguments | {"mat2": copy})
        operations.append(operation)
    return operations


def _without_repeats(operations: list[Operation]) -> list[Operation]:
    """Where an operation repeats an earlier one on unchanged arguments, its readers take the earlier result."""
    changed = set[int]().union(*(operation.changed for operation in operations))
    versions: dict[int, int] = defaultdict(int)
    earlier: dict[str, Operation] = {}
    same_as: dict[int, int] = {}

    def renamed(view: View) -> View:
        return view._replace(buffer=same_as[view.buffer]) if view.buffer in same_as else view

    kept = []
    for operation in operations:
        arguments = {name: mapped(renamed, value) for name, value in operation.arguments.items()}
        operation = replace(operation, arguments=arguments)
        for buffer in operation.changed:
            versions[buffer] += 1
        if operation.is_pure and not operation.made & changed:
            # As text, because 1, 1.0 and True are equal as numbers, but give results of different types.
            layouts = [view and view[1:] for view in operation.results]
            key = repr((operation.operator, arguments, layouts, [versions[b] for b in sorted(operation.read)]))
            if (first := earlier.setdefault(key, operation)) is not operation:
                pairs = zip(leaves(operation.results), leaves(first.results), strict=True)
                same_as |= {repeat.buffer: original.buffer for repeat, original in pairs}
                continue
        kept.append(operation)
    return kept


def _without_unused(operations: list[Operation], lasting: set[int]) -> list[Operation]:
    needed, kept = set(lasting), []
    for operation in reversed(operations):
        if not operation.is_pure or operation.made & needed:
            needed |= operation.read
            kept.append(operation)
    return kept[::-1]


def _shared_memory(operations: list[Operation], sizes: list[int]) -> dict[int, torch.UntypedStorage]:
    """A result takes over memory that nothing reads any more, so that a call's work stays in the cache.

    It never takes that of its own operation's arguments, so a kernel may use its result as scratch space.
    """
    last_use = {buffer: index for index, each in enumerate(operations) for buffer in each.read | each.made}
    memory: dict[int, torch.UntypedStorage] = {}
    free: dict[int, list[torch.UntypedStorage]] = defaultdict(list)
    for index, operation in enumerate(operations):
        for buffer in sorted(operation.made):
            size = sizes[buffer]
            fitting = min((room for room, spare in free.items() if spare and size <= room <= 4 * size), default=None)
            memory[buffer] = torch.UntypedStorage(size) if fitting is None else free[fitting].pop()
        for buffer in sorted(operation.read | operation.made):
            if last_use[buffer] == index and buffer in memory:
                free[memory[buffer].nbytes()].append(memory[buffer])
    return memory
