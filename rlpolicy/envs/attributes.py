"""Attributes and methods of an environment, found through its wrappers. These functions run in its own process."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from rlpolicy.envs.wrappers import layers
from rlpolicy.errors import ConfigError, did_you_mean

_MISSING = object()


def copy_containers(value: Any) -> Any:
    """`value` with new lists and dicts, so that environments which change their arguments do not affect each other."""
    if type(value) is list:
        return [copy_containers(item) for item in value]
    if type(value) is dict:
        return {key: copy_containers(item) for key, item in value.items()}
    return value


def _layers_with(env: Any, name: str) -> list[Any]:
    # Not `hasattr`: some wrappers forward reads but not writes, and it would hide a property's own error.
    return [layer for layer in layers(env) if inspect.getattr_static(layer, name, _MISSING) is not _MISSING]


def layer_attribute(env: Any, name: str) -> Any:
    """The value that the outermost layer with this attribute has; `None` if none has it."""
    if inspect.getattr_static(env, name, _MISSING) is not _MISSING:
        return getattr(env, name)
    having = _layers_with(env, name)
    return getattr(having[0] if having else env, name, None)


def _async_env_with(env: Any, name: str) -> AsyncVectorEnv | None:
    real = getattr(env, "unwrapped", env)
    return real if isinstance(real, AsyncVectorEnv) and all(real.call("has_wrapper_attr", name)) else None


def _owners(env: Any, name: str) -> list[Any]:
    """The layer that has `name`; for a `SyncVectorEnv`, that of each copy.

    An attribute is taken from the innermost layer that has it. A method is taken from the outermost, because a
    wrapper that defines one usually forwards the call.
    """
    stack, having = layers(env), _layers_with(env, name)
    real = stack[-1]
    if isinstance(real, SyncVectorEnv) and (not having or real.envs[0].has_wrapper_attr(name)):
        return [owner for each in real.envs for owner in _owners(each, name)]
    if not having:
        known = [known for layer in stack for known in dir(layer) if not known.startswith("_")]
        raise ConfigError(
            f"Neither {type(real).__name__} nor its wrappers have {name!r}.{did_you_mean(name, known)} "
            "It must exist once __init__ has run."
        )
    return [having[0] if inspect.isroutine(inspect.getattr_static(having[-1], name)) else having[-1]]


def get_attribute(env: Any, name: str) -> list[Any]:
    """The attribute's value; for a vector environment with copies, that of each."""
    if (remote := _async_env_with(env, name)) is not None:
        return list(remote.call("get_wrapper_attr", name))
    return [getattr(owner, name) for owner in _owners(env, name)]


def has_method(env: Any, name: str) -> bool:
    """Whether `name` is a method."""
    return any(map(inspect.isroutine, get_attribute(env, name)))


def set_attribute(env: Any, name: str, value: Any) -> None:
    """Set an attribute that exists."""
    if (remote := _async_env_with(env, name)) is not None:
        remote.set_attr(name, [value] * remote.num_envs)
        return
    for owner in _owners(env, name):
        try:
            setattr(owner, name, copy_containers(value))
        except AttributeError as error:
            raise ConfigError(f"{type(owner).__name__}.{name} cannot be set: {error}.") from error


def call_method(env: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The method's result; for a vector environment with copies, that of each."""
    if (remote := _async_env_with(env, name)) is not None:
        return list(remote.call(name, *args, **kwargs))
    methods = get_attribute(env, name)
    if not callable(methods[0]):
        raise ConfigError(f"{name} is not a method of the environment. Use data.set_attr or data.get_attr.")
    return [method(*copy_containers(list(args)), **copy_containers(kwargs)) for method in methods]


def _accepts(function: Callable[..., Any], *arguments: Any) -> bool:
    """Whether it takes these arguments. One without a signature is assumed to."""
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    except ValueError:
        pass
    return True


def _unless_setting(value: Any) -> Any:
    """A single number, flag or text is a setting, as in `action_mask=True`, and not a mask."""
    return None if isinstance(value, bool | int | float | str) else value


class MaskAttribute:
    """An attribute, property or method under which an environment may give its action mask.

    Attributes:
        exists: Whether the environment has it at all.
    """

    def __init__(self, env: Any, name: str) -> None:
        real = getattr(env, "unwrapped", env)
        self.name, self._is_vector = name, isinstance(env, gym.vector.VectorEnv)
        owners = _layers_with(env, name) or ([real] if hasattr(real, name) else [])
        self._owner = owners[0] if owners else None
        self._copies: Any = None
        if self._owner is None and isinstance(real, SyncVectorEnv | AsyncVectorEnv):
            self._copies = real if all(real.call("has_wrapper_attr", name)) else None
        self.exists = self._owner is not None or self._copies is not None
        self._signature: tuple[bool, bool] | None = None

    def read(self) -> Any:
        """Its value, or the method's result; for a vector environment, that of every copy."""
        if self._owner is None:
            return None if self._copies is None else list(self._copies.call(self.name))
        value = getattr(self._owner, self.name)
        return value() if callable(value) else value

    def read_first(self) -> Any:
        """`read` for one copy; `None` if there is nothing, or only a setting."""
        value = self.read()
        if self._is_vector and hasattr(value, "__len__") and not isinstance(value, str | Mapping):
            value = value[0] if len(value) else None
        return _unless_setting(value)

    def read_for(self, agent: Any) -> Any:
        """A PettingZoo agent's mask: from a method that may take the agent, a dict by agent, or one mask for all."""
        value = getattr(self._owner, self.name)
        if callable(value):
            if self._signature is None:
                self._signature = _accepts(value, agent), _accepts(value)
            takes_agent, takes_nothing = self._signature
            if not (takes_agent or takes_nothing):  # the environment's own helper, whose result it passes on itself
                return None
            value = value(agent) if takes_agent else value()
        return value.get(agent) if isinstance(value, Mapping) else _unless_setting(value)

    def needs_arguments(self) -> bool:
        """Whether it is a method that `read` cannot call."""
        value = None if self._owner is None else getattr(self._owner, self.name)
        return callable(value) and not _accepts(value)

    def is_computed(self) -> bool:
        """Whether it is a method or a property of a class."""
        member = getattr(type(self._owner), self.name, None)
        return callable(member) or isinstance(member, property)


def find_mask_attribute(env: Any, names: Sequence[str]) -> str | None:
    """The first of the names under which a Gymnasium environment now gives something."""
    for name in names:
        attribute = MaskAttribute(env, name)
        if attribute.needs_arguments():
            raise ConfigError(
                f"The environment's {name}() needs arguments, so it cannot be asked for the action mask. Put the mask "
                "in info['action_mask'], or if it is not a mask, set the policy's mask_key to false."
            )
        if attribute.read_first() is not None:
            return name
    return None


def numeric_attributes(env: Any, names: Sequence[str]) -> dict[str, tuple[list[Any], bool]]:
    """The numbers that the environment gives under each of the names, and whether a method or a property gave them."""
    found = {}
    for name in names:
        try:
            attribute = MaskAttribute(env, name)
            numbers = np.array(list(attribute.read_first()))
        except Exception:  # it is missing or means something else, which is no reason to stop a run
            continue
        if numbers.dtype.kind in "biuf":
            found[name] = numbers.tolist(), attribute.is_computed()
    return found
