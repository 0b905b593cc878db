"""Looking through wrappers: for the real environment, for what they change, and for the rewards beneath them."""

import copy
import math
import operator
import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import vector

from rlpolicy.errors import ConfigError

_REWARD_WRAPPER_NAMES = ("ClipReward", "NormalizeReward", "TransformReward")
# Gymnasium's own wrappers that leave observations and actions as they are.
_HARMLESS = {
    *("Autoreset", "DictInfoToList", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "TimeLimit"),
    *("HumanRendering", "RecordVideo", "RenderCollection", "NumpyToTorch", *_REWARD_WRAPPER_NAMES),
}
_PASS_THROUGH = (gym.Wrapper, gym.RewardWrapper, gym.vector.VectorWrapper, gym.vector.VectorRewardWrapper)
_REWARD_WRAPPERS = (
    gym.RewardWrapper,
    gym.wrappers.NormalizeReward,
    gym.vector.VectorRewardWrapper,
    vector.NormalizeReward,
)
# Other libraries' wrappers are known by their modules, which so need not be imported.
_REWARD_MODULES = ("pettingzoo.utils.wrappers.clip_reward", "supersuit.lambda_wrappers.reward_lambda")
_PLAIN_ZOO_MODULES = {
    *("conversions", "base", "base_parallel", "order_enforcing", "assert_out_of_bounds", "clip_out_of_bounds"),
    *("terminate_illegal", "capture_stdout", "record_video", "record_video_parallel"),
}
_OBSERVATION_NORMALIZERS = (gym.wrappers.NormalizeObservation, vector.NormalizeObservation)
_MAX_UNSEEN_STEPS = 100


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
        next((base for base in type(wrapper).__mro__ if name in vars(base)), None) in bases
        for name in ("reset", "step")
    )


def is_plain_zoo_wrapper(wrapper: Any) -> bool:
    """Whether it is one of those that PettingZoo puts around its environments, to convert or to guard them."""
    module = type(wrapper).__module__
    return module.startswith("pettingzoo.") and module.rpartition(".")[2] in _PLAIN_ZOO_MODULES


def _may_change(wrapper: Any) -> bool:
    module, name = type(wrapper).__module__, type(wrapper).__name__
    is_harmless = module in _REWARD_MODULES or (module.startswith("gymnasium.") and name in _HARMLESS)
    return not (is_harmless or is_plain_zoo_wrapper(wrapper) or inherits_step_and_reset(wrapper, _PASS_THROUGH))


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


def time_limit(env: Any) -> int | None:
    """The fewest steps that any of its `TimeLimit` wrappers allows."""
    return min((one._max_episode_steps for one in layers(env) if isinstance(one, gym.wrappers.TimeLimit)), default=None)


def _has_wrapper(env: Any, is_such: Callable[[Any], bool]) -> bool:
    """Whether it has such a wrapper, around itself or around a copy in a `SyncVectorEnv`."""
    *wrappers, real = layers(env)
    copies = real.envs if isinstance(real, SyncVectorEnv) else []
    return any(map(is_such, wrappers)) or any(_has_wrapper(each, is_such) for each in copies)


def _is_normalizer(wrapper: Any) -> bool:
    return isinstance(wrapper, _OBSERVATION_NORMALIZERS)


def _is_reward_wrapper(wrapper: Any) -> bool:
    return isinstance(wrapper, _REWARD_WRAPPERS) or type(wrapper).__module__ in _REWARD_MODULES


def refuse_misleading_wrappers(env: Any) -> None:
    """Raise `ConfigError` for a wrapper that would make later evaluations or reported returns wrong."""
    real = getattr(env, "unwrapped", env)
    is_async = isinstance(real, AsyncVectorEnv)
    # Wrappers in other processes cannot be inspected, but they can be asked for the attributes that hold statistics.
    if _has_wrapper(env, _is_normalizer) or (is_async and any(real.call("has_wrapper_attr", "obs_rms"))):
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
    return _has_wrapper(env, _is_reward_wrapper)


