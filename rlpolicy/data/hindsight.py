"""Hindsight experience replay (Andrychowicz et al., 2017): drawn steps get a goal that their episode reached later."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpolicy.batch import Batch
from rlpolicy.collect.rollout import HAS_NEW_OBS
from rlpolicy.data.buffer import GOAL_OUTCOME, StepStorage, Window
from rlpolicy.data.iteration import row_for
from rlpolicy.envs.goals import ACHIEVED, DESIRED, Goals
from rlpolicy.errors import ConfigError, NonFiniteError
from rlpolicy.policy.policy import Policy


@dataclass(frozen=True)
class Hindsight:
    """What relabelling needs: the `share` of the rows, the environment's `goals`, and the `policy` that stores them."""

    share: float
    goals: Goals
    policy: Policy

    def __post_init__(self) -> None:
        if self.policy.memory is not None or self.policy.use_prev_reward:
            raise ConfigError(
                "hindsight cannot relabel what a memory or use_prev_reward has taken in under the old goal. "
                "Use frame_stack instead."
            )
        codec: Any = self.policy.observation_codec
        if not {ACHIEVED, DESIRED} <= set(codec.children):
            raise ConfigError(f"hindsight needs a policy that was built with both {ACHIEVED} and {DESIRED}.")

    def as_given(self, key: str, stored: Tensor) -> np.ndarray:
        """Stored `[row, ...]` goals as the environment gave them."""
        codec, values = self._codec(key), stored.numpy(force=True)
        normalizer = self.policy.preprocessor.normalizers.get(codec.path)
        if normalizer is not None and normalizer.origin is not None:
            values = (values.reshape(len(values), -1) * normalizer.unit + normalizer.origin).reshape(values.shape)
        return (values + getattr(codec, "start", 0)).astype(codec.space.dtype)

    def as_desired(self, goals: np.ndarray) -> Tensor:
        """The inverse of `as_given`, for the desired goal."""
        codec = self._codec(DESIRED)
        return torch.from_numpy(self.policy.preprocessor(goals - getattr(codec, "start", 0), codec))

    def feed_normalizers(self, rollout: Batch) -> None:
        """Show achieved goals as desired ones. A normaliser would hide whatever never varies in the real goals."""
        obs, rows = rollout["obs"], rollout["obs"][DESIRED]
        achieved = obs[ACHIEVED].reshape(-1, *self._codec(ACHIEVED).shape)
        goals = self.as_desired(self.as_given(ACHIEVED, achieved)).to(rows).view_as(rows)
        self.policy.feed_normalizers(Batch(rollout, obs=obs | {DESIRED: goals}))

    def outcome(
        self, achieved: np.ndarray, desired: np.ndarray, terminateds: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The part of steps' rewards that their goals explain, and which of their terminations."""
        ended = np.zeros_like(terminateds)
        if terminateds.any() and self.goals.knows_ends:
            ended[terminateds] = self.goals.ends(achieved[terminateds], desired[terminateds])
        elif terminateds.any():
            warnings.warn(
                "The environment has no compute_terminated, so hindsight takes its terminations to be the same under "
                "every goal. If reaching the goal ends an episode, add that method.",
                stacklevel=1,
            )
        return self.goals.rewards(achieved, desired).astype(np.float32), ended

    def played_outcome(self, rollout: Batch) -> tuple[Tensor, ...]:
        """A new rollout's `GOAL_OUTCOME`. It cannot wait: a curriculum may change what the same goals give."""
        terminateds = rollout["terminateds"]
        achieved, desired = (
            self.as_given(key, rollout["new_obs"][key].reshape(terminateds.numel(), -1, *self._codec(key).shape)[:, -1])
            for key in (ACHIEVED, DESIRED)  # of the newest frame
        )
        rewards, ended = self.outcome(achieved, desired, terminateds.numpy(force=True).ravel())
        is_known = rollout[HAS_NEW_OBS].numpy(force=True).ravel() if HAS_NEW_OBS in rollout else np.ones_like(ended)
        return tuple(torch.from_numpy(rows).view_as(terminateds) for rows in (rewards, ended | ~is_known, is_known))

    def _codec(self, key: str) -> Any:
        return self.policy.observation_codec.children[key]  # type: ignore[attr-defined]


class Relabelling:
    """New goals for the rows that were drawn from one storage, and the rewards and endings under those goals.

    Args:
        slots: `[minibatch, row]`, which their owner draws in place.
    """

    def __init__(self, hindsight: Hindsight, storage: StepStorage, window: Window, slots: Tensor) -> None:
        self._hindsight, self._storage, self._window, self._slots = hindsight, storage, window, slots
        goal = hindsight.policy.blank_observations(1)[DESIRED][0].to(slots.device)
        self._is_relabelled = torch.zeros_like(slots, dtype=torch.bool)
        self._goals = goal.new_zeros(*slots.shape, *goal.shape)
        self._rewards = torch.zeros(*slots.shape, window.n_step, dtype=torch.float32, device=slots.device)
        self._terminateds = torch.zeros_like(self._rewards, dtype=torch.bool)

    def refill(self, generator: np.random.Generator) -> None:
        """Relabel the slots as they are now."""
        storage, hindsight, starts = self._storage, self._hindsight, self._slots.numpy(force=True).ravel()
        is_relabelled = generator.random(len(starts)) < hindsight.share
        steps_left = storage.steps_left(starts)
        later = storage.shifted(starts, generator.integers(steps_left))
        goals = self._goals_after(ACHIEVED, later)

        offsets = np.arange(self._window.n_step)
        slots = storage.shifted(starts[:, None], offsets)
        rewards, terminateds = (_rows(storage.columns[n], slots).numpy(force=True) for n in ("rewards", "terminateds"))
        in_window = offsets < steps_left[:, None]
        # What a blind step achieved is unknown, so its outcome is known only under the goal that it had.
        is_relabelled &= ~(in_window & self._are_blind(slots)).any(1)
        changes = is_relabelled[:, None] & in_window
        if changes.any():
            rewards[changes], terminateds[changes] = self._outcomes(
                slots[changes], goals[changes.nonzero()[0]], rewards[changes], terminateds[changes]
            )
        tables = self._is_relabelled, self._goals, self._rewards, self._terminateds
        for table, rows in zip(tables, (is_relabelled, hindsight.as_desired(goals), rewards, terminateds), strict=True):
            table.copy_(torch.as_tensor(rows).reshape(table.shape))

    def gather(self, starts: Tensor, update: int | Tensor) -> Batch:
        """`StepStorage.gather` for the rows of an update, with one goal throughout each row's window."""
        outcomes = row_for(update, self._rewards).T, row_for(update, self._terminateds).T
        batch = self._storage.gather(starts, self._window, outcomes)
        is_relabelled, goals = row_for(update, self._is_relabelled), row_for(update, self._goals)
        for name in ("obs", "new_obs", "inner_obs"):
            if name in batch:
                old = batch[name][DESIRED]  # it may have axes of steps and of frames after the rows
                new = goals.reshape(len(old), *[1] * (old.dim() - goals.dim()), *goals.shape[1:])
                batch[name][DESIRED] = torch.where(is_relabelled.reshape(-1, *[1] * (old.dim() - 1)), new, old)
        return batch

    def _are_blind(self, slots: np.ndarray) -> np.ndarray:
        """Whether each of these steps ended its episode without a last observation."""
        if GOAL_OUTCOME not in self._storage.columns:
            return np.isin(slots, self._storage.blind_steps)
        _, ended, is_known = self._storage.columns[GOAL_OUTCOME]
        return (_rows(ended, slots) & ~_rows(is_known, slots)).numpy(force=True)

    def _outcomes(
        self, slots: np.ndarray, new: np.ndarray, rewards: np.ndarray, terminateds: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Steps' rewards and endings under `new` goals. What the old goal does not explain, such as a crash, stays."""
        env, achieved = self._hindsight.goals, self._goals_after(ACHIEVED, slots)
        old_rewards, old_ends = self._under_old_goals(slots, achieved, terminateds)
        rewards, terminateds = rewards - old_rewards + env.rewards(achieved, new), terminateds & ~old_ends
        if not np.isfinite(rewards).all():
            row = np.isfinite(rewards).argmin()
            raise NonFiniteError(f"compute_reward is not finite for the goals {achieved[row]} and {new[row]}.")
        return rewards, terminateds | env.ends(achieved, new) if env.knows_ends else terminateds

    def _under_old_goals(
        self, slots: np.ndarray, achieved: np.ndarray, terminateds: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """`Hindsight.outcome` as it was played; or as it is now, for demonstrations and steps played without it."""
        if GOAL_OUTCOME not in self._storage.columns:
            return self._hindsight.outcome(achieved, self._goals_after(DESIRED, slots), terminateds)
        rewards, ended, is_known = (_rows(x, slots).numpy(force=True) for x in self._storage.columns[GOAL_OUTCOME])
        if (rest := ~is_known).any():
            old = self._goals_after(DESIRED, slots[rest])
            rewards[rest], ended[rest] = self._hindsight.outcome(achieved[rest], old, terminateds[rest])
        return rewards, ended

    def _goals_after(self, key: str, slots: np.ndarray) -> np.ndarray:
        """A goal in the observations that these steps led to."""
        columns = self._storage.columns
        if "new_obs" in columns:
            return self._hindsight.as_given(key, _rows(columns["new_obs"][key], slots))
        return self._hindsight.as_given(key, _rows(columns["obs"][key], self._storage.shifted(slots, 1)))


def _rows(column: Tensor, slots: np.ndarray) -> Tensor:
    return column.index_select(0, torch.from_numpy(slots.ravel()).to(column.device)).unflatten(0, slots.shape)
