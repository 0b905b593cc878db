"""Watching a stepper. One protocol serves training and evaluation, with one agent or several."""

import copy
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from rlpolicy.columns import MASK
from rlpolicy.policy.actor import Actor, Step
from rlpolicy.policy.script import ScriptActor


class AgentEnd(NamedTuple):
    """How an agent's episode ended. `obs` is its last observation, or `None` if the environment gave none."""

    obs: Any
    terminated: bool
    truncated: bool


class StepObserver(Protocol):
    """Is told what happens in each environment, in order, with the environments' own observations and actions.

    The only agent of a single-agent environment is `None`. An environment may reuse the buffers of its
    observations, so an observer must copy those that it keeps.
    """

    def on_reset(self, env: int, observations: Mapping[Any, Any], elapsed: int) -> None:
        """An episode has begun, with the agents that act first. One from a checkpoint has `elapsed` steps already."""

    def on_action(self, env: int, agent: Any, policy: str, action: Any, columns: Step) -> None:
        """An agent has acted on its latest observation. `action` is a copy, and `columns` are its `choice_columns`."""

    def on_step(
        self, env: int, observations: Mapping[Any, Any], rewards: Mapping[Any, Any], ends: Mapping[Any, AgentEnd]
    ) -> None:
        """The environment has stepped. `observations` are for those who act next; `ends` for those who had acted."""

    def on_episode_end(self, env: int) -> None:
        """The latest step was the episode's last."""

    def on_episode_lost(self, env: int) -> None:
        """The episode was lost with a worker, so actions since the latest step have no outcome."""


def choice_columns(actor: Actor, step: Step) -> list[Step]:
    """For each row of a step, how its action was chosen.

    That is `action_logp` where it is known, `policy_actions` (the network's own output) where actions are
    continuous, and `invalid_action_mask` where there is one.
    """
    step, rows = dict(step), len(step["actions"])
    if not isinstance(actor, ScriptActor):
        is_discrete = all(actor.spec.action_columns)
        if actor.explore:
            actor.score(step)
        elif is_discrete:  # the most likely action is taken with certainty
            step["action_logp"] = np.zeros(rows, np.float32)
        else:  # and a number that is certain has no density
            step.pop("action_logp", None)
        if not is_discrete:
            step["policy_actions"] = step["actions"]
    columns = {name: np.array(step[name]) for name in ("action_logp", "policy_actions", MASK) if name in step}
    choices = [{name: column[row] for name, column in columns.items()} for row in range(rows)]
    for choice in choices:
        if math.isnan(choice.get("action_logp", 0.0)):  # a script gave no probability for this row
            del choice["action_logp"]
    return choices


def copy_raw(value: Any) -> Any:
    """`copy.deepcopy`, but several times faster for the usual observations and actions."""
    if type(value) is np.ndarray and value.dtype != object:
        return value.copy()
    if type(value) is dict:
        return {key: copy_raw(part) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(copy_raw, value))
    if isinstance(value, int | float | np.number):
        return value
    return value.detach().clone() if hasattr(value, "grad_fn") else copy.deepcopy(value)
