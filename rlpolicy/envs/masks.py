"""Finding out which actions environments allow."""

from functools import partial
from typing import Any

import numpy as np

from rlpolicy.distributions.masks import DOUBTFUL_ATTRIBUTES, TREE_KEY, MaskFinder, MaskKey, doubt, value_at
from rlpolicy.envs.mask_attributes import attribute_values, mask_attribute, observation_keys_beneath
from rlpolicy.envs.vector import Envs, PlainEnvs, row_of
from rlpolicy.errors import ConfigError, EnvError

NO_REPLAYED_TREES = (
    f"Action trees (info[{TREE_KEY!r}]) cannot learn from replay. Use a RolloutDataModule, with PPO, say."
)


class MaskReader:
    """Reads masks or trees from wherever environments that were just reset turn out to give them.

    Attributes:
        kind: `"mask"`, `"tree"` or `None`.
    """

    def __init__(self, envs: Envs, obs: Any, wants_trees: bool, takes_trees: bool, mask_key: MaskKey = None) -> None:
        self._envs, self._masks = envs, MaskFinder(mask_key, envs.actions)
        envs.info_keys = (TREE_KEY, *self._masks.keys, *(key.partition(".")[0] for key in self._masks.keys))
        self._source, self._name = self._find_masks(obs)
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
        if mask_key and self._source is None:
            raise ConfigError(
                f"mask_key is {mask_key!r}, but after reset() neither the observation, nor info, nor an attribute of "
                "the environment has that name."
            )
        if self._source == "attribute":
            envs.read_masks_from(self._name)
        self._last_masks: list[tuple[int, int, np.ndarray | None]] = []
        self._has_stepped = False
        self._watched: tuple[str, ...] = ()
        self.kind = self._source and ("tree" if self._source == "tree" else "mask")

    def _find_masks(self, obs: Any) -> tuple[str | None, str]:
        for key in self._masks.keys:
            if value_at(obs, key) is not None:
                return "obs", key
            if self._envs.info(key) is not None:
                return "info", key
        name = self._attribute()
        return (None, "") if name is None else ("attribute", name)

    def _attribute(self) -> str | None:
        return next(filter(None, self._envs.apply(partial(mask_attribute, names=self._masks.attributes))), None)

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
            raw = obs[self._name] if self._name in obs else value_at(obs, self._name)
        else:
            raw = envs.info(self._name) if self._source == "info" else envs.action_masks()
        if raw is None:
            raise EnvError(f"{self._source} has no {self._name!r}, though that of the first reset had")
        try:
            return self._masks.checked(raw, envs.live()), None
        except EnvError as error:
            raise EnvError(f"{error} (it is read from {self._name!r} in the environment's {self._source})") from None

    def note_end(self, t: int, index: int, obs: Any, info: Any, can_ask: bool) -> None:
        """Keep the mask of an episode's last observation, which a target at a time limit must obey."""
        if self._source == "attribute":
            raw = self._envs.action_masks()[index] if can_ask else None
        else:
            raw = value_at(obs if self._source == "obs" else info, self._name)
        self._last_masks.append((t, index, self._masks.last(raw)))

    def with_last_masks(self, masks: np.ndarray) -> np.ndarray:
        """The `[time, env]` masks of the next steps, with those that were noted in place of the resets'."""
        for t, index, mask in self._last_masks:
            masks[t, index] = True if mask is None else mask
        self._last_masks = []
        return masks

    def refuse_doubtful(self, obs: Any) -> None:
        """Stop if no mask was found, but the environments have something that may be one."""
        envs, masks = self._envs, self._masks
        if self._source is not None or not masks.has_doubts:
            return
        for key in (*envs.shown_keys, *envs.apply(observation_keys_beneath)[0]):
            if key in masks.keys:
                raise ConfigError(
                    f"The environment's observation has the action mask {key!r}, but it does not reach the policy. "
                    "It must be in observation_space and in any observation_keys, and no wrapper may flatten or "
                    "drop it. To train without it, set the policy's mask_key to false."
                )
        masks.refuse_doubtful(obs=row_of(obs, 0), info=envs.first_info())
        self._refuse_doubtful_attributes(DOUBTFUL_ATTRIBUTES)

    def _refuse_doubtful_attributes(self, names: tuple[str, ...]) -> None:
        """A plain list of all the actions may be a table of them. It is watched until it leaves one out."""
        watched = set()
        for values in self._envs.apply(partial(attribute_values, names=names)):
            for name, (value, is_computed) in values.items():
                if (allowed := self._masks.reading_of(value)) is None:
                    continue
                lists_all = allowed.all() or repr(value) == repr(list(range(len(allowed))))  # [0, 1] may be a mask too
                if is_computed or not lists_all:
                    raise doubt(f"The environment's {name}", name)
                watched.add(name)
        self._watched = tuple(sorted(watched))

    def refuse_latecomers(self) -> None:
        """A mask that only `step` gives would otherwise be ignored without a word."""
        if self._source is not None:
            return
        for key in (*self._masks.keys, TREE_KEY):
            if self._envs.info(key) is not None:
                fix = ", or set action_tree" if key == TREE_KEY else ""
                raise EnvError(f"step() gives info[{key!r}] but reset() does not; return it from both{fix}")
        if self._masks.has_doubts and not self._has_stepped:
            self._has_stepped = True
            if name := self._attribute():
                raise EnvError(f"step() sets self.{name} but reset() does not; set it in both")
            self._masks.refuse_doubtful(info=self._envs.first_info())
            self._watched = DOUBTFUL_ATTRIBUTES
        if self._watched:
            self._refuse_doubtful_attributes(self._watched)
