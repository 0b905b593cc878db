"""Looking through wrappers: for the real environment, and for those that change what a policy sees or does."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

import gymnasium as gym

from rlpolicy.errors import ConfigError, did_you_mean

# Gymnasium's own wrappers that leave observations and actions as they are.
_HARMLESS = {
    *("Autoreset", "DictInfoToList", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "TimeLimit"),
    *("ClipReward", "NormalizeReward", "TransformReward", "HumanRendering", "RecordVideo", "RenderCollection"),
}
_PASS_THROUGH = (gym.Wrapper, gym.RewardWrapper, gym.vector.VectorWrapper, gym.vector.VectorRewardWrapper)
_MISSING = object()


def layers(env: Any) -> list[Any]:
    """The wrappers of a Gymnasium or PettingZoo environment from the outside in, and last the real one."""
    found, real = [], getattr(env, "unwrapped", env)
    while env is not None and env is not real:
        found.append(env)
        env = vars(env).get("env", vars(env).get("aec_env"))
    return [*found, real]


def _may_change(wrapper: Any) -> bool:
    kind = type(wrapper)
    package = kind.__module__.partition(".")[0]
    if package == "pettingzoo" or (package == "gymnasium" and kind.__name__ in _HARMLESS):
        return False
    owners = [next(base for base in kind.__mro__ if name in vars(base)) for name in ("reset", "step")]
    return not all(owner in _PASS_THROUGH for owner in owners)


def changing_wrappers(env: Any) -> list[str]:
    """The names of the wrappers that change observations or actions, or may, from the inside out."""
    *wrappers, real = layers(env)
    inner = changing_wrappers(real.envs[0]) if isinstance(real, gym.vector.SyncVectorEnv) else []
    return inner + [type(wrapper).__name__ for wrapper in reversed(wrappers) if _may_change(wrapper)]


def saved_changing_wrappers(section: Mapping[str, Any]) -> list[str]:
    """`changing_wrappers` from a checkpoint. Where it has none, they are judged by their names in `wrappers`."""
    if "outside_wrappers" in section:
        return [str(name) for name in section["outside_wrappers"]]
    entries = section.get("data", {}).get("init_args", {}).get("wrappers") or ()
    names = [str(e.get("class_path", next(iter(e), "")) if isinstance(e, Mapping) else e) for e in entries]
    return [name for name in names if name.removeprefix("gymnasium.wrappers.") not in _HARMLESS]


def stacked_frames(env: Any, seen: gym.Space[Any]) -> int:
    """How many frames a `FrameStackObservation` stacks, if it has the last word on the observations `seen`; else 1."""
    while isinstance(env, gym.Wrapper) and not isinstance(env, gym.ObservationWrapper):
        if isinstance(env, gym.wrappers.FrameStackObservation):
            is_plain = env.padding_type == "reset" and isinstance(env.observation_space, gym.spaces.Box)
            return env.stack_size if is_plain and env.observation_space == seen else 1
        env = env.env
    return 1


def copied(value: Any) -> Any:
    """Fresh lists and dicts, so that environments which change their arguments do not change each other."""
    if type(value) in (list, dict):
        value = copy.copy(value)
        for key in range(len(value)) if isinstance(value, list) else value:
            value[key] = copied(value[key])
    return value


class _Remote:
    """Stands for all the environments of an `AsyncVectorEnv`, whose workers look through the wrappers."""

    def __init__(self, env: Any) -> None:
        self.env = env


class Member:
    """An attribute or a method of some environments, in whichever layer of each has it.

    An attribute is looked for from the real environment outward. A method is looked for from the outside in,
    because a wrapper that defines one usually passes the call on.
    """

    def __init__(self, envs: list[Any], name: str) -> None:
        if not (isinstance(name, str) and name.isidentifier()) or name.startswith("__"):
            raise ConfigError(f"{name!r:.80} cannot be the name of an environment's attribute or method.")
        self.name = name
        self._owners = [owner for env in envs for owner in self._find(env)]

    def _find(self, env: Any) -> list[Any]:
        stack = layers(env)
        real = stack[-1]
        # Not `hasattr`: PettingZoo's wrappers pass reading on, but would keep what is set to themselves.
        having = [layer for layer in stack if inspect.getattr_static(layer, self.name, _MISSING) is not _MISSING]
        if isinstance(real, gym.vector.AsyncVectorEnv) and all(real.call("has_wrapper_attr", self.name)):
            return [_Remote(real)]
        if isinstance(real, gym.vector.SyncVectorEnv) and (not having or real.envs[0].has_wrapper_attr(self.name)):
            return [owner for each in real.envs for owner in self._find(each)]
        if not having:
            known = [name for layer in stack for name in dir(layer) if not name.startswith("_")]
            raise ConfigError(
                f"Neither {type(real).__name__} nor its wrappers have {self.name!r}.{did_you_mean(self.name, known)} "
                "It must exist once __init__ has run."
            )
        return [having[0] if inspect.isroutine(inspect.getattr_static(having[-1], self.name)) else having[-1]]

    def get(self) -> list[Any]:
        """Each environment's value."""
        if isinstance(remote := self._owners[0], _Remote):
            return list(remote.env.call("get_wrapper_attr", self.name))
        return [getattr(owner, self.name) for owner in self._owners]

    def set(self, value: Any) -> None:
        """Give every environment this value. A method is never replaced."""
        if inspect.isroutine(self.get()[0]):
            raise ConfigError(f"{self.name} is a method of the environment. Use data.call({self.name!r}, ...).")
        for owner in self._owners:
            if isinstance(owner, _Remote):
                owner.env.set_attr(self.name, [value] * owner.env.num_envs)
                continue
            try:
                setattr(owner, self.name, copied(value))
            except AttributeError as error:
                raise ConfigError(f"{type(owner).__name__}.{self.name} cannot be set: {error}.") from error

    def call(self, *args: Any, **kwargs: Any) -> list[Any]:
        """What each environment's method returns."""
        if self.name in ("reset", "step", "close"):
            raise ConfigError(f"Calling {self.name} would disturb the episodes that are being collected.")
        if isinstance(remote := self._owners[0], _Remote):
            return list(remote.env.call(self.name, *args, **kwargs))
        methods = self.get()
        if not callable(methods[0]):
            raise ConfigError(f"{self.name} is not a method of the environment. Use data.set_attr or data.get_attr.")
        return [method(*copied(list(args)), **copied(kwargs)) for method in methods]
