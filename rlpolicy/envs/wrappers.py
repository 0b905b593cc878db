"""Looking through wrappers: for the real environment, for what they change, and for the rewards beneath them."""

import copy
import gc
import operator
import re
from collections.abc import Callable, Collection, Iterable
from functools import partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import vector

from rlpolicy.errors import ConfigError

_REWARD_WRAPPER_NAMES = ("ClipReward", "NormalizeReward", "TransformReward")
# Gymnasium's own wrappers that leave observations and actions as they are.
_HARMLESS = {
    *("Autoreset", "DictInfoToList", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "TimeLimit"),
    *("HumanRendering", "RecordVideo", "RenderCollection", *_REWARD_WRAPPER_NAMES),
}
_PASS_THROUGH = (gym.Wrapper, gym.RewardWrapper, gym.vector.VectorWrapper, gym.vector.VectorRewardWrapper)
_REWARD_WRAPPERS = (
    gym.RewardWrapper,
    gym.wrappers.NormalizeReward,
    gym.vector.VectorRewardWrapper,
    vector.NormalizeReward,
)
_OBSERVATION_NORMALIZERS = (gym.wrappers.NormalizeObservation, vector.NormalizeObservation)
_MAX_UNSEEN_STEPS = 100
# These bound the search of a wrapper's attributes for other references to its environment.
_MAX_SEARCH_DEPTH = 5
_MAX_SEARCH_WIDTH = 10_000


def layers(env: Any) -> list[Any]:
    """The wrappers of a Gymnasium or PettingZoo environment from the outside in, followed by the real environment."""
    found, real = [], getattr(env, "unwrapped", env)
    while env is not None and env is not real:
        found.append(env)
        env = vars(env).get("env", vars(env).get("aec_env"))
    return [*found, real]


def inherits_step_and_reset(wrapper: Any, bases: Collection[type]) -> bool:
    """Whether both the `reset` and the `step` of a wrapper are defined by one of `bases`."""
    return all(
        next(base for base in type(wrapper).__mro__ if name in vars(base)) in bases for name in ("reset", "step")
    )


def _may_change(wrapper: Any) -> bool:
    kind = type(wrapper)
    package = kind.__module__.partition(".")[0]
    if package == "pettingzoo" or (package == "gymnasium" and kind.__name__ in _HARMLESS):
        return False
    return not inherits_step_and_reset(wrapper, _PASS_THROUGH)


def _async_wrapper_names(env: AsyncVectorEnv) -> list[list[str]]:
    """The names of each copy's wrappers, from the outside in, parsed from its `str`: `<Outer<Inner<Env>>>`."""
    return [re.findall(r"<(\w+)(?=<(?![\w:/.-]*-v\d+>))", text) for text in env.call("__str__")]


def changing_wrappers(env: Any) -> list[str]:
    """The names of the wrappers that may change observations or actions, from the inside out."""
    *wrappers, real = layers(env)
    inner = changing_wrappers(real.envs[0]) if isinstance(real, SyncVectorEnv) else []
    if isinstance(real, AsyncVectorEnv):
        inner = [name for name in reversed(_async_wrapper_names(real)[0]) if name not in _HARMLESS]
    return inner + [type(wrapper).__name__ for wrapper in reversed(wrappers) if _may_change(wrapper)]


def stacked_frames(env: Any, seen: gym.Space[Any]) -> int:
    """How many frames a `FrameStackObservation` stacks, if the observations `seen` are exactly its output; else 1."""
    while isinstance(env, gym.Wrapper) and not isinstance(env, gym.ObservationWrapper):
        if isinstance(env, gym.wrappers.FrameStackObservation):
            is_plain = env.padding_type == "reset" and isinstance(env.observation_space, gym.spaces.Box)
            return env.stack_size if is_plain and env.observation_space == seen else 1
        env = env.env
    return 1


def _has_wrapper(env: Any, kinds: tuple[type, ...]) -> bool:
    """Whether it has such a wrapper, around itself or around a copy in a `SyncVectorEnv`."""
    *wrappers, real = layers(env)
    copies = real.envs if isinstance(real, SyncVectorEnv) else []
    return any(isinstance(wrapper, kinds) for wrapper in wrappers) or any(_has_wrapper(each, kinds) for each in copies)


