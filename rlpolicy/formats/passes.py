"""Passes over the files: one that reads everything, one that plans shards, and one that reads a shard."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from rlpolicy.errors import DataError
from rlpolicy.formats.arrow import pa
from rlpolicy.formats.blocks import Block, Cells, Chunk, Source, reading
from rlpolicy.formats.census import DatasetIndex, Numbering, ends, rows_by, seats, trajectories
from rlpolicy.formats.copies import Copies
from rlpolicy.formats.episodes import Tree, map_tree
from rlpolicy.formats.hashes import among, row_hashes, text_hashes
from rlpolicy.formats.mapping import SCANNED, Mapper
from rlpolicy.formats.rows import SKIPPED, Rows, Rules, Steps
from rlpolicy.formats.schema import FLAGS, IDS, Schema, lacking, mentioned

_UNREAD = "Skipped {count} line<|s> or row<|s> that could not be read at all; each may have held many steps."


def _mark_stale(steps: Steps) -> None:
    """Mark final observations that are another episode's first, as an environment that resets itself gives them."""
    key = trajectories(steps)
    order = np.argsort(key, kind="stable")
    begins = np.r_[True, (np.diff(key[order]) != 0) | ends(steps.columns)[order[:-1]]]
    firsts, lasts = order[begins], order[np.r_[begins[1:], True]]
    stale = steps.columns["_stale"] = np.zeros(len(steps), bool)
    if "new_obs" in steps.columns and len(firsts) > 1:
        openings, finals = row_hashes(steps.columns["obs"], firsts), row_hashes(steps.columns["new_obs"], lasts)
        if np.diff(ordered := np.sort(openings)).all():
            found = among(finals, ordered)
            stale[lasts] = found & (finals != openings)
        else:  # where observations repeat, one match is chance; and if they never change, a match does no harm
            found = finals[:-1] == openings[1:]
            found &= (finals != row_hashes(steps.columns["obs"], lasts)).any()
        stale[lasts] |= found.sum() >= 0.9 * (len(lasts) - 1)  # the last episode has no next one to compare with


