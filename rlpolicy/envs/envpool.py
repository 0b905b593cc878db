"""EnvPool's environments, as `envpool:Pong-v5`."""

import importlib.util
import re
from typing import Any

import gymnasium as gym
from gymnasium.vector.utils import batch_space

from rlpolicy.errors import ConfigError, did_you_mean
from rlpolicy.imports import import_module

_SEEDS = 2**30  # it takes an int32, and adds each copy's index
_ASYNC = "EnvPool's asynchronous mode is not supported. Leave batch_size out."


def task_of(env: Any) -> str | None:
    """The task that `env` names, if it is an EnvPool id."""
    match = re.fullmatch(r"envpool:([\w/-]+-v\d+)", env.strip()) if isinstance(env, str) else None
    return match[1] if match else None


def check_task(task: str) -> None:
    """Refuse a task that cannot be had."""
    if importlib.util.find_spec("envpool") is None:
        raise ConfigError(f"envpool:{task} needs another package: pip install envpool")
    if task not in (known := import_module("envpool").list_all_envs()):
        raise ConfigError(f"EnvPool has no environment {task!r}.{did_you_mean(task, known)}")


def refuse_async(env: Any) -> None:
    """In that mode a step gives whichever copies were quickest, and a row would not stay one environment."""
    if getattr(env, "is_async", False) is True:
        raise ConfigError(_ASYNC)


class EnvPool(gym.vector.VectorEnv[Any, Any, Any]):
    """A pool takes its seed as it is built, which can take minutes. So it is built by a reset, and anew with a seed."""

    def __init__(self, task: str, copies: int, /, **options: Any) -> None:
        if taken := sorted({"num_envs", "seed", "env_seed"} & set(options)):
            raise ConfigError(f"Leave {taken[0]} out of env_kwargs: EnvPool gets the run's own num_envs and seed.")
        self.num_envs, self._task, self._options = copies, task, options
        self._pool: Any = None
        spec = import_module("envpool").make_spec(task, num_envs=copies, **options)
        if spec.config.batch_size != copies:
            raise ConfigError(_ASYNC)
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}
        self.single_observation_space = spec.gymnasium_observation_space
        self.single_action_space = spec.gymnasium_action_space
        self.observation_space = batch_space(self.single_observation_space, copies)
        self.action_space = batch_space(self.single_action_space, copies)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if options:
            raise ConfigError("EnvPool takes no reset options.")
        if seed is not None or self._pool is None:
            self.close_extras()
            make = import_module("envpool").make_gymnasium
            self._pool = make(self._task, num_envs=self.num_envs, seed=(seed or 0) % _SEEDS, **self._options)
        return self._pool.reset()

    def step(self, actions: Any) -> Any:
        return self._pool.step(actions)

    def close_extras(self, **how: Any) -> None:
        if self._pool is not None:
            self._pool.close()
            self._pool = None
