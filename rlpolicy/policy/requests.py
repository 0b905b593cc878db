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
    with policy.lock:
        return _act(policy, agents, observations, states, prev_rewards, infos, explore, timestep)


def _act(
    policy: Any,
    agents: Any,
    observations: Any,
    states: Any,
    prev_rewards: Any,
    infos: Any,
    explore: bool,
    timestep: Any,
) -> tuple[list[Any], list[Any], list[dict[str, Any]]]:
    groups: dict[Any, list[int]] = {}
    for row, agent in enumerate(agents):
        groups.setdefault(policy.policy_of(agent), []).append(row)
    results: dict[int, tuple[Any, ...]] = {}
    for player, rows in groups.items():
        if player.scripted_by is not None:
            results |= {
                row: (player.follow_script(observations[row], infos[row] or {}, agents[row]), [], {}) for row in rows
            }
            continue
        first = player.get_initial_state()
        if any(states[row] and len(states[row]) != len(first) for row in rows):
            raise ConfigError("Each agent's state must be what the last call returned for it.")
        if player.use_prev_reward and any(states[row] and prev_rewards[row] is None for row in rows):
            raise ConfigError("This policy has use_prev_reward, so pass each agent's previous reward with its state.")
        actions, state_out, extras = player.compute_actions(
            [observations[row] for row in rows],
            [np.stack(parts) for parts in zip(*(states[row] or first for row in rows), strict=True)],
            prev_reward_batch=[prev_rewards[row] or 0.0 for row in rows],
            info_batch=[infos[row] or {} for row in rows],
            explore=explore,
            timestep=timestep,
            agents=[agents[row] for row in rows],
        )
        for index, (row, action) in enumerate(zip(rows, player.action_codec.split(actions), strict=True)):
            own = {name: column[index] for name, column in extras.items()}
            results[row] = action, [part[index, ...] for part in state_out], own
    ordered = [results[row] for row in range(len(agents))]
    return [r[0] for r in ordered], [r[1] for r in ordered], [r[2] for r in ordered]
