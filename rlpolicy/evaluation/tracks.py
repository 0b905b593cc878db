"""Following each agent through its episode: what it saw, chose and earned. Recordings and traces are made of this."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium as gym
import numpy as np

from rlpolicy.batch import MASK
from rlpolicy.collect.agent_batch import AgentBatch
from rlpolicy.envs.games import AgentEnvs, Turn, observation_spaces
from rlpolicy.envs.vector import Envs, Steps
from rlpolicy.evaluation.baselines import storable
from rlpolicy.evaluation.raw import RawView, copied
from rlpolicy.policy.actor import Actor, Step


@dataclass
class Track:
    """One agent's steps in one episode, as raw values.

    Attributes:
        episode: The episodes of all environments are numbered as they begin, from 0.
        spaces: The observation and action space of every agent, or of the agent `None`.
        module: The name of the agent's policy, if it has one.
        life: How often the agent has ended and come back in this episode.
        start: The number of its steps that earlier pieces hold.
        steps: Each has `time`, `obs`, `actions` and `rewards`, and where they apply `action_logp`,
            `policy_actions` and `invalid_action_mask`.
        final_obs: What the agent saw after its last step, if anything.
    """

    episode: int
    spaces: dict[Any, tuple[gym.Space[Any], gym.Space[Any]]]
    agent: Any = None
    module: str | None = None
    life: int = 0
    start: int = 0
    steps: list[dict[str, Any]] = field(default_factory=list)
    final_obs: Any = None
    terminated: bool = False
    truncated: bool = False

    def cut(self) -> "Track":
        """Give up the complete steps as a piece of their own. A move is not complete before the agent's next turn."""
        if self.final_obs is not None or not self.steps:
            piece = replace(self)
        else:
            piece = replace(self, steps=self.steps[:-1], final_obs=self.steps[-1]["obs"])
        self.start, self.steps = self.start + len(piece.steps), self.steps[len(piece.steps) :]
        return piece


Sink = Callable[[list[Track]], None]
"""Gets all the tracks of one episode; or, where the tracker is asked to `cut`, pieces of them."""


def _whole(space: gym.Space[Any], seen: Any) -> gym.Space[Any]:
    """The part that a policy has `seen` of an observation space, with all the other keys that arrays can hold."""
    if not isinstance(space, gym.spaces.Dict):
        return seen
    kept: Any = storable(space)
    return gym.spaces.Dict(kept.spaces | {key: _whole(space[key], part) for key, part in seen.items()})


def _sent_by(policy: Any, space: Any) -> gym.Space[Any]:
    """The space of a whole step's actions, where the environment declares that of one of `actions_per_step`."""
    is_repeated = policy.actions_per_step > 1 and len(space.shape) == 1
    return gym.spaces.MultiDiscrete(np.tile(space.nvec, (policy.actions_per_step, 1))) if is_repeated else space


def _choices(actor: Actor, step: Step) -> Step:
    """The columns that say how a step's actions were chosen."""
    policy, step = actor.policy, dict(step)
    is_discrete = all(policy.action_columns)
    if policy.scripted_by is None and actor.explore:
        actor.score(step)
    elif policy.scripted_by is None:  # the likeliest action is certain, and a certain number has no density
        step.pop("action_logp", None)
        if is_discrete:
            step["action_logp"] = np.zeros(len(step["actions"]), np.float32)
    if policy.scripted_by is None and not is_discrete:
        step["policy_actions"] = step["actions"]
    return {name: np.array(step[name]) for name in ("action_logp", "policy_actions", MASK) if name in step}


def _row(choices: Step, row: int) -> Step:
    """A script's rows that came without a probability have NaN."""
    return {
        name: column[row] for name, column in choices.items() if name != "action_logp" or not math.isnan(column[row])
    }


def _steps_before(envs: Envs | AgentEnvs, env: int) -> int:
    """Those that an earlier run took of the environment's episode; 0 from the second call on."""
    if not envs.resumed_at:
        return 0
    steps, envs.resumed_at[env] = envs.resumed_at[env], 0  # type: ignore[index]
    return steps


class Tracker:
    """Follows single-agent environments, from their next reset on."""

    def __init__(self, envs: Envs, sink: Sink) -> None:
        self.view, self._sink, self._envs = RawView(envs), sink, envs
        self._spaces = _whole(self.view.space, envs.observations.space), envs.actions.space
        self._tracks: dict[int, Track] = {}
        self._episodes = 0
        envs.on_step = self.stepped

    def stepped(self, actor: Actor, step: Step, out: Steps, t: int, wanted: np.ndarray | None = None) -> None:
        """Note row `t`, of the environments that are `wanted` and took a real step."""
        choices = _choices(actor, step)
        for when, env in out.broken:
            if when == t and env in self._tracks:
                self._sink([self._tracks.pop(env)])
        for env in np.flatnonzero(out.valid[t] if wanted is None else wanted).tolist():
            if env not in self._tracks:
                spaces = {None: (self._spaces[0], _sent_by(actor.policy, self._spaces[1]))}
                start = _steps_before(self._envs, env)
                self._tracks[env], self._episodes = Track(self._episodes, spaces, start=start), self._episodes + 1
            track = self._tracks[env]
            obs, action, track.final_obs = self.view.moves[env]
            own = {
                "time": track.start + len(track.steps),
                "obs": obs,
                "actions": action,
                "rewards": float(out.raw_rewards[t, env]),
            }
            track.steps.append(own | _row(choices, env))
            track.terminated, track.truncated = bool(out.terminateds[t, env]), bool(out.truncateds[t, env])
            if track.terminated or track.truncated:
                self._sink([self._tracks.pop(env)])

    def cut(self, longest: int) -> None:
        """Hand on what is complete of the episodes that hold more steps than this."""
        for track in self._tracks.values():
            if len(track.steps) > longest:
                self._sink([track.cut()])

    def stop(self) -> None:
        """Hand on the episodes that have not ended. They get no end flag, which only an environment sets."""
        while self._tracks:
            self._sink([self._tracks.pop(next(iter(self._tracks)))])


