"""Recognising a tensor simulator's spaces and its way of resetting, by their shape. No simulator is imported."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from torch import Tensor

from rlpolicy.envs.attributes import layer_attribute
from rlpolicy.envs.factory import is_batched
from rlpolicy.envs.wrappers import layers
from rlpolicy.errors import ConfigError


def first_tensor(value: Any) -> Tensor | None:
    """The first leaf of a nested value, if it is a tensor."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return first_tensor(value[0]) if value else None
    return value if isinstance(value, Tensor) else None


def takes(function: Callable[..., Any], name: str) -> bool:
    """Whether a function names this parameter."""
    return name in inspect.signature(function).parameters


def observation_and_info(result: Any) -> tuple[Any, Any]:
    """What a `reset` returned, which need not include an info."""
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping | None):
        return result[0], result[1] or {}
    return result, {}


def probe(env: Any) -> Any:
    """The observations of a tensor simulator; `None` for any other environment. It may be reset to find out."""
    if not is_batched(env):
        return None
    if isinstance(layers(env)[-1], SyncVectorEnv | AsyncVectorEnv) and not any(
        hasattr(layer, "device") for layer in layers(env)
    ):
        return None
    if not hasattr(env, "reset") and not hasattr(env, "get_observations"):
        raise ConfigError(f"{type(env).__name__} needs a reset() or a get_observations() that gives the observations.")
    obs, _ = observation_and_info(start(env, None))
    if first_tensor(obs) is not None:
        return obs
    if isinstance(env, gym.Env | gym.vector.VectorEnv):
        return None
    raise ConfigError(
        f"{type(env).__name__} has num_envs, but its observations are not torch tensors: {obs!r:.80}. "
        "Return tensors, or for numpy arrays, derive it from gymnasium.vector.VectorEnv."
    )


def start(env: Any, seeds: list[int] | None, **how: Any) -> Any:
    """Reset all environments if that can be done, and return their observations, perhaps with an info."""
    if how and not (hasattr(env, "reset") and takes(env.reset, "options")):
        raise ConfigError(f"{type(env).__name__} has no reset() that takes options. Leave them out of the scenarios.")
    if seeds is not None and hasattr(env, "reset") and takes(env.reset, "seed"):
        has_copies = isinstance(layers(env)[-1], SyncVectorEnv | AsyncVectorEnv)
        result = env.reset(seed=seeds if has_copies else seeds[0], **how)
    else:
        if seeds is not None and callable(getattr(env, "seed", None)):
            env.seed(seeds[0])
        result = env.reset(**how) if hasattr(env, "reset") else None
    return env.get_observations() if result is None else result


def autoreset_mode(env: Any) -> AutoresetMode | None:
    """When an environment whose episode has ended is reset; `None` if nothing tells."""
    for holder in (env, layer_attribute(env, "cfg")):
        if isinstance(resets := layer_attribute(holder, "auto_reset"), bool):
            return AutoresetMode.SAME_STEP if resets else AutoresetMode.DISABLED
    metadata = layer_attribute(env, "metadata") or {}
    if declared := layer_attribute(env, "autoreset_mode") or metadata.get("autoreset_mode"):
        return AutoresetMode(declared)
    if hasattr(env, "get_observations") or layer_attribute(env, "episode_length_buf") is not None:
        return AutoresetMode.SAME_STEP
    if hasattr(env, "reset_at") or layer_attribute(env, "elapsed_steps") is not None:
        return AutoresetMode.DISABLED
    if isinstance(env, gym.vector.VectorEnv):
        raise ConfigError(
            f"{type(env).__name__} does not say when it resets an environment whose episode has ended. Set its "
            "metadata['autoreset_mode'] to the SAME_STEP, NEXT_STEP or DISABLED of gymnasium.vector.AutoresetMode."
        )
    if takes(env.reset, "env_ids"):
        raise ConfigError(
            f"{type(env).__name__}.reset takes env_ids, so it may or may not expect to be called when an episode ends. "
            "Set its attribute auto_reset: True if step() resets such environments, and False if it does not."
        )
    return None


def has_finite_horizon(env: Any) -> bool:
    """Whether the time limit is part of the task. Isaac Lab and mjlab leave it to the learner to heed that setting."""
    return layer_attribute(layer_attribute(env, "cfg"), "is_finite_horizon") is True


