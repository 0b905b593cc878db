"""Acting for many agents at once: one forward pass for each policy, and the results in the order of the requests."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rlpolicy.errors import ConfigError


def act_by_agent(
    policy: Any,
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
    player: Any, agents: Any, observations: Any, states: Any, prev_rewards: Any, infos: Any, **options: Any
) -> list[tuple[Any, list[Any], dict[str, Any]]]:
    """The action, state and extras for each of one policy's requests."""
    infos = [info or {} for info in infos]
    if player.scripted_by is not None:
        return [(player.follow_script(*asked), [], {}) for asked in zip(observations, infos, agents, strict=True)]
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