class RewardTap:
    """Steps a wrapped environment, and reads the rewards that go into its reward wrappers.

    Nothing else can show them, so for the length of each step a stand-in of ours sits beneath each such wrapper and
    adds them up. No method or class is replaced, and between steps the user's wrappers are exactly as they were given.

    Attributes:
        reward: The innermost of those rewards that was one finite number in the latest step, or `None`; for a vector
            environment, an array; with several agents, a dict. So a wrapper that makes one number of several counts as
            part of the environment.
    """

    def __init__(self, env: Any, has_agents: bool = False) -> None:
        self.env, self._has_agents = env, has_agents
        self.reward: Any = 0.0
        self._is_reached, self._unseen_steps = False, 0
        self._connect()

    def _connect(self) -> None:
        """List the places of the stand-ins from the inside out: a holder's attributes, a name, and what goes there."""
        *wrappers, real = layers(self.env)
        self._links = [(wrapper, wrapper.env) for wrapper in wrappers if "env" in vars(wrapper)]
        self._count: Any = getattr(real, "num_envs", None)
        self._places: list[tuple[dict[str, Any], str, Any]] = []
        if isinstance(real, SyncVectorEnv) and any(map(has_reward_wrapper, real.envs)):
            self._places.append((vars(real), "envs", [self._tapped_copy(*each) for each in enumerate(real.envs)]))
        for wrapper, beneath in reversed(self._links):
            if _is_reward_wrapper(wrapper):
                step = partial(self._step_beneath, len(self._places), beneath)
                self._places.append((vars(wrapper), "env", _StepProxy(beneath, step)))

    def reset(self, **how: Any) -> Any:
        """The environment's own. The rewards of any steps that a reset takes belong to no episode."""
        return self.env.reset(**how)

    def step(self, action: Any) -> Any:
        """The environment's own, with the wrapped reward."""
        for wrapper, inner in self._links:
            if wrapper.env is not inner:  # a wrapper may build a new environment at each reset
                self._connect()
                break
        self._sums: list[Any] = [{} if self._has_agents else 0.0] * len(self._places)  # `None` after a non-number
        originals = []
        for attributes, name, stand_in in self._places:
            originals.append(attributes[name])
            attributes[name] = stand_in
        try:
            result = self.env.step(action)
        finally:
            for attributes, name, stand_in in reversed(self._places):
                original = originals.pop()
                if attributes[name] is stand_in:
                    attributes[name] = original
        if not self._is_reached:
            self._refuse_bypass(result)
        self.reward = next((total for total in self._sums if total is not None), None)
        return result

    def _step_beneath(self, place: int, beneath: Any, action: Any) -> Any:
        result = beneath.step(action)
        reward = beneath.rewards if result is None else result[1]  # a turn-based game's step returns nothing
        if self._has_agents:
            reward = {agent: _as_number(own) for agent, own in reward.items()} if isinstance(reward, Mapping) else None
            reward = None if reward and None in reward.values() else reward
        elif self._count is None or isinstance(reward, float | int):
            reward = _as_number(reward)
        else:  # a tensor stays on its device
            reward = reward if hasattr(reward, "shape") else np.array(reward)
            reward = reward if math.prod(reward.shape) == self._count else None
        self._add(place, reward)
        return result

    def _tapped_copy(self, index: int, env: Any) -> "_StepProxy":
        tap = RewardTap(env) if has_reward_wrapper(env) else None

        def step(action: Any) -> Any:
            result = (tap or env).step(action)
            reward = _as_number(result[1]) if tap is None or tap.reward is None else tap.reward
            self._add(0, None if reward is None else reward * (np.arange(self._count) == index))
            return result

        return _StepProxy(env, step)

    def _add(self, place: int, reward: Any) -> None:
        """A wrapper that skips frames takes several steps for one."""
        total = self._sums[place]
        if reward is None or total is None:
            self._sums[place] = None
        elif self._has_agents:
            self._sums[place] = total | {agent: total.get(agent, 0.0) + own for agent, own in reward.items()}
        else:
            self._sums[place] = total + reward
        if not place:
            self._is_reached = True

    def _refuse_bypass(self, result: Any) -> None:
        """A wrapper may skip a step. If none ever arrives, the steps take another route, and returns would read 0."""
        self._unseen_steps += 1
        has_ended = not self._has_agents and (np.any(result[2]) or np.any(result[3]))
        if has_ended or self._unseen_steps >= _MAX_UNSEEN_STEPS:
            names = ", ".join(type(wrapper).__name__ for wrapper, _ in self._links)
            raise ConfigError(
                f"One of the wrappers {names} does not step its environment through self.env.step, so the raw rewards "
                "cannot be read, and reported returns would be wrong. Have it call self.env.step."
            )


def _as_number(reward: Any) -> float | None:
    """A reward as a float, if it is one finite number."""
    try:
        number = reward if isinstance(reward, float) else reward.item() if hasattr(reward, "item") else reward + 0.0
        return number if math.isfinite(number) else None
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None


class _StepProxy:
    """A wrapper with another `step`, which otherwise looks just like `env` to the wrapper around it."""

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
        return operator.getitem, ([self._proxied], 0)  # which unpickles as the original
