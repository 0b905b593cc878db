"""Collecting with runners: worker processes that each play a whole rollout with their own copy of the policy."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, replace
from time import perf_counter
from typing import Any

import numpy as np
import torch

from rlpolicy.batch import as_tensors
from rlpolicy.collect.blocks import block_size
from rlpolicy.collect.collector import MID_ROLLOUT, ActorMapping, Collector, CollectorOptions
from rlpolicy.collect.rollout import EpisodeResult, GroupRollout, Rollout
from rlpolicy.collect.runner_process import EnvRunner, Event, RunnerSetup
from rlpolicy.columns import map_leaves
from rlpolicy.envs.multi_agent import AgentEnvs
from rlpolicy.envs.snapshot import NotRestored
from rlpolicy.envs.vector import PlainEnvs
from rlpolicy.envs.workers import Worker, WorkerBackend, WorkerLostError
from rlpolicy.errors import summarize
from rlpolicy.packing import packed_where_possible
from rlpolicy.policy.portable import pickle_policy
from rlpolicy.policy.rollout_stats import RolloutStats
from rlpolicy.timeline import Timeline

_REPLACED = "a runner had just been replaced"

Played = dict[range, tuple[Rollout, list[Event]]]
"""The rollout of each runner's share of each block, as numpy arrays, and what its observer was told."""


