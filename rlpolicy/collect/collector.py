"""The contract of a collector: it owns environments and actors, and turns their steps into rollouts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, TypeVar

from rlpolicy.collect.observer import StepObserver
from rlpolicy.collect.rollout import Rollout
from rlpolicy.envs.episode_metrics import EpisodeMetrics, MetricNames
from rlpolicy.envs.group import EnvGroup
from rlpolicy.envs.multi_agent import AgentEnvs
from rlpolicy.envs.seeding import Stream, derive_seed
from rlpolicy.envs.snapshot import NotRestored
from rlpolicy.errors import ConfigError, EnvError, RLPolicyError
from rlpolicy.packing import packed, unpacked
from rlpolicy.policy.actor import Actor
from rlpolicy.policy.mapping import EpisodeMapping, PolicyMapping
from rlpolicy.timeline import Timeline

EnvsType = TypeVar("EnvsType", bound=EnvGroup)


@dataclass(frozen=True)
class ActorGroup:
    """An actor and the agents that it may play, all with the same spaces.

    Attributes:
        name: Its policy's name, which is empty for a lone policy.
        agents: Empty in a single-agent environment.
        learns: Whether a policy may learn from its steps.
        reads_state: Whether its rollouts need the global state and the team's actions.
        grows: Whether only the agents that are alive have rows. Otherwise each has its own in every environment.
        replays_team: Whether its steps are replayed as a team's. It then reads a rollout's `states`, which have the
            global state once for each environment, and its rows have no copies of that.
    """

    name: str
    actor: Actor
    agents: list[Any] = field(default_factory=list)
    learns: bool = True
    reads_state: bool = False
    grows: bool = False
    replays_team: bool = False


@dataclass(frozen=True)
class ActorMapping:
    """The groups, and with several agents, which of them plays each agent, as in `PolicyMapping`."""

    groups: list[ActorGroup]
    lineups: list[dict[Any, int]] = field(default_factory=list)
    per_episode: EpisodeMapping | None = None

    @classmethod
    def of(
        cls,
        mapping: PolicyMapping,
        num_envs: int,
        explore: bool,
        learners: Collection[str] = (),
        actor_class: Callable[..., Any] | None = None,
    ) -> "ActorMapping":
        """A new actor for each group of a policy mapping: the policy's own kind, or else an `actor_class`.

        `learners` names the policies that may learn.
        """
        if actor_class and mapping.per_episode is not None:
            raise ConfigError(
                "A tensor simulator starts its episodes on the device, so a mapping function cannot be asked about "
                "each. Give a function of the agent alone, or a list of mappings, which episodes take in turn."
            )
        groups = []
        for group in mapping.groups:
            policy, spec = group.policy, group.policy.acting_spec
            agent_ids = spec.ids_of(group.agents) * num_envs if spec.team_agents and group.agents else None
            actor = actor_class(policy, explore, agent_ids) if actor_class else policy.new_actor(explore, agent_ids)
            if group.versions is not None:
                actor.play_versions(group.versions)
            learns, grows = group.name in learners, mapping.grows(group)
            replays_team = bool(spec.team_agents) and policy.learns_from == "replay"
            groups.append(ActorGroup(group.name, actor, group.agents, learns, policy.reads_state, grows, replays_team))
        return cls(groups, mapping.lineups, mapping.per_episode)


@dataclass(frozen=True)
class CollectorOptions:
    """A collector's settings.

    Attributes:
        seed: The run's seed.
        stream: What else sets its random numbers apart: the rank, and the iteration that the run starts from.
        episode_metrics: The keys of `info` or of the observation to log for each episode.
        for_replay: The steps go into a replay buffer, which needs `new_invalid_action_mask` and cannot hold trees.
        report_episodes: Callbacks will read `Rollout.episodes`, with their infos. Otherwise these may be left out.
        observers: They are told of every step.
        first_env: The run's number for the collector's first environment, if it has only some.
        num_envs: The run's environments, in that case.
    """

    seed: int
    stream: tuple[int, ...] = ()
    episode_metrics: MetricNames = ()
    for_replay: bool = False
    report_episodes: bool = False
    observers: Sequence[StepObserver] = ()
    first_env: int = 0
    num_envs: int | None = None


class Collector(ABC, Generic[EnvsType]):
    """Collects rollouts, each going on where the last one stopped.

    A subclass resets the environments with `env_seeds` when it is made, and defines `play` and `take`. With
    `save_episodes` and `load_episodes` too, a resumed run goes on in mid-episode. Observations are returned raw.

    Attributes:
        env_seeds: The seed of each environment's first reset.
        metrics: Follows `options.episode_metrics`.
        follows_weights: Whether the last `sync` gave the actors live views of the weights, so they need no other.
        tells_observers: A subclass sets this if it passes `options.observers` to its stepper. Recording needs that.
    """

    tells_observers = False

    def __init__(self, envs: EnvsType, actors: ActorMapping, options: CollectorOptions) -> None:
        if options.observers and not self.tells_observers:
            raise ConfigError(
                f"record_dir would stay empty, because {type(self).__name__} does not show its steps to observers. "
                "Leave record_dir out, or pass options.observers to a stepper and set tells_observers."
            )
        self.envs, self.actors, self.options = envs, actors, options
        seed, stream = options.seed, options.stream
        indices = range(options.first_env, options.first_env + envs.count)
        self.env_seeds = [derive_seed(seed, Stream.ENVIRONMENTS, *stream, index) for index in indices]
        if envs.restarts is not None:
            envs.restarts.seeds = dict(enumerate(self.env_seeds))
        self.metrics = EpisodeMetrics(options.episode_metrics, envs.count)
        self.follows_weights = False

    @cached_property
    def generator(self) -> Any:
        """The source of the actors' noise. It is torch's, unless a runner has put numpy's in its place."""
        import torch

        return torch.Generator().manual_seed(derive_seed(self.options.seed, Stream.ACTIONS, *self.options.stream))

    def collect(self, steps: int, timeline: Timeline | None = None) -> Rollout:
        """Play `steps` steps of every environment with the current weights."""
        self.sync()
        self.play(steps, steps, timeline)
        return self.take()

    @abstractmethod
    def play(self, steps: int, capacity: int, timeline: Timeline | None = None) -> None:
        """Add `steps` steps of every environment to a rollout, which may grow to `capacity` before it is taken."""

    @abstractmethod
    def take(self) -> Rollout:
        """The steps that were played since the last call."""

    def wait(self) -> None:
        """Return once no environment is stepping in the background."""
        return None

    def sync(self) -> None:
        """Have the actors take up their policies' current weights."""
        for group in self.actors.groups:
            group.actor.sync()
        self.follows_weights = all(group.actor.follows_weights for group in self.actors.groups)

    # The keys that these methods and their overrides write are part of the checkpoint's format.

    def state_dict(self) -> dict[str, Any]:
        """The unfinished episodes as plain data. If they cannot be saved, it holds only the `problem`."""
        try:
            own = self.save_episodes() | {"generator": self.generator.get_state(), "metrics": self.metrics.state_dict()}
            return packed(own) | self.envs.state_dict()
        except NotRestored as error:
            return {"problem": str(error)}
        except (TypeError, EnvError) as error:  # the weights must be saved even if a worker has died
            return {"problem": f"the episodes could not be saved: {error}"}

    def load_state_dict(self, state: dict[str, Any]) -> str | None:
        """Put a new collector back where the saved one was.

        Returns:
            A warning for the user, if the environments may differ from the saved ones.

        Raises:
            NotRestored: The episodes cannot be restored. Start a new collector instead of this one.
        """
        if "problem" in state:
            raise NotRestored(str(state["problem"]))
        saved = unpacked({name: value for name, value in state.items() if name != "environments"})
        if self._layout(saved) != self._layout(self.save_episodes()):
            raise NotRestored(OTHER_LAYOUT)
        unrestored = self.envs.load_state_dict(state)
        self.load_episodes(saved)
        self.generator.set_state(saved["generator"].byte())
        if saved["metrics"] is not None:
            self.metrics.load_state_dict(saved["metrics"])
        if unrestored is None:
            return None
        return f"{unrestored} is not as it was. If the environment reads it, save it in state_dict and load_state_dict"

    def save_episodes(self) -> dict[str, Any]:
        """What a subclass remembers between rollouts: a list of `observations` arrays, and `parts` by name."""
        raise NotRestored(f"{type(self).__name__} does not save its episodes")

    def load_episodes(self, saved: dict[str, Any]) -> None:
        """The inverse of `save_episodes`. Each environment is restored, and answers a reset with its latest step."""
        raise NotImplementedError

    def _layout(self, saved: dict[str, Any]) -> tuple[list[Any], int]:
        """What must be equal for saved episodes to fit. Agents' rows may grow, and are checked as they are loaded."""
        first_axis = 1 if isinstance(self.envs, AgentEnvs) else 0
        return [array.shape[first_axis:] for array in saved["observations"]], len(saved["parts"])


MID_ROLLOUT = "the checkpoint was taken while a rollout was being collected"
OTHER_LAYOUT = "the number of environments has changed, or who plays in them, or whether runners do"


def with_step(moment: str, error: RLPolicyError) -> RLPolicyError:
    """An environment's error, with the moment of the run at which it came."""
    located = type(error)(
        f"At {moment}: {error}. Steps are counted per environment, from this run's start. "
        "Fix the environment; the last checkpoint stays."
    )
    located.problem = str(error)
    return located
