"""Players that do not learn: random, scripted, and a pool of another policy's past versions."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from rlpolicy.arguments import count
from rlpolicy.errors import ConfigError
from rlpolicy.policy.actor import Step
from rlpolicy.policy.base import Policy
from rlpolicy.policy.exploration import Random


class _Blank(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, inputs: Any) -> Tensor:
        first = tree_leaves(inputs)[0]
        return torch.zeros(len(first), self.width, device=first.device)


class Opponent(Policy):
    """It has no weights, so a copy serves each group of agents with equal spaces."""

    has_critic = False

    def build(self) -> None:
        self.encoder, self.actor = _Blank(1), _Blank(self.distribution.input_size)

    def blank_copy(self) -> "Opponent":
        """The same player, with no spaces yet."""
        return type(self)()


class RandomPlayer(Opponent):
    """Every legal action is equally likely, in evaluation too. An unbounded action is standard normal."""

    always_explores = True

    def build(self) -> None:
        super().build()
        if self.action_codec.bounded:
            self.exploration = Random()


class Scripted(Opponent):
    """Plays by a function of an agent's raw observation; one with two arguments gets the agent's info too.

    Args:
        script: The function, and never its name, which a checkpoint could then choose. Null stands for
            one that a checkpoint could not hold.
    """

    def __init__(self, script: Callable[..., Any] | None = None) -> None:
        Policy.__init__(self)  # without super(), Lightning does not copy the function into the hyperparameters
        if not (script is None or callable(script)):
            raise ConfigError(f"A script must be a function, but it is {script!r}.")
        self.is_missing = script is None
        self.__dict__["scripted_by"] = script or _missing_script  # it may be a module, which must not be registered
        self._takes_info = required_arguments(script or _missing_script) > 1

    def blank_copy(self) -> "Scripted":
        return Scripted(self.scripted_by)

    def follow_script(self, obs: Any, info: Mapping[str, Any], who: Any) -> Any:
        """The script's action, which must be in the action space."""
        assert self.scripted_by is not None
        action = self.scripted_by(obs, info) if self._takes_info else self.scripted_by(obs)
        space: Any = self.action_space
        if space is None:
            return action
        try:
            if self.action_codec.kind not in ("category", "nested"):  # a list will do, and so will float64
                given = np.asarray(action)
                action = given.astype(space.dtype) if np.can_cast(given.dtype, space.dtype, "same_kind") else given
            fits = space.contains(action)
        except (TypeError, ValueError):
            fits = False
        if not fits:
            raise ConfigError(f"For {who}, the script gave {action!r:.80}, which is not in {space}. Fix the script.")
        return action

    def scripted_step(self, actions: Mapping[int, Any], rows: int) -> Step:
        """The columns of a step in which these rows took these actions."""
        stored = np.zeros((rows, len(self.action_columns)), np.int64 if all(self.action_columns) else np.float32)
        if actions:
            stored[list(actions)] = self.encode_actions(list(actions.values()))
        return {"actions": stored[:, 0] if self.action_codec.kind == "category" else stored}


def _missing_script(obs: Any) -> Any:
    raise ConfigError(
        "A checkpoint cannot hold a scripted policy's function. Give it again, as in policies={name: fn}."
    )


def required_arguments(function: Callable[..., Any]) -> int:
    """How many positional arguments a call needs."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return 1
    return sum(p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters)


class PastVersions(nn.Module):
    """An opponent for self-play. For each iteration it is one of another policy's past versions, drawn evenly.

    Args:
        of: The name of that policy.
        size: How many versions to keep. The oldest gives way.
        every: The iterations between one version and the next.
    """

    taken: Tensor
    player: Policy

    def __init__(self, of: str, size: int = 10, every: int = 10) -> None:
        super().__init__()
        self.of, self.size, self.every = of, count("size", size, 1, 1000), count("every", every)
        self.versions = nn.ModuleList()
        self.register_buffer("taken", torch.zeros((), dtype=torch.int64))

    def bind(self, source: Policy) -> None:
        """Make room for the versions of a policy that has its networks."""
        if not self.versions:
            self.player = copy.deepcopy(source).requires_grad_(False)
            self.versions.extend(copy.deepcopy(self.player) for _ in range(self.size))

    def begin_iteration(self, source: Policy, iteration: int) -> None:
        """Keep the policy as it is now, if that is due, and draw this iteration's opponent."""
        if iteration % self.every == 0 or not self.taken:
            self.versions[int(self.taken) % self.size].load_state_dict(source.state_dict())
            self.taken += 1
        drawn = int(torch.randint(min(int(self.taken), self.size), ()))
        self.player.load_state_dict(self.versions[drawn].state_dict())
        self.player.counters = replace(source.counters)
        self.player.move_exploration()
