"""Turning the actions of agents that come and go into a rollout, with the columns that a central critic reads."""

from collections.abc import Collection
from typing import Any

import numpy as np

from rlpolicy.collect.agent_batch import AgentBatch, RowStore
from rlpolicy.collect.rollout import GroupRollout
from rlpolicy.columns import MASK, leaves, map_leaves
from rlpolicy.envs.multi_agent import AgentEnvs, Turn
from rlpolicy.errors import EnvError, summarize
from rlpolicy.policy.actor import Step
from rlpolicy.spaces.agents import STATE_PATH
from rlpolicy.spaces.choose import codec_for, widened
from rlpolicy.spaces.nested import as_tree


class GlobalState:
    """Reads each environment's `state()`.

    Attributes:
        after_step: The state that the latest step led to.
        current: The same, except that an environment that was then reset has its new episode's first state.
        restarted: The environments that were reset.
    """

    def __init__(self, envs: AgentEnvs) -> None:
        assert envs.agent_spaces.state is not None
        codec = widened(codec_for(envs.agent_spaces.state, STATE_PATH))
        self._envs = envs
        self._ended: list[int] = []
        self.after_step = RowStore(codec, envs.count, "environment {}".format)
        self.current = RowStore(codec, envs.count, "environment {}".format)
        self.read_after_resets(range(envs.count))

    def read_after_step(self, env: int, turn: Turn) -> None:
        """Read one environment after its step, and before any reset."""
        try:
            self.after_step.put(env, self._envs.state(env))
        except Exception as error:
            self.after_step.values[env] = self.current.values[env]
            if not turn.is_over or self._envs.restarts_after(error):
                self._envs.defer(error, env)
            elif not all(terminated for _, terminated in turn.ends.values()):  # no target reads a terminal state
                raise EnvError(
                    "state() must also work after an episode's last step, when env.agents is empty, because a "
                    f"truncation bootstraps from it; it failed with {summarize(error)}"
                ) from error
        if turn.is_over:
            self._ended.append(env)

    def read_after_resets(self, others: Collection[int]) -> None:
        """Read the environments whose episode ended in this step, and any `others` that were reset."""
        self.restarted, self._ended = [*self._ended, *others], []
        self.after_step.commit()
        self.current.values[...] = self.after_step.values
        for env in self.restarted:
            try:
                self.current.put(env, self._envs.state(env))
            except Exception as error:
                self._envs.defer(error, env)
        self.current.commit()


