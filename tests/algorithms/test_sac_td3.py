import copy

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.distributions import Normal, TanhTransform, TransformedDistribution

import rlpolicy as rp
from rlpolicy.data.buffer import ReplayBuffer
from rlpolicy.policy.unroll import Unroll
from tests.data.buffers import CPU, everything
from tests.games import Squad
from tests.toys import SILENT, History, assert_same_state, data_for, fit

SPACES = {"observation_space": spaces.Box(-9, 9, (3,)), "action_space": spaces.Box(-2, 4, (2,))}


def scrambled(cls, **options):
    policy = cls(gamma=0.9, lr=0.01, hidden_sizes=[8], tau=0.1, **options, **SPACES)
    for weight in policy.parameters():
        weight.detach().normal_(0, 0.4)
    return policy


def random_batch(replay_noise_size):
    columns = {"obs": (3,), "new_obs": (3,), "actions": (2,), "rewards": (), "noise": (replay_noise_size,)}
    return rp.Batch({name: torch.randn(7, *shape) for name, shape in columns.items()}, terminateds=torch.rand(7) < 0.3)


def q(critics, obs, actions):
    return torch.cat([head(torch.cat([obs, actions], 1)) for head in critics.heads], 1)


def step_apart(losses, optimizers):
    """Each loss moves only its own optimizer's weights."""
    for loss, optimizer in zip(losses, optimizers, strict=False):
        optimizer.zero_grad()
        loss.backward(inputs=optimizer.param_groups[0]["params"], retain_graph=True)
    for _, optimizer in zip(losses, optimizers, strict=False):
        optimizer.step()


@torch.no_grad()
def polyak(target, source):
    for old, new in zip(target.parameters(), source.parameters(), strict=True):
        old.copy_(0.9 * old + 0.1 * new)


def test_sac_equals_a_plain_version_with_three_optimizers():
    policy = scrambled(rp.SAC)
    plain = copy.deepcopy(policy)
    groups = (plain.actor.parameters(), plain.critics.parameters(), [plain.log_alpha])
    optimizers = [torch.optim.Adam(group, 0.01, eps=1e-5) for group in groups]

    def sample(obs, noise):
        mean, log_std = plain.actor(obs).double().chunk(2, 1)
        squash, std = TanhTransform(cache_size=1), log_std.clamp(-20, 2).exp()
        actions = squash(mean + std * noise)
        return actions.float(), TransformedDistribution(Normal(mean, std), squash).log_prob(actions).sum(1).float()

    for _ in range(3):
        batch, alpha = random_batch(4), plain.log_alpha.exp().item()
        ahead, ahead_logp = sample(batch["new_obs"], batch["noise"][:, 2:])
        soft_value = q(plain.target_critics, batch["new_obs"], ahead).amin(1) - alpha * ahead_logp
        target = (batch["rewards"] + 0.9 * ~batch["terminateds"] * soft_value).detach()
        critic = (q(plain.critics, batch["obs"], batch["actions"].clamp(-1, 1)) - target[:, None]).square().mean()
        actions, logp = sample(batch["obs"], batch["noise"][:, :2])
        actor = (alpha * logp - q(plain.critics, batch["obs"], actions).amin(1)).mean()
        step_apart([actor, critic, -(plain.log_alpha * (logp.detach() - 2)).mean()], optimizers)
        polyak(plain.target_critics, plain.critics)

        gradients = policy.compute_gradients(batch)[0]
        expected = [p.grad for optimizer in optimizers for p in optimizer.param_groups[0]["params"]]
        torch.testing.assert_close(gradients, expected, rtol=1e-3, atol=1e-4)
        policy.apply_gradients(gradients)
    assert_same_state(policy, plain, 1e-4)


