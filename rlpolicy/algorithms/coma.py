"""Counterfactual multi-agent policy gradients (Foerster et al., 2018)."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rlpolicy.arguments import count, positive_or_none
from rlpolicy.batch import MASK, Batch, following, network_inputs
from rlpolicy.distributions.categorical import Softmax, floored
from rlpolicy.errors import ConfigError
from rlpolicy.functional.losses import (
    clipped_surrogate,
    counterfactual_advantage,
    gather_actions,
    masked_mean,
    sampled_kl,
)
from rlpolicy.functional.returns import lambda_returns
from rlpolicy.networks.critics import CentralCritic, polyak_update, target_of
from rlpolicy.policy.exploration import EpsilonFloor
from rlpolicy.policy.team import TeamPolicy
from rlpolicy.policy.values import in_passes, now_and_next
from rlpolicy.schedules import Schedule, Scheduled

_CRITIC_READS = ("obs", "state", "agent_ids", "prev_joint_actions", "joint_actions", "actions")


class COMA(TeamPolicy):
    """One recurrent actor for a team with Discrete actions. It takes the options of `Policy` too.

    Args:
        gamma: The discount.
        lambda_: The λ of the critic's λ-returns: 0 trusts the target critic, 1 the rewards.
        lr: Adam's learning rate, or a schedule: [step, value] points, such as [[0, 3e-4], ["100%", 0]].
        epsilon: The share of probability that is spread evenly over the legal actions, or a schedule.
        target_update_every: The updates between copies of the critic into the target critic.
        clip_param: How far the probability ratio may leave 1 in later passes over a rollout. Null turns it off.
        entropy_coeff: The weight of the entropy bonus, or a schedule.
        critic_hidden_sizes: The hidden layers of the central critic.
        hidden_sizes: The actor's hidden layers, after its memory.
        activation: tanh, relu, elu or silu.
        memory: gru or lstm. Null means none.
        use_prev_action: Give the actor its previous action.
    """

    exploration: EpsilonFloor
    updates_since_copy: Tensor

    def __init__(
        self,
        gamma: float = 0.95,
        lambda_: float = 0.8,
        *,
        lr: Scheduled = 5e-4,
        epsilon: Scheduled = ((0, 0.5), (50_000, 0.02)),
        target_update_every: int = 200,
        clip_param: float | None = 0.2,
        entropy_coeff: Scheduled = 1e-3,
        critic_hidden_sizes: Sequence[int] = (128, 128),
        hidden_sizes: Sequence[int] | None = (64,),
        activation: str = "relu",
        memory: str | None = "gru",
        use_prev_action: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            gamma=gamma,
            lambda_=lambda_,
            lr=lr,
            hidden_sizes=hidden_sizes,
            critic_hidden_sizes=critic_hidden_sizes,
            activation=activation,
            memory=memory,
            use_prev_action=use_prev_action,
            **kwargs,
        )
        if not self.is_on_policy:
            raise ConfigError("COMA explores through its own epsilon. Set that, and leave exploration out.")
        self.exploration = EpsilonFloor(epsilon)
        self.target_update_every = count("target_update_every", target_update_every)
        self.clip_param = positive_or_none("clip_param", clip_param)
        self.entropy_coeff = Schedule("entropy_coeff", entropy_coeff)
        self.register_buffer("updates_since_copy", torch.zeros((), dtype=torch.int64))

    def build(self) -> None:
        if self.action_codec.kind != "category":
            kind = "" if all(self.action_columns) else "continuous: "
            raise ConfigError(
                f"COMA's critic values each action in turn, so it needs a Discrete action space, but the agents' is "
                f"{kind}{self.action_space}. Use MAPPO."
            )
        super().build()
        choices = self.distribution.logits
        self.central_critic = self.make_central_critic(choices, 2 * len(self.team_agents) * choices)
        self.target_critic = target_of(self.central_critic)

    def action_distribution(self, batch: Mapping[str, Any]) -> Softmax:
        obs, context = network_inputs(batch)
        return Softmax(floored(self(obs, **context), batch.get(MASK), self.exploration.epsilon()))

    def q_values(self, batch: Mapping[str, Any], critic: CentralCritic | None = None) -> Tensor:
        """`[..., action]`: what each of an agent's actions is worth, given what the others do at this step."""
        own = self.id_features(batch["agent_ids"])
        choices = torch.arange(self.distribution.logits, device=own.device)
        before = batch["prev_joint_actions"] == choices
        others = (batch["joint_actions"] == choices) & (own == 0).unsqueeze(-1)
        extra = torch.cat([own, before.flatten(-2).to(own.dtype), others.flatten(-2).to(own.dtype)], -1)
        return self.reward_scale((critic or self.central_critic)(batch["state"], batch["obs"], extra))

    def _next_actions(self, rollout: Batch) -> dict[str, Tensor]:
        """A joint action drawn at each step's true next observations, for where the rollout holds no next step."""
        rows = following(rollout).map(lambda column: column.flatten(0, 1))
        probabilities = in_passes(lambda batch: self.action_distribution(batch).log_probs.float().exp(), rows)
        actions = torch.multinomial(probabilities, 1).view_as(rollout["valid"])
        # Teammates whose next observations came at the same moment of the same environment act together.
        moments = rollout["arrival"].unique(return_inverse=True)[1]
        table = actions.new_full((actions.numel(), len(self.team_agents)), -1)
        acts = rollout["valid"] & ~rollout["terminateds"] & (not self.turn_based)
        table[moments[acts], rollout["agent_ids"][acts]] = actions[acts]
        return {"new_actions": actions, "new_joint_actions": table[moments].unsqueeze(-1).to(rollout["joint_actions"])}

    def postprocess_rollout(self, rollout: Batch) -> Batch:
        terminateds, truncateds = rollout["terminateds"], rollout["truncateds"]
        self.reward_scale.observe(rollout["rewards"], terminateds | truncateds, rollout["valid"], self.gamma)
        self.statistics.report("reward_scale", self.reward_scale.scale.item())
        rollout = super().postprocess_rollout(rollout)
        _, next_values = now_and_next(
            lambda rows: gather_actions(self.q_values(rows, self.target_critic), rows["actions"]),
            Batch(rollout, **self._next_actions(rollout)),
            _CRITIC_READS,
        )
        targets = lambda_returns(rollout["rewards"], next_values, terminateds, truncateds, self.gamma, self.lambda_)
        return Batch(rollout, value_targets=targets)

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Tensor]:
        valid, actions, unit = batch["valid"], batch["actions"], self.reward_scale.scale
        q_values = self.q_values(batch) / unit
        critic_loss = masked_mean((gather_actions(q_values, actions) - batch["value_targets"] / unit).square(), valid)

        distribution = self.action_distribution(batch)
        advantages = counterfactual_advantage(q_values, distribution.log_probs.exp(), actions).detach()
        # At a ratio of 1 this gives the paper's gradient, A·∇log π. The ratio keeps later passes true to it.
        log_ratio = torch.where(valid, distribution.logp(actions) - batch["action_logp"], 0)
        objective = clipped_surrogate(log_ratio.exp(), advantages, self.clip_param or math.inf)
        policy_loss = -masked_mean(objective, valid)

        entropy = masked_mean(distribution.entropy(), valid)
        return {
            "loss": policy_loss + critic_loss - self.entropy_coeff() * entropy,
            "policy_loss": policy_loss,
            "critic_loss": critic_loss,
            "entropy": entropy,
            "kl": masked_mean(sampled_kl(log_ratio), valid),
            "advantage_size": masked_mean(advantages.abs(), valid) * unit,
        }

    def after_update(self) -> None:
        self.updates_since_copy.copy_((self.updates_since_copy + 1) % self.target_update_every)
        polyak_update(self.target_critic, self.central_critic, when=self.updates_since_copy == 0)
