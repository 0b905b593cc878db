"""What a central critic reads beside an agent's own step: the global state and the team's actions."""

from typing import Any

import numpy as np
from torch.utils._pytree import tree_map

from rlpolicy.collect.agent_batch import AgentBatch, Inbox
from rlpolicy.envs.games import AgentEnvs, Turn
from rlpolicy.envs.group import add_env_index
from rlpolicy.errors import EnvError, summarize
from rlpolicy.spaces.agents import STATE_PATH
from rlpolicy.spaces.choose import codec_for, widened
from rlpolicy.spaces.nested import as_tree


class GlobalState:
    """Each environment's state after its latest step, and after the reset that may have followed.

    Attributes:
        restarted: The environments whose episode ended in that step.
    """

    def __init__(self, envs: AgentEnvs) -> None:
        assert envs.roster.state is not None
        codec = widened(codec_for(envs.roster.state, STATE_PATH))
        self._envs, self.restarted = envs, list(range(envs.count))
        self.after_step, self.now = (Inbox(codec, envs.count, lambda env: f"environment {env}") for _ in range(2))
        self.settle()

    def note(self, env: int, turn: Turn) -> None:
        """Read one environment after its step."""
        try:
            self.after_step.put(env, self._envs.state(env))
        except Exception as error:
            if not turn.is_over:
                add_env_index(error, env)
                raise
            if not all(terminated for _, terminated in turn.ends.values()):  # else no target reads this state
                raise EnvError(
                    "state() must also work after an episode's last step, when env.agents is empty, because a "
                    f"truncation bootstraps from it; it failed with {summarize(error)}"
                ) from error
        if turn.is_over:
            self.restarted.append(env)

    def settle(self) -> None:
        """Read the environments that were reset."""
        self.after_step.settle()
        self.now.values[...] = self.after_step.values
        for env in self.restarted:
            self.now.put(env, self._envs.state(env))
        self.now.settle()


class TeamView:
    """The columns that `TeamPolicy` describes, with a row for each seat."""

    def __init__(self, seats: AgentBatch, state: GlobalState) -> None:
        self._seats, self._state, self._team_size = seats, state, len(seats.part.agents)
        self._no_action = np.array([-1 if size else 0 for size in seats.policy.action_columns], np.float32)
        self._latest = np.tile(self._no_action, (seats.size // self._team_size, self._team_size, 1))

    def _for_each_seat(self, by_env: Any) -> Any:
        return tree_map(lambda leaf: leaf.repeat(self._team_size, 0), by_env)

    def of_move(self, actions: np.ndarray) -> dict[str, Any]:
        """For the seats that have just chosen `actions`."""
        acted = self._seats.due.reshape(-1, self._team_size, 1)
        joint = np.where(acted, actions.reshape(self._latest.shape), self._no_action).astype(np.float32)
        before, self._latest = self._latest, np.where(acted, joint, self._latest)
        columns = {"state": as_tree(self._state.now.values), "prev_joint_actions": before, "joint_actions": joint}
        return self._for_each_seat(columns)

    def of_outcome(self) -> dict[str, Any]:
        """For the transitions that the latest step has closed."""
        columns = {"new_state": as_tree(self._state.after_step.values), "new_prev_joint_actions": self._latest}
        columns = self._for_each_seat(columns)
        self._latest[self._state.restarted] = self._no_action
        return columns
