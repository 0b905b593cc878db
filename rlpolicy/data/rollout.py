"""On-policy data: a fresh rollout for every iteration."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from time import perf_counter
from typing import Any

import torch

from rlpolicy.arguments import count
from rlpolicy.batch import Batch, for_training, round_up, valid_first
from rlpolicy.collect.collector import Collector
from rlpolicy.data.base import Progress
from rlpolicy.data.iteration import IndexSampler, Iteration, IterationLoader
from rlpolicy.data.online import OnlineDataModule
from rlpolicy.envs.episode_metrics import MetricNames
from rlpolicy.envs.factory import EnvSource
from rlpolicy.envs.simulator import Simulator
from rlpolicy.envs.workers import DEFAULT_TIMEOUT
from rlpolicy.errors import ConfigError
from rlpolicy.memory_limit import Need, refuse_past_memory
from rlpolicy.policy.mapping import PolicyGroup
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.sizing import large_space, rollout_step_bytes
from rlpolicy.policy.statistics import RolloutStats

_SMALL_MINIBATCH, _LARGE_MINIBATCH, _MINIBATCHES_IN_A_PASS = 64, 256, 16
_ALIVE_AGENTS = 8  # of a large roster, so many are counted against memory


class RolloutDataModule(OnlineDataModule):
    """Collects a rollout with the current policy, has the policy postprocess it, and hands out minibatches.

    Args:
        env: A registered Gymnasium or PettingZoo id (module:Id too), or your own class as my_envs.Name,
            my_envs:Name or my_envs.py:Name. From Python, also a callable that returns an environment, a vector
            environment or a tensor simulator, or one that is already built.
        num_envs: Environments on each rank. Null means 8, or as many as your own vector environment or simulator has.
        rollout_steps: Steps of each environment in one iteration.
        minibatch_size: Environment steps in one gradient update, on each rank, with a row for each agent that
            acted. Null means a sixteenth of the rollout, from 64 to 256; with memory or several agents, 256; and
            never more than the rollout. With a tensor simulator it has no upper limit. With memory it is rounded
            down to whole sequences.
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
    """

    kind = "rollout"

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
    ) -> None:
        given = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        self.rollout_steps = count("rollout_steps", rollout_steps)
        self.minibatch_size = None if minibatch_size is None else count("minibatch_size", minibatch_size)
        self.epochs = count("epochs", epochs)
        given |= {"rollout_steps": self.rollout_steps, "minibatch_size": self.minibatch_size, "epochs": self.epochs}
        super().__init__(given, default_num_envs=8)
        self._room: dict[str, int] = {}  # with several agents, the rows that each policy's passes hold
        if self.num_envs is not None:
            self._check_sizes(self.num_envs)

    def _begin_iteration(self, split: Callable[[PolicyGroup, Batch], IndexSampler], updates: int) -> Iteration:
        """A whole iteration, up to its updates: begin, collect, postprocess, and split into minibatches."""
        policy, started = self._policy, perf_counter()
        horizon = self._horizon(self.envs.count * self.rollout_steps)
        collector = self._ready_collector(horizon)
        with policy.lock, policy.acting():
            policy.begin_iteration(horizon)  # schedules and normalisers move, and then stay until the last update
            rollout = collector.collect(self.rollout_steps, policy.timeline)
            self._preprocess(rollout)
            collected = perf_counter()
            batches = self._postprocess(rollout)  # adds advantages and value targets, for instance
        postprocessed = perf_counter()
        samplers = {group.name: split(group, batch) for group, batch in batches}
        self._record(rollout.stats, started, collected, postprocessed)
        return Iteration(samplers, updates)

    def train_dataloader(self) -> IterationLoader:
        """Work out the minibatches' shapes, which then hold for the whole run."""
        policy, envs = self._policy, self.envs.count
        steps = envs * self.rollout_steps
        size = self.minibatch_size or self._default_minibatch_size(policy, steps)
        length = min(max(p.steps_per_row for p in policy.current_learners().values()), self.rollout_steps)
        if size < length:
            raise ConfigError(f"minibatch_size is {size}, less than one sequence (max_seq_len is {length}). Raise it.")
        if (agents := self.agent_spaces(policy.reads_state)) is None:
            rows, size = size // length, size // length * length
            if size % policy.batch_divisibility:
                raise ConfigError(
                    f"{type(policy).__name__} needs a minibatch_size that {policy.batch_divisibility} divides."
                )
            minibatches = math.ceil(envs * math.ceil(self.rollout_steps / length) / rows)
            split = partial(self._shuffle, rows)
        else:
            minibatches = math.ceil(steps / size)
            size *= 1 if agents.turn_based else len(agents.agents)
            split = partial(self._deal, minibatches, agents.turn_based)
        updates = self.epochs * minibatches
        return IterationLoader(partial(self._begin_iteration, split, updates), self.end_iteration, updates, size, steps)

    def _steps_per_play(self) -> int:
        return self.rollout_steps

    def _shuffle(self, rows: int, group: PolicyGroup, batch: Batch) -> IndexSampler:
        return shuffled_passes(_storage_for(group.policy, batch), rows, self.epochs, self._generator)

    def _deal(self, minibatches: int, turn_based: bool, group: PolicyGroup, batch: Batch) -> IndexSampler:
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
        return dealt_passes(storage, size, minibatches, self.epochs, self._generator)

    def _record(self, stats: RolloutStats, started: float, collected: float, postprocessed: float) -> None:
        """Hand the policy the iteration's counts, with the time that each stage took."""
        policy, now = self._policy, perf_counter()
        if policy.timeline is not None:
            policy.timeline.add("postprocess", collected, postprocessed)
            policy.timeline.add("load", postprocessed, now)
        stats.seconds = {"sample": collected - started, "load": now - collected}
        policy.count_steps(stats)

    def _default_minibatch_size(self, policy: Policy, steps: int) -> int:
        """Small minibatches learn more from a short run. Sequences, and several policies' shares, need large ones."""
        if isinstance(self.envs, Simulator) and steps > _MINIBATCHES_IN_A_PASS * _LARGE_MINIBATCH:
            return round_up(math.ceil(steps / _MINIBATCHES_IN_A_PASS), policy.batch_divisibility)
        large = min(_LARGE_MINIBATCH, steps)
        small = min(max(steps // _MINIBATCHES_IN_A_PASS, _SMALL_MINIBATCH), large)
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
        self._refuse_past_memory(learners.values(), size, rollout)

    def _rollout_need(self, num_envs: int, step_bytes: int, cause: str = "") -> Need:
        rows, table_bytes = num_envs * self.rollout_steps, 17 * self.epochs  # the table lists each pass's rows
        what = f"A rollout of num_envs × rollout_steps = {num_envs:,} × {self.rollout_steps:,} = {rows:,} steps"
        fix = "Lower epochs." if table_bytes > max(step_bytes, 10_000) else "Lower num_envs or rollout_steps."
        return Need(rows * (step_bytes + table_bytes), what, cause + fix)

    def _check_sizes(self, num_envs: int) -> None:
        rows = num_envs * self.rollout_steps
        rollout = f"num_envs × rollout_steps = {num_envs:,} × {self.rollout_steps:,} = {rows:,}"
        if (self.minibatch_size or 0) > rows:
            raise ConfigError(
                f"minibatch_size is {self.minibatch_size:,}, more than the whole rollout ({rollout}). "
                "Lower minibatch_size, or raise one of the others."
            )
        refuse_past_memory([self._rollout_need(num_envs, 100)])

    def _new_collector(self, seed: int) -> Collector[Any]:
        self._room = {}
        return super()._new_collector(seed)

    def _progress(self) -> Progress | None:
        progress = super()._progress()
        return progress and progress | {"room": dict(self._room)}

    def _restore_progress(self, collector: Collector[Any], progress: Progress) -> None:
        super()._restore_progress(collector, progress)
        self._room = {name: int(rows) for name, rows in progress.get("room", {}).items()}

    def _is_within_iteration(self) -> bool:
        trainer = self._trainer
        epochs: Any = trainer.fit_loop.epoch_progress.current
        batches = trainer.fit_loop.epoch_loop.batch_progress.current
        was_cut_short = 0 < batches.ready < trainer.num_training_batches  # as by max_time
        return epochs.started > epochs.processed or was_cut_short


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
