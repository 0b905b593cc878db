"""Stepping several single-agent environments as one, with the same meaning of an episode's end for all kinds."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from rlpolicy.distributions.masks import value_at
from rlpolicy.envs.episode_metrics import SUCCESS_KEYS, EpisodeMetrics
from rlpolicy.envs.group import EnvBackend, EnvGroup, EnvHandle, LocalBackend
from rlpolicy.envs.interface import (
    BOOLEANS,
    TIME_LIMIT_KEY,
    bad_step,
    checked_reset,
    episode_end,
    flags_of,
    refuse_swapped,
    with_gradients,
)
from rlpolicy.envs.wrappers import has_reward_wrapper
from rlpolicy.errors import ConfigError, EnvError, NonFiniteError
from rlpolicy.packing import packed, unpacked
from rlpolicy.spaces.agents import blank_member
from rlpolicy.spaces.choose import codec_for, widened

Narrow = Callable[[gym.Space[Any]], gym.Space[Any]]
"""Picks the part of an observation space that a policy sees."""

OnEnd = Callable[[int, int, Any, Any, bool], None]
"""Gets the step, the environment's index, an episode's last raw observation and info, and whether the environment is
still in that state, which it is not if it has reset itself."""

_INTEGERS = (int, np.int64)
_NUMBERS = frozenset((float, int, np.float64, np.float32))


@dataclass
class StepArrays:
    """Preallocated `[time, env]` arrays that `Envs.step` writes. Writing copies, so environments may reuse buffers.

    Attributes:
        obs: One row longer than the rest; `obs[t + 1]` is what the policy sees after step `t`.
        raw_rewards: The rewards beneath any reward wrappers. Without such wrappers it is the same array as `rewards`.
        valid: False for the filler step that follows an episode's end in next-step autoreset mode, and if `broken`.
        finals: `(t, env, observation)` for each last observation, in stored form, that a reset replaced in `obs`.
        broken: `(t, env)` for each step that was lost with a worker or a restart. `obs[t + 1]` starts a new episode.
        blind: `(t, env)` for each termination without a usable last observation. The one before stands in for it.
    """

    obs: Any
    rewards: np.ndarray
    terminateds: np.ndarray
    truncateds: np.ndarray
    valid: np.ndarray
    raw_rewards: np.ndarray
    finals: list[tuple[int, int, Any]] = field(default_factory=list)
    broken: list[tuple[int, int]] = field(default_factory=list)
    blind: list[tuple[int, int]] = field(default_factory=list)

    def first(self, steps: int) -> "StepArrays":
        """Views of the first rows."""
        names = ("rewards", "terminateds", "truncateds", "valid", "raw_rewards")
        return replace(self, obs=self.obs[: steps + 1], **{name: getattr(self, name)[:steps] for name in names})


class Envs(EnvGroup, ABC):
    """A fixed number of single-agent environments with equal spaces.

    Attributes:
        count: How many there are.
        full_observation_space: That of one environment, with the keys that the policy does not see.
        observations: The codec of the part that the policy sees.
        actions: The codec of the actions.
    """

    def __init__(
        self,
        backend: EnvBackend,
        count: int,
        observation_space: gym.Space[Any],
        action_space: gym.Space[Any],
        narrow: Narrow,
    ) -> None:
        super().__init__(backend)
        self.count, self.full_observation_space = count, observation_space
        self.observations = widened(codec_for(narrow(observation_space), "obs"))
        self.actions = codec_for(action_space, "actions")
        self._handles = backend.handles
        self._info_keys: Sequence[str] = ()
        self._find_reward_wrappers()

    def _find_reward_wrappers(self) -> None:
        self._with_raw_rewards = [index for index, found in enumerate(self.apply(has_reward_wrapper)) if found]

    def replace(self, index: int, make: Callable[[], Any]) -> None:
        super().replace(index, make)
        self._find_reward_wrappers()

    def allocate(self, steps: int) -> StepArrays:
        """Arrays for `steps` steps."""
        rewards, ends = np.zeros((steps, self.count)), np.zeros((steps, self.count), bool)
        raw_rewards = rewards.copy() if self._with_raw_rewards else rewards
        obs = self.observations.allocate(steps + 1, self.count)
        return StepArrays(obs, rewards, ends, ends.copy(), ~ends, raw_rewards)

    @abstractmethod
    def reset(self, seeds: Sequence[int | None], **how: Any) -> Any:
        """Reset every environment, and return the stored form of the observations. `how` may hold `options`."""

    @abstractmethod
    def step(
        self,
        actions: Any,
        out: StepArrays,
        t: int,
        restart: bool = True,
        on_end: OnEnd | None = None,
        metrics: EpisodeMetrics | None = None,
    ) -> None:
        """Step every environment, and write row `t` of `out`.

        Args:
            actions: A batch in the environments' own form, as `Codec.decode` gives it.
            restart: Whether to reset an environment whose episode ends.
            on_end: Called for each episode that ends, before any reset.
            metrics: Gets each episode's last info; if it follows any keys, every step's info and observation.
        """

    @abstractmethod
    def latest(self, index: int) -> tuple[Any, Any]:
        """The observation and the info that an environment's next action is chosen on, as it gave them."""

    def keep_info(self, keys: Sequence[str]) -> None:
        """Name the keys that `info` will be asked for. A worker need not send the others."""
        self._info_keys = keys

    @abstractmethod
    def info(self, key: str) -> Any:
        """Each environment's value under `key` in its latest info; `None` if none has one."""

    def use_mask_attribute(self, name: str) -> None:
        """Have `action_masks` read this attribute or method."""
        found = self.backend.configure("use_mask_attribute", name)
        if not all(found):
            raise EnvError(f"environment {found.index(False)} has no {name}, unlike the others")

    @abstractmethod
    def action_masks(self) -> Any:
        """Each environment's raw mask, from the attribute that `use_mask_attribute` named."""

    def live(self) -> np.ndarray | None:
        """For each environment, whether its next action counts; `None` if all do."""
        return None

    def _final(self, out: StepArrays, t: int, index: int, raw: Any) -> Any:
        """The stored form of an episode's last observation, with a leading axis.

        No target reads it after a termination, so there it may be missing or broken. The one before then stands in.
        """
        final = self.observations.allocate(1)
        try:
            final[0] = self.observations.check(raw)
            self.observations.admit(final, index)
        except (EnvError, NonFiniteError):
            if not out.terminateds[t, index]:
                raise
            final[0] = out.obs[t][index]
            out.blind.append((t, index))
        return final


