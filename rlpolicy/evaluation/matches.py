"""Playing whole episodes of a multi-agent environment."""

from typing import Any

from rlpolicy.collect.multi_agent_stepper import MultiAgentStepper
from rlpolicy.envs.games import AgentEnvs
from rlpolicy.errors import ConfigError, EnvError, NonFiniteError
from rlpolicy.evaluation.plan import Plan
from rlpolicy.evaluation.result import Evaluation, Played, checksum
from rlpolicy.multiagent.container import MultiAgent
from rlpolicy.multiagent.opponents import Opponent
from rlpolicy.policy.mapping import PolicyMapping, fits
from rlpolicy.policy.policy import Policy
from rlpolicy.spaces.agents import AgentSpaces


def _against(policy: Policy, opponent: Any, roster: AgentSpaces, model: Policy) -> MultiAgent:
    """`policy` in the place of each agent that `model` fits in turn, and `opponent` in all the others."""
    own, model = policy.only_policy(), model.only_policy()
    places = [agent for agent in roster.agents if isinstance(model, Opponent) or fits(model, roster, agent)]
    if not places or len(roster.agents) < 2:
        raise ConfigError("An opponent needs an environment with an agent that the policy fits, and another agent.")
    lineups = [{agent: "policy" if agent == place else "opponent" for agent in roster.agents} for place in places]
    rival = opponent.only_policy() if isinstance(opponent, Policy) else opponent
    if rival is own:
        raise ConfigError("The opponent is the policy itself. Leave it out, and the policy plays every agent.")
    table = MultiAgent({"policy": own, "opponent": rival}, lineups)
    table.require_spaces()
    return table


def _everyone(baseline: Opponent, roster: AgentSpaces) -> PolicyMapping:
    """A baseline plays every agent, whatever their spaces."""
    parts = baseline.parts_for("", roster, roster.agents)
    places = {agent: index for index, part in enumerate(parts) for agent in part.agents}
    return PolicyMapping(parts, [{agent: places[agent] for agent in roster.agents}])


def play_matches(policy: Policy, opponent: Any, envs: AgentEnvs, plan: Plan, model: Policy) -> Evaluation:
    """The work of `evaluate`. Against an `opponent`, `policy` takes the places that `model` would."""
    table = policy if opponent is None else _against(policy, opponent, envs.roster, model)
    casting = _everyone(table, envs.roster) if isinstance(table, Opponent) else table.cast_agents(envs.roster)
    is_random = any(part.policy.always_explores for part in casting.parts)
    learners = table.learner_names() if opponent is None else ["policy"]
    played = []
    with table.acting():
        for episode, scenario in enumerate(plan.scenarios):
            match = MultiAgentStepper(envs, casting, plan.explore, plan.metrics)
            course = episode if is_random else 0
            try:
                match.start(0, episode, scenario.seed, **scenario.begin())
                match.settle()
                plan.watch(episode, envs)
                while not match.outcomes and match.lengths[0] < plan.cap:
                    for seats in match.seats:
                        course = checksum(seats.obs.values[seats.due], course)
                    match.act(plan.generator)
                    match.step(restart=False)
                    for seats in match.seats:
                        seats.close()
                    plan.watch(episode, envs)
            except (EnvError, NonFiniteError) as error:
                raise type(error)(f"In evaluation {scenario.title(episode)}: {error}.") from None
            if capped := not match.outcomes:
                match.finish(0)
            if plan.tracker:
                plan.tracker.stop()  # an episode that the cap has cut off is only a piece
            [outcome], [metrics] = match.outcomes, plan.metrics.take_latest()
            figures = outcome.total, outcome.length, capped, metrics, course, outcome.agents, outcome.policies
            own = outcome.agents_of(learners) if outcome.policies else None
            played.append(Played(scenario, *figures, episode % len(casting.lineups), own))
    return Evaluation.of(played, has_opponent=opponent is not None)
