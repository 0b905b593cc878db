import inspect
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from pettingzoo import ParallelEnv
from pettingzoo.utils import parallel_to_aec

import rlpolicy as rp
from rlpolicy.envs.opening import group_of
from tests.envs.telling import BOX, Named
from tests.games import Nim
from tests.toys import Counter, collect, fit


class Property(Named):
    action_masks = property(Named.allowed)


def obeys(env, policy=None, **data):
    rollout, _ = collect(env, 12, policy=policy or rp.DQN(), **data)
    if not rollout["rewards"][rollout["valid"]].all():
        return False
    shown = rollout["new_obs"]["x"] if isinstance(rollout["new_obs"], dict) else rollout["new_obs"]
    return bool(rollout["new_invalid_action_mask"].gather(2, shown.long())[rollout["valid"]].all())


PLAIN = [
    partial(Named, "obs", "action_masks"),
    partial(Named, "info", "action_masks"),
    partial(Named, "info", "valid_action_mask"),
    partial(Named, "method", "action_mask"),
    partial(Named, "method", "get_action_mask"),
    partial(Named, "attribute", "action_masks"),
    partial(Property, "nowhere", ""),
]


@pytest.mark.parametrize("make", PLAIN, ids=lambda make: " ".join(make.args))
def test_a_mask_under_a_plain_name_is_obeyed(make):
    assert obeys(make, num_envs=2)
    for mode in gym.vector.AutoresetMode:
        assert obeys(partial(gym.vector.SyncVectorEnv, [make] * 2, autoreset_mode=mode))
    policy = rp.PPO()
    fit(policy, make)
    result = rp.evaluate(policy, make, 3)
    assert result.returns == result.lengths
    assert rp.check_env(make, steps=10).legal_share == 0.25


def test_other_processes_give_such_masks_too():
    assert obeys(partial(gym.vector.AsyncVectorEnv, [PLAIN[5]] * 2))
    for make in (PLAIN[1], PLAIN[5]):
        assert obeys(make, num_envs=2, vectorization="workers", num_workers=1)


@pytest.mark.parametrize(
    ("arguments", "key"),
    [
        (("obs", "mask"), "mask"),
        (("info", "avail_actions"), "avail_actions"),
        (("info", "legal_moves", True), "legal_moves"),
        (("inner", "action_mask"), "extra.action_mask"),
        (("method", "legal_actions", True), "legal_actions"),
        (("attribute", "valid_actions", True), "valid_actions"),
    ],
)
def test_a_doubtful_name_is_asked_about(arguments, key):
    make = partial(Named, *arguments)
    with pytest.raises(rp.ConfigError, match=f"--model.mask_key {key}"):
        obeys(make, num_envs=2)
    assert obeys(make, rp.DQN(mask_key=key), num_envs=2)
    assert not obeys(make, rp.DQN(mask_key=False), num_envs=2)
    fit(rp.PPO(mask_key=key), make).save_checkpoint("a.ckpt")
    result = rp.evaluate(rp.load("a.ckpt"), make, 3)
    assert result.returns == result.lengths


def test_a_table_of_all_actions_and_a_setting_are_no_masks():
    class Table(Named):
        valid_actions, available_actions, action_mask = (0, 1, 2, 3), ("up", "down"), True

    assert "invalid_action_mask" not in collect(partial(Table, "nowhere", ""), 3, rollouts=2, num_envs=1)[0]


@pytest.mark.parametrize(
    ("make", "data"),
    [
        (partial(Named, "obs", "action_mask"), {"wrappers": ["FlattenObservation"]}),
        (partial(Named, "obs", "action_masks"), {"observation_keys": ["x"]}),
        (partial(Named, "undeclared", "action_mask"), {}),
    ],
)
def test_a_mask_that_is_lost_on_the_way_is_refused(make, data):
    with pytest.raises(rp.ConfigError, match="does not reach the policy"):
        obeys(make, num_envs=1, **data)


def test_a_mask_key_that_names_nothing_is_refused():
    with pytest.raises(rp.ConfigError, match="mask_key is 'legal'"):
        obeys(PLAIN[1], rp.DQN(mask_key="legal"), num_envs=1)


def test_serving_and_exports_find_the_mask_too():
    fit(policy := rp.PPO(), PLAIN[1])
    assert policy.compute_single_action([0], info={"action_masks": [0, 0, 1, 0]})[0] == 2
    assert policy.compute_actions([[0], [0]], info_batch={"action_masks": np.eye(4)[2:]})[0].tolist() == [2, 3]
    fit(policy := rp.PPO(), PLAIN[0])
    assert policy.compute_single_action({"x": [0], "action_masks": [0, 0, 0, 1]})[0] == 3
    [actions] = torch.export.load(policy.export_model(".")).module()(torch.eye(4), torch.zeros(4, 1))
    assert actions.tolist() == [0, 1, 2, 3]


class Game(ParallelEnv):
    """Agent `a` may take only action 1, and `b` only action 2."""

    possible_agents, metadata, render_mode = ["a", "b"], {}, None

    def __init__(self, form):
        self.form, self.masks = form, {"a": np.int8([0, 1, 0, 0]), "b": np.int8([0, 0, 1, 0])}
        if form in ("method", "dict"):
            self.action_mask = self.masks if form == "dict" else lambda agent: self.masks[agent]

    def observation_space(self, agent):
        return BOX

    def action_space(self, agent):
        return Named.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        infos = {agent: {self.form: mask} for agent, mask in self.masks.items()}
        infos |= {"action_mask": self.masks} if self.form == "beside" else {}
        return dict.fromkeys(self.agents, np.float32([0])), infos

    def step(self, actions):
        assert actions == {"a": 1, "b": 2}
        (obs, infos), never = self.reset(), dict.fromkeys(actions, False)
        return obs, dict.fromkeys(actions, 0.0), never, never, infos


@pytest.mark.parametrize("form", ["action_masks", "method", "dict", "beside"])
def test_pettingzoo_masks_are_obeyed_in_every_form(form):
    for make in [partial(Game, form)] + [lambda: parallel_to_aec(Game(form))] * (form != "beside"):
        fit(policy := rp.PPO(), make)
        assert policy.limited_by == "mask"


def test_the_signature_of_a_mask_method_is_not_read_at_each_step(monkeypatch):
    envs = group_of([Game("method")], lambda space: space)
    envs.reset(0)
    with monkeypatch.context() as patch:
        patch.delattr(inspect, "signature")
        infos = envs.step(0, {"a": 1, "b": 2}).infos
    assert [infos[agent]["action_masks"].argmax() for agent in "ab"] == [1, 2]


def test_a_doubtful_name_in_pettingzoo_is_asked_about():
    class Doubtful(Game):
        def reset(self, **how):
            return super().reset()[0], {agent: {"avail_actions": mask} for agent, mask in self.masks.items()}

    with pytest.raises(rp.ConfigError, match="mask_key avail_actions"):
        fit(rp.PPO(), partial(Doubtful, ""))
    fit(policy := rp.PPO(mask_key="avail_actions"), partial(Doubtful, ""))
    assert policy.limited_by == "mask"


def test_a_list_of_both_actions_is_no_mask():
    class Both(Counter):
        valid_actions = (0, 1)

    assert "invalid_action_mask" not in collect(Both, 3, rollouts=2, num_envs=1)[0]


def test_a_games_own_helper_is_not_called():
    class Helped(Nim):
        def get_action_mask(self, agent, obs):
            raise AssertionError

    assert fit(rp.PPO(), Helped).lightning_module.counters.iterations == 1