@dataclass
class _Pass:
    """One pass over some of the chunks.

    Attributes:
        copies: Given if files are to be compared with each other.
        needs_all: Whether a light pass has met what only a full one can judge.
    """

    schema: Schema
    rules: Rules
    copies: Copies | None = None
    needs_all: bool = False
    categories: dict[tuple[str, str], Tree] = field(default_factory=dict)
    numbering: Numbering = field(default_factory=Numbering)
    census: DatasetIndex = field(default_factory=DatasetIndex)
    notes: list[tuple[str, int, str]] = field(default_factory=list)

    def chunks(self, source: Source, keys: Sequence[Any] | None = None, light: bool = False) -> Iterator[Chunk]:
        def needed(names: list[str]) -> list[str]:
            chosen = self.schema.resolve([*source.in_path, *names], source.name)
            used = {column for name in SCANNED for column in mentioned(chosen.get(name))}
            return [name for name in names if name in used or any(c.startswith(f"{name}.") for c in used)]

        with reading(source.name):
            yield from source.chunks(keys, needed if light else list)

    def steps(self, chunk: Chunk, source: Source, number: int, light: bool = False) -> Iterator[Steps]:
        """The rows of a chunk, each part of one module and layout; with `light`, only their ids and flags."""
        for block in chunk.blocks:
            with reading(source.name):
                parts = self._steps(block, source, number, light)
            yield from parts

    def _steps(self, block: Block, source: Source, number: int, light: bool) -> list[Steps]:
        rows = len(block.places)
        constant = {name: Cells(pa.repeat(pa.scalar(v, pa.string()), rows)) for name, v in source.in_path.items()}
        mapper = Mapper(
            replace(block, columns=constant | block.columns), source, number, self.schema, self.rules.skip_bad_rows
        )
        if not mapper.chosen:
            self.notes.append((_UNREAD, mapper.size, mapper.first_fault))
            return []
        chosen, scanned = mapper.chosen.keys(), mapper.scan()
        self._find_episodes(mapper, scanned)
        if "rewards" not in chosen:
            place = f"{source.name}, {source.unit} {block.places[0]}," if source.origin.format == "rllib-json" else ""
            message = lacking(place or source.name, list(block.columns), mapper.chosen)
            self.rules = replace(self.rules, no_rewards=message)
        parts = [scanned] if light else self._complete(mapper, scanned)
        names = {"action_logp" if name == "action_prob" else name for name in chosen} - {*IDS, *FLAGS, "new_obs"}
        names = {name for name in names if not name.startswith("_")}
        # Minari numbers its episodes too, though each dataset's get a prefix.
        compared = (scanned.columns["_made_up"] | scanned.columns["_counted"]).any() or "minari" in source.origin.format
        for part in parts:
            self.census.add(part, names)
            if self.copies is not None and compared and light:
                self.needs_all = True
            elif self.copies is not None and compared:
                self.copies.add(part)
            if not light and not source.origin.keeps_episodes:
                _mark_stale(part)
        self.needs_all |= len(self.census.agents) > 1  # their shapes decide their groups
        return parts

    def _find_episodes(self, mapper: Mapper, scanned: Steps) -> None:
        """Give the rows ids, and gather what they say of how episodes end."""
        chosen, flags, end_flag = mapper.chosen, mapper.flags, None
        if "_episode_starts" in chosen and "eps_id" not in chosen and flags <= {"terminateds"}:
            end_flag = "truncateds" if flags else "dones"
        self.numbering.label(scanned, mapper.source, mapper.block.stream, "new_obs" in chosen, end_flag)
        is_told = chosen.get("dones") is True
        if (flags == {"dones"} and not is_told) or end_flag == "dones":
            self.census.add_dones(scanned, mapper.numbers("rewards"))
        is_unmarked = not (flags or chosen.keys() & {"eps_id", "t", "_episode_starts"})
        if is_unmarked and "new_obs" not in chosen:
            self.rules = replace(self.rules, is_unmarked=True)
        in_cells = not any(isinstance(chosen[name], list) for name in ("obs", "actions"))
        are_apart = is_unmarked or len(scanned.labels["eps_id"]) == len(scanned)
        if self.rules.rows_stand_alone and (is_told or "t" in chosen or not (in_cells and are_apart)):
            self.rules = replace(self.rules, rows_stand_alone=False)

    def _complete(self, mapper: Mapper, scanned: Steps) -> list[Steps]:
        each = rows_by(seats(scanned))
        if len(each) > 1 and len(scanned.labels["module_id"]) == 1:
            try:  # agents that are alike need not be taken apart
                together = mapper.of_rows(np.arange(mapper.size))
                together.skip, together.first_fault = False, ""
                parts = [together.complete(scanned)]
                self.categories |= together.categories
                return parts
            except DataError:
                pass
        parts = []
        for rows in each:
            own, steps = (mapper.of_rows(rows), scanned.select(rows)) if len(each) > 1 else (mapper, scanned)
            parts.append(own.complete(steps))
            self.categories |= own.categories
            if own.first_fault:
                self.notes.append((SKIPPED, 0, own.first_fault))
        return parts

    def conclude(self, sources: list[Source]) -> Rules:
        if not self.census.agents:
            why = f": {self.notes[0][2]}" if self.notes else ""
            raise DataError(f"{sources[0].name} holds no steps{why}.")
        rules = self.census.conclude(self.rules, sources[0].origin.format == "rlpolicy")
        for name in sorted(set().union(*rules.partial.values())):
            self.notes.append((f"Left out the column {name!r:.60}, which only some of the data has.", 1, ""))
        copies = None if self.copies is None else self.copies.find()
        return replace(rules, closed=dict(self.numbering.closed), copies=copies)


def _joined(parts: list[Steps], rules: Rules) -> list[Steps]:
    alike: dict[tuple[str, str], list[Steps]] = {}
    for part in parts:
        module = part.labels["module_id"][part.columns["module_id"][0]].as_py()
        for name in rules.partial.get(module, ()):
            part.columns.pop(name, None)
        alike.setdefault((module, part.layout), []).append(part)
    joined = [Steps.concatenate(each) for each in alike.values()]
    for index, steps in enumerate(joined):
        if (np.diff(steps.columns["_place"]) < 0).any():
            joined[index] = steps.select(np.argsort(steps.columns["_place"], kind="stable"))
        else:  # Arrow's memory is read-only, and so is that of a cell that was unpickled
            steps.columns = map_tree(lambda leaf: np.require(leaf, requirements="W"), steps.columns)
    return joined


@dataclass(repr=False)
class Shard:
    """Some whole episodes of a recording, not yet read. It can be pickled.

    Attributes:
        steps: Its rows, with any duplicates and bad rows.
        size: An estimate of their bytes in memory.
    """

    steps: int
    size: int
    _episodes: np.ndarray
    _chunks: dict[int, tuple[Source, dict[Any, Numbering]]]
    _schema: Schema
    _rules: Rules
    _notes: list[tuple[str, int, str]]

    def rows(self) -> Rows:
        """The steps of its episodes, for `assemble`. Other episodes' steps are dropped chunk by chunk."""
        parts, scan = [], _Pass(self._schema, self._rules)
        for number, (source, numberings) in self._chunks.items():
            for chunk in scan.chunks(source, list(numberings)):
                scan.numbering = numberings[chunk.key].clone()
                for steps in scan.steps(chunk, source, number):
                    own = among(text_hashes(steps.labels["eps_id"]), self._episodes)[steps.columns["eps_id"]]
                    if own.any():
                        parts.append(steps if own.all() else steps.select(own))
        if sum(map(len, parts)) != self.steps:
            raise DataError(f"{source.name} or a file before it changed after it was scanned. Start again.")
        examples = [note for note in scan.notes if not note[1]]
        return Rows(_joined(parts, self._rules), self._rules, self._notes + examples, scan.categories)


