"""A policy's place in an environment: its spaces, and the agents that it plays."""

from collections.abc import Mapping, Sequence
from typing import Any

from rlpolicy.envs.training_wrappers import TrainingWrappers
from rlpolicy.errors import ConfigError
from rlpolicy.policy.mapping import PolicyGroup, PolicyMapping, refuse_unequal
from rlpolicy.policy.own_loop import OwnLoopModule
from rlpolicy.policy.requests import act_by_agent
from rlpolicy.spaces.agents import AgentSpaces


class AgentsModule(OwnLoopModule):
    """In a multi-agent environment a lone policy plays every agent. `MultiAgent` overrides that.

    Attributes:
        reads_state: Whether its rollouts need the global state.
    """

    reads_state = False

    def take_spaces_of(self, data: Any) -> None:
        """Build the policy for a DataModule, or refuse one that it does not fit."""
        if hasattr(data, "prefer_spaces_of"):
            data.prefer_spaces_of(self)
        if (roster := data.roster(self.reads_state) if hasattr(data, "roster") else None) is not None:
            self.take_casting(self.cast_agents(roster), roster)
        elif getattr(data, "infers_spaces", False) and self.observation_space is not None:
            return  # a built policy's spaces are better than a guess, and the data is checked against them
        elif hasattr(data, "observation_space"):
            self.set_spaces(data.observation_space, data.action_space)

    def meet_data(self, data: Any, trainer: Any) -> None:
        """`take_spaces_of`, and then let the DataModule refuse the policy."""
        self.counters.offline = getattr(data, "kind", None) == "offline"
        self.take_spaces_of(data)
        if hasattr(data, "check_policy"):
            data.check_policy(self, getattr(trainer, "total_steps", None))
        if (recipe := getattr(data, "recipe", None)) is not None:
            learners = self.possible_learners().values()
            wrappers = TrainingWrappers.of(recipe, any(learner.use_prev_reward for learner in learners))
            for learner in learners:
                learner.training_wrappers = wrappers

    def cast_agents(self, roster: AgentSpaces) -> PolicyMapping:
        """Who plays which agent. It builds the networks, or refuses agents that they do not fit."""
        agents = self.set_agents(roster, roster.agents, f"one {type(self).__name__}")
        return PolicyMapping([PolicyGroup("", self, agents)], [dict.fromkeys(roster.agents, 0)])

    def take_casting(self, casting: PolicyMapping, roster: AgentSpaces) -> None:
        """This is the casting to train with. That of an evaluation is never taken."""
        for part in casting.parts:
            if part.policy in self.possible_learners().values():
                part.policy.train_with(roster, part.agents, part.name or type(self).__name__)

    def current_learners(self) -> dict[str, Any]:
        """The policies that learn in this iteration, by name."""
        return {"": self}

    def possible_learners(self) -> dict[str, Any]:
        """The policies that may learn at some point of this run."""
        return self.current_learners()

    def learner_names(self) -> list[str]:
        """The policies whose return is the score: those that learn, or have learned in this run."""
        return list(self.current_learners())

    def policy_of(self, agent: Any) -> Any:
        """The policy that plays `agent`."""
        return self

    def only_policy(self, name: str | None = None) -> Any:
        """The member of this name; without a name, the one policy that was trained."""
        if name is not None:
            raise ConfigError(
                f"policy={name} picks a member of a MultiAgent, but this is a lone {type(self).__name__}."
            )
        return self

    def set_agents(self, roster: AgentSpaces, agents: Sequence[Any], who: str) -> list[Any]:
        """`set_spaces`, for agents that share the policy that `who` names. Returns them in the policy's order."""
        refuse_unequal(roster, agents, self.observation_space, who)
        self.set_spaces(roster.observations[agents[0]], roster.actions[agents[0]], str(agents[0]))
        return list(agents)

    def train_with(self, roster: AgentSpaces, agents: Sequence[Any], who: str) -> None:
        """The policy is to learn from these agents. It may refuse some that it could play."""

    def compute_agent_actions(
        self,
        observations: Mapping[Any, Any],
        states: Mapping[Any, Any] | None = None,
        prev_rewards: Mapping[Any, float] | None = None,
        infos: Mapping[Any, Any] | None = None,
        *,
        explore: bool = True,
        timestep: int | None = None,
    ) -> tuple[dict[Any, Any], dict[Any, Any], dict[Any, Any]]:
        """`compute_single_action` for each agent in `observations`, in one forward pass for each policy.

        Everything is keyed by agent, as PettingZoo has it. An agent with no entry in `states` starts an episode.
        The states that come back include those of the agents that did not act.
        """
        agents, states = list(observations), states or {}
        given = [[(table or {}).get(agent) for agent in agents] for table in (states, prev_rewards, infos)]
        results = act_by_agent(self, agents, list(observations.values()), *given, explore=explore, timestep=timestep)
        actions, new_states, extras = (dict(zip(agents, column, strict=True)) for column in results)
        return actions, {**states, **new_states}, extras
