"""Stepping several environments as one, with the same meaning of an episode's end for all kinds."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from rlpolicy.distributions.masks import value_at
from rlpolicy.envs.episode_metrics import EpisodeMetrics
from rlpolicy.envs.group import Group, add_env_index
from rlpolicy.envs.interface import (
    BOOLEANS,
    TIME_LIMIT_KEY,
    bad_step,
    check_copies,
    checked_reset,
    episode_end,
    flags_of,
    refuse_swapped,
    reset_one,
)
from rlpolicy.envs.mask_attributes import reader_of
from rlpolicy.envs.raw_rewards import RewardTap, refuse_outside_normalizers, reward_taps
from rlpolicy.errors import EnvError
from rlpolicy.spaces.choose import codec_for, widened

Narrow = Callable[[gym.Space[Any]], gym.Space[Any]]
"""Picks the part of an observation space that a policy sees."""
_INTEGERS = (int, np.int64)


@dataclass
class StepArrays:
    """Preallocated `[time, env]` arrays that `Envs.step` writes. Writing copies, so buffers may be reused.

    Attributes:
        obs: One row longer than the rest; `obs[t + 1]` is what the policy sees after step `t`.
        raw_rewards: The rewards beneath any reward wrappers, where there are such.
        valid: False for the filler step that follows an episode's end in next-step autoreset mode, and if `broken`.
        finals: `(t, env, observation)` for each last observation that a reset replaced in `obs`.
        broken: `(t, env)` for each step that was lost with a worker. `obs[t + 1]` starts a new episode.
    """

    obs: Any
    rewards: np.ndarray
    terminateds: np.ndarray
    truncateds: np.ndarray
    valid: np.ndarray
    raw_rewards: np.ndarray
    finals: list[tuple[int, int, Any]] = field(default_factory=list)
    broken: list[tuple[int, int]] = field(default_factory=list)

    def first(self, steps: int) -> "StepArrays":
        """Views of the first rows."""
        names = ("rewards", "terminateds", "truncateds", "valid", "raw_rewards")
        return replace(self, obs=self.obs[: steps + 1], **{name: getattr(self, name)[:steps] for name in names})


Steps = StepArrays  # MOVED
OnEnd = Callable[[int, int, Any, Any, bool], None]


class Envs(Group):
    """A fixed number of environments with equal spaces.

    Attributes:
        metrics: If set, it is shown every step.
        on_end: If set, it gets the step, the environment, the last observation and info of each episode that ends,
            and whether the environment is still in that state.
        on_step: If set, whoever acts calls it after each step, with the actor, its columns and the row.
        info_keys: The keys that `info` will be asked for. Others may be left behind in a worker.
        shown_keys: The keys of a raw observation at the last reset, with any that the space leaves out.
    """

    metrics: EpisodeMetrics | None = None
    on_end: Callable[[int, int, Any, Any, bool], None] | None = None
    on_step: Callable[[Any, dict[str, Any], StepArrays, int], None] | None = None
    info_keys: Sequence[str] = ()
    shown_keys: Sequence[Any] = ()
    full_observation_space: gym.Space[Any]

    def __init__(self, count: int, observation_space: gym.Space[Any], action_space: gym.Space[Any]) -> None:
        self.count = count
        self._taps: list[RewardTap] = []
        self._mask_readers: list[Any] = []
        self.observations = widened(codec_for(observation_space, "obs"))
        self.actions = codec_for(action_space, "actions")

    def _inspect(self, envs: Sequence[Any]) -> None:
        for env in envs:
            refuse_outside_normalizers(env)
        self._taps = [tap for env in envs for tap in reward_taps(env)]

    def _raw_rewards(self) -> np.ndarray:
        return np.hstack([tap.take() for tap in self._taps])

    def allocate(self, steps: int) -> StepArrays:
        """Room for `steps` steps."""
        rewards, ends = np.zeros((steps, self.count)), np.zeros((steps, self.count), bool)
        raw_rewards = rewards.copy() if self._taps else rewards
        return StepArrays(
            self.observations.allocate(steps + 1, self.count), rewards, ends, ends.copy(), ~ends, raw_rewards
        )

    @abstractmethod
    def reset(self, seeds: Sequence[int], **how: Any) -> Any:
        """Start every environment anew, and return the stored form of the observations. `how` may hold `options`."""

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
        """Send env-ready `actions` and write row `t`. Without `restart`, no reset is asked for at an end."""

    @abstractmethod
    def info(self, key: str) -> Any:
        """Each environment's value under `key` in the info of its latest observation; `None` if none has one."""

    @abstractmethod
    def first_info(self) -> Any:
        """The info of the first environment's latest observation."""

    @abstractmethod
    def latest(self, index: int) -> tuple[Any, Any]:
        """The observation and info that an environment's next action is chosen on, as it gave them."""

    def read_masks_from(self, name: str) -> None:
        """Have `action_masks` read this attribute or method."""
        self._mask_readers = [reader_of(env, name) for env in self.built()]
        if None in self._mask_readers:
            raise EnvError(f"environment {self._mask_readers.index(None)} has no {name}, unlike the others")

    @abstractmethod
    def action_masks(self) -> Any:
        """Each environment's mask, from where `read_masks_from` said."""

    def live(self) -> np.ndarray | None:
        """Whose next action counts; `None` if everyone's does."""
        return None

    def _keep_final(self, out: StepArrays, t: int, index: int, raw: Any) -> None:
        final = self.observations.allocate(1)
        final[0] = self.observations.check(raw)
        out.finals.append((t, index, final))


