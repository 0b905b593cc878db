"""What the DataModules that play in environments share."""

import copy
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym
import torch
from gymnasium.envs.registration import EnvSpec
from lightning.pytorch import LightningDataModule

from rlpolicy.arguments import choice, count, record
from rlpolicy.batch import Batch
from rlpolicy.collect.collector import CollectorOptions
from rlpolicy.collect.hooks import CallbackHooks
from rlpolicy.collect.observer import StepObserver
from rlpolicy.collect.old import PolicyCollector
from rlpolicy.credentials import hidden
from rlpolicy.data.agent_minibatches import postprocess
from rlpolicy.data.curriculum import Curriculum
from rlpolicy.data.loader import horizon_of
from rlpolicy.data.resuming import (
    DAMAGE,
    PROGRESS,
    gathered,
    own_part,
    random_streams,
    say_in_doubt,
    say_inexact,
    set_random_streams,
)
from rlpolicy.envs.episode_metrics import reductions
from rlpolicy.envs.factory import EnvFactory
from rlpolicy.envs.games import AgentEnvs
from rlpolicy.envs.layers import changing_wrappers
from rlpolicy.envs.members import Member
from rlpolicy.envs.opening import VECTORIZATIONS, open_envs
from rlpolicy.envs.seeding import Stream, derive_seed
from rlpolicy.envs.snapshot import NotRestored, close_diary, open_diary, shelled
from rlpolicy.envs.vector import Envs
from rlpolicy.envs.workers.options import worker_options
from rlpolicy.errors import CheckpointError, ConfigError
from rlpolicy.networks.normalizers import RewardScale
from rlpolicy.packing import packed
from rlpolicy.policy.mapping import PolicyGroup
from rlpolicy.policy.policy import Policy
from rlpolicy.spaces.agents import AgentSpaces
from rlpolicy.spaces.choose import narrowing

MAX_ENVS = 2**16


