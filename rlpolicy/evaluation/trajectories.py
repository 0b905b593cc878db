"""Each agent's steps through an episode, as raw values. Recordings and traces are made of these."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TextIO

import gymnasium as gym
import numpy as np

from rlpolicy.batch import MASK
from rlpolicy.collect.observer import AgentEnd, copy_raw
from rlpolicy.distributions.masks import MASK_KEY
from rlpolicy.envs.multi_agent import AgentEnvs, observation_spaces
from rlpolicy.envs.simulator import Simulator
from rlpolicy.envs.vector import Envs
from rlpolicy.errors import printable
from rlpolicy.evaluation.baselines import storable_space
from rlpolicy.evaluation.result import flattened
from rlpolicy.evaluation.scenarios import Scenario

SpacesByAgent = dict[Any, tuple[gym.Space[Any], gym.Space[Any]]]
"""The observation space and the action space of every agent, or of the agent `None`."""

_MAX_PRINTED_NUMBERS = 24


@dataclass
class Trajectory:
    """One agent's steps in one episode. A step runs from its action to its next turn, as in training.

    Attributes:
        episode: The episodes of all environments are numbered from 0, in the order of their first actions.
        module: The name of the agent's policy, if it has one.
        life: How often the agent has ended and come back in this episode.
        start: The number of its steps that earlier pieces hold.
        steps: Each has `time`, `obs`, `actions` and `rewards`, and where they apply `action_logp`,
            `policy_actions` and `invalid_action_mask`.
        final_obs: What the agent saw after its last step, if anything.
    """

    episode: int
    spaces: SpacesByAgent
    agent: Any = None
    module: str | None = None
    life: int = 0
    start: int = 0
    steps: list[dict[str, Any]] = field(default_factory=list)
    final_obs: Any = None
    terminated: bool = False
    truncated: bool = False

    def cut(self) -> "Trajectory":
        """Remove the complete steps, and return them as a piece. A step is complete at the agent's next turn."""
        if self.final_obs is not None or not self.steps:
            piece = replace(self)
        else:
            piece = replace(self, steps=self.steps[:-1], final_obs=self.steps[-1]["obs"])
        self.start += len(piece.steps)
        self.steps = self.steps[len(piece.steps) :]
        return piece


TrajectoryWriter = Callable[[list[Trajectory]], None]
"""Gets all the trajectories of one episode, or after `TrajectoryBuilder.cut`, pieces of them."""


@dataclass
class _OpenEpisode:
    """What is known of one environment's episode. It is numbered at its first action."""

    observations: dict[Any, Any] = field(default_factory=dict)  # of the agents that act next
    resumed_at: int = 0
    time: int = 0
    number: int | None = None
    trajectories: list[Trajectory] = field(default_factory=list)
    live: dict[Any, Trajectory] = field(default_factory=dict)
    lives: Counter[Any] = field(default_factory=Counter)


class TrajectoryBuilder:
    """A `StepObserver` that gives `writers` each episode as it ends. It must observe from the first reset on."""

    def __init__(self, envs: Envs | AgentEnvs | Simulator, writers: Sequence[TrajectoryWriter]) -> None:
        self._spaces, self._writers = _recorded_spaces(envs), writers
        self._episodes: dict[int, _OpenEpisode] = defaultdict(_OpenEpisode)
        self._numbered = 0

    def on_reset(self, env: int, observations: Mapping[Any, Any], elapsed: int) -> None:
        """Begin an episode."""
        self._episodes[env] = _OpenEpisode(copy_raw(observations), resumed_at=elapsed, time=elapsed)

    def on_action(self, env: int, agent: Any, policy: str, action: Any, columns: dict[str, Any]) -> None:
        """Begin a step of the agent's trajectory."""
        episode = self._episodes[env]
        if episode.number is None:
            episode.number = self._numbered
            self._numbered += 1
        if agent not in episode.live:
            observation_space, action_space = self._spaces[agent]
            self._spaces[agent] = observation_space, _space_of_whole_step(action_space, action)
            life, episode.lives[agent] = episode.lives[agent], episode.lives[agent] + 1
            episode.live[agent] = Trajectory(
                episode.number, self._spaces, agent, policy or None, life, episode.resumed_at
            )
            episode.trajectories.append(episode.live[agent])
        step = {"time": episode.time, "obs": episode.observations[agent], "actions": action, "rewards": 0.0}
        episode.live[agent].steps.append(step | columns)
        episode.live[agent].final_obs = None

    def on_step(
        self, env: int, observations: Mapping[Any, Any], rewards: Mapping[Any, Any], ends: Mapping[Any, AgentEnd]
    ) -> None:
        """Add the outcome to each agent's latest step."""
        episode = self._episodes[env]
        episode.observations = copy_raw(observations)
        episode.time += 1
        for agent, trajectory in list(episode.live.items()):
            if trajectory.steps:
                trajectory.steps[-1]["rewards"] += np.asarray(rewards.get(agent, 0.0), float).item()
            if agent in ends:
                final_obs, trajectory.terminated, trajectory.truncated = ends[agent]
                trajectory.final_obs = copy_raw(final_obs)
                del episode.live[agent]
            elif agent in observations:
                trajectory.final_obs = episode.observations[agent]

    def on_episode_end(self, env: int) -> None:
        """Write the episode."""
        self._write(self._episodes.pop(env).trajectories)

    def on_episode_lost(self, env: int) -> None:
        """Write the episode, up to each agent's last complete step."""
        for trajectory in self._episodes[env].live.values():
            if trajectory.steps and trajectory.final_obs is None:
                trajectory.final_obs = trajectory.steps.pop()["obs"]
        self.on_episode_end(env)

    def cut(self, longest: int) -> None:
        """Write the complete steps of each episode that holds more than `longest`, over all its agents."""
        for episode in self._episodes.values():
            if sum(len(trajectory.steps) for trajectory in episode.trajectories) > longest:
                ended = [each for each in episode.trajectories if each.terminated or each.truncated]
                episode.trajectories = list(episode.live.values())
                self._write(ended + [trajectory.cut() for trajectory in episode.trajectories])

    def stop(self) -> None:
        """Write the episodes that have not ended. They get no end flag, which only an environment sets."""
        for env in sorted(self._episodes):
            self.on_episode_end(env)

    def _write(self, trajectories: list[Trajectory]) -> None:
        if trajectories := [each for each in trajectories if each.steps]:  # `cut` may have taken them all
            for write in self._writers:
                write(trajectories)


