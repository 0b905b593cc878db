import copy
import math
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.utils._pytree import tree_map

import rlpolicy as rp
from rlpolicy.callbacks import recording
from rlpolicy.cli.main import main
from rlpolicy.data.offline.encoding import encoded
from rlpolicy.evaluation.recording import record
from rlpolicy.formats.reading import Recording, read_episodes
from rlpolicy.policy.script import Decision
from rlpolicy.spaces.nested import as_tree
from tests.evaluation.shop import Shop, one
from tests.games import Nim, Timetable, Unlike, take_one
from tests.toys import SILENT, Counter, Masked, Strict, fit, python

pytest.importorskip("pyarrow")
MODES = [None, *gym.vector.AutoresetMode]


class EnvSnapshot(gym.Env):
    """Writes down all that happens to it. It reuses its buffer, and scribbles on the action that it is given."""

    observation_space = spaces.Dict(x=spaces.Box(-np.inf, np.inf, (2,), np.float64), k=spaces.Discrete(3, start=-1))

    def __init__(self, book, continuous):
        self.book, self.buffer = book, np.zeros(2)
        self.action_space = spaces.Box(10, 14, (1,)) if continuous else spaces.Discrete(3, start=5)

    def show(self):
        self.buffer[:], k = self.np_random.normal(size=2), int(self.np_random.integers(-1, 2))
        self.page["obs"].append((*self.buffer.tolist(), k))
        return {"x": self.buffer, "k": k}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.page = {"obs": [], "actions": [], "rewards": []}
        self.book.append(self.page)
        return self.show(), {}

    def step(self, action):
        self.page["actions"].append(action.item())
        self.page["rewards"].append(reward := 100 * self.np_random.normal())
        self.page["ends"] = ends = tuple((self.np_random.random(2) < 0.12).tolist())
        if np.ndim(action):
            action[:] = 0
        return self.show(), reward, *ends, {}


def diary(continuous=False, mode=None):
    book = []

    def plain():
        return EnvSnapshot(book, continuous)

    if mode is None:
        return book, lambda: gym.wrappers.ClipReward(plain(), -1, 1)

    def copying():  # Gymnasium's same-step mode keeps no copy of a last observation
        return gym.wrappers.TransformObservation(plain(), copy.deepcopy, None)

    return book, lambda: gym.vector.SyncVectorEnv(
        [copying if mode.name == "SAME_STEP" else plain] * 2, copy=False, autoreset_mode=mode
    )


def pages(folder):
    found = []
    for e in read_episodes(folder):
        obs = zip([*e.obs["x"], e.final_obs["x"]], [*e.obs["k"], e.final_obs["k"]], strict=True)
        page = {"obs": [(*x.tolist(), int(k)) for x, k in obs], "actions": e.actions.ravel().tolist()}
        found.append(page | {"rewards": e.rewards.tolist(), "ends": (e.terminated, e.truncated)})
    return found


def in_order(book):
    return sorted((page for page in book if page["actions"]), key=lambda page: page["obs"][0])


def built(env, cls=rp.PPO, **options):
    return cls(observation_space=env.observation_space, action_space=env.action_space, **options)


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize("player", ["policy", "random", "function"])
def test_what_is_recorded_is_what_the_environment_saw(player, continuous):
    book, env = diary(continuous)
    players = {
        "policy": built(env(), memory="gru", frame_stack=2, log_std_init=0.5),
        "function": lambda obs: [12 + obs["k"] / 3] if continuous else 6 + obs["k"],
    }
    written = record(players.get(player, player), env, "out", 12, 0, max_episode_steps=5)
    assert 0 < written.evaluation.capped < 12
    assert pages("out") == book
    assert written.steps == sum(written.evaluation.lengths)
    assert written.unscored == written.steps * (player == "function")


@pytest.mark.parametrize("mode", MODES[1:])
def test_a_vector_environment_gives_the_episodes_that_were_asked_for(mode):
    book, env = diary(mode=mode)
    written = record("random", env, "out", 5, 0)
    found = pages("out")
    assert all(page in book for page in found)
    assert sorted(sum(page["rewards"]) for page in found) == sorted(written.evaluation.returns)


