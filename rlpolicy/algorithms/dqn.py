"""Deep Q-learning (Mnih et al., 2015), with double targets and a duelling head."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rlpolicy.arguments import count, flag, positive_or_none
from rlpolicy.batch import MASK, Batch, following, network_inputs
from rlpolicy.distributions.categorical import masked
from rlpolicy.errors import ConfigError
from rlpolicy.functional.losses import huber, taken
from rlpolicy.functional.masked import masked_mean
from rlpolicy.networks.layers import hidden_layers
from rlpolicy.networks.q_functions import DuelingHead, value_layers
from rlpolicy.policy.off_policy import OffPolicy
from rlpolicy.policy.target_actor import TargetActor
from rlpolicy.schedules import Scheduled


class DQN(OffPolicy):
    """Deep Q-learning, for a Discrete action space. Its `actor` gives Q-values. It takes the options of `Policy` too.

    Args:
        gamma: The discount.
        lr: Adam's learning rate, or a schedule: [step, value] points, such as [[0, 3e-4], ["100%", 0]].
        double_q: Let the online network choose the next action, which the target network values.
        dueling: Split the last hidden layer into a stream for the state's value and one for the advantages.
        target_update_every: The updates between copies into the target network.
        huber_delta: The error past which the loss is linear, so that large errors count for less.
            Null squares them all.
        exploration: epsilon_greedy, soft_q, random or parameter_noise; with options, as
            {type: epsilon_greedy, epsilon: [[0, 1], ["10%", 0.05]]}.
        grad_clip: The largest gradient norm. Null turns it off.
        activation: tanh, relu, elu or silu.
    """

    updates_since_copy: Tensor
    has_own_distribution = False
    usual_exploration = "epsilon_greedy"

    def __init__(
        self,
        gamma: float = 0.99,
        *,
        lr: Scheduled = 5e-4,
        double_q: bool = True,
        dueling: bool = True,
        target_update_every: int = 250,
        huber_delta: float | None = 1.0,
        exploration: str | dict = "epsilon_greedy",
        grad_clip: float | None = 10.0,
        activation: str = "relu",
        **kwargs: Any,
    ) -> None:
        self.double_q, self.dueling = flag("double_q", double_q), flag("dueling", dueling)
        self.target_update_every = count("target_update_every", target_update_every)
        self.huber_delta = positive_or_none("huber_delta", huber_delta)
        super().__init__(
            gamma=gamma, lr=lr, exploration=exploration, grad_clip=grad_clip, activation=activation, **kwargs
        )
        self.register_buffer("updates_since_copy", torch.zeros((), dtype=torch.int64))

    def build(self) -> None:
        if self.action_codec.kind != "category":
            raise ConfigError(f"DQN needs a Discrete action space, but it is {self.action_space}. Use SAC, TD3 or PPO.")
        super().build()
        self.target = TargetActor(self)

    def default_actor(self, in_features: int, sizes: Sequence[int]) -> nn.Module:
        if not self.dueling:
            return value_layers(in_features, sizes, self.activation, self.distribution.logits)
        head = DuelingHead([in_features, *sizes[:-1]][-1], sizes[-1:], self.activation, self.distribution.logits)
        return nn.Sequential(*hidden_layers(in_features, sizes[:-1], self.activation), head)

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        return {"q": super().parameter_groups()["actor"]}

    @staticmethod
    def _q(network: Any, steps: Batch, burn_in: Batch | None = None) -> Tensor:
        """The Q-values of `steps`. A memory starts from its recorded state, before `burn_in` if there is one."""
        obs, context = network_inputs(steps)
        if burn_in is not None:
            with torch.no_grad():
                earlier, earlier_context = network_inputs(burn_in)
                context["state_in"] = network.features(earlier, **earlier_context)[1].unsqueeze(0)
        return network.actor(network.features(obs, **context)[0])

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Tensor]:
        # A sequence runs on past its end, as far as its targets look. Single steps have `new_` columns.
        after, burn_in, rows = batch.get("ahead") or following(batch), batch.get("burn_in"), batch.get("new_rows")
        q_values = self._q(self, batch if rows is None else after, burn_in)
        with torch.no_grad():
            choosing = valuing = self._q(self.target, after, burn_in)
            if self.double_q:
                choosing = self._q(self, after) if rows is None else q_values
            next_values = taken(valuing, masked(choosing, after.get(MASK)).argmax(-1))
            targets = batch["rewards"] + batch["discounts"] * (
                next_values if rows is None else next_values.gather(0, rows)
            )
        q = taken(q_values[: len(targets)], batch["actions"])
        return {
            "loss": self.weighted_mean(huber(q - targets, self.huber_delta), batch),
            "q_mean": masked_mean(q, batch["valid"]),
            "td_error": self.report_td_errors(batch, q - targets),
        }

    def after_update(self) -> None:
        self.updates_since_copy.copy_((self.updates_since_copy + 1) % self.target_update_every)
        self.target.follow(self, when=self.updates_since_copy == 0)
