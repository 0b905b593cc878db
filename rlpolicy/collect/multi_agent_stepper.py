"""Several policies playing in several multi-agent environments, one step at a time."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np
import torch

from rlpolicy.collect.agent_batch import AgentBatch
from rlpolicy.collect.hooks import EpisodeResult, kept
from rlpolicy.envs.episode_metrics import EpisodeMetrics
from rlpolicy.envs.games import AgentEnvs, Turn
from rlpolicy.envs.group import add_env_index
from rlpolicy.errors import EnvError, NonFiniteError
from rlpolicy.policy.actor import Step
from rlpolicy.policy.mapping import PolicyMapping
from rlpolicy.timeline import Timeline

_FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Outcome:
    """One episode.

    Attributes:
        agents: The return of each agent that took part.
        policies: For each named policy that played, the mean of its agents' returns.
        played_by: The name of every agent's policy.
    """

    length: int
    agents: dict[str, float]
    policies: dict[str, float]
    played_by: dict[str, str]

    @property
    def total(self) -> float:
        """The sum over the agents."""
        return sum(self.agents.values())

    def agents_of(self, policies: Collection[str]) -> list[str]:
        """The agents that these policies play."""
        return [agent for agent, name in self.played_by.items() if name in policies]

    def return_of(self, agents: Collection[str]) -> float:
        """The sum over these agents."""
        return sum((self.agents.get(agent, 0.0) for agent in agents), 0.0)


class MultiAgentStepper:
    """Collecting and evaluating both play through one of these. A step is `act`, `step`, and each `AgentBatch.close`.

    Attributes:
        seats: One for each part of the casting.
        outcomes: The episodes that have ended.
        results: If it is set to a list, those episodes go there too, as callbacks are given them.
        episodes: The number of each environment's episode, which picks its line-up.
        lengths: The steps of that episode so far.
        broken: The environments whose latest step was lost with a worker. They have begun a new episode, and what
            their seats had open has no outcome.
    """

    def __init__(self, envs: AgentEnvs, casting: PolicyMapping, explore: bool, metrics: EpisodeMetrics) -> None:
        self.envs, self.metrics = envs, metrics
        self.seats = [AgentBatch(part, envs.count, explore) for part in casting.parts]
        self.outcomes: list[Outcome] = []
        self.results: list[EpisodeResult] | None = None
        self._last_infos: list[dict[Any, Any]] = [{} for _ in range(envs.count)]
        self.episodes, self.lengths = [0] * envs.count, [0] * envs.count
        self.broken: Collection[int] = ()
        self._lineups = casting.lineups
        self._places: list[dict[Any, tuple[AgentBatch, int]]] = [{} for _ in range(envs.count)]
        self._returns: list[dict[Any, float]] = [{} for _ in range(envs.count)]
        self._actions: list[dict[Any, Any]] = [{} for _ in range(envs.count)]

    def start(self, env: int, episode: int, seed: int | None = None, **how: Any) -> None:
        """Reset one environment. Call `settle` once all are started."""
        places = self._places[env] = {}
        for agent, index in self._lineups[(env + episode) % len(self._lineups)].items():
            agents = self.seats[index].part.agents
            places[agent] = self.seats[index], env * len(agents) + agents.index(agent)
        self.episodes[env], self.lengths[env], self._returns[env] = episode, 0, {}
        try:
            turn = self.envs.reset(env, seed, **how)
        except Exception as error:
            add_env_index(error, env)
            raise
        self._deliver(env, turn)

    def settle(self) -> None:
        """Check all that the environments have shown."""
        for seats in self.seats:
            seats.settle()

    def act(
        self, generator: torch.Generator | None, timeline: Timeline | None = None, everyone: bool = False
    ) -> list[Step | None]:
        """One forward pass for each policy with an agent that is due, or for `everyone`."""
        steps: list[Step | None] = []
        for seats in self.seats:
            began = perf_counter()
            steps.append(seats.act(generator, self._actions) if everyone or seats.due.any() else None)
            if self.envs.witness is not None and steps[-1] is not None:
                self.envs.witness.chose(seats, steps[-1], self._actions)
            if timeline is not None and steps[-1] is not None:
                timeline.add(f"act: {seats.part.name or type(seats.policy).__name__}", began, perf_counter())
        return steps

    def step(self, after: Callable[[int, Turn], None] | None = None, restart: bool = True) -> None:
        """Step every environment. `after` sees each one's turn before any reset."""
        self.broken = broken = self.envs.send(self._actions, restart)
        for env in range(self.envs.count):
            actions, self._actions[env] = self._actions[env], {}
            if env in broken:
                self._start_over(env)
                continue
            try:
                turn = self.envs.step(env, actions)
            except Exception as error:
                add_env_index(error, env)
                raise
            self.lengths[env] += 1
            self._deliver(env, turn)
            if self.metrics.reductions:
                self.metrics.note(env, _reports(turn))
            if after is not None:
                after(env, turn)
            if turn.is_over:
                self.finish(env)
            if self.results is not None and (turn.ends or turn.is_over):
                self._report(env, turn, self.results)
            if turn.is_over and restart:
                self.start(env, self.episodes[env] + 1)
        self.settle()

    def _start_over(self, env: int) -> None:
        self.metrics.forget(env)
        self._last_infos[env] = {}
        if self.envs.witness is not None:
            self.envs.witness.abandon(env)
        self.start(env, self.episodes[env] + 1)

    def _report(self, env: int, turn: Turn, results: list[EpisodeResult]) -> None:
        infos = self._last_infos[env]
        infos |= {key: kept(info) for key, info in turn.infos.items() if turn.is_over or key in turn.ends}
        if turn.is_over:
            last, terminated = self.outcomes[-1], all(flag for _, flag in turn.ends.values())
            results.append(EpisodeResult(env, last.total, last.length, terminated, infos, last.agents, last.policies))
            self._last_infos[env] = {}

    def _deliver(self, env: int, turn: Turn) -> None:
        places, returns, infos = self._places[env], self._returns[env], turn.infos
        for agent in (*turn.rewards, *turn.due):
            if agent not in places:
                raise EnvError(f"environment {env} has the agent {agent!r}, which is not in its possible_agents")
        for agent, raw in turn.rewards.items():
            seats, seat = places[agent]
            reward = _as_reward(raw, seats, seat)
            if reward or agent in returns:  # zeros for an agent that is not there do not make it take part
                returns[agent] = returns.get(agent, 0.0) + reward
                if self.lengths[env]:  # what a reset pays must not reach the last episode's transition
                    seats.paid[seat] += reward
        ends = turn.ends
        if turn.is_over:  # an agent that left without a word ends as the episode does
            terminated = all(flag for _, flag in ends.values())
            ends = dict.fromkeys(returns, (None, terminated)) | ends
        for agent, (obs, terminated) in ends.items():
            if agent in places:
                seats, seat = places[agent]
                seats.end(seat, obs, terminated, infos.get(agent))
        for agent, obs in turn.due.items():
            seats, seat = places[agent]
            seats.show(seat, obs, infos.get(agent))
            returns.setdefault(agent, 0.0)
        if self.envs.witness is not None:
            self.envs.witness.turn(env, turn, ends, self.lengths[env])

    def finish(self, env: int) -> None:
        """Add the environment's episode, as far as it has gone, to `outcomes`."""
        by_policy: dict[str, list[float]] = {}
        for agent, value in self._returns[env].items():
            by_policy.setdefault(self._places[env][agent][0].part.name, []).append(value)
        agents = {str(agent): self._returns[env][agent] for agent in self._places[env] if agent in self._returns[env]}
        policies = {name: sum(values) / len(values) for name, values in by_policy.items() if name}
        played_by = {str(agent): seats.part.name for agent, (seats, _) in self._places[env].items()}
        self.outcomes.append(Outcome(self.lengths[env], agents, policies, played_by))
        self.metrics.end(env)


def _as_reward(raw: Any, seats: AgentBatch, seat: int) -> float:
    try:
        reward = float(raw.item() if type(raw) is np.ndarray else math.nan if raw is None else raw + 0)
    except (TypeError, ValueError, OverflowError):
        raise EnvError(f"the reward of {seats.name(seat)} must be one number, but it is {raw!r:.80}") from None
    if not abs(reward) <= _FLOAT32_MAX:
        raise NonFiniteError(f"the reward (rewards) of {seats.name(seat)} is {raw}")
    return reward


def _reports(turn: Turn) -> list[tuple[Any, ...]]:
    """Where each agent's metrics may be. Some environments put the team's beside the agents' infos, which wins."""
    shown = turn.due | {agent: obs for agent, (obs, _) in turn.ends.items()}
    agents = [*shown, *(key for key, info in turn.infos.items() if key not in shown and isinstance(info, Mapping))]
    return [(turn.infos, turn.infos.get(agent), shown.get(agent)) for agent in agents]
