"""What each way to explore does at a step, in numpy.

Each built-in `Exploration` has one of these classes as its first base. A runner process gets that part alone, and so
need not import torch. Of a schedule, they read only the `value`.
"""

import functools
import math
from typing import Any

import numpy as np

from rlpolicy.distributions.draws import LOG_ROOT_TWO_PI

State = dict[str, np.ndarray]
"""What an exploration remembers, with a row for each environment. A row is zeroed when its episode ends."""

ROW_PLACES = "row_places"
"""The key under which `behaviour` finds an actor's `row_places` in its state, if the actor has any."""


class Behaviour:
    """Draws from the policy's own distribution.

    Attributes:
        in_action_units: Its noise is added to the action, so a squashed policy does not squash it.
        is_plain: Whether it changes nothing, which no subclass can promise.
        place: If it gets only some of the run's rows: the number of the first, and how many the run has.
    """

    in_action_units = False
    is_plain = True
    place: tuple[int, int] | None = None

    def __init_subclass__(cls, is_plain: bool = False) -> None:
        super().__init_subclass__()
        cls.is_plain = is_plain

    def actor(self, actor: Any) -> Any:
        """The network to act with, in place of the policy's `actor`."""
        return actor

    def behaviour(self, inputs: np.ndarray, state: State) -> np.ndarray:
        """The inputs of the distribution to draw from. A logit of minus infinity must stay so."""
        return inputs

    def drawn(self, actions: np.ndarray, inputs: np.ndarray, state: State) -> np.ndarray:
        """The actions to take, from those that were drawn."""
        return actions

    def log_correction(self, actions: np.ndarray) -> Any:
        """What `drawn` adds to their log-probability."""
        return 0.0


_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def _normal_cdf(x: np.ndarray) -> np.ndarray:
    return (_erfc(-x / math.sqrt(2)) / 2).astype(np.float32)


class RandomBehaviour(Behaviour):
    """That of `Random`."""

    in_action_units = True
    _numbers: np.ndarray
    _levels: np.ndarray

    def behaviour(self, inputs: np.ndarray, state: State) -> np.ndarray:
        return np.where(inputs > -np.inf, np.float32(0), inputs)

    def drawn(self, actions: np.ndarray, inputs: np.ndarray, state: State) -> np.ndarray:
        if len(self._numbers):  # standard normal samples become uniform ones
            shares, levels = _normal_cdf(actions[:, self._numbers]), self._levels
            whole = np.minimum(np.floor(shares * levels), levels - 1) / np.maximum(levels - 1, 1)
            actions[:, self._numbers] = 2 * np.where(levels > 0, whole, shares) - 1
        return actions

    def log_correction(self, actions: np.ndarray) -> Any:
        if not len(self._numbers):
            return 0.0
        spread = np.log(np.where(self._levels > 0, self._levels, 2))
        return (0.5 * actions[:, self._numbers] ** 2 + LOG_ROOT_TWO_PI - spread).sum(1)


@functools.lru_cache(maxsize=8)
def _by_best_action(epsilon: float, actions: int) -> np.ndarray:
    """The log-probabilities of ε-greedy, as `[best action, action]`. Its rows are windows on one vector."""
    share = epsilon / actions
    values = np.full(2 * actions - 1, math.log(share), np.float32)
    values[actions - 1] = math.log1p(share - epsilon)
    return np.lib.stride_tricks.sliding_window_view(values, actions)[::-1]


class EpsilonGreedyBehaviour(Behaviour):
    """That of `EpsilonGreedy`."""

    epsilon: Any
    per_env: bool
    repeat: Any

    def behaviour(self, inputs: np.ndarray, state: State) -> np.ndarray:
        logp = self._fresh_choice(inputs, state)
        if not self.repeat.value or len(state.get("held", ())) != len(inputs):
            return logp
        again = self.repeat.value * (state["held"] & (inputs > -np.inf))
        with np.errstate(divide="ignore"):
            return np.log(again + (1 - again.sum(1, keepdims=True)) * np.exp(logp)).astype(np.float32)

    def drawn(self, actions: np.ndarray, inputs: np.ndarray, state: State) -> np.ndarray:
        if self.repeat.value:
            choices = np.arange(inputs.shape[1])
            may_hold = choices != inputs.argmax(1)[:, None]
            if len(state.get("held", ())) == len(inputs):
                may_hold |= state["held"]
            state["held"] = may_hold & (choices == actions[:, None])
        return actions

    def _fresh_choice(self, inputs: np.ndarray, state: State) -> np.ndarray:
        epsilon = self.epsilon.value
        # The usual case, in which every action is legal, needs only a look-up.
        if epsilon and not self.per_env and inputs.item(inputs.argmin()) > -math.inf:
            return _by_best_action(epsilon, inputs.shape[1])[inputs.argmax(1)]
        rows, legal = len(inputs), inputs > -np.inf
        first, total = self.place or (0, rows)
        places = first + state.get(ROW_PLACES, np.arange(rows))
        powers = np.linspace(1, 8, total).take(places, mode="clip") if self.per_env else np.ones(rows)
        epsilon = epsilon**powers
        probabilities = legal * (epsilon / legal.sum(1))[:, None]
        probabilities[np.arange(rows), inputs.argmax(1)] += 1 - epsilon
        with np.errstate(divide="ignore"):
            return np.log(probabilities).astype(np.float32)


class EpsilonFloorBehaviour(Behaviour):
    """That of `EpsilonFloor`."""

    epsilon: Any

    def behaviour(self, inputs: np.ndarray, state: State) -> np.ndarray:
        epsilon, legal = self.epsilon.value, inputs > -np.inf
        odds = np.exp(inputs - inputs.max(-1, keepdims=True))
        probabilities = (1 - epsilon) * odds / odds.sum(-1, keepdims=True) + epsilon / legal.sum(-1, keepdims=True)
        return np.where(legal, np.log(np.maximum(probabilities, 1e-30)), -np.inf).astype(np.float32)


class SoftQBehaviour(Behaviour):
    """That of `SoftQ`."""

    temperature: Any

    def behaviour(self, inputs: np.ndarray, state: State) -> np.ndarray:
        return inputs / self.temperature.value


class GaussianNoiseBehaviour(Behaviour):
    """That of `GaussianNoise`."""

    in_action_units = True
    std: Any
    _size: int

    def behaviour(self, inputs: np.ndarray, state: State) -> np.ndarray:
        behaviour = inputs.copy()
        behaviour[:, self._size :] = math.log(self.std.value)
        return behaviour


class OrnsteinUhlenbeckBehaviour(GaussianNoiseBehaviour):
    """That of `OrnsteinUhlenbeck`."""

    theta: float

    def behaviour(self, inputs: np.ndarray, state: State) -> np.ndarray:
        behaviour = super().behaviour(inputs, state)
        if len(state.get("x", ())) == len(inputs):
            behaviour[:, : self._size] += (1 - self.theta) * state["x"]
        return behaviour

    def drawn(self, actions: np.ndarray, inputs: np.ndarray, state: State) -> np.ndarray:
        state["x"] = actions - inputs[:, : self._size]
        return actions
