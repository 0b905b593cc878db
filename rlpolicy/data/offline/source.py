"""Episodes from files: held in memory, or read again in every pass by DataLoader workers."""

import hashlib
import os
import signal
import threading
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from rlpolicy.data.offline.prelearner import PreLearner
from rlpolicy.errors import DataError, RLPolicyError
from rlpolicy.formats.episodes import Episodes, grouped, leaves
from rlpolicy.formats.reading import Ranges, Recording, Shard, with_progress

Groups = dict[str, Episodes]
"""Episodes by layout: under "" for a single agent, and otherwise by the name of a policy or an agent."""

RecordedAgent = tuple[str | None, str | None]
"""An agent's id, and the name of the policy that played it."""

SHARDS_PER_BLOCK = 8


def agents_of(episodes: Episodes) -> list[RecordedAgent]:
    """The agent that played each episode."""
    ids = (episodes.agent_ids, episodes.module_ids)
    return list(zip(*([None] * len(episodes) if one is None else one.tolist() for one in ids), strict=True))


def agent_name(agent: RecordedAgent) -> str:
    """A recorded agent's name. RLlib only numbers its agents, so those get their policy's name in front."""
    agent_id, policy_name = agent
    if agent_id is None:
        return str(policy_name)
    return f"{policy_name}_{agent_id}" if policy_name is not None and agent_id.isdecimal() else agent_id


def played_by(episodes: Episodes, agents: set[RecordedAgent] | None) -> Episodes:
    """The episodes of these agents; for `None`, all."""
    if agents is None:
        return episodes
    chosen = np.array([agent in agents for agent in agents_of(episodes)], bool)
    return episodes if chosen.all() else episodes.select(chosen)


def _id_hashes(episodes: Episodes) -> np.ndarray:
    """A hash of each episode's id. The validation split goes by it, so every run and rank splits alike."""
    digests = b"".join(hashlib.blake2b(str(name).encode(), digest_size=8).digest() for name in episodes.eps_ids)
    return np.frombuffer(digests, "<u8")


@dataclass
class GroupTotals:
    """What the first reading found in a group of episodes. `columns` are those that all of them have."""

    ranges: Ranges
    columns: set[str]
    steps: int = 0
    episodes: int = 0
    longest: int = 0
    checksum: int = 0
    agents: dict[RecordedAgent, None] = field(default_factory=dict)

    def add(self, episodes: Episodes) -> None:
        """Count more of the group's episodes."""
        self.ranges = self.ranges.merge(Ranges.of(episodes)) if self.steps else self.ranges
        self.columns &= set(episodes.columns)
        self.steps, self.episodes = self.steps + episodes.steps, self.episodes + len(episodes)
        self.longest = max(self.longest, int(episodes.lengths.max()))
        steps = tuple(episodes.columns[name] for name in ("obs", "actions", "rewards"))
        for _, leaf in leaves((steps, episodes.offsets, episodes.terminated, episodes.has_final_obs)):
            self.checksum = zlib.crc32(np.ascontiguousarray(leaf).data, self.checksum)
        if episodes.agent_ids is not None or episodes.module_ids is not None:
            self.agents |= dict.fromkeys(agents_of(episodes))


def _episodes_of(part: Recording | Shard, prelearner: PreLearner) -> Groups:
    made = prelearner.to_episodes(part.rows())
    if not isinstance(made, dict):
        made = {"": made} if isinstance(made, Episodes) else grouped(made)
    return {name: episodes for name, episodes in made.items() if len(episodes)}


class _ShardDataset(Dataset[Any]):
    """Each item is a shard's episodes; or an error, whose message a worker would otherwise wrap."""

    def __init__(self, shards: Sequence[Recording | Shard], prelearner: PreLearner) -> None:
        self.shards, self.prelearner = shards, prelearner

    def __len__(self) -> int:
        return len(self.shards)

    def __getitem__(self, index: int) -> Groups | RLPolicyError:
        self.prelearner.origin.notes.clear()  # the first reading has reported them
        try:
            return _episodes_of(self.shards[index], self.prelearner)
        except RLPolicyError as error:
            return error


def _identity(item: Any) -> Any:
    return item


def _outlive_sigterm(_: int) -> None:
    """Let a worker obey only its parent's SIGTERM. A scheduler signals it too, but the run needs it until it saves."""

    def wait_for_parent() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=wait_for_parent, daemon=True).start()