def reset_some(env: Any, ended: Tensor) -> Any:
    """Reset the environments that are marked, and return all observations. It has to wait for the device."""
    indices = ended.nonzero()[:, 0]
    if hasattr(env, "reset_at"):
        if len(indices) == len(ended):
            return env.reset()
        *others, last = indices.tolist()
        quietly = {"return_observations": False} if takes(env.reset_at, "return_observations") else {}
        for index in others:
            env.reset_at(index, **quietly)
        return env.reset_at(last)
    if takes(env.reset, "env_ids"):
        return env.reset(env_ids=indices)
    if isinstance(layers(env)[-1], SyncVectorEnv | AsyncVectorEnv):
        return env.reset(options={"reset_mask": ended})
    return env.reset(options={"env_idx": indices, "reset_mask": ended})


def own_time_outs(env: Any, dones: Tensor) -> Tensor:
    """Which `dones` are time-outs, where the step does not say. VMAS tells it in other ways; for the rest, none are."""
    if hasattr(scenario := getattr(env, "scenario", None), "done"):
        return ~scenario.done()  # type: ignore[union-attr]
    if isinstance(steps := getattr(env, "steps", None), Tensor) and getattr(env, "max_steps", None):
        return steps >= env.max_steps
    return torch.zeros_like(dones)


def agent_keys(env: Any) -> dict[str, Any] | None:
    """With several agents: each one's name, and its key or index in what the simulator gives and takes."""
    agents, parts = getattr(env, "agents", None), getattr(getattr(env, "action_space", None), "spaces", None)
    if parts is None or hasattr(env, "single_action_space") or not (agents or hasattr(env, "n_agents")):
        return None
    unnamed = list(parts) if isinstance(parts, Mapping) else [f"agent_{index}" for index in range(len(parts))]
    names = [str(getattr(agent, "name", agent)) for agent in agents or unnamed]
    if not len(set(names)) == len(names) == len(parts):
        raise ConfigError(f"{type(env).__name__} needs one action space, and a name of its own, for each of {names}.")
    return {name: name if isinstance(parts, Mapping) else index for index, name in enumerate(names)}


def spaces_of(env: Any, obs: Any, key: Any = None) -> tuple[gym.Space[Any], gym.Space[Any]]:
    """One environment's observation space and action space; with a `key`, those of that agent."""
    if key is not None:
        return _space_like(obs[key]), _converted(env.action_space.spaces[key])
    if hasattr(env, "num_actions") and not hasattr(env, "single_action_space"):
        return _space_like(obs), spaces.Box(-np.inf, np.inf, (int(env.num_actions),), np.float32)
    seen, actions = (layer_attribute(env, f"single_{name}_space") for name in ("observation", "action"))
    if actions is None:
        raise ConfigError(f"{type(env).__name__} must have single_action_space, or num_actions for unbounded numbers.")
    return _space_like(obs) if seen is None else _converted(seen), _converted(actions)


def _converted(space: Any) -> gym.Space[Any]:
    """A space of another library as Gymnasium's."""
    if isinstance(space, gym.Space):
        return space
    if isinstance(parts := getattr(space, "spaces", None), Mapping):
        return spaces.Dict({key: _converted(part) for key, part in parts.items()})
    if parts is not None:
        return spaces.Tuple(map(_converted, parts))
    if hasattr(space, "nvec"):
        return spaces.MultiDiscrete(space.nvec)
    if hasattr(space, "n"):
        return spaces.MultiBinary(space.n) if space.shape else spaces.Discrete(space.n)
    if not hasattr(space, "low"):
        raise ConfigError(f"The space {space!r:.200} is not supported. Declare it with gymnasium.spaces.")
    shape, dtype = tuple(map(int, space.shape)), np.dtype(space.dtype)
    low, high = (np.broadcast_to(np.asarray(bound, dtype), shape) for bound in (space.low, space.high))
    return spaces.Box(low, high, shape, dtype.type)


def _space_like(obs: Any) -> gym.Space[Any]:
    """The widest space that holds one row of these observations."""
    if isinstance(obs, Mapping):
        return spaces.Dict({key: _space_like(part) for key, part in obs.items()})
    if not isinstance(obs, Tensor):
        raise ConfigError(f"The observations must be tensors, or a dict of them, but one is {obs!r:.80}.")
    shape = tuple(obs.shape[1:])
    if obs.dtype in (torch.bool, torch.uint8):
        return spaces.Box(0, 1 if obs.dtype == torch.bool else 255, shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, shape, np.float32 if obs.is_floating_point() else np.int64)
