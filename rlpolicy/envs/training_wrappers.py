"""The `wrappers` that a policy was trained behind, as plain data, so that an evaluation can have them too."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

import gymnasium as gym

from rlpolicy.arguments import to_plain
from rlpolicy.credentials import hidden
from rlpolicy.envs.factory import EnvFactory, are_known_wrappers, wrapper_entry
from rlpolicy.envs.layers import changing_wrappers, layers
from rlpolicy.envs.partial import KeepFeatures
from rlpolicy.errors import ConfigError

_ONLY_WATCH = ("RecordVideo", "HumanRendering", "RenderCollection", "RecordEpisodeStatistics")
_ASK = "Give them as wrappers= (--data.wrappers), or give [] to play in the environment as it is."


def _last_name(path: str) -> str:
    return re.split("[.:]", path)[-1]


def _source_name(recipe: EnvFactory) -> str:
    """The environment's name; empty where two different ones could share it, as lambdas do."""
    source = recipe.source
    if recipe.is_instance:
        is_named = len(layers(source)) == 1
    elif isinstance(source, FunctionType):
        is_named = recipe.name != "<lambda>"
    else:
        is_named = recipe.name != type(source).__name__
    return _last_name(recipe.name) if is_named else ""


@dataclass(frozen=True)
class TrainingWrappers:
    """
    Attributes:
        env: The name of the environment that they were put around, or empty.
        wrappers: Each one's name and arguments. The arguments are `None` if it cannot be built from its name.
    """

    env: str
    wrappers: list[tuple[str, dict[str, Any] | None]]

    @classmethod
    def of(cls, recipe: EnvFactory, sees_rewards: bool) -> "TrainingWrappers":
        """Those that bear on a score. Returns are taken from beneath reward wrappers."""
        entries: list[tuple[str, dict[str, Any] | None]] = []
        for wrapper, kwargs in recipe.wrappers:
            if isinstance(wrapper, partial) and not wrapper.args:
                kwargs, wrapper = wrapper.keywords | kwargs, wrapper.func
            name, plain = getattr(wrapper, "__name__", type(wrapper).__name__), None
            if isinstance(wrapper, type) and issubclass(wrapper, gym.RewardWrapper) and not sees_rewards:
                continue
            if wrapper is KeepFeatures or wrapper is vars(gym.wrappers).get(name):
                name = f"{wrapper.__module__}.{name}" if wrapper is KeepFeatures else name
                with suppress(TypeError):
                    plain = hidden(to_plain(kwargs))
            if name not in _ONLY_WATCH:
                entries.append((name, plain))
        return cls(_source_name(recipe), entries)

    @classmethod
    def from_checkpoint(cls, section: Mapping[str, Any]) -> "TrainingWrappers | None":
        """A policy's record of them; or where it has none, what the DataModule's saved arguments say."""
        if (saved := section.get("training_wrappers")) is not None:
            entries = [(str(name), None if kwargs is None else dict(kwargs)) for name, kwargs in saved["wrappers"]]
            return cls(str(saved["env"]), entries)
        data = section.get("data")
        if not (isinstance(data, dict) and isinstance(arguments := data.get("init_args"), dict)):
            return None
        env = _last_name(arguments["env"]) if isinstance(arguments.get("env"), str) else ""
        if "wrappers" not in data.get("unsaved", ()):
            with suppress(ConfigError, TypeError):
                named = map(wrapper_entry, arguments.get("wrappers") or ())
                return cls(env, [(name, kwargs) for name, kwargs in named if _last_name(name) not in _ONLY_WATCH])
        return cls(env, [("that its checkpoint could not hold", None)])

    def for_env(self, recipe: EnvFactory) -> list[dict[str, Any]]:
        """The `wrappers` to play with: these in the environment that they were put around, and none in another."""
        if not self.env or self.env != _source_name(recipe):
            return []
        for name, kwargs in self.wrappers:
            if kwargs is None or _last_name(name) in _ONLY_WATCH or not are_known_wrappers([name]):
                raise self._refusal("which cannot all be built from their names")
        return [{name: kwargs} for name, kwargs in self.wrappers]

    def refuse_if_unsure(self, recipe: EnvFactory, env: Any) -> None:
        """A lambda may be the one of training, which needs these, or may bring its own."""
        if not recipe.is_instance and not (self.env and _source_name(recipe)):
            for name, kwargs in self.wrappers:
                found = [layer for layer in layers(env) if type(layer).__name__ == _last_name(name)]
                limit = (kwargs or {}).get("max_episode_steps")
                if not any(limit in (None, vars(layer).get("_max_episode_steps")) for layer in found):
                    raise self._refusal("which this environment lacks")

    def _refusal(self, reason: str) -> ConfigError:
        names = ", ".join(name for name, _ in self.wrappers)
        return ConfigError(f"The policy was trained behind the wrappers {names!r:.200}, {reason}. {_ASK}")


def time_limits(wrappers: Iterable[Any]) -> list[dict[str, Any]]:
    """The arguments of each `TimeLimit` among wrappers that are given by name."""
    return [kwargs for name, kwargs in map(wrapper_entry, wrappers) if _last_name(name) == "TimeLimit"]


def refuse_missing_wrappers(needed: Iterable[str], env: Any, who: str = "policy", advice: str = _ASK) -> None:
    """Stop unless the built `env` has the wrappers that changed observations or actions in training."""
    if missing := Counter(map(_last_name, needed)) - Counter(changing_wrappers(env)):
        raise ConfigError(
            f"The {who} was trained behind the wrappers {', '.join(missing)!r:.200}, which may change observations "
            f"or actions, and which this environment lacks. {advice}"
        )