def refuse_misleading_wrappers(env: Any) -> None:
    """Raise `ConfigError` for a wrapper that would make later evaluations or reported returns wrong."""
    real = getattr(env, "unwrapped", env)
    is_async = isinstance(real, AsyncVectorEnv)
    # Wrappers in other processes cannot be inspected, but they can be asked for the attributes that hold statistics.
    if _has_wrapper(env, _OBSERVATION_NORMALIZERS) or (is_async and any(real.call("has_wrapper_attr", "obs_rms"))):
        raise ConfigError(
            "The wrapper NormalizeObservation keeps statistics that a checkpoint would lose. Remove it: "
            "the policy normalises observations itself (normalize_observations)."
        )
    if is_async:
        names = [name for each in _async_wrapper_names(real) for name in each if name in _REWARD_WRAPPER_NAMES]
        if names or any(real.call("has_wrapper_attr", "return_rms")):
            raise ConfigError(
                f"{names[0] if names else 'NormalizeReward'} inside an AsyncVectorEnv hides the raw rewards, so every "
                "reported return would be wrong. Wrap the vector environment with the wrapper of that name in "
                "gymnasium.wrappers.vector, or use ordinary environments with vectorization 'workers'."
            )


def has_reward_wrapper(env: Any) -> bool:
    """Whether the rewards that it gives differ from those to report."""
    return _has_wrapper(env, _REWARD_WRAPPERS)


class RewardTap:
    """Steps a wrapped environment, and reads the raw reward beneath its innermost reward wrapper.

    The wrappers are the user's, so nothing may be inserted between them. Each step runs on views of them instead.
    A view shares its wrapper's attributes, but its `env` is the next view, and that of the last one is the tap.

    A closure or a helper object that holds a wrapper still steps the original, which the tap cannot see. It raises
    `ConfigError` when it notices such steps.

    Attributes:
        reward: The raw reward of the latest step; for a vector environment, an array.
    """

    def __init__(self, env: Any) -> None:
        self.env = env
        self.reward: Any = 0.0
        self._was_ever_reached = self._is_reached = False
        self._unseen_steps = 0
        self._expected_time = 0
        self._connect()

    def _connect(self) -> None:
        *wrappers, real = layers(self.env)
        self._copies: list[RewardTap] = []
        if isinstance(real, SyncVectorEnv) and any(map(has_reward_wrapper, real.envs)):
            self._copies = [RewardTap(each) for each in real.envs]
        else:
            while wrappers and not isinstance(wrappers[-1], _REWARD_WRAPPERS):
                wrappers.pop()
        self._links = [(wrapper, wrapper.env) for wrapper in wrappers]
        self._beneath = beneath = wrappers[-1].env if wrappers else self.env
        stand_ins: dict[int, Any] = {id(beneath): _StepProxy(beneath, self._step_beneath)}
        if self._copies:
            proxies = [_StepProxy(tap.env, tap.step) for tap in self._copies]
            self._beneath = _view_of(real, {id(real.envs): proxies})
        for wrapper in reversed(wrappers):
            stand_ins[id(wrapper)] = _view_of(wrapper, stand_ins)
        self._outermost = stand_ins[id(self.env)]
        self._custom = [wrapper for wrapper in wrappers if not type(wrapper).__module__.startswith("gymnasium.")]
        self._has_other_route = any(_holds_indirectly(wrapper, stand_ins) for wrapper in self._custom)
        # A time limit beneath the tap counts every step, whichever route it took.
        limits = [layer for layer in layers(beneath) if type(layer) is gym.wrappers.TimeLimit]
        self._time_limit = limits[0] if limits and self._has_other_route else None

    def reset(self, **how: Any) -> Any:
        """The environment's own. The rewards of any steps that a reset takes belong to no episode."""
        result = self.env.reset(**how)
        if not self._was_ever_reached:  # a wrapper may create its helpers only now
            self._connect()
        return result

    def step(self, action: Any) -> Any:
        """The environment's own, with the wrapped reward."""
        for wrapper, inner in self._links:
            if wrapper.env is not inner:  # a wrapper may build a new environment at each reset
                self._connect()
                break
        self.reward, self._is_reached, self._expected_time = 0.0, False, self._time()
        result = self._outermost.step(action)
        if self._time() > self._expected_time or not (self._is_reached or self._may_be_skipped(result)):
            self._refuse_bypass()
        return result

    def _step_beneath(self, action: Any) -> Any:
        if self._time() > self._expected_time:
            self._refuse_bypass()
        for tap in self._copies:
            tap.reward = 0.0  # a copy that resets in this step takes no step
        result = self._beneath.step(action)
        # A wrapper that skips frames takes several steps for one.
        self.reward = self.reward + (np.hstack([tap.reward for tap in self._copies]) if self._copies else result[1])
        self._was_ever_reached = self._is_reached = True
        self._expected_time = self._time()
        return result

    def _time(self) -> int:
        return 0 if self._time_limit is None else self._time_limit._elapsed_steps or 0

    def _may_be_skipped(self, result: Any) -> bool:
        """Whether a step that did not reach the tap was skipped by a wrapper, rather than taken by another route."""
        if self._has_other_route:
            return False
        if self._was_ever_reached:
            return True
        self._unseen_steps += 1
        has_callable = any(callable(value) for wrapper in self._custom for value in vars(wrapper).values())
        return not (has_callable or self._unseen_steps >= _MAX_UNSEEN_STEPS or np.any(result[2]) or np.any(result[3]))

    def _refuse_bypass(self) -> NoReturn:
        names = ", ".join(type(wrapper).__name__ for wrapper, _ in self._links)
        raise ConfigError(
            f"One of the wrappers {names} does not step its environment through self.env.step, so the raw rewards "
            "cannot be read, and reported returns would be wrong. Have it call self.env.step, and pass self.env to a "
            "helper at each call instead of storing it there."
        )


