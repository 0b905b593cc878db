"""Off-policy data: steps go into a replay buffer, and minibatches are drawn from it."""

import itertools
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from rlpolicy.arguments import count, flag, number
from rlpolicy.batch import MASK, Batch
from rlpolicy.checkpoints.format import BUFFERS, IS_EARLIER
from rlpolicy.collect.collector import Collector
from rlpolicy.data.base import Progress, gather_on_first_rank
from rlpolicy.data.buffer import GOAL_OUTCOME, STEP, Priorities, ReplayBuffer
from rlpolicy.data.demonstrations import Demonstrations, DemonstrationSource, DemonstrationSteps
from rlpolicy.data.hindsight import Hindsight
from rlpolicy.data.iteration import Iteration, IterationLoader
from rlpolicy.data.offline.dataset import PolicyDataset
from rlpolicy.data.online import OnlineDataModule
from rlpolicy.data.sampler import ReplaySampler, SamplerOptions
from rlpolicy.data.team_buffer import TeamBuffer, team_steps
from rlpolicy.envs.episode_metrics import MetricNames
from rlpolicy.envs.factory import EnvSource
from rlpolicy.envs.goals import Goals
from rlpolicy.envs.masks import NO_REPLAYED_TREES
from rlpolicy.envs.snapshot import NotRestored
from rlpolicy.envs.vector import PlainEnvs
from rlpolicy.envs.workers import DEFAULT_TIMEOUT
from rlpolicy.envs.wrappers import has_reward_wrapper, stacked_frames, time_limit
from rlpolicy.errors import CheckpointError, ConfigError
from rlpolicy.memory_limit import Need
from rlpolicy.policy.mapping import PolicyGroup
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.sizing import large_space
from rlpolicy.policy.statistics import RolloutStats
from rlpolicy.policy.team import TeamOffPolicy
from rlpolicy.schedules import Schedule, Scheduled

_DEFAULT_WARMUP = 1000
# Steps are added to the buffer in batches, because each insert has a fixed cost of several steps' time.
# At most 64 are pending, and at most one for every 16 that the buffer holds.
_MAX_PENDING, _HELD_PER_PENDING = 64, 16


