import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rlpolicy as rp
from rlpolicy.policy.mapping import PolicyGroup
from tests.games import Nim, Squad, Timetable, gather, take_one, transitions
from tests.toys import History, fit

DIES_JOINS_SKIPS = {"dies": [0, 1], "late": [2, 3], "skips": [0, 3]}
CROWD = {"host": [0, 5]} | {f"a{index}": [1 + index % 4, 2 + index % 4] for index in range(9)}


def test_agents_that_die_join_late_and_skip_turns():
    rollouts, [stats] = gather(Timetable, 4, turns=DIES_JOINS_SKIPS)
    assert transitions(rollouts, 0) == [(0, 1, 1, False, False), (1, 10, 2, True, False)]
    assert transitions(rollouts, 1) == [(2, 100, 3, False, False), (3, 1000, 4, False, True)]
    assert transitions(rollouts, 2) == [(0, 111, 3, False, False), (3, 1000, 4, False, True)]
    assert (stats.env_steps, stats.agent_steps, stats.returns, stats.lengths) == (4, 6, [2222], [4])
    assert stats.series == {
        "agents/dies/return_mean": [11],
        "agents/late/return_mean": [1100],
        "agents/skips/return_mean": [1111],
    }


@pytest.mark.slow
@given(st.lists(st.sets(st.integers(1, 5), max_size=4), min_size=2, max_size=4), st.integers(1, 7), st.booleans())
def test_no_transition_is_lost_or_changed_wherever_rollouts_are_cut(others, steps, separate):
    turns = {f"a{index}": sorted(own) or [0] for index, own in enumerate(others)} | {"host": [0, 6]}
    policy = rp.MultiAgent(dict.fromkeys(turns, "PPO")) if separate else None
    rollouts, _ = gather(Timetable, steps, policy, rollouts=14, num_envs=2, turns=turns)
    for index, (agent, own) in enumerate(turns.items()):
        episode = [
            (now, sum(10**t for t in range(now, then)), then, then == own[-1] + 1 < 7, then == 7)
            for now, then in itertools.pairwise([*own, own[-1] + 1])
        ]
        assert transitions(rollouts, *((1, agent) if separate else (len(turns) + index,))) == episode * 2 * steps


def test_returns_pass_over_skipped_turns_and_stop_at_a_death():
    policy = rp.PPO(gamma=0.5, lambda_=1, normalize_rewards=False)
    [rollout], _ = gather(Timetable, 4, policy, turns=DIES_JOINS_SKIPS)
    with policy.acting():
        policy.critic[-1].weight.zero_()
        policy.critic[-1].bias.fill_(8)
        result = policy.postprocess_rollout(rollout[""])
    assert result["valid"].T.tolist() == [[False, False, True, True]] * 3
    assert result["value_targets"][2:].T.tolist() == [[6, 10], [602, 1004], [613, 1004]]


def test_a_turn_collects_what_is_paid_until_the_next_and_the_loser_gets_the_final_reward():
    players = rp.MultiAgent({"first": take_one, "second": take_one})
    [rollout], [stats] = gather(Nim, 3, rp.MultiAgent({"x": "PPO"}), stones=1)
    assert rollout["x"]["valid"].sum(0).tolist() == [3, 0]  # the loser never moved, yet its return counts
    assert stats.series["agents/second/return_mean"] == [-1, -1, -1]

    players.take_spaces_of = lambda data: None  # nobody learns here
    rollouts, all_stats = gather(Nim, 1, players, rollouts=4, stones=4, tip=0.25)
    seen = {
        name: [
            (
                int(b["obs"]["observation"]),
                float(b["rewards"]),
                int(b["new_obs"]["observation"]),
                bool(b["terminateds"]),
            )
            for b in (rollout[name] for rollout in rollouts)
            if b["valid"]
        ]
        for name in ("first", "second")
    }
    assert seen == {
        "first": [(4, 0.25, 2, False), (2, -0.75, 0, True)],
        "second": [(3, 0.25, 1, False), (1, 1, 0, True)],
    }
    assert all_stats[-1].series["policies/second/return_mean"] == [1.5]  # with the tip from before its first move
    assert (all_stats[-1].returns, all_stats[-1].lengths) == ([1.0], [4])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"memory": "lstm", "max_seq_len": 3, "use_prev_action": True, "use_prev_reward": True},
        {"memory": "gru", "max_seq_len": 4, "frame_stack": 2},
    ],
)
@pytest.mark.parametrize(
    ("env", "kwargs"),
    [(Nim, {"stones": 9, "tip": 1}), (Timetable, {"turns": DIES_JOINS_SKIPS}), (Timetable, {"turns": CROWD})],
)
def test_minibatches_hold_each_move_once_and_replay_its_probability(options, env, kwargs):
    policy, data = rp.PPO(**options), rp.RolloutDataModule(env, 3, env_kwargs=kwargs)
    policy.take_spaces_of(data)
    torch.nn.init.normal_(policy.actor[-1].weight)
    rollouts, _ = gather(env, 7, policy, rollouts=3, num_envs=3, **kwargs)
    for rollout in rollouts:
        with policy.acting():
            rows = policy.postprocess_rollout(rollout[""])
        group, turn_based = PolicyGroup("", policy, data.agent_spaces().agents), data.agent_spaces().turn_based
        sampler, seen = data._deal(2, 1, turn_based, group, rows), []
        for batch in map(sampler.minibatch, range(2)):
            logp, valid = policy.action_distribution(batch).logp(batch["actions"]), batch["valid"]
            torch.testing.assert_close(logp[valid], batch["action_logp"][valid])
            seen += batch["advantages"][valid].tolist()
        assert sorted(seen) == sorted(rows["advantages"][rollout[""]["valid"]].tolist())