@pytest.mark.parametrize(
    ("policy", "mode"), [*((rp.PPO, mode) for mode in MODES), (rp.DQN, None), (rp.DQN, MODES[1]), (rp.SAC, None)]
)
def test_a_run_records_every_step_and_trains_as_it_would_without(policy, mode, monkeypatch):
    monkeypatch.setattr(recording, "_PIECE_STEPS", 1)
    trained = []
    for options in ({}, {"record_dir": "out", "checkpoint_every_seconds": 0}):
        torch.manual_seed(0)
        book, env = diary(policy is rp.SAC, mode)
        trained.append(fit(policy(hidden_sizes=[8]), env, 3, options).lightning_module)
    assert in_order(pages("out")) == in_order(book)
    assert sum(len(page["actions"]) for page in book) == trained[1].counters.env_steps
    torch.testing.assert_close(trained[0].state_dict(), trained[1].state_dict(), rtol=0, atol=0)


def test_a_run_records_the_probabilities_that_it_trains_with():
    seen = []

    class Spy(rp.PPO):
        def postprocess_rollout(self, rollout):
            seen.extend(rollout["action_logp"][:, 0].tolist())
            return super().postprocess_rollout(rollout)

    fit(Spy(lr=0.05), Masked, 3, {"record_dir": "out"}, num_envs=1)
    assert np.concatenate([e.action_logp for e in read_episodes("out")]) == pytest.approx(seen, abs=1e-6)
    assert len(set(seen)) > 6


def test_recording_keeps_the_fast_path():
    assert fit(rp.PPO(), Counter, 2, {"record_dir": "out", "strategy": "auto"}).strategy.path == "traced"
    assert read_episodes("out").steps == 64


@pytest.mark.slow
def test_each_rank_records_its_own_steps():
    Path("run.py").write_text(
        "import rlpolicy as rp\nfrom tests.toys import SILENT, fit\n"
        "options = {'strategy': 'ddp_fork', 'devices': 2, 'record_dir': 'out', 'enable_checkpointing': True}\n"
        "fit(rp.PPO(), 'CartPole-v1', 2, options | {'eval_every_steps': 1, 'eval_scenarios': [1], 'eval_csv': True})"
    )
    assert (run := python("run.py")).returncode == 0, run.stderr
    assert {path.name[:5] for path in Path("out").iterdir()} == {"rank0", "rank1"}
    episodes = read_episodes("out")
    assert (episodes.steps, len({e.obs[0, 0] for e in episodes})) == (128, len(episodes))
    assert len(Path("runs/version_0/evaluations.csv").read_text().splitlines()) == 3


def test_a_run_on_a_recording_is_evaluated_in_eval_env_and_cannot_be_recorded():
    record(one, Shop, "out", 4)

    def run(**options):
        trainer = rp.Trainer(20, **SILENT, strategy="stock", **options)
        trainer.fit(rp.BC(lr=0.05), datamodule=rp.OfflineDataModule("out"))
        return trainer.callback_metrics

    assert run(eval_every_steps=20, eval_env=Shop, eval_env_kwargs={"price": 2})["eval/return_mean"] == 6
    with pytest.raises(rp.ConfigError, match="Set eval_env"):
        run(eval_every_steps=20)
    with pytest.raises(rp.ConfigError, match="this run takes none"):
        run(record_dir="more")


def test_a_run_that_fails_keeps_its_steps():
    with pytest.raises(rp.NonFiniteError):
        fit(rp.PPO(lr=1e30, grad_clip=None), Counter, 9, {"record_dir": "out"})
    assert sum(map(len, read_episodes("out"))) in (32, 64)


def columns(folder="out"):
    episodes = list(read_episodes(folder))
    return {name: np.concatenate([e[name] for e in episodes]) for name in episodes[0].columns if name != "obs"}


