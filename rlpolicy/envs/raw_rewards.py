"""Wrappers that would make a reported number wrong."""

from typing import Any

import gymnasium as gym
from gymnasium.wrappers import vector

from rlpolicy.envs.layers import layers
from rlpolicy.errors import ConfigError

_CHANGE_REWARDS = (
    gym.RewardWrapper,
    gym.wrappers.NormalizeReward,
    gym.vector.VectorRewardWrapper,
    vector.NormalizeReward,
)
_KEEP_STATISTICS = (gym.wrappers.NormalizeObservation, vector.NormalizeObservation)


def refuse_outside_normalizers(env: Any) -> None:
    """Their statistics are not saved with the policy, so every later evaluation would be silently wrong."""
    copies = env.unwrapped.envs if isinstance(env.unwrapped, gym.vector.SyncVectorEnv) else []
    if any(isinstance(layer, _KEEP_STATISTICS) for each in (env, *copies) for layer in layers(each)):
        raise ConfigError(
            "The wrapper NormalizeObservation keeps statistics that a checkpoint would lose. Remove it: "
            "the policy normalises observations itself (normalize_observations)."
        )


class RewardTap:
    """Sums the rewards beneath an environment's reward wrappers, which are the ones to report."""

    def __init__(self, beneath: Any) -> None:
        self._step, self._total = beneath.step, 0.0
        beneath.step = self

    def __call__(self, action: Any) -> Any:
        result = self._step(action)
        self._total = self._total + result[1]
        return result

    def take(self) -> Any:
        """The sum since the last call."""
        total, self._total = self._total, 0.0
        return total


def tap_rewards(env: Any) -> RewardTap | None:
    """A tap beneath the innermost reward wrapper, if there is one."""
    wrappers = [layer for layer in layers(env) if isinstance(layer, _CHANGE_REWARDS)]
    if not wrappers:
        return None
    beneath = wrappers[-1].env
    return beneath.step if isinstance(beneath.step, RewardTap) else RewardTap(beneath)
