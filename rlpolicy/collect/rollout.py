"""What a collector returns, and what callbacks are given."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from rlpolicy.errors import ConfigError
from rlpolicy.functional.games import game_points
from rlpolicy.policy.rollout_stats import RolloutStats
from rlpolicy.spaces.agents import listed

if TYPE_CHECKING:
    from rlpolicy.batch import Batch

HAS_NEW_OBS = "has_new_obs"
"""A column for replay, in a rollout in which an episode terminated without a last observation. It is false there."""


@dataclass(frozen=True)
class EpisodeResult:
    """One episode that has ended.

    Attributes:
        env_index: Which of this rank's environments played it.
        total_reward: Its return, before any reward wrappers. With several agents, the sum of their returns.
        length: Its number of steps.
        terminated: False if it was truncated, as by a time limit.
        info: The info of its last step. With several agents, each one's last info, by agent.
        agent_returns: With several agents, the return of each that took part.
        policy_returns: For each policy of a `MultiAgent` that played, the mean of its agents' returns.
        agent_policies: With several agents, the name of each one's policy.
        versions: For each `PastVersions` that played, the number of the version. The first that was taken is 0.
    """

    env_index: int
    total_reward: float
    length: int
    terminated: bool
    info: dict[Any, Any]
    agent_returns: dict[str, float] = field(default_factory=dict)
    policy_returns: dict[str, float] = field(default_factory=dict)
    agent_policies: dict[str, str] = field(default_factory=dict)
    versions: dict[str, int] = field(default_factory=dict)

    def agents_of(self, policies: Collection[str]) -> list[str]:
        """The agents that the policies with these names were given."""
        return [agent for agent, name in self.agent_policies.items() if name in policies]


def copy_info(info: Any) -> Any:
    """An info with containers and arrays of its own, because an environment may reuse them at its next reset."""
    return {} if info is None else _copied(info)


def _copied(value: Any) -> Any:
    if isinstance(value, dict):
        own = copy.copy(value)
        own.update({key: _copied(part) for key, part in value.items()})
        return own
    if type(value) in (list, tuple, deque):
        return type(value)(map(_copied, value))
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(_copied, value))
    return value.copy() if isinstance(value, np.ndarray) else value


@dataclass(frozen=True)
class GroupRollout:
    """The steps of one `ActorGroup`.

    Attributes:
        name: The policy's name, which is empty for a lone policy.
        agents: The group's agents. The list is empty in a single-agent environment.
        batch: `[time, row]` columns on the CPU, or from a tensor simulator, on the policy's device. A row is an
            environment; with several agents, each environment has as many rows, side by side, and `agent_index`
            says whose each step is. In a team, and unless the group `grows`, an environment's row `i` is agent `i`'s.
        cut_off: The rows whose episode was lost with a worker before their first step of this rollout. Their last
            step of the rollout before ended the episode, which was not known at the time.
        mask_kind: `"mask"` or `"tree"`, if the environments limit the group's actions in that way.
    """

    name: str
    agents: list[Any]
    batch: Batch
    cut_off: Sequence[int] = ()
    mask_kind: str | None = None


@dataclass(frozen=True)
class Rollout:
    """The steps that were just collected, before any postprocessing.

    Attributes:
        groups: The steps of each policy. A random or scripted player has a group for each kind of agent it plays.
        episodes: The episodes that ended in these steps, oldest first.
        stats: The counts and returns that are logged.
        ended_at: The step at which each of those returns ended, if runners are to put them in order.
        states: If a group `replays_team`, `[step, env]` arrays. `t` is as in a batch, and `step` is its `arrival`
            divided by the number of environments. If any group `reads_state`, they include `state` and `new_state`.
    """

    groups: list[GroupRollout]
    episodes: list[EpisodeResult]
    stats: RolloutStats
    ended_at: Sequence[int] = ()
    states: dict[str, Any] = field(default_factory=dict)

    @property
    def batches(self) -> dict[str, Batch]:
        """`[time, env]` columns by policy name, which is empty for a lone policy.

        With several agents they are `[time, row]`. Each environment has as many rows, side by side, and a step is
        that of the agent `agents[name][agent_index]`.
        """
        return {group.name: group.batch for group in self.groups}

    @property
    def agents(self) -> dict[str, list[Any]]:
        """Each policy's agents, by its name. The list is empty in a single-agent environment."""
        return {group.name: group.agents for group in self.groups}

    @property
    def batch(self) -> Batch:
        """The columns, if only one policy plays."""
        if len(self.batches) > 1:
            raise ConfigError(f"Several policies play ({listed(self.batches)}), so use rollout.batches[NAME].")
        return self.groups[-1].batch

    @property
    def env_steps(self) -> int:
        """The number of environment steps."""
        return self.stats.env_steps

    def count_learners(self, training: Collection[str], scored: Collection[str]) -> None:
        """Add to `stats` the steps of the policies that are `training`, and the returns of the `scored` ones."""
        if self.stats.agent_steps is None:  # a single agent, whose steps and returns are all the learner's
            return
        trained = [group.batch["valid"] for group in self.groups if group.name in training]
        self.stats.agent_steps_trained = sum(int(valid.sum()) for valid in trained)
        for episode in self.episodes:
            if episode.policy_returns:
                total = sum((episode.agent_returns.get(agent, 0.0) for agent in episode.agents_of(scored)), 0.0)
                self.stats.series.setdefault("episode/learner_return_mean", []).append(total)
            if episode.versions and (own := [x for name, x in episode.policy_returns.items() if name in training]):
                for name, number in episode.versions.items():
                    points = game_points(sum(own) / len(own), episode.policy_returns[name])
                    self.stats.games.append((name, number, points))