def test_td3_equals_a_plain_version_whose_actor_and_targets_move_every_other_update():
    policy = scrambled(rp.TD3, target_noise=0.6)
    plain = copy.deepcopy(policy)
    groups = (plain.critics.parameters(), [p for p in plain.actor.parameters() if p.requires_grad])
    optimizers = [torch.optim.Adam(group, 0.01, eps=1e-5) for group in groups]
    for update in range(1, 5):
        batch = random_batch(2)
        ahead = (plain.target.actor(batch["new_obs"])[:, :2] + (0.6 * batch["noise"]).clamp(-0.5, 0.5)).clamp(-1, 1)
        target = batch["rewards"] + 0.9 * ~batch["terminateds"] * q(plain.target_critics, batch["new_obs"], ahead).amin(
            1
        )
        critic = (q(plain.critics, batch["obs"], batch["actions"].clamp(-1, 1)) - target[:, None]).square().mean()
        actor = -q(plain.critics, batch["obs"], plain.actor(batch["obs"])[:, :2])[:, 0].mean()
        step_apart([critic] if update % 2 else [critic, actor], optimizers)
        if update % 2 == 0:
            polyak(plain.target_critics, plain.critics)
            polyak(plain.target.actor, plain.actor)

        gradients = policy.compute_gradients(batch)[0]
        for_critics, for_actor = ([p.grad for p in optimizer.param_groups[0]["params"]] for optimizer in optimizers)
        torch.testing.assert_close(gradients, ([None] * 4 if update % 2 else for_actor) + for_critics)
        policy.apply_gradients(gradients)
    assert_same_state(policy, plain, 1e-5)


