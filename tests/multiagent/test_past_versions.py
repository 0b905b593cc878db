from collections import Counter

import pytest
import torch

import rlpolicy as rp
from rlpolicy.policy.pool import VersionPool
from tests.envs.resuming import MAPPING, MEMORY, assert_same_bits, run
from tests.games import Nim
from tests.multiagent.rounds import CARDS, Rounds
from tests.simulators import Vmas
from tests.toys import SILENT, fit

BOTH_SIDES = [{"a": "me", "b": "old"}, {"a": "old", "b": "me"}]


class OwnSampler(rp.PPO):
    samples_by_itself = True

    def sample_actions(self, batch, explore):
        return self.actor(self.encoder(batch["obs"])).argmax(1), torch.zeros(len(batch["obs"]))


class Climb(rp.Callback):
    """Has the learner, and so its version `n`, take action `n` in iteration `n`."""

    def __init__(self):
        self.episodes = []

    def on_train_epoch_start(self, trainer, team):
        team.policies["me"].actor[-1].bias.data.copy_(50 * torch.eye(CARDS.n)[team.counters.iterations])

    def on_episode_end(self, trainer, team, episode):
        self.episodes.append((team.counters.iterations, episode))


@pytest.mark.parametrize(
    ("learner", "data"),
    [
        (rp.PPO, {}),
        (lambda: rp.PPO(activation="silu", frame_stack=2, **MEMORY), {}),
        (OwnSampler, {}),
        pytest.param(rp.PPO, {"vectorization": "runners", "num_workers": 2}, marks=pytest.mark.slow),
    ],
)
def test_one_version_plays_a_whole_episode_even_if_it_is_replaced(learner, data):
    torch.manual_seed(0)
    team, climb = rp.MultiAgent({"me": learner(), "old": rp.PastVersions("me", 2, 1)}, BOTH_SIDES), Climb()
    fit(team, Rounds, 6, {"callbacks": [climb]}, num_envs=12, rollout_steps=2, epochs=1, **data)
    for _, episode in climb.episodes:
        assert episode.info[episode.agents_of(["old"])[0]]["cards"] == [episode.versions["old"]] * 3
    drawn = {(iteration, episode.versions["old"]) for iteration, episode in climb.episodes}
    assert drawn == {(1, 0), (2, 0), (2, 1), (4, 2), (4, 3), (5, 3), (5, 4)}
    assert team.policy_of("a") is team.policies["me"]
    assert team.policies["old"].newest.compute_single_action(0)[0] == 5


def test_the_games_of_training_set_the_odds():
    team, climb = (
        rp.MultiAgent({"me": "PPO", "old": {"past": "me", "every": 1, "sampling": "pfsp"}}, BOTH_SIDES),
        Climb(),
    )
    fit(team, Rounds, 2, {"callbacks": [climb]}, num_envs=8, rollout_steps=3, epochs=1).save_checkpoint("a.ckpt")
    won = sum(episode.versions["old"] == 0 for iteration, episode in climb.episodes if iteration == 1)
    # Version 0 first drew 8 games, which now count half, and then lost the others. Version 1 has only drawn.
    expected = [(1 - (2 + won + 1) / (4 + won + 2)) ** 2, 0.25]
    for own in (team, rp.load("a.ckpt")):
        assert own.policies["old"].present_versions().weights.tolist() == pytest.approx(expected)


@pytest.mark.parametrize(("sampling", "shares"), [("uniform", [1 / 3] * 3), ("pfsp", [1 / 107, 25 / 107, 81 / 107])])
def test_versions_are_drawn_by_their_odds(sampling, shares):
    past, source = rp.PastVersions("me", 3, 1, sampling), rp.PPO(observation_space=CARDS, action_space=CARDS)
    past.bind(source)
    for iteration in range(4):
        source.actor[-1].bias.data += 1
        past.begin_iteration(source, iteration)
    past.count_games([(0, 1), (1, 1), (2, 0.5), (3, 0)] * 8)  # win rates of 0.9, 0.5 and 0.1; version 0 has left
    pool = VersionPool(past.present_versions, None)
    pool.assign(list(range(20_000)), torch.Generator().manual_seed(0))
    counts = Counter(pool.drawn.values())
    assert [counts[number] / 20_000 for number in (1, 2, 3)] == pytest.approx(shares, abs=0.008)


def test_the_warm_up_of_replay_adds_no_version():
    team = rp.MultiAgent({"me": "DQN", "old": rp.PastVersions("me", 9, 1)}, BOTH_SIDES)
    data = rp.ReplayDataModule(Rounds, minibatch_size=4, warmup_steps=6, iteration_steps=6, buffer_size=200)
    rp.Trainer(max_epochs=2, strategy="stock", **SILENT).fit(team, datamodule=data)
    assert team.policies["old"].numbers() == range(2)


def test_in_a_tensor_simulator_too_a_version_plays_a_whole_episode():
    class Lean(rp.Callback):
        moves, versions = [], []

        def on_train_epoch_start(self, trainer, team):
            head = team.policies["me"].actor[-1]
            head.mean.weight.data.zero_(), head.mean.bias.data.fill_(team.counters.iterations / 10)

        def on_rollout_end(self, trainer, team, rollout):
            self.moves.append(rollout.batches["old"])
            self.versions += [(episode.env_index, episode.versions["old"]) for episode in rollout.episodes]

    torch.manual_seed(0)
    team = rp.MultiAgent({"me": "PPO", "old": rp.PastVersions("me", 9, 1)}, {"right": "me", "left": "old"})
    fit(team, Vmas, 6, {"callbacks": [Lean()]}, num_envs=4, rollout_steps=4, epochs=1)
    steps = {name: torch.cat([batch[name] for batch in Lean.moves]) for name in Lean.moves[0]}
    numbers, ends = (steps["action_dist_inputs"][..., 0] * 10).round(), steps["terminateds"] | steps["truncateds"]
    assert (numbers[1:] == numbers[:-1])[~ends[:-1]].all()
    ended = [(env, numbers[time, env].item()) for time, env in ends.nonzero().tolist()]
    assert len({number for _, number in Lean.versions}) > 2
    assert Lean.versions[-6:] == ended[-6:]


def pfsp():
    return rp.MultiAgent({"me": rp.PPO(lr=0.01, **MEMORY), "old": rp.PastVersions("me", 2, 1, "pfsp")}, MAPPING)


@pytest.mark.slow
def test_pfsp_resumes_exactly_and_a_checkpoint_without_draws_or_results_goes_on(capsys):
    case = (pfsp, Nim, {"env_kwargs": {"stones": 9}})
    unbroken, resumed = run(case), run(case, "3.ckpt")
    assert_same_bits(unbroken, resumed)
    assert len({repr(each[3].lightning_module.policies["old"].results()) for each in (unbroken, resumed)}) == 1

    checkpoint = torch.load("3.ckpt")
    del checkpoint["rlpolicy"]["past_results"]
    for rank in checkpoint["RolloutDataModule"]["progress"]["ranks"]:
        assert rank["episodes"]["parts"]["1:old/actor"].pop("versions")
    torch.save(checkpoint, "old.ckpt")
    assert run(case, "old.ckpt")[3].lightning_module.policies["old"].games.sum() > 0
    assert "New episodes" not in capsys.readouterr().out


@pytest.mark.parametrize("results", [[[1], [1]], [[2, 0], [1, 0]], [[0, 0], [float("nan"), 0]], "many", None])
def test_damaged_results_are_refused(results):
    with pytest.raises(rp.CheckpointError, match="results against past versions"):
        rp.PastVersions("me", 2).load_results(results)
