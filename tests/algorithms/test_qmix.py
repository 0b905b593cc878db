import itertools

import pytest
import torch

import rlpolicy as rp
from rlpolicy.batch import MASK
from tests.games import Squad, Timetable
from tests.toys import fit


def built(cls, env=Timetable, **options):
    policy = cls(**options)
    policy.take_spaces_of(rp.ReplayDataModule(env))
    return policy


def random_mixer(seed, agents):
    torch.manual_seed(seed)
    policy = built(rp.QMIX, lambda: Timetable({str(agent): [0] for agent in range(agents)}, with_state=True))
    for parameter in policy.mixer.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return policy.double()


@pytest.mark.parametrize("seed", range(3))
def test_the_mix_rises_with_each_live_agents_value_and_ignores_the_others(seed):
    policy = random_mixer(seed, agents=4)
    values, alive = torch.randn(200, 4).double().requires_grad_(), torch.rand(200, 4) < 0.7
    mixed = policy.mix(values, rp.Batch(alive=alive, state=torch.randn(200, 3).double()))
    [slopes] = torch.autograd.grad(mixed.sum(), values)
    assert (slopes[alive] > 0).all()
    assert (slopes[~alive] == 0).all()
    assert slopes[alive].std() > 0.1 * slopes[alive].mean()  # it is more than a sum


@pytest.mark.parametrize("seed", range(3))
def test_the_teams_best_legal_action_is_the_agents_own_best_ones(seed):
    policy, joint = random_mixer(seed, agents=3), torch.tensor(list(itertools.product(range(4), repeat=3)))
    for _ in range(10):
        values, legal = torch.randn(3, 4).double(), torch.rand(3, 4).argsort() > 0
        steps = rp.Batch(alive=torch.ones(64, 3, dtype=bool), state=torch.randn(3).double().expand(64, 3))
        mixed = policy.mix(values[range(3), joint], steps).masked_fill(~legal[range(3), joint].all(-1), -torch.inf)
        assert joint[mixed.argmax()].tolist() == values.masked_fill(~legal, -torch.inf).argmax(-1).tolist()


def test_a_large_teams_ids_are_short_and_tell_all_its_agents_apart():
    policy = built(rp.VDN, lambda: Squad(agents=100), memory=None, use_prev_action=False)
    features = policy.features(torch.zeros(100, dtype=int), agent_ids=torch.arange(100))[0]
    assert features.unique(dim=0).shape == (100, 4 + 7)
    acted = policy.compute_actions([0] * 100, agents=policy.team_agents, explore=False)[2]["action_dist_inputs"]
    torch.testing.assert_close(torch.from_numpy(acted), policy.actor(features))


def with_constant_values(policy, online, target):
    for network, values in ((policy.actor, online), (policy.target.actor, target)):
        network[-1].weight.data.zero_()
        network[-1].bias.data.copy_(torch.tensor(values))
    return policy


def sequence(rewards, discounts, alive, valid=None, forbidden=()):
    """One sequence of two agents with three actions. `alive` has one more step than the rest."""
    length = len(rewards)
    ahead = rp.Batch(
        obs=torch.zeros(length + 1, 1, 2, 2),
        state=torch.arange(length + 1.0).view(-1, 1, 1).expand(-1, 1, 3),
        state_in=torch.zeros(length + 1, 1, 2, 64),
        prev_actions=torch.zeros(length + 1, 1, 2, 1),
        agent_ids=torch.arange(2).expand(length + 1, 1, 2),
        alive=torch.tensor(alive, dtype=bool).unsqueeze(1),
        joins=torch.zeros(length + 1, 1, 2, dtype=bool),
        resets=torch.zeros(length + 1, 1, dtype=bool),
        **{MASK: torch.ones(length + 1, 1, 2, 3, dtype=bool)},
    )
    for time, agent, action in forbidden:
        ahead[MASK][time, 0, agent, action] = False
    own = rp.Batch(rewards=rewards, discounts=discounts, valid=valid or [True] * length)
    own = rp.Batch({name: torch.tensor(column).unsqueeze(1) for name, column in own.items()})
    own.update(ahead=ahead, actions=torch.zeros(length, 1, 2, dtype=int), new_rows=torch.arange(1, length + 1)[:, None])
    return rp.Batch(ahead.map(lambda column: column[:-1]), **own)


def three_actions():
    return Timetable(choices=3, with_state=True)


def targets_of(policy, batch):
    return policy.targets(batch, policy.agent_outputs(batch)[1])[:, 0] * policy.reward_scale.scale