def _spaces_of(env: Any) -> dict[str, gym.Space[Any]]:
    names = ("observation_space", "action_space")
    for name in names:
        if not hasattr(env, name):
            raise ConfigError(f"{type(env).__name__} must set self.{name} in its __init__.")
    return {name: getattr(env, name) for name in names}


class PlainEnvs(Envs):
    """Ordinary Gymnasium environments, in this process or in workers.

    Workers only reset and step. Their results are handled by the same loop, in the same order, so a run has the same
    bits with workers as without.

    Attributes:
        results: What each environment's latest `reset` or `step` returned, as a tuple.
    """

    def __init__(self, backend: EnvBackend, narrow: Narrow) -> None:
        first, *others = backend.call_all("apply", _spaces_of)
        for name, space in first.items():
            if any(other[name] != space for other in others):
                raise ConfigError(f"Every copy of the environment must have the same {name}.")
        super().__init__(backend, len(backend.indices), first["observation_space"], first["action_space"], narrow)
        self.results: list[Any] = [(None, {})] * self.count
        # An array of this shape and of these kinds of dtype can be stored as it is.
        self._shape = getattr(self.observations, "shape", None)
        self._kinds = "biuf" if getattr(self.observations, "dtype", None) in (np.float32, np.float64) else "biu"

    @with_gradients
    def reset(self, seeds: Sequence[int | None], **how: Any) -> Any:
        self.backend.send_resets(dict(enumerate(seeds)), how)
        observations = self.observations.allocate(self.count)
        for index, seed in zip(range(self.count), seeds, strict=True):
            observations[index] = self.observations.check(self._reset_one(index, seed=seed, **how))
        self.observations.admit(observations)
        return observations

    def _reset_one(self, index: int, **how: Any) -> Any:
        try:
            result = self._handles[index].reset(**how)
        except Exception as error:
            if isinstance(error, TypeError) and any(f"argument {name!r}" in str(error) for name in how):
                raise EnvError("reset() must be declared as reset(self, *, seed=None, options=None)") from error
            return self._reset_anew(error, index, **how)
        self.results[index] = checked_reset(result)
        return result[0]

    def _reset_anew(self, error: Exception, index: int, **how: Any) -> Any:
        """Rebuild an environment that has raised `error`, if `restarts` allows that, and reset it."""
        how.pop("seed", None)
        seed = self.rebuild_after(error, index)
        self.backend.send_resets({index: seed}, how)
        return self._reset_one(index, seed=seed, **how)

    @with_gradients
    def step(
        self,
        actions: Any,
        out: StepArrays,
        t: int,
        restart: bool = True,
        on_end: OnEnd | None = None,
        metrics: EpisodeMetrics | None = None,
    ) -> None:
        observations, rewards, results = out.obs[t + 1], out.rewards[t], self.results
        shape, kinds, each = self._shape, self._kinds, self.actions.split(actions)
        follower = metrics if metrics is not None and metrics.reductions else None
        self._steps_taken += 1
        broken = self.backend.send_steps(each, restart, self._info_keys if follower is None else None)
        deferred, ends = self._deferred, []
        for index, handle in enumerate(self._handles):
            try:
                if deferred and index in deferred:
                    raise deferred[index]
                result = handle.step(each[index])
            except Exception as error:
                error.add_note(f"The action was {each[index]!r:.120}.")
                result = self._reset_anew(error, index), 0.0, False, False, self.results[index][-1]
                broken = [*broken, index]
            try:
                raw, reward, terminated, truncated, info = result
                results[index] = raw, reward, terminated, truncated, info
                rewards[index] = reward if type(reward) in _NUMBERS or not hasattr(reward, "item") else reward.item()
                if type(terminated) not in BOOLEANS or type(truncated) not in BOOLEANS or terminated:
                    terminated, truncated = episode_end(reward, terminated, truncated, info)
            except EnvError:
                raise
            except (TypeError, ValueError, OverflowError, RuntimeError) as error:
                raise bad_step(result, error) from None
            if follower is not None:
                follower.note(index, [(info, raw)])
            if terminated or truncated:
                if metrics is not None:
                    metrics.note_last(index, info)
                    metrics.end(index)
                if on_end is not None:
                    on_end(t, index, raw, info, True)
                out.terminateds[t, index], out.truncateds[t, index] = terminated, truncated
                final = self._final(out, t, index, raw)
                if restart:
                    out.finals.append((t, index, final))
                    raw = self._reset_one(index)
                else:
                    ends.append((index, final))
                    raw = blank_member(self.observations.space)
            # Assignment would broadcast it or cut off a fraction. The usual forms need no full check.
            if type(raw) is np.ndarray:
                is_exact = raw.shape == shape and raw.dtype.kind in kinds
            else:
                is_exact = type(raw) in _INTEGERS and shape == ()
            try:
                observations[index] = raw if is_exact else self.observations.check(raw)
            except (TypeError, OverflowError, ValueError):
                self.observations.check(raw)  # which says what is wrong
                raise
        self.observations.admit(observations)
        for index, final in ends:
            observations[index] = final[0]
        if wrapped := self._with_raw_rewards:
            raw_rewards = out.raw_rewards[t]
            raw_rewards[:] = rewards
            for index in wrapped:
                if (reward := self._handles[index].raw_reward) is not None:
                    raw_rewards[index] = reward
        for index in broken:
            out.valid[t, index] = False
            out.broken.append((t, index))
            if metrics is not None:
                metrics.forget(index)

    def latest(self, index: int) -> tuple[Any, Any]:
        return self.results[index][0], self.results[index][-1]

    def info(self, key: str) -> Any:
        is_flat = "." not in key
        infos = [result[-1] for result in self.results]
        values = [info.get(key) if is_flat and type(info) is dict else value_at(info, key) for info in infos]
        return values if values[0] is not None or any(value is not None for value in values) else None

    @with_gradients
    def action_masks(self) -> Any:
        self.backend.fetch_extras()
        masks: list[Any] = []
        for index, handle in enumerate(self._handles):
            try:
                masks.append(handle.read_mask())
            except Exception as error:
                self.defer(error, index)
                masks.append(np.ones(sum(self.actions.columns), bool))  # for an action that is never used
        return masks


