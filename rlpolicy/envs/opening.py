"""Choosing how a recipe's environments are vectorised."""

import os
from typing import Any

import gymnasium as gym

from rlpolicy.envs.envpool import refuse_async
from rlpolicy.envs.factory import EnvFactory
from rlpolicy.envs.games import AgentEnvs
from rlpolicy.envs.vector import Envs, GymVectorEnvs, Narrow, PlainEnvs
from rlpolicy.envs.workers.options import WorkerOptions
from rlpolicy.envs.zoo import is_multi_agent
from rlpolicy.errors import ConfigError

VECTORIZATIONS = ("auto", "sync", "native", "workers")

# A native vector step has a fixed cost of several plain ones.
_NATIVE_FROM = 16


def open_envs(
    recipe: EnvFactory,
    num_envs: int | None,
    default_count: int,
    vectorization: str,
    narrow: Narrow,
    workers: WorkerOptions | None = None,
) -> Envs | AgentEnvs:
    """`num_envs` environments; if that is `None`, as many as the user built, or else `default_count`."""
    count = num_envs or (1 if recipe.is_instance else default_count)
    if vectorization == "workers":
        if os.name != "posix":
            raise ConfigError("Worker processes need Linux or macOS. Use vectorization 'auto', or WSL.")
        from rlpolicy.envs.workers.groups import open_in_workers

        return open_in_workers(recipe, count, narrow, workers or WorkerOptions())
    if recipe.is_envpool or (vectorization == "native" and recipe.has_native):
        return _adapt_vector(recipe.make_native(count), count, narrow)
    first = recipe.make()
    if isinstance(first, gym.vector.VectorEnv):
        return _adapt_vector(first, num_envs, narrow)
    if vectorization == "native":
        raise ConfigError(f"{recipe.name} has no native vector version. Use vectorization 'auto' or 'sync'.")
    if recipe.is_instance and count > 1:
        raise ConfigError(f"One built environment cannot make num_envs={count}. Pass its id or its class.")
    wants_native = vectorization == "auto" and count >= _NATIVE_FROM and not recipe.wrappers
    if wants_native and recipe.has_native and (native := _equal_native(recipe, count, first, narrow)):
        first.close()
        return native
    others: list[Any] = [recipe.make() for _ in range(count - 1)]
    return (AgentEnvs if is_multi_agent(first) else PlainEnvs)([first, *others], narrow)


def _adapt_vector(env: Any, num_envs: int | None, narrow: Narrow) -> Envs:
    if num_envs not in (None, env.num_envs):
        raise ConfigError(f"num_envs is {num_envs}, but the vector environment has {env.num_envs}. Leave num_envs out.")
    refuse_async(env.unwrapped)
    return GymVectorEnvs(env, narrow)


def _equal_native(recipe: EnvFactory, count: int, plain: gym.Env[Any, Any], narrow: Narrow) -> Envs | None:
    try:
        native = _adapt_vector(recipe.make_native(count), count, narrow)
    except ConfigError:  # it may not take the same env_kwargs
        return None
    if (native.observations.space, native.actions.space) == (narrow(plain.observation_space), plain.action_space):
        return native
    native.close()
    return None