class RunnerCollector(Collector[PlainEnvs | AgentEnvs]):
    """Sends the runners the weights, and joins their rollouts. Each call of `play` needs its own `take`.

    Args:
        envs: They must be in workers.
        steps_ahead: As soon as `play` has its rollout, the runners begin the next call's, of so many steps and with the
            present weights. With 0 they wait for that call.
    """

    tells_observers = True

    def __init__(
        self, envs: PlainEnvs | AgentEnvs, actors: ActorMapping, options: CollectorOptions, steps_ahead: int = 0
    ) -> None:
        super().__init__(envs, actors, options)
        assert isinstance(envs.backend, WorkerBackend)
        self._backend, self._steps_ahead = envs.backend, steps_ahead
        self._block_size = block_size(actors.groups[0].actor, envs.count, isinstance(envs, AgentEnvs))
        self._policies = self._pickled_policies()  # as the runners last got them
        self._started: list[Worker] = []
        self._lost: set[int] = set()  # environments whose episode was lost with a runner since the last rollout
        self._order: tuple[Any, ...] | None = None  # the rollout that is under way
        self._arrived: Rollout | Exception | None = None  # or how it has ended
        self._played: Rollout | None = None  # for `take`
        self._start_new_runners(options.seed)

    def sync(self) -> None:
        super().sync()
        self.follows_weights = False

    def play(self, steps: int, capacity: int, timeline: Timeline | None = None) -> None:
        began = perf_counter()
        self._policies = self._pickled_policies()
        if self._order is None and self._arrived is None:
            self._begin(steps)
        self.wait(then_begin=self._steps_ahead)
        arrived, self._arrived = self._arrived, None
        if isinstance(arrived, Exception):
            raise arrived
        self._played = arrived
        if timeline is not None:
            timeline.add("wait for runners", began, perf_counter())

    def take(self) -> Rollout:
        rollout, self._played = self._played, None
        assert rollout is not None
        return rollout

    def wait(self, then_begin: int = 0) -> None:
        """Receive the rollout that is under way. If it has failed, the error waits until the rollout is needed."""
        try:
            played, lost = None, self._lost
            if self._order is not None:
                played, self._lost = self._receive(), set()
                self._report(events for _, events in played.values())  # before those of a runner that `_begin` starts
            if then_begin and not isinstance(self._arrived, Exception):
                self._begin(then_begin)  # before the joining, so that the runners are idle only briefly
            if played is not None:
                self._arrived = _joined({share: played[share][0] for share in sorted(played, key=min)}, lost)
        except Exception as error:
            self._arrived = error

    def _pickled_policies(self) -> list[bytes]:
        return [pickle_policy(group.actor) for group in self.actors.groups]

    def _draw_seeds(self, count: int) -> list[int]:
        return torch.randint(2**62, (count,), generator=self.generator).tolist()

    def _begin(self, steps: int) -> None:
        self._start_new_runners()
        changes = [] if self.envs.restarts is None else self.envs.restarts.changes
        self._order = "play", steps, self._policies, self._draw_seeds(self.envs.count), changes
        self._backend.begin_work(self._started, EnvRunner, self._order)

    def _receive(self) -> Played:
        """The rollout that is under way. A runner that is lost is replaced, and plays its part again."""
        order, self._order, played = self._order, None, Played()
        assert order is not None
        while True:
            for worker, answer in self._backend.finish_work().items():
                if isinstance(answer, WorkerLostError):
                    self._backend.replace(worker, answer)
                else:
                    played |= {share: (rollout, events) for share, rollout, events in answer}
            done = {index for share in played for index in share}
            if len(done) == self.envs.count:
                return played
            self._start_new_runners(leave_out=done)
            self._backend.begin_work([w for w in self._started if w.indices[0] not in done], EnvRunner, order)

    def _start_new_runners(self, seed: int | None = None, leave_out: Collection[int] = ()) -> None:
        """Give collectors to the workers that have none: at first all, and later those that replace a lost one."""
        while new := [w for w in self._backend.workers if w not in self._started and w.indices[0] not in leave_out]:
            indices = [index for worker in new for index in worker.indices]
            if seed is None:
                self._lost.update(indices)
                self._report([[Event(0, index, "on_episode_lost", ()) for index in indices]])
            setup = self._setup(self._draw_seeds(1)[0] if seed is None else seed)
            self._report(self._backend.ask_guests(new, EnvRunner, ("start", setup, self._policies, self.envs.restarts)))
            self._started = [w for w in self._backend.workers if w in self._started or w.indices[0] in indices]

    def _setup(self, seed: int) -> RunnerSetup:
        envs, groups = self.envs, []
        for group in self.actors.groups:
            ids = group.actor.agent_ids
            own_ids: Any = None if ids is None else ids[: len(group.agents)]
            groups.append(replace(group, actor=own_ids))
        spaces = envs.agent_spaces if isinstance(envs, AgentEnvs) else envs.observations.space
        options = replace(self.options, seed=seed, observers=())
        actors, is_observed = replace(self.actors, groups=groups), bool(self.options.observers)
        return RunnerSetup(envs.count, self._block_size, spaces, actors, options, is_observed)

    def _report(self, logs: Iterable[list[Event]]) -> None:
        """Tell the observers what has happened in each environment, step by step."""
        for event in sorted((event for log in logs for event in log), key=lambda event: (event.time, event.env)):
            for observer in self.options.observers:
                getattr(observer, event.method)(event.env, *event.arguments)

    def save_episodes(self) -> dict[str, Any]:
        if self._played is not None:
            raise NotRestored(MID_ROLLOUT)
        self.wait()
        if isinstance(self._arrived, Exception):
            raise NotRestored(f"the next rollout had failed with {summarize(self._arrived)}")
        saved = self._backend.ask_guests(self._started, EnvRunner, ("save",)) if self._are_all_started() else []
        if not self._are_all_started():
            raise NotRestored(_REPLACED)
        return {
            "observations": [array for own in saved for array in own["observations"]],
            "parts": {f"runners/{index}": own | {"observations": None} for index, own in enumerate(saved)},
            "ahead": None if self._arrived is None else _as_plain(self._arrived),
        }

    def _are_all_started(self) -> bool:
        return self._started == self._backend.workers

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        return state if "problem" in state or self._are_all_started() else {"problem": _REPLACED}

    def load_episodes(self, saved: dict[str, Any]) -> None:
        count, ahead = self.envs.count, saved["ahead"]
        if ahead is not None and len(ahead["groups"][0]["valid"]) != self._steps_ahead:
            raise NotRestored("policy_lag or rollout_steps has changed")
        if ahead and self.options.report_episodes and len(ahead["episodes"]) < len(ahead["stats"]["returns"]):
            raise NotRestored("the next rollout was collected before a callback asked for its episodes")
        arrays, each = saved["observations"], []
        for index in range(count):
            own = arrays[index * len(arrays) // count : (index + 1) * len(arrays) // count]
            each.append(saved["parts"][f"runners/{index}"] | {"observations": own})
        self._report(self._backend.ask_guests(self._started, EnvRunner, ("load", each)))
        self._arrived = None if ahead is None else _from_plain(ahead, self.actors)


def _joined(by_share: Mapping[range, Rollout], lost: set[int]) -> Rollout:
    """One rollout of tensors, from the shares' arrays. Environments that were `lost` began it with a new episode."""
    rollouts = by_share.values()
    groups = [
        _joined_group(dict(zip(by_share, parts, strict=True)), lost)
        for parts in zip(*(rollout.groups for rollout in rollouts), strict=True)
    ]
    oldest_first = np.argsort([time for rollout in rollouts for time in rollout.ended_at], kind="stable")

    def in_order(lists: Iterable[list[Any]]) -> list[Any]:
        values = [value for own in lists for value in own]
        return [values[place] for place in oldest_first] if len(values) == len(oldest_first) else values

    each, series = [rollout.stats for rollout in rollouts], defaultdict[str, list[float]](list)
    for own in each:
        for tag, values in own.series.items():
            series[tag] += values
    stats = RolloutStats(
        sum(own.env_steps for own in each),
        in_order(own.returns for own in each),
        in_order(own.lengths for own in each),
        agent_steps=None if each[0].agent_steps is None else sum(own.agent_steps or 0 for own in each),
        series={tag: in_order([values]) for tag, values in series.items()},
    )
    states = map_leaves(lambda *arrays: np.concatenate(arrays, 1), *(rollout.states for rollout in rollouts))
    return Rollout(groups, in_order(rollout.episodes for rollout in rollouts), stats, states=states)


def _joined_group(by_share: Mapping[range, GroupRollout], lost: set[int]) -> GroupRollout:
    parts, columns = list(by_share.values()), {}
    width = max(part.batch["valid"].shape[1] for part in parts) if parts[0].agents else 1
    parts = [_widened(part, width) for part in parts] if parts[0].agents else parts
    for name, example in {name: column for part in parts for name, column in part.batch.items()}.items():
        # An environment lacks masks until one of the group's agents appears, and a script may give no probability.
        each = [
            part.batch[name] if name in part.batch else np.full_like(example, example.dtype == bool or np.nan)
            for part in parts
        ]
        if name == "arrival":  # with several agents, each share is one environment
            each = [column * len(parts) + index for index, column in enumerate(each)]
        columns[name] = map_leaves(lambda *arrays: np.concatenate(arrays, 1), *each)
    cut_off = {share.start * width + row for share, part in by_share.items() for row in part.cut_off}
    cut_off |= {index * width + row for index in lost for row in range(width)}
    mask_kind = next(filter(None, (part.mask_kind for part in parts)), None)
    return GroupRollout(parts[0].name, parts[0].agents, as_tensors(columns), sorted(cut_off), mask_kind)


def _widened(part: GroupRollout, width: int) -> GroupRollout:
    """One environment's steps, with as many rows as the environment that has had the most agents."""
    own = part.batch["valid"].shape[1]
    if own == width:
        return part
    rows = np.arange(width).clip(max=own - 1)
    columns = map_leaves(lambda column: column[:, rows], part.batch)
    columns["valid"][:, own:], columns["rewards"][:, own:] = False, 0
    return replace(part, batch=columns)


# The keys that these two use are part of the checkpoint's format.


def _as_plain(rollout: Rollout) -> dict[str, Any]:
    return {
        "groups": [dict(group.batch) for group in rollout.groups],
        "cut_off": [list(group.cut_off) for group in rollout.groups],
        "mask_kinds": [group.mask_kind for group in rollout.groups],
        "episodes": [vars(episode) | {"info": packed_where_possible(episode.info)} for episode in rollout.episodes],
        "stats": asdict(rollout.stats),
        "states": rollout.states,
    }


def _from_plain(saved: dict[str, Any], actors: ActorMapping) -> Rollout:
    groups = [
        GroupRollout(group.name, group.agents, as_tensors(map_leaves(np.asarray, columns)), *others)
        for group, columns, *others in zip(
            actors.groups, saved["groups"], saved["cut_off"], saved["mask_kinds"], strict=True
        )
    ]
    episodes, states = [EpisodeResult(**episode) for episode in saved["episodes"]], saved.get("states", {})
    return Rollout(groups, episodes, RolloutStats(**saved["stats"]), states=map_leaves(np.asarray, states))
