"""Action trees: drawing a `MultiDiscrete` action level by level, among the branches that are valid.

Drawing records the mask that each level had. The loss replays those masks and never sees a tree.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from rlpolicy.distributions.categorical import MultiCategorical, Softmax, gumbel, masked
from rlpolicy.errors import ConfigError, EnvError

TREE_MODES = ("conditional", "collapsed", "none")
_CONTEXT = 32


def tree_paths(tree: Any, sizes: Sequence[int]) -> np.ndarray:
    """Every whole action in `tree`, as `[action, level]`. A branch that stops early holds none, but not all may."""
    branches: list[tuple[tuple[int, ...], Any]] = [((), tree or {})]
    try:
        for _ in sizes:
            branches = [((*path, key), child) for path, node in branches for key, child in node.items()]
        paths = np.array([path for path, _ in branches]).reshape(-1, len(sizes))
        sound = not len(paths) or (paths.dtype.kind in "iu" and ((paths >= 0) & (paths < sizes)).all())
    except (AttributeError, TypeError, ValueError):
        sound = False
    if not sound or any(leaf for _, leaf in branches) or (tree and not branches and _depth(tree) < len(sizes)):
        raise EnvError(
            f"valid_action_tree must be dicts {len(sizes)} deep, with whole-number keys under {list(sizes)} "
            f"and empty leaves, but it is {tree!r:.200}"
        )
    return paths.astype(np.int64)


def _depth(tree: Mapping[Any, Any]) -> int:
    return 1 + max(map(_depth, tree.values())) if tree else 0


class TreeCategorical(MultiCategorical):
    """`draws` actions a step from a tree, laid end to end, as are their masks. Without trees it is its base.

    Args:
        sizes: The number of categories at each level.
        mode: A level allows the children of the choices so far (conditional), whatever any branch has
            at that depth (collapsed), or everything (none).
        allow_nop: If false, the last level leaves out 0, unless that is its only choice.
        draws: Each takes its first two levels (a unit's x and y) out of the tree for the later ones.
        autoregressive: Each draw's logits depend on the draw before it.
    """

    walks = True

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

    def noise(self, shape: tuple[int, ...], generator: torch.Generator | None) -> np.ndarray:
        return gumbel((*shape, self.draws * self.logits), generator)

    def walk(self, inputs: np.ndarray, noise: np.ndarray | None, trees: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
        """Each row's actions, and the masks under which they were drawn."""
        rows = len(inputs)
        actions = np.zeros((rows, self.draws, len(self.sizes)), np.int64)
        masks = np.full((rows, self.draws, self.logits), self.mode == "none")
        paths: list[np.ndarray] = [] if self.mode == "none" else [tree_paths(tree, self.sizes) for tree in trees]
        for draw in range(self.draws):
            keys = inputs[:, : self.logits]
            if draw and self.context:
                embedding, shift = (p.detach().float().cpu().numpy() for p in (self.embedding, self.shift))
                earlier = embedding[actions[:, draw - 1] + self.offsets].sum(1)
                keys = keys + np.tanh(inputs[:, self.logits :] + earlier) @ shift
            if noise is not None:
                keys = keys + noise[:, draw * self.logits : (draw + 1) * self.logits]
            if self.mode == "none":
                actions[:, draw] = self.draw(keys, None)
            for row, left in enumerate(paths):
                self._descend(keys[row], left, actions[row, draw], masks[row, draw])
                if draw + 1 < self.draws:
                    paths[row] = left[(left[:, :2] != actions[row, draw, :2]).any(1)]
        return actions.reshape(rows, -1), masks.reshape(rows, -1)

    def _descend(self, keys: np.ndarray, paths: np.ndarray, action: np.ndarray, mask: np.ndarray) -> None:
        if not len(paths):
            mask[self.offsets] = True  # the all-zero action is certain, so it adds nothing to any loss
            return
        for level, offset in enumerate(self.offsets):
            choices = paths[:, level]
            if level == len(action) - 1 and not self.allow_nop and choices.any():
                choices = choices[choices != 0]
            places = choices + offset
            mask[places] = True
            action[level] = choices[keys[places].argmax()]
            if self.mode == "conditional":
                paths = paths[paths[:, level] == action[level]]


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
