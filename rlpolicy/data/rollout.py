"""On-policy data: a fresh rollout for every iteration."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from rlpolicy.arguments import count
from rlpolicy.batch import Batch
from rlpolicy.data.agent_minibatches import deal, step_bytes
from rlpolicy.data.capacity import host_memory
from rlpolicy.data.iteration import Iteration, IterationLoader
from rlpolicy.data.loader import shuffled_passes, storage_for
from rlpolicy.data.online import OnlineDataModule
from rlpolicy.envs.episode_metrics import MetricNames
from rlpolicy.envs.factory import EnvSource
from rlpolicy.envs.vector import Envs
from rlpolicy.envs.workers.options import DEFAULT_TIMEOUT
from rlpolicy.errors import ConfigError
from rlpolicy.policy.mapping import PolicyGroup
from rlpolicy.policy.policy import Policy

_SMALL_MINIBATCH, _LARGE_MINIBATCH, _MINIBATCHES_IN_A_PASS = 64, 256, 16
_Rollouts = list[tuple[PolicyGroup, Batch]]


class RolloutDataModule(OnlineDataModule):
    """Collects a rollout with the current policy, has the policy postprocess it, and hands out minibatches.

    Args:
        env: A registered Gymnasium or PettingZoo id (module:Id too), or your own class as my_envs.Name,
            my_envs:Name or my_envs.py:Name. From Python, also a callable that returns an environment or a vector
            environment, or one that is already built.
        num_envs: Environments on each rank. Null means 8, or as many as your own vector environment has.
        rollout_steps: Steps of each environment in one iteration.
        minibatch_size: Environment steps in one gradient update, on each rank, with a row for each agent that
            acted. Null means a sixteenth of the rollout, from 64 to 256; with memory or several agents, 256; and
            never more than the rollout. With memory it is rounded down to whole sequences.
        epochs: Passes over each rollout.
        env_kwargs: Arguments of the environment; on the command line, --data.env_kwargs.NAME VALUE.
        wrappers: Applied in order. Each is a name in gymnasium.wrappers or an import path, alone or with
            arguments, as in [FlattenObservation, {TimeLimit: {max_episode_steps: 200}}]; or a callable.
        vectorization: sync steps ordinary environments in turn, workers shares them out among processes, and
            native uses the environment's own vector version. auto is native from 16 environments without
            wrappers, where there is one, and else sync.
        observation_keys: The keys of a Dict observation to keep; a.b reaches inside. Null keeps all.
        max_entities: The most entities in a Sequence observation.
        episode_metrics: Keys of info or of the observation to log for each episode: [battle_won] for the last
            value, or {cost: sum, kpi.fill_rate: mean}.
        curriculum: Attributes of the environment, each with a schedule: {noise: [[0, 0.1], ["50%", 0.5]]}.
            Numbers are joined by straight lines; other values, and {hold: points}, change in steps.
        num_workers: With vectorization workers, the processes of each rank. Null means one for each of its cores.
        worker_timeout: The seconds that a worker has for one step of its environments, resets included, before it
            counts as hung. Null means no limit.
        worker_restarts: How often, on each rank, a worker that crashed or hung is replaced before the run stops.
    """

    kind, default_envs = "rollout", 8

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
    ) -> None:
        given = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        self.rollout_steps = count("rollout_steps", rollout_steps)
        self.minibatch_size = None if minibatch_size is None else count("minibatch_size", minibatch_size)
        self.epochs = count("epochs", epochs)
        super().__init__(given | {name: getattr(self, name) for name in ("rollout_steps", "minibatch_size", "epochs")})
        if self.num_envs is not None:
            self._check_sizes(self.num_envs, 0)

    def _check_envs(self, envs: Envs) -> None:
        self._check_sizes(envs.count, envs.observations.allocate(1).nbytes)

    def _check_sizes(self, num_envs: int, observation_bytes: int) -> None:
        rows = num_envs * self.rollout_steps
        rollout = f"num_envs × rollout_steps = {num_envs:,} × {self.rollout_steps:,} = {rows:,}"
        if (self.minibatch_size or 0) > rows:
            raise ConfigError(
                f"minibatch_size is {self.minibatch_size:,}, more than the whole rollout ({rollout}). "
                "Lower minibatch_size, or raise one of the others."
            )
        # Three copies of the observations at the peak, the small columns, and the table of minibatches.
        needed = rows * (3 * observation_bytes + 100 + 17 * self.epochs)
        if needed > (memory := host_memory()):
            raise ConfigError(
                f"A rollout of {rollout} steps with {self.epochs:,} epochs needs at least {needed / 1e9:,.0f} GB, "
                f"but this machine has {memory / 1e9:,.0f} GB. Lower num_envs, rollout_steps or epochs."
            )

    def _usual_minibatch(self, policy: Policy, steps: int) -> int:
        """Small ones learn more from a short run. Sequences, and the shares of several policies, need the room."""
        large = min(_LARGE_MINIBATCH, steps)
        small = min(max(steps // _MINIBATCHES_IN_A_PASS, _SMALL_MINIBATCH), large)
        has_memory = any(learner.memory is not None for learner in policy.current_learners().values())
        return large if self._is_multi_agent or has_memory or small % policy.batch_divisibility else small

    def train_dataloader(self) -> IterationLoader:
        policy: Any = self.trainer.lightning_module  # type: ignore[union-attr]
        steps = self.envs.count * self.rollout_steps
        size = self.minibatch_size or self._usual_minibatch(policy, steps)
        lengths = [
            1 if p.memory is None else min(p.max_seq_len, self.rollout_steps)
            for p in policy.current_learners().values()
        ]
        if size < (length := max(lengths)):
            raise ConfigError(f"minibatch_size is {size}, less than one sequence (max_seq_len is {length}). Raise it.")
        if (roster := self.roster(policy.reads_state)) is not None:
            self._check_sizes(self.envs.count, step_bytes(roster))
            minibatches = -(-steps // size)
            rows = size * (1 if roster.turn_based else len(roster.agents))
            dealer = partial(self._deal_by_policy, minibatches=minibatches)
            return IterationLoader(partial(self._iterate, dealer), dict, self.epochs * minibatches, rows, steps)
        rows, size = self.envs.count * -(-self.rollout_steps // length), size // length
        if size * length % policy.batch_divisibility:
            raise ConfigError(
                f"{type(policy).__name__} needs a minibatch_size that {policy.batch_divisibility} divides."
            )
        iterate = partial(self._iterate, partial(self._shuffle, minibatch_rows=size))
        return IterationLoader(iterate, dict, self.epochs * -(-rows // size), size * length, steps)

    def _progress(self) -> dict[str, Any]:
        trainer = self._collector.policy.trainer
        epochs, batches = trainer.fit_loop.epoch_progress.current, trainer.fit_loop.epoch_loop.batch_progress
        was_cut_short = 0 < batches.current.ready < trainer.num_training_batches  # as by max_time
        if epochs.started > epochs.processed or was_cut_short:
            return {"problem": "the checkpoint was taken within an iteration"}
        return super()._progress()

    def _shuffle(self, rollouts: _Rollouts, minibatch_rows: int) -> Iteration:
        [(part, rollout)] = rollouts
        sampler = shuffled_passes(storage_for(part.policy, rollout), minibatch_rows, self.epochs, self._shuffler)
        return Iteration({"": sampler}, len(sampler.rows))

    def _deal_by_policy(self, rollouts: _Rollouts, minibatches: int) -> Iteration:
        return deal(rollouts, self.envs.roster, minibatches, self.epochs, self._shuffler)

    def _iterate(self, dealer: Callable[[_Rollouts], Iteration]) -> Iteration:
        trainer: Any = self.trainer
        policy: Policy = trainer.lightning_module
        started = time.perf_counter()
        horizon = self._horizon(self.envs.count * self.rollout_steps)
        self._follow_curriculum(policy, horizon)
        if self._collector is None:
            self._start_collector(policy)
        with policy.lock, policy.acting():
            policy.begin_iteration(horizon)
            collected, experience = self._collector.collect(self.rollout_steps)
            sampled = time.perf_counter()
            collected = self._postprocess(policy, collected, experience.env_steps)
        postprocessed = time.perf_counter()
        iteration = dealer(collected)
        loaded = time.perf_counter()
        if policy.timeline is not None:
            policy.timeline.add("postprocess", sampled, postprocessed)
            policy.timeline.add("load", postprocessed, loaded)
        experience.seconds = {"sample": sampled - started, "load": loaded - sampled}
        policy.record_experience(experience)
        return iteration
