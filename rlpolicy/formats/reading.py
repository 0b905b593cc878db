"""Reading recorded data, whole or in shards."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, overload

import numpy as np

from rlpolicy.arguments import choice, count, flag
from rlpolicy.errors import DataError
from rlpolicy.formats.assembly import assemble
from rlpolicy.formats.census import final_rewards_stand_out
from rlpolicy.formats.episodes import Episode, Episodes, Origin
from rlpolicy.formats.files import Paths
from rlpolicy.formats.passes import Reader, Shard
from rlpolicy.formats.rows import Rows, Rules
from rlpolicy.formats.schema import SCHEMA_REORDERED, Schema, align_schema, merge_schemas
from rlpolicy.formats.sources import find_sources, origin_of
from rlpolicy.formats.spaces import Ranges
from rlpolicy.formats.summary import summarize
from rlpolicy.formats.units import infer_action_units

__all__ = [
    "DONES",
    "SCHEMA_REORDERED",
    "Paths",
    "Ranges",
    "ReadEpisodes",
    "Recording",
    "Rows",
    "Shard",
    "align_schema",
    "assemble",
    "final_rewards_stand_out",
    "infer_action_units",
    "merge_schemas",
    "read_episodes",
]

DONES = ("auto", "terminated", "truncated", "time_limit")
SUMMARY_SHARD_BYTES = 256 << 20


@dataclass(repr=False)
class ReadEpisodes(Sequence[Episode]):
    """All episodes of a recording, in the order of its files.

    Attributes:
        groups: The same episodes in columns: under `""` for one agent, or else by module or agent.
        origin: What the files say about them, and notes on what reading them found.
    """

    groups: dict[str, Episodes]
    origin: Origin

    @property
    def steps(self) -> int:
        """The steps of all episodes and agents."""
        return sum(group.steps for group in self.groups.values())

    @cached_property
    def _order(self) -> np.ndarray:
        places = [np.zeros(len(g)) if g.places is None else g.places for g in self.groups.values()]
        return np.argsort(np.concatenate(places), kind="stable")

    def __len__(self) -> int:
        return sum(map(len, self.groups.values()))

    @overload
    def __getitem__(self, index: int) -> Episode: ...
    @overload
    def __getitem__(self, index: slice) -> list[Episode]: ...
    def __getitem__(self, index: int | slice) -> Episode | list[Episode]:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        position = int(self._order[index])
        for group in self.groups.values():
            if position < len(group):
                break
            position -= len(group)
        return group[position]

    def __repr__(self) -> str:
        return f"<{len(self):,} episodes with {self.steps:,} steps, from {self.origin.format}>"


class Recording:
    """Files of recorded steps, found and recognised but not yet read.

    Args:
        path: A file, a folder (searched recursively), a glob, or a list of these.
        schema: The files' names for our columns, such as `{"rewards": "profit", "obs": ["price", "stock"]}`.
        action_units: `policy` (about -1 to 1) or `environment`, for continuous actions. By default the data's.
        skip_bad_rows: Leave out and count rows that cannot be read or learned from, instead of stopping.
        dones: What an end means where no flag says which kind it is: `terminated`, `truncated`, `time_limit` (those
            that pile up at the greatest length are truncated, and the others terminal), or `auto`.
        ignore_final_observation: Trust no observation after an episode's last step.

    Attributes:
        origin: The format, the action units, and any spaces that the files declare.
        files: The paths, in the order in which they are read.
    """

    def __init__(
        self,
        path: Paths,
        schema: Mapping[str, Any] | None = None,
        *,
        action_units: str | None = None,
        skip_bad_rows: bool = False,
        dones: str = "auto",
        ignore_final_observation: bool = False,
    ) -> None:
        if action_units is not None:
            choice("action_units", action_units, ("policy", "environment"))
        rules = Rules(
            flag("skip_bad_rows", skip_bad_rows),
            choice("dones", dones, DONES),
            flag("ignore_final_observation", ignore_final_observation),
        )
        checked = Schema(schema)
        sources, notes = find_sources(path, checked)
        self.origin = origin_of(sources, action_units, notes)
        for name, space in (("obs", "observation_space"), ("actions", "action_space")):
            if checked.given.get(name, name) != name:  # what the files declare is the space of another column
                setattr(self.origin, space, None)
                self.origin.agent_spaces = {}
        self.files = [source.path for source in sources]
        self._reader = Reader(sources, checked, replace(rules, files=[(s.name, s.unit) for s in sources]))

    @cached_property
    def size(self) -> int:
        """An estimate of the bytes that the rows take in memory, from the first few megabytes."""
        return self._reader.sizes[0]

    def rows(self) -> Rows:
        """All steps, as the files hold them."""
        return self._reader.rows()

    def read(self) -> ReadEpisodes:
        """All episodes."""
        origin = self.origin.copy()
        if not (groups := assemble(self.rows(), origin)):
            raise DataError(f"No row of {self.files[0]} can be used. {' '.join(origin.notes)}")
        return ReadEpisodes(groups, origin)

    def shards(self, max_bytes: int) -> list[Shard]:
        """Parts of about `max_bytes` at most that hold each episode once, and whole. This scans all the files."""
        return list(self._reader.shards(count("max_bytes", max_bytes)))

    def summary(self) -> dict[str, Any]:
        """The figures that `rlpolicy inspect` shows, as plain data. Large data is read shard by shard."""
        origin = self.origin.copy()
        parts = self.shards(SUMMARY_SHARD_BYTES) if self.size > SUMMARY_SHARD_BYTES else [self]
        return summarize((assemble(part.rows(), origin) for part in parts), origin, self.files)


def read_episodes(path: Paths, schema: Mapping[str, Any] | None = None, **options: Any) -> ReadEpisodes:
    """The episodes in a file, a folder, a glob or a list of these. `Recording` describes `schema` and the options."""
    return Recording(path, schema, **options).read()
