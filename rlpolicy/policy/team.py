"""The bases of algorithms that train one actor for a team: with a central critic, or from the team's replayed steps."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor, nn

from rlpolicy.arguments import choice
from rlpolicy.batch import Batch
from rlpolicy.errors import ConfigError
from rlpolicy.networks.critics import CentralCritic
from rlpolicy.networks.encoders import Encoder, encoder_for
from rlpolicy.networks.preprocessor import Preprocessor
from rlpolicy.policy.model import Model, one_hot_ids
from rlpolicy.policy.off_policy import OffPolicy
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.unroll import Unroll
from rlpolicy.spaces.agents import STATE_PATH, AgentSpaces, listed
from rlpolicy.spaces.choose import codec_for, space_from


class TeamBase(Policy):
    """One actor plays a team, and sees which agent it plays. With `reads_state`, training has the global state."""

    state_space: gym.Space[Any]
    has_critic = False  # none that could judge one agent's observation alone
    turn_based = False
    _state_encoder: Encoder | None = None

    def set_agents(self, spaces: AgentSpaces, agents: Sequence[Any], who: str) -> list[Any]:
        if self.observation_space is None and (spaces.state is not None or not self.reads_state):
            self.team_agents = [str(agent) for agent in agents]
            if spaces.state is not None:
                self.state_space = spaces.state
        super().set_agents(spaces, agents, who)
        places = dict(zip(agents, self.acting_spec.ids_of(agents), strict=True))
        return sorted(agents, key=places.__getitem__)

    def train_with(self, spaces: AgentSpaces, agents: Sequence[Any], who: str) -> None:
        self.turn_based = spaces.turn_based
        if len(agents) != len(self.team_agents):
            raise ConfigError(
                f"{who} can learn only with its whole team, {listed(self.team_agents)}, not {listed(agents)}."
            )
        if self.reads_state:
            given = codec_for(spaces.state or self.state_space, STATE_PATH, self.image_paths())
            if given.signature() != self.state_codec.signature():
                raise ConfigError(f"{who} reads the state {self.state_space}, but it is now {spaces.state}.")

    def _build_all(self) -> None:
        if not self.team_agents:
            raise ConfigError(
                f"{type(self).__name__} trains a team, so it takes its agents and spaces from a PettingZoo "
                "environment, and learns from its own play. For one agent, use PPO or DQN; for recorded data, BC."
            )
        if self.reads_state:
            images = self._saved_images if self._saved_images is not None else False if self.images is False else None
            self.state_codec = codec_for(self.state_space, STATE_PATH, images)
        super()._build_all()
        if self.reads_state:
            self._state_preprocessor = Preprocessor(self.state_codec, self._state_encoder)

    def make_state_encoder(self) -> Encoder:
        """The encoder of the global state, for one of the policy's networks to hold. Call it once, in `build`."""
        if not self.reads_state:
            raise ConfigError(f"To have the global state, {type(self).__name__} must set reads_state = True.")
        encoder = self.__dict__["_state_encoder"] = encoder_for(self.state_codec, self.normalize_observations)
        return encoder

    def preprocessors(self) -> dict[str, Preprocessor]:
        return super().preprocessors() | ({"state": self._state_preprocessor} if self.reads_state else {})

    def checkpoint_section(self) -> dict[str, Any]:
        state = {"state": self.state_codec.describe()} if self.reads_state else {}
        return super().checkpoint_section() | {"team": {"agents": list(self.team_agents), **state}}

    def take_description(self, section: Mapping[str, Any]) -> None:
        if self.observation_space is None:
            self.team_agents = list(section["team"]["agents"])
            if self.reads_state:
                self.state_space = space_from(section["team"]["state"])
        super().take_description(section)


class TeamPolicy(TeamBase):
    """It has a central critic. Its rollouts have these columns too, each but the last with a `new_` twin.

    - `agent_ids`: the agent's place in `team_agents`.
    - `state`: `env.state()`, or else every agent's latest observation.
    - `prev_joint_actions`: `[agent, column]`, each teammate's latest action before this step.
    - `joint_actions`: the teammates' actions of this step.

    In the last two, an agent with no action has -1 in a discrete column and 0 in a continuous one.
    """

    central_critic: CentralCritic
    learns_from = "rollout"
    reads_state = True

    def privileged_encoder(self) -> nn.Module | None:
        return getattr(getattr(self, "central_critic", None), "observation_encoder", None)

    def make_central_critic(self, outputs: int, extra_features: int = 0) -> CentralCritic:
        """A critic of the state and of an agent's observation and id, and of as many more features."""
        state = self.make_state_encoder()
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


class TeamOffPolicy(TeamBase, OffPolicy):
    """Its replay keeps the team's steps together. docs/reference/batches.md lists the columns.

    Args:
        team_reward: The sum or the mean of the rewards of the agents that acted.
    """

    most_one_hot_ids = 32

    def __init__(self, *, team_reward: str = "sum", **kwargs: Any) -> None:
        self.team_reward = choice("team_reward", team_reward, ("sum", "mean"))
        super().__init__(**kwargs)

    def train_with(self, spaces: AgentSpaces, agents: Sequence[Any], who: str) -> None:
        if spaces.turn_based:
            raise ConfigError(
                f"{who} needs agents that act at the same time, but the environment is turn-based. Use its "
                "parallel_env, or MAPPO."
            )
        super().train_with(spaces, agents, who)

    def team_rewards(self, steps: Batch) -> Tensor:
        """The team's `[time, env]` rewards, from `agent_rewards`."""
        total = steps["agent_rewards"].sum(-1)
        return total if self.team_reward == "sum" else total / steps["alive"].sum(-1).clamp(min=1)

    def postprocess_team(self, steps: Batch) -> Batch:
        """Add `rewards` to `[time, env, agent]` steps on their way into the buffer, and feed the normalisers."""
        rewards, valid = self.team_rewards(steps), steps["valid"]
        self.reward_scale.observe(rewards, steps["terminateds"] | steps["truncateds"], valid, self.gamma)
        if self._state_encoder is not None:
            self._state_encoder.observe(steps["state"], valid)
        return Batch(steps, rewards=rewards)

    def agent_outputs(self, batch: Batch, model: Model | None = None) -> tuple[Tensor, Tensor]:
        """The actor's `[..., agent, output]` at each step, and without gradients at the step that it bootstraps from.

        Args:
            batch: A minibatch of single steps or of sequences.
            model: A copy of `as_model()`, such as a target network, to run in place of the policy's networks.
        """
        networks = self if model is None else model
        unroll = Unroll(networks, batch)
        now = networks.actor(unroll.now())
        with torch.no_grad():
            return now, networks.actor(unroll.next())

    def as_minibatch(self, batch: Batch) -> Batch:
        if "alive" not in batch:
            raise ConfigError(f"{type(self).__name__} learns from a team's steps, as a ReplayDataModule gives them.")
        return super().as_minibatch(batch)