def test_state_moves_only_on_an_agents_own_turns():
    policy = rp.PPO(memory="gru", use_prev_reward=True, use_prev_action=True)
    [rollout], _ = gather(Timetable, 8, policy, turns=DIES_JOINS_SKIPS)
    own, state = rollout[""].map(lambda column: column[4:, 2]), None
    assert own["prev_rewards"].tolist() == [0, 111, 0, 111]
    for row in range(4):
        state = None if row == 2 else state
        previous = own["actions"][row - 1].item() if row % 2 else None
        _, state, _ = policy.compute_single_action(own["obs"][row].numpy(), state, previous, own["prev_rewards"][row])
        assert state[0] == pytest.approx(own["new_state_in"][row].numpy(), abs=1e-6)


def test_an_absent_agent_adds_nothing_to_the_loss():
    policy = rp.PPO(entropy_coeff=0.1)
    [rollout], _ = gather(Timetable, 4, policy, turns=DIES_JOINS_SKIPS)
    with policy.acting():
        rows = policy.postprocess_rollout(rollout[""]).map(lambda column: column.flatten(0, 1))
    whole, present = (policy.compute_gradients(b)[0] for b in (rows, rows.map(lambda x: x[rows["valid"]])))
    torch.testing.assert_close(whole, present)


@pytest.mark.parametrize(("agents", "num_envs"), [(2, 1), (7, 5)])
def test_one_forward_pass_for_each_policy_and_step(agents, num_envs):
    policy = rp.MultiAgent({"chief": "PPO", "crew": "PPO"}, {"agent_0": "chief", "*": "crew"})
    policy.take_spaces_of(rp.RolloutDataModule(Squad, env_kwargs={"agents": agents}))
    calls = {name: [] for name in policy.policies}
    for name, member in policy.policies.items():
        member.actor.register_forward_hook(lambda _, inputs, output, name=name: calls[name].append(len(output)))
    gather(Squad, 6, policy, num_envs=num_envs, agents=agents)
    assert calls == {"chief": [num_envs] * 6, "crew": [num_envs * (agents - 1)] * 6}
    policy.compute_actions({f"agent_{index}": 0 for index in range(agents)})
    assert (calls["chief"][6:], calls["crew"][6:]) == ([1], [agents - 1])


def test_postprocessing_sees_the_other_agents_pieces_of_the_same_episode():
    seen = []

    class Watcher(rp.PPO):
        def postprocess_trajectory(self, batch, other_agent_batches=None, episode=None):
            others = {agent: (b["t"].tolist(), b["rewards"].tolist()) for agent, b in other_agent_batches.items()}
            seen.append((episode.env_index, episode.agent, episode.is_done, batch["t"].tolist(), others))
            return super().postprocess_trajectory(batch)

    policy = rp.MultiAgent({"dies": Watcher(), "late": "random", "skips": take_one})
    fit(policy, Timetable, rollout_steps=5, env_kwargs={"turns": DIES_JOINS_SKIPS})
    whole = {"late": ([2, 3], [100, 1000]), "skips": ([0, 3], [111, 1000])}
    assert seen == [
        row for env in (0, 1) for row in [(env, "dies", True, [0, 1], whole), (env, "dies", False, [0], {})]
    ]


