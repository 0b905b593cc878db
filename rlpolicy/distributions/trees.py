"""Action trees: drawing a `MultiDiscrete` action level by level, among the branches that are valid.

Drawing records the mask that each level had. The loss replays those masks and never sees a tree.
"""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from rlpolicy.distributions.categorical import MultiCategorical, Softmax, masked
from rlpolicy.distributions.draws import TreeDraws
from rlpolicy.errors import ConfigError

TREE_MODES = ("conditional", "collapsed", "none")
_CONTEXT = 32


class TreeCategorical(TreeDraws, MultiCategorical):
    """`draws` actions a step from a tree, laid end to end, as are their masks. Without trees it is its base.

    Args:
        sizes: The number of categories at each level.
        mode: A level allows the children of the choices so far (conditional), whatever any branch has
            at that depth (collapsed), or everything (none).
        allow_nop: If false, the last level leaves out 0, unless that is its only choice.
        draws: Each takes its first two levels (a unit's x and y) out of the tree for the later ones.
        autoregressive: Each draw's logits depend on the draw before it.
    """

    def __init__(self, sizes: Sequence[int], mode: str, allow_nop: bool, draws: int, autoregressive: bool) -> None:
        super().__init__(sizes)
        self.mode, self.allow_nop, self.draws = mode, allow_nop, draws
        if autoregressive:
            self.context = _CONTEXT
            self.embedding = nn.Parameter(torch.randn(self.logits, _CONTEXT) / len(sizes) ** 0.5)
            self.shift = nn.Parameter(torch.randn(_CONTEXT, self.logits) * 0.01 / _CONTEXT**0.5)

    def forward(self, inputs: Tensor, mask: Tensor | None = None, actions: Tensor | None = None) -> Softmax:
        logits = inputs[..., None, : self.logits].expand(*inputs.shape[:-1], self.draws, -1)
        if self.context:
            if actions is None:
                raise ValueError("Autoregressive draws need the actions: call policy.action_distribution(batch).")
            earlier = actions.unflatten(-1, (self.draws, -1))[..., :-1, :] + self.places[:, 0]
            hidden = (inputs[..., None, self.logits :] + self.embedding[earlier].sum(-2)).tanh()
            logits = logits + nn.functional.pad(hidden @ self.shift, (0, 0, 1, 0))
        mask = None if mask is None else mask.unflatten(-1, (self.draws, -1))
        return Softmax(self.table(masked(logits, mask)), joint=2)

    def _shift_after(self, earlier: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        embedding, shift = (p.detach().float().cpu().numpy() for p in (self.embedding, self.shift))
        return np.tanh(inputs[:, self.logits :] + embedding[earlier + self.offsets].sum(1)) @ shift


def tree_family(
    space: gym.Space[Any], mode: str | None, allow_nop: bool, draws: int, is_autoregressive: bool
) -> TreeCategorical | None:
    """The family of an action space that trees can limit. Any other gives `None`, or with a `mode`, an error."""
    if isinstance(space, gym.spaces.MultiDiscrete) and not space.start.any():
        sizes = space.nvec.reshape(-1, space.shape[-1])
        if space.nvec.ndim == 1 or (1 < draws == len(sizes) and (sizes == sizes[0]).all()):
            return TreeCategorical(sizes[0].tolist(), mode or "conditional", allow_nop, draws, is_autoregressive)
    if mode is not None:
        raise ConfigError(
            "action_tree, allow_nop and actions_per_step need a MultiDiscrete action space that starts at 0, "
            f"with one axis or with one row for each of actions_per_step, but it is {space}."
        )
    return None
