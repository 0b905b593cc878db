"""Fitted Q evaluation: the values of a fixed policy, learned from another's episodes."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from rlpolicy.batch import Batch
from rlpolicy.formats.episodes import rows_of
from rlpolicy.functional.estimators import backward_sums, times_of
from rlpolicy.networks.encoders import encoder_for
from rlpolicy.networks.layers import LayerStyle, value_layers
from rlpolicy.networks.memory import ColumnFeatures
from rlpolicy.policy.spec import ActingSpec
from rlpolicy.policy.values import in_passes

_MINIBATCH, _HIDDEN, _LEARNING_RATE = 256, (64, 64), 3e-3
_MIN_ROUNDS, _MAX_ROUNDS = 30, 300
# Each round computes the value of every step, so a large data set is represented by a sample of its episodes.
MAX_FITTED_STEPS = 100_000


@dataclass
class RecordedSteps:
    """Whole episodes end to end, and what the target policy would do at each step.

    Attributes:
        rows: `obs`, `actions` as `[row, column]`, a memory's `state_in` if there is one, `choices` as
            `[row, choice, column]`, and `probabilities`, their probabilities under the target policy.
        traces: How far the correction at each step is passed back to the one before, from 0 to 1.
    """

    rows: Batch
    rewards: np.ndarray
    traces: np.ndarray
    offsets: np.ndarray

    @staticmethod
    def of(
        spec: ActingSpec,
        rows: Batch,
        choices: Tensor,
        probabilities: Tensor,
        rewards: np.ndarray,
        log_ratios: np.ndarray | None,
        offsets: np.ndarray,
    ) -> "RecordedSteps":
        """From a policy's network inputs, and if they are known, the log of its probabilities over the behaviour's."""
        actions = rows["actions"].reshape(len(rewards), -1).float()
        if log_ratios is not None:
            traces = np.exp(log_ratios.clip(max=0))
        elif all(spec.action_columns):  # the target's probability is safe under any behaviour (Precup et al., 2000)
            traces = (probabilities * (choices == actions.unsqueeze(1)).all(-1)).sum(1).double().numpy()
        else:
            traces = np.zeros(len(rewards))
        inputs = {name: rows[name] for name in ("obs", "state_in") if name in rows}
        columns = Batch(inputs, actions=actions, choices=choices, probabilities=probabilities)
        return RecordedSteps(columns, rewards, traces, offsets)

    def of_episodes(self, chosen: np.ndarray) -> tuple["RecordedSteps", np.ndarray]:
        """Some of the episodes, and the numbers of their rows."""
        index, offsets = rows_of(self.offsets, chosen)
        rows = self.rows.map(lambda column: column[torch.from_numpy(index)])
        return RecordedSteps(rows, self.rewards[index], self.traces[index], offsets), index


class _TimedQNetwork(nn.Module):
    """`Q(s, a)`, with the time step as an input, because an episode's value also ends at a time limit."""

    def __init__(self, spec: ActingSpec, steps: RecordedSteps) -> None:
        super().__init__()
        self.encoder = encoder_for(spec.observation_codec, normalize=True, frames=spec.history.frames)
        self.actions, self.longest = ColumnFeatures(spec.action_columns), int(np.diff(steps.offsets).max())
        self.has_output_per_action = spec.action_codec.kind == "category"
        memory = steps.rows["state_in"].shape[1] if "state_in" in steps.rows else 0
        width = (
            self.encoder.out_features + memory + 2 + (0 if self.has_output_per_action else self.actions.out_features)
        )
        outputs = spec.action_columns[0] if self.has_output_per_action else 1
        self.layers = value_layers(width, _HIDDEN, LayerStyle("silu"), outputs)

    def forward(self, rows: Batch, actions: Tensor) -> Tensor:
        """`[row, choice]` values of `[row, choice, column]` actions."""
        time = rows["time"].unsqueeze(1)
        clock = [
            2 * time / self.longest - 1,
            2 * (self.longest - time).clamp(min=1).log() / math.log(self.longest + 1) - 1,
        ]
        memory = [rows["state_in"]] if "state_in" in rows else []
        features = torch.cat([self.encoder(rows["obs"]), *clock, *memory], 1)
        if self.has_output_per_action:
            return self.layers(features).gather(1, actions[..., 0].long())
        features = features.unsqueeze(1).expand(-1, actions.shape[1], -1)
        return self.layers(torch.cat([features, self.actions(actions)], -1)).squeeze(-1)


