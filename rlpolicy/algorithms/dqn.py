"""Deep Q-learning (Mnih et al., 2015), with double targets and a duelling head."""

from collections.abc import Sequence
from itertools import chain
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from rlpolicy.arguments import count, flag, positive_or_none
from rlpolicy.batch import Batch
from rlpolicy.functional.losses import gather_actions, huber, masked_mean
from rlpolicy.policy.defaults import falling_from
from rlpolicy.policy.exploration import EpsilonGreedy
from rlpolicy.policy.off_policy import TargetQPolicy, q_network, values_and_targets
from rlpolicy.ranks import from_all_ranks
from rlpolicy.schedules import Scheduled

_ENOUGH_OUTCOMES = 20


class DQN(TargetQPolicy):
    """Deep Q-learning, for a Discrete action space. Its `actor` gives Q-values. It takes the options of `Policy` too.

    Args:
        gamma: The discount.
        lr: Adam's learning rate, or a schedule: [step, value] points, such as [[0, 3e-4], ["100%", 0]]. Null means
            5e-4; in a long run, a rate that falls from 1e-3 to 0. A long run begins with over 20,000 total_steps, and
            with neither lr nor the data's minibatch_size.
        double_q: Let the online network choose the next action, which the target network values.
        dueling: Split the last hidden layer into a stream for the state's value and one for the advantages.
        target_update_every: The updates between copies into the target network. Null means 250; in a long run, 50.
        huber_delta: The error past which the loss is linear, which suits clipped rewards. Null squares every
            error, so that Q learns the mean return whatever the rewards' size.
        exploration: epsilon_greedy, soft_q, random or parameter_noise; with options, as
            {type: epsilon_greedy, epsilon: [[0, 1], ["10%", 0.05]]}. In a long run, epsilon_greedy without options
            has a repeat of 0.9 until 20 steps have terminated an episode or paid another reward than the first.
        grad_clip: The largest gradient norm. Like huber_delta, it makes rare large errors count for less. Null
            turns it off.
        activation: tanh, relu, elu or silu.
    """

    former_defaults = MappingProxyType({"huber_delta": 1.0, "grad_clip": 10.0})

    def __init__(
        self,
        gamma: float = 0.99,
        *,
        lr: Scheduled | None = None,
        double_q: bool = True,
        dueling: bool = True,
        target_update_every: int | None = None,
        huber_delta: float | None = None,
        exploration: str | dict = "epsilon_greedy",
        grad_clip: float | None = None,
        activation: str = "relu",
        **kwargs: Any,
    ) -> None:
        self.double_q, self.dueling = flag("double_q", double_q), flag("dueling", dueling)
        period, rate = self.given_or("target_update_every", target_update_every, 250), self.given_or("lr", lr, 5e-4)
        self.target_update_every = count("target_update_every", period)
        self.huber_delta = positive_or_none("huber_delta", huber_delta)
        super().__init__(
            gamma=gamma, lr=rate, exploration=exploration, grad_clip=grad_clip, activation=activation, **kwargs
        )
        self.register_buffer("updates_since_copy", torch.zeros((), dtype=torch.int64))
        if exploration == "epsilon_greedy":
            self.given_or("exploration.repeat", None, 0.0)

    def long_run_defaults(self, total_steps: int) -> dict[str, Any]:
        is_searching = isinstance(self.exploration, EpsilonGreedy) and self.counters.outcomes < _ENOUGH_OUTCOMES
        return {
            "lr": falling_from(1e-3),
            "target_update_every": 50,
            "exploration.repeat": 0.9 if is_searching else 0.0,
            "data.rollout_steps": 16,
            "data.minibatch_size": 128,
            "data.updates_per_step": 1.0 if total_steps <= 40_000 else 0.5 if total_steps <= 80_000 else 0.25,
        }

    def note_steps(self, rollout: Batch) -> None:
        """Held actions find rare outcomes, but spoil the data of a task that has many. So the default ends early."""
        if not self.defaults_in_use.get("exploration.repeat"):
            return
        counters, valid = self.counters, rollout["valid"]
        rewards = rollout["rewards"][valid]
        if counters.first_reward is None:
            counters.first_reward = next(chain(*from_all_ranks(rewards[:1].tolist())), None)
        is_outcome = rollout["terminateds"][valid] | (rewards != (counters.first_reward or 0))
        counters.outcomes += sum(from_all_ranks(int(is_outcome.sum())))
        if counters.outcomes >= _ENOUGH_OUTCOMES:
            self.use_defaults({**self.defaults_in_use, "exploration.repeat": 0.0})

    def default_actor(self, in_features: int, sizes: Sequence[int]) -> nn.Module:
        return q_network(in_features, sizes, self.layer_style, self.distribution.logits, self.dueling)

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Tensor]:
        q_values, targets = values_and_targets(self, self.target, batch, self.double_q)
        q = gather_actions(q_values, batch["actions"])
        return {
            "loss": self.weighted_mean(huber(q - targets, self.huber_delta), batch),
            "q_mean": masked_mean(q, batch["valid"]),
            "td_error": self.report_td_errors(batch, q - targets),
        }
