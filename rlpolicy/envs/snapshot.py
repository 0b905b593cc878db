"""Putting an environment back in mid-episode, with no pickle of it."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np

from rlpolicy.credentials import stand_ins, translated
from rlpolicy.envs.attributes import attribute_hashes
from rlpolicy.envs.layers import layers, steps_as
from rlpolicy.envs.members import get_of, set_in
from rlpolicy.packing import packed, packed_where_possible, unpacked

MAX_EPISODE_STEPS = 20_000

# Wrappers whose `step` and `reset` come from these remember nothing.
_FORGETFUL = (
    *(gym.Wrapper, gym.ObservationWrapper, gym.RewardWrapper, gym.ActionWrapper),
    *(gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker, gym.vector.VectorWrapper),
)


class NotRestored(Exception):
    """Why an environment cannot be put back."""


def _saves_itself(layer: Any) -> bool:
    return all(hasattr(type(layer), name) for name in ("state_dict", "load_state_dict"))


def _settings_of(layer: Any) -> dict[str, Any]:
    """The attributes that may hold a credential: text, and small dicts."""
    return {name: x for name, x in vars(layer).items() if type(x) is str or (type(x) is dict and len(x) <= 100)}


def _needs_no_replay(wrapper: Any) -> bool:
    kind = type(wrapper)
    if _saves_itself(wrapper) or kind is gym.wrappers.TimeLimit or kind.__module__.startswith("pettingzoo."):
        return True
    return steps_as(wrapper, _FORGETFUL)


class EnvSnapshot:
    """Stands in for an environment's `reset` and `step`, and notes what it takes to get to the same point again.

    That is the state of its random generators before the episode, and the episode's actions. An environment with
    `state_dict` and `load_state_dict` is asked for its state instead, unless a wrapper without them remembers steps.
    """

    def __init__(self, env: Any) -> None:
        self.env, self.layers = env, layers(env)
        self._reset, self._step = env.reset, env.step
        self._is_direct = _saves_itself(self.layers[-1]) and all(map(_needs_no_replay, self.layers[:-1]))
        self._is_vector = isinstance(env, gym.vector.VectorEnv)
        self._room = 0 if self._is_direct or self._is_vector else MAX_EPISODE_STEPS + 1
        self._savers = [index for index, layer in enumerate(self.layers) if _saves_itself(layer)]
        # A state may repeat a credential that the environment was built with. One built for a resume has its own.
        self._stand_ins = stand_ins([_settings_of(self.layers[index]) for index in self._savers])
        self._generators: list[tuple[int, str]] | None = None
        self._start: dict[str, Any] = {}
        self._actions: list[Any] = []
        self._changes: list[Any] = []
        self._last: Any = None
        self.next_reset: Any = None
        env.reset, env.step = self.reset, self.step

    def reset(self, **how: Any) -> Any:
        """The environment's own, unless it has just been restored: then this shows where it is."""
        if self.next_reset is not None:
            (result,), self.next_reset = self.next_reset, None
            return result
        if self._room:
            self._start, self._changes = {"reset": how, "state": self._state()}, []
        self._last = self._reset(**how)
        self._actions = []  # only now, because a reset may take steps of its own
        if self._generators is None:  # a first reset makes them
            own = [(index, name, x) for index, layer in enumerate(self.layers) for name, x in vars(layer).items()]
            self._generators = [(index, name) for index, name, x in own if isinstance(x, np.random.Generator)]
        return self._last

    def step(self, action: Any) -> Any:
        """The environment's own."""
        if len(self._actions) < self._room:
            self._actions.append(action)
        self._last = result = self._step(action)
        return result

    def note(self, change: dict[str, Any]) -> None:
        """A setting is about to change within the episode: an attribute gets a `value`, or a method is called."""
        if len(self._changes) < self._room:
            values = (get_of(self.env, change["name"])[0], change["value"]) if "value" in change else None
            self._changes.append((len(self._actions), change["name"], copy.deepcopy(values)))

    def _replay(self, saved: dict[str, Any]) -> None:
        changes, actions = saved["changes"], saved["actions"][:MAX_EPISODE_STEPS]
        for _, name, (before, _) in reversed(changes):
            if not name.isidentifier() or name.startswith("__"):
                raise NotRestored("the checkpoint's settings are damaged")
            packed(get_of(self.env, name)[0])  # a file may replace nothing but plain data
            set_in(self.env, name, before)
        self.reset(**{name: saved["reset"][name] for name in ("seed", "options") if name in saved["reset"]})
        for time in range(len(actions) + 1):
            while changes and changes[0][0] == time:
                _, name, (_, value) = changes.pop(0)
                self.note({"name": name, "value": value})
                set_in(self.env, name, value)
            if time < len(actions):
                self.step(np.asarray(actions[time]) if saved["arrays"] else actions[time])

    def _state(self) -> dict[str, Any]:
        streams = [getattr(self.layers[index], name).bit_generator.state for index, name in self._generators or ()]
        return {"streams": streams, "layers": [copy.deepcopy(self.layers[i].state_dict()) for i in self._savers]}

    def _put(self, state: dict[str, Any]) -> None:
        for index, own in zip(self._savers, state["layers"], strict=True):
            self.layers[index].load_state_dict(translated(own, {v: k for k, v in self._stand_ins.items()}))
        for (index, name), stream in zip(self._generators or (), state["streams"], strict=False):
            getattr(self.layers[index], name).bit_generator.state = stream

    def _time_limits(self) -> list[Any]:
        return [layer for layer in self.layers if type(layer) is gym.wrappers.TimeLimit]

    def _evidence(self) -> Any:
        """What must be equal after a replay: the generators' states, and the last observation and reward."""
        shown = self._last[: 2 if len(self._last) == 5 else 1] if isinstance(self._last, tuple) else None
        return packed(self._state()["streams"]), packed_where_possible(shown)

    def _as_reset(self) -> Any:
        """The last result, as `reset` would give it."""
        if not isinstance(self._last, tuple) or len(self._last) != 5:
            return self._last
        obs, _, terminated, truncated, info = self._last
        if isinstance(terminated, dict):  # PettingZoo's, in which only the agents that play on are due
            over = {agent for flags in (terminated, truncated) for agent, flag in flags.items() if flag}
            return {agent: own for agent, own in obs.items() if own is not None and agent not in over}, info or {}
        return obs, info

    def saved(self) -> dict[str, Any]:
        """Plain data for `restore`."""
        saved = self._saved()
        return saved if "problem" in saved else saved | {"attributes": attribute_hashes(self.layers)}

    def _saved(self) -> dict[str, Any]:
        name = type(self.layers[-1]).__name__
        try:
            if self._is_direct:
                clocks = [limit._elapsed_steps for limit in self._time_limits()]
                return packed({"state": translated(self._state(), self._stand_ins), "clocks": clocks}) | {
                    "shown": packed_where_possible(self._as_reset())
                }
            if self._is_vector:
                return {"problem": f"{name} is a vector environment with no state_dict and load_state_dict"}
            if called := [method for _, method, values in self._changes if values is None]:
                return {"problem": f"{called[0]} was called within an episode, and {name} has no state_dict"}
            if max(len(self._actions), len(self._changes)) > MAX_EPISODE_STEPS:
                return {"problem": f"an episode had more than {MAX_EPISODE_STEPS:,} steps, and {name} no state_dict"}
            alike = all(isinstance(action, np.ndarray | np.generic) for action in self._actions)
            is_array = bool(self._actions) and isinstance(self._actions[0], np.ndarray)
            actions = np.stack(self._actions) if alike and self._actions else self._actions
            start = self._start | {"state": translated(self._start.get("state"), self._stand_ins)}
            return packed(start | {"actions": actions, "arrays": is_array, "changes": self._changes}) | {
                "evidence": self._evidence()
            }
        except Exception as error:  # whatever the environment's state_dict raises must not cost the weights
            return {"problem": f"the state of {name} could not be saved: {error}"}

    def restore(self, saved: dict[str, Any]) -> None:
        """Go back to that point. The environment must have been reset once."""
        if "problem" in saved:
            raise NotRestored(str(saved["problem"]))
        evidence, saved = saved.get("evidence"), unpacked(saved)
        self._put(saved["state"])
        if "shown" in saved:
            for limit, clock in zip(self._time_limits(), saved["clocks"], strict=True):
                limit._elapsed_steps = clock
            self._last = saved["shown"]
        else:
            self._replay(saved)
            if self._evidence() != evidence:
                raise NotRestored(
                    f"{type(self.layers[-1]).__name__} ended up elsewhere when its episode was played again. It may "
                    "have been changed, remember earlier episodes, or not draw from self.np_random. Give it "
                    "state_dict and load_state_dict"
                )
        self.next_reset = (self._as_reset(),)


