"""One policy's replay buffer in a run: its settings, its size, and how rollouts and checkpoints fill it."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch.utils._pytree import tree_leaves

from rlpolicy.arguments import count, flag, number
from rlpolicy.batch import MASK, Batch
from rlpolicy.checkpoints.format import BUFFERS, IS_EARLIER
from rlpolicy.collect.rollout import GroupRollout
from rlpolicy.data.base import gather_on_first_rank
from rlpolicy.data.buffer import STEP, Priorities, ReplayBuffer
from rlpolicy.data.team_buffer import TeamBuffer, by_team
from rlpolicy.envs.group import EnvGroup
from rlpolicy.envs.masks import NO_REPLAYED_TREES
from rlpolicy.envs.vector import PlainEnvs
from rlpolicy.envs.wrappers import stacked_frames
from rlpolicy.errors import CheckpointError, ConfigError
from rlpolicy.memory_limit import Need, refuse_past_memory
from rlpolicy.policy.mapping import PolicyGroup
from rlpolicy.policy.sizing import large_space
from rlpolicy.policy.team import TeamOffPolicy
from rlpolicy.schedules import Scheduled

_DEFAULT_WARMUP = 1000

EMPTY_BUFFER = (
    "The run goes on with an empty buffer. To get one back, the checkpoint needs save_buffer on, its .replay file "
    "beside it, and the same classes of Trainer and DataModule."
)


@dataclass
class ReplaySettings:
    """Those arguments of `ReplayDataModule` that each policy may have its own of, checked."""

    minibatch_size: int = 256
    updates_per_step: float = 1.0
    buffer_size: int = 1_000_000
    warmup_steps: int | None = None
    n_step: int = 1
    prioritized: bool = False
    priority_alpha: float = 0.6
    priority_beta: Scheduled = ((0, 0.4), ("100%", 1.0))
    burn_in: int = 0
    save_buffer: bool = True

    def __post_init__(self) -> None:
        self.minibatch_size = count("minibatch_size", self.minibatch_size, 1, 2**20)
        self.updates_per_step = number("updates_per_step", self.updates_per_step, 1e-6, 1e3)
        self.buffer_size = count("buffer_size", self.buffer_size)
        self.warmup_steps = None if self.warmup_steps is None else count("warmup_steps", self.warmup_steps, 0)
        self.n_step = count("n_step", self.n_step, 1, 100)
        self.burn_in = count("burn_in", self.burn_in, 0, 1000)
        self.prioritized = flag("prioritized", self.prioritized)
        self.save_buffer = flag("save_buffer", self.save_buffer)
        self.priority_alpha = number("priority_alpha", self.priority_alpha, 0, 1)

    def warmup_in(self, total_steps: int | None) -> int:
        """The steps before the first update, in a run of this length."""
        if self.warmup_steps is not None:
            return self.warmup_steps
        return min(_DEFAULT_WARMUP, total_steps // 10) if total_steps else _DEFAULT_WARMUP


class PolicyReplay:
    """Sizes, opens and fills the buffer of one group of agents, or of the one agent of an ordinary environment.

    The buffer has a ring for each row of the group's rollouts, or in a team's layout, for each environment.

    Args:
        grows: Whether the rollouts have rows only for the agents that are alive, and so may widen.
        extra_bytes: What else a slot will hold.

    Attributes:
        buffer: It is there after `open`.
    """

    buffer: ReplayBuffer

    def __init__(
        self, group: PolicyGroup, envs: EnvGroup, settings: ReplaySettings, grows: bool, extra_bytes: int = 0
    ) -> None:
        self.group, self.settings, self._num_envs, self._extra_bytes = group, settings, envs.count, extra_bytes
        policy = self._policy = group.policy
        self._is_team = isinstance(policy, TeamOffPolicy)
        self._agents_per_slot = len(policy.team_agents) if self._is_team else 1
        self._most_width = max(len(group.agents), 1) // self._agents_per_slot  # rings of each environment
        self._first_width = 1 if grows else self._most_width
        # The frames in a stack that the buffer takes apart. A team's are kept whole, as agents come and go.
        self._frames = 1 if self._is_team else policy.frame_stack
        if self._frames == 1 and isinstance(envs, PlainEnvs):
            self._frames = envs.apply(partial(stacked_frames, seen=envs.observations.space))[0]

    # Sizes.

    def _bytes_for(self, width: int) -> int:
        """A slot holds a frame, an action, a mask, the memory's state, and the small columns."""
        policy, history = self._policy, self._policy.history
        frame = policy.observation_codec.allocate(1).nbytes * policy.frame_stack // self._frames
        state = 4 * (sum(history.memory) + history.action_columns + history.uses_reward)
        slot = frame + 8 * len(policy.action_columns) + policy.distribution.logits + state
        if isinstance(policy, TeamOffPolicy):
            shared = policy.state_codec.allocate(1).nbytes if policy.reads_state else 0
            slot = (slot + 14) * self._agents_per_slot + shared
        slot += 12 + (9 if self.settings.prioritized else 0) + self._extra_bytes
        return self.settings.buffer_size // self._num_envs * self._num_envs * width * slot

    @property
    def most_bytes(self) -> int:
        """The size of the full buffer, if all the group's agents are ever alive at once."""
        return self._bytes_for(self._most_width)

    def need(self, width: int | None = None, steps: int | None = None) -> Need:
        """The buffer's memory.

        Args:
            width: The rings for each environment; by default, as it starts.
            steps: How many this rank will add; by default, enough to fill it.
        """
        width, capacity = width or self._first_width, self.settings.buffer_size
        whole = self._bytes_for(width)
        filled = whole if steps is None else whole * min(steps, capacity) // capacity
        what = f"A replay buffer of {capacity:,} steps" + (f" of {width} agents" if width > 1 else "")
        return Need(filled, what, f"{large_space(self._policy, 1)}Lower buffer_size.", whole - filled)

    def check(self, steps_at_once: int) -> None:
        """Refuse settings that the policy cannot learn with, if each environment adds so many steps at a time."""
        policy, settings = self._policy, self.settings
        if settings.minibatch_size < (length := policy.steps_per_row):
            raise ConfigError(f"minibatch_size is {settings.minibatch_size}, less than one sequence ({length} steps).")
        if policy.action_tree or policy.limited_by == "tree":
            raise ConfigError(NO_REPLAYED_TREES)
        if policy.reads_state and not self._is_team:
            raise ConfigError("To replay the global state, subclass TeamOffPolicy. Or use a RolloutDataModule.")
        window = length + settings.n_step + settings.burn_in + self._frames
        if settings.buffer_size < (least := 2 * (steps_at_once + window) * self._num_envs):
            raise ConfigError(f"buffer_size is {settings.buffer_size:,}, but these settings need at least {least:,}.")

    # Filling.

    def open(self, device: torch.device) -> None:
        """Make an empty buffer."""
        settings, rings = self.settings, self._first_width * self._num_envs
        length, lookback = settings.buffer_size // self._num_envs, self._frames - 1 + settings.burn_in
        priorities = Priorities(rings * length, settings.priority_alpha) if settings.prioritized else None
        kind = TeamBuffer if self._is_team else ReplayBuffer
        self.buffer = kind(rings, length, self._frames, lookback, device, priorities)

    def before_hooks(self, steps: GroupRollout, has_hooks: bool) -> Batch | None:
        """A copy of a rollout for `add`, if callbacks' hooks or the policy's own may change it."""
        return steps.batch.map(torch.clone) if has_hooks or self._policy.has_own_postprocessing else None

    def add(self, steps: GroupRollout, batch: Batch, collected: Batch | None, states: Mapping[str, Any]) -> None:
        """Store a rollout's postprocessed `batch`. `collected` is what `before_hooks` gave, and `states` its own."""
        policy, cut_off = self._policy, np.array(steps.cut_off, np.int64)
        batch, collected = self._with_masks(batch), collected and self._with_masks(collected)
        if isinstance(policy, TeamOffPolicy):
            with policy.lock, torch.no_grad():
                batch, collected = by_team(policy, batch, collected, states)
            cut_off //= self._agents_per_slot
        own = batch["valid"].shape[1] // self._num_envs
        if (width := self._widen(own)) > own:
            batch, collected = _padded(batch, own, width), collected and _padded(collected, own, width)
            cut_off = cut_off // own * width + cut_off % own
        if len(cut_off):
            self.buffer.end_episodes(cut_off)
        self.buffer.add(batch, collected)

    def _with_masks(self, batch: Batch) -> Batch:
        """Add masks that allow everything, where agents have shown none yet, so that the columns never change."""
        if self.group.agents and MASK not in batch and (logits := self._policy.distribution.logits):
            valid = batch["valid"]
            batch[MASK] = batch[f"new_{MASK}"] = valid.new_ones((*valid.shape, logits))
        return batch

    def _widen(self, width: int) -> int:
        """Give each environment at least so many rings, and return how many it has."""
        had = self.buffer.num_rings // self._num_envs
        if width > had:
            refuse_past_memory([self.need(width)])
            rings = np.arange(self.buffer.num_rings)
            self.buffer.spread_over(width * self._num_envs, rings // had * width + rings % had)
        return max(had, width)

    # Checkpoints.

    def state_dict(self) -> dict[str, Any]:
        """The buffer's, with how many rings each environment has."""
        return self.buffer.state_dict() | {"width": self.buffer.num_rings // self._num_envs}

    def load(self, saved: Mapping[str, Any], trainer: Trainer) -> tuple[bool, bool]:
        """Load this rank's share of what `saved_buffers` gave. Fewer ranks share them all out, and more take copies.

        Returns:
            Whether there was any, and whether the buffer is now the saved one, slot for slot.
        """
        try:
            by_key, keys = saved.get(BUFFERS, {}), (_key(self.group.name, rank) for rank in itertools.count())
            ranks = [by_key[key] for key in itertools.takewhile(by_key.__contains__, keys)]
            states = ranks[trainer.global_rank % max(len(ranks), 1) :: trainer.world_size]
            for state in states:
                self._load(state)
            return bool(states), len(states) == 1 and self.buffer.has_layout_of(states[0]) and IS_EARLIER not in saved
        except (CheckpointError, ConfigError):
            raise
        except (KeyError, TypeError, IndexError, AttributeError, ValueError) as error:
            raise CheckpointError(f"The saved replay buffer is damaged: {error!r}.") from error

    def _load(self, state: Mapping[str, Any]) -> None:
        buffer, policy = self.buffer, self._policy
        self._widen(min(int(state.get("width", self._most_width)), self._most_width))
        buffer.load_state_dict(state)
        if "obs" not in state["columns"]:
            return
        actions = state["columns"]["actions"][state["columns"]["kind"] == STEP].numpy()
        if not policy.acting_spec.are_possible(actions.reshape(-1, len(policy.action_columns))).all():
            raise CheckpointError(
                f"The saved replay buffer has actions that are not in {policy.action_space}. Move the .replay file "
                "away, to resume with an empty buffer."
            )
        blank = policy.blank_observations(self._agents_per_slot * policy.frame_stack)
        sizes = [leaf[0].numel() * buffer.frames for leaf in tree_leaves(buffer.columns["obs"])]
        if sizes != [leaf.numel() for leaf in tree_leaves(blank)]:
            raise ValueError("its observations are of another space")


def saved_buffers(replays: Mapping[str, PolicyReplay]) -> dict[str, Any]:
    """Every rank's buffers, as the entry of a DataModule's state. All ranks call this together."""
    ranks = gather_on_first_rank({name: replay.state_dict() for name, replay in replays.items()})
    return {BUFFERS: {_key(name, rank): one for rank, own in enumerate(ranks) for name, one in own.items()}}


def _key(name: str, rank: int) -> str:
    """What one rank's buffer for a policy is saved under."""
    return f"{name}@{rank}" if rank else name


def buffer_device(needed_bytes: int, device: torch.device) -> torch.device:
    """The training device, if the buffers would leave it half of its free memory; else the CPU."""
    fits = device.type == "cuda" and needed_bytes < torch.cuda.mem_get_info(device)[0] / 2
    return device if fits else torch.device("cpu")


def _padded(batch: Batch, own: int, width: int) -> Batch:
    """`[time, row]` columns with `width` rows for each environment in place of their `own`. The new are not valid."""
    places = torch.arange(batch["valid"].shape[1] // own * width, device=batch["valid"].device)
    envs, slots = places // width, places % width
    padded = batch.map(lambda column: column[:, envs * own + slots.clamp(max=own - 1)])
    padded["valid"] &= slots < own
    return padded
