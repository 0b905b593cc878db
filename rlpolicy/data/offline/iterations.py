"""The half of `OfflineDataModule` that runs: its iterations, and its place in the data."""

import time
from typing import Any

import torch
from lightning.pytorch import LightningDataModule

from rlpolicy.data.iteration import Iteration, IterationLoader
from rlpolicy.data.loader import horizon_of, sequence_length
from rlpolicy.data.offline.lessons import PolicyDataset
from rlpolicy.data.offline.prelearner import PreLearner
from rlpolicy.data.offline.source import Source
from rlpolicy.data.resuming import gathered, own_part, random_streams, say_inexact, set_random_streams
from rlpolicy.envs.seeding import Stream, derive_seed
from rlpolicy.errors import CheckpointError, DataError
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.statistics import RolloutStats
from rlpolicy.ranks import from_all_ranks

# An iteration's minibatches are gathered at once, so rows as large as images make it shorter.
_ITERATION_BYTES = 2**27


class OfflineIterations(LightningDataModule):
    """Turns the `PolicyDataset` that a subclass's `check_policy` has prepared into iterations."""

    minibatch_size: int
    iteration_updates: int
    validation_share: float
    validation_steps: int
    prelearner: PreLearner

    def __init__(self) -> None:
        super().__init__()
        self._lessons: dict[str, PolicyDataset] = {}
        self._prepared_for: Policy | None = None
        self._resumed: dict[str, Any] | None = None
        self._last_progress: dict[str, Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_lessons": {}, "_prepared_for": None}

    @property
    def source(self) -> Source:
        """The episodes."""
        raise NotImplementedError

    def check_policy(self, policy: Policy, total_steps: int | None) -> None:
        """Prepare the policy's lessons, unless that is done."""
        raise NotImplementedError

    def train_dataloader(self) -> IterationLoader:
        trainer: Any = self.trainer
        policy, size = trainer.lightning_module, self.minibatch_size
        self.check_policy(policy, None)
        self._start_lessons(policy, trainer)
        per_update = sum(one.row_bytes * (size // sequence_length(one.policy)) for one in self._lessons.values())
        group = trainer.accumulate_grad_batches
        batches = group * max(min(self.iteration_updates, _ITERATION_BYTES // (per_update * group)), 1)
        account = RolloutStats(0, [], [], {})

        def iterate() -> Iteration:
            started, horizon = time.perf_counter(), self._horizon(batches // group)
            with policy.lock:
                policy.begin_iteration(horizon)
                if idle := policy.current_learners().keys() - self._lessons.keys():
                    raise DataError(f"policies_to_train chose {idle.pop()!r}, for which the data has no episode.")
                convert = trainer.precision_plugin.convert_input
                parts = {
                    name: self._lessons[name].iteration(batches, size, convert) for name in policy.current_learners()
                }
            account.seconds["load"] = time.perf_counter() - started
            # A run's last iteration has the shapes of every other, and stops early.
            total = getattr(trainer, "total_steps", None)
            wanted = batches if total is None else min(batches, group * max(total - policy.counters.steps, 1))
            return Iteration(parts, batches, burst=wanted)

        return IterationLoader(iterate, lambda: self._finish(policy, account), batches, size, batches // group)

    def _start_lessons(self, policy: Policy, trainer: Any) -> None:
        resumes = self._resumed or trainer.ckpt_path is not None
        progress, self._resumed = own_part(self._resumed or {}, trainer) if resumes else None, None
        # Drawn from torch's generator, so that `seed_everything` and `torch.manual_seed` decide it.
        seed = derive_seed(from_all_ranks(int(torch.randint(2**62, ())))[0], Stream.MINIBATCHES, policy.counters.steps)
        if progress and not self._is_same_data(progress):
            say_inexact(trainer, "A new pass begins", progress.get("problem", "the data or its split is another"))
            progress = None
        try:
            self._seed = int(progress["seed"]) if progress else seed
            for index, (name, lessons) in enumerate(self._lessons.items()):
                own = derive_seed(self._seed, Stream.MINIBATCHES, index)
                lessons.start(own, trainer.global_rank, trainer.world_size, survey=not policy.counters.offline_updates)
                if self.validation_share:
                    lessons.hold_out(self.validation_steps, self.minibatch_size)
                if progress:
                    lessons.feed.move_to(progress["feeds"][name])  # type: ignore[union-attr]
            if progress:
                set_random_streams(progress["random"], policy.device)
        except KeyError as error:
            if not progress:
                raise
            raise CheckpointError(f"The checkpoint's place in the data is damaged: {error!r}.") from error

    def _fingerprint(self) -> list[Any]:
        source = self.source
        return [len(source), source.held_out, list(self._lessons), *(totals.steps for totals in source.groups.values())]

    def _content(self) -> list[Any]:
        return [self.prelearner.origin.action_units, *(totals.checksum for totals in self.source.groups.values())]

    def _is_same_data(self, progress: dict[str, Any]) -> bool:
        """Progress that holds no `content` can be judged only by its counts."""
        content = self._content()
        return bool(progress.get("data") == self._fingerprint() and progress.get("content", content) == content)

    def _progress(self) -> dict[str, Any] | None:
        feeds = {name: one.feed.position() for name, one in self._lessons.items() if one.feed is not None}
        if not feeds or self._prepared_for is None:
            return self._last_progress
        streams = random_streams(self._prepared_for.device)
        data = {"data": self._fingerprint(), "content": self._content()}
        return data | {"seed": self._seed, "feeds": feeds, "random": streams}

    def state_dict(self) -> dict[str, Any]:
        """Each rank's place in the data. Under DDP all ranks call this together, as saving a checkpoint does."""
        return self._resumed or gathered(self._progress())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._resumed = state_dict

    def _horizon(self, updates_per_iteration: int) -> int | None:
        """The run's length. Here Lightning's `max_steps` gives one too, because both count updates."""
        trainer: Any = self.trainer
        if getattr(trainer, "total_steps", None) is None and trainer.max_steps != -1:
            return trainer.lightning_module.counters.steps + trainer.max_steps - trainer.global_step
        return horizon_of(trainer, updates_per_iteration)

    def _finish(self, policy: Policy, account: RolloutStats) -> dict[str, float]:
        started, metrics = time.perf_counter(), {}
        for name in policy.current_learners():
            lessons, prefix = self._lessons[name], f"{name}/" * bool(name)
            metrics[f"data/{prefix}passes"] = float(lessons.feed.passes)  # type: ignore[union-attr]
            if lessons.validation is not None:
                with policy.lock:
                    metrics |= {f"val/{prefix}{key}": value for key, value in lessons.validation.run().items()}
                account.seconds["validate"] = time.perf_counter() - started
        policy.record_experience(account)
        return metrics

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")

    def teardown(self, stage: str) -> None:
        """Stop the workers. The episodes stay in memory for another run."""
        self._last_progress = self._progress()  # for a checkpoint that is saved after the run
        lessons, self._lessons, self._prepared_for = self._lessons, {}, None
        for one in lessons.values():
            one.close()