@pytest.mark.parametrize("with_state", [True, False])
def test_a_team_sees_the_state_and_the_joint_actions(with_state):
    [rollout], _ = gather(Timetable, 4, rp.COMA(), turns=DIES_JOINS_SKIPS, choices=5, with_state=with_state)
    batch = rollout[""].map(lambda column: column[2:])
    (a0, b2, c0), (a1, b3, c3) = batch["actions"].tolist()
    own = batch.map(lambda column: column[:, 2])
    assert own["joint_actions"][..., 0].tolist() == [[a0, -1, c0], [-1, b3, c3]]
    assert own["prev_joint_actions"][..., 0].tolist() == [[-1, -1, -1], [a1, b2, c0]]
    assert own["new_prev_joint_actions"][..., 0].tolist() == [[a1, b2, c0], [a1, b3, c3]]
    assert own["agent_ids"].tolist() == [2, 2]
    if with_state:
        assert (own["state"][:, 0].tolist(), own["new_state"][:, 0].tolist()) == ([0, 3], [3, 4])
    else:  # every agent's latest observation, and zeros before its first
        assert torch.cat(own["state"], 1).tolist() == [[0, 0, 0, 0, 0, 2], [2, 0, 3, 1, 3, 2]]
        assert torch.cat(own["new_state"], 1)[1].tolist() == [2, 0, 4, 1, 4, 2]


def test_logs_count_environment_and_agent_steps_and_each_agent():
    history = History()
    policy = rp.MultiAgent({"me": "PPO", "bot": "random"}, {"late": "bot", "*": "me"})
    fit(policy, Timetable, 2, {"callbacks": [history]}, rollout_steps=8, env_kwargs={"turns": DIES_JOINS_SKIPS})
    expected = {
        "counters/env_steps_sampled": 32,
        "counters/agent_steps_sampled": 48,
        "counters/agent_steps_trained": 32,
        "counters/episodes": 8,
        "episode/return_mean": 2222,
        "agents/dies/return_mean": 11,
        "policies/me/return_mean": 561,
        "policies/bot/return_mean": 1100,
        "train/me/lr": 3e-4,
        "train/me/updated_actor": 1,
    }
    assert {name: history.rows[-1][name] for name in expected} == expected
    assert history.rows[-1]["train/loss"] == pytest.approx(history.rows[-1]["train/me/loss"])


def broken(change):
    class Broken(Squad):
        def step(self, actions):
            result = list(super().step(actions))
            return change(result) or result

    return Broken


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda r: r[1].update(agent_1=np.nan), "step 1: the reward .* of environment 0, agent agent_1 is nan"),
        (lambda r: r[1].update(agent_1=[1, 2]), "agent agent_1 must be one number"),
        (lambda r: r[1].update(ghost=1), "'ghost', which is not in its possible_agents"),
        (lambda r: r[0].update(agent_2=9), "of environment 0, agent agent_2 is 9, outside Discrete"),
        (lambda r: r[0].update(agent_2=[1, 1]), "in environment 0, agent agent_2, the observation .* has shape"),
        (lambda r: r[4].update(agent_1={"action_mask": [0] * 4}), "environment 0, agent agent_1 allows nothing"),
        (lambda r: r[4].update(agent_1={}), "agent agent_1 has no action mask"),
        (lambda r: r[:4], r"step\(\) must return \(observations, rewards"),
    ],
)
def test_a_faulty_environment_is_named_with_the_agent(change, message):
    with pytest.raises(rp.RLPolicyError, match=message):
        gather(broken(change), 2, masked=True)


@pytest.mark.parametrize("says_all", [False, True])
def test_an_episode_ends_even_if_the_environment_keeps_its_agents_listed(says_all):
    class Untidy(Timetable):
        def step(self, actions):
            observations, rewards, terminations, truncations, infos = super().step(actions)
            self.agents = self.possible_agents
            if says_all and self.time == self.length:
                truncations = {"__all__": True}
            return observations, rewards, terminations, truncations, infos

    rollouts, [stats] = gather(Untidy, 6, turns={"a": [0], "b": [0, 1, 2]})
    assert stats.lengths == [3, 3]
    assert transitions(rollouts, 1)[2] == (2, 100, 3, False, True)


def test_a_state_that_is_no_method_or_fails_at_the_end():
    gather("rps_v2", 2, policy := rp.COMA())
    assert len(policy.state_space) == 2

    class Listed(Timetable):
        def state(self):
            return np.concatenate([self.buffers[agent] for agent in self.agents])

    with pytest.raises(rp.EnvError, match=r"state\(\) must also work after an episode's last step"):
        gather(Listed, 3, rp.MAPPO())
