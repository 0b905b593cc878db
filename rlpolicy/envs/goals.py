"""Asking a goal environment what its steps would have earned under other goals."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import gymnasium as gym
import numpy as np

from rlpolicy.envs.group import EnvGroup
from rlpolicy.envs.vector import GymVectorEnvs, PlainEnvs
from rlpolicy.envs.wrappers import has_reward_wrapper, layers
from rlpolicy.errors import ConfigError, summarize

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_REWARD, _TERMINATED = "compute_reward", "compute_terminated"
_PROBES = 11


class Goals:
    """The `compute_reward` and `compute_terminated` of a group's first environment, for `[row, ...]` goals.

    They run in the environment's own process, so they follow a curriculum. Making this tries both.

    Attributes:
        knows_ends: Whether the environment says when a goal ends an episode.
    """

    def __init__(self, envs: EnvGroup) -> None:
        if not isinstance(envs, PlainEnvs | GymVectorEnvs):
            raise ConfigError("hindsight works with one agent in Gymnasium environments. Leave it out.")
        space = envs.observations.space
        if not (isinstance(space, gym.spaces.Dict) and {ACHIEVED, DESIRED} <= set(space.spaces)):
            raise ConfigError(
                f"hindsight needs a Dict observation with the keys {ACHIEVED} and {DESIRED}, but the policy sees "
                f"{space!r:.200}. Use a goal environment, and keep both keys in observation_keys."
            )
        if space[DESIRED].shape is None or space[ACHIEVED].shape != space[DESIRED].shape:
            raise ConfigError(
                f"hindsight puts an {ACHIEVED} in place of a {DESIRED}, so they must be arrays of one shape, but they "
                f"are {space[ACHIEVED]!r:.100} and {space[DESIRED]!r:.100}."
            )
        self._envs = envs
        self._takes_batches: dict[str, bool] = self._in_first_env(_inspect, space[ACHIEVED])
        self.knows_ends = _TERMINATED in self._takes_batches

    def rewards(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        """The reward of each row."""
        return self._in_first_env(_compute, _REWARD, self._takes_batches[_REWARD], achieved, desired)

    def ends(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        """Whether each row's goal terminates its episode. It needs `knows_ends`."""
        return self._in_first_env(_compute, _TERMINATED, self._takes_batches[_TERMINATED], achieved, desired) != 0

    def _in_first_env(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._envs.backend.call("apply", {0: (function, *arguments)})[0]


# The rest runs in the environment's own process.


class _NoInfo(Mapping[str, Any]):
    """Stands in for `info`, which the buffer does not keep. An empty dict could give a wrong reward unnoticed."""

    def _refuse(self) -> NoReturn:
        raise ConfigError(
            f"The environment's {_REWARD} or {_TERMINATED} reads info, which hindsight does not keep. Put what the "
            f"goal depends on into {ACHIEVED}. Add other rewards and endings in step(): hindsight preserves those."
        )

    def __getitem__(self, key: Any) -> Any:
        self._refuse()

    def __iter__(self) -> Iterator[str]:
        self._refuse()

    def __len__(self) -> int:
        self._refuse()


def _stack_of(env: Any) -> list[Any]:
    """`layers`, which for a `SyncVectorEnv` go on into its first copy."""
    stack = layers(env)
    return stack + layers(stack[-1].envs[0]) if isinstance(stack[-1], gym.vector.SyncVectorEnv) else stack


def _owner(env: Any, name: str) -> Any:
    """The outermost layer that has this method, or `None`."""
    return next((layer for layer in _stack_of(env) if callable(getattr(layer, name, None))), None)


def _function(env: Any, name: str) -> Callable[..., Any] | None:
    owner, real = _owner(env, name), _stack_of(env)[-1]
    if name == _TERMINATED:
        packages = {kind.__module__.partition(".")[0] for kind in type(real).__mro__}
        if owner is real and "gymnasium_robotics" in packages and getattr(real, "continuing_task", False):
            return lambda achieved, desired, info: np.zeros(achieved.shape[:-1])  # asking an older maze moves its goal
        # These two end an episode at its goal, but have no compute_terminated.
        if owner is None and "panda_gym" in packages:
            return lambda achieved, desired, info: real.task.is_success(achieved, desired)
        if owner is None and "highway_env" in packages:
            return lambda achieved, desired, info: real._is_success(achieved, desired)
    return None if owner is None else getattr(owner, name)


def _compute(env: Any, name: str, takes_batches: bool, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
    function, info = _function(env, name), _NoInfo()
    assert function is not None
    if takes_batches:
        values = function(achieved, desired, info)
    else:
        values = [function(one, wanted, info) for one, wanted in zip(achieved, desired, strict=True)]
    return np.asarray(values, np.float64).reshape(len(achieved))


def _inspect(env: Any, seen: gym.Space[Any]) -> dict[str, bool]:
    """Refuse an environment whose rewards cannot be computed again. Returns whether each function takes batches."""
    if (owner := _owner(env, _REWARD)) is None:
        is_async = isinstance(env.unwrapped, gym.vector.AsyncVectorEnv)
        fix = "Pass a plain environment, with vectorization 'workers'" if is_async else "Add it, or leave hindsight out"
        raise ConfigError(
            f"hindsight needs the method {_REWARD}({ACHIEVED}, {DESIRED}, info), which "
            f"{type(env.unwrapped).__name__} lacks. {fix}."
        )
    if has_reward_wrapper(env):
        raise ConfigError(
            f"hindsight takes its rewards from {_REWARD}, which a reward wrapper would not change. Remove the wrapper, "
            f"and change {_REWARD} instead."
        )
    own = getattr(owner, "single_observation_space", owner.observation_space)
    if not (isinstance(own, gym.spaces.Dict) and own.spaces.get(ACHIEVED) == seen):
        raise ConfigError(
            f"A wrapper changes {ACHIEVED} to {seen!r:.200}, which the {_REWARD} of {type(owner).__name__} does not "
            f"expect. Remove it, or give it a {_REWARD} of its own. To stack frames, use the policy's frame_stack."
        )
    space = copy.deepcopy(seen)
    space.seed(0)
    achieved, desired = (np.array([space.sample() for _ in range(_PROBES)]) for _ in range(2))
    desired[::2] = achieved[::2]
    names = [name for name in (_REWARD, _TERMINATED) if _function(env, name) is not None]
    return {name: _takes_batches(env, name, achieved, desired) for name in names}


def _takes_batches(env: Any, name: str, achieved: np.ndarray, desired: np.ndarray) -> bool:
    """Whether a batch gives what its rows give one by one. Where they differ, the rows are what `step` means."""
    results = {}
    for batched in (True, False):
        try:
            results[batched] = _compute(env, name, batched, achieved, desired)
        except ConfigError:
            raise
        except Exception as error:
            if not (batched or results):
                raise ConfigError(
                    f"hindsight needs one number from {name}({ACHIEVED}, {DESIRED}, info) for each pair of goals, but "
                    f"it failed with {summarize(error)}"
                ) from error
    return True in results and np.allclose(results[True], results.get(False, results[True]), equal_nan=True)
