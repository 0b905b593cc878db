"""`check_env` for a tensor simulator."""

from collections.abc import Iterator
from itertools import islice
from time import perf_counter
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.utils._pytree import tree_leaves

from rlpolicy.batch import MASK
from rlpolicy.distributions.masks import MaskFinder, MaskKey
from rlpolicy.envs.report import EnvReport, Fault, Range, numbers_in, short
from rlpolicy.envs.simulator import Outcome, Simulator, on_host
from rlpolicy.envs.vector import row_of
from rlpolicy.spaces.choose import leaves_of
from rlpolicy.spaces.tensors import TensorCodec

_REPLAYED_STEPS = 10
_NO_FINALS = (
    "Time-outs come with no final observation. They bootstrap from the observation before the step, and replay "
    "leaves them out."
)


def check_simulator(name: str, simulator: Simulator, seed: int, steps: int, cap: int, mask_key: MaskKey) -> EnvReport:
    """Take random legal actions for `steps` steps in all, and until each environment has ended a whole episode."""
    player = _RandomPlayer(simulator, mask_key)
    report = EnvReport(name, [agent for agent in simulator.agents if agent is not None])
    are_alike = all(pair[i].space == simulator.codecs[0][i].space for pair in simulator.codecs for i in (0, 1))
    prefixes = ["" if are_alike else f"{agent}: " for agent in simulator.agents]
    for prefix, (_, actions) in zip(prefixes, simulator.codecs, strict=True):
        report.action_spaces[f"{prefix}actions"] = short(actions.space)
    try:
        first_rewards = _play(report, player, prefixes, seed, steps, cap)
        again = [outcome.rewards for outcome in islice(player.outcomes(seed), len(first_rewards))]
    except Exception as error:
        report.faults.append(Fault.of(error, f"At step {simulator.checks.step:,}"))
    else:
        if not all(map(torch.equal, first_rewards, again)):
            report.notes.append("The same seed and actions give other rewards, so evaluations will not repeat exactly.")
    report.notes.append(f"It is a tensor simulator with {simulator.count:,} environments on {simulator.device}.")
    return report


class _RandomPlayer:
    def __init__(self, simulator: Simulator, mask_key: MaskKey) -> None:
        self.simulator, self.seconds, self._mask_key = simulator, 0.0, mask_key
        self.is_whole = np.ones(simulator.count, bool)  # for each environment's episode: whether its start was seen
        self._codecs = [TensorCodec(actions, simulator.device) for _, actions in simulator.codecs]

    def outcomes(self, seed: int) -> Iterator[Outcome]:
        """Each checked step from a reset on, without end."""
        simulator, rng = self.simulator, np.random.default_rng(seed)
        finders = [MaskFinder(self._mask_key, actions) for _, actions in simulator.codecs]
        self.is_whole = on_host(simulator.reset(range(seed, seed + simulator.count), finders)).copy()
        while True:
            simulator.checks.raise_first()
            actions = [self._draw(place, view.get(MASK), rng) for place, view in enumerate(simulator.views)]
            started = perf_counter()
            outcome = simulator.step(actions)
            simulator.checks.raise_first()
            self.seconds += perf_counter() - started
            yield outcome

    def _draw(self, place: int, mask: Tensor | None, rng: np.random.Generator) -> Any:
        codec, count = self.simulator.codecs[place][1], self.simulator.count
        shape = count, len(codec.columns)
        columns = rng.uniform(-1, 1, shape) if codec.bounded else rng.standard_normal(shape)
        keys = (1 + rng.random((count, sum(codec.columns)))) * (1 if mask is None else on_host(mask))
        for index, (size, end) in enumerate(zip(codec.columns, np.cumsum(codec.columns), strict=True)):
            if size:
                columns[:, index] = keys[:, end - size : end].argmax(1)
        return self._codecs[place].decode(torch.tensor(columns, dtype=torch.float32, device=self.simulator.device))


def _play(report: EnvReport, player: _RandomPlayer, prefixes: list[str], seed: int, steps: int, cap: int) -> list[Any]:
    """Fill the report, and return the rewards of the first steps."""
    simulator, rewards, legal_shares = player.simulator, Range(""), []
    first_rewards: list[Tensor] = []
    returns, lengths, has_ended = (
        np.zeros(simulator.count),
        np.zeros(simulator.count, int),
        np.zeros(simulator.count, bool),
    )
    for outcome in player.outcomes(seed):
        if len(first_rewards) < _REPLAYED_STEPS:
            first_rewards.append(outcome.rewards)
        for prefix, (codec, _), view in zip(prefixes, simulator.codecs, outcome.arrivals, strict=True):
            for leaf, values in zip(leaves_of(codec), tree_leaves(view["obs"]), strict=True):
                _inspect(report, f"{prefix}{leaf.path}", leaf.space, on_host(values.float()), simulator.checks.step)
            if MASK in view:
                legal_shares.append(view[MASK].float().mean().item())
                report.masks, report.legal_share = "a tensor", float(np.mean(legal_shares))
        paid, valid, ended = on_host([outcome.raw_rewards, outcome.valid, outcome.terminateds | outcome.truncateds])
        rewards.include(float(paid.min()), float(paid.max()))
        report.ranges["reward"] = rewards
        keys = [key for info in on_host(outcome.infos) for key in numbers_in(row_of(info, 0))]
        report.info_keys = list(dict.fromkeys([*report.info_keys, *keys, *map("log.{}".format, simulator.take_logs())]))
        report.steps, report.seconds = report.steps + int(valid.sum()), player.seconds
        returns, lengths, counts = returns + paid.sum(1), lengths + valid, ended & player.is_whole
        # Only each environment's first episode counts, so that short ones are not favoured.
        report.returns += returns[counts & ~has_ended].tolist()
        report.lengths += lengths[counts & ~has_ended].tolist()
        returns[ended], lengths[ended], player.is_whole[ended] = 0, 0, True
        has_ended |= counts
        if (outcome.truncateds.any() and not outcome.has_finals) and _NO_FINALS not in report.notes:
            report.notes.append(_NO_FINALS)
        if has_ended.all() and report.steps >= steps:
            break
        if lengths.max() >= cap:
            problem = f"The episode of environment {lengths.argmax()} was still going after {cap:,} steps."
            report.faults.append(Fault("time_limit", f"{problem} Give the simulator a time limit."))
            break
    return first_rewards


def _inspect(report: EnvReport, name: str, space: Any, values: np.ndarray, step: int) -> None:
    seen = report.ranges.setdefault(name, Range(short(space)))
    seen.include(float(values.min()), float(values.max()))
    outside = (values < space.low) | (values > space.high) if isinstance(space, spaces.Box) else np.zeros(1, bool)
    if not outside.any():
        return
    if fault := next((fault for fault in report.faults if f": {name} of " in fault.message), None):
        fault.count += 1
    else:
        problem = f"{name} of environment {np.argwhere(outside)[0][0]} holds {values[outside][0]}, outside {seen.space}"
        report.faults.append(Fault("outside_space", f"At step {step:,}: {problem}. Widen the space, or limit it."))
