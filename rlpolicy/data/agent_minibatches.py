"""From the rollouts of a multi-agent environment to an iteration's minibatches."""

import torch

from rlpolicy.batch import Batch, valid_first
from rlpolicy.data.iteration import Iteration
from rlpolicy.data.loader import dealt_passes, storage_for
from rlpolicy.policy.mapping import PolicyGroup
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.trajectories import Company
from rlpolicy.spaces.agents import AgentSpaces
from rlpolicy.spaces.choose import codec_for


def step_bytes(roster: AgentSpaces) -> int:
    """The observations of one environment step. Each agent's row has its own copy of the global state."""
    spaces = [*roster.observations.values(), *[roster.state] * len(roster.agents)]
    return sum(codec_for(space, "obs").allocate(1).nbytes for space in spaces if space is not None)


def postprocess(policy: Policy, rollouts: list[tuple[PolicyGroup, Batch]]) -> list[tuple[PolicyGroup, Batch]]:
    """The rollouts of the policies that learn, each postprocessed with the others' at hand."""
    everyone = [(part.agents, rollout) for part, rollout in rollouts]
    learners, result = policy.current_learners().values(), []
    for index, (part, rollout) in enumerate(rollouts):
        if part.policy in learners:
            part.policy.postprocessing_company = Company(everyone, index)
            try:
                result.append((part, part.policy.postprocess_rollout(Batch(rollout))))
            finally:
                part.policy.postprocessing_company = None
    return result


def deal(
    rollouts: list[tuple[PolicyGroup, Batch]],
    roster: AgentSpaces,
    minibatches: int,
    epochs: int,
    generator: torch.Generator,
) -> Iteration:
    """Every update takes an equal share of each policy's rows, in room for the most that it can have."""
    samplers = {}
    for part, rollout in rollouts:
        (steps, seats), agents = rollout["valid"].shape, len(part.agents)
        length = min(part.policy.max_seq_len, steps) if "state_in" in rollout else 1
        most = agents * -(-steps // length)
        if roster.turn_based:  # one move a step, those left open by the last rollout, and each agent's short tail
            most = min(most, (steps + agents) // length + agents)
        unit = part.policy.batch_divisibility
        size = -(-most * (seats // agents) // (minibatches * unit)) * unit
        storage = storage_for(part.policy, valid_first(rollout) if length > 1 else rollout)
        samplers[part.name] = dealt_passes(storage, minibatches, size, epochs, generator)
    return Iteration(samplers, epochs * minibatches)
