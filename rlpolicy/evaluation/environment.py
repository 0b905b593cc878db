"""Where a player is evaluated: behind the wrappers of its training, and never in the training's own environment."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym

from rlpolicy.envs.factory import EnvFactory
from rlpolicy.envs.group import Group
from rlpolicy.envs.training_wrappers import TrainingWrappers, refuse_missing_wrappers
from rlpolicy.errors import ConfigError
from rlpolicy.policy.policy import Policy


def training_wrappers(player: Policy) -> TrainingWrappers | None:
    """Those of a policy, or of a `MultiAgent`'s learners. A player that was never trained has none."""
    return next(filter(None, (policy.training_wrappers for policy in player.current_learners().values())), None)


def wrappers_for(player: Policy, bare: EnvFactory) -> list[dict[str, Any]]:
    """What `wrappers=None` stands for."""
    known = training_wrappers(player)
    return [] if known is None else known.for_env(bare)


def check_wrappers(player: Policy, recipe: EnvFactory, envs: Group, who: str = "policy") -> None:
    """Refuse environments that lack what the player was trained behind. It is for when the user named no wrappers."""
    for policy in player.current_learners().values():
        refuse_missing_wrappers(policy.outside_wrappers, envs.built()[0], who)
    if (known := training_wrappers(player)) is not None:
        known.refuse_if_unsure(recipe, envs.built()[0])


def envs_in_training(data: Any) -> list[Any]:
    """The environments that a DataModule has open in this process."""
    envs = getattr(data, "_envs", None)
    return [] if envs is None or data.vectorization == "workers" else envs.built()


def refuse_training_env(envs: Sequence[Any], data: Any) -> None:
    """Playing in one of the DataModule's own environments would break its episodes, and then close it."""
    if _identities(envs) & _identities(envs_in_training(data)):
        raise ConfigError(
            "An evaluation needs a second environment, but this is the very one that is being trained in. Give an id, "
            "a class or a callable that builds a new one each time, as env or as eval_env."
        )


def _identities(envs: Sequence[Any]) -> set[int]:
    real = [getattr(env, "unwrapped", env) for env in envs]
    copies = [_identities(env.envs) for env in real if isinstance(env, gym.vector.SyncVectorEnv)]
    return set(map(id, real)).union(*copies)