def row_of(batched: Any, row: int) -> Any:
    """One environment's part of a vector environment's info, in which `_key` tells which environments have `key`."""
    if not isinstance(batched, Mapping):
        return batched[row] if isinstance(batched, list) or getattr(batched, "ndim", 0) > 0 else None
    flags = {f"_{key}" for key in batched}
    held = [key for key in batched if key not in flags and (f"_{key}" not in batched or batched[f"_{key}"][row])]
    return {key: row_of(batched[key], row) for key in held}


def _observation_row(space: gym.Space[Any] | None, batch: Any, row: int) -> Any:
    """One environment's part of a vector environment's observations."""
    if isinstance(space, gym.spaces.Dict):
        return {key: _observation_row(space.spaces.get(key), part, row) for key, part in batch.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(_observation_row(child, part, row) for child, part in zip(space, batch, strict=True))
    return batch[row] if isinstance(batch, tuple) else row_of(batch, row)


class GymVectorEnvs(Envs):
    """A `gymnasium.vector.VectorEnv`, in any autoreset mode."""

    def __init__(self, env: gym.vector.VectorEnv[Any, Any, Any], narrow: Narrow) -> None:
        self._handle = EnvHandle(env)
        backend = LocalBackend([self._handle])
        super().__init__(backend, env.num_envs, env.single_observation_space, env.single_action_space, narrow)
        # The attribute comes first, because vector environments of one class can share one metadata dict.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self.mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self._has_copies = isinstance(env.unwrapped, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv)
        self._awaits_reset = np.zeros(self.count, bool)
        self._info: dict[str, Any] = {}
        # For each environment, the batch of observations and infos that holds its latest ones.
        self._latest_batches: list[tuple[Any, Any]] = []
        self._watched_finals: list[tuple[Any, bytes]] = []  # of the latest step's truncations, with their values then

    @with_gradients
    def reset(self, seeds: Sequence[int | None], **how: Any) -> Any:
        # Given one seed, Gymnasium's would use seed + i, and runs with different seeds could share streams.
        seed: Any = list(seeds) if self._has_copies else seeds[0]
        if not self._handle.is_resuming:
            self._awaits_reset[:] = False
        raw, self._info = checked_reset(self._handle.reset(seed=seed, **how))
        self._latest_batches = [(raw, self._info)] * self.count
        return self.observations.encode(raw, self.count)

    @with_gradients
    def step(
        self,
        actions: Any,
        out: StepArrays,
        t: int,
        restart: bool = True,
        on_end: OnEnd | None = None,
        metrics: EpisodeMetrics | None = None,
    ) -> None:
        result = self._handle.step(actions)
        try:
            raw, rewards, terminated, truncated, info = result
            out.rewards[t] = rewards
        except (TypeError, ValueError) as error:
            raise bad_step(result, error) from None
        if not (self._are_flags(terminated) and self._are_flags(truncated)):
            terminated = flags_of("terminated", terminated, self.count)
            truncated = flags_of("truncated", truncated, self.count)
            refuse_swapped(rewards, result[2])
        out.terminateds[t], out.truncateds[t] = terminated, truncated
        if TIME_LIMIT_KEY in info or "final_info" in info:
            self._read_time_limits(info, out, t)
        observations = out.obs[t + 1]
        observations[...] = self.observations.check(raw, self.count)
        self._info, self._latest_batches = info, [(raw, info)] * self.count
        if self._watched_finals:
            self._refuse_overwritten_finals()
        ended = out.terminateds[t] | out.truncateds[t]
        has_ends = ended.any()
        if has_ends or (metrics is not None and metrics.reductions):
            self._report(t, ended, on_end, metrics)
        if self.mode is AutoresetMode.NEXT_STEP:
            np.logical_not(self._awaits_reset, out=out.valid[t])
            self._awaits_reset = ended & out.valid[t]
            if "final_obs" in info or "final_observation" in info:
                raise EnvError("the vector environment resets in the same step, so set its metadata['autoreset_mode']")
        elif restart and has_ends:
            self._restart(ended, out, t)
        if self.mode is AutoresetMode.SAME_STEP or (restart and self.mode is AutoresetMode.DISABLED) or not has_ends:
            self.observations.admit(observations)
        else:
            self._admit_with_finals(out, t)
        if self._with_raw_rewards:
            out.raw_rewards[t] = rewards if (beneath := self._handle.raw_reward) is None else beneath

    def _admit_with_finals(self, out: StepArrays, t: int) -> None:
        """Admit a batch that holds last observations. Only if one is refused are they taken one by one."""
        observations = out.obs[t + 1]
        try:
            self.observations.admit(observations)
        except (EnvError, NonFiniteError):
            for row in range(self.count):
                observations[row] = self._final(out, t, row, self._latest_obs(row))[0]

    def _are_flags(self, raw: Any) -> bool:
        return type(raw) is np.ndarray and raw.dtype == bool and raw.shape == (self.count,)

    def _read_time_limits(self, infos: Any, out: StepArrays, t: int) -> None:
        """Turn each termination that `info` marks as a time limit into a truncation."""
        last_infos = infos.get("final_info", infos) if self.mode is AutoresetMode.SAME_STEP else infos
        for row in np.flatnonzero(out.terminateds[t]).tolist():
            ends = episode_end(0.0, True, out.truncateds[t, row], row_of(last_infos, row))
            out.terminateds[t, row], out.truncateds[t, row] = ends

    def _report(self, t: int, ended: np.ndarray, on_end: OnEnd | None, metrics: EpisodeMetrics | None) -> None:
        follows = metrics is not None and bool(metrics.reductions)
        rows = np.flatnonzero(~self._awaits_reset & (follows or ended)).tolist()
        last_infos = self._info.get("final_info", ()) if self.mode is AutoresetMode.SAME_STEP else self._info
        may_tell = not isinstance(last_infos, Mapping | tuple) or any(key in last_infos for key in SUCCESS_KEYS)
        if not (follows or may_tell or on_end is not None):  # taking a row out of a batch is slow
            if metrics is not None and metrics.reports_success:
                for row in rows:
                    metrics.end(row)
            return
        for row in rows:
            has_reset = ended[row] and self.mode is AutoresetMode.SAME_STEP
            if has_reset:
                obs, info = row_of(self._info.get("final_obs"), row), row_of(self._info.get("final_info"), row)
            else:
                obs, info = self.latest(row)
            if metrics is not None:
                metrics.note(row, [(info, obs)])
                if ended[row]:
                    metrics.note_last(row, info)
                    metrics.end(row)
            if on_end is not None and ended[row]:
                on_end(t, row, obs, info, not has_reset)

    def _restart(self, ended: np.ndarray, out: StepArrays, t: int) -> None:
        """Keep the last observations of the episodes that ended, and reset those that did not reset themselves."""
        rows, info, observations = np.flatnonzero(ended).tolist(), self._info, out.obs[t + 1]
        if self.mode is AutoresetMode.SAME_STEP:
            if "final_obs" not in info:
                raise EnvError("in same-step autoreset mode an episode's end must come with info['final_obs']")
            for row in rows:
                out.finals.append((t, row, self._final(out, t, row, info["final_obs"][row])))
            if self._has_copies:
                bootstraps = info["final_obs"][ended & ~out.terminateds[t]]
                self._watched_finals = [(last, pickle.dumps(self.observations.encode(last))) for last in bootstraps]
            return
        out.finals += [(t, row, self._final(out, t, row, self._latest_obs(row))) for row in rows]
        raw, new_info = checked_reset(self._handle.reset(options={"reset_mask": ended}))
        for row in rows:
            self._latest_batches[row] = raw, new_info
        first_obs = self.observations.allocate(self.count)
        first_obs[...] = self.observations.check(raw, self.count)
        observations[ended] = first_obs[ended]
        self._info = dict(info)
        for key in self._info_keys:
            old, new = value_at(info, key), value_at(new_info, key)
            if new is not None and not isinstance(new, Mapping):
                self._info[key] = [(new if ended[row] or old is None else old)[row] for row in range(self.count)]

    def _refuse_overwritten_finals(self) -> None:
        """In same-step mode, Gymnasium keeps a last observation without copying it, and resets before it returns."""
        watched, self._watched_finals = self._watched_finals, []
        if any(pickle.dumps(self.observations.encode(last)) != values for last, values in watched):
            raise EnvError(
                "a copy reuses its observation's array, so in same-step autoreset mode its reset overwrites an "
                "episode's last observation; return a copy of the array, or use another mode"
            )

    def latest(self, index: int) -> tuple[Any, Any]:
        return self._latest_obs(index), row_of(self._latest_batches[index][1], index)

    def _latest_obs(self, index: int) -> Any:
        return _observation_row(self.full_observation_space, self._latest_batches[index][0], index)

    def info(self, key: str) -> Any:
        return value_at(self._info, key)

    @with_gradients
    def action_masks(self) -> Any:
        return self._handle.read_mask()

    def live(self) -> np.ndarray | None:
        return ~self._awaits_reset

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"notes": packed([self._awaits_reset])}

    def load_state_dict(self, state: Mapping[str, Any]) -> str | None:
        differing = super().load_state_dict(state)
        self._awaits_reset = np.array(unpacked(state["notes"])[0], bool)
        return differing
