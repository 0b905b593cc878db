"""What the algorithms that learn from replay share: their base classes, and Q-learning's targets."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rlpolicy.batch import MASK, Batch
from rlpolicy.distributions.categorical import masked
from rlpolicy.errors import ConfigError
from rlpolicy.functional.losses import gather_actions, masked_mean
from rlpolicy.networks.critics import DuelingHead, target_of
from rlpolicy.networks.encoders import Encoder
from rlpolicy.networks.layers import LayerStyle, hidden_layers, value_layers
from rlpolicy.policy.batches import in_sequences
from rlpolicy.policy.critics import Critics
from rlpolicy.policy.model import Model, target_model
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.unroll import Unroll, as_replayed_sequences, next_mask


def refuse_memory(policy: Policy) -> None:
    """For an algorithm whose critics see one observation."""
    if policy.memory_kind or policy.use_prev_action or policy.use_prev_reward:
        name = type(policy).__name__
        raise ConfigError(f"{name} has no memory, use_prev_action or use_prev_reward. Use frame_stack.")


def require_discrete(policy: Policy) -> None:
    """For an algorithm with a Q-value for each action."""
    if policy.action_codec.kind != "category":
        name, space = type(policy).__name__, policy.action_space
        raise ConfigError(f"{name} needs a Discrete action space, but it is {space}. Use SAC, TD3 or PPO.")


def never_empty(mask: Tensor | None) -> Tensor | None:
    """`mask`, with everything allowed in rows that allow nothing, as an episode's last observation may."""
    return None if mask is None else mask | ~mask.any(-1, keepdim=True)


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


class TargetQPolicy(OffPolicy):
    """Its actor gives Q-values, and is copied into `target` now and then. A subclass sets the next two attributes."""

    target_update_every: int
    updates_since_copy: Tensor
    has_own_distribution = False
    usual_exploration = "epsilon_greedy"

    def build(self) -> None:
        require_discrete(self)
        super().build()
        self.target = target_model(self)

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        return {"q": super().parameter_groups()["actor"]}

    def after_update(self) -> None:
        self.updates_since_copy.copy_((self.updates_since_copy + 1) % self.target_update_every)
        self.target.polyak_update(self, when=self.updates_since_copy == 0)


class TwinCriticPolicy(OffPolicy):
    """An actor, and `critics` with `target_critics`. The actor and the critics each have an encoder and a memory."""

    takes_discrete_actions = False  # beside bounded continuous ones

    def build(self) -> None:
        name, takes_discrete = type(self).__name__, self.takes_discrete_actions
        if any(self.action_columns) and not (takes_discrete and self.action_codec.kind == "category"):
            kinds = "Discrete or continuous" if takes_discrete else "continuous"
            raise ConfigError(
                f"{name} needs {kinds} actions, but the space is {self.action_space}. PPO takes any, and DQN and SAC "
                "take Discrete ones."
            )
        if not self.action_codec.bounded:
            raise ConfigError(
                f"{name} squashes its actions between their bounds, but {self.action_space} has an infinite one. "
                "Set action_bounds (--model.action_bounds 1), or use PPO."
            )
        super().build()
        encoder, sizes = self.make_critic_encoder(), self.critic_sizes(self.hidden_sizes or (256,))
        self.critics = self.default_critics(encoder, self.measure_width(encoder, "encoder"), sizes)
        self.target_critics = target_of(self.critics)

    def default_critics(self, encoder: nn.Module, width: int, sizes: Sequence[int]) -> Critics:
        """The critics, on an encoder that gives `width` features."""
        return Critics(self, encoder, width, sizes, self.layer_style, len(self.action_columns))

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        actor = [p for p in Model(self).parameters() if p.requires_grad]
        return {"actor": actor, "critic": [p for p in self.critics.parameters() if p.requires_grad]}

    def as_minibatch(self, batch: Batch) -> Batch:
        """No state was recorded for the critics' memory, so it must run through a lone batch's steps."""
        batch = super().as_minibatch(batch)
        if self.memory is None or "ahead" in batch:
            return batch
        return as_replayed_sequences(in_sequences(batch, self.max_seq_len))

    def feed_normalizers(self, rollout: Batch) -> None:
        super().feed_normalizers(rollout)
        if isinstance(self.critics.encoder, Encoder):
            self.critics.encoder.observe(rollout["obs"], rollout["valid"])

    def next_value(self, batch: Batch, actions: Tensor) -> Tensor:
        """The lower of the target critics' values of `actions` at the next observations."""
        return self.target_critics.lower(self.target_critics.unroll(batch).next(), actions)

    def critic_loss(self, batch: Batch, features: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Half the sum of both critics' squared errors, under `critic_loss`, and statistics."""
        first, second = self.critics.of_taken(features, batch["actions"])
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


def values_and_targets(policy: Policy, target: Model, batch: Batch, double_q: bool) -> tuple[Tensor, Tensor]:
    """The policy's Q-values of every action, and from the `target`, what that of the action taken should be."""
    online = Unroll(policy, batch)
    q_values = policy.actor(online.now())
    with torch.no_grad():
        valuing = target.actor(Unroll(target, batch).next())
        choosing = policy.actor(online.next()) if double_q else valuing
        next_values = gather_actions(valuing, masked(choosing, next_mask(batch)).argmax(-1))
        return q_values, batch["rewards"] + batch["discounts"] * next_values
