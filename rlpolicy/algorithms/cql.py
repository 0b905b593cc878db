"""Conservative Q-learning (Kumar et al., 2020): SAC or double DQN, with a penalty on actions that the data lacks."""

import math
from collections.abc import Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from rlpolicy.algorithms.sac import SAC
from rlpolicy.arguments import count, flag, number
from rlpolicy.batch import MASK, Batch
from rlpolicy.distributions.categorical import masked
from rlpolicy.errors import ConfigError
from rlpolicy.functional.losses import gather_actions, masked_mean
from rlpolicy.policy.model import target_model
from rlpolicy.policy.off_policy import OffPolicy, q_network, refuse_memory, values_and_targets


class CQL(SAC):
    """Conservative Q-learning. It has SAC's networks and options, or for a Discrete action space, DQN's networks.

    Args:
        gamma: The discount.
        conservative_weight: The weight of the penalty, beside half the squared error in the reward's own units.
        action_samples: The continuous actions that the penalty draws, from each of three distributions.
        backup_entropy: With continuous actions, add the policy's entropy to the critics' target, as SAC does.
            Null means false, or what a resumed run had.
        hidden_sizes: The hidden layers of each network. Null means [256, 256], or for Discrete actions [64, 64].
    """

    learns_from = "offline"
    former_defaults = MappingProxyType({"backup_entropy": True})

    def __init__(
        self,
        gamma: float = 0.99,
        *,
        conservative_weight: float = 1.0,
        action_samples: int = 10,
        backup_entropy: bool | None = None,
        hidden_sizes: Sequence[int] | None = None,
        **kwargs: Any,
    ) -> None:
        self.conservative_weight = number("conservative_weight", conservative_weight, 0)
        self.action_samples = count("action_samples", action_samples, 1, 1000)
        self.backup_entropy = None if backup_entropy is None else flag("backup_entropy", backup_entropy)
        if backup_entropy is None:
            self.given_options.discard("backup_entropy")
        super().__init__(gamma=gamma, hidden_sizes=hidden_sizes, **kwargs)
        self.log_alpha.requires_grad_(not self.is_discrete)

    def build(self) -> None:
        self.is_discrete = self.action_codec.kind == "category"
        if self.is_discrete:
            OffPolicy.build(self)
            self.target = target_model(self)
            if "log_alpha" in self._parameters:  # only continuous actions have a temperature
                self.log_alpha.requires_grad_(False)
        elif any(self.action_columns):
            raise ConfigError(f"CQL needs Discrete or continuous actions, not {self.action_space}. Use IQL or MARWIL.")
        else:
            refuse_memory(self)
            self.hidden_sizes = [256, 256] if self.hidden_sizes is None else self.hidden_sizes
            super().build()
            self.replay_noise_size += 3 * self.action_samples * len(self.action_columns)

    def default_actor(self, in_features: int, sizes: Sequence[int]) -> nn.Module:
        if self.is_discrete:
            return q_network(in_features, sizes, self.layer_style, self.distribution.logits, dueling=True)
        return super().default_actor(in_features, sizes)

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        return {"q": OffPolicy.parameter_groups(self)["actor"]} if self.is_discrete else super().parameter_groups()

    def as_minibatch(self, batch: Batch) -> Batch:
        return OffPolicy.as_minibatch(self, batch)  # it never has critics with a memory

    def feed_normalizers(self, rollout: Batch) -> None:
        (OffPolicy if self.is_discrete else SAC).feed_normalizers(self, rollout)

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Tensor]:
        terms, gaps = self._discrete_terms(batch) if self.is_discrete else self._continuous_terms(batch, batch_idx)
        penalty = masked_mean(gaps, batch["valid"])
        return terms | {"loss": terms["loss"] + self.conservative_weight * penalty, "conservative_loss": penalty}

    def _discrete_terms(self, batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
        """Double DQN's loss, and `log Σ exp Q − Q(recorded action)` over the legal actions."""
        q_values, targets = values_and_targets(self, self.target, batch, double_q=True)
        q = gather_actions(q_values, batch["actions"])
        loss, q_mean = masked_mean((q - targets).square() / 2, batch["valid"]), masked_mean(q, batch["valid"])
        terms = {"loss": loss, "critic_loss": loss, "q_mean": q_mean}
        return terms, masked(q_values, batch.get(MASK)).logsumexp(-1) - q

    def _continuous_terms(self, batch: Batch, batch_idx: int) -> tuple[dict[str, Tensor], Tensor]:
        """SAC's loss, and `log ∫ exp Q − Q(recorded action)`, with the integral by importance sampling."""
        size, samples = len(self.action_columns), self.action_samples
        terms = super().training_step(Batch({**batch, "noise": batch["noise"][:, : 2 * size]}), batch_idx)
        with torch.no_grad():
            even, now, after = batch["noise"][:, 2 * size :].unflatten(1, (3, samples, size)).unbind(1)
            draws = [
                (torch.erf(even / math.sqrt(2)), torch.full_like(even[..., 0], -size * math.log(2))),
                self.distribution(self(batch["obs"]).unsqueeze(1)).sample(now),
                self.distribution(self(batch["new_obs"]).unsqueeze(1)).sample(after),
            ]
            actions = torch.cat([batch["actions"].clamp(-1, 1).unsqueeze(1), *(drawn for drawn, _ in draws)], 1)
            log_densities = torch.cat([logp for _, logp in draws], 1)
        features = self.critics.encoder(batch["obs"]).unsqueeze(1).expand(-1, actions.shape[1], -1)
        first, second = (
            (q[:, 1:] - log_densities).logsumexp(1) - math.log(3 * samples) - q[:, 0]
            for q in self.critics(features, actions)
        )
        return terms, first + second

    def after_update(self) -> None:
        if self.is_discrete:
            self.target.polyak_update(self, self.tau)
        else:
            super().after_update()