class PlainEnvs(Envs):
    """Ordinary environments, stepped one after another with nothing in between."""

    def __init__(self, envs: Sequence[gym.Env[Any, Any]], narrow: Narrow) -> None:
        check_copies(envs)
        super().__init__(len(envs), narrow(envs[0].observation_space), envs[0].action_space)
        self.envs, self.full_observation_space = envs, envs[0].observation_space
        self._raw: list[Any] = [None for _ in envs]
        self._infos: list[Any] = [{} for _ in envs]
        self._inspect(envs)

    def reset(self, seeds: Sequence[int], **how: Any) -> Any:
        observations = self.observations.allocate(self.count)
        for index, (env, seed) in enumerate(zip(self.envs, seeds, strict=True)):
            raw, self._infos[index] = reset_one(env, index, seed=seed, **how)
            observations[index], self._raw[index] = self.observations.check(raw), raw
        self.shown_keys = list(raw) if isinstance(raw, Mapping) else []
        self.observations.admit(observations)
        for tap in self._taps:
            tap.take()
        return observations

    def step(
        self,
        actions: Any,
        out: StepArrays,
        t: int,
        restart: bool = True,
        on_end: OnEnd | None = None,
        metrics: EpisodeMetrics | None = None,
    ) -> None:
        observations, rewards = out.obs[t + 1], out.rewards[t]
        shape, infos, metrics = getattr(self.observations, "shape", None), self._infos, metrics or self.metrics
        on_end = on_end or self.on_end
        each = self.actions.split(actions)
        for index, env in enumerate(self.envs):
            try:
                result = env.step(each[index])
            except Exception as error:
                add_env_index(error, index)
                raise
            try:
                raw, reward, terminated, truncated, infos[index] = result
                rewards[index] = reward.item() if type(reward) is np.ndarray else reward
                observations[index] = raw
                if type(terminated) not in BOOLEANS or type(truncated) not in BOOLEANS or terminated:
                    terminated, truncated = episode_end(reward, terminated, truncated, infos[index])
            except EnvError:
                raise
            except (TypeError, ValueError, OverflowError) as error:
                raise bad_step(result, error, self.observations) from None
            # Assigning may have broadcast it, or cut a fraction off.
            if raw.shape != shape if type(raw) is np.ndarray else type(raw) not in _INTEGERS or shape != ():
                self.observations.check(raw)
            if metrics is not None:
                metrics.note(index, [(infos[index], raw)])
            if terminated or truncated:
                if metrics is not None:
                    metrics.end(index)
                if on_end is not None:
                    on_end(t, index, raw, infos[index], True)
                out.terminateds[t, index], out.truncateds[t, index] = terminated, truncated
                if restart:
                    self._keep_final(out, t, index, raw)
                    raw, infos[index] = reset_one(env, index)
                    observations[index] = self.observations.check(raw)
            self._raw[index] = raw
        self.observations.admit(observations)
        if self._taps:
            out.raw_rewards[t] = self._raw_rewards()

    def info(self, key: str) -> Any:
        is_flat = "." not in key
        values = [info.get(key) if is_flat and type(info) is dict else value_at(info, key) for info in self._infos]
        return values if values[0] is not None or any(value is not None for value in values) else None

    def first_info(self) -> Any:
        return self._infos[0]

    def latest(self, index: int) -> tuple[Any, Any]:
        return self._raw[index], self._infos[index]

    def action_masks(self) -> Any:
        masks: list[Any] = []
        try:
            for read in self._mask_readers:
                masks.append(read())
        except Exception as error:
            add_env_index(error, len(masks))
            raise
        return masks

    def built(self) -> list[Any]:
        return list(self.envs)


