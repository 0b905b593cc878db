"""On-policy data: a fresh rollout for every iteration."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import torch

from rlpolicy.arguments import count
from rlpolicy.batch import Batch, for_training, round_up, valid_first
from rlpolicy.collect.collector import Collector
from rlpolicy.collect.rollout import Rollout
from rlpolicy.data.base import Progress
from rlpolicy.data.buffer import ReplayBuffer
from rlpolicy.data.iteration import IndexSampler, Iteration, IterationInTurns, IterationLoader
from rlpolicy.data.mixed import ReplayMember, ReplayMembers
from rlpolicy.data.online import OnlineDataModule
from rlpolicy.data.policy_replay import PolicyReplay, ReplaySettings
from rlpolicy.envs.episode_metrics import MetricNames
from rlpolicy.envs.factory import EnvSource
from rlpolicy.envs.simulator import Simulator
from rlpolicy.envs.snapshot import NotRestored
from rlpolicy.envs.workers import DEFAULT_TIMEOUT
from rlpolicy.errors import ConfigError, did_you_mean
from rlpolicy.memory_limit import Need, refuse_past_memory
from rlpolicy.policy.mapping import PolicyGroup
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.sizing import large_space, rollout_step_bytes
from rlpolicy.policy.statistics import RolloutStats
from rlpolicy.spaces.agents import listed

_SMALL_MINIBATCH, _LARGE_MINIBATCH, _MINIBATCHES_IN_A_PASS = 64, 256, 16
_PASS_SETTINGS, _REPLAY_SETTINGS = ("minibatch_size", "epochs"), tuple(field.name for field in fields(ReplaySettings))
_ALIVE_AGENTS = 8  # of a large roster, so many are counted against memory

Split = Callable[[PolicyGroup, Batch], IndexSampler]
"""Makes the minibatches of a policy's postprocessed rollout."""


