"""What every group of environments offers, whatever their kind and whichever process they are in."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from rlpolicy.envs.attributes import MaskAttribute, call_method, get_attribute, has_method, set_attribute
from rlpolicy.envs.restarts import EnvRestarts
from rlpolicy.envs.snapshot import EnvSnapshot, NotRestored
from rlpolicy.envs.waiting import StepTimer, StepTimes
from rlpolicy.envs.wrappers import RewardTap, has_reward_wrapper, refuse_misleading_wrappers
from rlpolicy.errors import ConfigError
from rlpolicy.packing import packed, unpacked


class EnvHandle:
    """One built environment, and what rlpolicy keeps about it. Every reset and step goes through here.

    It lives in the environment's own process. The environment and its wrappers are called, but never modified.

    Attributes:
        env: The environment with its wrappers. A vector environment counts as one.
        is_resuming: Whether it was just restored. Its next `reset` then only reports where it is.
    """

    _has_agents = False

    def __init__(self, env: Any) -> None:
        self._mask_name = ""
        self._take(env)

    def _take(self, env: Any) -> None:
        refuse_misleading_wrappers(env)
        self.env, self.is_resuming = env, False
        self._tap = RewardTap(env, self._has_agents) if has_reward_wrapper(env) else None
        self._snapshot: EnvSnapshot | None = None
        self._timer = StepTimer(self._tap or env)
        self._target = self._tap or env
        self._mask_attribute: MaskAttribute | None = None

    def rebuild(self, make: Callable[[], Any]) -> None:
        """Close the environment, which may have failed, and go on with a new one."""
        with suppress(Exception):
            self.env.close()
        had_snapshot = self._snapshot is not None
        self._take(make())
        if had_snapshot:
            self.start_snapshot()

    def reset(self, **how: Any) -> Any:
        """What the environment's `reset` returns."""
        if self.is_resuming and self._snapshot is not None:
            self.is_resuming = False
            return self._snapshot.as_reset()
        return self._target.reset(**how)

    def step(self, action: Any) -> Any:
        """What the environment's `step` returns."""
        return self._target.step(action)

    @property
    def raw_reward(self) -> Any:
        """The latest step's reward beneath the reward wrappers; `None` if the step's own is the one to report."""
        return None if self._tap is None else self._tap.reward

    def use_mask_attribute(self, name: str) -> bool:
        """Have `read_mask` read this attribute or method. Returns whether it exists already."""
        self._mask_name, self._mask_attribute = name, None
        return MaskAttribute(self.env, name).exists

    def read_mask(self) -> Any:
        """The raw action mask."""
        # Looked up late, because an environment in a new worker may only create it in `reset`.
        if self._mask_attribute is None or not self._mask_attribute.exists:
            self._mask_attribute = MaskAttribute(self.env, self._mask_name)
        return self._mask_attribute.read()

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(env, *arguments)`."""
        return function(self.env, *arguments)

    def start_snapshot(self) -> None:
        """Record each episode from the next reset on, so that it can be saved."""
        self._target = self._snapshot = EnvSnapshot(self.env, self._timer)
        self.is_resuming = False

    def step_times(self) -> StepTimes:
        """How long the first steps after `start_snapshot` took."""
        return self._timer.times

    def note_change(self, change: dict[str, Any]) -> None:
        """As `EnvSnapshot.note_change`, if episodes are being recorded."""
        if self._snapshot is not None:
            self._snapshot.note_change(change)

    def state_dict(self) -> tuple[dict[str, Any], Any]:
        """The snapshot, and notes on the episode that the environment itself does not hold."""
        if self._snapshot is None:
            return {"problem": "the episodes were not being recorded"}, None
        return self._snapshot.state_dict(), None

    def load_state_dict(self, saved: dict[str, Any], notes: Any) -> str | None:
        """As `EnvSnapshot.load_state_dict`."""
        if self._snapshot is None:
            raise NotRestored("the episodes are not being recorded")
        differing = self._snapshot.load_state_dict(saved)
        self.is_resuming = True
        return differing


class EnvBackend(ABC):
    """Where a group's handles are: in this process, or in workers. The defaults suit this process.

    Attributes:
        indices: Those of the environments.
        handles: For each, its `EnvHandle`, or an object whose `reset` and `step` return what a worker has sent.
    """

    indices: range
    handles: Sequence[Any] = ()

    @abstractmethod
    def call(self, method: str, arguments: Mapping[int, Sequence[Any]]) -> list[Any]:
        """Call a method of the handle of each environment that has `arguments`, and return the results."""

    def call_all(self, method: str, *arguments: Any) -> list[Any]:
        """Call a method of every handle with the same arguments."""
        return self.call(method, dict.fromkeys(self.indices, arguments))

    def configure(self, method: str, *arguments: Any) -> list[Any]:
        """`call_all`, for a setting that the environments of a replaced worker must get too."""
        return self.call_all(method, *arguments)

    def built(self) -> list[Any]:
        """The environments themselves."""
        raise ConfigError("The environments are in worker processes. Reach them with call, get_attr or set_attr.")

    def send_resets(self, seeds: Mapping[int, int | None], how: Mapping[str, Any]) -> None:
        """Announce that these handles will be reset, so that workers can do it in parallel."""
        return None

    def send_steps(self, actions: Sequence[Any], restart: bool, info_keys: Sequence[str] | None) -> Collection[int]:
        """Announce a step of every handle, and with `restart` a reset where it ends an episode.

        If `info_keys` are given, the other keys of an `info` may be dropped, except at an episode's end.

        Returns:
            The environments whose episode was lost with a worker. Each has begun a new one instead of stepping.
        """
        return ()

    def fetch_extras(self) -> None:
        """Announce a call of the handles' `read_mask` or `state`."""
        return None

    def has_lost_episodes(self) -> bool:
        """Whether a worker has been replaced since the last step."""
        return False

    def on_restart(self, hook: Callable[["EnvGroup"], Any]) -> None:
        """As `EnvGroup.on_restart`."""
        return None

    def random_streams(self) -> dict[int, Any]:
        """The state of each worker's global generators, by the index of its first environment."""
        return {}

    def set_random_streams(self, streams: Mapping[int, Any]) -> None:
        """The inverse of `random_streams`, which may have been taken with other workers."""
        return None

    def close(self) -> None:
        """Close the environments."""
        for env in self.built():
            env.close()


class LocalBackend(EnvBackend):
    """Environments in this process."""

    def __init__(self, handles: Sequence[EnvHandle]) -> None:
        self.handles, self.indices = handles, range(len(handles))

    def call(self, method: str, arguments: Mapping[int, Sequence[Any]]) -> list[Any]:
        return [getattr(self.handles[index], method)(*own) for index, own in arguments.items()]

    def built(self) -> list[Any]:
        return [handle.env for handle in self.handles]


class EnvGroup:
    """The base of `Envs` and `AgentEnvs`: everything but resetting and stepping.

    Attributes:
        restarts: Set this to have environments that raise certain exceptions rebuilt.
    """

    count: int
    restarts: EnvRestarts | None = None
    _steps_taken = 0

    def __init__(self, backend: EnvBackend) -> None:
        self.backend = backend
        self._deferred: dict[int, Exception] = {}

    def built(self) -> list[Any]:
        """Each environment with its wrappers, or the one vector environment. They must be in this process."""
        return self.backend.built()

    def apply(self, function: Callable[..., Any], arguments: Sequence[Any] | None = None) -> list[Any]:
        """`function(env)`, or `function(env, arguments[i])`, for each built environment, in its own process.

        With workers, the function, its arguments and its results must be picklable.
        """
        if arguments is None:
            return self.backend.call_all("apply", function)
        each = zip(self.backend.indices, arguments, strict=True)
        return self.backend.call("apply", {index: (function, argument) for index, argument in each})

    def is_method(self, name: str) -> bool:
        """Whether the environments' `name` is a method."""
        return any(self.apply(partial(has_method, name=_checked_name(name))))

    def get_attr(self, name: str) -> list[Any]:
        """Each environment's value of an attribute."""
        return [value for values in self.apply(partial(get_attribute, name=_checked_name(name))) for value in values]

    def set_attr(self, name: str, value: Any) -> None:
        """Set an attribute of every environment. A method is never replaced."""
        if self.is_method(name):
            raise ConfigError(f"{name} is a method of the environment. Use data.call({name!r}, ...).")
        self.apply(partial(set_attribute, name=name, value=value))

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every environment, and return the results."""
        if _checked_name(name) in ("reset", "step", "close"):
            raise ConfigError(f"Calling {name} would disturb the episodes that are being collected.")
        results = self.apply(partial(call_method, name=name, args=args, kwargs=kwargs))
        return [value for values in results for value in values]

    def restarts_after(self, error: Exception) -> bool:
        """Whether an environment that raises this is rebuilt."""
        return self.restarts is not None and self.restarts.applies_to(error)

    def defer(self, error: Exception, index: int) -> None:
        """Have an environment that has raised `error` between steps rebuilt at its next one; or raise the error."""
        if not self.restarts_after(error):
            error.add_note(f"It was raised by environment {index}.")
            raise error
        self._deferred[index] = error

    def rebuild_after(self, error: Exception, index: int) -> int:
        """Replace an environment that has raised `error`, and return the seed to reset it with; or raise the error."""
        self.defer(error, index)
        assert self.restarts is not None
        return self.restarts.rebuild(self.backend, index, self._deferred.pop(index), self._steps_taken)

    def replace(self, index: int, make: Callable[[], Any]) -> None:
        """Close an environment, and put a new one with the same spaces in its place. It must be reset."""
        self.backend.call("rebuild", {index: (make,)})

    def on_restart(self, hook: Callable[["EnvGroup"], Any]) -> None:
        """Whenever a worker is replaced, call `hook` with its new environments, before their first reset."""
        self.backend.on_restart(hook)

    def start_snapshots(self) -> None:
        """Record each episode from the next reset on, which `state_dict` and `load_state_dict` need."""
        self.backend.configure("start_snapshot")

    def note_change(self, change: dict[str, Any]) -> None:
        """Call this before `set_attr` or `call` changes a setting, so that a replay can repeat the change.

        Args:
            change: The `"name"` of the attribute or method, and for an attribute its new `"value"`.
        """
        _checked_name(change["name"])
        self.backend.call_all("note_change", change)

    def state_dict(self) -> dict[str, Any]:
        """The unfinished episodes as packed plain data. Raises `NotRestored` if a worker has just lost some."""
        snapshots, notes = map(list, zip(*self.backend.call_all("state_dict"), strict=True))
        for index, streams in self.backend.random_streams().items():
            notes[index] = (notes[index] or {}) | {"streams": streams}
        if self.backend.has_lost_episodes():
            raise NotRestored("a worker had just been replaced")
        return {"environments": snapshots, "notes": packed(notes)}

    def load_state_dict(self, state: Mapping[str, Any]) -> str | None:
        """Restore environments that have been reset once. The next reset of each only reports where it is.

        After `NotRestored`, call `start_snapshots` and begin new episodes.

        Returns:
            The name of an attribute that is not as it was, if there is one. It may or may not matter.
        """
        snapshots, notes = state["environments"], unpacked(state["notes"])
        if not len(snapshots) == len(notes) == len(self.backend.indices):
            raise NotRestored("the number of environments has changed")
        differing = self.backend.call("load_state_dict", dict(enumerate(zip(snapshots, notes, strict=True))))
        self.backend.set_random_streams(
            {index: own["streams"] for index, own in enumerate(notes) if isinstance(own, dict) and "streams" in own}
        )
        return next(filter(None, differing), None)

    def close(self) -> None:
        """Close the environments."""
        self.backend.close()


def _checked_name(name: str) -> str:
    if not (isinstance(name, str) and name.isidentifier()) or name.startswith("__"):
        raise ConfigError(f"{name!r:.80} cannot be the name of an environment's attribute or method.")
    return name


def refuse_shared_copies(envs: Sequence[Any]) -> None:
    """Raise `ConfigError` if two of them are the same environment."""
    if len({id(getattr(env, "unwrapped", env)) for env in envs}) < len(envs):
        raise ConfigError("The env callable returned the same environment twice. It must build a new one.")
