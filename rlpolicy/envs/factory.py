"""From what a user writes (`env`, `env_kwargs`, `wrappers`) to Gymnasium and PettingZoo environments."""

import copy
import importlib.util
import inspect
import re
import reprlib
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import Any, Protocol

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, load_env_creator, parse_env_id

from rlpolicy.credentials import hidden, hidden_in_text, refuse_hidden
from rlpolicy.envs import envpool
from rlpolicy.envs.attributes import copy_containers, layer_attribute
from rlpolicy.envs.interface import with_gradients
from rlpolicy.envs.rllib import config_arguments, is_rllib_style
from rlpolicy.errors import ConfigError, did_you_mean, summarize
from rlpolicy.imports import import_callable, import_module, public_names, running_users_code, split_path


class PettingZooEnv(Protocol):
    """A `pettingzoo.ParallelEnv` or `pettingzoo.AECEnv`, to a type checker. PettingZoo need not be installed."""

    possible_agents: list[Any]


class TensorSimulator(Protocol):
    """A batched simulator whose observations are tensors, to a type checker."""

    def step(self, actions: Any, /) -> Any:
        """Step every environment."""


AnyEnv = gym.Env[Any, Any] | gym.vector.VectorEnv[Any, Any, Any]
EnvSource = str | Callable[..., Any] | Sequence[Callable[..., Any]] | AnyEnv | PettingZooEnv | TensorSimulator

# Ids that a package registers when it is imported. A checkpoint may name these, and no other module.
KNOWN_PACKAGES = {
    "ALE/": "ale_py",
    "MiniGrid-": "minigrid",
    "BabyAI-": "minigrid",
    **dict.fromkeys(("FetchReach", "FetchPush", "FetchSlide", "FetchPickAndPlace"), "gymnasium_robotics"),
    "rlpolicy/": "rlpolicy.envs.harvest",
    "rlpolicy/Reach": "rlpolicy.envs.reach",
    "rlpolicy/TwoStep": "rlpolicy.envs.teams",
    "rlpolicy/MultiCartPole": "rlpolicy.envs.teams",
    "mpe/": "mpe2",
    **dict.fromkeys(("atari/", "butterfly/", "classic/", "sisl/"), "pettingzoo"),
}
# What to install for one of those modules, where that is not the module itself.
_NEEDS = {"rlpolicy.envs.teams": "pettingzoo"}
_OWN_WRAPPERS = ("rlpolicy.envs.partial.KeepFeatures",)
_EXTRAS = {"gymnasium.envs.mujoco": "mujoco", "gymnasium.envs.box2d": "box2d"}
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 200
_SHIMMY = (
    "Port it to gymnasium, or pip install shimmy and give a function that returns {}. Use GymV21CompatibilityV0 "
    "instead if its step() returns four values."
)
# What to do with the environments of other libraries, by the module of a base class.
_FOREIGN = {
    "gym.": "an environment of the old gym package. " + _SHIMMY.format("shimmy.GymV26CompatibilityV0(env=...)"),
    "supersuit.vector.": "one of SuperSuit's vector environments. Pass the PettingZoo environment itself, from before "
    "pettingzoo_env_to_vec_env_v1, and set num_envs for copies of it. One policy then plays all its agents.",
    "stable_baselines3.common.vec_env.": "a VecEnv of Stable-Baselines3. Pass the list of functions that it was made "
    "from, or one of them with num_envs.",
}


def is_pettingzoo(env: Any) -> bool:
    """Whether `env` is a built PettingZoo environment."""
    zoo = sys.modules.get("pettingzoo")
    return zoo is not None and isinstance(env, zoo.AECEnv | zoo.ParallelEnv)


def is_multi_agent(env: Any) -> bool:
    """Whether `env` is a built environment of PettingZoo's, or in the style of RLlib's `MultiAgentEnv`."""
    return is_pettingzoo(env) or is_rllib_style(env)


def is_batched(env: Any) -> bool:
    """Whether `env` is built, and has the form of a vector environment or of a tensor simulator."""
    if isinstance(env, type) or not hasattr(env, "step") or is_multi_agent(env):
        return False
    if isinstance(env, gym.Env) and all(
        layer_attribute(env, x) is None for x in ("single_action_space", "num_actions")
    ):
        return False
    return layer_attribute(env, "num_envs") is not None