class ReplayDataModule(OnlineDataModule):
    """Takes turns between collecting a few steps into a buffer and handing out minibatches from it.

    Args:
        env: As for RolloutDataModule, and so are env_kwargs, wrappers, episode_metrics and curriculum.
        num_envs: Environments on each rank. Null means 1, or as many as your own vector environment has.
        rollout_steps: Steps of each environment between one burst of updates and the next.
        minibatch_size: Steps in one gradient update, for each policy and rank. With memory it is rounded down to
            whole sequences.
        updates_per_step: Gradient updates for each environment step of a rank, such as 1 or 0.25.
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

    Attributes:
        buffers: The replay buffers by policy name, which is empty for a lone policy.
    """

    kind = "replay"

    def __init__(
        self,
        env: EnvSource,
        num_envs: int | None = None,
        rollout_steps: int = 1,
        minibatch_size: int = 256,
        updates_per_step: float = 1.0,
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
        self.rollout_steps = count("rollout_steps", rollout_steps, 1, 2**20)
        self.minibatch_size = count("minibatch_size", minibatch_size, 1, 2**20)
        self.updates_per_step = number("updates_per_step", updates_per_step, 1e-6, 1e3)
        self.buffer_size = count("buffer_size", buffer_size)
        self.warmup_steps = None if warmup_steps is None else count("warmup_steps", warmup_steps, 0)
        self.n_step = count("n_step", n_step, 1, 100)
        self.burn_in = count("burn_in", burn_in, 0, 1000)
        self.prioritized = flag("prioritized", prioritized)
        self.save_buffer = flag("save_buffer", save_buffer)
        self.priority_alpha = number("priority_alpha", priority_alpha, 0, 1)
        self.iteration_steps = count("iteration_steps", iteration_steps, 1, 10**6)
        self.hindsight = number("hindsight", hindsight, 0, 1)
        self.demonstration_share = number("demonstration_share", demonstration_share, 0.001, 0.999)
        self._demonstrations = None
        if demonstrations is not None:
            self._demonstrations = Demonstrations(demonstrations, self.n_step, self.burn_in)
            given["demonstrations"] = self._demonstrations.setting
        given |= {name: value for name, value in vars(self).items() if name in given}
        super().__init__(given, default_num_envs=1)
        self.priority_beta = Schedule("priority_beta", priority_beta, high=1)
        self.buffers: dict[str, ReplayBuffer] = {}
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
        emptied: dict[str, Any] = {name: {} for name in ("buffers", "_samplers", "_datasets", "_demonstration_steps")}
        return super().__getstate__() | emptied | {"_steps_added": 0, "_filled_by": None, "_hindsight": None}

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
            warmup = math.ceil(min((self._warmup_steps(horizon) - self._steps_added) / envs, left - steps))
            if warmup > 0:
                self._warm_up(policy, collector, stats, warmup)
                left -= warmup
                policy.begin_iteration(horizon)  # again, now that the normalisers have seen something
            for recorded in self._demonstration_steps.values():
                recorded.refresh()
        if horizon is not None or not self.priority_beta.relative:
            self.priority_beta.move_to(policy.counters.env_steps, horizon)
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
                        sampler.refill(self.priority_beta.value, self._draws, self._generator)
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
                learner.statistics.report("priority_beta", self.priority_beta.value)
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
            before_hooks = {
                group.name: _with_masks(group, steps.batch.map(torch.clone))
                for group, steps in zip(self._groups, rollout.groups, strict=True)
                if group.name in self.buffers and (self._hooks or group.policy.has_own_postprocessing)
            }
            batches = self._postprocess(rollout)
            if self._hindsight is not None:
                [(_, batch)] = batches
                self._hindsight.feed_normalizers(batch)
                batch[GOAL_OUTCOME] = self._hindsight.played_outcome(batch)
            stats.add(rollout.stats)
            for learner in policy.current_learners().values():
                learner.move_exploration(learner.counters.timestep + stats.env_steps * self._trainer.world_size)
        cut_off = {steps.name: np.array(steps.cut_off) for steps in rollout.groups if len(steps.cut_off)}
        for group, batch in batches:
            steps, collected = _with_masks(group, batch), before_hooks.get(group.name)
            if isinstance(group.policy, TeamOffPolicy):
                played, agents = (collected or steps)["valid"], len(group.agents)
                with policy.lock, torch.no_grad():
                    steps = group.policy.postprocess_team(team_steps(steps, agents, played))
                collected = collected and team_steps(collected, agents)
            if group.name in cut_off:
                self.buffers[group.name].end_episodes(cut_off[group.name] // _agents_per_slot(group.policy))
            self.buffers[group.name].add(steps, collected)
        for name in self.buffers.keys() - {group.name for group, _ in batches}:
            self.buffers[name].end_episodes()  # its policy is not learning now, so it misses these steps
        self._steps_added += self._steps_pending * self.envs.count
        self._steps_pending = 0
        stats.seconds["load"] += perf_counter() - started

    # Sizes.

    def needed_bytes(self, policy: Policy) -> int:
        """The size in bytes of the full buffers of a built policy."""
        length = self.buffer_size // self.envs.count
        return sum(length * self._rings(group) * self._slot_bytes(group.policy) for group in self._learners(policy))

    def check_policy(self, policy: Policy, total_steps: int | None) -> None:
        super().check_policy(policy, total_steps)
        learners = [group.policy for group in self._learners(policy)]
        longest = max(learner.steps_per_row for learner in learners)
        if self.burn_in and all(learner.memory is None for learner in learners):
            raise ConfigError("burn_in warms up a memory, but the policy has none. Set memory, or leave burn_in out.")
        if self.minibatch_size < longest:
            raise ConfigError(f"minibatch_size is {self.minibatch_size}, less than one sequence ({longest} steps).")
        if any(learner.action_tree or learner.limited_by == "tree" for learner in learners):
            raise ConfigError(NO_REPLAYED_TREES)
        teams = [learner for learner in learners if isinstance(learner, TeamOffPolicy)]
        if any(learner.reads_state for learner in learners if learner not in teams):
            raise ConfigError("To replay the global state, subclass TeamOffPolicy. Or use a RolloutDataModule.")
        if teams and (self.hindsight or self._demonstrations is not None):
            raise ConfigError(f"{type(teams[0]).__name__} replays a team's steps, without hindsight or demonstrations.")
        window = longest + self.n_step + self.burn_in + max(map(self._frames, learners))
        if self.buffer_size < (least := 2 * (self._round()[0] + window) * self.envs.count):
            raise ConfigError(f"buffer_size is {self.buffer_size:,}, but these settings need at least {least:,}.")
        fix = f"{large_space(max(learners, key=self._slot_bytes), 1)}Lower buffer_size."
        buffer = Need(self.needed_bytes(policy), f"A replay buffer of {self.buffer_size:,} steps", fix)
        self._refuse_past_memory(learners, self.minibatch_size, buffer)
        if total_steps is not None and self._warmup_steps(total_steps) >= total_steps:
            raise ConfigError(f"warmup_steps ({self.warmup_steps:,}) leaves none of total_steps to learn in. Lower it.")
        self._hindsight = Hindsight(self.hindsight, Goals(self.envs), policy) if self.hindsight else None
        if self._demonstrations is not None:
            self._read_demonstrations(self._demonstrations, policy, longest)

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
        steps, most = self._round()[0], min(_MAX_PENDING, self.buffer_size // _HELD_PER_PENDING) // self.envs.count
        return steps if self.vectorization == "runners" else max(most // steps, 1) * steps

    def _warmup_steps(self, total_steps: int | None) -> int:
        if self.warmup_steps is not None:
            return self.warmup_steps
        return min(_DEFAULT_WARMUP, total_steps // 10) if total_steps else _DEFAULT_WARMUP

    def _learners(self, policy: Policy) -> list[PolicyGroup]:
        """The groups that may learn. Each has a buffer."""
        return [group for group in self._policy_mapping(policy).groups if group.name in policy.possible_learners()]

    def _rings(self, group: PolicyGroup) -> int:
        return max(len(group.agents), 1) // _agents_per_slot(group.policy) * self.envs.count

    def _frames(self, policy: Policy) -> int:
        """The frames in a stack that the buffer takes apart. A team's are kept whole, as agents come and go."""
        return 1 if isinstance(policy, TeamOffPolicy) else policy.frame_stack * self._wrapper_frames(policy)

    def _wrapper_frames(self, policy: Policy) -> int:
        """Those of them that come from a `FrameStackObservation`, which must be the last to change observations."""
        envs = self.envs
        if policy.frame_stack > 1 or not isinstance(envs, PlainEnvs):
            return 1
        return envs.apply(partial(stacked_frames, seen=envs.observations.space))[0]

    def _slot_bytes(self, policy: Policy) -> int:
        """One slot of a policy's buffer: a frame, an action, a mask, the memory's state, and the small columns."""
        history = policy.history
        frame = policy.observation_codec.allocate(1).nbytes * policy.frame_stack // self._frames(policy)
        state = 4 * (sum(history.memory) + history.action_columns + history.uses_reward)
        small = 12 + (9 if self.prioritized else 0) + (6 if self.hindsight else 0)
        own = frame + 8 * len(policy.action_columns) + policy.distribution.logits + state
        if not isinstance(policy, TeamOffPolicy):
            return own + small
        shared = policy.state_codec.allocate(1).nbytes if policy.reads_state else 0
        return (own + 14) * len(policy.team_agents) + shared + small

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
            self.buffers, self._steps_added, self._filled_by = {}, 0, policy
        self._samplers, self._steps_pending, self._loaded_exactly = {}, 0, True
        length, device = self.buffer_size // self.envs.count, _buffer_device(self.needed_bytes(policy), policy.device)
        steps, updates = self._round()
        minibatches = 1 if self.prioritized else updates * self._capacity() // steps
        options = SamplerOptions(self.minibatch_size, minibatches, self.n_step, self.burn_in, self._hindsight)
        self._open_demonstrations(device)
        for group in self._learners(policy):
            if group.name not in self.buffers:
                rings, frames = self._rings(group), self._frames(group.policy)
                priorities = Priorities(rings * length, self.priority_alpha) if self.prioritized else None
                lookback = frames - 1 + self.burn_in
                kind = TeamBuffer if isinstance(group.policy, TeamOffPolicy) else ReplayBuffer
                self.buffers[group.name] = kind(rings, length, frames, lookback, device, priorities)
            try:
                self._loaded_exactly &= self._load_buffer(group, self._loaded_state or {})
            except CheckpointError:
                raise
            except (KeyError, TypeError, IndexError, AttributeError, ValueError) as error:
                raise CheckpointError(f"The saved replay buffer is damaged: {error!r}.") from error
            recorded = self._demonstration_steps.get(group.name)
            own = replace(options, demonstrations=recorded, demonstration_share=self.demonstration_share)
            self._samplers[group.name] = self.make_sampler(self.buffers[group.name], group.policy, own)
        if self._trainer.ckpt_path and not self._steps_added:
            warnings.warn(
                "The run goes on with an empty buffer. To get one back, the checkpoint needs save_buffer on, its "
                ".replay file beside it, and the same classes of Trainer and DataModule.",
                stacklevel=1,
            )

    def _open_demonstrations(self, device: torch.device) -> None:
        """Lay the demonstrations out for sampling. A new run's normalisers start from them."""
        datasets, self._datasets, self._demonstration_steps = self._datasets, {}, {}
        for name, dataset in datasets.items():
            self._demonstration_steps[name] = recorded = DemonstrationSteps(dataset, device)
            if not self._policy.counters.env_steps:
                dataset.policy.feed_normalizers(rollout := recorded.rollout())
                if self._hindsight is not None:
                    self._hindsight.feed_normalizers(rollout)

    def _load_buffer(self, group: PolicyGroup, saved: Mapping[str, Any]) -> bool:
        """Load this rank's share of a policy's saved buffers. Returns whether the result is one of them, slot for slot.

        Fewer ranks than before share all the buffers out, and more take copies.
        """
        buffer, by_key, trainer = self.buffers[group.name], saved.get(BUFFERS, {}), self._trainer
        keys = list(itertools.takewhile(by_key.__contains__, (_key(group.name, rank) for rank in itertools.count())))
        states = [by_key[key] for key in keys[trainer.global_rank % max(len(keys), 1) :: trainer.world_size]]
        for state in states:
            buffer.load_state_dict(state)
            self._steps_added = int(saved["steps"])
            _refuse_impossible_actions(group.policy, state["columns"])
            if "obs" in buffer.columns:
                blank = group.policy.blank_observations(_agents_per_slot(group.policy) * group.policy.frame_stack)
                sizes = [leaf[0].numel() * buffer.frames for leaf in tree_leaves(buffer.columns["obs"])]
                if sizes != [leaf.numel() for leaf in tree_leaves(blank)]:
                    raise ValueError("its observations are of another space")
        return len(states) == 1 and buffer.has_layout_of(states[0]) and IS_EARLIER not in saved

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {}
        if self.save_buffer and self._loaded_state is not None:  # the loaded buffers have not been opened yet
            state = dict(self._loaded_state)
        elif self.save_buffer:
            ranks = gather_on_first_rank({name: buffer.state_dict() for name, buffer in self.buffers.items()})
            buffers = {_key(name, rank): one for rank, own in enumerate(ranks) for name, one in own.items()}
            state = {"steps": self._steps_added, BUFFERS: buffers}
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


def _key(name: str, rank: int) -> str:
    """What one rank's buffer for a policy is saved under."""
    return f"{name}@{rank}" if rank else name


def _agents_per_slot(policy: Policy) -> int:
    return len(policy.team_agents) if isinstance(policy, TeamOffPolicy) else 1


def _refuse_impossible_actions(policy: Policy, columns: Mapping[str, Any]) -> None:
    if "actions" in columns:
        actions = columns["actions"][columns["kind"] == STEP].numpy()
        if not policy.acting_spec.are_possible(actions.reshape(-1, len(policy.action_columns))).all():
            raise CheckpointError(
                f"The saved replay buffer has actions that are not in {policy.action_space}. Move the .replay file "
                "away, to resume with an empty buffer."
            )


def _buffer_device(needed_bytes: int, device: torch.device) -> torch.device:
    """The training device, if a buffer would leave it half of its free memory; else the CPU."""
    fits = device.type == "cuda" and needed_bytes < torch.cuda.mem_get_info(device)[0] / 2
    return device if fits else torch.device("cpu")


def _with_masks(group: PolicyGroup, batch: Batch) -> Batch:
    """Add masks that allow everything, where agents have shown none yet, so that the buffer's columns never change."""
    if group.agents and MASK not in batch and (logits := group.policy.distribution.logits):
        valid = batch["valid"]
        batch[MASK] = batch[f"new_{MASK}"] = valid.new_ones((*valid.shape, logits))
    return batch
