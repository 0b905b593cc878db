"""Off-policy data: steps go into a replay buffer, and minibatches are drawn from it."""

import itertools
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import fields, replace
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import torch

from rlpolicy.arguments import count, number
from rlpolicy.collect.collector import Collector
from rlpolicy.data.base import Progress
from rlpolicy.data.buffer import GOAL_OUTCOME, ReplayBuffer
from rlpolicy.data.demonstrations import Demonstrations, DemonstrationSource, DemonstrationSteps
from rlpolicy.data.hindsight import Hindsight
from rlpolicy.data.iteration import Iteration, IterationLoader
from rlpolicy.data.offline.dataset import PolicyDataset
from rlpolicy.data.online import OnlineDataModule
from rlpolicy.data.policy_replay import EMPTY_BUFFER, PolicyReplay, ReplaySettings, buffer_device, saved_buffers
from rlpolicy.data.sampler import ReplaySampler, SamplerOptions
from rlpolicy.envs.episode_metrics import MetricNames
from rlpolicy.envs.factory import EnvSource
from rlpolicy.envs.goals import Goals
from rlpolicy.envs.snapshot import NotRestored
from rlpolicy.envs.vector import PlainEnvs
from rlpolicy.envs.workers import DEFAULT_TIMEOUT
from rlpolicy.envs.wrappers import has_reward_wrapper, time_limit
from rlpolicy.errors import ConfigError
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.statistics import RolloutStats
from rlpolicy.policy.team import TeamOffPolicy
from rlpolicy.schedules import Schedule, Scheduled

_OUTCOME_BYTES = 6  # of a slot, with hindsight
# Steps are added to the buffer in batches, because each insert has a fixed cost of several steps' time.
# At most 64 are pending, and at most one for every 16 that the buffer holds.
_MAX_PENDING, _HELD_PER_PENDING = 64, 16
_CONSTANTS = {"rollout_steps": 1, "minibatch_size": 256, "updates_per_step": 1.0}


