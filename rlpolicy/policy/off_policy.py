"""What the algorithms that learn from replay share: their base classes, and Q-learning's targets."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rlpolicy.batch import MASK, Batch, following, network_inputs
from rlpolicy.distributions.categorical import masked
from rlpolicy.errors import ConfigError
from rlpolicy.functional.losses import gather_actions, masked_mean
from rlpolicy.networks.critics import DuelingHead, TwinCritic, target_of
from rlpolicy.networks.encoders import Encoder
from rlpolicy.networks.layers import LayerStyle, hidden_layers, value_layers
from rlpolicy.policy.model import Model, Networks, warmed_up
from rlpolicy.policy.policy import Policy


def refuse_memory(policy: Policy) -> None:
    """For an algorithm whose critics see one observation."""
    if policy.memory_kind or policy.use_prev_action or policy.use_prev_reward:
        name = type(policy).__name__
        raise ConfigError(f"{name} has no memory, use_prev_action or use_prev_reward. Use frame_stack.")


class OffPolicy(Policy):
    """Its loss reads the minibatches of a `ReplayDataModule`. docs/reference/batches.md lists their columns."""

    learns_from = "replay"
    has_critic = False  # none that values an observation alone

    def _build_all(self) -> None:
        if not self.is_plain():
            raise ConfigError(
                f"The target networks of {type(self).__name__} would not follow `forward`. Override build."
            )
        super()._build_all()

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        return {name: [p for p in group if p.requires_grad] for name, group in super().parameter_groups().items()}

    def as_minibatch(self, batch: Batch) -> Batch:
        """A lone batch of single steps gets the columns that a buffer would add."""
        valid, batch = batch["valid"], Batch(batch)
        batch["rewards"] = batch["rewards"].to(self.dtype)
        if "discounts" not in batch:
            batch["discounts"] = self.gamma * (~batch["terminateds"].bool()).to(self.dtype)
        if "noise" not in batch:
            batch["noise"] = torch.randn(*valid.shape, self.replay_noise_size, device=valid.device)
        if MASK in batch and not {f"new_{MASK}", "ahead"} & set(batch):
            raise ConfigError(f"A target must obey the next step's mask, so the batch needs the column new_{MASK}.")
        return batch

    def weighted_mean(self, losses: Tensor, batch: Batch) -> Tensor:
        """The mean over the valid rows, under the importance weights of prioritised replay."""
        return masked_mean(losses * batch["weights"] if "weights" in batch else losses, batch["valid"])


class TwinCriticPolicy(OffPolicy):
    """An actor for bounded continuous actions, and `critics` with `target_critics`."""

    def build(self) -> None:
        name = type(self).__name__
        if any(self.action_columns):
            raise ConfigError(f"{name} needs continuous actions, but the space is {self.action_space}. Use DQN or PPO.")
        if not self.action_codec.bounded:
            raise ConfigError(
                f"{name} squashes its actions between their bounds, but {self.action_space} has an infinite one. "
                "Give it finite bounds, or use PPO."
            )
        refuse_memory(self)
        super().build()
        width = self.measure_width(self.encoder, "encoder") + len(self.action_columns)
        sizes = self.critic_sizes(self.hidden_sizes or (256,))
        self.critics = TwinCritic(copy.deepcopy(self.encoder), width, sizes, self.layer_style)
        self.target_critics = target_of(self.critics)

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        actor = [p for module in (self.encoder, self.actor) for p in module.parameters() if p.requires_grad]
        return {"actor": actor, "critic": [p for p in self.critics.parameters() if p.requires_grad]}

    def feed_normalizers(self, rollout: Batch) -> None:
        super().feed_normalizers(rollout)
        if isinstance(self.critics.encoder, Encoder):
            self.critics.encoder.observe(rollout["obs"], rollout["valid"])

    def next_value(self, batch: Batch, actions: Tensor) -> Tensor:
        """The lower of the target critics' values of `actions` at the next observations."""
        return torch.minimum(*self.target_critics(self.target_critics.encoder(batch["new_obs"]), actions))

    def critic_loss(self, batch: Batch, features: Tensor, targets: Tensor) -> dict[str, Any]:
        """Half the sum of both critics' squared errors, under `critic_loss`, and statistics."""
        # Noise may have carried an action past its bounds, but the environment got the clipped one.
        first, second = self.critics(features, batch["actions"].clamp(-1, 1))
        errors = self.report_td_errors(batch, ((first - targets).abs() + (second - targets).abs()) / 2)
        return {
            "critic_loss": self.weighted_mean(((first - targets).square() + (second - targets).square()) / 2, batch),
            "q_mean": masked_mean(first, batch["valid"]),
            "td_error": errors,
        }


def q_network(in_features: int, sizes: Sequence[int], style: LayerStyle, actions: int, dueling: bool) -> nn.Module:
    """From features to one value for each action."""
    if not dueling:
        return value_layers(in_features, sizes, style, actions)
    head = DuelingHead([in_features, *sizes[:-1]][-1], sizes[-1:], style, actions)
    return nn.Sequential(*hidden_layers(in_features, sizes[:-1], style), head)


def q_values_of(network: Networks, steps: Mapping[str, Any], burn_in: Batch | None = None) -> Tensor:
    """The Q-values of `steps`. A memory starts from its recorded state, before `burn_in` if there is one."""
    obs, context = network_inputs(warmed_up(network, steps, burn_in))
    return network.actor(network.features(obs, **context)[0])


def values_and_targets(policy: Networks, target: Model, batch: Batch, double_q: bool) -> tuple[Tensor, Tensor]:
    """The policy's Q-values of every action, and from the `target`, what that of the action taken should be."""
    # A sequence runs on past its end, as far as its targets look. Single steps have `new_` columns.
    after, burn_in, rows = batch.get("ahead") or following(batch), batch.get("burn_in"), batch.get("new_rows")
    q_values = q_values_of(policy, batch if rows is None else after, burn_in)
    with torch.no_grad():
        choosing = valuing = q_values_of(target, after, burn_in)
        if double_q:
            choosing = q_values_of(policy, after) if rows is None else q_values
        next_values = gather_actions(valuing, masked(choosing, after.get(MASK)).argmax(-1))
        targets = batch["rewards"] + batch["discounts"] * (next_values if rows is None else next_values.gather(0, rows))
    return q_values[: len(targets)], targets
