"""Off-policy data: steps go into a buffer, and minibatches are drawn from it."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from rlpolicy.arguments import count, flag, number
from rlpolicy.batch import MASK, Batch
from rlpolicy.data.iteration import Iteration, IterationLoader
from rlpolicy.data.replay_sizes import WAITING_SHARE
from rlpolicy.data.replay_store import ReplayStore
from rlpolicy.envs.episode_metrics import MetricNames
from rlpolicy.envs.factory import EnvSource
from rlpolicy.envs.workers.options import DEFAULT_TIMEOUT
from rlpolicy.errors import ConfigError
from rlpolicy.policy.mapping import PolicyGroup
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.statistics import RolloutStats
from rlpolicy.schedules import Schedule, Scheduled


class ReplayDataModule(ReplayStore):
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
        iteration_steps: The steps of a rank in one iteration, which is a Lightning epoch and a line of the logs.
        save_buffer: Save the buffer with checkpoints, so that a resumed run has it.
        vectorization: sync, workers, native or auto, as for RolloutDataModule.
        observation_keys: The keys of a Dict observation to keep; a.b reaches inside. Null keeps all.
        max_entities: The most entities in a Sequence observation.
        num_workers: With vectorization workers, the processes of each rank. Null means one for each of its cores.
        worker_timeout: The seconds that a worker has for one step before it counts as hung. Null means no limit.
        worker_restarts: How often, on each rank, a worker that crashed or hung is replaced before the run stops.

    Attributes:
        buffers: By policy name, which is empty for a lone policy.
        uncounted: The steps that this iteration has filed so far, which a checkpoint must count.
    """

    kind, default_envs = "replay", 1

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
    ) -> None:
        given = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        self.rollout_steps = count("rollout_steps", rollout_steps, 1, 2**20)
        self.minibatch_size = count("minibatch_size", minibatch_size, 1, 2**20)
        self.updates_per_step = number("updates_per_step", updates_per_step, 1e-3, 1e3)
        self.buffer_size = count("buffer_size", buffer_size)
        self.warmup_steps = None if warmup_steps is None else count("warmup_steps", warmup_steps, 0)
        self.n_step, self.burn_in = count("n_step", n_step, 1, 100), count("burn_in", burn_in, 0, 1000)
        self.prioritized, self.save_buffer = flag("prioritized", prioritized), flag("save_buffer", save_buffer)
        self.priority_alpha = number("priority_alpha", priority_alpha, 0, 1)
        self.iteration_steps = count("iteration_steps", iteration_steps, 1, 10**6)
        super().__init__(given | {name: value for name, value in vars(self).items() if name in given})
        self.priority_beta = Schedule("priority_beta", priority_beta, high=1)
        self.uncounted: RolloutStats | None = None
        self._waiting = 0
        self._draws = np.random.default_rng()
        self._with_first_weights: list[str] | None = None  # of a resumed run: the policies that began from given ones

    def train_dataloader(self) -> IterationLoader:
        policy: Any = self.trainer.lightning_module  # type: ignore[union-attr]
        if self.prioritized and policy.trainer.precision == "64-true":
            raise ConfigError(
                f"prioritized does not work with precision={policy.trainer.precision}. Use 32, or a mixed one."
            )
        steps, updates = self._round()
        rounds = max(round(self.iteration_steps / (steps * self.envs.count)), 1)
        burst = 1 if self.prioritized else updates  # each draw by priority sees the last update's errors

        def iterate() -> Iteration:
            self._follow_curriculum(policy, self._horizon(rounds * steps * self.envs.count))
            if self._collector is None:
                is_whole = self._open_buffers(policy, 1 if self.prioritized else updates * self._room() // steps)
                self._waiting = 0
                obstacle = None if is_whole else "the buffer is not as it was"
                if not self._start_collector(policy, obstacle, next_masks=True):
                    self._draws = np.random.default_rng(self._shuffler.initial_seed())
                    for buffer in self.buffers.values():
                        buffer.end_episodes()
            self.uncounted = account = RolloutStats(0, [], [], {"sample": 0.0, "load": 0.0})
            bursts = self._bursts(policy, account, rounds, updates // burst)
            next(bursts)
            samplers = {name: self._samplers[name] for name in policy.current_learners()}
            return Iteration(samplers, rounds * updates, burst, bursts)

        return IterationLoader(
            iterate,
            lambda: self._finish(policy),
            rounds * updates,
            self.minibatch_size,
            rounds * steps * self.envs.count,
        )

    # An iteration.

    def _bursts(self, policy: Policy, account: RolloutStats, rounds: int, per_round: int) -> Iterator[bool]:
        """Collects, and stops whenever the samplers are ready for a burst of updates, or hooks are about to run."""
        trainer, envs, steps = policy.trainer, self.envs.count, self._round()[0]
        horizon, total = self._horizon(rounds * steps * envs), getattr(trainer, "total_steps", None)
        # Counted in calls of `step`, which are the same on every rank, so that all ranks end together.
        left = math.inf if total is None else (total - policy.counters.env_steps) / trainer.world_size / envs
        with policy.lock:
            policy.begin_iteration(horizon)
            warmup = min(math.ceil((self._warmup(horizon) - self._steps_in_buffers) / envs), left - steps)
            if warmup > 0:
                self._warm_up(policy, account, math.ceil(warmup))
                left -= math.ceil(warmup)
                policy.begin_iteration(horizon)  # the normalisers have seen something now
        if horizon is not None or not self.priority_beta.relative:
            self.priority_beta.move_to(policy.counters.env_steps, horizon)
        samplers, room = [self._samplers[name] for name in policy.current_learners()], self._room()
        for index in range(max(math.ceil(min(rounds, left / steps)), 1)):
            self._play(policy, account, steps, room, is_first=index == 0)
            is_due = index == 0 or self._waiting >= min(room, self._steps_in_buffers / envs / WAITING_SHARE)
            if is_due:
                if index:
                    yield False
                self._file(policy, account)
            for burst in range(per_round):
                if self.prioritized or (is_due and not burst):
                    started = time.perf_counter()
                    for sampler in samplers:
                        sampler.refill(self.priority_beta.value, self._draws, self._shuffler)
                    account.seconds["load"] += time.perf_counter() - started
                yield True
                for sampler in samplers:
                    sampler.take_errors()

    def _warm_up(self, policy: Policy, account: RolloutStats, steps: int) -> None:
        learners, room = policy.current_learners(), self._room()
        try:
            for name, learner in learners.items():
                learner.act_at_random(not policy.counters.updates and name not in self._warm_started(policy))
            for done in range(0, steps, room):
                self._play(policy, account, min(room, steps - done), room, is_first=done == 0)
                self._file(policy, account)
        finally:
            for learner in learners.values():
                learner.act_at_random(False)

    def _warm_started(self, policy: Policy) -> list[str]:
        """The policies that began the run with loaded weights. A resume loads all of them, so its checkpoint says."""
        if policy.trainer.ckpt_path and self._with_first_weights is not None:
            return self._with_first_weights
        return [name for name, learner in policy.possible_learners().items() if learner.is_warm_started]

    def _play(self, policy: Policy, account: RolloutStats, steps: int, room: int, is_first: bool) -> None:
        started = time.perf_counter()
        # Entering evaluation mode and checking the mirrors cost more than a step, and mirrors need neither.
        is_plain = not is_first and self._collector.follows_weights
        with policy.lock, nullcontext() if is_plain else policy.acting():
            if not is_plain:
                self._collector.refresh()
            self._collector.play(steps, room)
        self._waiting += steps
        account.seconds["sample"] += time.perf_counter() - started

    def _file(self, policy: Policy, account: RolloutStats) -> None:
        """Postprocess the steps that wait, and put them in the buffers."""
        started = time.perf_counter()
        with policy.lock, policy.acting():
            collected, experience = self._collector.take()
            before = self._before_hooks(policy, collected)
            rollouts = self._postprocess(policy, collected, experience.env_steps)
            account.add(experience)
            for learner in policy.current_learners().values():
                learner.move_exploration(learner.counters.timestep + account.env_steps * policy.trainer.world_size)
        for part, rollout in rollouts:
            if (seats := self._collector.cut_off.get(part.name)) is not None:
                self.buffers[part.name].end_episodes(seats)
            rollout = _with_masks(rollout, part.policy) if part.agents else rollout
            self.buffers[part.name].add(rollout, before.get(part.name))
        for name in self.buffers.keys() - {part.name for part, _ in rollouts}:
            self.buffers[name].end_episodes()  # its policy is not learning now, so it misses these steps
        self._steps_in_buffers += self._waiting * self.envs.count
        self._waiting = 0
        account.seconds["load"] += time.perf_counter() - started

    def _before_hooks(self, policy: Policy, collected: Any) -> dict[str, Batch]:
        """Copies of the rollouts that a user's hook is about to see, by policy name."""
        parts = collected if self._is_multi_agent else [(PolicyGroup("", policy, []), collected)]
        copies = {}
        for part, rollout in parts:
            if part.name in self.buffers and (self._listeners or _postprocesses(part.policy)):
                copy = rollout.map(torch.clone)
                copies[part.name] = _with_masks(copy, part.policy) if part.agents else copy
        return copies

    def _finish(self, policy: Policy) -> dict[str, float]:
        account = self.uncounted
        assert account is not None
        for name in policy.current_learners():
            self._samplers[name].take_errors(insist=False)
        if self._waiting:
            self._file(policy, account)
        for name, learner in policy.current_learners().items():
            learner.statistics.report("buffer_steps", self.buffers[name].steps)
            if self.prioritized:
                learner.statistics.report("priority_beta", self.priority_beta.value)
        self.uncounted = None
        policy.record_experience(account)
        return {}

    # Checkpoints.

    def state_dict(self) -> dict[str, Any]:
        policy = self._filled_by
        return super().state_dict() | ({} if policy is None else {"warm_started": self._warm_started(policy)})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._with_first_weights = list(state_dict.get("warm_started", ()))

    def _progress(self) -> dict[str, Any]:
        if self.uncounted is not None:
            return {"problem": "the checkpoint was taken within an iteration"}
        return super()._progress() | {"draws": self._draws.bit_generator.state}

    def _go_on_from(self, policy: Policy, progress: dict[str, Any]) -> None:
        super()._go_on_from(policy, progress)
        self._draws.bit_generator.state = progress["draws"]


def _postprocesses(policy: Policy) -> bool:
    hooks = ("postprocess_rollout", "postprocess_trajectory")
    return any(getattr(type(policy), hook) is not getattr(Policy, hook) for hook in hooks)


def _with_masks(rollout: Batch, policy: Policy) -> Batch:
    """An agent's masks are unknown until it first appears, and the buffer's columns must not change then."""
    if MASK not in rollout and policy.distribution.logits:
        shape = (*rollout["valid"].shape, policy.distribution.logits)
        rollout[MASK] = rollout[f"new_{MASK}"] = torch.ones(shape, dtype=torch.bool, device=rollout["valid"].device)
    return rollout
