import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rlpolicy as rp
from rlpolicy.cli.main import main
from tests.logs import Chain, drawing_from, numbered, played, tabular, train, write
from tests.toys import History, Masked, fit

BEHAVIOUR, TARGET = np.array([[0.6, 0.4], [0.5, 0.5], [0.6, 0.4]]), np.array([[0.2, 0.8], [0.3, 0.7], [0.1, 0.9]])
SAMPLING = ["importance_sampling", "weighted_importance_sampling"]


@pytest.fixture(scope="module")
def rows():
    return played(Chain, 4000, drawing_from(BEHAVIOUR))


@pytest.mark.slow
def test_every_estimator_finds_the_exact_value_and_nothing_changes(rows):
    policy, path, state = tabular(TARGET), write(rows), torch.get_rng_state()
    result, truth = rp.estimate(policy, path, fit_updates=900), Chain.value(TARGET, 0.9)
    assert truth > Chain.value(BEHAVIOUR, 0.9) + 1.5  # so the behaviour's own value would not pass
    assert len(result) == 4
    for estimate in result.values():
        assert estimate.v_behavior == pytest.approx(Chain.value(BEHAVIOUR, 0.9), abs=0.1)
        assert estimate.v_target == pytest.approx(truth, rel=0.06)
        assert estimate.v_delta == pytest.approx(estimate.v_target - estimate.v_behavior)
    robust, plain = result["doubly_robust"], result["importance_sampling"]
    assert robust.ci_low < truth < robust.ci_high
    assert robust.v_target_std < plain.v_target_std / 2
    assert torch.equal(state, torch.get_rng_state())


def test_the_intervals_cover_the_truth_about_as_often_as_they_say(rows):
    truth, policy, covered = Chain.value(TARGET, 0.9), tabular(TARGET), []
    for part in range(40):
        result = rp.estimate(policy, write([row for row in rows if row["eps_id"] % 40 == part]), SAMPLING)
        covered.append([one.ci_low is not None and one.ci_low < truth < one.ci_high for one in result.values()])
    assert (np.mean(covered, 0) >= 0.8).all()


def test_the_behaviour_itself_gets_exactly_its_own_value(rows):
    for estimate in rp.estimate(tabular(BEHAVIOUR), write(rows), SAMPLING).values():
        assert (estimate.v_target, estimate.v_delta) == (estimate.v_behavior, 0)
        assert estimate.effective_sample_size == 4000


def test_a_greedy_target_and_a_q_function_with_its_exploration(rows):
    path, best = write(rows), np.array([[0.0, 1]] * 3)
    greedy = rp.estimate(tabular(TARGET), path, SAMPLING[1:], greedy=True)[SAMPLING[1]]
    assert greedy.ci_low < Chain.value(best, 0.9) < greedy.ci_high
    known = {"observation_space": Chain.observation_space, "action_space": Chain.action_space}
    dqn = rp.DQN(0.9, hidden_sizes=[], dueling=False, exploration={"epsilon": 0.4}, **known)
    dqn.actor[0].bias.detach()[1] = 100
    same = rp.estimate(tabular(np.array([[0.2, 0.8]] * 3)), path, SAMPLING)
    assert rp.estimate(dqn, path, SAMPLING)[SAMPLING[0]].v_target == pytest.approx(same[SAMPLING[0]].v_target)


@pytest.mark.slow
def test_without_probabilities_only_the_direct_method_answers(rows):
    path = write(rows, without=["action_prob"])
    result = rp.estimate(tabular(TARGET), path, fit_updates=900)
    assert (list(result), result["direct_method"].ci_low) == (["direct_method"], None)
    assert result["direct_method"].v_target == pytest.approx(Chain.value(TARGET, 0.9), rel=0.06)
    assert "no behaviour probabilities" in " ".join(result.notes)
    with pytest.raises(rp.DataError, match=r"doubly_robust cannot be used.*no behaviour probabilities"):
        rp.estimate(tabular(TARGET), path, ["doubly_robust"])


