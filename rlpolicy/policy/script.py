"""Acting by a user's function of one raw observation."""

import inspect
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rlpolicy.arguments import number, required_arguments
from rlpolicy.errors import ConfigError
from rlpolicy.policy.actor import Actor, ActorSource, Step
from rlpolicy.policy.spec import ActingSpec

_FIELDS = {"info": "info", "action_mask": "action_mask", "mask": "action_mask", "agent": "agent"}
"""The parameter names that a script may use, each with the field of a `ScriptInput` that it gets."""


class ScriptInput(NamedTuple):
    """What a script may ask for, by the names of its parameters; and `who`, the agent or environment in a message."""

    obs: Any
    info: Mapping[str, Any]
    action_mask: np.ndarray | None
    agent: Any
    who: Any


@dataclass(frozen=True)
class Decision:
    """What a function may return in place of a discrete action, so that a recording has its probability."""

    action: Any
    probability: float


class Script:
    """Calls a function with the arguments that it asks for, and checks its answer.

    Parameters named `info`, `action_mask` (or `mask`) and `agent` get those. A second one of any other name
    gets the info.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._takes_info, self._keywords = _arguments_of(function)
        self._has_warned = False

    def decide(self, given: ScriptInput, spec: ActingSpec | None) -> tuple[Any, float | None]:
        """The action, which must be in the action space if that is known, and its probability if it was stated."""
        positional = (given.obs, given.info) if self._takes_info else (given.obs,)
        keywords = {parameter: getattr(given, field) for parameter, field in self._keywords.items()}
        action, probability = self.function(*positional, **keywords), None
        if isinstance(action, Decision):
            action, probability = action.action, number("A Decision's probability", action.probability, 1e-300, 1)
        if spec is None:
            return action, probability
        space: Any = spec.action_codec.space
        if probability is not None and not all(spec.action_columns):
            raise ConfigError(f"A Decision is for discrete actions, but they are {space}. Return the action alone.")
        try:
            if spec.action_codec.kind not in ("category", "nested"):  # a list will do, and so will float64
                array = np.asarray(action)
                action = array.astype(space.dtype) if np.can_cast(array.dtype, space.dtype, "same_kind") else array
            fits = space.contains(action)
        except (TypeError, ValueError, OverflowError):
            fits = False
        if not fits:
            raise ConfigError(
                f"For {given.who}, the script gave {action!r:.80}, which is not in {space}. Fix the script."
            )
        return action, probability

    def warn_if_illegal(self, given: ScriptInput, action: Any, stored: np.ndarray, spec: ActingSpec) -> None:
        """Say once that the script has broken its mask. `stored` is the action as a batch holds it."""
        if given.action_mask is None or self._has_warned:
            return
        sizes = np.array(spec.action_columns)
        places = (np.cumsum(sizes) - sizes + stored)[sizes > 0].astype(int)
        if not given.action_mask[places].all():
            self._has_warned = True
            warnings.warn(
                f"The script gave {action!r:.80} for {given.who}, which the action mask rules out. It is sent all the "
                "same. To see the mask, give the function a parameter named action_mask.",
                stacklevel=1,
            )


class ScriptActor(Actor):
    """Plays by a script. That reads raw observations and infos, so a stepper calls `ask` in place of `act`."""

    def __init__(self, source: ActorSource, script: Script) -> None:
        super().__init__(source, explore=False)
        self.script = script

    def ask(self, inputs: Mapping[int, ScriptInput], rows: int) -> tuple[dict[int, Any], Step]:
        """The action of each row that is asked, and the columns of all `rows`; `action_logp` is NaN where unknown."""
        spec = self.spec
        decisions = {row: self.script.decide(given, spec) for row, given in inputs.items()}
        actions = {row: action for row, (action, _) in decisions.items()}
        flat = np.zeros((rows, len(spec.action_columns)), np.float32)
        if actions:
            flat[list(actions)] = spec.encode_actions(list(actions.values()))
        step = {"actions": spec.as_batch_actions(flat)}
        for row, (action, probability) in decisions.items():
            if probability is not None:
                step.setdefault("action_logp", np.full(rows, np.nan, np.float32))[row] = math.log(probability)
            self.script.warn_if_illegal(inputs[row], action, step["actions"][row], spec)
        return actions, step


def _arguments_of(function: Callable[..., Any]) -> tuple[bool, dict[str, str]]:
    """Whether the info is the second argument; and which parameters get which field of a `ScriptInput`."""
    try:
        _, *others = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return False, {}
    # A parameter that already has a value, as from `partial`, means something else.
    free = [p for p in others if p.default is p.empty or p.default is None]
    keywords = {p.name: _FIELDS[p.name] for p in free if p.name in _FIELDS and p.kind is not p.POSITIONAL_ONLY}
    takes_info = required_arguments(function) > 1 and others[0].name not in keywords
    needed = [p for p in free if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if unknown := [p.name for p in needed[takes_info:] if p.name not in keywords]:
        raise ConfigError(
            f"The script has a parameter {unknown[0]!r}. After the observation it may take info, action_mask and "
            "agent; give any other a default."
        )
    return takes_info, keywords
