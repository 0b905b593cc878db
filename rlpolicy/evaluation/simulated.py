"""Playing an evaluation's episodes in a tensor simulator."""

import math
import zlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import torch
from torch.utils._pytree import tree_leaves

from rlpolicy.collect.tensor_stepper import TensorStepper
from rlpolicy.evaluation.result import PlayedEpisode
from rlpolicy.evaluation.scenarios import Scenario


def play_round(
    stepper: TensorStepper,
    scenarios: Sequence[Scenario],
    first: int,
    seed: int,
    max_steps: int,
    scored: Collection[str],
    watch: Callable[[], None],
) -> list[PlayedEpisode]:
    """One whole episode in each of the first environments. The others step along, unread.

    A simulator with no `reset` first finishes the episodes that are under way.

    Args:
        first: The number of the first scenario.
        seed: That of the players' random numbers.
        scored: The policies whose agents are each episode's own.
    """
    simulator, size = stepper.simulator, len(scenarios)
    seeds = [scenarios[env if env < size else 0].seed for env in range(simulator.count)]
    stepper.reset(seeds, episode=first, **scenarios[0].begin())
    generator = torch.Generator(stepper.groups[0].device).manual_seed(seed)
    is_random = any(group.actor.always_explores for group in stepper.groups)
    checksums = [first + env if is_random else 0 for env in range(size)]
    played: dict[int, PlayedEpisode] = {}
    watch()
    while len(played) < size:
        tally, has_begun = stepper.tally, (stepper.tally.sums["limits"][:size] > 0).tolist()
        playing = [env for env in range(size) if has_begun[env] and env not in played]
        for leaf in tree_leaves(simulator.views):
            rows = leaf[:size].float().numpy(force=True)
            for env in playing:
                checksums[env] = zlib.crc32(rows[env].tobytes(), checksums[env])
        stepper.step(generator, observed=playing)
        simulator.checks.raise_first()
        watch()
        tally.cut(tally.sums["lengths"] >= max_steps)
        ended = tally.take().among([env for env in range(size) if env not in played])
        for row, episode in enumerate(stepper.results(ended)):
            env = episode.env_index
            own = PlayedEpisode(
                scenarios[env],
                episode.total_reward,
                episode.length,
                capped=bool(ended.times[row]),  # `cut` comes after the step
                metrics={key: x for key, values in ended.metrics.items() if not math.isnan(x := values[row].item())},
                checksum=checksums[env],
                agents=episode.agent_returns,
                policies=episode.policy_returns,
                lineup=stepper.lineup_number(env, int(ended.numbers[row])),
            )
            played[env] = replace(own, own_agents=episode.agents_of(scored)) if episode.policy_returns else own
    return [played[env] for env in range(size)]
