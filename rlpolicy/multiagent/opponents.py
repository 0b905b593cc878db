"""Players that do not learn: random, scripted, and a pool of another policy's past versions."""

import copy
import inspect
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from rlpolicy.arguments import count, number
from rlpolicy.distributions.masks import MASK_KEY, last_mask
from rlpolicy.errors import ConfigError
from rlpolicy.policy.action_rows import as_batch_actions
from rlpolicy.policy.actor import Step
from rlpolicy.policy.exploration import Random
from rlpolicy.policy.mapping import PolicyGroup, alike
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.script import ScriptInput
from rlpolicy.spaces.agents import AgentSpaces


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

    def parts_for(
        self, name: str, roster: AgentSpaces, agents: Sequence[Any], mask_keys: Mapping[Any, str] | None = None
    ) -> list[PolicyGroup]:
        """A built copy for each group of these agents that are alike.

        `mask_keys` has the `mask_key` of other agents' policies. It serves for agents with the same action space too.
        """
        parts = [PolicyGroup(name, self.blank_copy(), group) for group in alike(roster, agents)]
        for part in parts:
            actions = roster.actions[part.agents[0]]
            known = (key for agent, key in (mask_keys or {}).items() if roster.actions[agent] == actions)
            part.policy.mask_key = self.mask_key or next(known, None)
            part.policy.set_agents(roster, part.agents, name or "the baseline")
        return parts


class RandomPlayer(Opponent):
    """Every legal action is equally likely, in evaluation too. An unbounded action is standard normal."""

    always_explores = True

    def build(self) -> None:
        super().build()
        if self.action_codec.bounded:
            self.exploration = Random()


@dataclass(frozen=True)
class Decision:
    """What a function may return in place of a discrete action, so that a recording has its probability."""

    action: Any
    probability: float


_ASKS = {"info": "info", "action_mask": "action_mask", "mask": "action_mask", "agent": "agent"}


class Scripted(Opponent):
    """Plays by a function of an agent's raw observation.

    Parameters named `info`, `action_mask` (or `mask`) and `agent` get those. A second one of any other name
    gets the info.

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
        self._takes_info, self._asks = _wishes(script or _missing_script)
        self._has_warned = False

    def blank_copy(self) -> "Scripted":
        return Scripted(self.scripted_by)

    def follow_script(self, obs: Any, info: Mapping[str, Any], who: Any) -> Any:
        """The script's action, which must be in the action space."""
        mask = (obs if isinstance(obs, Mapping) and MASK_KEY in obs else info or {}).get(MASK_KEY)
        if self.action_space is not None and any(self.action_columns):
            mask = last_mask(mask, self.action_columns)
        return self._decide(ScriptInput(obs, info, mask, who, who))[0]

    def _decide(self, question: ScriptInput) -> tuple[Any, float | None]:
        assert self.scripted_by is not None
        named = {parameter: getattr(question, field) for parameter, field in self._asks.items()}
        action, probability = self.scripted_by(*question[: 1 + self._takes_info], **named), None
        if isinstance(action, Decision):
            action, probability = action.action, number("A Decision's probability", action.probability, 1e-300, 1)
        space: Any = self.action_space
        if space is None:
            return action, probability
        if probability is not None and not all(self.action_columns):
            raise ConfigError(f"A Decision is for discrete actions, but they are {space}. Return the action alone.")
        try:
            if self.action_codec.kind not in ("category", "nested"):  # a list will do, and so will float64
                given = np.asarray(action)
                action = given.astype(space.dtype) if np.can_cast(given.dtype, space.dtype, "same_kind") else given
            fits = space.contains(action)
        except (TypeError, ValueError, OverflowError):
            fits = False
        if not fits:
            raise ConfigError(
                f"For {question.who}, the script gave {action!r:.80}, which is not in {space}. Fix the script."
            )
        return action, probability

    def scripted_moves(self, questions: Mapping[int, ScriptInput], rows: int) -> tuple[dict[int, Any], Step]:
        """The action of each row that is asked, and the step's columns; `action_logp` is NaN where it is unknown."""
        decisions = {row: self._decide(question) for row, question in questions.items()}
        actions = {row: action for row, (action, _) in decisions.items()}
        step = self.scripted_step(actions, rows)
        for row, (action, probability) in decisions.items():
            if probability is not None:
                step.setdefault("action_logp", np.full(rows, np.nan, np.float32))[row] = math.log(probability)
            if (mask := questions[row].action_mask) is not None and not self._has_warned:
                self._warn_if_illegal(step["actions"][row], mask, f"{action!r:.80} for {questions[row].who}")
        return actions, step

    def _warn_if_illegal(self, stored: np.ndarray, mask: np.ndarray, what: str) -> None:
        sizes = np.array(self.action_columns)
        places = (np.cumsum(sizes) - sizes + stored)[sizes > 0].astype(int)
        if not mask[places].all():
            self._has_warned = True
            warnings.warn(
                f"The script gave {what}, which the action mask rules out. It is sent all the same. "
                "To see the mask, give the function a parameter named action_mask.",
                stacklevel=1,
            )

    def scripted_step(self, actions: Mapping[int, Any], rows: int) -> Step:
        """The columns of a step in which these rows took these actions."""
        stored = np.zeros((rows, len(self.action_columns)), np.float32)
        if actions:
            stored[list(actions)] = self.encode_actions(list(actions.values()))
        return {"actions": as_batch_actions(self, stored)}


def _wishes(script: Callable[..., Any]) -> tuple[bool, dict[str, str]]:
    """Whether the info is the second argument; and which parameters get which field of a `ScriptInput`."""
    try:
        _, *others = inspect.signature(script).parameters.values()
    except (TypeError, ValueError):
        return False, {}
    # A parameter that already has a value, as from `partial`, means something else.
    free = [p for p in others if p.default is p.empty or p.default is None]
    asks = {p.name: _ASKS[p.name] for p in free if p.name in _ASKS and p.kind is not p.POSITIONAL_ONLY}
    takes_info = required_arguments(script) > 1 and others[0].name not in asks
    needed = [p for p in free if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if unknown := [p.name for p in needed[takes_info:] if p.name not in asks]:
        raise ConfigError(
            f"The script has a parameter {unknown[0]!r}. After the observation it may take info, action_mask and "
            "agent; give any other a default."
        )
    return takes_info, asks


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