def _zoo_registry() -> dict[str, Any]:
    """Every id that PettingZoo has registered, with its spec: the parallel one where there are both."""
    if importlib.util.find_spec("pettingzoo") is None:
        return {}
    zoo = import_module("pettingzoo")
    return getattr(zoo, "aec_registry", {}) | getattr(zoo, "parallel_registry", {})


def pettingzoo_id(name: str) -> str | None:
    """The PettingZoo id that `name` stands for. It may end in `_v3` or `-v3`, and omit an unambiguous namespace."""
    name, known = re.sub(r"_v(?=\d+$)", "-v", name), _zoo_registry()
    matches = [name] if name in known else [env_id for env_id in known if env_id.endswith(f"/{name}")]
    return matches[0] if len(matches) == 1 else None


def _zoo_constructor(name: str) -> Callable[..., Any] | None:
    """The constructor of the PettingZoo environment that is registered as `name`."""
    if (env_id := pettingzoo_id(name)) is None:
        return None
    spec = _zoo_registry()[env_id]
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


def _module_constructor(package: ModuleType, name: str) -> Callable[..., Any] | None:
    """The constructor in an environment's own module, such as `simple_spread_v4` in `mpe2`."""
    if not (name.isidentifier() and hasattr(package, "__path__")):
        return None
    if importlib.util.find_spec(f"{package.__name__}.{name}") is None:
        return None
    module = import_module(f"{package.__name__}.{name}")
    return next(filter(callable, (getattr(module, maker, None) for maker in ("parallel_env", "env"))), None)


def _registered(env_id: str) -> EnvSpec | None:
    """The spec of a Gymnasium id, which may leave out its version."""
    if env_id not in gym.registry and re.fullmatch(r"(\w+/)?[\w-]+", env_id):
        namespace, name, version = parse_env_id(env_id)
        if version is None:
            env_id = f"{env_id}-v{find_highest_version(namespace, name)}"
    return gym.registry.get(env_id)


def _refuse_old_gym_id(env_id: str) -> None:
    registry = getattr(sys.modules.get("gym.envs.registration"), "registry", ())
    if env_id in getattr(registry, "env_specs", registry):
        fix = _SHIMMY.format(f"shimmy.GymV26CompatibilityV0({env_id!r})")
        raise ConfigError(f"{env_id} is registered with the old gym package, not with gymnasium. {fix}")


def _find(env: str) -> EnvSpec | Callable[..., Any]:
    """The spec or the constructor that an id or an import path names."""
    if task := envpool.task_of(env):
        envpool.check_task(task)
        return partial(envpool.EnvPool, task)
    for prefix, package in KNOWN_PACKAGES.items():
        if env.removeprefix(f"{package}:").startswith(prefix) and env not in gym.registry:
            needed = _NEEDS.get(package, package)
            if importlib.util.find_spec(needed) is None:
                raise ConfigError(f"{env} needs another package: pip install {needed.replace('_', '-')}")
            import_module(package)
    if spec := _registered(env):
        return spec
    if ":" not in env and ("." not in env or re.search(r"-v\d+$", env)):
        if maker := _zoo_constructor(env):
            return maker
        _refuse_old_gym_id(env)
        raise ConfigError(
            f"There is no environment {env!r}.{did_you_mean(env, [*gym.registry, *_zoo_registry()])} "
            "Give a registered Gymnasium or PettingZoo id, or your own class as module:Name."
        )
    module_name, name = split_path(env)
    module = import_module(module_name)
    if callable(getattr(module, name, None)):
        return getattr(module, name)
    if found := _registered(name) or _module_constructor(module, name) or _zoo_constructor(name):
        return found
    _refuse_old_gym_id(name)
    nearest = did_you_mean(name, [*public_names(module), *gym.registry, *_zoo_registry()])
    raise ConfigError(f"{module_name} neither defines nor registers an environment {name!r}.{nearest}")


