"""The replay buffer of a team, in which one slot holds a step of all its agents."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpolicy.batch import MASK, Batch
from rlpolicy.columns import map_leaves
from rlpolicy.data.buffer import INPUTS, ReplayBuffer
from rlpolicy.errors import ConfigError, EnvError
from rlpolicy.policy.team import TeamOffPolicy

_LEFT_OUT = ("valid", "eps_id", "t", "arrival", "agent_index", "action_dist_inputs")
_NEXT_INPUTS = tuple(f"new_{name}" for name in INPUTS)


class TeamBuffer(ReplayBuffer):
    """Has a ring for each environment, and stores what `by_team` gives. It is drawn from as one agent's is."""

    inputs = (*INPUTS, "state", "alive", "joins")

    def _check_can_store_apart(self, name: str, in_sequences: bool) -> None:
        raise ConfigError(
            f"A hook has made a step's new_{name} differ from the next step's {name}, but a team's replay reads one "
            "from the other. Change it in the environment or in a wrapper."
        )


def by_team(
    policy: TeamOffPolicy, batch: Batch, collected: Batch | None, raw_states: Mapping[str, Any]
) -> tuple[Batch, Batch | None]:
    """What `TeamBuffer.add` takes, from a team's rollout after and before any hooks, and the rollout's `states`."""
    agents = len(policy.team_agents)
    names = ("step", "t", "state", "new_state") if policy.reads_state else ("step", "t")
    states = Batch({name: map_leaves(torch.as_tensor, raw_states[name]) for name in names})
    states["valid"] = torch.ones_like(states["t"], dtype=torch.bool)
    states = policy.store_observations(states).to(policy.device)
    steps = _team_steps(batch, states, agents, (collected or batch)["valid"])
    return policy.postprocess_team(steps), collected and _team_steps(collected, states, agents, collected["valid"])


def _team_steps(rollout: Batch, states: Batch, agents: int, played: Tensor) -> Batch:
    """A team's `[time, env × agent]` transitions as `[time, env, agent]`, with each step's agents side by side.

    `valid`, `terminateds`, `truncateds` and the global state are the team's, and have no axis of agents. The team's
    episode ends when all who acted have ended. Each agent's own reward is in `agent_rewards`. An agent that did not
    act is not `alive`, and has zeros and a mask that allows everything.

    Args:
        states: A rollout's `states` in stored form.
        played: What `valid` was before any hook. A step is valid only if the hooks have kept all its agents.
    """
    places = _places(played, rollout["arrival"], agents)
    alive, rows = places >= 0, places.clamp(min=0)

    def together(column: Tensor, present: Tensor = alive, blank: Any = 0) -> Tensor:
        values = column.flatten(0, 1)[rows]
        return values.masked_fill_(~present.view(*present.shape, *[1] * (column.dim() - 2)), blank)

    envs = torch.arange(alive.shape[1], device=alive.device)
    found = (together(rollout["arrival"]).amax(-1) // len(envs) - states["step"][0]).clamp(min=0)
    shared = states.map(lambda column: column[found, envs])
    if ((together(rollout["t"]) != shared["t"].unsqueeze(-1)) & alive).any():
        raise EnvError(
            "A team's replay needs every live agent to act at every step, but one got no observation and so skipped "
            "a step. Give it one, with a mask that allows only waiting; or use MAPPO."
        )
    terminated, truncated = together(rollout["terminateds"]), together(rollout["truncateds"])
    goes_on, is_cut = alive & ~terminated & ~truncated, truncated & ~terminated
    is_over = alive.any(-1) & ~goes_on.any(-1)
    new_alive = torch.where(is_over.unsqueeze(-1), is_cut, goes_on)

    steps = Batch({name: shared[name] for name in ("state", "new_state") if name in shared})
    for name in [name for name in rollout if name not in _LEFT_OUT]:
        present = new_alive if name in _NEXT_INPUTS else alive
        steps[name] = map_leaves(partial(together, present=present, blank=name.endswith(MASK)), rollout[name])
    if "resets" in steps:  # of a memory. The buffer has a column of this name for the team's episodes.
        steps["joins"], steps["new_joins"] = steps.pop("resets"), torch.zeros_like(alive)
    steps["agent_ids"] = steps["new_agent_ids"] = torch.arange(agents, device=alive.device).expand_as(alive)
    steps["agent_rewards"], steps["alive"], steps["new_alive"] = steps.pop("rewards"), alive, new_alive
    steps["terminateds"], steps["truncateds"] = is_over & ~is_cut.any(-1), is_over & is_cut.any(-1)
    steps["valid"] = alive.any(-1) & (together(rollout["valid"]) == alive).all(-1)
    return steps


def _places(valid: Tensor, arrival: Tensor, agents: int) -> Tensor:
    """`[time, env, agent]`: where each transition is in the flattened rollout, or -1. Padding comes first."""
    found = np.flatnonzero(valid.numpy(force=True))
    envs, seats = np.divmod(found % valid.shape[1], agents)
    arrivals = arrival.numpy(force=True).ravel()[found]
    # Sorted by environment and then by time. Each step's distance from its environment's last gives its place.
    span = arrivals.max(initial=0) + 1
    moments, moment_of = np.unique(envs * span + arrivals, return_inverse=True)
    ends = np.searchsorted(moments, (envs + 1) * span)
    places = np.full((len(valid), valid.shape[1] // agents, agents), -1)
    places[moment_of - ends, envs, seats] = found
    return torch.from_numpy(places).to(valid.device)