def _recorded_spaces(envs: Envs | AgentEnvs | Simulator) -> SpacesByAgent:
    if isinstance(envs, Simulator):
        return {agent: (seen.space, acted.space) for agent, (seen, acted) in zip(envs.agents, envs.codecs, strict=True)}
    if isinstance(envs, Envs):
        return {None: (_with_unseen_keys(envs.observations.space, envs.full_observation_space), envs.actions.space)}
    full, agents = envs.apply(observation_spaces)[0], envs.agent_spaces
    return {
        agent: (_with_unseen_keys(seen, full[agent]), agents.actions[agent])
        for agent, seen in agents.observations.items()
    }


def _with_unseen_keys(seen: Any, full: gym.Space[Any]) -> gym.Space[Any]:
    """The part of an observation space that a policy has `seen`, with all the other keys that arrays can hold."""
    if not isinstance(full, gym.spaces.Dict):
        return seen
    storable: Any = storable_space(full)
    return gym.spaces.Dict(storable.spaces | {key: _with_unseen_keys(part, full[key]) for key, part in seen.items()})


def _space_of_whole_step(space: gym.Space[Any], action: Any) -> gym.Space[Any]:
    """With `actions_per_step`, an environment declares the space of one action, but is sent a stack of them."""
    if isinstance(space, gym.spaces.MultiDiscrete) and len(space.shape) == 1 and np.ndim(action) == 2:
        return gym.spaces.MultiDiscrete(np.tile(space.nvec, (len(action), 1)))
    return space


class TracePrinter:
    """A `TrajectoryWriter` that prints each episode, with a line for each decision."""

    def __init__(self, stream: TextIO, scenarios: list[Scenario]) -> None:
        self._stream, self._scenarios = stream, scenarios

    def __call__(self, trajectories: list[Trajectory]) -> None:
        number = trajectories[0].episode
        scenario = self._scenarios[number]
        title = scenario.title(number)
        heading = f"{title[0].upper()}{title[1:]}, seed {scenario.seed}"
        lines = [f"{heading}, {_describe(scenario.options)}" if scenario.options else heading]
        steps = [(trajectory.agent, step) for trajectory in trajectories for step in trajectory.steps]
        total = 0.0
        for agent, step in sorted(steps, key=lambda pair: pair[1]["time"]):
            total += step["rewards"]
            who = "" if agent is None else f" {agent}"
            decision = f"{_describe(step['obs'])}  ->  action {_describe_action(step)}"
            lines.append(f"{step['time'] + 1:>5}{who}  {decision}  reward {step['rewards']:.6g}, total {total:.6g}")
        ending = "Terminated" if all(trajectory.terminated for trajectory in trajectories) else "Truncated"
        lines.append(f"{ending}, with a return of {total:.6g}.")
        print("\n".join(map(printable, lines)), end="\n\n", file=self._stream)


def _describe_action(step: dict[str, Any]) -> str:
    notes = []
    # A continuous action has a density, which would be mistaken for a probability.
    if step.get("action_logp", 0) < 0 and "policy_actions" not in step:
        notes.append(f"p={math.exp(step['action_logp']):.3g}")
    if MASK in step:
        notes.append(f"{step[MASK].sum()} of {step[MASK].size} allowed")
    return _describe(step["actions"]) + (f" ({', '.join(notes)})" if notes else "")


def _describe(value: Any) -> str:
    """An observation or an action in a few words. Of a large array, it gives only the shape."""
    if isinstance(value, Mapping):
        return " ".join(f"{key}={_describe(part)}" for key, part in flattened(value).items() if key != MASK_KEY)
    if isinstance(value, tuple):
        more = ", …" if len(value) > _MAX_PRINTED_NUMBERS else ""
        return f"({', '.join(map(_describe, value[:_MAX_PRINTED_NUMBERS]))}{more})"
    try:
        array = np.asarray(value)
    except ValueError:  # entities of unequal shapes
        return _describe(tuple(value))
    if array.dtype.kind not in "biuf":
        return f"{value!r:.80}"
    if array.size > _MAX_PRINTED_NUMBERS:
        return f"<{'×'.join(map(str, array.shape))} numbers>"
    form = ".6g" if array.dtype.kind == "f" else "d"
    numbers = " ".join(format(number, form) for number in array.ravel().tolist())
    return numbers if array.size == 1 else f"[{numbers}]"
