"""Saving an environment in mid-episode and restoring it, without pickling it."""

import copy
import inspect
import random
import zlib
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import gymnasium as gym
import numpy as np

from rlpolicy.checkpoints.migrations import upgrade_actions
from rlpolicy.credentials import stand_ins, translated
from rlpolicy.envs.attributes import get_attribute, set_attribute
from rlpolicy.envs.wrappers import inherits_step_and_reset, is_plain_zoo_wrapper, layers
from rlpolicy.packing import as_columns, as_rows, packed, packed_where_possible, unpacked

MAX_EPISODE_STEPS = 20_000

# These bound the time that checksums add to a checkpoint. Anything larger is nearly always read-only data.
_MAX_HASHED_VALUES = 2000
_MAX_HASHED_BYTES = 2**20
_MAX_HASHED_DEPTH = 4
_BOOKKEEPERS = (gym.wrappers.RecordEpisodeStatistics, gym.wrappers.PassiveEnvChecker, gym.wrappers.RecordVideo)

# A wrapper that inherits its `step` and `reset` from these keeps no state between steps.
_STATELESS = (
    *(gym.Wrapper, gym.ObservationWrapper, gym.RewardWrapper, gym.ActionWrapper),
    *(gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker, gym.vector.VectorWrapper),
)


class NotRestored(Exception):
    """Unfinished episodes cannot be saved or restored. The message says why."""


