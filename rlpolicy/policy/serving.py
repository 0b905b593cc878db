"""The methods with which a program asks a policy for actions. Their names are RLlib's."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from rlpolicy.batch import MASK, network_inputs
from rlpolicy.distributions.masks import MASK_KEY, TREE_KEY
from rlpolicy.errors import ConfigError, EnvError, NonFiniteError
from rlpolicy.policy.acting import ActingModule
from rlpolicy.policy.action_rows import are_possible, as_batch_actions
from rlpolicy.policy.actor import Actor
from rlpolicy.spaces.agents import listed

Result = tuple[Any, list[np.ndarray], dict[str, Any]]


class ServingModule(ActingModule):
    """Raw observations in, env-ready actions out. Several threads may call these methods at once."""

    @property
    def global_timestep(self) -> int:
        """The observations that the policy has explored on, in training and in `compute_actions`."""
        return self.counters.timestep

    def is_recurrent(self) -> bool:
        """Whether the policy has a state, which a caller must hand back at the next step."""
        return self.num_state_tensors() > 0

    def num_state_tensors(self) -> int:
        """The length of a state."""
        return len(self.get_initial_state())

    def get_initial_state(self) -> list[np.ndarray]:
        """The state at the start of one episode."""
        self.require_spaces()
        return [part[0, ...] for part in map(Tensor.numpy, self.history.initial(self.blank_observations(1)))]

    def reset_exploration(self) -> None:
        """Start a new episode for the exploration of `compute_actions`, and draw new parameter noise."""
        self._exploration_state: dict[str, np.ndarray] = {}
        self.exploration.begin_rollout()

    def compute_single_action(
        self,
        obs: Any,
        state: Sequence[Any] | None = None,
        prev_action: Any = None,
        prev_reward: float | None = None,
        info: Mapping[str, Any] | None = None,
        *,
        explore: bool = True,
        timestep: int | None = None,
        action_mask: Any = None,
        agent: Any = None,
    ) -> Result:
        """Act on one raw observation.

        Args:
            obs: What the environment returned, or the same as JSON's lists and dicts. The policy normalises it.
            state: What the last call returned; `None` at the start of an episode.
            prev_action: The action that was really taken, if it is not the one that the last call returned.
            prev_reward: The last reward, for a policy with `use_prev_reward`.
            info: The environment's, for its `action_mask` or `valid_action_tree`.
            explore: Use the policy's exploration, with torch's global generator; else take the likeliest action.
            timestep: The point in the exploration's schedule; by default `global_timestep`.
            action_mask: True for each legal action, if it is not in `obs` or `info`.
            agent: Whose observation it is. COMA, MAPPO and MultiAgent need to know.

        Returns:
            `(action, state, extras)`. The action is a member of the action space. `extras` has `action_logp`,
            `action_prob`, `action_dist_inputs`, `vf_preds` with a critic, and `invalid_action_mask` with a mask.
        """
        actions, state_out, extras = self._compute(
            obs,
            (),
            state and [np.asarray(part)[None] for part in state],
            None if prev_action is None else [prev_action],
            None if prev_reward is None else [prev_reward],
            None if info is None else [info],
            explore,
            timestep,
            None if action_mask is None else [action_mask],
            None if agent is None else [agent],
        )
        extras = {name: column[0] for name, column in extras.items()}
        return self.action_codec.split(actions)[0], [part[0, ...] for part in state_out], extras

    def compute_actions(
        self,
        obs_batch: Any,
        state_batches: Sequence[Any] | None = None,
        prev_action_batch: Any = None,
        prev_reward_batch: Any = None,
        info_batch: Sequence[Mapping[str, Any]] | None = None,
        *,
        explore: bool = True,
        timestep: int | None = None,
        agents: Sequence[Any] | None = None,
    ) -> Result:
        """`compute_single_action` for many at once, in one forward pass.

        Observations and actions are a list, or batched as a Gymnasium vector environment batches them.
        The results are batched in that way, in the order of the requests.
        """
        obs_batch, rows = self._batched(obs_batch)
        return self._compute(
            obs_batch,
            rows,
            state_batches,
            prev_action_batch,
            prev_reward_batch,
            info_batch,
            explore,
            timestep,
            None,
            agents,
        )

    def compute_actions_from_input_dict(
        self, input_dict: Mapping[str, Any], *, explore: bool = True, timestep: int | None = None
    ) -> Result:
        """`compute_actions` on a dict.

        It reads `obs`, `state_in_0`, …, `prev_actions`, `prev_rewards`, `infos`, `action_mask` and `agents`.
        """
        states = [input_dict[name] for index in range(len(input_dict)) if (name := f"state_in_{index}") in input_dict]
        prev_actions, prev_rewards, infos = (input_dict.get(name) for name in ("prev_actions", "prev_rewards", "infos"))
        obs, rows = self._batched(input_dict["obs"])
        return self._compute(
            obs,
            rows,
            states,
            prev_actions,
            prev_rewards,
            infos,
            explore,
            timestep,
            input_dict.get(MASK_KEY),
            input_dict.get("agents"),
        )

    def compute_log_likelihoods(
        self,
        actions: Any,
        obs_batch: Any,
        state_batches: Sequence[Any] | None = None,
        prev_action_batch: Any = None,
        prev_reward_batch: Any = None,
        actions_normalized: bool = False,
        *,
        info_batch: Sequence[Mapping[str, Any]] | None = None,
        invalid_action_mask: Any = None,
        agents: Sequence[Any] | None = None,
    ) -> np.ndarray:
        """The log-probability of each action under the policy's own distribution; for DQN and TD3, its exploration's.

        Actions are in the environment's units, as `compute_actions` returns them, or with `actions_normalized`
        in the policy's, as a rollout and `extras["normalized_actions"]` hold them. Only those can tell what a
        clipped sample was. For a tree, pass the `invalid_action_mask` from `extras`.
        """
        with self.lock, self.acting():
            obs_batch, rows = self._batched(obs_batch)
            obs = self.preprocessor.encode(obs_batch, *rows)
            actor = self._actor_at(obs, state_batches, prev_action_batch, prev_reward_batch, False, agents)
            chosen, mask = self.checked_actions(actions, actions_normalized), invalid_action_mask
            if len(chosen) != rows[0]:
                raise ConfigError(f"There are {len(chosen)} actions for {rows[0]} observations.")
            if mask is None and self.action_tree != "none":
                mask, trees = self._limits(obs, info_batch, *rows)
                if trees is not None:
                    raise ConfigError("With action trees, pass the invalid_action_mask that came with the actions.")
            if not self.has_own_distribution:
                explorer = self._actor_at(obs, state_batches, prev_action_batch, prev_reward_batch, True, agents)
                allowed = None if mask is None else np.asarray(mask, bool)
                return explorer.log_likelihoods(obs, allowed, chosen)
            actor.recall(obs, {})
            batch = actor.inputs | {"actions": torch.from_numpy(chosen)}
            if mask is not None:
                batch[MASK] = torch.as_tensor(mask, dtype=torch.bool)
            return actor.on_device(lambda b: self.action_distribution(b).logp(b["actions"]), batch).numpy()

    def _batched(self, obs_batch: Any) -> tuple[Any, tuple[int]]:
        self.require_spaces()
        obs_batch = self.observation_codec.join(obs_batch)
        return obs_batch, (self.observation_codec.length(obs_batch),)

    def _limits(self, obs: Any, infos: Any, rows: int, mask: Any = None) -> tuple[np.ndarray | None, Any]:
        """The mask or the trees, looked for in the order that the collector uses; a given `mask` comes first."""
        if isinstance(infos, Mapping):  # a vector environment's
            batched = self.masks.find(infos)
            infos = None if batched is None else [{self.masks.keys[0]: row} for row in batched]
        if any(given is not None and len(given) != rows for given in (infos, mask)):
            raise ConfigError(f"There must be one info or mask for each of the {rows} observations.")
        gives = {key for info in infos for key in info} if infos is not None else ()
        if self.action_tree or self.limited_by == "tree" or (TREE_KEY in gives and self.distribution.walks):
            if mask is not None or (infos is None and self.action_tree != "none"):
                raise ConfigError("This policy acts through action trees. Pass the environment's info, and no mask.")
            return None, [info.get(TREE_KEY) for info in infos or ()]
        if mask is None and isinstance(obs, dict):
            mask = self.masks.find(obs)
        if mask is None and gives:
            found = [self.masks.find(info) for info in infos]
            mask = found if any(row is not None for row in found) else None
        if mask is None and self.limited_by == "mask":
            raise ConfigError("This policy was trained with action masks. Pass action_mask=, or the info that has it.")
        return None if mask is None else self.masks.checked(mask), None

    def checked_actions(self, actions: Any, normalized: bool) -> np.ndarray:
        """A batch of actions, in the policy's units or the environment's, as a rollout would hold it."""
        try:
            if normalized:
                flat = np.asarray(actions, np.float32).reshape(-1, len(self.action_columns))
            else:
                flat = self.encode_actions(actions)
            fits = bool(are_possible(self, flat).all())
        except (TypeError, ValueError, KeyError, IndexError):
            fits = False
        if not fits:
            raise ConfigError(f"These are not actions of {self.action_space}: {actions!r:.120}.")
        return as_batch_actions(self, flat)

    def _actor_at(
        self, obs: Any, states: Any, prev_actions: Any, prev_rewards: Any, explore: bool, agents: Any
    ) -> Actor:
        actor = Actor(self, explore, self._exploration_state, takes_stored=True)
        if self.history.is_empty:
            return actor
        if self.team_agents:
            if agents is None or len(agents) != len(tree_leaves(obs)[0]):
                raise ConfigError(
                    f"{type(self).__name__} must know whose each observation is. Pass agent= (or agents=, with one "
                    f"for each), from: {listed(self.team_agents)}."
                )
            actor.agent_ids = torch.tensor(self.ids_of(agents))
        actor.state = initial = self.history.initial(tree_map(torch.from_numpy, obs))
        if states is not None and len(states):
            if [np.shape(part) for part in states] != [tuple(part.shape) for part in initial]:
                wanted = [tuple(part.shape[1:]) for part in initial]
                raise ConfigError(f"The state must be what the last call returned: arrays of the shapes {wanted}.")
            actor.state = [torch.tensor(np.asarray(a), dtype=b.dtype) for a, b in zip(states, initial, strict=True)]
            if self.use_prev_reward and prev_rewards is None and any(part.any() for part in actor.state):
                raise ConfigError("This policy has use_prev_reward, so pass prev_reward with its state.")
        if self.use_prev_action and prev_actions is not None:
            actor.state[len(self.history.memory)] = torch.from_numpy(self.encode_actions(prev_actions))
        if prev_rewards is not None:
            actor.prev_rewards = torch.tensor(np.asarray(prev_rewards), dtype=torch.float32).flatten()
            if not actor.prev_rewards.isfinite().all():
                raise NonFiniteError("prev_reward is NaN or infinite")
        return actor

    def _compute(
        self,
        raw: Any,
        rows: tuple[int, ...],
        states: Any,
        prev_actions: Any,
        prev_rewards: Any,
        infos: Any,
        explore: bool,
        timestep: int | None,
        mask: Any = None,
        agents: Any = None,
    ) -> Result:
        self.require_spaces()
        count, counters = rows[0] if rows else 1, self.counters
        with self.lock:
            noise, explore = None, explore or self.always_explores
            if explore:
                self.move_exploration(timestep)
                noise = self.distribution.noise((count,), None)
            try:
                obs = self.preprocessor.encode(raw, *rows)
                actor = self._actor_at(obs, states, prev_actions, prev_rewards, explore, agents)
                with nullcontext() if actor.is_mirrored and actor.critic_mirror else self.acting():
                    step = actor.act(obs, *self._limits(obs, infos, count, mask), noise)
                    actor.score(step)
                    if actor.critic_mirror is not None:
                        step["vf_preds"] = actor.critic_mirror(obs)[:, 0]
                    elif self.critic is not None:
                        if actor.is_mirrored:
                            actor.recall(obs, {})
                        step["vf_preds"] = actor.on_device(self._value_of_inputs, actor.inputs).float().numpy()
            except (EnvError, NonFiniteError) as error:
                raise type(error)(f"Cannot act: {error}.") from None
            if explore:
                counters.timestep += count
                counters.updates_at_sampling = counters.updates
        actions = step["normalized_actions"] = step.pop("actions")
        if self._modules["distribution"].squashes:  # type: ignore[union-attr]
            step["unsquashed_actions"] = self.distribution.unsquashed(actions)  # type: ignore[operator]
        if "action_logp" in step:
            step["action_prob"] = np.exp(step["action_logp"])
        if actor.state is not None:
            step = {k: v for k, v in step.items() if k not in (*actor.inputs, "resets") and not k.startswith("new_")}
        return self.decode_actions(actions), [part.numpy() for part in actor.state or ()], step

    def _value_of_inputs(self, inputs: Mapping[str, Any]) -> Tensor:
        obs, context = network_inputs(inputs)
        return self.value(obs, **context)
