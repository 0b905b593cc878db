"""Members of a `MultiAgent` that learn from replay, in a run whose iterations are rollouts."""

import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer

from rlpolicy.data.iteration import Iteration
from rlpolicy.data.policy_replay import EMPTY_BUFFER, PolicyReplay, buffer_device, saved_buffers
from rlpolicy.data.sampler import ReplaySampler, SamplerOptions
from rlpolicy.errors import ConfigError
from rlpolicy.schedules import Schedule


class ReplayMember:
    """Each rollout goes into its buffer, and then it makes `updates_per_step` updates for each of that rollout's steps.

    Its warm-up is the nearest number of whole rollouts.

    Args:
        steps: Those of a rollout, in all this rank's environments.

    Attributes:
        updates: Those of an iteration.
        added: The steps that have gone into the buffer.
        acts_at_random: Whether it does so while it warms up.
        is_warm: Whether its warm-up was over when this iteration began.
    """

    sampler: ReplaySampler

    def __init__(self, replay: PolicyReplay, steps: int) -> None:
        self.replay, self.policy, self._steps = replay, replay.group.policy, steps
        self.updates = max(round(replay.settings.updates_per_step * steps), 1)
        self.beta = Schedule("priority_beta", replay.settings.priority_beta, high=1)
        self.added, self.acts_at_random, self.is_warm = 0, False, False

    def warmup_in(self, total_steps: int | None) -> int:
        """The steps before its first iteration with updates, in a run of this length."""
        return round(self.replay.settings.warmup_in(total_steps) / self._steps) * self._steps

    def check(self, total_steps: int | None, num_envs: int) -> None:
        """Refuse settings that it cannot learn with."""
        self.replay.check(self._steps // num_envs)
        if self.replay.settings.burn_in and self.policy.memory is None:
            raise ConfigError("burn_in warms up a memory, but the policy has none. Set memory, or leave burn_in out.")
        if total_steps is not None and self.warmup_in(total_steps) >= total_steps:
            raise ConfigError("warmup_steps, in whole rollouts, leaves none of total_steps to learn in. Lower it.")

    def open(self, device: torch.device) -> None:
        """Make its buffer and its sampler."""
        settings = self.replay.settings
        self.replay.open(device)
        minibatches = 1 if settings.prioritized else self.updates
        options = SamplerOptions(settings.minibatch_size, minibatches, settings.n_step, settings.burn_in)
        self.sampler = ReplaySampler(self.replay.buffer, self.policy, options)


class ReplayMembers:
    """All of a run's `ReplayMember`s, by name.

    Attributes:
        draws: The source of their minibatches' slots.
        loaded_exactly: Whether every buffer is as the checkpoint's was.
    """

    def __init__(self, members: Mapping[str, ReplayMember]) -> None:
        self.members, self.draws, self.loaded_exactly = dict(members), np.random.default_rng(), True

    def open(self, trainer: Trainer, saved: Mapping[str, Any], is_new: bool) -> None:
        """Make the buffers, with the steps that are `saved`. `is_new` says that the run has made no update."""
        device = trainer.lightning_module.device
        device = buffer_device(sum(member.replay.most_bytes for member in self.members.values()), device)
        for name, member in self.members.items():
            if member.replay.settings.prioritized and trainer.precision == "64-true":
                raise ConfigError("prioritized does not work with precision=64-true. Use 32, or a mixed one.")
            member.open(device)
            was_saved, is_exact = member.replay.load(saved, trainer)
            member.added = int(saved.get("added", {}).get(name, 0)) if was_saved else 0
            member.acts_at_random = name in saved.get("random", ()) or (is_new and not member.policy.is_warm_started)
            self.loaded_exactly &= is_exact
            if trainer.ckpt_path and not was_saved:
                warnings.warn(EMPTY_BUFFER, stacklevel=1)

    def state_dict(self) -> dict[str, Any]:
        """What `open` takes as `saved`. All ranks call this together."""
        members = self.members.items()
        replays = {name: member.replay for name, member in members if member.replay.settings.save_buffer}
        added = {name: member.added for name, member in members}
        state = {"added": added, "random": [name for name, member in members if member.acts_at_random]}
        return state | (saved_buffers(replays) if replays else {})

    @contextmanager
    def collecting(self, learners: Collection[str], env_steps: int, horizon: int | None) -> Iterator[None]:
        """Within this, those of the `learners` that are warming up act at random."""
        try:
            for name, member in self.members.items():
                member.is_warm = member.added >= member.warmup_in(horizon)
                member.acts_at_random &= not member.is_warm
                member.policy.act_at_random(member.acts_at_random and name in learners)
                if horizon is not None or not member.beta.relative:
                    member.beta.move_to(env_steps, horizon)
            yield
        finally:
            for member in self.members.values():
                member.policy.act_at_random(False)

    def turns(self, names: Sequence[str], noise_generator: torch.Generator) -> list[Iteration]:
        """The updates of these members. Those that make as many, in the same bursts, make them together."""
        together: dict[tuple[int, int], dict[str, ReplayMember]] = {}
        for name in names:
            member = self.members[name]
            burst = 1 if member.replay.settings.prioritized else member.updates  # a draw by priority sees the errors
            together.setdefault((member.updates, burst), {})[name] = member
        turns = []
        for (updates, burst), members in together.items():
            next(refills := self._refills(members.values(), updates // burst, noise_generator))
            turns.append(Iteration({name: member.sampler for name, member in members.items()}, updates, burst, refills))
        return turns

    def _refills(self, members: Collection[ReplayMember], bursts: int, generator: torch.Generator) -> Iterator[bool]:
        for _ in range(bursts):
            for member in members:
                member.sampler.refill(member.beta.value, self.draws, generator)
            yield True
            for member in members:
                member.sampler.update_priorities()

    def end_iteration(self, learners: Collection[str]) -> None:
        """Take the last errors, and report the buffers of the `learners`."""
        for name in self.members.keys() & learners:
            member = self.members[name]
            member.sampler.update_priorities(required=False)
            member.policy.statistics.report("buffer_steps", member.replay.buffer.steps)
            if member.replay.settings.prioritized:
                member.policy.statistics.report("priority_beta", member.beta.value)