def wrapper_entry(entry: Any) -> tuple[Any, dict[str, Any]]:
    """The wrapper (or its name) and its arguments, from any of the forms that `wrappers` takes."""
    wrapper, kwargs = entry, None
    if isinstance(entry, Mapping) and "class_path" in entry and set(entry) <= {"class_path", "init_args"}:
        wrapper, kwargs = entry["class_path"], entry.get("init_args")
    elif isinstance(entry, Mapping) and len(entry) == 1:
        [(wrapper, kwargs)] = entry.items()
    if not (isinstance(wrapper, str) or callable(wrapper)) or not isinstance(kwargs, Mapping | None):
        raise ConfigError(
            f"Cannot read the wrapper {entry!r}. Write its name, or its name with arguments, "
            "as in {TimeLimit: {max_episode_steps: 200}}."
        )
    return wrapper, dict(kwargs or {})


def _find_wrapper(wrapper: Any) -> Callable[..., Any]:
    if not isinstance(wrapper, str):
        return wrapper
    return import_callable(wrapper if re.search("[.:]", wrapper) else f"gymnasium.wrappers.{wrapper}")


def is_known_env(env: Any) -> bool:
    """Whether building `env` imports only Gymnasium or a known package, so that a checkpoint may name it safely."""
    if not isinstance(env, str):
        return False
    if envpool.task_of(env):
        return True
    module, _, env_id = env.rpartition(":")
    if env_id.startswith(tuple(KNOWN_PACKAGES)):
        packages = [package for prefix, package in KNOWN_PACKAGES.items() if env_id.startswith(prefix)]
        return "." not in env_id and module in ("", *packages)
    # The GymV… ids import whatever module their `env_id` argument names.
    if module or env.startswith("GymV"):
        return False
    return _registered(env) is not None or str(pettingzoo_id(env)).startswith(tuple(KNOWN_PACKAGES))


def are_known_wrappers(wrappers: Any) -> bool:
    """Whether all of `wrappers` are Gymnasium's or ours and write nothing, so that a checkpoint may name them."""
    if not isinstance(wrappers, list | tuple | None):
        return False
    names = [str(wrapper_entry(entry)[0]).removeprefix("gymnasium.wrappers.") for entry in wrappers or ()]
    return set(names) <= {*gym.wrappers.__all__, *_OWN_WRAPPERS} - {"RecordVideo"}


def _refuse_foreign(env: Any) -> None:
    """Say what to do with a built environment that has another library's interface."""
    modules = [kind.__module__ for kind in type(env).__mro__]
    for prefix, what in () if isinstance(env, gym.Env) else _FOREIGN.items():
        if any(module.startswith(prefix) for module in modules):
            raise ConfigError(f"{type(getattr(env, 'unwrapped', env)).__name__} is {what}")


def _is_env(env: Any) -> bool:
    return isinstance(env, gym.Env | gym.vector.VectorEnv) or is_multi_agent(env) or is_batched(env)


