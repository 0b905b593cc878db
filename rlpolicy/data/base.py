"""The base of the three DataModules: what a policy and the callbacks may ask of any of them."""

from __future__ import annotations

import os
import random
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, cast

import gymnasium as gym
import numpy as np
import torch
import torch.distributed as dist
from lightning.fabric.utilities.data import AttributeDict
from lightning.pytorch import LightningDataModule, Trainer

from rlpolicy.arguments import ChecksOptions, record
from rlpolicy.checkpoints.describe import abridged
from rlpolicy.errors import CheckpointError, printable
from rlpolicy.memory_limit import Need, refuse_past_memory
from rlpolicy.packing import packed, unpacked
from rlpolicy.policy.defaults import RunDefaults
from rlpolicy.policy.sizing import minibatch_need, network_need

if TYPE_CHECKING:
    from rlpolicy.envs.factory import EnvFactory
    from rlpolicy.envs.multi_agent import AgentEnvs
    from rlpolicy.envs.simulator import Simulator
    from rlpolicy.envs.vector import Envs
    from rlpolicy.policy.policy import Policy
    from rlpolicy.policy.statistics import RolloutStats
    from rlpolicy.spaces.agents import AgentSpaces

PROGRESS = "progress"
PROGRESS_VERSION = 1

Progress = dict[str, Any]
"""What one rank needs to go on as if the run had never stopped; or, under `problem`, why it cannot."""