def row_of(batched: Any, row: int) -> Any:
    """One environment's part of a vector environment's dict, in which `_key` tells who has `key`."""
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
        super().__init__(env.num_envs, narrow(env.single_observation_space), env.single_action_space)
        self.env, self.full_observation_space = env, env.single_observation_space
        self._shown: list[tuple[Any, Any]] = []
        self._inspect([env])
        # The attribute comes first: vector environments of one class can share one metadata dict.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self.mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self._ended = np.zeros(self.count, bool)
        self._info: dict[str, Any] = {}
        self._has_copies = isinstance(env.unwrapped, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv)

    def reset(self, seeds: Sequence[int], **how: Any) -> Any:
        # Given one seed, Gymnasium's would use seed + i, and runs with different seeds could share streams.
        seed: Any = list(seeds) if self._has_copies else seeds[0]
        self._ended[:] = False
        for tap in self._taps:
            tap.take()
        raw, self._info = checked_reset(self.env.reset(seed=seed, **how))
        self.shown_keys = list(raw) if isinstance(raw, Mapping) else []
        self._shown = [(raw, self._info)] * self.count
        return self.observations.encode(raw, self.count)

    def step(
        self,
        actions: Any,
        out: StepArrays,
        t: int,
        restart: bool = True,
        on_end: OnEnd | None = None,
        metrics: EpisodeMetrics | None = None,
    ) -> None:
        result = self.env.step(actions)
        try:
            raw, rewards, terminated, truncated, info = result
            out.rewards[t] = rewards
        except (TypeError, ValueError) as error:
            raise bad_step(result, error, self.observations, self.count) from None
        if not (self._are_flags(terminated) and self._are_flags(truncated)):
            terminated = flags_of("terminated", terminated, self.count)
            truncated = flags_of("truncated", truncated, self.count)
            refuse_swapped(rewards, result[2])
        out.terminateds[t], out.truncateds[t] = terminated, truncated
        if TIME_LIMIT_KEY in info or "final_info" in info:
            self._read_time_limits(info, out, t)
        observations, self._info = out.obs[t + 1], info
        observations[...] = self.observations.check(raw, self.count)
        ended = out.terminateds[t] | out.truncateds[t]
        self._shown = [(raw, info)] * self.count
        on_end, metrics = on_end or self.on_end, metrics or self.metrics
        if metrics is not None or (on_end is not None and ended.any()):
            self._follow(t, info, ended, on_end, metrics)
        if self.mode is AutoresetMode.NEXT_STEP:
            np.logical_not(self._ended, out=out.valid[t])
            self._ended = ended & out.valid[t]
            if "final_obs" in info or "final_observation" in info:
                raise EnvError("the vector environment resets in the same step, so set its metadata['autoreset_mode']")
        elif restart and ended.any():
            self._restart(ended, info, out, t)
        self.observations.admit(observations)
        if self._taps:
            out.raw_rewards[t] = self._raw_rewards()

    def _are_flags(self, raw: Any) -> bool:
        return type(raw) is np.ndarray and raw.dtype == bool and raw.shape == self._ended.shape

    def _read_time_limits(self, infos: Any, out: StepArrays, t: int) -> None:
        lasts = infos.get("final_info", infos) if self.mode is AutoresetMode.SAME_STEP else infos
        for row in np.flatnonzero(out.terminateds[t]).tolist():
            ends = episode_end(0.0, True, out.truncateds[t, row], row_of(lasts, row))
            out.terminateds[t, row], out.truncateds[t, row] = ends

    def _follow(
        self, t: int, infos: Any, ended: np.ndarray, on_end: OnEnd | None, metrics: EpisodeMetrics | None
    ) -> None:
        for row in np.flatnonzero(~self._ended & (ended | (metrics is not None))).tolist():
            is_reset = ended[row] and self.mode is AutoresetMode.SAME_STEP  # `infos` and `raw` are the next episode's
            obs, info = (
                (row_of(infos.get(k), row) for k in ("final_obs", "final_info")) if is_reset else self.latest(row)
            )
            if metrics is not None:
                metrics.note(row, [(info, obs)])
                if ended[row]:
                    metrics.end(row)
            if on_end is not None and ended[row]:
                on_end(t, row, obs, info, not is_reset)

    def latest(self, index: int) -> tuple[Any, Any]:
        observations, infos = self._shown[index]
        return _observation_row(self.full_observation_space, observations, index), row_of(infos, index)

    def _restart(self, ended: np.ndarray, info: dict[str, Any], out: StepArrays, t: int) -> None:
        same_step = self.mode is AutoresetMode.SAME_STEP
        if same_step and "final_obs" not in info:
            raise EnvError("in same-step autoreset mode an episode's end must come with info['final_obs']")
        observations = out.obs[t + 1]
        for index in np.flatnonzero(ended).tolist():
            if same_step:
                self._keep_final(out, t, index, info["final_obs"][index])
            else:
                out.finals.append((t, index, observations[index : index + 1].copy()))
        if not same_step:
            raw, fresh_info = checked_reset(self.env.reset(options={"reset_mask": ended}))
            fresh = self.observations.allocate(self.count)
            fresh[...] = self.observations.check(raw, self.count)
            observations[ended] = fresh[ended]
            self._shown = [(raw, fresh_info) if is_new else old for is_new, old in zip(ended, self._shown, strict=True)]
            self._info = dict(info)
            for key in self.info_keys:
                old, new = value_at(info, key), value_at(fresh_info, key)
                if new is not None and not isinstance(new, Mapping):
                    self._info[key] = [(new if e or old is None else old)[i] for i, e in enumerate(ended)]

    def info(self, key: str) -> Any:
        return value_at(self._info, key)

    def first_info(self) -> Any:
        return row_of(self._info, 0)

    def action_masks(self) -> Any:
        return self._mask_readers[0]()

    def built(self) -> list[Any]:
        return [self.env]

    def live(self) -> np.ndarray | None:
        return ~self._ended

    def notes(self) -> list[Any]:
        return [self._ended.copy()]

    def take_notes(self, notes: Sequence[Any]) -> None:
        self._ended = np.array(notes[0], bool)