class EnvFactory:
    """How to build an environment. The arguments are those of `RolloutDataModule`.

    Attributes:
        copies: If `env` is a list, with a function for each copy, its length.
    """

    def __init__(self, env: EnvSource, env_kwargs: Mapping[str, Any] | None, wrappers: Sequence[Any] | None) -> None:
        if not isinstance(env_kwargs, Mapping | None):
            raise ConfigError(f"env_kwargs must be a mapping of names to values, but it is {env_kwargs!r}.")
        if not isinstance(wrappers, list | tuple | None):
            raise ConfigError(f"wrappers must be a list, but it is {wrappers!r}.")
        refuse_hidden({"data": {"env_kwargs": env_kwargs, "wrappers": wrappers}})
        self.kwargs = dict(env_kwargs or {})
        self.wrappers = [(_find_wrapper(name), args) for name, args in map(wrapper_entry, wrappers or ())]
        self.name = env if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)
        _refuse_foreign(env)
        self.is_instance, self.copies = _is_env(env), None
        if self.is_instance and self.kwargs:
            raise ConfigError("env_kwargs cannot reach an environment that is already built. Pass its class.")
        if isinstance(env, list | tuple):
            if not env or not all(callable(make) and not _is_env(make) for make in env):
                raise ConfigError(
                    "A list as env must hold a function for each copy, as in [functools.partial(MyEnv, port) for port "
                    f"in ports], but it is {env!r:.200}."
                )
            env, self.copies = list(env), len(env)
        elif not (self.is_instance or isinstance(env, str) or callable(env)):
            raise ConfigError(
                f"env must be an id such as 'CartPole-v1', an import path or a callable, but it is {env!r}."
            )
        self.is_envpool = envpool.task_of(env) is not None
        self.source: Any = _find(env.strip()) if isinstance(env, str) else env

    @property
    def has_native(self) -> bool:
        """Whether the environment registers a vector version of itself."""
        return isinstance(self.source, EnvSpec) and self.source.vector_entry_point is not None

    def of_copy(self, index: int) -> "EnvFactory":
        """The factory of one copy. Past the end of a list, the count starts again."""
        if self.copies is None:
            return self
        own, index = copy.copy(self), index % self.copies
        own.source, own.name, own.copies = self.source[index], f"env[{index}]", None
        return own

    @with_gradients
    def make(self, index: int = 0) -> Any:
        """One environment, or whatever vector environment the user's callable returns."""
        if self.copies is not None:
            return self.of_copy(index).make()
        if self.is_instance:
            return self._wrap(self.source)
        if self.is_envpool:
            return self.make_native(1)
        if isinstance(self.source, EnvSpec):
            # The collector checks observations itself; Gymnasium's checker would cost a call per step.
            return self._wrap(self._build(partial(gym.make, self.source, disable_env_checker=True)))
        return self._wrap(self._build(self.source))

    @with_gradients
    def make_native(self, num_envs: int) -> AnyEnv:
        """The environment's own vector version."""
        if self.is_envpool:
            return self._wrap(self._build(partial(self.source, num_envs)))
        make = partial(gym.make_vec, self.source, num_envs, vectorization_mode="vector_entry_point")
        return self._wrap(self._build(make))

    def _build(self, make: Callable[..., Any]) -> Any:
        try:
            with running_users_code():
                return make(**config_arguments(make, copy_containers(self.kwargs)))
        except ConfigError:
            raise
        except gym.error.DependencyNotInstalled as error:
            entry_point = str(getattr(self.source, "entry_point", ""))
            extras = [extra for home, extra in _EXTRAS.items() if entry_point.startswith(home)]
            fix = f"pip install 'gymnasium[{extras[0]}]' (rlpolicy's {extras[0]} extra)" if extras else error
            raise ConfigError(f"{self.name} needs a package that is not installed: {fix}") from error
        except Exception as error:
            if not self.is_envpool and (unknown := re.search(r"unexpected keyword argument '(\w+)'", str(error))):
                creator = getattr(self.source, "entry_point", self.source)
                takes = inspect.signature(load_env_creator(creator) if isinstance(creator, str) else creator)
                if unknown[1] in self.kwargs:
                    raise ConfigError(
                        f"{self.name} takes no argument {unknown[1]!r} (in env_kwargs)."
                        f"{did_you_mean(unknown[1], takes.parameters)} "
                        f"It takes: {', '.join(takes.parameters) or 'nothing'}."
                    ) from error
            given = ", ".join(f"{name!r}: {_SHORT.repr(value)}" for name, value in hidden(self.kwargs).items())
            message = f"Building {self.name} with env_kwargs {{{given}}} failed with {summarize(error)}"
            raise ConfigError(hidden_in_text(message, self.kwargs)) from error

    def _wrap(self, env: Any) -> AnyEnv:
        for wrapper, kwargs in self.wrappers:
            try:
                env = wrapper(env, **copy_containers(kwargs))
            except Exception as error:
                _refuse_foreign(env)
                name = getattr(wrapper, "__name__", wrapper)
                message = f"The wrapper {name} failed on {self.name} with {summarize(error)}"
                raise ConfigError(hidden_in_text(message, kwargs)) from error
        _refuse_foreign(env)
        if not _is_env(env):
            raise ConfigError(
                f"{self.name} gave a {type(env).__name__}, which is not a gymnasium.Env, a gymnasium.vector.VectorEnv, "
                "a pettingzoo.ParallelEnv or a pettingzoo.AECEnv. Derive the environment from one of them. A tensor "
                "simulator needs only step and num_envs."
            )
        return env
