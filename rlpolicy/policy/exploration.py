"""Ways to explore. Each turns the policy's distribution into the one that actions are really drawn from.

So masks apply to it as they do to the policy's own, and the probability that it reports is the true one.
"""

import copy
import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from rlpolicy.arguments import choice, flag, number
from rlpolicy.errors import ConfigError, did_you_mean
from rlpolicy.policy import behaviours
from rlpolicy.policy.behaviours import State as State
from rlpolicy.schedules import Schedule, Scheduled

if TYPE_CHECKING:
    from rlpolicy.policy.policy import Policy


class Exploration(behaviours.Behaviour, nn.Module, is_plain=True):
    """`stochastic`: sample from the policy's own distribution. The methods of `Behaviour` say how another acts."""

    def bind(self, policy: "Policy") -> None:
        """Learn what is needed of a built policy, and refuse one that this cannot serve."""

    def needs(self, condition: bool, what: str) -> None:
        """Refuse the policy unless `condition` holds."""
        if not condition:
            name = next((name for name, cls in EXPLORATIONS.items() if cls is type(self)), type(self).__name__)
            raise ConfigError(f"exploration={name} needs {what}. Choose another kind, such as stochastic.")

    def begin_rollout(self) -> None:
        """Draw whatever stays fixed for a rollout."""


class Random(behaviours.RandomBehaviour, Exploration):
    """`random`: every legal action is equally likely."""

    def bind(self, policy: "Policy") -> None:
        self.needs(policy.action_codec.bounded, "bounded actions")
        self.needs(not policy.autoregressive_actions, "draws that are not autoregressive")
        self._numbers = np.flatnonzero(np.array(policy.action_columns) == 0)
        self._levels = np.array(_levels(policy.action_codec))


def _levels(codec: Any) -> list[float]:
    """How many values each column of a box can take; 0 if it is real."""
    if codec.kind == "nested":
        return [count for child in codec.children.values() for count in _levels(child)]
    return [] if any(codec.columns) else ((codec.high - codec.low + 1) * codec.whole).tolist()


class EpsilonGreedy(behaviours.EpsilonGreedyBehaviour, Exploration):
    """`epsilon_greedy`: a random legal action with probability ε, and otherwise the best one.

    With `per_env`, environment `i` of `n` uses `ε ** (1 + 7 i / (n - 1))`, as in Ape-X.
    An action that was not the best is held: each later step takes it again with probability `repeat`, and otherwise
    chooses afresh. Such runs of one action reach far states, as in Dabney et al. (2021).
    """

    def __init__(
        self, epsilon: Scheduled = ((0, 1.0), (10_000, 0.05)), per_env: bool = False, repeat: Scheduled = 0.0
    ) -> None:
        super().__init__()
        self.epsilon, self.per_env = Schedule("epsilon", epsilon, high=1), flag("per_env", per_env)
        self.repeat = Schedule("repeat", repeat, high=1)
        vars(self).update(self.named_children())  # they are read at every step, and a submodule is slow to look up

    def bind(self, policy: "Policy") -> None:
        self.needs(policy.action_codec.kind == "category", "a Discrete action space")


class EpsilonFloor(behaviours.EpsilonFloorBehaviour, Exploration):
    """COMA's: a random legal action with probability ε, and otherwise a sample of the policy's softmax."""

    def __init__(self, epsilon: Scheduled) -> None:
        super().__init__()
        self.epsilon = Schedule("epsilon", epsilon, high=1)


class SoftQ(behaviours.SoftQBehaviour, Exploration):
    """`soft_q`: a softmax of the network's outputs divided by a temperature."""

    def __init__(self, temperature: Scheduled = 1.0) -> None:
        super().__init__()
        self.temperature = Schedule("temperature", temperature, low=1e-6)

    def bind(self, policy: "Policy") -> None:
        self.needs(all(policy.action_columns), "discrete actions")
        self.needs(not policy.autoregressive_actions, "draws that are not autoregressive")


class GaussianNoise(behaviours.GaussianNoiseBehaviour, Exploration):
    """`gaussian_noise`: the mean action plus noise of deviation `std`, in units of half the action's range."""

    def __init__(self, std: Scheduled = 0.1) -> None:
        super().__init__()
        self.std = Schedule("exploration_std", std, low=1e-8)

    def bind(self, policy: "Policy") -> None:
        self.needs(not any(policy.action_columns), "continuous actions")
        self._size = len(policy.action_columns)


class OrnsteinUhlenbeck(behaviours.OrnsteinUhlenbeckBehaviour, GaussianNoise):
    """`ornstein_uhlenbeck`: the mean action plus `x`, where `x ← (1 − theta)·x + std·noise` at every step."""

    def __init__(self, std: Scheduled = 0.2, theta: float = 0.15) -> None:
        super().__init__(std)
        self.theta = number("theta", theta, 0, 1)


class ParameterNoise(Exploration):
    """`parameter_noise`: sample from an actor whose weights have noise of deviation `std`, new for each rollout."""

    noise: Tensor

    def __init__(self, std: Scheduled = 0.05) -> None:
        super().__init__()
        self.std = Schedule("exploration_std", std)

    def bind(self, policy: "Policy") -> None:
        self.needs(policy.is_plain(), "a policy that does not override forward or value")
        self.register_buffer("noise", torch.randn(sum(parameter.numel() for parameter in policy.actor.parameters())))

    def begin_rollout(self) -> None:
        self.noise.normal_()

    def actor(self, actor: nn.Module) -> Any:
        weights = dict(actor.named_parameters())
        pieces = (self.noise * self.std.value).split([weight.numel() for weight in weights.values()])
        noisy = {name: w.detach() + piece.view_as(w) for (name, w), piece in zip(weights.items(), pieces, strict=True)}
        return lambda features: torch.func.functional_call(actor, noisy, features)


EXPLORATIONS: dict[str, type[Exploration]] = {
    "stochastic": Exploration,
    "random": Random,
    "epsilon_greedy": EpsilonGreedy,
    "soft_q": SoftQ,
    "gaussian_noise": GaussianNoise,
    "ornstein_uhlenbeck": OrnsteinUhlenbeck,
    "parameter_noise": ParameterNoise,
}


def exploration_from(setting: Any, usual: str | None = None) -> Exploration:
    """The exploration that a name, a `{"type": name, option: value}` mapping, or an instance stands for.

    Options without a type are for the `usual` one.
    """
    if isinstance(setting, Exploration):
        return copy.deepcopy(setting)
    options = dict(setting) if isinstance(setting, Mapping) else {"type": setting}
    name = choice("The exploration's type", options.pop("type", usual), EXPLORATIONS)
    cls = EXPLORATIONS[name]
    known = list(inspect.signature(cls).parameters) if "__init__" in vars(cls) else []
    for option in options:
        if option not in known:
            raise ConfigError(
                f"exploration={name} has no option {option!r}.{did_you_mean(option, known)} "
                f"It takes: {', '.join(known) or 'nothing'}."
            )
    return cls(**options)