class OnlineDataModule(LightningDataModule):
    """Opens the environments and their collector. A subclass passes all its `arguments`, which are saved.

    Attributes:
        kind: What a policy's `learns_from` must be, if it is set.
    """

    kind: str
    default_envs: int

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        super().__init__()
        num_envs, keys, max_entities = (arguments[name] for name in ("num_envs", "observation_keys", "max_entities"))
        self.num_envs = None if num_envs is None else count("num_envs", num_envs, 1, MAX_ENVS)
        self.vectorization = choice("vectorization", arguments["vectorization"], VECTORIZATIONS)
        self._workers = worker_options(self.vectorization, arguments)
        self._narrow = narrowing(keys, max_entities)
        self.episode_metrics = reductions(arguments["episode_metrics"])
        self.recipe = EnvFactory(arguments["env"], arguments["env_kwargs"], arguments["wrappers"])
        self._curriculum = Curriculum(arguments.get("curriculum"), self.recipe.kwargs)
        self._outside_wrappers: list[str] = []
        # The policy saves these, so that `rlpolicy test` and resuming can rebuild the environment.
        self.arguments = record(
            {**arguments, "num_envs": self.num_envs, "max_entities": max_entities and int(max_entities)}
        )
        self.save_hyperparameters({"env": self.recipe.name} | self.arguments["init_args"])
        self._envs: Envs | AgentEnvs | None = None
        self._spaces: tuple[gym.Space[Any], gym.Space[Any]] | None = None
        self._is_multi_agent = False
        self._collector: Any = None
        self._listeners: CallbackHooks | None = None
        self._observers: list[StepObserver] = []
        self._shuffler = torch.Generator()
        self._resumed: dict[str, Any] | None = None
        self._put_off: Callable[[], None] | None = None
        self._last_progress: dict[str, Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A spawned process opens its own environments.
        return self.__dict__ | dict.fromkeys(("_envs", "_collector", "_listeners", "_shuffler")) | {"_observers": []}

    def add_observer(self, observer: StepObserver) -> None:
        """Tell `observer` of every step of the coming run. Call it before the first rollout."""
        self._observers.append(observer)

    @property
    def envs(self) -> Any:
        """The environments, opened on first use: `Envs`, or for PettingZoo, `AgentEnvs`."""
        if self._envs is None:
            workers = replace(self._workers, ranks=getattr(self.trainer, "num_devices", 1))
            recipe = copy.copy(self.recipe)
            if not isinstance(recipe.source, EnvSpec):  # `gym.make` gives a wrapper already
                recipe.wrappers = [*recipe.wrappers, (shelled, {})]
            envs = open_envs(recipe, self.num_envs, self.default_envs, self.vectorization, self._narrow, workers)
            if isinstance(envs, AgentEnvs):
                self._is_multi_agent, roster = True, envs.roster
                self._spaces = gym.spaces.Dict(dict(roster.observations)), gym.spaces.Dict(dict(roster.actions))
            else:
                self._check_envs(envs)
                self._spaces = envs.observations.space, envs.actions.space
            self._outside_wrappers = envs.apply(changing_wrappers)[0]
            self._curriculum.repeat_in(envs)
            envs.on_restart(lambda new: new.apply(open_diary))
            self._envs = envs
        return self._envs

    def set_attr(self, name: str, value: Any) -> None:
        """Set an attribute of each real environment of this rank, beneath its wrappers. It must exist.

        The value is logged, and set again whenever the environments are opened, after a resume too.
        """
        self._curriculum.set_attr(self.envs, name, value)

    def get_attr(self, name: str) -> list[Any]:
        """Each environment's value of an attribute. A native vector environment counts as one."""
        return Member(self.envs, name).get()

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of each environment, and return the results. One named `set_…` is kept as `set_attr` is."""
        return self._curriculum.call(self.envs, name, args, kwargs)

    def _follow_curriculum(self, policy: Policy, horizon: int | None) -> None:
        """Call this before each iteration, and so before the first reset too."""
        if self._resumed is not None:  # the saved episodes come back under the settings that they had
            self._put_off = partial(self._follow_curriculum, policy, horizon)
            return
        self._curriculum.move_to(self.envs, policy.counters.env_steps, horizon)
        self._curriculum.log(policy.trainer, policy.counters.env_steps)

    def state_dict(self) -> dict[str, Any]:
        """Under DDP all ranks call this together, as saving a checkpoint does."""
        own = {"curriculum": state} if (state := self._curriculum.state_dict()) else {}
        if self._resumed is not None:  # nothing has been collected since
            return own | {name: value for name, value in self._resumed.items() if name == PROGRESS}
        return own | gathered(self._progress() if self._collector is not None else self._last_progress)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._resumed = state_dict
        if "curriculum" in state_dict:
            self._curriculum.restore(self.envs, state_dict["curriculum"])

    def _progress(self) -> dict[str, Any]:
        """This rank's episodes and random streams."""
        policy = self._collector.policy
        scales = {name: m.unfinished_sums for name, m in policy.named_modules() if isinstance(m, RewardScale)}
        own = packed({"shuffler": self._shuffler.get_state(), "reward_sums": scales})
        return own | {
            "built_with": self._built_with(),
            "episodes": self._collector.inner.state_dict(),
            "random": random_streams(policy.device),
        }

    def _built_with(self) -> str:
        return json.dumps(
            [self.arguments["init_args"].get(name) or None for name in ("env_kwargs", "wrappers")], skipkeys=True
        )

    def _go_on_from(self, policy: Policy, progress: dict[str, Any]) -> None:
        """The inverse of `_progress`, on a new collector."""
        if "problem" not in progress and json.dumps(hidden(json.loads(progress["built_with"]))) != self._built_with():
            raise NotRestored("env_kwargs or wrappers have changed")
        if doubt := self._collector.inner.load_state_dict(progress.get("episodes", progress)):
            say_in_doubt(policy.trainer, doubt)
        self._shuffler.set_state(progress["shuffler"])
        for name, module in policy.named_modules():
            if isinstance(module, RewardScale):
                module.unfinished_sums = progress["reward_sums"].get(name)
        set_random_streams(progress["random"], policy.device)

    def _check_envs(self, envs: Envs) -> None:
        """Refuse single-agent environments that the other settings cannot work with."""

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

    def roster(self, with_state: bool = False) -> AgentSpaces | None:
        """The agents of a multi-agent environment; `None` for any other."""
        self._known_spaces()
        if not self._is_multi_agent:
            return None
        if with_state:
            self.envs.find_state()
        return self.envs.roster

    def check_policy(self, policy: Policy, total_steps: int | None) -> None:
        """Refuse a built policy that cannot learn from this data."""
        for name, learner in policy.possible_learners().items():
            if learner.learns_from not in (None, self.kind):
                who = f"{type(learner).__name__} ({name})" if name else type(learner).__name__
                article, fix = "a", " The policies that learn must all use one kind." * bool(name)
                if learner.learns_from == "offline":
                    article = "an"
                    fix += " To go on in an environment, start PPO, SAC or DQN from its checkpoint with init_from."
                raise ConfigError(
                    f"{who} learns from {article} {str(learner.learns_from).title()}DataModule, not from a "
                    f"{type(self).__name__}.{fix}"
                )

    def _start_collector(self, policy: Policy, obstacle: str | None = None, **options: Any) -> bool:
        """Returns whether it goes on with a checkpoint's episodes, which an `obstacle` rules out."""
        resumed, self._resumed, self._last_progress = self._resumed, None, None
        put_off, self._put_off = self._put_off or (lambda: None), None
        # Drawn from torch's generator, so that `seed_everything` and `torch.manual_seed` decide it.
        seed = int(torch.randint(2**62, ()))
        self._new_collector(policy, seed, options)
        if resumed is None and not policy.trainer.ckpt_path:
            return False
        try:
            progress = own_part(resumed or {}, policy.trainer)
            self._go_on_from(policy, progress if obstacle is None or "problem" in progress else {"problem": obstacle})
        except CheckpointError:
            raise
        except (NotRestored, *DAMAGE) as error:
            problem = str(error) if isinstance(error, NotRestored) else f"the saved ones do not fit ({error!r})"
            say_inexact(policy.trainer, "New episodes begin", problem)
            self._curriculum.catch_up(self.envs)  # a replay may have left older settings
            put_off()
            self._new_collector(policy, seed, options)
            return False
        put_off()
        return True

    def _new_collector(self, policy: Policy, seed: int, options: dict[str, Any]) -> None:
        place = policy.trainer.global_rank, policy.counters.iterations
        self._listeners = CallbackHooks(policy.trainer)
        for_replay, reports = options.get("next_masks", False), bool(self._listeners)
        settings = CollectorOptions(seed, place, self.episode_metrics, for_replay, reports, self._observers)
        self.envs.apply(open_diary)
        self._collector = PolicyCollector(self.envs, policy, settings)
        self._shuffler = torch.Generator().manual_seed(derive_seed(seed, Stream.MINIBATCHES, *place))
        policy.forget_episodes()
        for learner in policy.possible_learners().values():
            learner.outside_wrappers = tuple(self._outside_wrappers)

    def _postprocess(self, policy: Policy, collected: Any, env_steps: int) -> list[tuple[PolicyGroup, Batch]]:
        """What the collector gave, as the postprocessed rollout of each policy that learns. Callbacks see it first."""
        if self._listeners:
            self._listeners.call(self._collector.rollout)
        convert = self.trainer.precision_plugin.convert_input  # type: ignore[union-attr]
        if self._is_multi_agent:
            return postprocess(policy, [(part, convert(rollout.to(policy.device))) for part, rollout in collected])
        return [(PolicyGroup("", policy, []), policy.postprocess_rollout(convert(collected.to(policy.device))))]

    def _horizon(self, steps_per_iteration: int) -> int | None:
        """The run's length, if each rank takes so many environment steps in an iteration."""
        trainer: Any = self.trainer
        return horizon_of(trainer, steps_per_iteration * trainer.world_size)

    def on_exception(self, exception: BaseException) -> None:
        self._collector = None  # it may be anywhere within a step
        self.teardown("fit")

    def teardown(self, stage: str) -> None:
        """Close the environments, unless the user built them."""
        if self._collector is not None:  # for a checkpoint that is saved after the run
            self._last_progress = self._progress()
        envs, self._envs, self._collector, self._observers = self._envs, None, None, []
        if envs is not None and self.recipe.is_instance:
            envs.apply(close_diary)
        elif envs is not None:
            envs.close()