class RolloutDataModule(OnlineDataModule):
    """Collects a rollout with the current policy, has the policy postprocess it, and hands out minibatches.

    Args:
        env: A registered Gymnasium or PettingZoo id (module:Id too), or your own class as my_envs.Name,
            my_envs:Name or my_envs.py:Name. From Python, also a callable that returns an environment, a vector
            environment or a tensor simulator; one that is already built; or a list with a callable for each copy.
        num_envs: Environments on each rank. Null means 8, or as many as your own vector environment or simulator has.
        rollout_steps: Steps of each environment in one iteration.
        minibatch_size: Environment steps in one gradient update, on each rank, with a row for each agent that
            acted. Null means a sixteenth of the rollout, from 64 to 256; in a long run of PPO, from 128, or with
            continuous actions 256; with memory or several agents, 256; and never more than the rollout. With a tensor
            simulator it has no upper limit. With memory it is rounded down to whole sequences.
        epochs: Passes over each rollout.
        env_kwargs: Arguments of the environment; on the command line, --data.env_kwargs.NAME VALUE.
        wrappers: Applied in order. Each is a name in gymnasium.wrappers or an import path, alone or with
            arguments, as in [FlattenObservation, {TimeLimit: {max_episode_steps: 200}}]; or a callable.
        vectorization: sync steps ordinary environments in turn. workers shares them out among processes, and so does
            runners, where each process also acts and plays whole rollouts. native uses the environment's own vector
            version. auto is native from 16 environments without wrappers, where there is one, and else sync.
        observation_keys: The keys of a Dict observation to keep; a.b reaches inside. Null keeps all.
        max_entities: The most entities in a Sequence observation.
        episode_metrics: Keys of info or of the observation to log for each episode: [battle_won] for the last
            value, or {cost: sum, kpi.fill_rate: mean}.
        curriculum: Attributes of the environment, each with a schedule: {noise: [[0, 0.1], ["50%", 0.5]]}.
            Numbers are joined by straight lines; other values, and {hold: points}, change in steps.
        num_workers: With workers or runners, the processes of each rank. Null means one for each of its cores.
        worker_timeout: The seconds that a worker has for one step of its environments, resets included, before it
            counts as hung. Null means no limit.
        worker_restarts: How often, on each rank, a worker that crashed or hung is replaced before the run stops.
        policy_lag: With 1, runners collect the next rollout while the policy learns from this one. APPO suits that.
        restart_on: Exceptions after which an environment is rebuilt and loses its episode, such as [ConnectionError].
        per_policy: Settings for single members of a MultiAgent, by name: its own minibatch_size and epochs; or for one
            that learns from replay, such as DQN, ReplayDataModule's minibatch_size, updates_per_step, buffer_size,
            warmup_steps, n_step, prioritized, priority_alpha, priority_beta, burn_in and save_buffer.
    """

    kind = "rollout"
    _smallest_minibatch = _SMALL_MINIBATCH

    def __init__(
        self,
        env: EnvSource,
        num_envs: int | None = None,
        rollout_steps: int = 128,
        minibatch_size: int | None = None,
        epochs: int = 10,
        env_kwargs: Mapping[str, Any] | None = None,
        wrappers: Sequence[Any] | None = None,
        vectorization: str = "auto",
        observation_keys: Sequence[str] | None = None,
        max_entities: int | None = None,
        episode_metrics: MetricNames | None = None,
        curriculum: Mapping[str, Any] | None = None,
        num_workers: int | None = None,
        worker_timeout: float | None = DEFAULT_TIMEOUT,
        worker_restarts: int = 0,
        policy_lag: int = 0,
        restart_on: Sequence[Any] | None = None,
        per_policy: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        self.rollout_steps = count("rollout_steps", rollout_steps)
        self.minibatch_size = None if minibatch_size is None else count("minibatch_size", minibatch_size)
        self.unset = {"minibatch_size": None} if minibatch_size is None else {}
        self.epochs = count("epochs", epochs)
        given |= {"rollout_steps": self.rollout_steps, "minibatch_size": self.minibatch_size, "epochs": self.epochs}
        self.per_policy = _by_policy(per_policy)
        super().__init__(given, default_num_envs=8)
        self._replays = ReplayMembers({})
        self._updates = 0  # of the latest iteration
        self._room: dict[str, int] = {}  # with several agents, the rows that each policy's passes hold
        if self.num_envs is not None:
            self._check_sizes(self.num_envs)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_replays": ReplayMembers({})}

    def _begin_iteration(self, passes: Mapping[str, Split], updates: int) -> Iteration:
        """A whole iteration, up to its updates: begin, collect, postprocess, and split into minibatches."""
        policy, started = self._policy, perf_counter()
        horizon = self._horizon(self.envs.count * self.rollout_steps)
        collector = self._ready_collector(horizon)
        with policy.lock, policy.acting():
            policy.begin_iteration(horizon)  # schedules and normalisers move, and then stay until the last update
            with self._replays.collecting(policy.current_learners(), policy.counters.env_steps, horizon):
                rollout = collector.collect(self.rollout_steps, policy.timeline)
            self._preprocess(rollout)
            collected = perf_counter()
            batches = self._postprocess(rollout)  # adds advantages and value targets, for instance
        postprocessed = perf_counter()
        iteration = self._iteration({group.name: passes[group.name](group, batch) for group, batch in batches}, updates)
        self._record(rollout.stats, started, collected, postprocessed)
        return iteration

    def _iteration(self, samplers: Mapping[str, IndexSampler], updates: int) -> Iteration:
        """Policies with as many updates make them together. Others take turns, and those that replay come last."""
        policy, members, together = self._policy, self._replays.members, dict[int, dict[str, IndexSampler]]()
        for name, sampler in samplers.items():
            together.setdefault(len(sampler.rows), {})[name] = sampler
        replayed = [name for name in policy.current_learners() if name in members]
        ready = [name for name in replayed if members[name].is_warm]
        turns = [Iteration(own, count) for count, own in together.items()]
        turns += self._replays.turns(ready if ready or turns else replayed, self._generator)  # no epoch may be empty
        self._updates = sum(map(len, turns))
        if len(turns) == 1 and self._updates == updates:
            return turns[0]
        return IterationInTurns(turns, updates, policy.update_rule.begin_turn, policy.device)

    def train_dataloader(self) -> IterationLoader:
        """Work out the minibatches' shapes, which then hold for the whole run."""
        policy, steps = self._policy, self.envs.count * self.rollout_steps
        members, sizes, passes = self._replay_members(policy), [], {}
        counts: set[Any] = {(member.updates, member.replay.settings.prioritized) for member in members.values()}
        default_size = self.minibatch_size or self._default_minibatch_size(policy, steps)
        for name, learner in policy.possible_learners().items():
            if name not in members:
                own = self.per_policy.get(name, {})
                size, epochs = own.get("minibatch_size") or default_size, own.get("epochs", self.epochs)
                passes[name], minibatches, rows = self._plan_passes(learner, size, epochs)
                counts.add((epochs * minibatches, None))
                sizes.append(rows)
        updates = sum(count for count, _ in counts)
        size = max(sizes + [member.replay.settings.minibatch_size for member in members.values()])
        return IterationLoader(
            partial(self._begin_iteration, passes, updates), self.end_iteration, updates, size, steps
        )

    def _plan_passes(self, learner: Policy, size: int, epochs: int) -> tuple[Split, int, int]:
        """How a learner's rollouts are split, into how many minibatches a pass, and of how many steps at most."""
        envs, length = self.envs.count, min(learner.steps_per_row, self.rollout_steps)
        if size < length:
            raise ConfigError(f"minibatch_size is {size}, less than one sequence (max_seq_len is {length}). Raise it.")
        if (agents := self.agent_spaces(self._policy.reads_state)) is not None:
            minibatches = math.ceil(envs * self.rollout_steps / size)
            size *= 1 if agents.turn_based else len(agents.agents)
            return partial(self._deal, minibatches, epochs, agents.turn_based), minibatches, size
        rows, size = size // length, size // length * length
        if size % learner.batch_divisibility:
            raise ConfigError(
                f"{type(learner).__name__} needs a minibatch_size that {learner.batch_divisibility} divides."
            )
        return partial(self._shuffle, rows), math.ceil(envs * math.ceil(self.rollout_steps / length) / rows), size

    def _steps_per_play(self) -> int:
        return self.rollout_steps

    def _shuffle(self, rows: int, group: PolicyGroup, batch: Batch) -> IndexSampler:
        return shuffled_passes(_storage_for(group.policy, batch), rows, self.epochs, self._generator)

    def _deal(self, minibatches: int, epochs: int, turn_based: bool, group: PolicyGroup, batch: Batch) -> IndexSampler:
        """Minibatches of a multi-agent rollout's valid rows. Their number varies, so there is room to spare.

        The room only ever grows, and at least doubles, because each new shape must be traced.
        """
        policy, (steps, rows), envs = group.policy, batch["valid"].shape, self.envs.count
        length = min(policy.max_seq_len, steps) if "state_in" in batch else 1
        most = rows * math.ceil(steps / length)
        if turn_based:  # one move a step, those left open by the last rollout, and each row's short last sequence
            most = min(most, envs * ((steps + rows // envs) // length) + rows)
        needed, room = int(((batch["valid"].sum(0) + length - 1) // length).sum()), self._room.get(group.name, 0)
        if needed > room or not room:
            room = max(math.ceil(1.25 * needed), 2 * room, 1)
            self._room[group.name] = room = room if room < 0.7 * most else most
        size = round_up(math.ceil(room / minibatches), policy.batch_divisibility)
        storage = _storage_for(policy, valid_first(batch) if length > 1 else batch)
        return dealt_passes(storage, size, minibatches, epochs, self._generator)

    def _record(self, stats: RolloutStats, started: float, collected: float, postprocessed: float) -> None:
        """Hand the policy the iteration's counts, with the time that each stage took."""
        policy, now = self._policy, perf_counter()
        if policy.timeline is not None:
            policy.timeline.add("postprocess", collected, postprocessed)
            policy.timeline.add("load", postprocessed, now)
        stats.seconds = {"sample": collected - started, "load": now - collected}
        policy.count_steps(stats)

    def use_defaults(self, defaults: Mapping[str, Any]) -> None:
        self._smallest_minibatch = defaults.get("minibatch_size", _SMALL_MINIBATCH)  # the rollout may be smaller

    def _default_minibatch_size(self, policy: Policy, steps: int) -> int:
        """Small minibatches learn more from a short run. Sequences, and several policies' shares, need large ones."""
        if isinstance(self.envs, Simulator) and steps > _MINIBATCHES_IN_A_PASS * _LARGE_MINIBATCH:
            return round_up(math.ceil(steps / _MINIBATCHES_IN_A_PASS), policy.batch_divisibility)
        large = min(_LARGE_MINIBATCH, steps)
        small = min(max(steps // _MINIBATCHES_IN_A_PASS, self._smallest_minibatch), large)
        has_memory = any(learner.memory is not None for learner in policy.current_learners().values())
        return large if self.agent_spaces() is not None or has_memory or small % policy.batch_divisibility else small

    def check_policy(self, policy: Policy, total_steps: int | None) -> None:
        super().check_policy(policy, total_steps)
        envs, learners = self.envs.count, policy.possible_learners()
        self._check_sizes(envs)
        groups = [group for group in self._policy_mapping(policy).groups if group.name in learners]
        sizes = [_least_rows(group) * rollout_step_bytes(group.policy) for group in groups]
        rollout = self._rollout_need(envs, sum(sizes), large_space(groups[sizes.index(max(sizes))].policy, 4))
        size = self.minibatch_size or self._default_minibatch_size(policy, envs * self.rollout_steps)
        self._check_per_policy(policy)
        members = self._replay_members(policy)
        for name, member in members.items():
            with _naming(name):
                member.check(total_steps, envs)
        buffers = [member.replay.need(steps=self._steps_of_a_rank(total_steps)) for member in members.values()]
        self._refuse_past_memory(learners.values(), size, rollout, *buffers)

    def _check_per_policy(self, policy: Policy) -> None:
        learners, replayed = policy.possible_learners(), self._replayed(policy)
        names = sorted({group.name for group in self._policy_mapping(policy).groups})
        for name, own in self.per_policy.items():
            if "" in learners:
                raise ConfigError("per_policy is for the members of a MultiAgent. For one policy, leave it out.")
            if name not in names:
                raise ConfigError(
                    f"per_policy names {name!r}, which is not one of: {listed(names)}.{did_you_mean(name, names)}"
                )
            known = _REPLAY_SETTINGS if name in replayed else _PASS_SETTINGS
            if name in learners and (unknown := [option for option in own if option not in known]):
                raise ConfigError(
                    f"In per_policy, {name} ({type(learners[name]).__name__}) has no setting {unknown[0]!r}."
                    f"{did_you_mean(unknown[0], known)} It takes: {', '.join(known)}."
                )
            if name not in replayed and name in learners:
                with _naming(name):
                    self._check_sizes(self.envs.count, own.get("minibatch_size"))

    def _rollout_need(self, num_envs: int, step_bytes: int, cause: str = "") -> Need:
        rows, table_bytes = num_envs * self.rollout_steps, 17 * self.epochs  # the table lists each pass's rows
        what = f"A rollout of num_envs × rollout_steps = {num_envs:,} × {self.rollout_steps:,} = {rows:,} steps"
        fix = "Lower epochs." if table_bytes > max(step_bytes, 10_000) else "Lower num_envs or rollout_steps."
        return Need(rows * (step_bytes + table_bytes), what, cause + fix)

    def _check_sizes(self, num_envs: int, minibatch_size: int | None = None) -> None:
        rows, size = num_envs * self.rollout_steps, minibatch_size or self.minibatch_size or 0
        rollout = f"num_envs × rollout_steps = {num_envs:,} × {self.rollout_steps:,} = {rows:,}"
        if size > rows:
            raise ConfigError(
                f"minibatch_size is {size:,}, more than the whole rollout ({rollout}). "
                "Lower minibatch_size, or raise one of the others."
            )
        refuse_past_memory([self._rollout_need(num_envs, 100)])

    # Members that learn from replay.

    @property
    def buffers(self) -> dict[str, ReplayBuffer]:
        """The replay buffers of a `MultiAgent`'s members that have one, by name."""
        return {name: member.replay.buffer for name, member in self._replays.members.items()}

    def _replayed(self, policy: Policy) -> list[str]:
        learners = policy.possible_learners()
        names = [name for name, learner in learners.items() if name and learner.learns_from == "replay"]
        return names if len(names) < len(learners) or self.per_policy else []

    def _replay_members(self, policy: Policy) -> dict[str, ReplayMember]:
        """New ones, which have no buffers yet."""
        if not (names := self._replayed(policy)):
            return {}
        mapping, members = self._policy_mapping(policy), {}
        for group in mapping.groups:
            if group.name in names:
                settings = ReplaySettings(**self.per_policy.get(group.name, {}))
                replay = PolicyReplay(group, self.envs, settings, mapping.grows(group))
                members[group.name] = ReplayMember(replay, self.envs.count * self.rollout_steps)
        return members

    def _postprocess(self, rollout: Rollout) -> list[tuple[PolicyGroup, Batch]]:
        """The batches of the members that replay go into their buffers, and only the others' are returned."""
        members, steps = self._replays.members, {group.name: group for group in rollout.groups}
        collected = {name: one.replay.before_hooks(steps[name], bool(self._hooks)) for name, one in members.items()}
        batches = super()._postprocess(rollout)
        by_name = {group.name: batch for group, batch in batches}
        for name, member in members.items():
            if name in by_name:
                member.replay.add(steps[name], by_name[name], collected[name], rollout.states)
                member.added += self.envs.count * self.rollout_steps
            else:  # it is not learning now, so it misses these steps
                member.replay.buffer.end_episodes()
        return [(group, batch) for group, batch in batches if group.name not in members]

    def end_iteration(self) -> dict[str, float]:
        self._replays.end_iteration(self._policy.current_learners())
        return {}

    # Starting a run, and checkpoints.

    def _start_collector(self, horizon: int | None) -> bool:
        policy, members, kept = self._policy, self._replay_members(self._policy), self._replays.members
        is_same = [member.policy for member in members.values()] == [member.policy for member in kept.values()]
        if not is_same or self._loaded_state is not None:  # else they are kept for another run of this policy
            self._replays = ReplayMembers(members)
            self._replays.open(self._trainer, self._loaded_state or {}, is_new=not policy.counters.updates)
        if not (is_resumed := super()._start_collector(horizon)):
            self._room, self._replays.draws = {}, np.random.default_rng(self._generator.initial_seed())
            for buffer in self.buffers.values():
                buffer.end_episodes()
        return is_resumed

    def state_dict(self) -> dict[str, Any]:
        if self._loaded_state is not None:  # the loaded buffers have not been opened yet
            return self._loaded_state | super().state_dict()
        return (self._replays.state_dict() if self._replays.members else {}) | super().state_dict()

    def _progress(self) -> Progress | None:
        progress = super()._progress()
        return progress and progress | {"room": dict(self._room), "draws": self._replays.draws.bit_generator.state}

    def _restore_progress(self, collector: Collector[Any], progress: Progress) -> None:
        if not self._replays.loaded_exactly:
            raise NotRestored("the buffer is not as it was")
        super()._restore_progress(collector, progress)
        self._room = {name: int(rows) for name, rows in progress.get("room", {}).items()}
        if self._replays.members:
            self._replays.draws.bit_generator.state = progress["draws"]

    def _is_within_iteration(self) -> bool:
        trainer = self._trainer
        epochs: Any = trainer.fit_loop.epoch_progress.current
        batches = trainer.fit_loop.epoch_loop.batch_progress.current
        was_cut_short = 0 < batches.ready < min(self._updates, trainer.num_training_batches)  # as by max_time
        return epochs.started > epochs.processed or was_cut_short


def _by_policy(given: Any) -> dict[str, dict[str, Any]]:
    """`per_policy`, with its values checked. Which settings a policy takes is known only with the policy."""
    if not isinstance(given, Mapping | None) or not all(isinstance(own, Mapping) for own in (given or {}).values()):
        raise ConfigError(f"per_policy must be like {{q: {{buffer_size: 50000}}}}, but it is {given!r:.100}.")
    checked: dict[str, dict[str, Any]] = {}
    for name, options in (given or {}).items():
        own = {option: value for option, value in options.items() if value is not None}  # null leaves one out
        with _naming(name):
            settings = ReplaySettings(**{option: own[option] for option in own if option in _REPLAY_SETTINGS})
            values = vars(settings) | {"epochs": count("epochs", own.get("epochs", 1))}
        checked[str(name)] = {option: values.get(option) for option in own}
    return checked


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"For the policy {name!r} (in per_policy): {error}") from None


def shuffled_passes(storage: Batch, minibatch_size: int, epochs: int, generator: torch.Generator) -> IndexSampler:
    """`epochs` passes over every row, each freshly shuffled.

    Every minibatch has one shape: a short last one is filled up with repeated rows that are not valid.
    """
    total, device = len(storage["valid"]), storage["valid"].device
    padded = round_up(total, minibatch_size)
    rows = torch.stack([torch.randperm(total, generator=generator) for _ in range(epochs)])
    if padded > total:
        rows = torch.cat([rows, rows[:, : padded - total]], 1)
    keep = (torch.arange(padded) < total).repeat(epochs, 1)
    return IndexSampler(storage, rows.view(-1, minibatch_size).to(device), keep.view(-1, minibatch_size).to(device))


def dealt_passes(storage: Batch, size: int, minibatches: int, epochs: int, generator: torch.Generator) -> IndexSampler:
    """`epochs` passes over the valid rows, dealt like cards so that `minibatches` of `size` rows share them evenly."""
    valid = storage["valid"]
    real = valid.reshape(len(valid), -1).any(1).nonzero()[:, 0].cpu()
    rows = torch.zeros((epochs, size * minibatches), dtype=torch.int64)
    for order in rows:
        order[: len(real)] = real[torch.randperm(len(real), generator=generator)]
    keep = (torch.arange(size * minibatches) < len(real)).expand_as(rows)
    rows, keep = (x.reshape(epochs, size, -1).transpose(1, 2).reshape(-1, size).contiguous() for x in (rows, keep))
    return IndexSampler(storage, rows.to(valid.device), keep.to(valid.device))


def _storage_for(policy: Policy, rollout: Batch) -> Batch:
    """A postprocessed rollout as the rows that the policy's minibatches are drawn from."""
    storage = for_training(rollout, policy.max_seq_len)
    for name in policy.unused_columns:
        storage.pop(name, None)
    return storage


def _least_rows(group: PolicyGroup) -> int:
    """A group's rows in each environment. Only a team has one for every possible agent."""
    return max(len(group.agents) if group.policy.team_agents else min(len(group.agents), _ALIVE_AGENTS), 1)
