"""Finding out which actions environments allow."""

from typing import Any

import numpy as np

from rlpolicy.distributions.masks import MASK_KEY, TREE_KEY, checked_mask, last_mask
from rlpolicy.envs.vector import Envs, PlainEnvs
from rlpolicy.errors import ConfigError, EnvError

NO_REPLAYED_TREES = (
    f"Action trees (info[{TREE_KEY!r}]) cannot learn from replay. Use a RolloutDataModule, with PPO, say."
)


class Limits:
    """Reads masks or trees from wherever environments that were just reset turn out to give them.

    Attributes:
        kind: `"mask"`, `"tree"` or `None`.
    """

    def __init__(self, envs: Envs, obs: Any, wants_trees: bool, takes_trees: bool) -> None:
        self._envs = envs
        self._source: str | None = None
        if isinstance(obs, dict) and MASK_KEY in obs:
            self._source = "obs"
        elif envs.info(MASK_KEY) is not None:
            self._source = "info"
        elif envs.action_masks() is not None:
            self._source = "method"
        self.has_seen_a_tree = envs.info(TREE_KEY) is not None
        if wants_trees or self.has_seen_a_tree:
            if not takes_trees:
                raise ConfigError(f"{TREE_KEY} needs a MultiDiscrete action space, but it is {envs.actions.space}.")
            if not isinstance(envs, PlainEnvs):
                raise ConfigError("A Gymnasium vector environment takes action trees apart. Use ordinary environments.")
            if self._source and not self.has_seen_a_tree:
                raise ConfigError(
                    "The environment gives a flat mask, which the options of action trees would discard. "
                    "Leave out action_tree, allow_nop and actions_per_step."
                )
            self._source = "tree"
        self._last_masks: list[tuple[int, int, np.ndarray | None]] = []
        self.kind = self._source and ("tree" if self._source == "tree" else "mask")

    def read(self, obs: Any) -> tuple[np.ndarray | None, Any]:
        """The mask or the trees for acting on `obs`, the environments' latest observations."""
        envs = self._envs
        if self._source is None:
            return None, None
        if self._source == "tree":
            trees = envs.info(TREE_KEY)
            self.has_seen_a_tree |= trees is not None
            return None, trees or [None] * envs.count
        if self._source == "obs":
            raw = obs[MASK_KEY]
        else:
            raw = envs.info(MASK_KEY) if self._source == "info" else envs.action_masks()
        if raw is None:
            raise EnvError(f"info has no {MASK_KEY!r}, though that of the first reset had")
        return checked_mask(raw, envs.actions.columns, envs.live()), None

    def note_end(self, t: int, index: int, obs: Any, info: Any, can_ask: bool) -> None:
        """Keep the mask of an episode's last observation, which a target at a time limit must obey."""
        if self._source == "method":
            raw = self._envs.action_masks()[index] if can_ask else None
        else:
            raw = ((obs if self._source == "obs" else info) or {}).get(MASK_KEY)
        self._last_masks.append((t, index, last_mask(raw, self._envs.actions.columns)))

    def with_last_masks(self, masks: np.ndarray) -> np.ndarray:
        """The `[time, env]` masks of the next steps, with those that were noted in place of the resets'."""
        for t, index, mask in self._last_masks:
            masks[t, index] = True if mask is None else mask
        self._last_masks = []
        return masks

    def refuse_latecomers(self) -> None:
        """A mask that only `step` gives would otherwise be ignored without a word."""
        if self._source is None:
            for key, fix in ((MASK_KEY, ""), (TREE_KEY, ", or set action_tree")):
                if self._envs.info(key) is not None:
                    raise EnvError(f"step() gives info[{key!r}] but reset() does not; return it from both{fix}")
