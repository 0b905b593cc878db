"""A new replay sampler, or a new kind of collector, is one small class and one hook."""

import numpy as np
import pytest
import torch

import rlpolicy as rp
from rlpolicy.collect.collector import Collector
from rlpolicy.collect.rollout import GroupRollout, Rollout
from rlpolicy.data.buffer import STEP
from rlpolicy.data.sampler import ReplaySampler
from rlpolicy.policy.statistics import RolloutStats
from tests.toys import SILENT, Counter


class Reporting(rp.DQN):
    """Logs the means of what its loss is given."""

    def training_step(self, batch, batch_idx):
        means = {f"{name}_mean": rp.masked_mean(batch[name].flatten(), batch["valid"]) for name in ("obs", "rewards")}
        return super().training_step(batch, batch_idx) | means


def train_with(sampler, path, episode_length, **options):
    """Eight rounds of four steps and one update, after 16 steps of warm-up. Returns the logged metrics."""

    class Data(rp.ReplayDataModule):
        def make_sampler(self, buffer, policy, options):
            return sampler(buffer, policy, options)

    # The buffer is so small that every round's steps enter it at once, and that it wraps round.
    sizes = {"buffer_size": 30, "warmup_steps": 16, "iteration_steps": 32}
    data = Data(Counter, 1, 4, 8, 0.25, env_kwargs={"length": episode_length}, **sizes, **options)
    trainer = rp.Trainer(48, strategy=path, **SILENT)
    trainer.fit(Reporting(), data)
    assert trainer.global_step == 8
    assert getattr(trainer.strategy, "path", "stock") == path
    return trainer.callback_metrics


class NewestFour(ReplaySampler):
    def draw(self, count, generator):
        return self.buffer.slots_at(self.buffer.written[0] - 1 - np.arange(count) % 4, 0)


def test_a_sampler_that_would_ignore_the_priorities_is_refused():
    with pytest.raises(rp.ConfigError, match=r"NewestFour\.draw ignores the priorities"):
        train_with(NewestFour, "stock", 1000, prioritized=True)


@pytest.mark.slow
@pytest.mark.parametrize("path", ["stock", "traced"])
def test_a_sampler_that_draws_only_the_newest_steps(path):
    metrics = train_with(NewestFour, path, 1000)
    assert metrics["train/obs_mean"] == pytest.approx(np.arange(16, 48).mean())  # each once, and no earlier one


class PaysTheEnd(ReplaySampler):
    """Relabels each reward with the last observation of the step's episode, which it walks to."""

    def minibatch(self, update):
        batch, slots = super().minibatch(update), self.starts(update)
        for _ in range(5):
            slots = torch.where(self.buffer.read("kind", slots) == STEP, self.buffer.shifted(slots, 1), slots)
        batch["rewards"] = self.buffer.read("obs", slots)[:, 0]
        return batch


@pytest.mark.slow
@pytest.mark.parametrize("path", ["stock", "traced"])
def test_a_sampler_that_relabels_by_walking_the_episode(path):
    assert train_with(PaysTheEnd, path, 4)["train/rewards_mean"] == 4


class BanditCollector(Collector):
    """Steps no environment. One forward pass plays all of a rollout's one-step episodes, which pay the action."""

    steps = 0

    def play(self, steps, capacity, timeline=None):
        self.steps += steps

    def take(self):
        shape, self.steps = (self.steps, self.envs.count), 0
        actor, obs = self.actors.groups[0].actor, np.zeros((*shape, 1), np.float32)
        step = actor.act(obs.reshape(-1, 1), None, None, actor.noise((obs.size,), self.generator))
        steps = [
            {name: column.reshape(*shape, *column.shape[1:])[t] for name, column in step.items()}
            for t in range(shape[0])
        ]
        rewards, always = step["actions"].reshape(shape).astype(np.float32), np.ones(shape, bool)
        flags = {"valid": always, "terminateds": always, "truncateds": ~always}
        batch = actor.rollout(steps, obs=obs, new_obs=obs, rewards=rewards, **flags)
        stats = RolloutStats(rewards.size, rewards.ravel().tolist(), [1] * rewards.size)
        return Rollout([GroupRollout("", [], batch)], [], stats)


class PlaysABandit:
    def make_collector(self, envs, actors, options):
        return BanditCollector(envs, actors, options)


class BanditRollouts(PlaysABandit, rp.RolloutDataModule):
    pass


class BanditReplay(PlaysABandit, rp.ReplayDataModule):
    pass


def test_ppo_learns_from_a_new_kind_of_collector_and_resumes(capsys):
    policy, trainer = rp.PPO(lr=0.02), rp.Trainer(512, strategy="stock", **SILENT)
    trainer.fit(policy, BanditRollouts(Counter, 2, 32, epochs=4))
    assert (policy.counters.env_steps, policy.counters.episodes) == (512, 512)
    assert policy(torch.zeros(1, 1)).softmax(1)[0, 1] > 0.9
    trainer.save_checkpoint("a.ckpt")
    rp.Trainer(576, strategy="stock", **SILENT).fit(policy, BanditRollouts(Counter, 2, 32), ckpt_path="a.ckpt")
    assert policy.counters.env_steps == 576
    assert "BanditCollector does not save its episodes" in capsys.readouterr().out


def test_dqn_learns_the_payouts_from_the_same_collector():
    policy = rp.DQN(lr=[[0, 0.01], ["100%", 0]], hidden_sizes=[8])
    data = BanditReplay(Counter, 2, minibatch_size=16, buffer_size=1000, warmup_steps=64, iteration_steps=32)
    rp.Trainer(400, strategy="stock", **SILENT).fit(policy, data)
    assert policy(torch.zeros(1, 1))[0].tolist() == pytest.approx([0, 1], abs=0.03)


class Listening(rp.Callback):
    def on_episode_end(self, trainer, policy, episode):
        pass


@pytest.mark.parametrize(
    ("option", "message"),
    [({"record_dir": "steps"}, "record_dir would stay empty"), ({"callbacks": [Listening()]}, "fill Rollout.episodes")],
)
def test_what_a_collector_does_not_serve_is_refused(option, message):
    with pytest.raises(rp.ConfigError, match=message):
        rp.Trainer(64, strategy="stock", **SILENT, **option).fit(rp.PPO(), BanditRollouts(Counter, 2, 32))
