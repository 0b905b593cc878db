"""Collecting rollouts from a tensor simulator, on its device."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpolicy.batch import MASK, Batch
from rlpolicy.collect.collector import MID_ROLLOUT, ActorMapping, Collector, CollectorOptions, with_step
from rlpolicy.collect.rollout import GroupRollout, Rollout
from rlpolicy.collect.tensor_stepper import Columns, TensorGroup, TensorStepper
from rlpolicy.columns import map_leaves
from rlpolicy.envs.seeding import Stream, derive_seed
from rlpolicy.envs.simulator import Outcome, Simulator, View, copy_tensors
from rlpolicy.envs.snapshot import NotRestored
from rlpolicy.errors import EnvError, NonFiniteError
from rlpolicy.policy.rollout_stats import RolloutStats
from rlpolicy.spaces.tensors import TensorCodec
from rlpolicy.timeline import Timeline


class TensorCollector(Collector[Simulator]):
    """`play` only queues work on the device. `take` waits for it once, to check the steps and count the episodes.

    Its batches have the columns of the other collectors', but on the policy's device and in stored form.
    """

    tells_observers = True

    def __init__(self, envs: Simulator, actors: ActorMapping, options: CollectorOptions) -> None:
        super().__init__(envs, actors, options)
        self._stepper = TensorStepper(envs, actors, self.metrics.reductions, options.observers)
        groups = self._stepper.groups
        device = groups[0].device
        if device != envs.device:
            warnings.warn(
                f"The simulator is on {envs.device} and the policy on {device}, so every step is copied between them. "
                "Give the Trainer's accelerator and devices, and the simulator, the same device.",
                stacklevel=1,
            )
        self.generator = torch.Generator(device).manual_seed(self.generator.initial_seed())
        self._keeps_states = any(group.replays_team for group in actors.groups)
        is_read = any(group.reads_state for group in actors.groups)
        self._teams = {
            index: _TeamColumns(envs, groups[index])
            for index, group in enumerate(actors.groups)
            if group.reads_state and not group.replays_team
        }
        self._codecs = [TensorCodec(seen, envs.device) for seen, _ in envs.codecs] if is_read else []
        # The rollout that is under way: each group's steps, and for each step, its infos and `Outcome.has_finals`.
        self._states: list[Columns] = []
        self._steps: list[list[Columns]] = [[] for _ in groups]
        self._infos: list[Any] = []
        self._has_finals: list[bool] = []
        self._steps_taken = 0  # by each environment, in earlier rollouts
        self._was_restarted = False
        if any(
            options.stream[:1]
        ):  # many simulators draw from torch's own generator, which all ranks have seeded alike
            torch.manual_seed(self.env_seeds[0])
        with self._naming_the_step():
            self._stepper.reset(self.env_seeds, staggered=True)
        self._starts = envs.starts

    @contextmanager
    def _naming_the_step(self) -> Iterator[None]:
        try:
            yield
        except (EnvError, NonFiniteError) as error:
            step = self.envs.checks.step
            raise with_step(f"step {step:,}" if step else "the first reset", error) from None

    def play(self, steps: int, capacity: int, timeline: Timeline | None = None) -> None:
        with self._naming_the_step():
            if self.envs.starts != self._starts:
                self._restart()
            for _ in range(steps):
                self._step(timeline)

    def _step(self, timeline: Timeline | None) -> None:
        stepper, views = self._stepper, self.envs.views
        episodes, times = stepper.tally.sums["numbers"], stepper.tally.sums["lengths"]
        steps, outcome = stepper.step(self.generator, timeline)
        states = {"state": self._state(views), "new_state": self._state(outcome.arrivals)} if self._codecs else {}
        if self._keeps_states:
            number = torch.full_like(times, self._steps_taken + len(self._states) + 1)
            self._states.append(copy_tensors(states) | {"step": number, "t": times.clone()})
        for index, (group, step) in enumerate(zip(stepper.groups, steps, strict=True)):
            if self.envs.agent_spaces is not None:
                step |= {"eps_id": group.repeated(episodes), "t": group.repeated(times)}
            if index in self._teams:
                step |= self._teams[index].columns(states, step["actions"], outcome)
            self._steps[index].append(step)
        self._has_finals.append(outcome.has_finals)
        if self.options.report_episodes:
            self._infos.append(copy_tensors(outcome.infos))

    def _state(self, views: list[View]) -> Any:
        return tuple(codec.stored(view["obs"]) for codec, view in zip(self._codecs, views, strict=True))

    def _restart(self) -> None:
        """An evaluation has taken the episodes. Play new ones, unseen, until they are as old as those were.

        Otherwise frequent evaluations would keep training from ever reaching an episode's later steps.
        """
        stepper, sums = self._stepper, self._stepper.tally.sums
        age, episode = int(sums["lengths"].max()), int(sums["numbers"].max()) + 1
        seeds = [derive_seed(seed, Stream.ENVIRONMENTS, self._steps_taken) for seed in self.env_seeds]
        stepper.reset(seeds, staggered=True, episode=episode)
        observers, stepper.observers = stepper.observers, ()
        self._clear()
        for team in self._teams.values():
            team.forget()
        for _ in range(age):
            self._step(None)
            self._clear()
            stepper.tally.take()
            self.envs.checks.raise_first()
        stepper.observers = observers
        self.envs.take_logs()
        self._starts, self._was_restarted, self.envs.checks.step = self.envs.starts, True, self._steps_taken

    def _clear(self) -> None:
        self._steps, self._states, self._infos, self._has_finals = [[] for _ in self._steps], [], [], []

    def take(self) -> Rollout:
        with self._naming_the_step():
            self.envs.checks.raise_first()
        stepper, has_agents = self._stepper, self.envs.agent_spaces is not None
        batches = [self._batch(group, steps) for group, steps in zip(stepper.groups, self._steps, strict=True)]
        ended, agent_steps = stepper.tally.take(), sum(int(batch["valid"].sum()) for batch in batches)
        stats = RolloutStats(
            agent_steps // len(self.envs.agents), ended.returns.sum(1).tolist(), ended.lengths.tolist()
        )
        stats.add_metrics({key: kept.tolist() for key, x in ended.metrics.items() if len(kept := x[~np.isnan(x)])})
        stats.series |= {f"simulator/{key}": values for key, values in self.envs.take_logs().items()}
        episodes = stepper.results(ended, self._infos) if has_agents or self.options.report_episodes else []
        if has_agents:
            stats.agent_steps = agent_steps
            stats.add_agent_returns(episodes)

        groups = []
        for group, batch in zip(self.actors.groups, batches, strict=True):
            cut_off = self._leave_out_blind_time_outs(batch) if self.options.for_replay else []
            if self._was_restarted:
                cut_off = list(range(batch["valid"].shape[1]))
            groups.append(GroupRollout(group.name, group.agents, batch, cut_off, "mask" if MASK in batch else None))
        self._steps_taken += len(self._has_finals)
        self._was_restarted = False
        states = map_leaves(lambda *steps: torch.stack(steps), *self._states) if self._states else {}
        self._clear()
        return Rollout(groups, episodes, stats, states=states)

    def _batch(self, group: TensorGroup, steps: list[Columns]) -> Batch:
        """`[time, row]` columns. The steps are freed column by column."""
        batch, history = Batch(), group.actor.spec.history
        for name in [name for name in steps[0] if all(name in step for step in steps)]:
            batch[name] = map_leaves(lambda *leaves: torch.stack(leaves), *(step.pop(name) for step in steps))
        if history.frames > 1:
            batch["new_obs"] = history.next_frames(batch["obs"], batch["new_obs"])
        for name, source in (("prev_rewards", "rewards"), ("agent_ids", "agent_ids")):
            if name in batch:
                batch[f"new_{name}"] = batch[source].clone()
        if self.envs.agent_spaces is not None:
            first, count = (self._steps_taken + 1) * self.envs.count, len(steps) * self.envs.count
            arrivals = torch.arange(first, first + count, device=group.device).view(len(steps), -1)
            batch["arrival"] = arrivals.repeat_interleave(len(group.places), 1)
            batch["agent_index"] = torch.arange(len(group.places), device=group.device).repeat(arrivals.shape)
        elif not self.options.for_replay:
            batch.pop(f"new_{MASK}", None)
        return batch

    def _leave_out_blind_time_outs(self, batch: Batch) -> list[int]:
        """Drop each time-out that came with no final observation, so that the step before it ends the episode.

        Returns:
            The rows for which that step is in the rollout before.
        """
        if all(self._has_finals):
            return []
        valid, terminateds, truncateds = batch["valid"], batch["terminateds"], batch["truncateds"]
        is_blind = ~torch.tensor(self._has_finals, device=valid.device).unsqueeze(1)
        dropped = truncateds & ~terminateds & valid & is_blind
        valid &= ~dropped
        truncateds[:-1] |= dropped[1:] & ~terminateds[:-1]
        truncateds &= valid
        return dropped[0].nonzero()[:, 0].tolist()

    def save_episodes(self) -> dict[str, Any]:
        if self._has_finals:
            raise NotRestored(MID_ROLLOUT)
        parts = {
            "steps": self._steps_taken,
            "tally": self._stepper.tally.sums,
            "actors": [group.actor.state_dict() for group in self._stepper.groups],
            "teams": [team.latest_actions for team in self._teams.values()],
        }
        return {"parts": parts, "observations": [self._stepper.tally.sums["returns"]]}

    def load_episodes(self, saved: dict[str, Any]) -> None:
        if len(saved["generator"]) != len(self.generator.get_state()):
            raise NotRestored("the policy was on another kind of device, which draws other random numbers")
        parts = saved["parts"]
        self._steps_taken = parts["steps"]
        self._stepper.tally.load_state_dict(parts["tally"])
        for group, state in zip(self._stepper.groups, parts["actors"], strict=True):
            group.actor.load_state_dict(state)
        for team, actions in zip(self._teams.values(), parts["teams"], strict=True):
            team.latest_actions = actions.to(team.latest_actions.device)


class _TeamColumns:
    """The global state and the team's actions, repeated for each agent row, as `TeamPolicy` describes them."""

    def __init__(self, simulator: Simulator, group: TensorGroup) -> None:
        self._group, self._count = group, simulator.count
        self._no_action = group.actor.actions.is_number.float() - 1
        self.forget()

    def forget(self) -> None:
        """Every environment begins a new episode."""
        self.latest_actions: Tensor = self._no_action.expand(self._count, len(self._group.places), -1)

    def columns(self, states: Columns, actions: Tensor, outcome: Outcome) -> Columns:
        """Those of one step, whose `state` and `new_state` are given for each environment."""
        joint = actions.float().view(self.latest_actions.shape)
        by_env = {"prev_joint_actions": self.latest_actions, "joint_actions": joint, "new_prev_joint_actions": joint}
        is_over = (outcome.terminateds | outcome.truncateds | ~outcome.valid).to(joint.device)
        self.latest_actions = torch.where(is_over.view(-1, 1, 1), self._no_action, joint)
        return map_leaves(self._group.repeated, states | by_env)
