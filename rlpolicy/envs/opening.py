"""Opening a factory's environments as a group, with the vectorisation that the user asked for."""

from typing import Any

import gymnasium as gym

from rlpolicy.envs.conventions import probe
from rlpolicy.envs.envpool import refuse_async
from rlpolicy.envs.factory import EnvFactory, is_batched, is_multi_agent
from rlpolicy.envs.group import EnvHandle, LocalBackend, refuse_shared_copies
from rlpolicy.envs.multi_agent import AgentEnvHandle, AgentEnvs
from rlpolicy.envs.simulator import Simulator
from rlpolicy.envs.vector import Envs, GymVectorEnvs, Narrow, PlainEnvs
from rlpolicy.envs.workers import IN_WORKERS, WorkerBackend, WorkerOptions
from rlpolicy.errors import ConfigError

VECTORIZATIONS = ("auto", "sync", "native", *IN_WORKERS)

# A native vector step has a fixed cost of several plain ones, so `auto` picks it only from this many environments.
_NATIVE_FROM = 16


def open_envs(
    factory: EnvFactory,
    num_envs: int | None,
    default_count: int,
    vectorization: str,
    narrow: Narrow,
    workers: WorkerOptions | None = None,
) -> Envs | AgentEnvs | Simulator:
    """`num_envs` environments; if that is `None`, as many as the user built, or else `default_count`."""
    count = num_envs or factory.copies or (1 if factory.is_instance else default_count)
    if factory.copies not in (None, count):
        raise ConfigError(f"num_envs is {num_envs}, but env lists {factory.copies} copies. Leave num_envs out.")
    if vectorization in IN_WORKERS:
        return _open_in_workers(factory, count, narrow, workers or WorkerOptions())
    if factory.is_envpool or (vectorization == "native" and factory.has_native):
        return _adapt_vector(factory.make_native(count), count, narrow)
    first = factory.make()
    if factory.copies is not None and is_batched(first):
        raise ConfigError("A list as env must make ordinary environments, but env[0] gives a vector environment.")
    if (observations := probe(first)) is not None:
        simulator = Simulator(first, observations, narrow)
        if num_envs not in (None, simulator.count):
            raise ConfigError(
                f"num_envs is {num_envs}, but the simulator has {simulator.count}. Leave num_envs out, and give the "
                "number to the simulator itself, for example in env_kwargs."
            )
        return simulator
    if isinstance(first, gym.vector.VectorEnv):
        return _adapt_vector(first, num_envs, narrow)
    if vectorization == "native":
        raise ConfigError(f"{factory.name} has no native vector version. Use vectorization 'auto' or 'sync'.")
    if factory.is_instance and count > 1:
        raise ConfigError(f"One built environment cannot make num_envs={count}. Pass its id or its class.")
    wants_native = vectorization == "auto" and count >= _NATIVE_FROM and not factory.wrappers
    if wants_native and factory.has_native and (native := _equal_native(factory, count, first, narrow)):
        first.close()
        return native
    return group_of([first, *map(factory.make, range(1, count))], narrow)


def group_of(envs: list[Any], narrow: Narrow) -> PlainEnvs | AgentEnvs:
    """Ordinary environments that are built already, as a group in this process."""
    refuse_shared_copies(envs)
    if is_multi_agent(envs[0]):
        return AgentEnvs(LocalBackend([AgentEnvHandle(env) for env in envs]), narrow)
    return PlainEnvs(LocalBackend([EnvHandle(env) for env in envs]), narrow)


def _open_in_workers(factory: EnvFactory, count: int, narrow: Narrow, options: WorkerOptions) -> Envs | AgentEnvs:
    backend = WorkerBackend(factory, count, options)
    try:
        return AgentEnvs(backend, narrow) if backend.is_multi_agent else PlainEnvs(backend, narrow)
    except BaseException:
        backend.close()
        raise


def _adapt_vector(env: Any, num_envs: int | None, narrow: Narrow) -> Envs:
    if num_envs not in (None, env.num_envs):
        raise ConfigError(f"num_envs is {num_envs}, but the vector environment has {env.num_envs}. Leave num_envs out.")
    if not (hasattr(env, "single_observation_space") and hasattr(env, "single_action_space")):
        raise ConfigError(
            f"{type(env).__name__} is a VectorEnv without single_observation_space and single_action_space. Set them "
            "to one environment's spaces. If its rows are the agents of a PettingZoo environment, pass that instead."
        )
    refuse_async(env.unwrapped)
    return GymVectorEnvs(env, narrow)


def _equal_native(factory: EnvFactory, count: int, plain: gym.Env[Any, Any], narrow: Narrow) -> Envs | None:
    """The native vector version, if it can be built and has the same spaces as the `plain` one."""
    try:
        native = _adapt_vector(factory.make_native(count), count, narrow)
    except ConfigError:  # it may not take the same env_kwargs
        return None
    if (native.observations.space, native.actions.space) == (narrow(plain.observation_space), plain.action_space):
        return native
    native.close()
    return None
