"""What a runner does in its own process: it plays whole rollouts, with an ordinary collector for each block."""

import copy
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from rlpolicy.collect.blocks import BlockActor, join_episodes, shares_of_blocks, split_episodes
from rlpolicy.collect.collector import ActorMapping, Collector, CollectorOptions
from rlpolicy.collect.multi_agent import MultiAgentCollector
from rlpolicy.collect.observer import AgentEnd, copy_raw
from rlpolicy.collect.rollout import Rollout
from rlpolicy.collect.single_agent import SingleAgentCollector
from rlpolicy.envs.group import LocalBackend
from rlpolicy.envs.multi_agent import AgentEnvs
from rlpolicy.envs.restarts import EnvRestarts
from rlpolicy.envs.seeding import Stream, derive_seed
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
        block_size: The environments that an actor acts on at once.
        spaces: The observation space that the policy sees; with several agents, their `AgentSpaces`.
        actors: Each group has the agent ids of one environment's rows in place of its actor.
        is_observed: Whether the run has observers.
    """

    num_envs: int
    block_size: int
    spaces: Any
    actors: ActorMapping
    options: CollectorOptions
    is_observed: bool


class Event(NamedTuple):
    """A call of a `StepObserver`'s method, at a step of a rollout."""

    time: int
    env: int
    method: str
    arguments: tuple[Any, ...]


class StepLog:
    """A `StepObserver` that keeps copies of what it is told, for the observers of the run."""

    def __init__(self, first_env: int) -> None:
        self.time, self._first_env = -1, first_env
        self._events: list[Event] = []

    def _add(self, method: str, env: int, *arguments: Any) -> None:
        self._events.append(Event(self.time, self._first_env + env, method, tuple(map(copy_raw, arguments))))

    def on_reset(self, env: int, observations: Mapping[Any, Any], elapsed: int) -> None:
        self._add("on_reset", env, observations, elapsed)

    def on_action(self, env: int, agent: Any, policy: str, action: Any, columns: dict[str, Any]) -> None:
        self._add("on_action", env, agent, policy, action, columns)

    def on_step(
        self, env: int, observations: Mapping[Any, Any], rewards: Mapping[Any, Any], ends: Mapping[Any, AgentEnd]
    ) -> None:
        self._add("on_step", env, observations, rewards, ends)

    def on_episode_end(self, env: int) -> None:
        self._add("on_episode_end", env)

    def on_episode_lost(self, env: int) -> None:
        self._add("on_episode_lost", env)

    def take(self) -> list[Event]:
        """The events since the last call."""
        events, self._events = self._events, []
        return events


class _WatchedHandle:
    """An `EnvHandle` that shows the run where its process is, and that it goes on."""

    def __init__(self, host: WorkerHost, index: int) -> None:
        self._host, self._index, self._handle = host, index, host.handles[index]

    def __getattr__(self, name: str) -> Any:
        self._host.enter(self._index)
        return getattr(self._handle, name)

    def step(self, action: Any) -> Any:
        self._host.enter(self._index)
        return self._handle.step(action)