class AgentTracker:
    """`Tracker` for PettingZoo environments. A step runs from an agent's move to its next turn, as in training."""

    def __init__(self, envs: AgentEnvs, sink: Sink) -> None:
        envs.witness, self._sink, self._envs = self, sink, envs
        self._missed = [0] * envs.count
        whole = envs.apply(observation_spaces)[0]
        self._spaces = {
            agent: (_whole(whole[agent], seen), envs.roster.actions[agent])
            for agent, seen in envs.roster.observations.items()
        }
        self._lives: list[Counter[Any]] = [Counter() for _ in range(envs.count)]
        self._tracks: list[list[Track]] = [[] for _ in range(envs.count)]
        self._open: list[dict[Any, Track]] = [{} for _ in range(envs.count)]
        self._shown: list[dict[Any, Any]] = [{} for _ in range(envs.count)]
        self._numbers, self._times, self._episodes = [0] * envs.count, [0] * envs.count, 0

    def chose(self, seats: AgentBatch, step: Step, actions: list[dict[Any, Any]]) -> None:
        """The seats that are due are about to send their `actions`."""
        choices = _choices(seats.actor, step if seats.mask is None else {MASK: seats.mask} | step)
        for seat in np.flatnonzero(seats.due).tolist():
            env, index = divmod(seat, len(seats.part.agents))
            agent = seats.part.agents[index]
            if agent not in self._open[env]:
                self._spaces[agent] = self._spaces[agent][0], _sent_by(seats.policy, self._spaces[agent][1])
                name, life = seats.part.name or None, self._lives[env][agent]
                self._missed[env] = self._missed[env] or _steps_before(self._envs, env)
                self._open[env][agent] = Track(self._numbers[env], self._spaces, agent, name, life, self._missed[env])
                self._lives[env][agent] += 1
                self._tracks[env].append(self._open[env][agent])
            track, action = self._open[env][agent], copied(actions[env][agent])
            own = {"time": self._times[env], "obs": self._shown[env][agent], "actions": action, "rewards": 0.0}
            track.steps.append(own | _row(choices, seat))
            track.final_obs = None

    def turn(self, env: int, turn: Turn, ends: Mapping[Any, tuple[Any, bool]], time: int) -> None:
        """What a step has brought; at `time` 0, a reset."""
        tracks, self._times[env], self._shown[env] = self._open[env], time, copied(turn.due)
        if not time:
            self._numbers[env], self._episodes = self._episodes, self._episodes + 1
            self._lives[env].clear()
            self._missed[env] = 0
        for agent, track in list(tracks.items()):
            if track.steps:
                track.steps[-1]["rewards"] += np.asarray(turn.rewards.get(agent, 0.0), float).item()
            if agent in ends:
                track.final_obs, track.terminated = copied(ends[agent])
                tracks.pop(agent).truncated = not track.terminated
            elif agent in turn.due:
                track.final_obs = self._shown[env][agent]
        if turn.is_over:
            self._hand_on(env)

    def cut(self, longest: int) -> None:
        """Hand on what is complete of the episodes whose agents together hold more steps than this."""
        for env, tracks in enumerate(self._tracks):
            if sum(len(track.steps) for track in tracks) > longest:
                ended = [track for track in tracks if track.terminated or track.truncated]
                self._tracks[env] = going = list(self._open[env].values())
                self._sink(ended + [track.cut() for track in going])

    def abandon(self, env: int) -> None:
        """The episode was lost with a worker, so each agent's stops before its last move."""
        for track in self._open[env].values():
            if track.steps:
                track.final_obs = track.steps.pop()["obs"]
        self._hand_on(env)

    def _hand_on(self, env: int) -> None:
        tracks, self._tracks[env], self._open[env] = self._tracks[env], [], {}
        self._sink(tracks)

    def stop(self) -> None:
        """Hand on the episodes that have not ended. They get no end flag, which only an environment sets."""
        for env in range(len(self._open)):
            self._hand_on(env)


def tracker_for(envs: Envs | AgentEnvs, sinks: Sequence[Sink]) -> Tracker | AgentTracker:
    """Start to follow environments that are yet to be reset."""

    def to_all(tracks: list[Track]) -> None:
        if tracks := [track for track in tracks if track.steps]:  # `cut` may have taken them all
            for sink in sinks:
                sink(tracks)

    return AgentTracker(envs, to_all) if isinstance(envs, AgentEnvs) else Tracker(envs, to_all)