class EnvSnapshot:
    """Forwards `reset` and `step` to an environment, and records what it takes to reach the same point again.

    That is the state of its random generators before the episode, and the episode's actions, which are replayed.
    An environment with `state_dict` and `load_state_dict` is asked for its state instead, unless a wrapper without
    those methods has state of its own. The keys of `state_dict` are part of the checkpoint format.

    Args:
        env: The environment with its wrappers.
        target: What to call `reset` and `step` on: `env` itself, or its `RewardTap`.

    Attributes:
        saves_itself: Whether it is asked for its state, so that nothing need be recorded.
    """

    def __init__(self, env: Any, target: Any) -> None:
        self._env, self._target, self._layers = env, target, layers(env)
        self._name = type(self._layers[-1]).__name__
        self._savers = [layer for layer in self._layers if _has_state_dict(layer)]
        self.saves_itself = _has_state_dict(self._layers[-1]) and all(map(_needs_no_replay, self._layers[:-1]))
        self._is_vector = isinstance(env, gym.vector.VectorEnv)
        # One more than the limit, which shows that an episode was too long.
        self._capacity = 0 if self.saves_itself or self._is_vector else MAX_EPISODE_STEPS + 1
        # A state may repeat a credential that the environment was built with, which must not be saved.
        self._stand_ins = stand_ins([_settings_of(layer) for layer in self._savers])
        self._generators: list[tuple[Any, str]] | None = None
        self._episode_start: dict[str, Any] = {}
        self._actions: list[Any] = []
        self._changes: list[Any] = []
        self._last_result: Any = None

    def reset(self, **how: Any) -> Any:
        """Reset the environment, and begin a new record."""
        if self._capacity:
            self._episode_start = {"reset": how, "state": self._state()}
            self._actions, self._changes = [], []
        self._last_result = self._target.reset(**how)
        if self._generators is None:  # the first reset creates them
            self._generators = [
                (layer, name)
                for layer in self._layers
                for name, value in vars(layer).items()
                if isinstance(value, np.random.Generator)
            ]
        return self._last_result

    def step(self, action: Any) -> Any:
        """Step the environment, and record the action."""
        if len(self._actions) < self._capacity:
            self._actions.append(dict(action) if type(action) is dict else action)  # it may pop the agents' actions
        self._last_result = result = self._target.step(action)
        return result

    def note_change(self, change: dict[str, Any]) -> None:
        """Record that the attribute `change["name"]` is about to get a `"value"`, or that method to be called."""
        if len(self._changes) < self._capacity:
            values = (get_attribute(self._env, change["name"])[0], change["value"]) if "value" in change else None
            self._changes.append((len(self._actions), change["name"], copy.deepcopy(values)))

    def as_reset(self) -> Any:
        """The latest result, in the form that `reset` returns."""
        if not isinstance(self._last_result, tuple) or len(self._last_result) != 5:
            return self._last_result
        obs, _, terminated, truncated, info = self._last_result
        if isinstance(terminated, dict):  # with several agents, only the agents that play on are observed
            ended = {agent for flags in (terminated, truncated) for agent, flag in flags.items() if flag}
            return {agent: own for agent, own in obs.items() if own is not None and agent not in ended}, info or {}
        return obs, info

    def state_dict(self) -> dict[str, Any]:
        """Plain data for `load_state_dict`; or only a `"problem"`, if the episode cannot be saved."""
        if problem := self._unsupported_reason():
            return {"problem": problem}
        try:
            saved = self._own_state() if self.saves_itself else self._record()
        except Exception as error:  # a failure in the environment's state_dict must not lose the checkpoint
            return {"problem": f"the state of {self._name} could not be saved: {error}"}
        return saved | {"attributes": _attribute_checksums(self._layers)}

    def load_state_dict(self, saved: dict[str, Any]) -> str | None:
        """Return to the saved point, or raise `NotRestored`. The environment must have been reset once.

        Returns:
            The first attribute that differs from its saved checksum, if there is one. It may or may not matter.
        """
        if "problem" in saved:
            raise NotRestored(str(saved["problem"]))
        try:
            self._restore(saved)
        except NotRestored:
            raise
        except Exception as error:  # from the environment, or from a damaged file
            raise NotRestored(f"restoring {self._name} failed with {error!r:.200}") from error
        before, now = saved.get("attributes", {}), _attribute_checksums(self._layers)
        # PettingZoo's own wrappers keep only what they last saw, which they ask for again.
        guards = tuple(f"{type(layer).__name__}." for layer in self._layers[:-1] if is_plain_zoo_wrapper(layer))
        changed = (str(name) for name in before if before[name] != now.get(name))
        return next((name for name in changed if not name.startswith(guards)), None)

    def _unsupported_reason(self) -> str | None:
        if self.saves_itself:
            return None
        if self._is_vector:
            return f"{self._name} is a vector environment with no state_dict and load_state_dict"
        if called := [method for _, method, values in self._changes if values is None]:
            return f"{called[0]} was called within an episode, and {self._name} has no state_dict"
        if max(len(self._actions), len(self._changes)) > MAX_EPISODE_STEPS:
            return f"an episode had more than {MAX_EPISODE_STEPS:,} steps, and {self._name} has no state_dict"
        return None

    def _own_state(self) -> dict[str, Any]:
        clocks = [limit._elapsed_steps for limit in self._time_limits()]
        state = packed({"state": translated(self._state(), self._stand_ins), "clocks": clocks})
        return state | {"shown": packed_where_possible(self.as_reset())}

    def _record(self) -> dict[str, Any]:
        start = self._episode_start | {"state": translated(self._episode_start.get("state"), self._stand_ins)}
        record = packed(start | {"actions": as_columns(self._actions), "changes": self._changes})
        return record | {"evidence": self._evidence()}

    def _restore(self, packed_state: dict[str, Any]) -> None:
        saved = unpacked(packed_state)
        self._set_state(saved["state"])
        if "shown" in saved:
            for limit, clock in zip(self._time_limits(), saved["clocks"], strict=True):
                limit._elapsed_steps = clock
            self._last_result = saved["shown"]
            return
        self._replay(saved)
        if self._evidence() != packed_state.get("evidence"):
            raise NotRestored(
                f"{self._name} ended up elsewhere when its episode was played again. It may have been changed, "
                "remember earlier episodes, or not draw from self.np_random. Give it state_dict and load_state_dict"
            )

    def _replay(self, saved: dict[str, Any]) -> None:
        changes, actions = saved["changes"], as_rows(upgrade_actions(saved))[:MAX_EPISODE_STEPS]
        for _, name, (before, _) in reversed(changes):
            if not name.isidentifier() or name.startswith("__"):
                raise NotRestored("the checkpoint's settings are damaged")
            packed(get_attribute(self._env, name)[0])  # raises unless it is plain data, all that a file may replace
            set_attribute(self._env, name, before)
        self.reset(**{name: saved["reset"][name] for name in ("seed", "options") if name in saved["reset"]})
        for time in range(len(actions) + 1):
            while changes and changes[0][0] == time:
                _, name, (_, value) = changes.pop(0)
                self.note_change({"name": name, "value": value})
                set_attribute(self._env, name, value)
            if time < len(actions):
                self.step(actions[time])

    def _streams(self) -> list[Any]:
        return [getattr(layer, name).bit_generator.state for layer, name in self._generators or ()]

    def _state(self) -> dict[str, Any]:
        return {"streams": self._streams(), "layers": [copy.deepcopy(layer.state_dict()) for layer in self._savers]}

    def _set_state(self, state: dict[str, Any]) -> None:
        credentials = {stand_in: credential for credential, stand_in in self._stand_ins.items()}
        for layer, own in zip(self._savers, state["layers"], strict=True):
            layer.load_state_dict(translated(own, credentials))
        for (layer, name), stream in zip(self._generators or (), state["streams"], strict=False):
            getattr(layer, name).bit_generator.state = stream

    def _time_limits(self) -> list[Any]:
        return [layer for layer in self._layers if type(layer) is gym.wrappers.TimeLimit]

    def _evidence(self) -> Any:
        """What must be equal after a replay: the generators' states, and the last observation and reward."""
        result, shown = self._last_result, None
        if isinstance(result, tuple):
            shown = result[:2] if len(result) == 5 else result[:1]
        return packed(self._streams()), packed_where_possible(shown)