class Shell(gym.Wrapper[Any, Any, Any, Any]):
    """Takes the diary in place of an environment that has no wrapper, which may copy itself or list its attributes."""

    def __getattr__(self, name: str) -> Any:
        if name == "env" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.env, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name in ("env", "reset", "step") or name.startswith("_")
        object.__setattr__(self, name, value) if is_own else setattr(self.env, name, value)


def shelled(env: Any) -> Any:
    """`env`, in a `Shell` if it needs one."""
    return Shell(env) if isinstance(env, gym.Env) and env is env.unwrapped else env


# These run where the environments do, through `apply`.


def _beneath_watchers(env: Any) -> Any:
    """A recording must see where a restored environment is, and none of the steps that took it there."""
    return _beneath_watchers(env.env) if getattr(type(env), "only_watches", False) else env


def _diary_of(env: Any) -> EnvSnapshot | None:
    owner = getattr(vars(_beneath_watchers(env)).get("step"), "__self__", None)
    return owner if isinstance(owner, EnvSnapshot) else None


def open_diary(env: Any) -> None:
    """Begin to take notes, at the next reset."""
    (_diary_of(env) or EnvSnapshot(_beneath_watchers(env))).next_reset = None


def close_diary(env: Any) -> None:
    """Leave the environment as it was."""
    if (diary := _diary_of(env)) is not None:
        for name, own in (("reset", diary._reset), ("step", diary._step)):
            delattr(diary.env, name)
            if getattr(diary.env, name) != own:  # it had been replaced before
                setattr(diary.env, name, own)


def note_change(env: Any, change: dict[str, Any]) -> None:
    """As `EnvSnapshot.note`, if there is a diary."""
    if (diary := _diary_of(env)) is not None:
        diary.note(change)


def read_diary(env: Any) -> dict[str, Any]:
    """Plain data for `follow_diary`."""
    diary = _diary_of(env)
    return {"problem": "an environment had been restarted"} if diary is None else diary.saved()


def unrestored_attribute(env: Any, saved: dict[str, Any]) -> str | None:
    """The first attribute of a restored environment that is not as it was. It may or may not matter."""
    diary, before = _diary_of(env), saved.get("attributes", {})
    assert diary is not None
    now = attribute_hashes(diary.layers)
    return next((str(name) for name in before if before[name] != now.get(name)), None)


def follow_diary(env: Any, saved: dict[str, Any]) -> str | None:
    """Restore the environment, so that its next `reset` only shows where it is; or say why that cannot be done."""
    diary = _diary_of(env)
    assert diary is not None
    try:
        diary.restore(saved)
    except NotRestored as error:
        return str(error)
    except Exception as error:  # the environment's own, or that of a damaged file
        return f"putting {type(diary.layers[-1]).__name__} back failed with {error!r:.200}"
    return None
