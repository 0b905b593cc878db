"""The twin critics of SAC, TD3 and their relatives."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rlpolicy.batch import Batch
from rlpolicy.functional.losses import gather_actions
from rlpolicy.networks.critics import TwinCritic
from rlpolicy.networks.layers import LayerStyle
from rlpolicy.networks.memory import Memory
from rlpolicy.policy.model import Networks, compute_features
from rlpolicy.policy.unroll import Unroll


class Critics(TwinCritic):
    """Twin critics that see as much of the episode as their actor does, through a memory of their own.

    Args:
        actor: The networks whose history and kind of memory they take.
        encoder: Their own.
        encoder_width: The number of features that it gives.
        action_size: The numbers in an action.
        outputs: Those of each critic.
    """

    def __init__(
        self,
        actor: Networks,
        encoder: nn.Module,
        encoder_width: int,
        sizes: Sequence[int],
        style: LayerStyle,
        action_size: int,
        outputs: int = 1,
    ) -> None:
        width, memory = encoder_width + actor.history.uses_reward, None
        if actor.action_features is not None:
            width += actor.action_features.out_features
        if actor.memory is not None:
            memory = Memory("lstm" if actor.memory.is_lstm else "gru", width, actor.memory.size)
            width += memory.size
        super().__init__(encoder, width + action_size, sizes, style, outputs)
        self.history, self.action_features, self.memory = actor.history, copy.deepcopy(actor.action_features), memory

    def features(self, obs: Any, **context: Any) -> tuple[Tensor, Tensor | None]:
        """What both critics read, and their memory's new state."""
        return compute_features(self, obs, **context)

    def unroll(self, batch: Batch) -> Unroll:
        """Their features of a minibatch. The recorded states are the actor's, so their own memory starts empty."""
        if self.memory is not None:
            first = "burn_in" if "burn_in" in batch else "ahead"
            batch = Batch({**batch, first: Batch(batch[first], state_in=torch.zeros_like(batch[first]["state_in"]))})
        return Unroll(self, batch)

    def of_taken(self, features: Tensor, actions: Tensor) -> list[Tensor]:
        """Both values of the actions in a batch."""
        # Noise may have carried an action past its bounds, but the environment got the clipped one.
        return self(features, actions.clamp(-1, 1))

    def lower(self, features: Tensor, actions: Tensor) -> Tensor:
        """The lower of the two values, with a gradient for the actions alone."""
        return torch.minimum(self.frozen(features, actions, 0), self.frozen(features, actions, 1))


class DiscreteCritics(Critics):
    """Each has an output for every action of a `Discrete` space, and takes no action as input."""

    def of_taken(self, features: Tensor, actions: Tensor) -> list[Tensor]:
        return [gather_actions(head(features), actions) for head in self.heads]

    def lower(self, features: Tensor, actions: Tensor) -> Tensor:
        """`actions` holds the probability of each, so this is the exact mean of the lower value."""
        with torch.no_grad():
            values = torch.minimum(self.heads[0](features), self.heads[1](features))
        return (actions * values).sum(-1)