def _has_state_dict(layer: Any) -> bool:
    return all(hasattr(type(layer), name) for name in ("state_dict", "load_state_dict"))


def _needs_no_replay(wrapper: Any) -> bool:
    kind = type(wrapper)
    if _has_state_dict(wrapper) or kind is gym.wrappers.TimeLimit or is_plain_zoo_wrapper(wrapper):
        return True
    return inherits_step_and_reset(wrapper, _STATELESS)


def _settings_of(layer: Any) -> dict[str, Any]:
    """The attributes that may hold a credential: text, and small dicts."""
    return {name: x for name, x in vars(layer).items() if type(x) is str or (type(x) is dict and len(x) <= 100)}


def _attribute_checksums(stack: list[Any]) -> dict[str, int]:
    """A checksum of the numbers in each attribute of an environment and its wrappers, by a name such as `Shop.day`."""
    checksums = {}
    for layer in stack:
        if isinstance(layer, _BOOKKEEPERS):
            continue
        for name, value in vars(layer).items():
            checksum = 0
            for piece in islice(_numbers(value, _MAX_HASHED_DEPTH, set(map(id, stack))), _MAX_HASHED_VALUES):
                checksum = zlib.crc32(piece, checksum)
            if checksum and name != "_np_random_seed":  # where Gymnasium keeps the first reset's seed
                checksums[f"{type(layer).__name__}.{name}"] = checksum
    return checksums


def _numbers(value: Any, depth: int, seen: set[int]) -> Iterator[bytes]:
    """The bytes of each number, array and generator within `value`; of anything else, none."""
    if isinstance(value, np.random.Generator):
        value = value.bit_generator.state
    elif isinstance(value, np.random.RandomState):
        value = value.get_state()
    elif type(value) is random.Random:
        value = np.array(value.getstate()[1])
    if isinstance(value, int | float | np.number | np.bool_):
        yield str(value).encode()
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.nbytes <= _MAX_HASHED_BYTES:
        yield value.tobytes()
    else:
        yield b""
        for part in _parts(value, seen) if depth else ():
            yield from _numbers(part, depth - 1, seen)


def _parts(value: Any, seen: set[int]) -> Any:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple | deque):
        return value
    is_code = callable(value) or inspect.ismodule(value)
    if id(value) in seen or is_code or isinstance(value, gym.Space | gym.envs.registration.EnvSpec):
        return ()
    seen.add(id(value))
    return getattr(value, "__dict__", {}).values()
