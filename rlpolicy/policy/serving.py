"""Answering a program that asks a policy for actions: its arguments are checked, and an `Actor` does the rest."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlpolicy.batch import MASK, network_inputs
from rlpolicy.distributions.masks import TREE_KEY
from rlpolicy.errors import ConfigError, EnvError, NonFiniteError
from rlpolicy.policy.actor import Actor
from rlpolicy.policy.exploration import State
from rlpolicy.policy.spec import ActingSpec
from rlpolicy.spaces.agents import listed
from rlpolicy.spaces.keys import holds, overlaid
from rlpolicy.spaces.labels import Labels, labelled, numbered
from rlpolicy.spaces.nested import as_tree

if TYPE_CHECKING:
    from rlpolicy.policy.policy import Policy

Result = tuple[Any, list[np.ndarray], dict[str, Any]]
"""The actions, the state, and extra columns."""


class Request(NamedTuple):
    """What a caller gave, with a row for each observation; `None` where it gave nothing.

    Attributes:
        is_single: `obs` is one raw observation, and not a batch of them.
    """

    obs: Any
    states: Sequence[Any] | None = None
    prev_actions: Any = None
    prev_rewards: Any = None
    infos: Any = None
    masks: Any = None
    agents: Sequence[Any] | None = None
    is_single: bool = False

    @staticmethod
    def of_one(obs: Any, state: Sequence[Any] | None, *others: Any) -> "Request":
        """The request for one observation, from its values in the order of the fields."""
        states = state and [np.asarray(part)[None] for part in state]
        rows: list[Any] = [None if value is None else [value] for value in others]
        return Request(obs, states, *rows, is_single=True)  # type: ignore[misc]


def act(policy: "Policy", request: Request, explore: bool, exploration_state: State) -> Result:
    """The work of `compute_actions`."""
    try:
        obs, rows, is_whole = _stored_observations(policy, request)
        actor = _actor_for(policy, request, obs, rows, explore, exploration_state)
        spec, numpy_value = actor.spec, actor.backend.value if actor.uses_numpy else None
        with policy.acting() if numpy_value is None else nullcontext():
            mask, trees = _masks_or_trees(spec, obs, request.infos, request.masks, rows)
            step = actor.act(obs, mask, trees, actor.noise((rows,), None))
            actor.score(step)
            if numpy_value is not None:
                step["vf_preds"] = numpy_value(obs)[:, 0]
            elif policy.critic is not None and (is_whole or not policy.has_split_views):
                if actor.uses_numpy:
                    actor.recall(obs, {})
                seen, context = network_inputs(actor.inputs)
                values = actor.on_device(lambda x, more: policy.value(x, **more), seen, context)
                step["vf_preds"] = values.float().numpy()
    except (EnvError, NonFiniteError) as error:
        hint = " To use the labels of its log, set policy.serves_labels = True."
        raise type(error)(f"Cannot act: {error}.{hint if policy.labels and not _labels(policy) else ''}") from None
    actions = step["normalized_actions"] = step.pop("actions")
    if spec.distribution.squashes:
        step["unsquashed_actions"] = spec.distribution.unsquashed(actions)  # type: ignore[operator]
    if "action_logp" in step:
        step["action_prob"] = np.exp(step["action_logp"])
    if actor.state is not None:
        step = {k: v for k, v in step.items() if k not in (*actor.inputs, "resets") and not k.startswith("new_")}
    return labelled(spec.action_codec, spec.decode_actions(actions), _labels(policy)), list(actor.state or ()), step


def log_likelihoods(
    policy: "Policy", request: Request, actions: Any, normalized: bool, exploration_state: State
) -> np.ndarray:
    """The work of `compute_log_likelihoods`."""
    obs, rows, _ = _stored_observations(policy, request)
    actor = _actor_for(policy, request, obs, rows, not policy.has_own_distribution, exploration_state)
    actions = actions if normalized else numbered(policy.action_codec, actions, _labels(policy), True)
    chosen, mask = actor.spec.checked_actions(actions, normalized), request.masks
    if len(chosen) != rows:
        raise ConfigError(f"There are {len(chosen)} actions for {rows} observations.")
    if mask is None and policy.action_tree != "none":
        mask, trees = _masks_or_trees(actor.spec, obs, request.infos, None, rows)
        if trees is not None:
            raise ConfigError("With action trees, pass the invalid_action_mask that came with the actions.")
    if not policy.has_own_distribution:  # score them as if the exploration had drawn them
        step = actor.act(obs, None if mask is None else np.asarray(mask, bool), None, None) | {"actions": chosen}
        actor.score(step)
        return step["action_logp"]

    def logp(batch: dict[str, Any]) -> Tensor:
        return policy.action_distribution(batch).logp(batch["actions"])

    actor.recall(obs, {})
    batch = actor.inputs | {"actions": chosen}
    if mask is not None:
        batch[MASK] = torch.as_tensor(mask, dtype=torch.bool)
    return actor.on_device(logp, batch).numpy()


def _labels(policy: "Policy") -> Labels:
    return policy.labels if policy.serves_labels else {}


def _stored_observations(policy: "Policy", request: Request) -> tuple[Any, int, bool]:
    """The observations, their number, and whether they came whole. If not, zeros stand for what acting never reads."""
    whole = policy.observation_codec
    is_whole = policy.actor_view.keys is None or policy.acting_codec is whole or holds(whole, request.obs)
    preprocessor = policy.preprocessor if is_whole else policy.actor_preprocessor
    raw = numbered(whole, request.obs, _labels(policy), not request.is_single)
    if request.is_single:
        obs, rows = preprocessor.encode(raw), 1
    else:
        batch = preprocessor.codec.join(raw)
        rows = preprocessor.codec.length(batch)
        obs = preprocessor.encode(batch, rows)
    return obs if is_whole else overlaid(as_tree(whole.allocate(rows)), obs), rows, is_whole


def _actor_for(
    policy: "Policy", request: Request, obs: Any, rows: int, explore: bool, exploration_state: State
) -> Actor:
    """An actor whose episodes have got as far as the request says."""
    agent_ids = None
    if policy.team_agents:
        if request.agents is None or len(request.agents) != rows:
            raise ConfigError(
                f"{type(policy).__name__} must know whose each observation is. Pass agent= (or agents=, with one "
                f"for each), from: {listed(policy.team_agents)}."
            )
        agent_ids = policy.acting_spec.ids_of(request.agents)
    actor = policy.new_actor(explore, agent_ids, exploration_state=exploration_state, takes_stored=True)
    history = actor.spec.history
    if history.is_empty:
        return actor
    state, prev_rewards = history.initial(obs), None
    if request.states is not None and len(request.states):
        if [np.shape(part) for part in request.states] != [tuple(part.shape) for part in state]:
            wanted = [tuple(part.shape[1:]) for part in state]
            raise ConfigError(f"The state must be what the last call returned: arrays of the shapes {wanted}.")
        state = [np.asarray(a).astype(b.dtype) for a, b in zip(request.states, state, strict=True)]
        if history.uses_reward and request.prev_rewards is None and any(part.any() for part in state):
            raise ConfigError("This policy has use_prev_reward, so pass prev_reward with its state.")
    if history.action_columns and request.prev_actions is not None:
        prev_actions = numbered(policy.action_codec, request.prev_actions, _labels(policy), True)
        state[len(history.memory)] = actor.spec.encode_actions(prev_actions)
    if request.prev_rewards is not None:
        prev_rewards = np.asarray(request.prev_rewards).astype(np.float32).ravel()
        if not np.isfinite(prev_rewards).all():
            raise NonFiniteError("prev_reward is NaN or infinite")
    actor.load_state_dict({"state": state, "prev_rewards": prev_rewards})
    return actor


def _masks_or_trees(spec: ActingSpec, obs: Any, infos: Any, mask: Any, rows: int) -> tuple[np.ndarray | None, Any]:
    """The mask or the trees, looked for in the order that the collector uses; a given `mask` comes first."""
    if isinstance(infos, Mapping):  # a vector environment's
        batched = spec.masks.find(infos)
        infos = None if batched is None else [{spec.masks.keys[0]: row} for row in batched]
    if any(given is not None and len(given) != rows for given in (infos, mask)):
        raise ConfigError(f"There must be one info or mask for each of the {rows} observations.")
    gives = {key for info in infos for key in info} if infos is not None else ()
    if spec.action_tree or spec.limited_by == "tree" or (TREE_KEY in gives and spec.distribution.walks):
        if mask is not None or (infos is None and spec.action_tree != "none"):
            raise ConfigError("This policy acts through action trees. Pass the environment's info, and no mask.")
        return None, [info.get(TREE_KEY) for info in infos or ()]
    if mask is None and isinstance(obs, dict):
        mask = spec.masks.find(obs)
    if mask is None and gives:
        found = [spec.masks.find(info) for info in infos]
        mask = found if any(row is not None for row in found) else None
    if mask is None and spec.limited_by == "mask":
        raise ConfigError("This policy was trained with action masks. Pass action_mask=, or the info that has it.")
    return None if mask is None else spec.masks.checked(mask), None


def act_by_agent(
    policy: "Policy",
    agents: Sequence[Any],
    observations: Sequence[Any],
    states: Sequence[Any],
    prev_rewards: Sequence[float | None],
    infos: Sequence[Any],
    *,
    explore: bool,
    timestep: int | None = None,
) -> tuple[list[Any], list[Any], list[dict[str, Any]]]:
    """Each request's action, state and extras. Any entry of `states`, `prev_rewards` and `infos` may be `None`."""
    if any(len(given) != len(agents) for given in (observations, states, prev_rewards, infos)):
        raise ConfigError(f"There are {len(agents)} agents, so there must be as many of everything else that is given.")
    groups: dict[Any, list[int]] = {}
    results: dict[int, tuple[Any, ...]] = {}
    with policy.lock:
        for row, agent in enumerate(agents):
            groups.setdefault(policy.policy_of(agent), []).append(row)
        for player, rows in groups.items():
            own = ([given[row] for row in rows] for given in (agents, observations, states, prev_rewards, infos))
            results.update(zip(rows, _answers(player, *own, explore=explore, timestep=timestep), strict=True))
    ordered = [results[row] for row in range(len(agents))]
    return [r[0] for r in ordered], [r[1] for r in ordered], [r[2] for r in ordered]


