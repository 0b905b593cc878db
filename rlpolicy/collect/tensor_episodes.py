"""Following the episodes of a tensor simulator on its device."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_map

from rlpolicy.columns import map_leaves
from rlpolicy.distributions.masks import value_at
from rlpolicy.envs.episode_metrics import SUCCESS_KEYS, SUCCESS_RATE
from rlpolicy.envs.simulator import Outcome, Simulator
from rlpolicy.errors import EnvError, did_you_mean


class EndedEpisodes(NamedTuple):
    """Arrays with a row for each episode, oldest first.

    Attributes:
        times: The step at which each ended, counted from the last `take`.
        numbers: How many episodes its environment had before it.
        returns: `[episode, agent]`.
        metrics: By key; NaN where an episode never gave it.
    """

    times: np.ndarray
    envs: np.ndarray
    numbers: np.ndarray
    lengths: np.ndarray
    terminateds: np.ndarray
    returns: np.ndarray
    metrics: dict[str, np.ndarray]

    def among(self, envs: Sequence[int]) -> "EndedEpisodes":
        """Those of these environments."""
        rows = np.isin(self.envs, envs)
        return tree_map(lambda column: column[rows], self)


class TensorTally:
    """Sums each environment's rewards, steps and `episode_metrics`. Only `take` waits for the device.

    Args:
        reductions: The keys to follow, each with `last`, `sum` or `mean`.
        limits: For each environment, the length from which its first episode is not a whole one, and does not count.

    Attributes:
        sums: `[env, ...]` tensors: the `numbers`, `lengths`, `returns` and `limits` of the unfinished episodes, and
            under `metrics`, each key's running value and how many steps gave one.
    """

    def __init__(self, simulator: Simulator, reductions: Mapping[str, str], limits: Tensor) -> None:
        self._simulator, self._reductions, self._unseen = simulator, dict(reductions), set(reductions)
        # A sum of many small rewards needs float64, which Apple's GPUs lack.
        zeros = torch.zeros_like(limits, dtype=torch.float32 if limits.is_mps else torch.float64)
        self.sums: dict[str, Any] = {
            "numbers": zeros.long(),
            "lengths": zeros.long(),
            "returns": zeros.unsqueeze(1).repeat(1, len(simulator.agents)),
            "limits": limits,
            "metrics": dict.fromkeys(reductions, (zeros, zeros)),
        }
        self._steps: list[tuple[Tensor, Tensor]] = []  # which episodes ended whole, and a table of all
        self._latest_info: Any = {}

    def add(self, outcome: Outcome) -> None:
        """Count one step."""
        sums, ended = self.sums, outcome.terminateds | outcome.truncateds
        sums["lengths"] = sums["lengths"] + outcome.valid
        sums["returns"] = sums["returns"] + outcome.raw_rewards
        for key, how in self._reductions.items():
            if (found := self._read(key, outcome, ended)) is not None:
                (value, count), (new, is_given) = sums["metrics"][key], found
                sums["metrics"][key] = (
                    torch.where(is_given, new if how == "last" else value + new, value),
                    count + is_given,
                )
        if SUCCESS_RATE not in self._reductions:
            self._note_successes(outcome, ended)
        self._steps.append((ended & (sums["lengths"] < sums["limits"]), self._table(outcome.terminateds)))
        self._latest_info = outcome.infos[0]
        sums["numbers"] = sums["numbers"] + ended
        sums["lengths"] = sums["lengths"].masked_fill(ended, 0)
        sums["returns"] = sums["returns"].masked_fill(ended.unsqueeze(1), 0)
        sums["limits"] = sums["limits"].masked_fill(ended, math.inf)
        sums["metrics"] = map_leaves(lambda column: column.masked_fill(ended, 0), sums["metrics"])

    def _note_successes(self, outcome: Outcome, ended: Tensor) -> None:
        """Once a simulator has reported success, an episode that ends without a word has failed."""
        shares = []
        for info in outcome.infos:
            last = info.get("final_info") or info
            given = next((last[key] for key in SUCCESS_KEYS if key in last), None)
            if isinstance(given, Tensor) and given.numel() == len(ended):
                shares.append(given.to(ended.device, torch.float32).reshape(-1))
        if shares or SUCCESS_RATE in self.sums["metrics"]:
            share = torch.stack(shares).mean(0) if shares else torch.zeros_like(ended, dtype=torch.float32)
            self.sums["metrics"][SUCCESS_RATE] = share, (ended & (share >= 0) & (share <= 1)).float()

    def _table(self, terminateds: Tensor) -> Tensor:
        sums, columns = self.sums, []
        for key, (value, count) in sums["metrics"].items():
            columns.append(
                (value / count if self._reductions.get(key) == "mean" else value).masked_fill(count == 0, math.nan)
            )
        return torch.column_stack([sums["numbers"], sums["lengths"], terminateds, sums["returns"], *columns])

    def _read(self, key: str, outcome: Outcome, ended: Tensor) -> tuple[Tensor, Tensor] | None:
        """A key's mean over the agents in each environment, and whether the environment gave it."""
        found = []
        for info, arrival in zip(outcome.infos, outcome.arrivals, strict=True):
            own = self._in(info, key, outcome.valid) or self._in(arrival["obs"], key, outcome.valid)
            if (last := self._in(info.get("final_info"), key, ended)) is not None:  # `info` is then the reset's
                own = (
                    last if own is None else (torch.where(ended, last[0], own[0]), torch.where(ended, last[1], own[1]))
                )
            if own is not None:
                found.append(own)
        if not found:
            return None
        self._unseen.discard(key)
        values, given = map(torch.stack, zip(*found, strict=True))
        return values.masked_fill(~given, 0).sum(0) / given.sum(0).clamp(min=1), given.any(0)

    def _in(self, source: Any, key: str, rows: Tensor) -> tuple[Tensor, Tensor] | None:
        if (value := value_at(source, key)) is None:
            return None
        name, simulator = f"{key!r}, which episode_metrics names,", self._simulator
        if isinstance(value, int | float | np.number):
            value = torch.full((), float(value), device=simulator.device)
        if not isinstance(value, Tensor):
            raise EnvError(f"{name} must be a tensor or a number, but it is {value!r:.80}")
        if value.numel() == 1:  # one number for the whole batch
            value = value.to(simulator.device).reshape(1).expand(simulator.count)
        head, dot, last = key.rpartition(".")
        if (flags := value_at(source, f"{head}{dot}_{last}")) is not None:
            rows = rows & simulator.checks.flags(f"info['_{last}']", flags)
        return simulator.checks.number(name, value, rows), rows

    def cut(self, rows: Tensor) -> None:
        """Have `take` report the unfinished episodes of these environments too, as far as they have gone."""
        self._steps.append((rows, self._table(torch.zeros_like(rows))))

    def take(self) -> EndedEpisodes:
        """The episodes that have ended since the last call."""
        steps, self._steps = self._steps, []
        width = steps[-1][1].shape[1]  # success has a column from the step at which it is first reported
        ended = torch.stack([rows for rows, _ in steps])
        tables = torch.stack([x if x.shape[1] == width else pad(x, (0, 1), value=math.nan) for _, x in steps])
        times, envs = places = ended.nonzero().T
        table, agents = tables[times, envs].numpy(force=True).T, len(self._simulator.agents)
        while len(times) and self._unseen:
            key, known = self._unseen.pop(), map(str, self._latest_info)
            warnings.warn(
                f"episode_metrics names {key!r}, but the first episode had it in no info or observation."
                f"{did_you_mean(key, known)} It is logged if it turns up.",
                stacklevel=1,
            )
        metrics = dict(zip(self.sums["metrics"], table[3 + agents :], strict=True))
        times, envs = places.numpy(force=True)
        numbers, lengths, terminateds = table[:3].astype(int)
        return EndedEpisodes(times, envs, numbers, lengths, terminateds > 0, table[3 : 3 + agents].T, metrics)

    def load_state_dict(self, sums: Mapping[str, Any]) -> None:
        """Go on from these `sums`. Keys that are no longer followed are dropped."""
        sums = tree_map(lambda column: column.to(self._simulator.device), dict(sums))
        saved = sums["metrics"]
        metrics = {key: saved.get(key, own) for key, own in self.sums["metrics"].items()}
        self.sums = sums | {"metrics": metrics | {key: saved[key] for key in saved.keys() & {SUCCESS_RATE}}}
