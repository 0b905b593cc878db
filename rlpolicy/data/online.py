"""What the DataModules that play in environments share: the environments, their collector and the curriculum."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import gymnasium as gym
import torch

from rlpolicy.arguments import choice, count
from rlpolicy.batch import Batch
from rlpolicy.collect.collector import ActorMapping, Collector, CollectorOptions
from rlpolicy.collect.hooks import CallbackHooks
from rlpolicy.collect.multi_agent import MultiAgentCollector
from rlpolicy.collect.observer import StepObserver
from rlpolicy.collect.rollout import Rollout
from rlpolicy.collect.runners import RunnerCollector
from rlpolicy.collect.single_agent import SingleAgentCollector
from rlpolicy.collect.tensor import TensorCollector
from rlpolicy.credentials import hidden
from rlpolicy.data.base import (
    DataModule,
    Progress,
    dict_spaces,
    draw_seed,
    random_state,
    say_in_doubt,
    say_inexact,
    set_random_state,
)
from rlpolicy.data.curriculum import Curriculum
from rlpolicy.envs.episode_metrics import reductions
from rlpolicy.envs.factory import EnvFactory
from rlpolicy.envs.multi_agent import AgentEnvs
from rlpolicy.envs.opening import VECTORIZATIONS, open_envs
from rlpolicy.envs.restarts import EnvRestarts, exception_names
from rlpolicy.envs.seeding import Stream, derive_seed
from rlpolicy.envs.simulator import Simulator
from rlpolicy.envs.snapshot import NotRestored
from rlpolicy.envs.vector import Envs, PlainEnvs
from rlpolicy.envs.waiting import runners_hint
from rlpolicy.envs.workers import WorkerBackend, worker_options
from rlpolicy.envs.wrappers import changing_wrappers
from rlpolicy.errors import CheckpointError, ConfigError
from rlpolicy.packing import packed
from rlpolicy.policy.batches import OtherAgents
from rlpolicy.policy.mapping import PolicyGroup, PolicyMapping
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.tensor_actor import TensorActor
from rlpolicy.spaces.agents import AgentSpaces
from rlpolicy.spaces.choose import narrowing

MAX_ENVS = 2**16
# What restoring raises if the settings have changed or the file is damaged.
_DAMAGE = (KeyError, IndexError, TypeError, ValueError, AttributeError, RuntimeError)


class OnlineDataModule(DataModule):
    """Opens the environments and runs their collector.

    Args:
        arguments: All those of the subclass's constructor.
        default_num_envs: What a `num_envs` of `None` means.
    """

    env_factory: EnvFactory

    def __init__(self, arguments: Mapping[str, Any], default_num_envs: int) -> None:
        num_envs, max_entities = arguments["num_envs"], arguments["max_entities"]
        self.num_envs = None if num_envs is None else count("num_envs", num_envs, 1, MAX_ENVS)
        self.vectorization = choice("vectorization", arguments["vectorization"], VECTORIZATIONS)
        self._default_num_envs = default_num_envs
        self._workers = worker_options(self.vectorization, arguments)
        self.policy_lag = count("policy_lag", arguments.get("policy_lag", 0), 0, 1)
        if self.policy_lag and self.vectorization != "runners":
            raise ConfigError(
                f"policy_lag needs runners, which play while the policy learns, but vectorization is "
                f"{self.vectorization!r}. Set --data.vectorization runners, or leave policy_lag out."
            )
        self.restart_on = exception_names(arguments.get("restart_on"))
        arguments = {**arguments, "policy_lag": self.policy_lag, "restart_on": self.restart_on or None}
        self._narrow = narrowing(arguments["observation_keys"], max_entities)
        self.episode_metrics = reductions(arguments["episode_metrics"])
        self.env_factory = EnvFactory(arguments["env"], arguments["env_kwargs"], arguments["wrappers"])
        self._curriculum = Curriculum(arguments["curriculum"], self.env_factory.kwargs)
        super().__init__({**arguments, "num_envs": self.num_envs, "max_entities": max_entities and int(max_entities)})
        self.save_hyperparameters({"env": self.env_factory.name} | self.arguments["init_args"])

        self._envs: Envs | AgentEnvs | Simulator | None = None
        # What opening the environments finds out, which outlives them.
        self._known_spaces: tuple[gym.Space[Any], gym.Space[Any]] | None = None
        self._has_agents = False
        self._outside_wrappers: list[str] = []
        # The run's.
        self._collector: Collector[Any] | None = None
        self._groups: list[PolicyGroup] = []  # in the order of the collector's
        self._hooks: CallbackHooks | None = None
        self._observers: list[StepObserver] = []
        self._has_timed_steps = False
        self._generator = torch.Generator()  # of the minibatches

    def __getstate__(self) -> dict[str, Any]:
        # A spawned process opens its own environments.
        unset = dict.fromkeys(("_envs", "_collector", "_hooks", "_generator"))
        return self.__dict__ | unset | {"_groups": [], "_observers": []}

    # The environments.

    @property
    def envs(self) -> Envs | AgentEnvs | Simulator:
        """The environments of this rank, which are opened on first use."""
        if self._envs is None:
            self._envs = self._open_envs()
        return self._envs

    @property
    def opened_envs(self) -> Envs | AgentEnvs | Simulator | None:
        return self._envs

    def set_attr(self, name: str, value: Any) -> None:
        """Set an attribute of each real environment of this rank, beneath its wrappers. It must exist.

        The value is logged, and set again whenever the environments are opened, after a resume too.
        """
        self._curriculum.set_attr(self.envs, name, value)

    def get_attr(self, name: str) -> list[Any]:
        """Each environment's value of an attribute. A native vector environment counts as one."""
        return self.envs.get_attr(name)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of each environment, and return the results. One named `set_…` is kept as `set_attr` is."""
        return self._curriculum.call(self.envs, name, args, kwargs)

    def curriculum_changes(self) -> list[dict[str, Any]] | None:
        return self._curriculum.state_dict().get("changes")

    def agent_spaces(self, with_state: bool = False) -> AgentSpaces | None:
        self._spaces()
        if not self._has_agents:
            return None
        envs = self.envs
        assert not isinstance(envs, Envs)
        if with_state:
            envs.find_state()
        return envs.agent_spaces

    def check_policy(self, policy: Policy, total_steps: int | None) -> None:
        replayed = self._replayed(policy)
        for name, learner in policy.possible_learners().items():
            if learner.learns_from in (None, "replay" if name in replayed else self.kind):
                continue
            who, article, advice = type(learner).__name__, "a", ""
            if name:
                who, advice = f"{who} ({name})", " A RolloutDataModule serves both kinds at once."
            if learner.learns_from == "offline":
                article = "an"
                advice = " To go on in an environment, start PPO, SAC or DQN from its checkpoint with init_from."
            raise ConfigError(
                f"{who} learns from {article} {str(learner.learns_from).title()}DataModule, not from a "
                f"{type(self).__name__}.{advice}"
            )

    def _replayed(self, policy: Policy) -> list[str]:
        """The policies whose steps go into a replay buffer."""
        raise NotImplementedError

    def _spaces(self) -> tuple[gym.Space[Any], gym.Space[Any]]:
        if self._known_spaces is None:
            _ = self.envs
        assert self._known_spaces is not None
        return self._known_spaces

    def _open_envs(self) -> Envs | AgentEnvs | Simulator:
        workers = replace(self._workers, ranks=1 if self.trainer is None else self.trainer.num_devices)
        vectorization = "sync" if self.restart_on and self.vectorization == "auto" else self.vectorization
        envs = open_envs(self.env_factory, self.num_envs, self._default_num_envs, vectorization, self._narrow, workers)
        if self.restart_on:
            if self.env_factory.is_instance or not isinstance(envs, PlainEnvs | AgentEnvs):
                raise ConfigError(
                    "restart_on rebuilds one environment at a time, so env must be an id, a class or a function that "
                    "gives an ordinary environment, not a vector environment or one that is built already."
                )
            envs.restarts = EnvRestarts(self.env_factory, self.restart_on)
        if not isinstance(envs, Envs) and envs.agent_spaces is not None:
            self._has_agents, self._known_spaces = True, dict_spaces(envs.agent_spaces)
        elif not isinstance(envs, AgentEnvs):
            self._known_spaces = envs.observations.space, envs.actions.space
        self._outside_wrappers = envs.apply(changing_wrappers)[0]
        self._curriculum.repeat_in(envs)
        return envs

    # The collector.

    def make_collector(self, envs: Any, actors: ActorMapping, options: CollectorOptions) -> Collector[Any]:
        """The collector of a run. Override this to return another kind.

        Args:
            envs: The opened environments: `Envs`; with several agents, `AgentEnvs`; or a `Simulator`.
            actors: The actors, and which agents they play.
            options: The seeds, and what the rollouts must hold.
        """
        if isinstance(envs, Simulator):
            return TensorCollector(envs, actors, options)
        if self.vectorization == "runners":
            return RunnerCollector(envs, actors, options, self.policy_lag * self._steps_per_play())
        if isinstance(envs, AgentEnvs):
            return MultiAgentCollector(envs, actors, options)
        return SingleAgentCollector(envs, actors, options)

    def _steps_per_play(self) -> int:
        """The steps of each environment between one set of updates and the next."""
        raise NotImplementedError

    def wait_for_runners(self) -> None:
        """Return once the rollout that `policy_lag` has begun is complete, and the observers have seen it."""
        if self._collector is not None:
            self._collector.wait()

    def add_observer(self, observer: StepObserver) -> None:
        """Have `observer` told of every step of the coming run. Call this before its first iteration."""
        self._observers.append(observer)

    def _policy_mapping(self, policy: Policy) -> PolicyMapping:
        """Which policy plays which agents. In a single-agent environment that is one group, with no agents."""
        agents = self.agent_spaces()
        return PolicyMapping([PolicyGroup("", policy, [])], []) if agents is None else policy.map_agents(agents)

    def _ready_collector(self, horizon: int | None) -> Collector[Any]:
        """The collector, with the curriculum's values for the coming iteration set in its environments."""
        if self._collector is None:
            self._start_collector(horizon)
            self._has_timed_steps = False
        else:
            self._follow_curriculum(horizon)
            self._suggest_runners()
        assert self._collector is not None
        return self._collector

    def _suggest_runners(self) -> None:
        """After a run's first iteration, say so if the environments mostly wait, and take turns at that."""
        if not self._has_timed_steps and isinstance(envs := self.envs, PlainEnvs | AgentEnvs):
            self._has_timed_steps = True
            processes = len(envs.backend.workers) if isinstance(envs.backend, WorkerBackend) else 1
            if hint := runners_hint(envs.backend.call_all("step_times"), processes):
                self._trainer.print(hint)

    def _follow_curriculum(self, horizon: int | None) -> None:
        env_steps = self._policy.counters.env_steps
        self._curriculum.move_to(self.envs, env_steps, horizon)
        self._curriculum.log(self._trainer, env_steps)

    def _start_collector(self, horizon: int | None) -> bool:
        """Make the run's collector. Returns whether it goes on with a checkpoint's episodes."""
        if (progress := self._take_loaded_progress()) is None:
            self._follow_curriculum(horizon)
            self._new_collector(draw_seed())
            return False
        # The saved episodes come back under the settings that they had, so the curriculum moves only afterwards.
        seed = draw_seed()
        collector = self._new_collector(seed)
        try:
            if "problem" in progress:
                raise NotRestored(str(progress["problem"]))
            self._restore_progress(collector, progress)
        except CheckpointError:
            raise
        except (NotRestored, *_DAMAGE) as error:
            problem = str(error) if isinstance(error, NotRestored) else f"the saved ones do not fit ({error!r})"
            say_inexact(self._trainer, "New episodes begin", problem)
            self._curriculum.catch_up(self.envs)  # replaying the saved episodes may have left older settings
            self._follow_curriculum(horizon)
            self._new_collector(seed)
            return False
        self._follow_curriculum(horizon)
        return True

    def _new_collector(self, seed: int) -> Collector[Any]:
        policy, mapping = self._policy, self._policy_mapping(self._policy)
        learners = policy.possible_learners()
        self._groups, self._hooks = mapping.groups, CallbackHooks(self._trainer)
        options = CollectorOptions(
            seed,
            stream=(self._trainer.global_rank, policy.counters.iterations),
            episode_metrics=self.episode_metrics,
            for_replay=bool(self._replayed(policy)) or any(learner.reads_next_mask for learner in learners.values()),
            report_episodes=bool(self._hooks),
            observers=tuple(self._observers),
        )
        actor_class = TensorActor if isinstance(self.envs, Simulator) else None
        actors = ActorMapping.of(mapping, self.envs.count, explore=True, learners=learners, actor_class=actor_class)
        self.envs.start_snapshots()
        self._collector = self.make_collector(self.envs, actors, options)
        self._generator = torch.Generator().manual_seed(derive_seed(seed, Stream.MINIBATCHES, *options.stream))
        policy.forget_episodes()
        for learner in learners.values():
            learner.note_wrappers(self._outside_wrappers)
        return self._collector

    # Rollouts.

    def _preprocess(self, rollout: Rollout) -> None:
        """Convert a rollout's raw observations in place, and note what the policies that learn have met."""
        policy, training = self._policy, []
        learners = policy.current_learners().values()
        for group, steps in zip(self._groups, rollout.groups, strict=True):
            learns = group.policy in learners
            group.policy.store_observations(steps.batch, learns=learns)
            if learns:
                training.append(group.name)
                if steps.mask_kind or not group.agents:  # an agent's masks are unknown until it first appears
                    group.policy.note_masks(steps.mask_kind)
        rollout.count_learners(training, policy.learner_names())

    def _postprocess(self, rollout: Rollout) -> list[tuple[PolicyGroup, Batch]]:
        """Show a rollout to the callbacks. Then each policy that learns postprocesses its steps, on its device."""
        if self._hooks:
            self._hooks.call(rollout)
        policy, convert = self._policy, self._trainer.precision_plugin.convert_input
        everyone = [(steps.agents, convert(steps.batch.to(policy.device))) for steps in rollout.groups]
        learners, results = policy.current_learners().values(), []
        for index, group in enumerate(self._groups):
            if group.policy in learners:
                others = OtherAgents(everyone, index, self.envs.count) if group.agents else None
                results.append((group, group.policy.postprocess_among(Batch(everyone[index][1]), others)))
        return results

    def _horizon(self, steps_per_iteration: int) -> int | None:
        """The run's length, if each rank takes so many environment steps in an iteration."""
        return super()._horizon(steps_per_iteration * self._trainer.world_size)

    def on_exception(self, exception: BaseException) -> None:
        self._collector = None  # it may be anywhere within a step, so its progress is not kept
        super().on_exception(exception)

    def teardown(self, stage: str) -> None:
        """Close the environments, unless the user built them."""
        self.wait_for_runners()  # a busy one would be killed with its environments open
        super().teardown(stage)
        envs, self._envs, self._collector, self._observers = self._envs, None, None, []
        if envs is not None and not self.env_factory.is_instance:
            envs.close()

    # Checkpoints.

    def state_dict(self) -> dict[str, Any]:
        curriculum = self._curriculum.state_dict()
        return ({"curriculum": curriculum} if curriculum else {}) | super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if "curriculum" in state_dict:
            self._curriculum.load_state_dict(self.envs, state_dict["curriculum"])

    def _is_within_iteration(self) -> bool:
        raise NotImplementedError

    def _progress(self) -> Progress | None:
        if self._collector is None:
            return None
        if self._is_within_iteration():
            return {"problem": "the checkpoint was taken within an iteration"}
        policy = self._policy
        return packed({"shuffler": self._generator.get_state(), "reward_sums": policy.reward_sums()}) | {
            "built_with": self._env_settings(),
            "episodes": self._collector.state_dict(),
            "random": random_state(policy.device),
        }

    def _restore_progress(self, collector: Collector[Any], progress: Progress) -> None:
        """The inverse of `_progress`, on a new collector."""
        if json.dumps(hidden(json.loads(progress["built_with"]))) != self._env_settings():
            raise NotRestored("env_kwargs or wrappers have changed")
        if (doubt := collector.load_state_dict(progress["episodes"])) is not None:
            say_in_doubt(self._trainer, doubt)
        self._generator.set_state(progress["shuffler"])
        self._policy.load_reward_sums(progress["reward_sums"])
        set_random_state(progress["random"], self._policy.device)

    def _env_settings(self) -> str:
        saved = self.arguments["init_args"]
        return json.dumps([saved.get(name) or None for name in ("env_kwargs", "wrappers")], skipkeys=True)