def test_epsilon_greedy_has_the_mixture_and_greedy_play_is_certain():
    policy = built(Shop(), rp.DQN, exploration={"type": "epsilon_greedy", "epsilon": 0.3})
    record(policy, Shop, "out", 150, 0)
    found = columns()
    assert set(found["action_prob"].round(6)) == {0.1, 0.8}
    assert (found["action_prob"] > 0.5).mean() == pytest.approx(0.8, abs=3 * math.sqrt(0.16 / 450))
    assert found["invalid_action_mask"].tolist() == [[True, True, True, False]] * 450
    record(policy, Shop, "greedy", 2, explore=False)
    assert columns("greedy")["action_prob"].tolist() == [1] * 6


def test_a_density_belongs_to_the_draw_before_clipping():
    _, env = diary(continuous=True)
    policy = built(env(), log_std_init=0)
    for weight in list(policy.actor.parameters()):
        weight.data.zero_()  # a standard normal
    record(policy, env, "out", 10, 0)
    found = columns()
    draws = found["policy_actions"][:, 0]
    assert np.abs(draws).max() > 1
    assert found["actions"][:, 0] == pytest.approx(12 + 2 * draws.clip(-1, 1))
    assert found["action_logp"] == pytest.approx(-0.5 * draws**2 - 0.5 * math.log(2 * math.pi), abs=1e-5)
    record(policy, env, "greedy", 1, explore=False)
    assert set(columns("greedy")) == {"actions", "policy_actions", "rewards"}


def test_baselines_have_true_probabilities_or_none():
    record("random", Shop, "out", 2)
    assert columns()["action_prob"] == pytest.approx([1 / 3] * 6)
    record("random", diary(continuous=True)[1], "box", 1)
    assert columns("box")["action_prob"] == pytest.approx(0.5)
    record(lambda obs: Decision(1, 1 / obs["day"]), Shop, "told", 1)
    assert columns("told")["action_prob"] == pytest.approx([1, 1 / 2, 1 / 3])
    with pytest.raises(rp.ConfigError, match="at some steps only"):
        record(lambda obs: Decision(1, 0.5) if obs["day"] > 1 else 1, Shop, "mixed", 1)


def test_trees_sequences_and_keys_that_the_policy_does_not_see():
    policy = rp.PPO(actions_per_step=2)
    fit(policy, "rlpolicy/Harvest-v0", trainer={"record_dir": "trees"})
    assert columns("trees")["actions"].shape == (32, 2, 4)

    items = spaces.Sequence(spaces.Discrete(3, start=1))
    space = spaces.Dict(items=items, extra=spaces.Discrete(2), mission=spaces.Text(4))
    with pytest.warns(UserWarning, match=r"leaves out obs\.mission"):
        fit(
            rp.PPO(),
            lambda: Strict(space, spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (2,))])),
            trainer={"record_dir": "out"},
            observation_keys=["items"],
            max_entities=50,
        )
    obs = read_episodes("out")[0].obs
    assert (sorted(obs), obs["items"]["mask"].shape[1]) == (["extra", "items"], 50)
    assert set(obs["items"]["items"][obs["items"]["mask"]]) <= {1, 2, 3}


def story(episode):
    """The steps that an agent saw in a `Timetable`, its rewards, and how it ended."""
    final = None if episode.final_obs is None else episode.final_obs[0]
    return (
        episode.agent_id,
        episode.obs[:, 0].tolist(),
        episode.rewards.tolist(),
        final,
        episode.terminated,
        episode.truncated,
    )


TURNS = {"turns": {"a": [0, 1], "b": [0, 3], "c": [2]}}
STORIES = [
    ("a", [0, 1], [1, 10], 2, True, False),
    ("b", [0, 3], [111, 1000], 4, False, True),
    ("c", [2], [100], 3, True, False),
]


def test_agents_that_skip_turns_join_late_and_end_early():
    record("random", Timetable, "out", 1, env_kwargs=TURNS)
    episodes = read_episodes("out")
    assert sorted(map(story, episodes)) == STORIES
    assert len({e.eps_id for e in episodes}) == 1