class TeamColumns:
    """The global state and the team's actions, repeated for each agent row, as `TeamPolicy` describes them."""

    def __init__(self, batch: AgentBatch, state: GlobalState) -> None:
        self._batch, self._state, self._team_size = batch, state, len(batch.agents)
        self._no_action = np.array([-1 if size else 0 for size in batch.spec.action_columns], np.float32)
        self._latest_actions = np.tile(self._no_action, (batch.size // self._team_size, self._team_size, 1))

    def at_action(self, actions: np.ndarray) -> Step:
        """The columns for the rows that have just chosen `actions`."""
        before, acted = self._latest_actions, self._batch.due.reshape(-1, self._team_size, 1)
        joint = np.where(acted, actions.reshape(before.shape), self._no_action).astype(np.float32)
        self._latest_actions = np.where(acted, joint, before)
        state = as_tree(self._state.current.values)
        return self._for_each_row({"state": state, "prev_joint_actions": before, "joint_actions": joint})

    def at_outcome(self) -> Step:
        """The columns for the transitions that the latest step has closed."""
        state = as_tree(self._state.after_step.values)
        columns = self._for_each_row({"new_state": state, "new_prev_joint_actions": self._latest_actions})
        self._latest_actions[self._state.restarted] = self._no_action
        return columns

    def _for_each_row(self, by_env: Step) -> Step:
        return map_leaves(lambda leaf: leaf.repeat(self._team_size, 0), by_env)

    def state_dict(self) -> dict[str, Any]:
        """Each agent's latest action."""
        return {"latest_actions": self._latest_actions}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of `state_dict`."""
        self._latest_actions = state["latest_actions"]


class TransitionBuilder:
    """A transition opens when an agent acts, and closes at its next turn or at its episode's end.

    A rollout holds the transitions that closed in it, as `[time, row]` columns. Those of a row follow one another
    without gaps and end at the last time step; the steps before them are not valid. So a policy sees what it
    would see of a single agent. A transition that is still open waits for the next rollout.

    Args:
        state: If it is given, transitions get the `TeamColumns`.
    """

    def __init__(self, batch: AgentBatch, state: GlobalState | None = None) -> None:
        self.batch = batch
        self.team = None if state is None else TeamColumns(batch, state)
        # Each entry holds all rows, though it applies only to those that acted, or that closed, at its step.
        self._actions: list[Step] = []
        self._outcomes: list[Step] = []
        self._closed: list[np.ndarray] = []  # for each outcome, the rows that it closed
        self._causes: list[np.ndarray] = []  # for each outcome, every row's entry in `_actions`
        self._latest_action = np.zeros(batch.size, np.intp)
        self._cut_off: set[int] = set()

    def open(self, step: Step, **by_env: Any) -> None:
        """Store what the rows that are due have just done, with more columns that have a value for each environment."""
        columns = {"step": step, "obs": as_tree(self.batch.obs.values.copy()), **self._for_each_row(by_env)}
        columns["agent_index"] = self.batch.occupants.copy()
        if self.team is not None:
            columns |= self.team.at_action(step["actions"])
        self._latest_action[self.batch.due] = len(self._actions)
        self._actions.append(columns)

    def close(self, **by_env: Any) -> None:
        """Store the outcomes that the latest step has brought, and close those transitions."""
        batch = self.batch
        if batch.size > len(self._latest_action):
            self._add_rows(batch.size - len(self._latest_action))
        new_obs, mask = batch.obs.values.copy(), None if batch.mask is None else batch.mask.copy()
        terminateds, truncateds = np.zeros((2, batch.size), bool)
        for row, terminated, last_mask in batch.ends:
            new_obs[row] = batch.finals.values[row]
            terminateds[row], truncateds[row] = terminated, not terminated
            if mask is not None:
                mask[row] = True if last_mask is None else last_mask
        columns = self._for_each_row(by_env)
        if self.team is not None:
            columns |= self.team.at_outcome()
        columns |= {"new_obs": as_tree(new_obs), "rewards": np.array(batch.rewards, np.float32)}
        columns |= {"terminateds": terminateds, "truncateds": truncateds}
        if mask is not None:
            columns[f"new_{MASK}"] = mask
        self._outcomes.append(columns)
        self._closed.append(batch.close_transitions())
        self._causes.append(self._latest_action.copy())

    def _for_each_row(self, by_env: dict[str, Any]) -> Step:
        return {name: np.asarray(values)[self.batch.envs] for name, values in by_env.items()}

    def _add_rows(self, added: int) -> None:
        """The batch has grown. The new rows' earlier steps are not valid, and are copies so that they are harmless."""

        def with_copies(column: np.ndarray) -> np.ndarray:
            return np.concatenate([column, column[:1].repeat(added, 0)])

        self._actions = [map_leaves(with_copies, entry) for entry in self._actions]
        self._outcomes = [map_leaves(with_copies, entry) for entry in self._outcomes]
        self._causes, self._latest_action = list(map(with_copies, self._causes)), with_copies(self._latest_action)
        self._closed = [np.pad(closed, (0, added)) for closed in self._closed]

    def abandon(self, env: int) -> None:
        """The environment's open transitions will have no outcome, so each row's last closed one is truncated."""
        for row in self.batch.abandon(env):
            outcomes = [outcome for closed, outcome in zip(self._closed, self._outcomes, strict=True) if closed[row]]
            if outcomes:
                outcomes[-1]["truncateds"][row] = not outcomes[-1]["terminateds"][row]
            else:
                self._cut_off.add(row)

    def take(self) -> GroupRollout:
        """The transitions that have closed since the last call."""
        batch, rows = self.batch, self.batch.rows.ravel()  # the rollout has each environment's rows together
        closed, actions, outcomes = np.stack(self._closed), _stack(self._actions), _stack(self._outcomes)
        times = np.argsort(
            closed[:, rows], 0, kind="stable"
        )  # moves each row's closed transitions to the end, in order
        valid, causes = closed[times, rows], np.stack(self._causes)[times, rows]
        columns = map_leaves(lambda column: column[causes, rows], actions)
        columns |= map_leaves(lambda column: column[times, rows], outcomes)
        columns["rewards"][~valid] = 0
        cut_off = np.flatnonzero(np.isin(rows, list(self._cut_off))).tolist() if self._cut_off else []

        latest = self._latest_action, np.arange(batch.size)
        self._actions = [map_leaves(lambda column: column[latest], actions)]  # some are still open
        self._latest_action[:] = 0
        self._outcomes, self._closed, self._causes, self._cut_off = [], [], [], set()
        rollout = batch.actor.packed_rollout(columns.pop("step"), valid=valid, **columns)
        return GroupRollout(batch.name, batch.agents, rollout, cut_off, batch.mask_kind)

    def state_dict(self) -> dict[str, Any]:
        """The transitions that are open between two rollouts."""
        return {"moves": self._actions, "latest_move": self._latest_action}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of `state_dict`."""
        self._actions = [{"agent_index": self.batch.occupants.copy()} | entry for entry in state["moves"]]
        self._latest_action = state["latest_move"]


def _stack(entries: list[Step]) -> Step:
    """Entries as `[entry, row]` columns. Those from before a group's first agent joined lack masks: they allow all."""

    def stack(name: str) -> Any:
        parts = [entry[name] if name in entry else np.ones_like(entries[-1][name]) for entry in entries]
        if name == "step":
            return _stack(parts)
        is_flat = leaves(parts[0])[0] is parts[0]
        return np.stack(parts) if is_flat else map_leaves(lambda *arrays: np.stack(arrays), *parts)

    return {name: stack(name) for name in entries[-1]}
