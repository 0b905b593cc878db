"""Fitted Q evaluation: the values of a fixed policy, learned from another's episodes."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from rlpolicy.batch import Batch
from rlpolicy.formats.episodes import rows_of
from rlpolicy.functional.estimators import backward_sums, times_of
from rlpolicy.networks.encoders import encoder_for
from rlpolicy.networks.layers import value_layers
from rlpolicy.networks.memory import ColumnFeatures
from rlpolicy.policy.values import in_passes

_MINIBATCH, _HIDDEN, _RATE = 256, (64, 64), 3e-3
_MIN_ROUNDS, _MAX_ROUNDS = 30, 300
# Each round values every step that is learned from, so a sample of a large data set stands for it.
MAX_FITTED_STEPS = 100_000


@dataclass
class Steps:
    """Whole episodes end to end, and what the target policy would do at each step.

    Attributes:
        rows: `obs`, `actions` as `[row, column]`, a memory's `state_in` if there is one, `choices` as
            `[row, choice, column]`, and `chances`, their probabilities under the target policy.
        traces: How far the correction at each step is passed back to the one before, from 0 to 1.
    """

    rows: Batch
    rewards: np.ndarray
    traces: np.ndarray
    offsets: np.ndarray

    def of_episodes(self, chosen: np.ndarray) -> tuple["Steps", np.ndarray]:
        """Some of the episodes, and the numbers of their rows."""
        index, offsets = rows_of(self.offsets, chosen)
        rows = self.rows.map(lambda column: column[torch.from_numpy(index)])
        return Steps(rows, self.rewards[index], self.traces[index], offsets), index


class _Q(nn.Module):
    """It is told the time, because an episode's value ends with the episode, at a time limit too."""

    def __init__(self, policy: Any, steps: Steps) -> None:
        super().__init__()
        self.encoder = encoder_for(policy.observation_codec, normalize=True, frames=policy.frame_stack)
        self.actions, self.longest = ColumnFeatures(policy.action_columns), int(np.diff(steps.offsets).max())
        self.is_table = policy.action_codec.kind == "category"
        memory = steps.rows["state_in"].shape[1] if "state_in" in steps.rows else 0
        width = self.encoder.out_features + memory + 2 + (0 if self.is_table else self.actions.out_features)
        self.layers = value_layers(width, _HIDDEN, "silu", policy.action_columns[0] if self.is_table else 1)

    def forward(self, rows: Batch, actions: Tensor) -> Tensor:
        """`[row, choice]` values of `[row, choice, column]` actions."""
        gone = rows["time"].unsqueeze(1)
        clock = [
            2 * gone / self.longest - 1,
            2 * (self.longest - gone).clamp(min=1).log() / math.log(self.longest + 1) - 1,
        ]
        features = torch.cat(
            [self.encoder(rows["obs"]), *clock, *([rows["state_in"]] if "state_in" in rows else [])], 1
        )
        if self.is_table:
            return self.layers(features).gather(1, actions[..., 0].long())
        features = features.unsqueeze(1).expand(-1, actions.shape[1], -1)
        return self.layers(torch.cat([features, self.actions(actions)], -1)).squeeze(-1)


class FittedQ:
    """Fits `Q(s, a)` to `r + γ·V(s')`, in rounds, with Retrace's corrections (Munos et al., 2016) to need fewer.

    Args:
        updates: The gradient updates of all rounds together.
    """

    def __init__(self, policy: Any, steps: Steps, gamma: float, updates: int) -> None:
        lengths = np.diff(steps.offsets)
        steps = steps.of_episodes(np.arange(np.searchsorted(lengths.cumsum(), MAX_FITTED_STEPS) + 1)[: len(lengths)])[0]
        self.network, self.gamma = _Q(policy, steps), gamma
        rows = _with_times(steps)
        self.network.encoder.observe(rows["obs"], torch.ones(len(steps.rewards), dtype=torch.bool))
        for module in self.network.encoder.modules():
            if hasattr(module, "refresh"):
                module.refresh()  # type: ignore[operator]
        # The network learns in units of the behaviour's own returns.
        returns = backward_sums(steps.rewards, np.full(len(steps.rewards), gamma), steps.offsets)
        self.shift, self.unit = returns.mean(), returns.std() or 1.0

        # A round carries a reward back as far as the traces reach, and at least one step.
        horizon = min(self.network.longest, 5 / max(1 - gamma, 1e-9))
        rounds = int(np.clip(2 * horizon * (1 - steps.traces.mean()) + 10, _MIN_ROUNDS, _MAX_ROUNDS))
        optimizer = torch.optim.Adam(self.network.parameters(), _RATE, fused=True)
        inputs = Batch({name: column for name, column in rows.items() if name not in ("choices", "chances")})
        for done in range(rounds):
            targets = returns if done == 0 else self._targets(steps)
            inputs["target"] = torch.from_numpy((targets - self.shift) / self.unit).float()
            optimizer.param_groups[0]["lr"] = _RATE * min(1, 2 * (1 - done / rounds)) ** 2
            for index in torch.randint(len(targets), (max(updates // rounds, 1), _MINIBATCH)):
                batch = tree_map(lambda column, index=index: column[index], inputs)
                with torch.enable_grad():
                    loss = (self.network(batch, batch["actions"].unsqueeze(1))[:, 0] - batch["target"]).square().mean()
                    optimizer.zero_grad()
                    loss.backward()
                optimizer.step()

    def _targets(self, steps: Steps) -> np.ndarray:
        """`G[t] = r + γ·(V(s') + c'·(G[t + 1] − Q(s', a')))`, with nothing after an episode's end."""
        q, values = self(steps)
        after = np.roll(values - steps.traces * q, -1)
        after[steps.offsets[1:] - 1] = 0
        return backward_sums(steps.rewards + self.gamma * after, self.gamma * np.roll(steps.traces, -1), steps.offsets)

    @torch.no_grad()
    def __call__(self, steps: Steps) -> tuple[np.ndarray, np.ndarray]:
        """At each step, `Q` of the recorded action, and `V`, its mean under the target policy."""

        def both(rows: Batch) -> Tensor:
            q = self.network(rows, torch.cat([rows["actions"].unsqueeze(1), rows["choices"]], 1))
            return torch.stack([q[:, 0], (q[:, 1:] * rows["chances"]).sum(1)], 1)

        q, values = in_passes(both, _with_times(steps)).double().numpy().T * self.unit + self.shift
        return q, values


def _with_times(steps: Steps) -> Batch:
    return Batch(steps.rows, time=torch.from_numpy(times_of(steps.offsets)).float())
