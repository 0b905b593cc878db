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
from rlpolicy.envs.partial import KeepFeatures
from rlpolicy.envs.wrappers import changing_wrappers, layers
from rlpolicy.errors import ConfigError

_OBSERVING_WRAPPERS = ("RecordVideo", "HumanRendering", "RenderCollection", "RecordEpisodeStatistics")
_ADVICE = "Give them as wrappers= (--data.wrappers), or give [] to play in the environment as it is."


def _last_name(path: str) -> str:
    return re.split("[.:]", path)[-1]


def _source_name(factory: EnvFactory) -> str:
    """The environment's name; empty where two different ones could share it, as lambdas do."""
    source = factory.source
    if factory.is_instance:
        is_named = len(layers(source)) == 1
    elif isinstance(source, FunctionType):
        is_named = factory.name != "<lambda>"
    else:
        is_named = factory.name != type(source).__name__
    return _last_name(factory.name) if is_named else ""


@dataclass(frozen=True)
class TrainingWrappers:
    """The wrappers of a policy's training environment.

    Attributes:
        env: The name of the environment that they were put around, or empty.
        wrappers: Each one's name and arguments. The arguments are `None` if it cannot be built from its name.
    """

    env: str
    wrappers: list[tuple[str, dict[str, Any] | None]]

    @classmethod
    def of(cls, factory: EnvFactory, sees_rewards: bool) -> "TrainingWrappers":
        """The factory's wrappers that affect a score. Reward wrappers do so only if the policy `sees_rewards`."""
        entries: list[tuple[str, dict[str, Any] | None]] = []
        for wrapper, kwargs in factory.wrappers:
            if isinstance(wrapper, partial) and not wrapper.args:
                kwargs, wrapper = wrapper.keywords | kwargs, wrapper.func
            name, plain = getattr(wrapper, "__name__", type(wrapper).__name__), None
            if isinstance(wrapper, type) and issubclass(wrapper, gym.RewardWrapper) and not sees_rewards:
                continue
            if wrapper is KeepFeatures or wrapper is vars(gym.wrappers).get(name):
                name = f"{wrapper.__module__}.{name}" if wrapper is KeepFeatures else name
                with suppress(TypeError):
                    plain = hidden(to_plain(kwargs))
            if name not in _OBSERVING_WRAPPERS:
                entries.append((name, plain))
        return cls(_source_name(factory), entries)

    @classmethod
    def from_checkpoint(cls, section: Mapping[str, Any]) -> "TrainingWrappers | None":
        """Those in a policy's section of a checkpoint. An old one may hold credentials, which are hidden."""
        if (saved := section.get("training_wrappers")) is None:
            return None
        entries = [(str(name), None if kwargs is None else hidden(dict(kwargs))) for name, kwargs in saved["wrappers"]]
        return cls(str(saved["env"]), entries)

    def for_env(self, factory: EnvFactory) -> list[dict[str, Any]]:
        """The `wrappers` to play with: these in the environment that they were put around, and none in another."""
        if not self.env or self.env != _source_name(factory):
            return []
        for name, kwargs in self.wrappers:
            if kwargs is None or _last_name(name) in _OBSERVING_WRAPPERS or not are_known_wrappers([name]):
                raise self._refusal("which cannot all be built from their names")
        return [{name: kwargs} for name, kwargs in self.wrappers]

    def refuse_if_unsure(self, factory: EnvFactory, env: Any) -> None:
        """Raise if `env` lacks these wrappers, and has no name that tells whether it is the training environment."""
        if not factory.is_instance and not (self.env and _source_name(factory)):
            for name, kwargs in self.wrappers:
                found = [layer for layer in layers(env) if type(layer).__name__ == _last_name(name)]
                limit = (kwargs or {}).get("max_episode_steps")
                if not any(limit in (None, vars(layer).get("_max_episode_steps")) for layer in found):
                    raise self._refusal("which this environment lacks")

    def _refusal(self, reason: str) -> ConfigError:
        names = ", ".join(name for name, _ in self.wrappers)
        return ConfigError(f"The policy was trained behind the wrappers {names!r:.200}, {reason}. {_ADVICE}")


def time_limits(wrappers: Iterable[Any]) -> list[dict[str, Any]]:
    """The arguments of each `TimeLimit` among wrappers that are given by name."""
    return [kwargs for name, kwargs in map(wrapper_entry, wrappers) if _last_name(name) == "TimeLimit"]


def refuse_missing_wrappers(needed: Iterable[str], env: Any, who: str = "policy", advice: str = _ADVICE) -> None:
    """Raise unless the built `env` has the wrappers that changed observations or actions in training."""
    if missing := Counter(map(_last_name, needed)) - Counter(changing_wrappers(env)):
        raise ConfigError(
            f"The {who} was trained behind the wrappers {', '.join(missing)!r:.200}, which may change observations "
            f"or actions, and which this environment lacks. {advice}"
        )
