"""Reaching an attribute or a method of environments, through their wrappers and in whichever process they are."""

import inspect
from functools import partial
from typing import Any

import gymnasium as gym

from rlpolicy.envs.group import Group
from rlpolicy.envs.layers import fresh_containers, layers
from rlpolicy.errors import ConfigError, did_you_mean

_MISSING = object()


class Member:
    """An attribute or a method of some environments, in whichever layer of each has it.

    An attribute is looked for from the real environment outward. A method is looked for from the outside in,
    because a wrapper that defines one usually passes the call on.
    """

    def __init__(self, envs: Group, name: str) -> None:
        if not (isinstance(name, str) and name.isidentifier()) or name.startswith("__"):
            raise ConfigError(f"{name!r:.80} cannot be the name of an environment's attribute or method.")
        self._envs, self.name = envs, name

    def _each(self, function: Any, **arguments: Any) -> list[Any]:
        return [
            value for values in self._envs.apply(partial(function, name=self.name, **arguments)) for value in values
        ]

    def is_method(self) -> bool:
        """Whether it is a method."""
        return any(self._each(_are_methods))

    def get(self) -> list[Any]:
        """Each environment's value."""
        return self._each(get_of)

    def set(self, value: Any) -> None:
        """Give every environment this value. A method is never replaced."""
        if self.is_method():
            raise ConfigError(f"{self.name} is a method of the environment. Use data.call({self.name!r}, ...).")
        self._each(set_in, value=value)

    def call(self, *args: Any, **kwargs: Any) -> list[Any]:
        """What each environment's method returns."""
        if self.name in ("reset", "step", "close"):
            raise ConfigError(f"Calling {self.name} would disturb the episodes that are being collected.")
        return self._each(_call, args=args, kwargs=kwargs)


class _Remote:
    """Stands for all the environments of an `AsyncVectorEnv`, whose workers look through the wrappers."""

    def __init__(self, env: Any) -> None:
        self.env = env


def _owners(env: Any, name: str) -> list[Any]:
    stack = layers(env)
    real = stack[-1]
    # Not `hasattr`: PettingZoo's wrappers pass reading on, but would keep what is set to themselves.
    having = [layer for layer in stack if inspect.getattr_static(layer, name, _MISSING) is not _MISSING]
    if isinstance(real, gym.vector.AsyncVectorEnv) and all(real.call("has_wrapper_attr", name)):
        return [_Remote(real)]
    if isinstance(real, gym.vector.SyncVectorEnv) and (not having or real.envs[0].has_wrapper_attr(name)):
        return [owner for each in real.envs for owner in _owners(each, name)]
    if not having:
        known = [known for layer in stack for known in dir(layer) if not known.startswith("_")]
        raise ConfigError(
            f"Neither {type(real).__name__} nor its wrappers have {name!r}.{did_you_mean(name, known)} "
            "It must exist once __init__ has run."
        )
    return [having[0] if inspect.isroutine(inspect.getattr_static(having[-1], name)) else having[-1]]


def get_of(env: Any, name: str) -> list[Any]:
    """`Member.get` for one built environment, in its own process."""
    owners = _owners(env, name)
    if isinstance(owners[0], _Remote):
        return list(owners[0].env.call("get_wrapper_attr", name))
    return [getattr(owner, name) for owner in owners]


def _are_methods(env: Any, name: str) -> list[bool]:
    return [inspect.isroutine(value) for value in get_of(env, name)]


def set_in(env: Any, name: str, value: Any) -> list[Any]:
    """Likewise `Member.set`."""
    for owner in _owners(env, name):
        if isinstance(owner, _Remote):
            owner.env.set_attr(name, [value] * owner.env.num_envs)
            continue
        try:
            setattr(owner, name, fresh_containers(value))
        except AttributeError as error:
            raise ConfigError(f"{type(owner).__name__}.{name} cannot be set: {error}.") from error
    return []


def _call(env: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    if isinstance(remote := _owners(env, name)[0], _Remote):
        return list(remote.env.call(name, *args, **kwargs))
    methods = get_of(env, name)
    if not callable(methods[0]):
        raise ConfigError(f"{name} is not a method of the environment. Use data.set_attr or data.get_attr.")
    return [method(*fresh_containers(list(args)), **fresh_containers(kwargs)) for method in methods]
