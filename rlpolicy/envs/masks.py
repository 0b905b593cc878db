"""Reading action masks or action trees from single-agent environments, step by step."""

from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from rlpolicy.distributions.masks import (
    DOUBTFUL_ATTRIBUTES,
    TREE_KEY,
    MaskFinder,
    MaskKey,
    doubtful_mask_error,
    find_mask,
    value_at,
)
from rlpolicy.envs.attributes import find_mask_attribute, numeric_attributes
from rlpolicy.envs.vector import Envs, PlainEnvs, row_of
from rlpolicy.envs.wrappers import layers
from rlpolicy.errors import MaskError, MaskOptionError

NO_REPLAYED_TREES = (
    f"Action trees (info[{TREE_KEY!r}]) cannot learn from replay. Use a RolloutDataModule, for example with PPO."
)


def mask_attribute_of(envs: Envs, finder: MaskFinder) -> str | None:
    """The attribute or method that now gives the environments' masks, if there is one."""
    return next(filter(None, envs.apply(partial(find_mask_attribute, names=finder.attributes))), None)


class MaskReader:
    """Reads masks or trees from wherever the environments gave them at their reset.

    Args:
        envs: Environments that were just reset.
        obs: Their stored observations.
        wants_trees: Whether the policy has options that ask for action trees.
        takes_trees: Whether its action distribution can draw from trees.
        mask_key: The policy's option of that name.

    Attributes:
        kind: `"mask"`, `"tree"` or `None`.
    """

    def __init__(self, envs: Envs, obs: Any, wants_trees: bool, takes_trees: bool, mask_key: MaskKey = None) -> None:
        self._envs, self._finder = envs, MaskFinder(mask_key, envs.actions)
        keys = self._finder.keys
        envs.keep_info((TREE_KEY, *keys, *(key.partition(".")[0] for key in keys)))
        self._source: str | None = None
        self._name = ""
        if found := find_mask(keys, obs, {key: envs.info(key) for key in keys}):
            self._source, self._name, _ = found
        elif name := mask_attribute_of(envs, self._finder):
            self._source, self._name = "attribute", name
        self.has_seen_a_tree = envs.info(TREE_KEY) is not None
        if wants_trees or self.has_seen_a_tree:
            self._check_trees(takes_trees)
            self._source = "tree"
        if mask_key and self._source is None:
            raise MaskOptionError(
                f"mask_key is {mask_key!r}, but after reset() neither the observation, nor info, nor an attribute of "
                "the environment has that name."
            )
        if self._source == "attribute":
            envs.use_mask_attribute(self._name)
        self.kind = self._source if self._source in (None, "tree") else "mask"
        self._last_masks: list[tuple[int, int, np.ndarray | None]] = []
        self._has_stepped = False
        self._watched_attributes: tuple[str, ...] = ()

    def state_dict(self) -> dict[str, Any]:
        """What it has learned of the environments that a reset would not show again."""
        return {"has_seen_a_tree": self.has_seen_a_tree}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of `state_dict`."""
        self.has_seen_a_tree = state["has_seen_a_tree"]

    def _check_trees(self, takes_trees: bool) -> None:
        if not takes_trees:
            raise MaskOptionError(
                f"{TREE_KEY} needs a MultiDiscrete action space, but it is {self._envs.actions.space}."
            )
        if not isinstance(self._envs, PlainEnvs):
            raise MaskOptionError("A Gymnasium vector environment takes action trees apart. Use ordinary environments.")
        if self._source and not self.has_seen_a_tree:
            raise MaskOptionError(
                "The environment gives a flat mask, which the options of action trees would discard. "
                "Leave out action_tree, allow_nop and actions_per_step."
            )

    def read(self, obs: Any) -> tuple[np.ndarray | None, Any]:
        """The `[env, logit]` mask and each environment's tree, for acting on the latest `obs`. At most one is given."""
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
            raise MaskError(f"{self._source} has no {self._name!r}, though that of the first reset had")
        try:
            return self._finder.checked(raw, envs.live()), None
        except MaskError as error:
            raise MaskError(f"{error} (it is read from {self._name!r} in the environment's {self._source})") from None

    def note_end(self, t: int, index: int, obs: Any, info: Any, is_current: bool) -> None:
        """An `OnEnd` that keeps the mask of an episode's last observation, which a target at a time limit must obey."""
        if self._source == "attribute":
            raw = self._envs.action_masks()[index] if is_current else None
        else:
            raw = value_at(obs if self._source == "obs" else info, self._name)
        self._last_masks.append((t, index, self._finder.last(raw)))

    def with_last_masks(self, masks: np.ndarray) -> np.ndarray:
        """The `[time, env]` masks after each step, with those that `note_end` kept in place of the resets' masks."""
        for t, index, mask in self._last_masks:
            masks[t, index] = True if mask is None else mask
        self._last_masks = []
        return masks

    def refuse_doubtful(self, obs: Any) -> None:
        """After the first reset: raise if no mask was found, but the environments have something that may be one."""
        if self._source is not None or not self._finder.has_doubts:
            return
        raw, info = self._envs.latest(0)
        declared = dict.fromkeys(self._envs.apply(_observation_keys)[0], True)
        if found := find_mask(self._finder.keys, raw, declared):
            raise MaskOptionError(
                f"The environment's observation has the action mask {found[1]!r}, but it does not reach the policy. "
                "It must be in observation_space and in any observation_keys, and no wrapper may flatten or "
                "drop it. To train without it, set the policy's mask_key to false."
            )
        self._finder.refuse_doubtful(obs=row_of(obs, 0), info=info)
        self._refuse_doubtful_attributes(DOUBTFUL_ATTRIBUTES)

    def _refuse_doubtful_attributes(self, names: tuple[str, ...]) -> None:
        """A plain list of all the actions may be a constant table, so it is only watched until it leaves one out."""
        watched = set()
        for values in self._envs.apply(partial(numeric_attributes, names=names)):
            for name, (value, is_computed) in values.items():
                if (allowed := self._finder.interpret(value)) is None:
                    continue
                lists_all = allowed.all() or repr(value) == repr(list(range(len(allowed))))  # [0, 1] may be a mask too
                if is_computed or not lists_all:
                    raise doubtful_mask_error(f"The environment's {name}", name)
                watched.add(name)
        self._watched_attributes = tuple(sorted(watched))

    def refuse_latecomers(self) -> None:
        """After a step: raise if it gave a mask although the reset did not, because that mask would be ignored."""
        if self._source is not None:
            return
        for key in (*self._finder.keys, TREE_KEY):
            if self._envs.info(key) is not None:
                fix = ", or set action_tree" if key == TREE_KEY else ""
                raise MaskError(f"step() gives info[{key!r}] but reset() does not; return it from both{fix}")
        if self._finder.has_doubts and not self._has_stepped:
            self._has_stepped = True
            if name := mask_attribute_of(self._envs, self._finder):
                raise MaskError(f"step() sets self.{name} but reset() does not; set it in both")
            self._finder.refuse_doubtful(info=self._envs.latest(0)[1])
            self._watched_attributes = DOUBTFUL_ATTRIBUTES
        if self._watched_attributes:
            self._refuse_doubtful_attributes(self._watched_attributes)


def _observation_keys(env: Any) -> list[Any]:
    """The keys of the observation space at every layer, some of which a wrapper may have flattened or dropped."""
    stack = layers(env)
    if isinstance(stack[-1], gym.vector.SyncVectorEnv):
        stack += layers(stack[-1].envs[0])
    spaces = [getattr(layer, "observation_space", None) for layer in stack]
    return [key for space in spaces if isinstance(space, gym.spaces.Dict) for key in space.spaces]
