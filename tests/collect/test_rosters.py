"""Rows follow the agents that are alive, and a mapping function may choose anew in each episode."""

import itertools
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rlpolicy as rp
from tests.envs.crowds import Shifts
from tests.envs.observing import RolloutLog
from tests.envs.resuming import MEMORY, SMALL, assert_same_bits, run
from tests.games import Squad, Timetable, Unlike, gather
from tests.toys import fit

RUNNERS = {"vectorization": "runners", "num_workers": 1}


def steps_by_agent(rollouts, agents, env, num_envs):
    found = {}
    for batch in (rollout[""] for rollout in rollouts):
        own = batch.map(lambda column: column.unflatten(1, (num_envs, -1))[:, env])
        own = own.map(lambda column, valid=own["valid"]: column[valid])
        assert own["obs"][:, 1].tolist() == own["new_obs"][:, 1].tolist() == own["agent_index"].tolist()
        columns = own["eps_id"], own["obs"][:, 0], own["rewards"], own["new_obs"][:, 0], own["terminateds"]
        for index, *step in zip(own["agent_index"].tolist(), *(column.tolist() for column in columns), strict=True):
            found.setdefault(agents[index], []).append(tuple(step))
    return {agent: sorted(steps) for agent, steps in found.items()}


@settings(max_examples=15)
@given(st.lists(st.sets(st.integers(1, 5), max_size=3), min_size=8, max_size=12), st.integers(1, 7))
def test_agents_that_share_rows_keep_their_own_transitions(others, steps):
    turns = {f"a{index}": sorted(own) or [0] for index, own in enumerate(others)} | {"host": [0, 6]}
    rollouts, _ = gather(Timetable, steps, rollouts=7, num_envs=2, turns=turns)
    expected = {
        agent: [
            (episode, now, sum(10**t for t in range(now, then)), then, then == own[-1] + 1 < 7)
            for episode in range(steps)
            for now, then in itertools.pairwise([*own, own[-1] + 1])
        ]
        for agent, own in turns.items()
    }
    assert [steps_by_agent(rollouts, list(turns), env, 2) for env in (0, 1)] == [expected] * 2


def test_one_agent_at_a_time_takes_one_row_whatever_the_roster():
    shifts = {f"job_{n}": [n, n] for n in range(30)}
    [rollout], _ = gather(Shifts, 32, rp.PPO(memory="gru"), num_envs=2, shifts=shifts)
    assert rollout[""]["valid"].tolist() == [[True, True]] * 32
    assert not rollout[""]["state_in"].any()  # none inherits the memory of the one before


def test_a_memory_goes_on_when_rows_are_added():
    rollouts, _ = gather(Shifts, 45, rp.PPO(**MEMORY), num_envs=2)
    batch = rollouts[0][""]
    assert batch["valid"].shape == (45, 32)
    for row in range(32):
        own = batch.map(lambda column, row=row: column[:, row][batch["valid"][:, row]])
        ended = (own["terminateds"] | own["truncateds"])[:-1, None]
        assert torch.equal(own["state_in"][1:], own["new_state_in"][:-1] * ~ended)


def test_postprocessing_knows_whose_piece_a_shared_row_holds():
    seen = []

    class Watcher(rp.PPO):
        def postprocess_trajectory(self, batch, other_agent_batches=None, episode=None):
            others = {agent: own["t"].tolist() for agent, own in other_agent_batches.items()}
            seen.append((episode.env_index, episode.agent, others | {episode.agent: batch["t"].tolist()}))
            return super().postprocess_trajectory(batch)

    turns = {f"job_{n}": [n, n + 1] for n in range(9)}
    fit(Watcher(), Shifts, rollout_steps=10, env_kwargs={"shifts": turns})
    assert sorted(seen, key=lambda entry: entry[:2]) == [(env, agent, turns) for env in (0, 1) for agent in turns]


@pytest.mark.parametrize("how", [{}, pytest.param(RUNNERS, marks=pytest.mark.slow)])
def test_a_function_chooses_in_every_episode(how):
    def by_parity(agent_id, episode, worker, **kwargs):  # a runner need not import this module
        return "me" if hash(episode.id_) % 2 == int(agent_id[-1]) else "bot"

    log, policy = RolloutLog(), rp.MultiAgent({"me": "PPO", "bot": "PPO"}, by_parity)
    shifts = {"agent_0": (0, 1), "agent_1": (0, 1)}
    fit(policy, Shifts, 1, {"callbacks": [log]}, num_envs=3, rollout_steps=4, env_kwargs={"shifts": shifts}, **how)
    played = [episode["agent_policies"]["agent_0"] for episode in log.episodes]
    assert played == ["me", "bot"] * 3
    mine = log.batches[0]["me"]
    assert sorted(mine["agent_index"][mine["valid"]].tolist()) == [0] * 6 + [1] * 6