@pytest.mark.parametrize(
    ("double_q", "expected"),
    [(True, [1 + 0.5 * (10 + 10), 2 + 0.5 * (10 + 20), 3 + 0.5 * 10, 4]), (False, [41, 42, 23, 4])],
)
def test_targets_obey_masks_and_leave_out_agents_that_have_ended(double_q, expected):
    # With a scale of 2 and two agents, an agent's values are in the reward's own units.
    policy = with_constant_values(built(rp.VDN, three_actions, double_q=double_q), [3, 2, 1], [10, 20, 40])
    policy.reward_scale.scale.fill_(2)
    alive = [[1, 1], [1, 1], [1, 1], [1, 0], [0, 0]]
    batch = sequence([1.0, 2, 3, 4], [0.5, 0.5, 0.5, 0], alive, forbidden=[(2, 1, 0)])
    assert targets_of(policy, batch).tolist() == expected
    errors = torch.tensor(expected) - torch.tensor([6.0, 6, 6, 3])
    output = policy.training_step(batch, 0)
    assert output["loss"].item() == pytest.approx((errors / 2).square().mean().item())
    assert output["q_mean"].item() == 5.25


def test_lambda_returns_stop_at_a_time_limit_a_termination_and_the_sequences_end():
    policy = with_constant_values(built(rp.VDN, three_actions, lambda_=0.25), [1, 0, 0], [8, 0, 0])
    valid = [True, True, False, True, True, False, True]  # the slot after an episode holds its last observation
    batch = sequence([1.0, 2, 99, 3, 4, 99, 5], [0.5, 0.5, 0.5, 0.5, 0, 0.5, 0.5], [[1, 1]] * 8, valid)
    expected = [1 + 0.5 * (0.75 * 8 + 0.25 * 6), 2 + 0.5 * 8, 3 + 0.5 * (0.75 * 8 + 0.25 * 4), 4, 5 + 0.5 * 8]
    assert targets_of(policy, batch)[valid].tolist() == expected


def test_qmix_targets_go_through_the_target_mixer_at_the_next_state():
    policy = with_constant_values(built(rp.QMIX, three_actions, target_update_every=2), [3, 2, 1], [10, 20, 40])
    torch.nn.init.normal_(policy.mixer.first_bias.weight)
    batch, alive = sequence([1.0], [0.5], [[1, 1], [0, 1]]), torch.tensor([[False, True]])
    expected = 1 + 0.5 * policy.target_mixer(torch.tensor([[0.0, 10]]), alive, torch.ones(1, 3))
    torch.testing.assert_close(targets_of(policy, batch), expected)
    for is_copied in (False, True):
        policy.learn_on_batch(batch)
        assert torch.equal(policy.mixer.first_bias.weight, policy.target_mixer.first_bias.weight) == is_copied


def test_a_time_limit_is_valued_from_the_agents_that_it_cut_off():
    class Recording(rp.VDN):
        def training_step(self, batch, batch_idx):
            self.seen |= set(zip(batch["rewards"].tolist(), targets_of_steps(self, batch).tolist(), strict=True))
            return super().training_step(batch, batch_idx)

    def targets_of_steps(policy, batch):
        with_constant_values(policy, [0, 0], [6, 6])
        return policy.targets(batch, policy.agent_outputs(batch)[1]) - batch["rewards"] / policy.reward_scale.scale

    policy = Recording(gamma=0.5, memory=None)
    policy.seen = set()
    fit(policy, lambda: Timetable({"a": [0, 1, 2], "b": [0, 1], "c": [0, 1, 2]}))
    assert {(reward, round(rest, 3)) for reward, rest in policy.seen} == {(3, 3), (30, 2), (200, 2)}


@pytest.mark.slow
def test_qmix_learns_the_values_of_the_two_step_game():
    """The paper's table: a sum cannot hold the payoffs 0, 1, 1 and 8, so only QMIX finds the 8."""
    torch.manual_seed(0)
    policy = rp.QMIX(lr=0.005, memory=None, use_prev_action=False, target_update_every=20, exploration="random")
    fit(policy, "rlpolicy/TwoStep-v0", trainer={"strategy": "traced"}, minibatch_size=64, iteration_steps=1200)
    assert rp.evaluate(policy, "rlpolicy/TwoStep-v0", 1).mean_return == 8
    values = policy(torch.tensor([2, 2]), agent_ids=torch.arange(2))
    joint = torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]])
    steps = rp.Batch(alive=torch.ones(4, 2, dtype=bool), state=torch.full((4,), 2))
    payoffs = policy.reward_scale(policy.mix(values[range(2), joint], steps))
    assert payoffs.tolist() == pytest.approx([0, 1, 1, 8], abs=0.3)