class Dial(gym.Env):
    """One step, which pays the action."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Box(-10, 30, (1,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), action[0], True, False, {}


def test_a_density_in_the_environments_units_is_converted():
    def normal(obs, generator):
        z = generator.normal()
        return np.array([10 + 4 * z]), np.exp(-z * z / 2) / (4 * np.sqrt(2 * np.pi))

    known = {"observation_space": Dial.observation_space, "action_space": Dial.action_space}
    policy = rp.BC(hidden_sizes=[], log_std_init=np.log(3 / 20), **known)
    policy.actor[0].mean.bias.detach().fill_(2 / 20)  # a mean of 12, and a deviation of 3
    rows = played(Dial, 3000, normal)
    result = rp.estimate(policy, write(rows), fit_updates=300)
    assert [estimate.v_target for estimate in result.values()] == pytest.approx([12] * 4, abs=0.4)
    assert not any("ratios average" in note for note in result.notes)
    wrong = write([row | {"action_prob": row["action_prob"] * 20} for row in rows])
    assert "ratios average 0.0" in " ".join(rp.estimate(policy, wrong, SAMPLING).notes)


def test_a_policy_with_memory_is_scored_with_the_state_that_it_had():
    policy = rp.BC(memory="lstm", use_prev_action=True, use_prev_reward=True, frame_stack=2)
    policy.set_spaces(spaces.Box(-9, 9, (4,)), spaces.Discrete(2))
    for weight in policy.parameters():
        weight.detach().normal_(0, 0.3)
    env, rows = gym.make("CartPole-v1"), []
    for episode in range(5):
        (obs, _), state, reward, ended = env.reset(seed=episode), None, 0.0, False
        while not ended:
            action, state, extras = policy.compute_single_action(obs, state, prev_reward=reward)
            rows.append({"eps_id": episode, "obs": obs.tolist(), "actions": int(action), "rewards": 1.0})
            obs, reward, ended, _, _ = env.step(action)
            rows[-1] |= {"terminateds": ended, "action_logp": float(extras["action_logp"])}
    assert rp.estimate(policy, write(rows), SAMPLING)[SAMPLING[0]].v_delta == pytest.approx(0, abs=1e-3)


def test_estimates_during_training_and_on_the_command_line(rows, capsys):
    path, history = write(rows[:3000]), History()
    callbacks = [rp.OffPolicyEstimation(20, fit_updates=30), history]
    trainer = train(rp.BC(), path, 40, {"callbacks": callbacks}, iteration_updates=20, validation_share=0.5)
    assert len(set(history.column("off_policy_estimation/doubly_robust/v_target"))) == 2
    trainer.save_checkpoint("bc.ckpt")
    command = ["estimate", "--ckpt_path", "bc.ckpt", "--path", path, "--fit_updates", "30", "--gamma", "0.5"]
    capsys.readouterr()
    assert main([*command, "--json"]) == 0
    expected = rp.estimate(rp.load("bc.ckpt"), path, gamma=0.5, fit_updates=30)
    assert json.loads(capsys.readouterr().out) == expected.as_dict()
    assert main(command) == 0
    assert f"{expected['doubly_robust'].v_target:.5g}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("cls", "exploration", "env"),
    [
        (rp.PPO, "stochastic", "Pendulum-v1"),
        (rp.SAC, "stochastic", "Pendulum-v1"),
        (rp.SAC, "gaussian_noise", "Pendulum-v1"),
        (rp.TD3, "gaussian_noise", "Pendulum-v1"),
        (rp.BC, {"type": "epsilon_greedy", "epsilon": 0.5}, Masked),
    ],
)
def test_a_policy_gets_the_value_of_its_own_recording(cls, exploration, env):
    data = rp.RolloutDataModule(env)
    policy = cls(exploration=exploration, observation_space=data.observation_space, action_space=data.action_space)
    rp.record(policy, env, "logs", 3, seed=0)
    result = rp.estimate(policy, "logs", SAMPLING[:1])[SAMPLING[0]]
    assert result.v_target == pytest.approx(result.v_behavior, rel=1e-3)


def stopping(episodes=3000):
    """Each step pays 1, and action 0 ends the episode; at most 6 steps. Actions are drawn evenly."""
    generator, rows = np.random.default_rng(0), []
    for episode, length in enumerate(generator.geometric(0.5, episodes)):
        for t in range(min(length, 6)):
            step = {"eps_id": episode, "t": t, "obs": 0, "actions": int(t + 1 < length), "rewards": 1.0}
            rows.append(step | {"terminateds": t + 1 == min(length, 6), "action_prob": 0.5})
    return rows


GOING_ON, ITS_VALUE = np.array([[0.3, 0.7]] * 3), sum(0.7**t for t in range(6))


def test_the_weighted_estimate_sees_how_long_episodes_are():
    found = rp.estimate(tabular(GOING_ON, 1), write(stopping()), SAMPLING)[SAMPLING[1]]
    assert found.v_behavior + 0.5 < found.ci_low < ITS_VALUE < found.ci_high < found.ci_low + 0.4


@pytest.mark.parametrize("how", ["skipped rows", "gaps", "gaps without ids"])
def test_pieces_do_not_count_as_episodes_and_long_episodes_are_not_lost(how):
    rows = stopping(12_000)
    lost = np.random.default_rng(1).random(len(rows)) < 0.15
    rows = [
        row | {"action_prob": None} if gone else row
        for row, gone in zip(rows, lost, strict=True)
        if how == "skipped rows" or not gone
    ]
    path = write(rows, without=["eps_id"] * (how == "gaps without ids"))
    methods = None if how == "skipped rows" else SAMPLING
    result = rp.estimate(tabular(GOING_ON, 1), path, methods, skip_bad_rows=True, fit_updates=150)
    for found in result.values():
        assert (found.v_behavior, found.v_target) == pytest.approx((2 - 0.5**5, ITS_VALUE), rel=0.05)
        assert found.ci_low is None  # so many are cut that they might be unlike the others
    assert any(note.startswith("Skipped") for note in result.notes) == (how == "skipped rows")


def test_a_log_that_starts_and_stops_within_episodes_is_valued_by_the_whole_ones():
    rows = [row | {"t": index % 4 + 1, "obs": 0, "rewards": 1.0} for index, row in enumerate(numbered([4] * 9))]
    path = write([row | {"action_prob": 0.5} for row in rows[2:-1]], without=["new_obs"])
    result = rp.estimate(tabular(np.full((3, 2), 0.5), 1), path, SAMPLING)
    assert (result.episodes, result[SAMPLING[0]].v_target, result[SAMPLING[0]].ci_low) == (7, 4, 4)


@pytest.mark.parametrize("terminated", [[], [0]])
def test_episodes_that_stop_without_a_flag_need_the_users_word(terminated):
    rows = [row | {"obs": 0, "rewards": 1.0, "action_prob": 0.5} for row in numbered([2, 4, 4, 4], terminated)]
    policy, path = tabular(np.full((3, 2), 0.5), 1), write(rows, without=["new_obs", "truncateds"])
    with pytest.raises(rp.DataError, match='dones="truncated"'):
        rp.estimate(policy, path, SAMPLING)
    assert rp.estimate(policy, path, SAMPLING, dones="truncated")[SAMPLING[0]].v_target == 3.5


def test_there_is_no_interval_where_the_longest_of_a_few_episodes_is_cut():
    for last, has_interval in ((2, True), (9, False)):
        rows = [row | {"obs": 0, "action_prob": 0.5} for row in numbered([2, 3, 4] * 3 + [last])[:-1]]
        result = rp.estimate(tabular(np.full((3, 2), 0.5)), write(rows, without=["new_obs"]), SAMPLING)
        assert (result[SAMPLING[0]].ci_low is not None) == has_interval


def test_a_few_effective_episodes_give_no_interval():
    result = rp.estimate(tabular(np.array([[0.001, 0.999]] * 3)), write(stopping(100)), SAMPLING)
    assert [one.ci_low for one in result.values()] == [None, None]
    assert "effective sample size is" in " ".join(result.notes)


def test_a_q_function_from_recorded_data_explores_as_at_the_end_of_its_schedule(rows):
    path, known = write(rows[:300]), {"observation_space": Chain.observation_space, "action_space": Chain.action_space}
    with pytest.raises(rp.ConfigError, match="epsilon is still 1"):
        rp.estimate(rp.DQN(hidden_sizes=[4], **known), path)
    train(rp.DQN(hidden_sizes=[4], **known), path, 1).save_checkpoint("dqn.ckpt")
    rp.record(rp.load("dqn.ckpt"), Chain, "logs", 20, seed=0)
    chances = rp.read_episodes("logs").groups[""].columns["action_prob"]
    assert chances.max() == pytest.approx(0.975)
    assert rp.estimate(rp.load("dqn.ckpt"), "logs", SAMPLING)[SAMPLING[0]].v_delta == 0


def test_an_estimate_waits_for_no_other_rank(rows, monkeypatch):
    path = write([row | {"obs": [float(row["obs"])]} for row in rows[:50]], without=["new_obs"])
    policy = rp.BC(observation_space=spaces.Box(0, 2, (1,)), action_space=Chain.action_space)
    alone = rp.estimate(policy, path, fit_updates=1)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)  # with no group, any exchange raises
    assert rp.estimate(policy, path, fit_updates=1) == alone


def test_a_policy_with_masks_needs_them_in_the_data():
    rp.record("random", "CartPole-v1", "logs", 2, seed=0)
    policy = rp.BC(observation_space=spaces.Box(-9, 9, (4,)), action_space=spaces.Discrete(2))
    policy.limited_by = "mask"
    with pytest.raises(rp.DataError, match="trained with action masks, but the data has none"):
        rp.estimate(policy, "logs")


def test_the_command_reads_the_data_as_the_run_did(rows, capsys):
    path = write([row | {"profit": 100.0} for row in rows[:50]])
    train(rp.BC(), path, 1, schema={"rewards": "profit"}).save_checkpoint("bc.ckpt")
    found = []
    for flags in ([], ["--schema", "{}"]):
        capsys.readouterr()
        assert (
            main(
                [
                    "estimate",
                    "--ckpt_path",
                    "bc.ckpt",
                    "--path",
                    path,
                    "--json",
                    "--gamma",
                    "0",
                    "--methods",
                    SAMPLING[0],
                    *flags,
                ]
            )
            == 0
        )
        found.append(json.loads(capsys.readouterr().out)[SAMPLING[0]]["v_behavior"])
    assert found[0] == 100 > 3 > found[1]


def test_the_command_asks_before_it_leaves_out_the_runs_prelearner(capsys):
    fit(rp.BC(), "CartPole-v1", prelearner=rp.PreLearner).save_checkpoint("a.ckpt")
    command = f"estimate --ckpt_path a.ckpt --path {next(Path().glob('*.parquet'))} --fit_updates 1"
    assert (main(command.split()), main(f"{command} --without_prelearner".split())) == (2, 0)
    assert "add --without_prelearner" in capsys.readouterr().err
