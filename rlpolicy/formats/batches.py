"""RLlib's sample batches, each with a list, an array or a compressed cell for each column, gathered into blocks."""

from collections import Counter
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from rlpolicy.formats.arrow import pa
from rlpolicy.formats.blocks import Block, Cells, cause_of
from rlpolicy.formats.cells import Unreadable
from rlpolicy.formats.episodes import layout, map_tree
from rlpolicy.formats.pickles import PACKED, Unpickler

BATCH_TYPES = ("SampleBatch", "MultiAgentBatch")


def _length(value: Any) -> int | None:
    """The steps in a column, or `None` if its parts disagree."""
    if isinstance(value, dict | tuple):
        lengths = set(map(_length, value.values() if isinstance(value, dict) else value))
        return lengths.pop() if len(lengths) == 1 else None
    return len(value) if isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim) else None


def _steps_of(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [dict(zip(value, step, strict=True)) for step in zip(*map(_steps_of, value.values()), strict=True)]
    return list(zip(*map(_steps_of, value), strict=True)) if isinstance(value, tuple) else list(value)


def _is_tree(value: Any) -> bool:
    if isinstance(value, dict | tuple):
        return all(map(_is_tree, value.values() if isinstance(value, dict) else value))
    return isinstance(value, np.ndarray)


def _tupled(value: Any, size: int) -> Any:
    """JSON has no tuples: a list of lists that is not as long as the batch is taken for the parts of one."""
    if isinstance(value, dict):
        return {key: _tupled(part, size) for key, part in value.items()}
    is_parts = isinstance(value, list) and len(value) != size and all(isinstance(p, list | dict) for p in value)
    return tuple(_tupled(part, size) for part in value) if is_parts else value


def _like(value: Any, model: Any) -> Any:
    """`value` with tuples where `model` has them, also in a batch with as many steps as a tuple has parts."""
    if isinstance(model, dict) and isinstance(value, dict):
        return {key: _like(part, model.get(key)) for key, part in value.items()}
    is_parts = isinstance(model, tuple) and isinstance(value, list) and len(value) == len(model)
    return tuple(map(_like, value, model)) if is_parts else value


class Batches:
    """Collects batches. Cells are unpacked only when their column is looked at."""

    def __init__(self) -> None:
        self._unpickler = Unpickler()
        self._runs: list[tuple[Any, list[tuple[int, int, Any]]]] = []
        self._latest: dict[Any, int] = {}

    def add(self, place: int, record: dict[str, Any] | str) -> None:
        """Add one `SampleBatch` or `MultiAgentBatch`, or the reason why there is none."""
        if isinstance(record, str):
            self._runs.append((None, [(place, 1, record)]))
        elif record.get("type") != "MultiAgentBatch":
            self.add_steps(place, {name: v for name, v in record.items() if name not in ("type", "policy_batches")})
        elif not isinstance(policies := record.get("policy_batches"), dict):
            self.add(place, "it has no policy_batches")
        else:
            for module, batch in policies.items():
                if isinstance(batch, dict):
                    self.add_steps(place, batch | {"module_id": module})
                elif batch is not None:  # in Parquet, a policy without steps in this batch is null
                    self.add(place, f"the batch of {module!r:.60} is not an object")

    def add_steps(self, place: int, batch: dict[str, Any]) -> None:
        """Add one policy's columns. An id given as text stands for every step."""
        per_sequence = ("seq_lens", "state_in_") if batch.get("seq_lens") is not None else ()
        batch = {
            name: value for name, value in batch.items() if value is not None and not name.startswith(per_sequence)
        }
        try:
            size = self._size(batch)
        except ValueError as error:
            return self.add(place, cause_of(error))
        if size:
            module, names = str(batch.get("module_id"))[:300], frozenset(batch)
            if module not in self._latest or self._runs[self._latest[module]][0] != names:
                self._latest[module] = len(self._runs)
                self._runs.append((names, []))
            self._runs[self._latest[module]][1].append((place, size, batch))

    def _size(self, batch: dict[str, Any]) -> int:
        if "rewards" in batch:
            batch["rewards"] = self._unpickler.expand(batch["rewards"])
            lengths = Counter([_length(batch["rewards"])])
        else:
            lengths = Counter(len(value) for value in batch.values() if isinstance(value, list))
        if not lengths or (size := lengths.most_common(1)[0][0]) is None:
            raise ValueError("it has no list of rewards")
        return size

    def blocks(self) -> list[Block]:
        """One for each run of batches with the same policy and columns."""
        made = []
        for names, run in self._runs:
            places = np.repeat([place for place, _, _ in run], [size for _, size, _ in run])
            if names is None:
                made.append(Block({}, places, {0: run[0][2]}))
            else:
                made.append(Block({name: partial(self._column, name, run) for name in run[0][2]}, places))
        return made

    def _column(self, name: str, run: list[tuple[int, int, Any]]) -> Any:
        sizes, values = [size for _, size, _ in run], [batch[name] for _, _, batch in run]
        if all(isinstance(value, str) and not value.startswith(PACKED) for value in values):
            return Cells(pa.array(values).take(np.repeat(np.arange(len(run)), sizes)))
        for index, value in enumerate(values):
            try:
                values[index] = self._unpickler.expand(value)
            except ValueError as error:
                values[index] = [Unreadable(cause_of(error))] * sizes[index]
        odd = next((index for index, value in enumerate(values) if _length(value) != sizes[index]), None)
        if odd is not None and _length(model := _tupled(values[odd], sizes[odd])) == sizes[odd]:
            tuples = [_like(value, model) for value in values]
            if 2 * sum(own is not value for own, value in zip(tuples, values, strict=True)) > len(values):
                values = tuples
        for index, (value, size) in enumerate(zip(values, sizes, strict=True)):
            if (length := _length(value)) != size:
                found = "no list of one entry a step" if length is None else f"{length} entries"
                values[index] = [Unreadable(f"it has {found}, but the batch has {size} steps")] * size
        if all(map(_is_tree, values)) and len(set(map(layout, values))) == 1:
            return map_tree(lambda *parts: np.concatenate(parts), *values)
        return list(chain.from_iterable(value if isinstance(value, list) else _steps_of(value) for value in values))