@dataclass
class Reader:
    """The files of a recording, and how to read them."""

    sources: list[Source]
    schema: Schema
    rules: Rules

    def _whole_pass(self) -> _Pass:
        return _Pass(self.schema, self.rules, Copies() if len(self.sources) > 1 else None)

    def rows(self) -> Rows:
        """Everything."""
        scan, parts = self._whole_pass(), list[Steps]()
        for number, source in enumerate(self.sources):
            for chunk in scan.chunks(source):
                parts += scan.steps(chunk, source, number)
        rules = scan.conclude(self.sources)
        return Rows(_joined(parts, rules), rules, scan.notes, scan.categories)

    def _sample(self, source: Source) -> tuple[list[Steps], float]:
        """The first steps of a file, and their share of it."""
        scan = _Pass(self.schema, self.rules)
        for chunk in scan.chunks(source):
            if parts := list(scan.steps(chunk, source, 0)):
                return parts, chunk.share
        return [], 1.0

    @cached_property
    def sizes(self) -> tuple[int, float]:
        """The bytes of all rows and of the widest, if they are like the first of the largest file of their kind."""
        total, widths = 0.0, []
        for kind, largest in {type(one): one for one in sorted(self.sources, key=lambda one: one.weight)}.items():
            parts, share = self._sample(largest)
            weight = sum(source.weight for source in self.sources if type(source) is kind)
            total += sum(part.nbytes for part in parts) / share * weight / max(largest.weight, 1)
            widths += [part.nbytes / len(part) for part in parts]
        return int(total), max(widths, default=1)

    def shards(self, max_bytes: int) -> Iterator[Shard]:
        """Episodes in the order of their first rows, dealt into shards."""
        row_bytes, scan, light = self.sizes[1], self._whole_pass(), True
        while (found := self._scan(scan, light)) is None:
            scan, light = self._whole_pass(), False
        rules = scan.conclude(self.sources)
        chunks, hashes, counts = found
        episodes, first, which = np.unique(np.concatenate(hashes), return_index=True, return_inverse=True)
        lengths = np.bincount(which, np.concatenate(counts))
        order = np.argsort(first)
        reached = np.cumsum(lengths[order])
        edges = [0]
        while edges[-1] < len(order):
            budget = (reached[edges[-1] - 1] if edges[-1] else 0) + max_bytes / row_bytes
            edges.append(max(edges[-1] + 1, int(np.searchsorted(reached, budget, "right"))))
        shard_of = np.empty(len(order), np.int32)
        shard_of[order] = np.repeat(np.arange(len(edges) - 1), np.diff(edges))
        visits: list[dict[int, tuple[Source, dict[Any, Numbering]]]] = [{} for _ in edges[1:]]
        within = np.split(shard_of[which], np.cumsum([len(part) for part in hashes]))
        for (number, key, numbering), shards in zip(chunks, within, strict=False):
            for shard in np.unique(shards):
                visits[shard].setdefault(number, (self.sources[number], {}))[1][key] = numbering
        for shard, own in enumerate(np.split(order, edges[1:-1])):
            steps, notes = int(lengths[own].sum()), [] if shard else [note for note in scan.notes if note[1]]
            yield Shard(steps, int(steps * row_bytes), episodes[np.sort(own)], visits[shard], self.schema, rules, notes)

    def _scan(self, scan: _Pass, light: bool) -> tuple[list[Any], list[np.ndarray], list[np.ndarray]] | None:
        """Each chunk, with the hash and the rows of each episode in it; `None` if a light scan will not do."""
        chunks, hashes, counts = [], [], []
        for number, source in enumerate(self.sources):
            for chunk in scan.chunks(source, light=light):
                before = scan.numbering.clone()
                for steps in scan.steps(chunk, source, number, light):
                    chunks.append((number, chunk.key, before))
                    hashes.append(text_hashes(steps.labels["eps_id"]))
                    counts.append(np.bincount(steps.columns["eps_id"]).astype(np.int32))
                if light and scan.needs_all:
                    return None
        return chunks, hashes, counts
