"""What a built policy observes and does, apart from its weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rlpolicy.distributions.masks import MaskFinder, MaskKey
from rlpolicy.errors import ConfigError
from rlpolicy.policy.history import History
from rlpolicy.spaces.agents import listed
from rlpolicy.spaces.base import Codec

if TYPE_CHECKING:
    import torch

    from rlpolicy.distributions.base import Family
    from rlpolicy.networks.preprocessor import Preprocessor


class ActingSpec(NamedTuple):
    """All that a stepper needs to know of the policy that an `Actor` plays for.

    Attributes:
        name: The policy's class, for messages.
        action_columns: For each number in a step's action, its categories; 0 if it is continuous.
        limited_by: `"mask"` or `"tree"`, if the policy was trained with one.
        team_agents: The agents that the networks tell apart, if they do.
        samples_by_itself: Whether a user's function draws the actions.
    """

    name: str
    observation_codec: Codec
    action_codec: Codec
    action_columns: Sequence[int]
    preprocessor: Preprocessor
    history: History
    distribution: Family
    masks: MaskFinder
    mask_key: MaskKey
    action_tree: str | None
    limited_by: str | None
    team_agents: Sequence[str]
    samples_by_itself: bool
    device: torch.device
    dtype: torch.dtype

    def decode_actions(self, actions: np.ndarray) -> Any:
        """Drawn actions as a batch that the environment takes."""
        # An environment may declare one action of a step, when the policy draws several.
        draws = len(self.action_columns) // len(self.action_codec.columns)
        if draws == 1:
            return self.action_codec.decode(actions)
        each = self.action_codec.decode(actions.reshape(len(actions) * draws, -1))
        return each.reshape(len(actions), draws, -1)

    def encode_actions(self, batch: Any) -> np.ndarray:
        """The inverse of `decode_actions`, as float32 `[row, column]`."""
        return self.action_codec.encode_actions(self.action_codec.join(batch)).reshape(-1, len(self.action_columns))

    def are_possible(self, flat: np.ndarray) -> np.ndarray:
        """For each row of encoded actions, whether its numbers are finite and its categories exist."""
        sizes = np.array(self.action_columns)
        is_category = (flat >= 0) & (flat < sizes) & (flat % 1 == 0)
        return (np.isfinite(flat) & ((sizes == 0) | is_category)).all(1)

    def as_batch_actions(self, flat: np.ndarray) -> np.ndarray:
        """Encoded actions with the type and shape that a batch holds."""
        flat = flat.astype(np.int64) if all(self.action_columns) else flat
        return flat[:, 0] if self.action_codec.kind == "category" else flat

    def checked_actions(self, actions: Any, normalized: bool) -> np.ndarray:
        """A user's batch of actions, in the policy's units or the environment's, as a rollout would hold it."""
        try:
            if normalized:
                flat = np.asarray(actions, np.float32).reshape(-1, len(self.action_columns))
            else:
                flat = self.encode_actions(actions)
            fits = bool(self.are_possible(flat).all())
        except (TypeError, ValueError, KeyError, IndexError):
            fits = False
        if not fits:
            raise ConfigError(f"These are not actions of {self.action_codec.space}: {actions!r:.120}.")
        return self.as_batch_actions(flat)

    def ids_of(self, agents: Sequence[Any]) -> list[int]:
        """Each agent's place in `team_agents`. A whole team under other names is taken in its order."""
        names = [str(agent) for agent in agents]
        if strangers := [name for name in names if name not in self.team_agents]:
            if len(strangers) == len(set(names)) == len(self.team_agents) == len(names):
                return list(range(len(names)))
            raise ConfigError(
                f"The policy was built for the agents {listed(self.team_agents)}, not for {listed(strangers)}."
            )
        return [self.team_agents.index(name) for name in names]