class EnvRunner:
    """Lives in a worker. Each public method is an order, and answers with a list."""

    setup: RunnerSetup

    def __init__(self, host: WorkerHost) -> None:
        self._host = host
        self._blocks: list[tuple[range, Collector[Any], StepLog]] = []

    def start(self, setup: RunnerSetup, policies: Sequence[bytes], restarts: EnvRestarts | None) -> Iterator[Any]:
        """Reset the environments, and answer with the events of that."""
        self.setup, self._blocks, sources = setup, [], list(map(unpickle_policy, policies))
        for share in shares_of_blocks(list(self._host.handles), setup.block_size):
            with _renumbering(share):
                log = StepLog(share.start)
                observers = (log,) if setup.is_observed else ()
                options = replace(setup.options, first_env=share.start, num_envs=setup.num_envs, observers=observers)
                seed_global_streams(derive_seed(options.seed, Stream.ACTIONS, *options.stream, share.start))
                envs, kind = self._open(share)
                if restarts is not None:
                    envs.restarts = copy.deepcopy(restarts)
                    envs.restarts.first_index = share.start
                self._blocks.append((share, kind(envs, self._actors_for(share, sources), options), log))
            yield log.take()

    def _open(self, share: range) -> tuple[Any, Callable[..., Collector[Any]]]:
        handles: list[Any] = [_WatchedHandle(self._host, index) for index in share]
        backend, spaces = LocalBackend(handles), self.setup.spaces
        if not isinstance(spaces, AgentSpaces):
            return PlainEnvs(backend, lambda _: spaces), SingleAgentCollector
        envs = AgentEnvs(backend, lambda space: space)
        envs.agent_spaces = spaces
        return envs, MultiAgentCollector

    def _actors_for(self, share: range, sources: Sequence[Any]) -> ActorMapping:
        """New actors for the share's environments."""
        mapping, size, groups = self.setup.actors, self.setup.block_size, []
        for group, source in zip(mapping.groups, sources, strict=True):
            actor = source.new_actor(True, group.actor)
            actor.keeps_arrays = True
            stand_in: Any = actor if size == 1 else BlockActor(actor, share, size)
            groups.append(replace(group, actor=stand_in))
        return replace(mapping, groups=groups)

    def play(
        self, steps: int, policies: Sequence[bytes], seeds: Sequence[int], changes: list[dict[str, Any]]
    ) -> Iterator[tuple[range, Rollout, list[Event]]]:
        """Play `steps` steps of each environment. `changes` are the curriculum's, for one that is rebuilt."""
        sources, size = list(map(unpickle_policy, policies)), self.setup.block_size
        for share, collector, log in self._blocks:
            with _renumbering(share):
                generators = [np.random.default_rng(seeds[index]) for index in share]
                collector.generator = generators[0] if size == 1 else generators
                seed_global_streams(seeds[share.start] % 2**32)
                if collector.envs.restarts is not None:
                    collector.envs.restarts.changes = changes
                for group, source in zip(collector.actors.groups, sources, strict=True):
                    width = max(len(group.agents), 1)
                    source.acting_exploration().place = share.start // size * size * width, self.setup.num_envs * width
                    group.actor.follow(source)
                at_once = 1 if self.setup.is_observed else steps
                for log.time in range(0, steps, at_once):
                    collector.play(at_once, steps)
                rollout = collector.take()
            episodes = [replace(e, env_index=share[e.env_index], info=picklable(e.info)) for e in rollout.episodes]
            yield share, replace(rollout, episodes=episodes), log.take()

    def save(self) -> Iterator[dict[str, Any]]:
        """What the collectors remember between rollouts, for each environment, so that other runners can take it."""
        for _, collector, _ in self._blocks:
            saved = collector.save_episodes() | {"metrics": collector.metrics.state_dict()}
            yield from [saved] if self.setup.block_size == 1 else split_episodes(saved)

    def load(self, each: Sequence[dict[str, Any]]) -> Iterator[list[Event]]:
        """The inverse of `save`, once the environments are restored. It answers with the events of that."""
        for share, collector, log in self._blocks:
            with _renumbering(share):
                own = each[share.start : share.stop]
                saved = own[0] if self.setup.block_size == 1 else join_episodes(own)
                collector.load_episodes(saved)
                collector.metrics.load_state_dict(saved["metrics"])
            yield log.take()


@contextmanager
def _renumbering(share: range) -> Iterator[None]:
    """A collector counts its environments from 0. This gives its errors the run's numbers."""

    def renumbered(text: Any) -> Any:
        if not isinstance(text, str):
            return text
        return re.sub(r"\benvironment (\d+)\b", lambda match: f"environment {share.start + int(match[1])}", text)

    try:
        yield
    except Exception as error:
        if isinstance(error, RLPolicyError):
            error.args = tuple(map(renumbered, error.args))
        if notes := getattr(error, "__notes__", None):
            notes[:] = map(renumbered, notes)
        raise