class EpisodeSource:
    """A recording's episodes. It reads everything once when it is made, so that a bad row is found before training.

    Args:
        block_bytes: The size of the episodes that are shuffled together. Only a streamed recording is read in parts.
        validation_share: The share of the episodes that are held out. All agents of one episode stay together.

    Attributes:
        origin: What the files say of themselves, as the pre-learner has it.
        groups: What each group holds.
        notes: What reading dropped, cut or assumed.
        streams: Whether it has several parts, which are read again in every pass.
        held_out: How many episodes are held out.
        sample: The first part's episodes; if it is not streamed, all of them.
    """

    def __init__(
        self,
        recording: Recording,
        prelearner: PreLearner,
        stream: bool,
        block_bytes: int,
        workers: int,
        validation_share: float,
    ) -> None:
        parts: Sequence[Recording | Shard] = [recording]
        if stream:
            parts = recording.shards(max(block_bytes // SHARDS_PER_BLOCK, 1))
        self._parts, self._workers, self.streams = _ShardDataset(parts, prelearner), workers, len(parts) > 1
        self.origin = prelearner.origin
        self.groups: dict[str, GroupTotals] = {}
        self.sample: Groups = {}
        hashes, seen = [], set[str]()
        for part in with_progress(parts, "Reading") if stream else parts:
            groups = _episodes_of(part, prelearner)
            self.sample = self.sample or groups
            for name, episodes in groups.items():
                if name not in self.groups:
                    self.groups[name] = GroupTotals(Ranges.of(episodes), set(episodes.columns))
                self.groups[name].add(episodes)
                seen |= set(episodes.columns)
                if validation_share:
                    hashes.append(_id_hashes(episodes))
        if not self.groups:
            raise DataError(f"No episode could be made of {recording.files[0]}. {' '.join(prelearner.origin.notes)}")
        self.notes = list(dict.fromkeys(prelearner.origin.notes))
        if partial := seen - set.union(*(totals.columns for totals in self.groups.values())):
            self.notes.append(f"Only some of the files have {', '.join(sorted(partial))}, which is left out.")
        self._held_below, self.held_out = _split(hashes, validation_share)

    def __len__(self) -> int:
        return len(self._parts)

    @property
    def fixed_order(self) -> list[int]:
        """The parts in one random order, so that every rank and every run sees the same first episodes."""
        return np.random.default_rng(0).permutation(len(self)).tolist()

    def _read(self, order: Sequence[int]) -> Iterator[Groups]:
        workers = min(self._workers, len(order))
        loader = DataLoader(
            self._parts,
            batch_size=None,
            sampler=order,
            num_workers=workers,
            collate_fn=_identity,
            worker_init_fn=_outlive_sigterm,
            prefetch_factor=1 if workers else None,
            generator=torch.Generator(),  # else it would draw from the run's own stream
        )
        for item in loader:
            if isinstance(item, RLPolicyError):
                raise item
            yield item

    def describe(self) -> str:
        """A line on its size, and on how it is held."""
        steps = sum(totals.steps for totals in self.groups.values())
        episodes = sum(totals.episodes for totals in self.groups.values())
        how = f"streamed in {len(self):,} shards" if self.streams else "held in memory"
        held = f"; {self.held_out:,} held out for validation" if self.held_out else ""
        return f"Data: {steps:,} steps in {episodes:,} episodes ({self.origin.format}), {how}{held}."

    def blocks(self, order: Sequence[int], held_out: bool = False) -> Iterator[list[Episodes]]:
        """The training or the held-out episodes of these parts, a shuffle buffer's worth at a time."""
        block: list[Episodes] = []
        read = self._read(order) if self.streams else [self.sample]
        for done, groups in enumerate(read, 1):
            for name, episodes in groups.items():
                shared = {column: episodes.columns[column] for column in sorted(self.groups[name].columns)}
                episodes = replace(episodes, columns=shared)
                if self.held_out:
                    episodes = episodes.select((_id_hashes(episodes) < self._held_below) == held_out)
                block.append(episodes)
            if done % SHARDS_PER_BLOCK == 0 or done == len(order):
                yield block
                block = []


def _split(hashes: list[np.ndarray], share: float) -> tuple[int, int]:
    """The hash below which an episode is held out, and how many are."""
    if not share:
        return 0, 0
    distinct = np.unique(np.concatenate(hashes))
    if len(distinct) < 2:
        raise DataError("validation_share holds out whole episodes, but the data has only one. Set it to 0.")
    count = min(max(round(share * len(distinct)), 1), len(distinct) - 1)
    return distinct[count], count
