"""Parallelised Q-network (Gallici et al., 2025): Q(λ) on fresh rollouts, with no replay and no target network."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from rlpolicy.batch import CONTEXT, MASK, Batch, network_inputs
from rlpolicy.distributions.categorical import masked
from rlpolicy.errors import ConfigError
from rlpolicy.functional.losses import gather_actions, masked_mean
from rlpolicy.functional.returns import lambda_returns
from rlpolicy.networks.layers import value_layers
from rlpolicy.policy.off_policy import never_empty, require_discrete
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.values import as_rollout, now_and_next
from rlpolicy.schedules import Scheduled


class PQN(Policy):
    """Parallelised Q-network, for a Discrete action space. Its `actor` gives Q-values.

    It takes the options of `Policy` too.

    Args:
        gamma: The discount.
        lambda_: The λ of the λ-returns: 0 is one-step Q-learning, and 1 trusts the rewards, of random actions too.
        lr: Adam's learning rate, or a schedule: [step, value] points, such as [[0, 3e-4], ["100%", 0]].
        exploration: epsilon_greedy, soft_q, random or parameter_noise; with options, as
            {type: epsilon_greedy, epsilon: [[0, 1], ["20%", 0.05]]}.
        grad_clip: The largest gradient norm. Null turns it off.
        activation: tanh, relu, elu or silu.
        layer_norm: Normalise each hidden layer. This is what keeps the values stable without a target network.
    """

    learns_from = "rollout"
    has_critic = False
    has_own_distribution = False
    reads_next_mask = True
    usual_exploration = "epsilon_greedy"

    def __init__(
        self,
        gamma: float = 0.99,
        lambda_: float = 0.65,
        *,
        lr: Scheduled = 3e-4,
        exploration: str | dict = "epsilon_greedy",
        grad_clip: float | None = 10.0,
        activation: str = "relu",
        layer_norm: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            gamma=gamma,
            lambda_=lambda_,
            lr=lr,
            exploration=exploration,
            grad_clip=grad_clip,
            activation=activation,
            layer_norm=layer_norm,
            **kwargs,
        )

    def build(self) -> None:
        require_discrete(self)
        super().build()

    def default_actor(self, in_features: int, sizes: Sequence[int]) -> nn.Module:
        sizes = [256] if self.hidden_sizes is None and not sizes else sizes  # an image encoder normalises no layer
        return value_layers(in_features, sizes, self.layer_style, self.distribution.logits)

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        return {"q": super().parameter_groups()["actor"]}

    def _q_values(self, batch: Batch) -> Tensor:
        obs, context = network_inputs(batch)
        return self(obs, **context)

    def _best_values(self, rows: Batch) -> Tensor:
        return masked(self._q_values(rows), never_empty(rows.get(MASK))).amax(-1)

    def _add_returns(self, rollout: Batch) -> Batch:
        if MASK in rollout and f"new_{MASK}" not in rollout:
            raise ConfigError(f"A target must obey the next step's mask, so the batch needs the column new_{MASK}.")
        names = [name for name in ("obs", MASK, *CONTEXT) if name in rollout]
        next_values = now_and_next(self._best_values, rollout, names)[1]
        ends = rollout["terminateds"].bool(), rollout["truncateds"].bool()
        targets = lambda_returns(rollout["rewards"], next_values, *ends, self.gamma, self.lambda_)
        return Batch(rollout, value_targets=targets)

    def postprocess_trajectory(
        self, batch: Mapping[str, Any], other_agent_batches: Any = None, episode: Any = None
    ) -> Batch:
        with self.lock, self.acting():
            return as_rollout(self._add_returns, super().postprocess_trajectory(batch), self.dtype)

    def postprocess_rollout(self, rollout: Batch) -> Batch:
        rollout = super().postprocess_rollout(rollout)
        # A subclass's postprocess_trajectory may have called ours.
        return rollout if "value_targets" in rollout else self._add_returns(rollout)

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Tensor]:
        q = gather_actions(self._q_values(batch), batch["actions"])
        errors, valid = q - batch["value_targets"], batch["valid"]
        return {
            "loss": masked_mean(errors.square() / 2, valid),
            "q_mean": masked_mean(q, valid),
            "td_error": masked_mean(errors.abs(), valid),
        }
