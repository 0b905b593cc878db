"""On-policy data: a fresh rollout for every iteration."""

import os
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from lightning.pytorch import LightningDataModule

from rlpolicy.arguments import choice, count, record
from rlpolicy.batch import Batch, Iteration, JointIteration
from rlpolicy.data.agent_collector import AgentCollector
from rlpolicy.data.agent_minibatches import deal, postprocess, step_bytes
from rlpolicy.data.collector import Collector
from rlpolicy.data.loader import IterationLoader, shuffled_passes, storage_for
from rlpolicy.envs.episode_metrics import MetricNames, reductions
from rlpolicy.envs.games import AgentEnvs
from rlpolicy.envs.opening import VECTORIZATIONS, open_envs
from rlpolicy.envs.recipe import EnvSource, Recipe
from rlpolicy.envs.seeding import Stream, derive_seed
from rlpolicy.envs.vector import Envs
from rlpolicy.errors import ConfigError
from rlpolicy.policy.base import Policy
from rlpolicy.spaces.choose import narrowed
from rlpolicy.spaces.roster import Roster

MAX_ENVS = 2**16
_DEFAULT_ENVS = 8
_DEFAULT_MINIBATCH = 256


class RolloutDataModule(LightningDataModule):
    """Collects a rollout with the current policy, has the policy postprocess it, and hands out minibatches.

    Args:
        env: A registered Gymnasium or PettingZoo id (module:Id too), or your own class as my_envs.Name,
            my_envs:Name or my_envs.py:Name. From Python, also a callable that returns an environment or a vector
            environment, or one that is already built.
        num_envs: Environments on each rank. Null means 8, or as many as your own vector environment has.
        rollout_steps: Steps of each environment in one iteration.
        minibatch_size: Environment steps in one gradient update, on each rank, with a row for each agent that
            acted. Null means 256, or the whole rollout if that is smaller. With memory it is rounded
            down to whole sequences.
        epochs: Passes over each rollout.
        env_kwargs: Arguments of the environment; on the command line, --data.env_kwargs.NAME VALUE.
        wrappers: Applied in order. Each is a name in gymnasium.wrappers or an import path, alone or with
            arguments, as in [FlattenObservation, {TimeLimit: {max_episode_steps: 200}}]; or a callable.
        vectorization: sync steps ordinary environments in turn, and native uses the environment's own
            vector version. auto is native from 16 environments without wrappers, where there is one.
        observation_keys: The keys of a Dict observation to keep; a.b reaches inside. Null keeps all.
        max_entities: The most entities in a Sequence observation.
        episode_metrics: Keys of info or of the observation to log for each episode: [battle_won] for the last
            value, or {cost: sum, kpi.fill_rate: mean}.
    """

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
    ) -> None:
        super().__init__()
        self.num_envs = None if num_envs is None else count("num_envs", num_envs, 1, MAX_ENVS)
        self.rollout_steps = count("rollout_steps", rollout_steps)
        self.minibatch_size = None if minibatch_size is None else count("minibatch_size", minibatch_size)
        self.epochs = count("epochs", epochs)
        self.vectorization = choice("vectorization", vectorization, VECTORIZATIONS)
        if observation_keys is not None and not (isinstance(observation_keys, list | tuple) and observation_keys):
            raise ConfigError(f"observation_keys must be a list of keys, but it is {observation_keys!r}.")
        max_entities = None if max_entities is None else count("max_entities", max_entities, 1, 2**16)
        self._narrow = partial(narrowed, keys=observation_keys, max_entities=max_entities)
        self.episode_metrics = reductions(episode_metrics)
        self.recipe = Recipe(env, env_kwargs, wrappers)
        # The policy saves these, so that `rlpolicy test` and resuming can rebuild the environment.
        self.arguments = record(
            {
                "env": env,
                "num_envs": self.num_envs,
                "rollout_steps": self.rollout_steps,
                "minibatch_size": self.minibatch_size,
                "epochs": self.epochs,
                "env_kwargs": env_kwargs,
                "wrappers": wrappers,
                "vectorization": vectorization,
                "observation_keys": observation_keys,
                "max_entities": max_entities,
                "episode_metrics": episode_metrics,
            }
        )
        self.save_hyperparameters({"env": self.recipe.name} | self.arguments["init_args"])
        self._envs: Envs | AgentEnvs | None = None
        self._spaces: tuple[gym.Space[Any], gym.Space[Any]] | None = None
        self._is_multi_agent = False
        self._collector: Collector | AgentCollector | None = None
        self._shuffler = torch.Generator()
        if self.num_envs is not None:
            self._check_sizes(self.num_envs, 0)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned process opens its own environments.
        return self.__dict__ | {"_envs": None, "_collector": None, "_shuffler": None}

    @property
    def envs(self) -> Any:
        """The environments, opened on first use: `Envs`, or for PettingZoo, `AgentEnvs`."""
        if self._envs is None:
            envs = open_envs(self.recipe, self.num_envs, _DEFAULT_ENVS, self.vectorization, self._narrow)
            if isinstance(envs, AgentEnvs):
                self._is_multi_agent, roster = True, envs.roster
                self._spaces = gym.spaces.Dict(dict(roster.observations)), gym.spaces.Dict(dict(roster.actions))
            else:
                self._check_sizes(envs.count, envs.observations.allocate(1).nbytes)
                self._spaces = envs.observations.space, envs.actions.space
            self._envs = envs
        return self._envs

    def _known_spaces(self) -> tuple[gym.Space[Any], gym.Space[Any]]:
        if self._spaces is None:
            _ = self.envs  # opening them finds the spaces, which outlive them
        assert self._spaces is not None
        return self._spaces

    @property
    def observation_space(self) -> gym.Space[Any]:
        """The observation space of one environment; with several agents, a `Dict` of each one's."""
        return self._known_spaces()[0]

    @property
    def action_space(self) -> gym.Space[Any]:
        """The action space of one environment; with several agents, a `Dict` of each one's."""
        return self._known_spaces()[1]

    def roster(self, with_state: bool = False) -> Roster | None:
        """The agents of a multi-agent environment; `None` for any other."""
        self._known_spaces()
        if not self._is_multi_agent:
            return None
        if with_state:
            self.envs.find_state()
        return self.envs.roster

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
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else np.inf
        if needed > memory:
            raise ConfigError(
                f"A rollout of {rollout} steps with {self.epochs:,} epochs needs at least {needed / 1e9:,.0f} GB, "
                f"but this machine has {memory / 1e9:,.0f} GB. Lower num_envs, rollout_steps or epochs."
            )

    def train_dataloader(self) -> IterationLoader:
        policy: Any = self.trainer.lightning_module  # type: ignore[union-attr]
        steps = self.envs.count * self.rollout_steps
        size = self.minibatch_size or min(_DEFAULT_MINIBATCH, steps)
        lengths = [
            1 if p.memory is None else min(p.max_seq_len, self.rollout_steps) for p in policy.learners().values()
        ]
        if size < (length := max(lengths)):
            raise ConfigError(f"minibatch_size is {size}, less than one sequence (max_seq_len is {length}). Raise it.")
        if (roster := self.roster(policy.reads_state)) is not None:
            self._check_sizes(self.envs.count, step_bytes(roster))
            minibatches = -(-steps // size)
            rows = size * (1 if roster.turn_based else len(roster.agents))
            return IterationLoader(lambda: self._iterate(minibatches), self.epochs * minibatches, rows, steps)
        rows, size = self.envs.count * -(-self.rollout_steps // length), size // length
        if size * length % policy.batch_divisibility:
            raise ConfigError(
                f"{type(policy).__name__} needs a minibatch_size that {policy.batch_divisibility} divides."
            )
        return IterationLoader(lambda: self._iterate(size), self.epochs * -(-rows // size), size * length, steps)

    def _iterate(self, size: int) -> Iteration | JointIteration:
        """`size` is the rows of a minibatch; with several agents, whose rows vary, the minibatches of a pass."""
        trainer: Any = self.trainer
        policy: Policy = trainer.lightning_module
        started = time.perf_counter()
        if self._collector is None:
            # Drawn from torch's generator, so that `seed_everything` and `torch.manual_seed` decide it.
            seed, place = int(torch.randint(2**62, ())), (trainer.global_rank, policy.counters.iterations)
            kind = AgentCollector if self._is_multi_agent else Collector
            self._collector = kind(self.envs, policy, seed, *place, metrics=self.episode_metrics)
            self._shuffler = torch.Generator().manual_seed(derive_seed(seed, Stream.MINIBATCHES, *place))
            policy.forget_episodes()

        def on_device(rollout: Batch) -> Batch:
            return trainer.precision_plugin.convert_input(rollout.to(policy.device))

        with policy.lock, policy.acting():
            policy.begin_iteration(self._horizon(trainer))
            collected: Any
            collected, experience = self._collector.collect(self.rollout_steps)
            sampled = time.perf_counter()
            if self._is_multi_agent:
                collected = postprocess(policy, [(part, on_device(rollout)) for part, rollout in collected])
            else:
                collected = policy.postprocess_rollout(on_device(collected))
        postprocessed = time.perf_counter()
        if self._is_multi_agent:
            iteration = deal(collected, self.envs.roster, size, self.epochs, self._shuffler)
        else:
            iteration = shuffled_passes(storage_for(policy, collected), size, self.epochs, self._shuffler)
        loaded = time.perf_counter()
        if policy.timeline is not None:
            policy.timeline.add("postprocess", sampled, postprocessed)
            policy.timeline.add("load", postprocessed, loaded)
        experience.seconds = {"sample": sampled - started, "load": loaded - sampled}
        policy.record_experience(experience)
        return iteration

    def _horizon(self, trainer: Any) -> int | None:
        """The run's length in environment steps, which is what 100% means in a schedule."""
        if getattr(trainer, "total_steps", None) is not None:
            return trainer.total_steps
        if trainer.max_epochs is not None and trainer.max_epochs > 0:
            left = (trainer.max_epochs - trainer.current_epoch) * self.envs.count * self.rollout_steps
            return trainer.lightning_module.counters.env_steps + left * trainer.world_size
        return None

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")

    def teardown(self, stage: str) -> None:
        """Close the environments, unless the user built them."""
        envs, self._envs, self._collector = self._envs, None, None
        if envs is not None and not self.recipe.is_instance:
            envs.close()
