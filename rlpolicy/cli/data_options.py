"""Which DataModule a run of `fit` has, and those of its options that the parser must hand on as they are."""

from typing import Any

from rlpolicy.cli.schemas import schema_from
from rlpolicy.data.offline.module import OfflineDataModule
from rlpolicy.data.replay import ReplayDataModule
from rlpolicy.data.rollout import RolloutDataModule
from rlpolicy.errors import ConfigError

_ENV_OPTIONS = {
    "env": "A Gymnasium or PettingZoo id, or your own class as my_envs:Name or my_envs.py:Name. Short: --env.",
    "env_kwargs": "Arguments of the environment: --data.env_kwargs.NAME VALUE, or all as '{NAME: VALUE}'.",
    "wrappers": "Names in gymnasium.wrappers or import paths, alone or with arguments, applied in order: "
    "'[FlattenObservation, {TimeLimit: {max_episode_steps: 200}}]'.",
    "episode_metrics": "Keys of info or of the observation to log for each episode: '[battle_won]' for the last "
    "value, or '{cost: sum, kpi.fill_rate: mean}'.",
}
_ONLINE_OPTIONS = {"curriculum": "Attributes of the environment with schedules: '{noise: [[0, 0.1], [50%, 0.5]]}'."}
_FILE_OPTIONS = {
    "path": "Recorded episodes: a file, a folder, a glob or a list of those. The environment is then optional.",
    "schema": "The files' own names of the columns: a YAML file, or '{obs: [price, stock], rewards: profit}'.",
    "observation_space": "In place of the environment's, the files' or an inferred one: '{type: Box, shape: [4]}'.",
    "action_space": "Likewise: '{type: Discrete, n: 3}' or '{type: Box, low: -2, high: 2, shape: [1]}'.",
    "prelearner": "Your own subclass of rlpolicy.PreLearner, as module:Name.",
}


def data_class(learns_from: str | None, data: dict[str, Any]) -> Any:
    """That of files if some are given, and otherwise the one that the model declares."""
    if learns_from == "offline" or data.get("path") is not None:
        if learns_from == "rollout":
            raise ConfigError(
                "This model learns in an environment, not from data.path. Choose --model BC, MARWIL, IQL or CQL."
            )
        return OfflineDataModule
    return ReplayDataModule if learns_from == "replay" else RolloutDataModule


def untyped_options(cls: type) -> dict[str, str]:
    """With their help. Typed, the parser would import or open what they name."""
    return _FILE_OPTIONS | _ENV_OPTIONS if cls is OfflineDataModule else _ENV_OPTIONS | _ONLINE_OPTIONS


def checked_options(options: dict[str, Any]) -> dict[str, Any]:
    """The values of `untyped_options`, with a schema's file read. The one that a run needs must be there."""
    if "path" not in options:
        if options["env"] is None:
            raise ConfigError("Which environment? Add --env CartPole-v1, say, or --config ppo/cartpole.")
        return options
    if options["path"] is None:
        raise ConfigError("Which data? This model learns from recorded episodes. Add --data.path logs/, say.")
    paths = options["path"]
    paths = [str(path) for path in paths] if isinstance(paths, list) else str(paths)  # a folder may be named 2024
    return options | {"path": paths, "schema": schema_from(options["schema"])}