def _holds_indirectly(wrapper: Any, layer_ids: Collection[int]) -> bool:
    """Whether a container, a closure or a helper among its attributes holds one of these layers."""
    # A view redirects an attribute that is a layer, or a method of one.
    owners = (value.__self__ if isinstance(value, MethodType) else value for value in vars(wrapper).values())
    values = [value for value in owners if id(value) not in layer_ids]
    for _ in range(_MAX_SEARCH_DEPTH):
        values = list(islice((part for value in values for part in _references(value)), _MAX_SEARCH_WIDTH))
        if any(id(value) in layer_ids for value in values):
            return True
    return False


def _references(value: Any) -> Iterable[Any]:
    """The objects that `value` holds. Those of classes, modules and a function's globals are left out."""
    if isinstance(value, FunctionType):
        return [*gc.get_referents(*value.__closure__ or ()), *(value.__defaults__ or ())]
    if isinstance(value, MethodType):
        return [value.__self__]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple):
        return value
    return () if isinstance(value, type | ModuleType) else getattr(value, "__dict__", {}).values()


class _StepProxy:
    """Looks like `env` to a wrapper, but has another `step`."""

    def __init__(self, env: Any, step: Callable[[Any], Any]) -> None:
        vars(self).update(_proxied=env, step=step)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._proxied, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._proxied)  # for `isinstance`

    @property
    def unwrapped(self) -> Any:
        """A proxy of the real environment stands for it here too, so that steps by this route are counted."""
        real = self._proxied.unwrapped
        return self if real is self._proxied else real

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._proxied, name, value)

    # A wrapper that looks ahead in a copy must get one whose steps are not counted.
    def __copy__(self) -> Any:
        return copy.copy(self._proxied)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self._proxied, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _pickled_as(self._proxied)


def _pickled_as(original: Any) -> tuple[Any, ...]:
    """What `__reduce_ex__` returns for an object that is to be unpickled as `original`."""
    return operator.getitem, ([original], 0)


def _view_of(layer: Any, stand_ins: dict[int, Any]) -> Any:
    """An instance of a subclass that shares `layer`'s attributes, but sees `stand_ins[id(x)]` in place of each `x`."""

    def redirected(value: Any) -> Any:
        if not (isinstance(value, MethodType) and id(value.__self__) in stand_ins):
            return stand_ins.get(id(value), value)
        owner = stand_ins[id(value.__self__)]  # of a stored method, as after `self._step = env.step`
        if isinstance(owner, _StepProxy):
            return getattr(owner, value.__name__, value)
        return MethodType(value.__func__, owner)

    def attribute(name: str) -> property:
        return property(lambda _: redirected(getattr(layer, name)), lambda _, value: setattr(layer, name, value))

    members: dict[str, Any] = {
        name: attribute(name)
        for name, value in vars(layer).items()
        if id(value) in stand_ins or isinstance(value, MethodType)
    }
    members["__del__"] = lambda _: None  # dropping a view must not close the environment
    # As with a proxy, a copy is one of the original.
    members["__copy__"] = lambda _: copy.copy(layer)
    members["__deepcopy__"] = lambda _, memo: copy.deepcopy(layer, memo)
    members["__reduce_ex__"] = lambda _, protocol: _pickled_as(layer)
    view: Any = object.__new__(type(type(layer).__name__, (type(layer),), members))
    object.__setattr__(view, "__dict__", vars(layer))
    return view