class FittedQ:
    """Fits `Q(s, a)` to `r + γ·V(s')`, in rounds, with Retrace's corrections (Munos et al., 2016) to need fewer.

    Args:
        updates: The gradient updates of all rounds together.
    """

    def __init__(self, spec: ActingSpec, steps: RecordedSteps, gamma: float, updates: int) -> None:
        lengths = np.diff(steps.offsets)
        episodes = min(int(np.searchsorted(lengths.cumsum(), MAX_FITTED_STEPS)) + 1, len(lengths))
        steps, _ = steps.of_episodes(np.arange(episodes))
        self.network, self.gamma = _TimedQNetwork(spec, steps), gamma
        rows = _with_times(steps)
        self.network.encoder.observe(rows["obs"], torch.ones(len(steps.rewards), dtype=torch.bool))
        for module in self.network.encoder.modules():
            if hasattr(module, "refresh"):  # a normaliser, which now applies what it has observed
                module.refresh()  # type: ignore[operator]
        # The network learns in units of the behaviour's own returns.
        returns = backward_sums(steps.rewards, np.full(len(steps.rewards), gamma), steps.offsets)
        self.shift, self.scale = returns.mean(), returns.std() or 1.0

        # A round carries a reward back as far as the traces reach, and at least one step.
        horizon = min(self.network.longest, 5 / max(1 - gamma, 1e-9))
        rounds = int(np.clip(2 * horizon * (1 - steps.traces.mean()) + 10, _MIN_ROUNDS, _MAX_ROUNDS))
        optimizer = torch.optim.Adam(self.network.parameters(), _LEARNING_RATE, fused=True)
        inputs = Batch({name: column for name, column in rows.items() if name not in ("choices", "probabilities")})
        for done in range(rounds):
            targets = returns if done == 0 else self._targets(steps)
            inputs["target"] = torch.from_numpy((targets - self.shift) / self.scale).float()
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min(1, 2 * (1 - done / rounds)) ** 2
            for index in torch.randint(len(targets), (max(updates // rounds, 1), _MINIBATCH)):
                batch = tree_map(lambda column, index=index: column[index], inputs)
                with torch.enable_grad():
                    loss = (self.network(batch, batch["actions"].unsqueeze(1))[:, 0] - batch["target"]).square().mean()
                    optimizer.zero_grad()
                    loss.backward()
                optimizer.step()

    def _targets(self, steps: RecordedSteps) -> np.ndarray:
        """`G[t] = r + γ·(V(s') + c'·(G[t + 1] − Q(s', a')))`, with nothing after an episode's end."""
        q, values = self(steps)
        after = np.roll(values - steps.traces * q, -1)
        after[steps.offsets[1:] - 1] = 0
        return backward_sums(steps.rewards + self.gamma * after, self.gamma * np.roll(steps.traces, -1), steps.offsets)

    @torch.no_grad()
    def __call__(self, steps: RecordedSteps) -> tuple[np.ndarray, np.ndarray]:
        """At each step, `Q` of the recorded action, and `V`, its mean under the target policy."""

        def both(rows: Batch) -> Tensor:
            q = self.network(rows, torch.cat([rows["actions"].unsqueeze(1), rows["choices"]], 1))
            return torch.stack([q[:, 0], (q[:, 1:] * rows["probabilities"]).sum(1)], 1)

        q, values = in_passes(both, _with_times(steps)).double().numpy().T * self.scale + self.shift
        return q, values


def cross_fitted_values(
    spec: ActingSpec, steps: RecordedSteps, weights: np.ndarray, gamma: float, updates: int
) -> tuple[np.ndarray, np.ndarray]:
    """`Q` and `V` at each step. Each half of the episodes is valued by a fit to the other half.

    A fit to an episode's own rewards would bias the doubly robust estimate and narrow its interval.
    """
    order = torch.randperm(len(steps.offsets) - 1).numpy()
    halves = np.array_split(order, min(2, len(order)))
    q, values = np.zeros((2, len(steps.rewards)))
    for fitted, valued in zip(halves, reversed(halves), strict=True):
        # An episode is repeated in proportion to its weight, and what rounding takes from one goes to the next.
        repeats = np.diff(np.round(np.cumsum(weights[fitted] / weights[fitted].mean())), prepend=0).astype(int)
        training_steps, _ = steps.of_episodes(fitted.repeat(repeats))
        all_q, all_values = FittedQ(spec, training_steps, gamma, updates)(steps)
        _, index = steps.of_episodes(valued)
        q[index], values[index] = all_q[index], all_values[index]
    return q, values


def _with_times(steps: RecordedSteps) -> Batch:
    return Batch(steps.rows, time=torch.from_numpy(times_of(steps.offsets)).float())
