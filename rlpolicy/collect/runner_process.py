"""What a runner does in its own process: it plays whole rollouts, with an ordinary collector for each environment.

So no environment's steps depend on which others share its process, not even through the rounding of a matrix
product. That is why a seed gives one result with any number of runners.
"""

import copy
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from rlpolicy.collect.collector import ActorGroup, ActorMapping, Collector, CollectorOptions
from rlpolicy.collect.multi_agent import MultiAgentCollector
from rlpolicy.collect.observer import AgentEnd, copy_raw
from rlpolicy.collect.rollout import Rollout
from rlpolicy.collect.single_agent import SingleAgentCollector
from rlpolicy.envs.group import LocalBackend
from rlpolicy.envs.multi_agent import AgentEnvs
from rlpolicy.envs.restarts import EnvRestarts
from rlpolicy.envs.vector import PlainEnvs
from rlpolicy.envs.worker_process import WorkerHost, picklable, seed_global_streams
from rlpolicy.errors import RLPolicyError
from rlpolicy.policy.portable import unpickle_policy
from rlpolicy.spaces.agents import AgentSpaces


@dataclass(frozen=True)
class RunnerSetup:
    """What a runner needs to make its collectors.

    Attributes:
        num_envs: Those of all the runners.
        spaces: The observation space that the policy sees; with several agents, their `AgentSpaces`.
        actors: Each group has the agent ids of one environment's rows in place of its actor.
        is_observed: Whether the run has observers.
    """

    num_envs: int
    spaces: Any
    actors: ActorMapping
    options: CollectorOptions
    is_observed: bool


class Event(NamedTuple):
    """A call of a `StepObserver`'s method, at a step of a rollout."""

    time: int
    method: str
    arguments: tuple[Any, ...]


class EventLog:
    """A `StepObserver` that keeps copies of what it is told, for the observers of the run."""

    def __init__(self) -> None:
        self.time = -1
        self._events: list[Event] = []

    def _add(self, method: str, *arguments: Any) -> None:
        self._events.append(Event(self.time, method, tuple(map(copy_raw, arguments))))

    def on_reset(self, env: int, observations: Mapping[Any, Any], elapsed: int) -> None:
        self._add("on_reset", observations, elapsed)

    def on_action(self, env: int, agent: Any, policy: str, action: Any, columns: dict[str, Any]) -> None:
        self._add("on_action", agent, policy, action, columns)

    def on_step(
        self, env: int, observations: Mapping[Any, Any], rewards: Mapping[Any, Any], ends: Mapping[Any, AgentEnd]
    ) -> None:
        self._add("on_step", observations, rewards, ends)

    def on_episode_end(self, env: int) -> None:
        self._add("on_episode_end")

    def on_episode_lost(self, env: int) -> None:
        self._add("on_episode_lost")

    def take(self) -> list[Event]:
        """The events since the last call."""
        events, self._events = self._events, []
        return events


class EnvRunner:
    """Lives in a worker. Each public method is an order, and answers with an item for each environment."""

    def __init__(self, host: WorkerHost) -> None:
        self._host = host
        self._collectors: dict[int, Collector[Any]] = {}
        self._logs: dict[int, EventLog] = {}
        self._num_envs = 0

    def start(self, setup: RunnerSetup, policies: Sequence[bytes], restarts: EnvRestarts | None) -> Iterator[Any]:
        """Reset the environments, and answer with the events of that."""
        sources, self._num_envs = list(map(unpickle_policy, policies)), setup.num_envs
        for index in self._host.handles:
            with self._inside(index):
                log = self._logs[index] = EventLog()
                observers = (log,) if setup.is_observed else ()
                options = replace(setup.options, stream=(*setup.options.stream, index), observers=observers)
                seed_global_streams(int(np.random.SeedSequence([options.seed, *options.stream]).generate_state(1)[0]))
                envs, kind = self._open(index, setup.spaces)
                if restarts is not None:
                    envs.restarts = copy.deepcopy(restarts)
                    envs.restarts.first_index = index
                self._collectors[index] = kind(envs, _actors_for(index, setup.actors, sources), options)
            yield log.take()

    def _open(self, index: int, spaces: Any) -> tuple[Any, Callable[..., Collector[Any]]]:
        backend = LocalBackend([self._host.handles[index]])
        if not isinstance(spaces, AgentSpaces):
            return PlainEnvs(backend, lambda _: spaces), SingleAgentCollector
        envs = AgentEnvs(backend, lambda space: space)
        envs.agent_spaces = spaces
        return envs, MultiAgentCollector

    def play(
        self, steps: int, policies: Sequence[bytes], seeds: Sequence[int], changes: list[dict[str, Any]]
    ) -> Iterator[tuple[Rollout, list[Event]]]:
        """Play `steps` steps of each environment. `changes` are the curriculum's, for one that is rebuilt."""
        sources, beats = list(map(unpickle_policy, policies)), self._host.beats
        for index, collector in self._collectors.items():
            with self._inside(index):
                collector.generator, log = np.random.default_rng(seeds[index]), self._logs[index]
                seed_global_streams(seeds[index] % 2**32)
                if collector.envs.restarts is not None:
                    collector.envs.restarts.changes = changes
                for group, source in zip(collector.actors.groups, sources, strict=True):
                    source.acting_exploration().part = index, self._num_envs
                    group.actor.follow(source)
                for log.time in range(steps):
                    collector.play(1, steps)
                    beats[0] += 1
                rollout = collector.take()
            rollout.episodes[:] = [replace(one, env_index=index, info=picklable(one.info)) for one in rollout.episodes]
            yield rollout, log.take()

    def save(self) -> Iterator[dict[str, Any]]:
        """What each collector remembers between rollouts."""
        for collector in self._collectors.values():
            yield collector.save_episodes() | {"metrics": collector.metrics.state_dict()}

    def load(self, saved: Mapping[int, dict[str, Any]]) -> Iterator[list[Event]]:
        """The inverse of `save`, once the environments are restored. It answers with the events of that."""
        for index, collector in self._collectors.items():
            with self._inside(index):
                collector.load_episodes(saved[index])
                collector.metrics.load_state_dict(saved[index]["metrics"])
            yield self._logs[index].take()

    @contextmanager
    def _inside(self, index: int) -> Iterator[None]:
        """A collector calls its only environment number 0. This gives errors the run's number for it."""
        self._host.enter(index)

        def renumbered(text: Any) -> Any:
            return re.sub(r"\benvironment 0\b", f"environment {index}", text) if isinstance(text, str) else text

        try:
            yield
        except Exception as error:
            if isinstance(error, RLPolicyError):
                error.args = tuple(map(renumbered, error.args))
            if notes := getattr(error, "__notes__", None):
                notes[:] = map(renumbered, notes)
            raise


def _actors_for(index: int, mapping: ActorMapping, sources: Sequence[Any]) -> ActorMapping:
    """New actors for one environment, with the line-ups in the order in which it takes them."""
    groups: list[ActorGroup] = []
    for group, source in zip(mapping.groups, sources, strict=True):
        actor = source.new_actor(True, group.actor)
        actor.keeps_arrays = True
        groups.append(replace(group, actor=actor))
    first = index % max(len(mapping.lineups), 1)
    return ActorMapping(groups, mapping.lineups[first:] + mapping.lineups[:first])