def _answers(
    player: "Policy", agents: Any, observations: Any, states: Any, prev_rewards: Any, infos: Any, **options: Any
) -> list[tuple[Any, list[Any], dict[str, Any]]]:
    """The action, state and extras for each of one policy's requests."""
    infos = [info or {} for info in infos]
    if player.scripted_by is not None:
        asked = zip(observations, infos, agents, strict=True)
        return [player.compute_single_action(obs, info=info, agent=agent) for obs, info, agent in asked]
    first = player.get_initial_state()
    if any(state and len(state) != len(first) for state in states):
        raise ConfigError("Each agent's state must be what the last call returned for it.")
    if player.use_prev_reward and any(s and reward is None for s, reward in zip(states, prev_rewards, strict=True)):
        raise ConfigError("This policy has use_prev_reward, so pass each agent's previous reward with its state.")
    actions, state_out, extras = player.compute_actions(
        observations,
        [np.stack(parts) for parts in zip(*(state or first for state in states), strict=True)],
        prev_reward_batch=[reward or 0.0 for reward in prev_rewards],
        info_batch=infos,
        agents=agents,
        **options,
    )
    return [
        (action, [part[row, ...] for part in state_out], {name: column[row] for name, column in extras.items()})
        for row, action in enumerate(player.action_codec.split(actions))
    ]
