"""Checks of constructor arguments, and their plain-data form for checkpoints."""

import inspect
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from numbers import Real
from typing import Any, Self

import numpy as np

from rlpolicy.credentials import hidden
from rlpolicy.errors import ConfigError, did_you_mean
from rlpolicy.option_names import option_hint

SPACE_ARGUMENTS = ("observation_space", "action_space")
_SB3_POLICY = r"(Mlp|Cnn|MultiInput)(Lstm)?Policy"


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """`value` as a finite float in `[low, high]`."""
    if isinstance(value, bool) or not isinstance(value, Real) or not -1e300 < value < 1e300:  # type: ignore[operator]
        raise ConfigError(f"{name} must be a finite number, but it is {value!r}.")
    if not low <= float(value) <= high:
        limits = f"at least {low:,.12g}" if high == math.inf else f"between {low:,.12g} and {high:,.12g}"
        raise ConfigError(f"{name} must be {limits}, but it is {value!r}.")
    return float(value)


def positive_or_none(name: str, value: Any) -> float | None:
    """A setting that `None` turns off."""
    if value is not None and number(name, value) <= 0:
        raise ConfigError(f"{name} must be above 0, but it is {value!r}. None (null) turns it off.")
    return None if value is None else float(value)


def count(name: str, value: Any, low: int = 1, high: float = math.inf) -> int:
    """`value` as an int; whole floats such as `1e6` count."""
    if not number(name, value, low, high).is_integer():
        raise ConfigError(f"{name} must be a whole number, but it is {value!r}.")
    return int(value)


def layer_sizes(name: str, value: Any) -> list[int]:
    """`value` as the widths of hidden layers."""
    if not isinstance(value, list | tuple):
        raise ConfigError(f"{name} must be a list such as [64, 64], but it is {value!r}.")
    return [count(f"Each of {name}", size, 1, 2**20) for size in value]


def flag(name: str, value: Any) -> bool:
    """`value`, if it is true or false: the text "false" would count as true."""
    if not isinstance(value, bool | np.bool_):
        raise ConfigError(f"{name} must be true or false, but it is {value!r}.")
    return bool(value)


def choice(name: str, value: Any, options: Collection[str]) -> str:
    """`value`, if it is one of `options`."""
    if not isinstance(value, str) or value not in options:
        raise ConfigError(
            f"{name} must be one of {', '.join(options)}, but it is {value!r}.{did_you_mean(value, options)}"
        )
    return value


def to_plain(value: Any) -> Any:
    """`value` as the built-in types that `weights_only=True` loads; `TypeError` if it has no such form."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.generic):
        return to_plain(value.item())
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value) in (list, tuple):
        return type(value)(to_plain(item) for item in value)
    if isinstance(value, Mapping):
        return {to_plain(key): to_plain(item) for key, item in value.items()}
    raise TypeError(f"{type(value).__name__} is not plain data")


def record(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Split arguments into `init_args`, which a file can hold, and the names of the `unsaved` rest.

    Credentials are hidden.
    """
    saved, unsaved = {}, []
    for name, value in arguments.items():
        try:
            saved[name] = to_plain(value)
        except TypeError:
            unsaved.append(name)
    return {"init_args": hidden(saved), "unsaved": unsaved}


def by_name(cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keyword arguments that repeat the call `cls(*args, **kwargs)`, with the defaults that are plain data."""
    declared: list[inspect.Parameter] = []
    for base in cls.__mro__:
        if "__init__" in vars(base):
            parameters = list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
            declared += [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
            passes_on = any(p.kind is p.VAR_POSITIONAL for p in parameters)
            if not (passes_on and len(args) > len(declared)):  # else `*args` reach the parent
                break
    given = {p.name: value for p, value in zip(declared, args, strict=False)} | kwargs
    own = inspect.signature(cls.__init__).parameters.values()  # type: ignore[misc]
    defaults = record({p.name: p.default for p in own})["init_args"]
    return {p.name: p.default for p in own if p.name in defaults} | given


def option_names(cls: type) -> set[str]:
    """The arguments that `cls` takes, with those that its `**kwargs` pass on to its parents."""
    names: set[str] = set()
    for base in (base for base in cls.__mro__ if "__init__" in vars(base)):
        parameters = list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
        names |= {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            break
    return names


def refuse_unknown(cls: type, given: Iterable[str], owner: str, data_kind: str | None = None) -> None:
    """Stop at the first of the `given` arguments that `cls` does not take. The others are `option_hint`'s."""
    known = option_names(cls)
    for name in given:
        if name not in known:
            raise ConfigError(f"{cls.__name__} has no option {name!r}.{option_hint(name, known, owner, data_kind)}")


def refuse_unknown_keywords(caller: str, given: Iterable[str], receiver: Callable[..., Any]) -> None:
    """Stop at the first of a function's `**options` that the `receiver`, to which it hands them on, does not take."""
    known = inspect.signature(receiver).parameters
    for name in given:
        if name not in known:
            raise ConfigError(f"{caller} has no option {name!r}.{did_you_mean(name, known)}")


def _may_take_anything(cls: type) -> bool:
    """Whether a user's constructor has `**kwargs`, from which it may take what no signature shows."""
    for base in (base for base in cls.__mro__ if "__init__" in vars(base)):
        parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            return False
        if not base.__module__.startswith("rlpolicy."):
            return True
    return False


def default_of(cls: type, option: str) -> Any:
    """The default of an option, in the first constructor of `cls` or its parents that declares it."""
    signatures = (inspect.signature(vars(base)["__init__"]) for base in cls.__mro__ if "__init__" in vars(base))
    return next((each.parameters[option].default for each in signatures if option in each.parameters), None)


def required_arguments(function: Callable[..., Any]) -> int:
    """How many positional arguments a call needs."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return 1
    return sum(p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters)


class ChecksOptions:
    """Answers an argument that a DataModule does not take with our name for it, in place of Python's `TypeError`.

    This and `KeepsArguments` are base classes, as jsonargparse would read a class's own `__new__`.
    """

    kind: str

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if hasattr(cls, "kind") and not _may_take_anything(cls):
            refuse_unknown(cls, kwargs, cls.kind, cls.kind)
        return super().__new__(cls)


class KeepsArguments:
    """Checks the call that makes a policy, and remembers it.

    Attributes:
        init_args: The arguments that repeat the call, apart from the spaces.
        given_options: The keywords that the call had.
    """

    init_args: dict[str, Any]
    given_options: set[str]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        kind = getattr(cls, "learns_from", None)
        if isinstance(first := kwargs.get("policy", args and args[0]), str) and re.fullmatch(_SB3_POLICY, first):
            data = f"rp.{(kind or 'rollout').title()}DataModule(env)"
            raise ConfigError(
                f"{cls.__name__} takes no {first!r} and no environment: its networks are chosen by the spaces. Write "
                f"rp.Trainer(total_steps).fit({cls.__name__}(), datamodule={data})."
            )
        if not _may_take_anything(cls):
            refuse_unknown(cls, kwargs, "policy", kind)
        instance = super().__new__(cls)  # only here is the outermost call visible, which `rp.load` must repeat
        init_args = {name: value for name, value in by_name(cls, args, kwargs).items() if name not in SPACE_ARGUMENTS}
        instance.__dict__.update(init_args=init_args, given_options=set(kwargs))
        return instance