class DataModule(ChecksOptions, RunDefaults, LightningDataModule):
    """Makes a policy's training data, one `Iteration` for each Lightning epoch. It knows no algorithm.

    Attributes:
        kind: rollout, replay or offline. A policy's `learns_from` is compared with it.
        arguments: Those of the constructor, as `record` gives them. The policy saves them, so that `rlpolicy test`
            and a resumed run can rebuild the data.
        env_factory: Builds the environment, if there is one.
        episode_metrics: The keys of `info` or of the observation that are logged, each with its reduction.
        vectorization: How the environments are stepped.
        uncounted: Steps of the iteration under way that a checkpoint holds, but the policy has not yet counted.
    """

    kind: str
    env_factory: EnvFactory | None
    episode_metrics: dict[str, str]
    vectorization = "sync"

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        super().__init__()
        self.arguments = record(arguments)
        self.uncounted: RolloutStats | None = None
        self._loaded_state: dict[str, Any] | None = None  # until the resumed run takes it up
        self._discard_reason: str | None = None
        self._final_progress: Progress | None = None  # for a checkpoint that is saved after the run

    @property
    def hparams_initial(self) -> AttributeDict:
        """What loggers get. Data among the arguments, such as a list of prices, is only named by its size and hash."""
        given = getattr(self, "_hparams_initial", {})
        return AttributeDict({name: abridged(value) for name, value in given.items()})

    @property
    def observation_space(self) -> gym.Space[Any]:
        """The observation space of one environment; with several agents, a `Dict` of each one's."""
        return self._spaces()[0]

    @property
    def action_space(self) -> gym.Space[Any]:
        """The action space of one environment; with several agents, a `Dict` of each one's."""
        return self._spaces()[1]

    @property
    def infers_spaces(self) -> bool:
        """Whether a space is a guess from recorded values."""
        return False

    @property
    def opened_envs(self) -> Envs | AgentEnvs | Simulator | None:
        """The training environments, while they are open."""
        return None

    @property
    def is_training(self) -> bool:
        """Whether a fit is drawing from it."""
        return self._progress() is not None

    def agent_spaces(self, with_state: bool = False) -> AgentSpaces | None:
        """The agents and their spaces, if there are several. `with_state` also finds the global state's space."""
        raise NotImplementedError

    def prefer_spaces_of(self, policy: Policy) -> None:
        """Take a built policy's spaces, where the data's own would be a guess."""

    def check_policy(self, policy: Policy, total_steps: int | None) -> None:
        """Refuse a built policy that cannot learn from this data."""
        raise NotImplementedError

    def curriculum_changes(self) -> list[dict[str, Any]] | None:
        """What has been set in the environments, as a checkpoint holds it; `None` for nothing."""
        return None

    def end_iteration(self) -> dict[str, float]:
        """Complete the iteration, which may have ended early, and return the data's own metrics."""
        return {}

    def _refuse_past_memory(self, learners: Iterable[Policy], minibatch_size: int, *own: Need) -> None:
        """Stop unless the networks, their minibatches and the data's `own` needs all fit in memory together."""
        if self.trainer is not None and self.trainer.strategy.root_device.type == "cuda":  # it has memory of its own
            return refuse_past_memory(own)
        needs = [need for each in learners for need in (network_need(each), minibatch_need(each, minibatch_size))]
        refuse_past_memory([*needs, *own], 1 if self.trainer is None else self.trainer.num_devices)

    def _steps_of_a_rank(self, total_steps: int | None) -> int | None:
        return None if total_steps is None or self.trainer is None else total_steps // self.trainer.world_size

    def _spaces(self) -> tuple[gym.Space[Any], gym.Space[Any]]:
        raise NotImplementedError

    # The run.

    @property
    def _trainer(self) -> Trainer:
        assert self.trainer is not None
        return self.trainer

    @property
    def _policy(self) -> Policy:
        return cast("Policy", self._trainer.lightning_module)

    @property
    def _total_steps(self) -> int | None:
        return getattr(self.trainer, "total_steps", None)  # a plain Lightning Trainer has none

    def _horizon(self, steps_per_iteration: int) -> int | None:
        """The run's length in `Counters.steps`, which is what 100% means in a schedule."""
        trainer = self._trainer
        if self._total_steps is None and trainer.max_epochs is not None and trainer.max_epochs > 0:
            return self._policy.counters.steps + (trainer.max_epochs - trainer.current_epoch) * steps_per_iteration
        return self._total_steps

    def val_dataloader(self) -> Any:
        """Plays episodes and scores held-out data. Each batch is a dict of scores, which the policy logs."""
        from rlpolicy.evaluation.evaluator import score_loader  # evaluation is built on the DataModules

        return score_loader(self._trainer, self)

    def test_dataloader(self) -> Any:
        """As `val_dataloader`, with other episodes."""
        return DataModule.val_dataloader(self)

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")

    def teardown(self, stage: str) -> None:
        self._final_progress = self._progress() or self._final_progress

    # Exact resuming.

    def state_dict(self) -> dict[str, Any]:
        """Every rank's progress. Under DDP all ranks call this together, as saving a checkpoint does."""
        if self._loaded_state is not None:  # nothing has happened since
            return {name: value for name, value in self._loaded_state.items() if name == PROGRESS}
        ranks = gather_on_first_rank(self._progress() or self._final_progress)
        if any(progress is None for progress in ranks):
            return {}
        seed = os.environ.get("PL_GLOBAL_SEED")
        return {PROGRESS: {"format_version": PROGRESS_VERSION, "seed": seed, "ranks": ranks}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded_state, self._discard_reason = state_dict, None

    def discard_progress(self, reason: str) -> None:
        """Do not go on exactly from the state that was just loaded. The user is told this reason."""
        self._discard_reason = reason

    def _progress(self) -> Progress | None:
        """This rank's progress; `None` while no run is under way."""
        raise NotImplementedError

    def _take_loaded_progress(self) -> Progress | None:
        """This rank's progress in the checkpoint that the run resumes from; `None` for a new run."""
        trainer = self._trainer
        state, self._loaded_state, self._final_progress = self._loaded_state, None, None
        if state is None and not trainer.ckpt_path:
            return None
        saved = (state or {}).get(PROGRESS)
        if not isinstance(saved, dict) or not isinstance(saved.get("ranks"), list):
            return {"problem": "the checkpoint holds no progress of its data"}
        if (version := saved.get("format_version")) != PROGRESS_VERSION:
            raise CheckpointError(f"The checkpoint's progress has format version {version!r}. Upgrade rlpolicy.")
        if self._discard_reason:
            return {"problem": self._discard_reason}
        if len(saved["ranks"]) != trainer.world_size:
            return {"problem": f"the checkpoint is from {len(saved['ranks'])} ranks, not {trainer.world_size}"}
        seeds = saved.get("seed"), os.environ.get("PL_GLOBAL_SEED")
        if None not in seeds and seeds[0] != seeds[1]:
            return {"problem": "the seed is another"}
        own = saved["ranks"][trainer.global_rank]
        return own if isinstance(own, dict) else {"problem": "the checkpoint's progress is damaged"}


def dict_spaces(agents: AgentSpaces) -> tuple[gym.Space[Any], gym.Space[Any]]:
    """The agents' observation spaces and their action spaces, each as one `Dict`."""
    return gym.spaces.Dict(dict(agents.observations)), gym.spaces.Dict(dict(agents.actions))


def say_inexact(trainer: Trainer, what: str, problem: str) -> None:
    """Tell the user that this run will differ from one that never stopped."""
    _say(trainer, f"{what}, so the run will differ from an unbroken one: {problem:.400}.")


def say_in_doubt(trainer: Trainer, reason: str) -> None:
    """Tell the user that this run goes on where it was, but need not match one that never stopped."""
    _say(trainer, f"The run may differ from an unbroken one: {reason:.400}.")


def _say(trainer: Trainer, text: str) -> None:
    print(printable(f"Rank {trainer.global_rank}: {text}" if trainer.world_size > 1 else text), flush=True)


def gather_on_first_rank(value: Any) -> list[Any]:
    """Every rank's `value` on rank 0, and elsewhere only its own. All ranks must call this together."""
    if not (dist.is_available() and dist.is_initialized()):
        return [value]
    values: list[Any] | None = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
    dist.gather_object(value, values)
    return values or [value]


def random_state(device: torch.device) -> dict[str, Any]:
    """The state of the global random generators, as a checkpoint can hold it."""
    state = {"torch": torch.get_rng_state(), "numpy": np.random.get_state(), "python": random.getstate()}
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    return packed(state)


def set_random_state(saved: dict[str, Any], device: torch.device) -> None:
    """The inverse of `random_state`."""
    saved = unpacked(saved)
    torch.set_rng_state(saved["torch"])
    np.random.set_state(saved["numpy"])
    random.setstate(saved["python"])
    if device.type == "cuda" and "cuda" in saved:
        torch.cuda.set_rng_state(saved["cuda"], device)


def draw_seed() -> int:
    """A seed from torch's generator, so that `seed_everything` and `torch.manual_seed` decide it."""
    return int(torch.randint(2**62, ()))
