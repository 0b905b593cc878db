"""Finding and recognising PettingZoo environments, without needing PettingZoo for anything else."""

import importlib.util
import re
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, Protocol

from rlpolicy.errors import ConfigError
from rlpolicy.imports import import_module


class MultiAgentEnv(Protocol):
    """A `pettingzoo.ParallelEnv` or `pettingzoo.AECEnv`, to a type checker."""

    possible_agents: list[Any]


def is_multi_agent(env: Any) -> bool:
    """Whether `env` is a built PettingZoo environment."""
    zoo = sys.modules.get("pettingzoo")
    return zoo is not None and isinstance(env, zoo.AECEnv | zoo.ParallelEnv)


def registry() -> dict[str, Any]:
    """Every registered id with its spec: the parallel one where there are both."""
    if importlib.util.find_spec("pettingzoo") is None:
        return {}
    zoo = import_module("pettingzoo")
    return getattr(zoo, "aec_registry", {}) | getattr(zoo, "parallel_registry", {})


def registered_id(name: str) -> str | None:
    """The id that `name` stands for. It may end in `_v3` or `-v3`, and leave out a namespace that is not in doubt."""
    name, known = re.sub(r"_v(?=\d+$)", "-v", name), registry()
    matches = [name] if name in known else [env_id for env_id in known if env_id.endswith(f"/{name}")]
    return matches[0] if len(matches) == 1 else None


def maker_of(name: str) -> Callable[..., Any] | None:
    """The constructor of the environment that is registered as `name`."""
    if (env_id := registered_id(name)) is None:
        return None
    spec = registry()[env_id]
    creator = spec.entry_point
    if isinstance(creator, str):
        module, _, attribute = creator.partition(":")
        try:
            creator = getattr(importlib.import_module(module), attribute)
        except ImportError as error:
            raise ConfigError(
                f"{env_id} needs a package that is not installed ({error}): pip install 'pettingzoo[{spec.namespace}]'"
            ) from error
    return partial(creator, **({} if spec.max_cycles is None else {"max_cycles": spec.max_cycles}) | spec.kwargs)


def maker_in(package: ModuleType, name: str) -> Callable[..., Any] | None:
    """The constructor in an environment's own module, such as `simple_spread_v4` in `mpe2`."""
    if not (name.isidentifier() and hasattr(package, "__path__")):
        return None
    if importlib.util.find_spec(f"{package.__name__}.{name}") is None:
        return None
    module = import_module(f"{package.__name__}.{name}")
    return next(filter(callable, (getattr(module, maker, None) for maker in ("parallel_env", "env"))), None)
