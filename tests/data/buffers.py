"""Filling a replay buffer, and reading all that it holds."""

import torch

import rlpolicy as rp
from rlpolicy.data.buffer import STEP
from rlpolicy.data.sampler import ReplaySampler, SamplerOptions
from tests.toys import fit

CPU = torch.device("cpu")


def everything(buffer, policy=None, n_step=1, burn_in=0):
    """One minibatch of every step that can be drawn."""
    policy, slots = policy or rp.DQN(gamma=0.5), (buffer.columns["kind"] == STEP).nonzero()[:, 0]
    assert len(slots) == buffer.steps
    sampler = ReplaySampler(buffer, policy, SamplerOptions(len(slots) * policy.steps_per_row, 1, n_step, burn_in))
    sampler.slots[0] = slots
    return sampler.minibatch(0)


def filled(policy, env, iterations=1, **data):
    trainer = fit(policy, env, iterations, **data)
    return trainer.datamodule.buffers[""]


class Listening(rp.DQN):
    """Hands each minibatch to `listen` in place of learning from it."""

    reads_inner_steps = True

    def training_step(self, batch, batch_idx):
        if self.memory is None:
            self.report_td_errors(batch, batch["rewards"])
        self.listen(batch)
        return {"loss": 0 * self.actor[-1].value[-1].bias.sum()}
