"""How a replay DataModule's settings come out in steps and bytes, and which of them cannot work."""

import itertools

from rlpolicy.data.capacity import host_memory, slot_bytes, wrapper_frames
from rlpolicy.data.loader import sequence_length
from rlpolicy.data.online import OnlineDataModule
from rlpolicy.envs.masks import NO_REPLAYED_TREES
from rlpolicy.errors import ConfigError
from rlpolicy.policy.policy import Policy

_DEFAULT_WARMUP = 1000
# Filing a rollout costs several steps' time however short it is. So steps wait to be filed together, but
# never more than this many, nor more than one for every so many that the buffer has.
_MAX_WAITING, WAITING_SHARE = 64, 16


class ReplaySizes(OnlineDataModule):
    """The sizes that follow from `ReplayDataModule`'s arguments."""

    rollout_steps: int
    minibatch_size: int
    updates_per_step: float
    buffer_size: int
    warmup_steps: int | None
    n_step: int
    burn_in: int
    prioritized: bool

    def _round(self) -> tuple[int, int]:
        """The steps of each environment and the updates that take turns: the fewest that give the ratio to 1%."""
        updates = self.updates_per_step * self.rollout_steps * self.envs.count
        times = next(n for n in itertools.count(1) if abs(round(n * updates) / (n * updates) - 1) <= 0.01)
        return self.rollout_steps * times, round(times * updates)

    def _room(self) -> int:
        """The most steps of each environment that wait to be filed: whole rounds, and a small part of the buffer."""
        steps, wanted = self._round()[0], min(_MAX_WAITING, self.buffer_size // WAITING_SHARE) // self.envs.count
        return max(wanted // steps, 1) * steps

    def _warmup(self, total_steps: int | None) -> int:
        return min(_DEFAULT_WARMUP, (total_steps or 10**9) // 10) if self.warmup_steps is None else self.warmup_steps

    def _seats(self, policy: Policy) -> dict[str, tuple[Policy, int]]:
        """Each policy that may learn, with its number of seats."""
        if (roster := self.roster()) is None:
            return {"": (policy, self.envs.count)}
        parts = [part for part in policy.cast_agents(roster).parts if part.name in policy.possible_learners()]
        return {part.name: (part.policy, len(part.agents) * self.envs.count) for part in parts}

    def _frames(self, policy: Policy) -> tuple[int, int]:
        """The frames in a stack that the buffer takes apart, and how many of those come from a wrapper."""
        wrapped = wrapper_frames(self.envs) if policy.frame_stack == 1 else 1
        return policy.frame_stack * wrapped, wrapped

    def needed_bytes(self, policy: Policy) -> int:
        """The size of the full buffers."""
        length = self.buffer_size // self.envs.count
        members = self._seats(policy).values()
        return sum(length * seats * slot_bytes(p, self._frames(p)[1], self.prioritized) for p, seats in members)

    def check_policy(self, policy: Policy, total_steps: int | None) -> None:
        super().check_policy(policy, total_steps)
        members = [member for member, _ in self._seats(policy).values()]
        longest = max(map(sequence_length, members))
        if self.burn_in and all(member.memory is None for member in members):
            raise ConfigError("burn_in warms up a memory, but the policy has none. Set memory, or leave burn_in out.")
        if self.minibatch_size < longest:
            raise ConfigError(f"minibatch_size is {self.minibatch_size}, less than one sequence ({longest} steps).")
        if any(member.action_tree or member.limited_by == "tree" for member in members):
            raise ConfigError(NO_REPLAYED_TREES)
        if any(member.reads_state for member in members):
            raise ConfigError("Central critics cannot learn from replay. Use a RolloutDataModule.")
        window = longest + self.n_step + self.burn_in + max(self._frames(member)[0] for member in members)
        if self.buffer_size < (least := 2 * (self._round()[0] + window) * self.envs.count):
            raise ConfigError(f"buffer_size is {self.buffer_size:,}, but these settings need at least {least:,}.")
        if (needed := self.needed_bytes(policy)) > host_memory():
            raise ConfigError(
                f"A replay buffer of {self.buffer_size:,} steps needs {needed / 1e9:,.1f} GB, but this machine has "
                f"{host_memory() / 1e9:,.1f} GB. Lower buffer_size."
            )
        if total_steps is not None and self._warmup(total_steps) >= total_steps:
            raise ConfigError(f"warmup_steps ({self.warmup_steps:,}) leaves none of total_steps to learn in. Lower it.")