class Aim(gym.Env):
    """One step, which pays minus the squared distance from 2 plus the cue."""

    observation_space, action_space = spaces.Discrete(2), spaces.Box(0, 4, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        return self.cue, {}

    def step(self, action):
        assert action in self.action_space
        return 0, -((action[0] - 2 - self.cue) ** 2), True, False, {}


@pytest.mark.slow
@pytest.mark.parametrize("make", [lambda **options: rp.SAC(alpha=0.1, target_entropy=-0.5, **options), rp.TD3])
def test_finds_the_best_action_and_sac_its_target_entropy(make):
    policy, history = make(lr=[[0, 0.02], ["100%", 0]], hidden_sizes=[32]), History()
    fit(policy, Aim, 20, {"callbacks": [history]}, minibatch_size=64, updates_per_step=1, warmup_steps=200)
    assert policy.compute_actions([0, 1], explore=False)[0][:, 0] == pytest.approx([2, 3], abs=0.2)
    assert history.rows[-1].get("train/entropy", -0.5) == pytest.approx(-0.5, abs=0.15)


def test_target_noise_is_drawn_for_each_row_and_update():
    seen = []

    class Watch(L.Callback):
        def on_train_batch_start(self, trainer, policy, batch, index):
            seen.extend(batch["noise"].flatten().tolist())

    fit(rp.TD3(hidden_sizes=[4]), Aim, 3, {"callbacks": [Watch()]})
    assert len(set(seen)) == len(seen) == 24 * 12
    assert np.std(seen) == pytest.approx(1, abs=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("exploration", ["stochastic", "random", {"type": "gaussian_noise", "std": 0.3}])
def test_a_squashed_policy_reports_the_true_density_of_each_exploration(exploration):
    policy = rp.SAC(exploration=exploration, observation_space=spaces.Discrete(1), action_space=spaces.Box(0, 4, (1,)))
    policy.actor[-1].bias.detach()[0] = 0.8
    extras = policy.compute_actions([0] * 40_000)[2]
    actions, density = extras["normalized_actions"][:, 0], extras["action_prob"]
    for centre in (0.2, 0.7):
        near = np.abs(actions - centre) < 0.05
        assert near.mean() / 0.1 == pytest.approx(density[near].mean(), rel=0.1)
    if exploration == "stochastic":
        assert extras["unsquashed_actions"].mean() == pytest.approx(0.8, abs=0.03)


@pytest.mark.slow
def test_prioritised_replay_inside_a_multi_agent_is_the_same_on_both_paths(fast):
    teams, buffers = [], []
    for strategy in ("stock", fast):
        torch.manual_seed(0)
        members = {"chief": rp.TD3(hidden_sizes=[4]), "crew": rp.SAC(hidden_sizes=[4], learn_alpha=False)}
        teams.append(rp.MultiAgent(members, {"agent_0": "chief", "*": "crew"}))
        data = data_for(teams[-1], lambda: Squad(continuous=True), prioritized=True, n_step=2, warmup_steps=4)
        trainer = rp.Trainer(60, strategy=strategy, **SILENT)
        trainer.fit(teams[-1], data)
        buffers.append([buffer.priorities.values for buffer in data.buffers.values()])
        assert trainer.global_step == 14
    assert_same_state(*teams, 1e-4)
    torch.testing.assert_close(*buffers, rtol=1e-3, atol=1e-4)
    assert teams[1].policies["crew"].log_alpha == 0


def widened(base):
    class Wider(base):
        def build(self):
            super().build()
            self.critic = torch.nn.Linear(1, 1)
            self.extra = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch, batch_idx):
            terms = super().training_step(batch, batch_idx)
            return terms | {"loss": terms["loss"] + self.extra + self.critic.bias[0], "mine/rows": torch.tensor(3.0)}

    return Wider


@pytest.mark.parametrize(
    ("base", "env"),
    [
        (rp.SAC, "Pendulum-v1"),
        (rp.TD3, "Pendulum-v1"),
        (rp.DQN, "CartPole-v1"),
        (rp.CQL, "Pendulum-v1"),
        (rp.CQL, "CartPole-v1"),
    ],
)
def test_what_a_subclass_adds_takes_every_step_of_adam_and_a_statistic_may_be_named_rows(base, env):
    policy = widened(base)(hidden_sizes=[4], lr=0.01)
    trainer = fit(policy, env)
    assert policy.extra.item() == pytest.approx(-0.01 * trainer.global_step, rel=1e-3)
    assert trainer.optimizers[0].state[policy.critic.bias]["step"] == trainer.global_step
    assert trainer.callback_metrics["train/mine/rows"] == 3


def test_a_subclass_may_name_the_group_of_what_it_adds_and_leave_the_actor_out():
    class Named(widened(rp.SAC)):
        def parameter_groups(self):
            return super().parameter_groups() | {"actor": [], "mine": [self.extra]}

    policy = Named(**SPACES)
    sizes = {name: len(group) for name, group in policy.update_rule.trained_groups().items()}
    assert sizes == {"actor": 0, "critic": 12, "alpha": 1, "mine": 1, "other": 2}


@pytest.mark.parametrize(
    ("make", "counts_entropy"),
    [(rp.SAC, True), (rp.CQL, False), (lambda **options: rp.CQL(backup_entropy=True, **options), True)],
)
@pytest.mark.parametrize("end", ["terminateds", "truncateds"])
def test_an_n_step_target_is_the_soft_return_step_by_step(make, counts_entropy, end):
    policy, obs, never = scrambled(make), torch.randn(6, 1, 3), torch.zeros(5, 1, dtype=torch.bool)
    rewards, noise = torch.randn(5, 1), torch.randn(5, 2)
    flags = {"valid": ~never, "terminateds": never, "truncateds": never, end: torch.arange(5)[:, None] == 4}
    buffer = ReplayBuffer(1, 20, 1, 0, CPU, None)
    buffer.add(rp.Batch(obs=obs[:-1], new_obs=obs[1:], actions=torch.zeros(5, 1, 2), rewards=rewards, **flags))
    expected = []
    for first in range(5):
        last, total = min(first + 3, 5), 0
        for t in range(last, first, -1):
            action, logp = policy.distribution(policy(obs[t])).sample(noise[first])
            onward = q(policy.target_critics, obs[t], action).min() if t == last else total
            goes_on = t < 5 or end == "truncateds"
            total = rewards[t - 1] + 0.9 * goes_on * (onward - 0.3 * logp * counts_entropy)
        expected.append(total)
    batch = everything(buffer, policy, n_step=3)
    targets = policy.critic_targets(batch, Unroll(policy, batch), 0.3, noise)
    torch.testing.assert_close(targets, torch.cat(expected))


@pytest.mark.slow
def test_the_entropy_inside_a_window_is_the_same_on_both_paths(fast):
    policies = []
    for strategy in ("stock", fast):
        torch.manual_seed(0)
        policies.append(rp.SAC(hidden_sizes=[4], lr=0.01, frame_stack=2))
        fit(policies[-1], "Pendulum-v1", 1, {"strategy": strategy}, n_step=3)
    assert_same_state(*policies, 1e-4)


def test_what_a_member_of_a_multi_agent_adds_is_trained():
    crew = widened(rp.DQN)(hidden_sizes=[4], lr=0.01)
    trainer = fit(rp.MultiAgent({"crew": crew}, {"*": "crew"}), Squad)
    assert crew.extra.item() == pytest.approx(-0.01 * trainer.global_step, rel=1e-3)