class ReplayDataModule(OnlineDataModule):
    """Takes turns between collecting a few steps into a buffer and handing out minibatches from it.

    Args:
        env: As for RolloutDataModule, and so are env_kwargs, wrappers, episode_metrics and curriculum.
        num_envs: Environments on each rank. Null means 1, or as many as your own vector environment has.
        rollout_steps: Steps of each environment between one burst of updates and the next. Null means 1; in a long
            run of DQN or SAC, 16 / num_envs, rounded up.
        minibatch_size: Steps in one gradient update, for each policy and rank. With memory it is rounded down to
            whole sequences. Null means 256; in a long run of DQN, 128.
        updates_per_step: Gradient updates for each environment step of a rank, such as 1 or 0.25. Null means 1;
            in a long run of DQN, 0.5 past 40,000 total_steps and 0.25 past 80,000.
        buffer_size: The environment steps that a rank keeps. An episode's last observation counts as one.
        warmup_steps: Steps of a rank before the first update; a policy that is neither trained nor loaded
            takes them at random. Null means 1000, or a tenth of a shorter run.
        n_step: How many rewards are summed before a target bootstraps.
        prioritized: Draw steps in proportion to their last error, and correct for it by importance weights.
        priority_alpha: The power of the error: 0 draws evenly.
        priority_beta: How much of the bias the weights undo, from 0 to 1, or a schedule.
        burn_in: With memory, the steps that only warm the state up before each sequence.
        hindsight: The share of the rows, such as 0.8, that get a goal which their episode reached later (HER). The
            environment needs the keys achieved_goal and desired_goal, and compute_reward.
        demonstrations: Recorded episodes to learn from too: paths as for OfflineDataModule, or with its options for
            reading them, as {path: demos/, dones: truncated}.
        demonstration_share: The share of every minibatch that they fill.
        iteration_steps: The steps of a rank in one iteration, which is a Lightning epoch and a line of the logs.
        save_buffer: Save the buffer with checkpoints, so that a resumed run has it.
        vectorization: sync, workers, runners, native or auto, as for RolloutDataModule.
        observation_keys: The keys of a Dict observation to keep; a.b reaches inside. Null keeps all.
        max_entities: The most entities in a Sequence observation.
        num_workers: With workers or runners, the processes of each rank. Null means one for each of its cores.
        worker_timeout: The seconds that a worker has for one step before it counts as hung. Null means no limit.
        worker_restarts: How often, on each rank, a worker that crashed or hung is replaced before the run stops.
        policy_lag: With 1, runners play the next rollout_steps during the updates that follow the last ones.
        restart_on: Exceptions after which an environment is rebuilt and loses its episode, such as [ConnectionError].
    """

    kind = "replay"
    minibatch_size: int
    updates_per_step: float
    buffer_size: int
    warmup_steps: int | None
    n_step: int
    prioritized: bool
    burn_in: int
    save_buffer: bool

    def __init__(
        self,
        env: EnvSource,
        num_envs: int | None = None,
        rollout_steps: int | None = None,
        minibatch_size: int | None = None,
        updates_per_step: float | None = None,
        *,
        buffer_size: int = 1_000_000,
        warmup_steps: int | None = None,
        n_step: int = 1,
        prioritized: bool = False,
        priority_alpha: float = 0.6,
        priority_beta: Scheduled = ((0, 0.4), ("100%", 1.0)),
        burn_in: int = 0,
        hindsight: float = 0.0,
        demonstrations: DemonstrationSource | None = None,
        demonstration_share: float = 0.5,
        iteration_steps: int = 1000,
        save_buffer: bool = True,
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
        chosen = given | {name: self.given_or(name, given[name], constant) for name, constant in _CONSTANTS.items()}
        self.rollout_steps = count("rollout_steps", chosen["rollout_steps"], 1, 2**20)
        vars(self).update(vars(ReplaySettings(**{field.name: chosen[field.name] for field in fields(ReplaySettings)})))
        self.iteration_steps = count("iteration_steps", iteration_steps, 1, 10**6)
        self.hindsight = number("hindsight", hindsight, 0, 1)
        self.demonstration_share = number("demonstration_share", demonstration_share, 0.001, 0.999)
        self._demonstrations = None
        if demonstrations is not None:
            self._demonstrations = Demonstrations(demonstrations, self.n_step, self.burn_in)
            given["demonstrations"] = self._demonstrations.setting
        given |= {name: value for name, value in vars(self).items() if name in given and name not in self.unset}
        super().__init__(given, default_num_envs=1)
        self._beta = Schedule("priority_beta", priority_beta, high=1)
        self._replays: dict[str, PolicyReplay] = {}
        self._samplers: dict[str, ReplaySampler] = {}
        self._hindsight: Hindsight | None = None
        self._datasets: dict[str, PolicyDataset] = {}  # the demonstrations, until a run takes them up
        self._demonstration_steps: dict[str, DemonstrationSteps] = {}
        self._filled_by: Policy | None = None  # the buffers are kept for another run of this policy
        self._steps_added = 0
        self._steps_pending = 0  # of each environment: played, but not yet in the buffers
        self._draws = np.random.default_rng()
        self._loaded_exactly = True
        self._loaded_warm_starts: list[str] | None = None

    def __getstate__(self) -> dict[str, Any]:
        emptied: dict[str, Any] = {name: {} for name in ("_replays", "_samplers", "_datasets", "_demonstration_steps")}
        return super().__getstate__() | emptied | {"_steps_added": 0, "_filled_by": None, "_hindsight": None}

    @property
    def buffers(self) -> dict[str, ReplayBuffer]:
        """The replay buffers by policy name, which is empty for a lone policy."""
        return {name: replay.buffer for name, replay in self._replays.items()}

    def make_sampler(self, buffer: ReplayBuffer, policy: Policy, options: SamplerOptions) -> ReplaySampler:
        """The sampler of one policy's minibatches. Override this to return a subclass of `ReplaySampler`.

        Args:
            buffer: The policy's replay buffer.
            policy: The policy that learns from it; in a `MultiAgent`, one member.
            options: The sizes of what is drawn.
        """
        return ReplaySampler(buffer, policy, options)

    # An iteration is many rounds. A round plays some steps, and then makes some updates.

    def train_dataloader(self) -> IterationLoader:
        if self.prioritized and self._trainer.precision == "64-true":
            raise ConfigError("prioritized does not work with precision=64-true. Use 32, or a mixed one.")
        steps, updates = self._round()
        rounds = max(round(self.iteration_steps / (steps * self.envs.count)), 1)
        begin, env_steps = partial(self._begin_iteration, rounds), rounds * steps * self.envs.count
        return IterationLoader(begin, self.end_iteration, rounds * updates, self.minibatch_size, env_steps)

    def _begin_iteration(self, rounds: int) -> Iteration:
        """Warm up if the buffers need it, and play the first round. The `Iteration` plays the others as it refills."""
        policy, envs, (steps, updates) = self._policy, self.envs.count, self._round()
        horizon = self._horizon(rounds * steps * envs)
        collector = self._ready_collector(horizon)
        self.uncounted = stats = RolloutStats(0, [], [], {"sample": 0.0, "load": 0.0})
        # Counted in steps of each environment, which are the same on every rank, so that all ranks end together.
        left = math.inf
        if self._total_steps is not None:
            left = (self._total_steps - policy.counters.env_steps) / self._trainer.world_size / envs
        with policy.lock:
            policy.begin_iteration(horizon)
            warmup = math.ceil(min((self._settings.warmup_in(horizon) - self._steps_added) / envs, left - steps))
            if warmup > 0:
                self._warm_up(policy, collector, stats, warmup)
                left -= warmup
                policy.begin_iteration(horizon)  # again, now that the normalisers have seen something
            for recorded in self._demonstration_steps.values():
                recorded.refresh()
        if horizon is not None or not self._beta.relative:
            self._beta.move_to(policy.counters.env_steps, horizon)
        burst = 1 if self.prioritized else updates  # each draw by priority sees the last update's errors
        samplers = {name: self._samplers[name] for name in policy.current_learners()}
        rounds_to_play = max(math.ceil(min(rounds, left / steps)), 1)
        refills = self._refills(collector, list(samplers.values()), stats, rounds_to_play, updates // burst)
        next(refills)
        return Iteration(samplers, rounds * updates, burst, refills)

    def _refills(
        self, collector: Collector[Any], samplers: list[ReplaySampler], stats: RolloutStats, rounds: int, bursts: int
    ) -> Iterator[bool]:
        """Play rounds of so many bursts. Yields true when a burst is ready, and false before a user's hooks run."""
        policy, envs, steps, capacity = self._policy, self.envs.count, self._round()[0], self._capacity()
        for index in range(rounds):
            self._play(policy, collector, stats, steps, capacity, is_first=index == 0)
            flushes = index == 0 or self._steps_pending >= min(capacity, self._steps_added / envs / _HELD_PER_PENDING)
            if flushes:
                if index:
                    yield False
                self._flush_to_buffers(policy, collector, stats)
            for burst in range(bursts):
                if self.prioritized or (flushes and burst == 0):
                    started = perf_counter()
                    for sampler in samplers:
                        sampler.refill(self._beta.value, self._draws, self._generator)
                    stats.seconds["load"] += perf_counter() - started
                yield True
                for sampler in samplers:
                    sampler.update_priorities()

    def end_iteration(self) -> dict[str, float]:
        policy, stats = self._policy, self.uncounted
        assert stats is not None
        assert self._collector is not None
        for name in policy.current_learners():
            self._samplers[name].update_priorities(required=False)
        if self._steps_pending:
            self._flush_to_buffers(policy, self._collector, stats)
        for name, learner in policy.current_learners().items():
            learner.statistics.report("buffer_steps", self.buffers[name].steps)
            if self.prioritized:
                learner.statistics.report("priority_beta", self._beta.value)
        self.uncounted = None
        policy.count_steps(stats)
        return {}

    def _warm_up(self, policy: Policy, collector: Collector[Any], stats: RolloutStats, steps: int) -> None:
        learners, capacity = policy.current_learners(), self._capacity()
        try:
            for name, learner in learners.items():
                learner.act_at_random(not policy.counters.updates and name not in self._warm_started(policy))
            for done in range(0, steps, capacity):
                self._play(policy, collector, stats, min(capacity, steps - done), capacity, is_first=done == 0)
                self._flush_to_buffers(policy, collector, stats)
        finally:
            for learner in learners.values():
                learner.act_at_random(False)

    def _warm_started(self, policy: Policy) -> list[str]:
        """The policies that began the run with loaded weights. Resuming loads them all, so the checkpoint must say."""
        if policy.trainer.ckpt_path and self._loaded_warm_starts is not None:
            return self._loaded_warm_starts
        return [name for name, learner in policy.possible_learners().items() if learner.is_warm_started]

    def _play(
        self, policy: Policy, collector: Collector[Any], stats: RolloutStats, steps: int, capacity: int, is_first: bool
    ) -> None:
        started = perf_counter()
        # Evaluation mode and a sync each cost more than a step. Actors on live views of the weights need neither.
        needs_sync = is_first or not collector.follows_weights
        with policy.lock, policy.acting() if needs_sync else nullcontext():
            if needs_sync:
                collector.sync()
            collector.play(steps, capacity, policy.timeline)
        self._steps_pending += steps
        stats.seconds["sample"] += perf_counter() - started

    def _flush_to_buffers(self, policy: Policy, collector: Collector[Any], stats: RolloutStats) -> None:
        """Postprocess the pending steps, and add them to the buffers."""
        started = perf_counter()
        with policy.lock, policy.acting():
            rollout = collector.take()
            self._preprocess(rollout)
            played = {steps.name: steps for steps in rollout.groups}
            collected = {name: own.before_hooks(played[name], bool(self._hooks)) for name, own in self._replays.items()}
            batches = self._postprocess(rollout)
            for group, batch in batches:
                group.policy.note_steps(batch)
            if self._hindsight is not None:
                [(_, batch)] = batches
                self._hindsight.feed_normalizers(batch)
                batch[GOAL_OUTCOME] = self._hindsight.played_outcome(batch)
            stats.add(rollout.stats)
            for learner in policy.current_learners().values():
                learner.move_exploration(learner.counters.timestep + stats.env_steps * self._trainer.world_size)
        for group, batch in batches:
            self._replays[group.name].add(played[group.name], batch, collected[group.name], rollout.states)
        for name in self._replays.keys() - {group.name for group, _ in batches}:
            self._replays[name].buffer.end_episodes()  # its policy is not learning now, so it misses these steps
        self._steps_added += self._steps_pending * self.envs.count
        self._steps_pending = 0
        stats.seconds["load"] += perf_counter() - started

    # Sizes.

    def needed_bytes(self, policy: Policy) -> int:
        """The size in bytes of the full buffers of a built policy."""
        return sum(replay.most_bytes for replay in self._new_replays(policy).values())

    def use_defaults(self, defaults: Mapping[str, Any]) -> None:
        """A default `rollout_steps` is shared out among the environments."""
        super().use_defaults(
            {**defaults, "rollout_steps": math.ceil(defaults.get("rollout_steps", 1) / self.envs.count)}
        )

    @property
    def _settings(self) -> ReplaySettings:
        return ReplaySettings(**{field.name: getattr(self, field.name) for field in fields(ReplaySettings)})

    def check_policy(self, policy: Policy, total_steps: int | None) -> None:
        super().check_policy(policy, total_steps)
        replays = self._new_replays(policy).values()
        learners = [replay.group.policy for replay in replays]
        if self.burn_in and all(learner.memory is None for learner in learners):
            raise ConfigError("burn_in warms up a memory, but the policy has none. Set memory, or leave burn_in out.")
        teams = [learner for learner in learners if isinstance(learner, TeamOffPolicy)]
        if teams and (self.hindsight or self._demonstrations is not None):
            raise ConfigError(f"{type(teams[0]).__name__} replays a team's steps, without hindsight or demonstrations.")
        for replay in replays:
            replay.check(self._round()[0])
        buffers = [replay.need(steps=self._steps_of_a_rank(total_steps)) for replay in replays]
        self._refuse_past_memory(learners, self.minibatch_size, *buffers)
        if total_steps is not None and self._settings.warmup_in(total_steps) >= total_steps:
            raise ConfigError(f"warmup_steps ({self.warmup_steps:,}) leaves none of total_steps to learn in. Lower it.")
        self._hindsight = Hindsight(self.hindsight, Goals(self.envs), policy) if self.hindsight else None
        if self._demonstrations is not None:
            self._read_demonstrations(self._demonstrations, policy, max(one.steps_per_row for one in learners))

    def _read_demonstrations(self, demonstrations: Demonstrations, policy: Policy, steps_per_row: int) -> None:
        if self.minibatch_size < 2 * steps_per_row:
            raise ConfigError(
                f"With demonstrations, minibatch_size must be at least {2 * steps_per_row}, for two rows."
            )
        if any(self.envs.apply(has_reward_wrapper)):
            raise ConfigError(
                "A reward wrapper would change the played rewards, but not those of the demonstrations. Remove it, and "
                "change the rewards in the policy's postprocess_rollout, which sees both."
            )
        if [dataset.policy for dataset in self._datasets.values()] != list(policy.possible_learners().values()):
            limit = self.envs.apply(time_limit)[0] if isinstance(self.envs, PlainEnvs) else None
            self._datasets = demonstrations.read(policy, self.agent_spaces() or self._spaces(), limit)

    def _round(self) -> tuple[int, int]:
        """A round's steps of each environment, and its updates: the fewest that give `updates_per_step` to 1%."""
        updates = self.updates_per_step * self.rollout_steps * self.envs.count
        times = next(n for n in itertools.count(1) if abs(round(n * updates) / (n * updates) - 1) <= 0.01)
        return self.rollout_steps * times, round(times * updates)

    def _steps_per_play(self) -> int:
        return self._round()[0]

    def _capacity(self) -> int:
        """The most steps of each environment that may be pending: whole rounds, and a small part of the buffer."""
        steps, most = (
            self._round()[0],
            min(_MAX_PENDING, self.buffer_size // _HELD_PER_PENDING) // self.envs.count,
        )
        return steps if self.vectorization == "runners" else max(most // steps, 1) * steps

    def _replayed(self, policy: Policy) -> list[str]:
        return list(policy.possible_learners())

    def _new_replays(self, policy: Policy) -> dict[str, PolicyReplay]:
        """One for each policy that may learn. They have no buffers yet."""
        mapping, extra_bytes = self._policy_mapping(policy), _OUTCOME_BYTES if self.hindsight else 0
        learners = policy.possible_learners()
        return {
            group.name: PolicyReplay(group, self.envs, self._settings, mapping.grows(group), extra_bytes)
            for group in mapping.groups
            if group.name in learners
        }

    # Starting a run, and checkpoints.

    def _start_collector(self, horizon: int | None) -> bool:
        self._open_buffers(self._policy)
        is_resumed = super()._start_collector(horizon)
        if not is_resumed:
            self._draws = np.random.default_rng(self._generator.initial_seed())
            for buffer in self.buffers.values():
                buffer.end_episodes()
        return is_resumed

    def _open_buffers(self, policy: Policy) -> None:
        """Give each policy that may learn a buffer and a sampler. The buffer gets a checkpoint's steps."""
        if self._filled_by is not policy or self._loaded_state is not None:
            self._replays, self._steps_added, self._filled_by = {}, 0, policy
        self._samplers, self._steps_pending, self._loaded_exactly = {}, 0, True
        saved, device = self._loaded_state or {}, buffer_device(self.needed_bytes(policy), policy.device)
        steps, updates = self._round()
        minibatches = 1 if self.prioritized else updates * self._capacity() // steps
        options = SamplerOptions(self.minibatch_size, minibatches, self.n_step, self.burn_in, self._hindsight)
        self._open_demonstrations(device)
        for name, new in self._new_replays(policy).items():
            if name not in self._replays:
                self._replays[name] = new
                new.open(device)
            replay = self._replays[name]
            was_saved, is_exact = replay.load(saved, self._trainer)
            self._steps_added = int(saved.get("steps", 0)) if was_saved else self._steps_added
            self._loaded_exactly &= is_exact
            recorded = self._demonstration_steps.get(name)
            own = replace(options, demonstrations=recorded, demonstration_share=self.demonstration_share)
            self._samplers[name] = self.make_sampler(replay.buffer, replay.group.policy, own)
        if self._trainer.ckpt_path and not self._steps_added:
            warnings.warn(EMPTY_BUFFER, stacklevel=1)

    def _open_demonstrations(self, device: torch.device) -> None:
        """Lay the demonstrations out for sampling. A new run's normalisers start from them."""
        datasets, self._datasets, self._demonstration_steps = self._datasets, {}, {}
        for name, dataset in datasets.items():
            self._demonstration_steps[name] = recorded = DemonstrationSteps(dataset, device)
            if not self._policy.counters.env_steps:
                dataset.policy.feed_normalizers(rollout := recorded.rollout())
                dataset.policy.note_steps(rollout)
                if self._hindsight is not None:
                    self._hindsight.feed_normalizers(rollout)

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {}
        if self.save_buffer and self._loaded_state is not None:  # the loaded buffers have not been opened yet
            state = dict(self._loaded_state)
        elif self.save_buffer:
            state = {"steps": self._steps_added} | saved_buffers(self._replays)
        state |= super().state_dict()
        if self._filled_by is not None:
            state["warm_started"] = self._warm_started(self._filled_by)
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._loaded_warm_starts = list(state_dict.get("warm_started", ()))

    def _is_within_iteration(self) -> bool:
        return self.uncounted is not None

    def _progress(self) -> Progress | None:
        progress = super()._progress()
        if progress is None or "problem" in progress:
            return progress
        return progress | {"draws": self._draws.bit_generator.state}

    def _restore_progress(self, collector: Collector[Any], progress: Progress) -> None:
        if not self._loaded_exactly:
            raise NotRestored("the buffer is not as it was")
        super()._restore_progress(collector, progress)
        self._draws.bit_generator.state = progress["draws"]
