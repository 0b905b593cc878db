"""Playing whole episodes of a multi-agent environment."""

from collections.abc import Callable
from typing import Any

from rlpolicy.data.match import Match
from rlpolicy.envs.episode_metrics import EpisodeMetrics
from rlpolicy.envs.games import AgentEnvs
from rlpolicy.envs.seeding import Stream, derive_seed
from rlpolicy.errors import ConfigError, EnvError, NonFiniteError
from rlpolicy.evaluation.result import Evaluation
from rlpolicy.multiagent.container import MultiAgent
from rlpolicy.policy.base import Policy
from rlpolicy.policy.casting import fits
from rlpolicy.spaces.roster import Roster


def _against(policy: Policy, opponent: Any, roster: Roster) -> MultiAgent:
    """`policy` in the place of each agent that it fits in turn, and `opponent` in all the others."""
    own = policy.only_policy()
    places = [agent for agent in roster.agents if fits(own, roster, agent)]
    if not places or len(roster.agents) < 2:
        raise ConfigError("An opponent needs an environment with an agent that the policy fits, and another agent.")
    lineups = [{agent: "policy" if agent == place else "opponent" for agent in roster.agents} for place in places]
    rival = opponent.only_policy() if isinstance(opponent, Policy) else opponent
    if rival is own:
        raise ConfigError("The opponent is the policy itself. Leave it out, and the policy plays every agent.")
    table = MultiAgent({"policy": own, "opponent": rival}, lineups)
    table.require_spaces()
    return table


def play_matches(
    policy: Policy,
    opponent: Any,
    envs: AgentEnvs,
    episodes: int,
    seed: int,
    explore: bool,
    cap: int,
    metrics: EpisodeMetrics,
    watch: Callable[[int, Any], None],
) -> Evaluation:
    """The work of `evaluate`, in one environment."""
    table = policy if opponent is None else _against(policy, opponent, envs.roster)
    casting, outcomes, capped = table.cast_agents(envs.roster), [], 0
    with table.acting():
        for episode in range(episodes):
            match = Match(envs, casting, explore, metrics)
            try:
                match.start(0, episode, derive_seed(seed, Stream.EVALUATION, episode))
                match.settle()
                watch(episode, envs)
                while not match.outcomes and match.lengths[0] < cap:
                    match.act(None)
                    match.step(restart=False)
                    for seats in match.seats:
                        seats.close()
                    watch(episode, envs)
            except (EnvError, NonFiniteError) as error:
                raise type(error)(f"In evaluation episode {episode + 1}: {error}.") from None
            if not match.outcomes:
                capped += 1
                match.finish(0)
            outcomes += match.outcomes
    agents: dict[str, list[float]] = {}
    policies: dict[str, list[float]] = {}
    for outcome in outcomes:
        for collected, returns in ((agents, outcome.agents), (policies, outcome.policies)):
            for name, value in returns.items():
                collected.setdefault(name, []).append(value)
    wins = [o.policies.get("policy", 0) > o.policies.get("opponent", 0) for o in outcomes]
    totals, lengths = [o.total for o in outcomes], [o.length for o in outcomes]
    win_rate = None if opponent is None else sum(wins) / len(wins)
    return Evaluation(totals, lengths, capped, agents, policies, metrics.take(), win_rate)
