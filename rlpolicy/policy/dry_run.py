"""Trying a policy's loss on blank rows, so that a mistake shows before any environment has run."""

import copy
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng

from rlpolicy.batch import CONTEXT, MASK, Batch, for_training, select
from rlpolicy.errors import ConfigError, RLPolicyError, summarize
from rlpolicy.networks.custom import refuse_new_parameters
from rlpolicy.policy.policy import Policy
from rlpolicy.spaces.nested import as_tree

_STEPS, _ENVS = 8, 4


class _ReadColumns(Batch):
    """Notes which columns are read. Going through all of them counts as reading all."""

    def __init__(self, columns: Batch) -> None:
        super().__init__(columns)
        self.read = {"valid", "resets", MASK}

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise ConfigError(f"The loss reads the column {name!r}, but the batch has only: {', '.join(self.keys())}.")
        self.read.add(name)
        return super().__getitem__(name)

    def __contains__(self, name: Any) -> bool:
        self.read.add(name)
        return super().__contains__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401 (this is `get`)

    def __iter__(self) -> Any:
        self.read.update(self.keys())
        return super().__iter__()

    def items(self) -> Any:
        return [(name, self[name]) for name in self]

    def values(self) -> Any:
        return [self[name] for name in self]


def _blank_rollout(policy: Policy, envs: int) -> Batch:
    actor, obs = policy.new_actor(explore=True), policy.observation_codec.allocate(_STEPS, envs)
    noise, never = policy.distribution.noise((_STEPS, envs), None), np.zeros((_STEPS, envs), bool)
    trees = [None] * envs if policy.action_tree else None
    logits = policy.distribution.logits
    mask = np.ones((envs, logits), bool) if logits and trees is None else None
    steps = [actor.act(as_tree(obs[t]), mask, trees, noise[t]) for t in range(_STEPS)]
    ends = {"terminateds": never, "truncateds": never.copy(), "valid": ~never}
    rewards = np.zeros((_STEPS, envs), np.float32)
    return actor.rollout(steps, obs=as_tree(obs), new_obs=as_tree(obs.copy()), rewards=rewards, **ends)


def _as_replayed(policy: Policy, batch: Batch) -> Batch:
    """`batch` with blank stand-ins for the columns that a replay buffer adds."""
    ones = torch.ones(batch["valid"].shape, device=policy.device)
    batch.update(discounts=ones, weights=ones, noise=ones.new_zeros(*ones.shape, policy.replay_noise_size))
    if MASK in batch:
        batch[f"new_{MASK}"] = batch[MASK]
    if "state_in" in batch:
        seen = Batch({name: batch[name] for name in ("obs", "resets", MASK, *CONTEXT) if name in batch})
        batch.update(ahead=seen.map(lambda column: torch.cat([column, column[-1:]])), new_rows=ones.long().cumsum(0))
    return batch


def dry_run(policy: Policy) -> set[str]:
    """Act, postprocess and compute the loss, leaving no trace. Returns the columns that the loss did not read."""
    saved, parameters = copy.deepcopy((policy.state_dict(), policy.counters)), dict(policy.named_parameters())
    buffers = [(buffer, buffer.clone()) for buffer in policy.buffers()]
    with isolate_rng(include_cuda=policy.device.type == "cuda"):
        try:
            with policy.acting():
                blank = _blank_rollout(policy, _ENVS * policy.batch_divisibility)
                rollout = policy.postprocess_rollout(blank.to(policy.device))
            storage = for_training(rollout, policy.max_seq_len)
            rows = torch.arange(len(storage["valid"]), device=policy.device)
            minibatch = select(storage, rows)
            batch = _ReadColumns(_as_replayed(policy, minibatch) if policy.learns_from == "replay" else minibatch)
            policy.update_rule.losses_of(batch)
        except RLPolicyError:
            raise
        except Exception as error:
            raise ConfigError(
                f"A dry run of {type(policy).__name__} on blank rows failed with {summarize(error)}"
            ) from error
    refuse_new_parameters(policy, parameters)
    policy.load_state_dict(saved[0])
    for buffer, value in buffers:  # some are not in the state_dict
        buffer.copy_(value)
    policy.counters = saved[1]
    policy.forget_episodes()
    policy.statistics.take_means()
    return set(batch.keys()) - batch.read