@pytest.mark.parametrize("pieces", [1, 2048])
def test_a_run_of_several_agents_keeps_the_moves_that_still_wait(pieces, monkeypatch):
    monkeypatch.setattr(recording, "_PIECE_STEPS", pieces)
    policy = rp.MultiAgent({"a": rp.PPO(), "b": "random", "c": lambda obs: 1})
    fit(policy, Timetable, 5, {"record_dir": "out"}, env_kwargs=TURNS, num_envs=1, rollout_steps=1)
    episodes = read_episodes("out")
    unfinished = [("a", [0], [1], 1, False, False), ("b", [0], [1], None, False, False)]
    assert sorted(map(story, episodes), key=str) == sorted(STORIES + unfinished, key=str)
    assert all(e.module_id == e.agent_id for e in episodes)
    assert all(e.action_prob == pytest.approx(0.5) for e in episodes if e.agent_id == "b")


def test_a_turn_based_game_and_agents_with_unequal_spaces():
    record(take_one, Nim, "out", 1, env_kwargs={"stones": 3})
    found = {
        e.agent_id: (e.obs["observation"].tolist(), e.rewards.tolist(), e.terminated) for e in read_episodes("out")
    }
    assert found == {"first": ([3, 1], [0, 1], True), "second": ([2], [-1], True)}
    record("random", Unlike, "unlike", 1)
    found = {e.agent_id: (e.obs.shape, round(e.action_prob[0], 6)) for e in read_episodes("unlike")}
    assert found == {"agent_0": ((2,), 0.25), "agent_1": ((2,), 0.25), "agent_2": ((2, 2), 0.2)}


def test_the_command_explores_unless_told_not_to_and_says_which(capsys):
    fit(rp.PPO(), "CartPole-v1").save_checkpoint("a.ckpt")
    command = ["record", "--ckpt_path", "a.ckpt", "--episodes", "3", "--seed", "0", "--output"]
    assert main([*command, "out"]) == 0
    assert "The policy explored" in capsys.readouterr().out
    assert (len(read_episodes("out")), columns()["action_prob"].max() < 0.9) == (3, True)
    assert main([*command, "out", "--greedy"]) == 0
    assert "likeliest actions, so" in capsys.readouterr().out
    assert len(read_episodes("out")) == 6
    assert main(f"record --baseline {one.__module__}:one --env {one.__module__}:Shop --output rule".split()) == 0
    assert "Wrote 30 steps to rule. None of them has a probability" in capsys.readouterr().out


def test_a_folder_that_cannot_be_written_is_refused_before_a_run_begins():
    Path("file").touch()
    with pytest.raises(rp.DataError, match=r"Cannot record to the folder .*file"):
        rp.Trainer(64, **SILENT | {"logger": True}, record_dir="file").fit(rp.PPO(), rp.RolloutDataModule(Counter))
    assert not Path("runs").exists()


@pytest.mark.parametrize("stack", [False, True])
def test_recorded_entities_reach_an_offline_policy_as_they_reach_an_acting_one(stack):
    entity = spaces.Dict(kind=spaces.Discrete(3, start=5), place=spaces.Box(-1, 1, (2,)))
    if not stack:  # Gymnasium cannot stack sequences of sequences
        entity["cargo"] = spaces.Sequence(spaces.Discrete(4), seed=0)
        entity["cargo"].max_length = 40
    seen = []

    class Crowd(gym.Env):
        observation_space = spaces.Dict(others=spaces.Sequence(entity, stack=stack, seed=0), own=spaces.Discrete(2))
        action_space = spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            seen[:] = [self.observation_space.sample()]
            return seen[-1], {}

        def step(self, action):
            seen.append(self.observation_space.sample())
            return seen[-1], 0.0, len(seen) == 9, False, {}

    Crowd.observation_space["others"].max_length = 60
    record("random", Crowd, "out", episodes=1)
    policy = rp.BC(observation_space=Crowd.observation_space, action_space=Crowd.action_space)
    episodes = encoded(policy, Recording("out").read().groups[""], "policy")
    expected = [as_tree(policy.observation_codec.encode(raw)) for raw in seen[:8]]
    assert len({int(obs["others"]["mask"].sum()) for obs in expected}) > 1
    np.testing.assert_equal(episodes.columns["obs"], tree_map(lambda *rows: np.concatenate(rows), *expected))