def test_a_function_is_asked_once_for_each_agent_that_appears():
    asked = []
    policy = rp.MultiAgent({"me": "PPO", "rare": "PPO"}, lambda a, e: asked.append((a, e)) or ("me", "rare")[e == 33])
    with pytest.warns(UserWarning, match="gives no agent to rare in episodes 0 to 31"):
        _, [stats] = gather(Timetable, 70, policy, turns={"a": [0, 1], "b": [1]})
    assert asked[-71:] == [(agent, episode) for episode in range(36) for agent in "ab"][:-1]
    assert len(stats.series["policies/rare/return_mean"]) == 1


def test_a_policy_cannot_be_given_an_agent_with_other_spaces():
    policy = rp.MultiAgent({"x": "PPO", "y": "PPO"}, lambda a, episode: "xy"[a == "agent_2" or episode == 40])
    with pytest.raises(rp.ConfigError, match="In episode 40, mapping gives agent_0 the policy 'y', which cannot"):
        gather(Unlike, 90, policy)


@pytest.mark.filterwarnings("ignore:.*gives no agent to bot")
def test_a_checkpoint_holds_a_functions_answers_only_if_they_never_varied():
    def by_parity(agent, episode=None):
        return ("me", "bot")[episode % 2]

    for name, mapping in (("steady", lambda agent, episode: "me"), ("varied", by_parity)):
        policy = rp.MultiAgent({"me": "PPO", "bot": "random"}, mapping)
        fit(policy, Squad, env_kwargs={"agents": 2}).save_checkpoint(f"{name}.ckpt")
    how = {"env": Squad, "env_kwargs": {"agents": 2}, "episodes": 2}
    assert set(rp.evaluate(rp.load("steady.ckpt"), **how).mean_policy_returns) == {"me"}
    assert set(rp.evaluate(rp.load("varied.ckpt", mapping=by_parity), **how).mean_policy_returns) == {"me", "bot"}
    with pytest.raises(rp.ConfigError, match="Give a mapping again"):
        rp.evaluate(rp.load("varied.ckpt"), **how)


def drawn_anew():
    players = {"me": rp.PPO(**MEMORY, **SMALL), "rival": rp.PPO(**SMALL)}
    return rp.MultiAgent(players, lambda agent, episode: random.choice(["me", "rival"]))


@pytest.mark.slow
@pytest.mark.parametrize("how", [{}, RUNNERS])
def test_rows_that_grow_and_choices_that_were_drawn_resume_exactly(how, capsys):
    case = drawn_anew, Shifts, how
    assert_same_bits(run(case), run(case, "3.ckpt"))
    assert "differ" not in capsys.readouterr().out


def test_agents_that_all_begin_together_have_their_rows_in_the_rosters_order():
    class Backwards(Shifts):
        def show(self, acted):
            observations = super().show(acted)
            self.agents.reverse()
            return observations

    [rollout], _ = gather(Backwards, 7, num_envs=2, shifts={f"job_{n}": (0, n % 3) for n in range(11)})
    batch = rollout[""]
    assert batch["valid"].shape == (7, 22)
    assert torch.equal(batch["agent_index"][batch["valid"]], batch["valid"].nonzero()[:, 1] % 11)


def test_each_environment_keeps_its_share_of_the_epsilons_when_rows_are_added():
    policy = rp.DQN(exploration={"epsilon": 0.5, "per_env": True})
    [rollout], _ = gather(Shifts, 1, policy, num_envs=2, shifts={f"job_{n}": (0, 1) for n in range(9)})
    odds = rollout[""]["action_logp"][0].exp()
    torch.testing.assert_close(2 * torch.minimum(odds, 1 - odds), 0.5 ** torch.linspace(1, 8, 18))


@pytest.mark.parametrize("team", [rp.VDN, rp.MAPPO])
def test_a_team_has_only_the_agents_that_a_function_gives_it(team):
    policy = rp.MultiAgent({"us": team(), "them": "random"}, lambda agent, episode: "them" if agent == "c" else "us")
    gather(Shifts, 1, policy, shifts=dict.fromkeys("abc", (0, 1)))
    assert policy.policies["us"].team_agents == ["a", "b"]


def test_episodes_are_not_resumed_for_other_agents(capsys):
    def fit_without(agent, iterations, ckpt_path=None):
        policy = rp.MultiAgent({"me": rp.PPO(**SMALL), "bot": "random"}, {agent: "bot", "*": "me"})
        shifts = dict.fromkeys("abcdefghijk", (0, 40))
        case = lambda: policy, Shifts, {"env_kwargs": {"shifts": shifts}, "epochs": 1}
        run(case, ckpt_path, max_epochs=iterations, enable_progress_bar=True)

    fit_without("a", 1)
    fit_without("k", 2, "1.ckpt")
    assert "who plays in them" in capsys.readouterr().out


def test_a_buffer_that_has_grown_can_be_resumed_with_a_smaller_size():
    case = lambda: rp.DQN(**SMALL), Shifts, {"env_kwargs": {"shifts": {f"job_{n}": (n, n + 1) for n in range(20)}}}
    run(case, data={"buffer_size": 400}, max_epochs=1)
    buffer = run(case, "1.ckpt", data={"buffer_size": 40}, max_epochs=2)[3].datamodule.buffers[""]
    assert buffer.size == 40 * 2  # two are alive at once
