"""The base of algorithms that train one actor for a team, with a critic that sees more than any agent does."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
from torch import Tensor, nn

from rlpolicy.batch import Batch
from rlpolicy.errors import ConfigError
from rlpolicy.networks.critics import CentralCritic
from rlpolicy.networks.encoders import encoder_for
from rlpolicy.networks.preprocessor import Preprocessor
from rlpolicy.policy.model import one_hot_ids
from rlpolicy.policy.policy import Policy
from rlpolicy.spaces.agents import STATE_PATH, AgentSpaces, listed
from rlpolicy.spaces.choose import codec_for, space_from


class TeamPolicy(Policy):
    """Its actor sees which agent it plays. Its rollouts have these columns too, each but the last with a `new_` twin.

    - `agent_ids`: the agent's place in `team_agents`.
    - `state`: `env.state()`, or else every agent's latest observation.
    - `prev_joint_actions`: `[agent, column]`, each teammate's latest action before this step.
    - `joint_actions`: the teammates' actions of this step.

    In the last two, an agent with no action has -1 in a discrete column and 0 in a continuous one.
    """

    central_critic: CentralCritic
    state_space: gym.Space[Any]
    has_critic = False  # none that could judge one agent's observation alone
    learns_from = "rollout"
    reads_state = True
    turn_based = False

    def set_agents(self, spaces: AgentSpaces, agents: Sequence[Any], who: str) -> list[Any]:
        if self.observation_space is None and spaces.state is not None:
            self.team_agents, self.state_space = [str(agent) for agent in agents], spaces.state
        super().set_agents(spaces, agents, who)
        places = dict(zip(agents, self.acting_spec.ids_of(agents), strict=True))
        return sorted(agents, key=places.__getitem__)

    def train_with(self, spaces: AgentSpaces, agents: Sequence[Any], who: str) -> None:
        self.turn_based = spaces.turn_based
        if len(agents) != len(self.team_agents):
            raise ConfigError(
                f"{who} can learn only with its whole team, {listed(self.team_agents)}, not {listed(agents)}."
            )
        given = codec_for(spaces.state or self.state_space, STATE_PATH, self.image_paths())
        if given.signature() != self.state_codec.signature():
            raise ConfigError(f"The critic of {who} reads the state {self.state_space}, but it is now {spaces.state}.")

    def _build_all(self) -> None:
        if not self.team_agents:
            raise ConfigError(
                f"{type(self).__name__} trains a team, so it takes its agents and spaces from a PettingZoo "
                "environment, and learns from its own rollouts. For one agent, use PPO; for recorded data, BC."
            )
        images = self._saved_images if self._saved_images is not None else False if self.images is False else None
        self.state_codec = codec_for(self.state_space, STATE_PATH, images)
        super()._build_all()
        encoder = getattr(getattr(self, "central_critic", None), "state_encoder", None)
        self._state_preprocessor = Preprocessor(self.state_codec, encoder)

    def privileged_encoder(self) -> nn.Module | None:
        return getattr(getattr(self, "central_critic", None), "observation_encoder", None)

    def preprocessors(self) -> dict[str, Preprocessor]:
        return super().preprocessors() | {"state": self._state_preprocessor}

    def make_central_critic(self, outputs: int, extra_features: int = 0) -> CentralCritic:
        """A critic of the state and of an agent's observation and id, and of as many more features."""
        state = encoder_for(self.state_codec, self.normalize_observations)
        own = encoder_for(self.critic_view.codec, self.normalize_observations, self.frame_stack)
        sizes = self.critic_sizes([128, 128])
        return CentralCritic(state, own, len(self.team_agents) + extra_features, sizes, outputs, self.layer_style)

    def id_features(self, agent_ids: Tensor) -> Tensor:
        """One feature for each agent of the team, which is 1 for a row's own."""
        return one_hot_ids(agent_ids, len(self.team_agents)).to(self.reward_scale.scale.dtype)

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        critic = list(self.central_critic.parameters())
        owned = {id(parameter) for parameter in critic}
        return {"actor": [p for p in self.parameters() if p.requires_grad and id(p) not in owned], "critic": critic}

    def feed_normalizers(self, rollout: Batch) -> None:
        super().feed_normalizers(rollout)
        self.central_critic.observe(rollout["state"], rollout["obs"], rollout["valid"])

    def checkpoint_section(self) -> dict[str, Any]:
        return super().checkpoint_section() | {
            "team": {"agents": list(self.team_agents), "state": self.state_codec.describe()}
        }

    def take_description(self, section: Mapping[str, Any]) -> None:
        if self.observation_space is None:
            self.team_agents, self.state_space = list(section["team"]["agents"]), space_from(section["team"]["state"])
        super().take_description(section)
