import json
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Tuple
from pettingzoo.utils import BaseParallelWrapper

import rlpolicy as rp
from rlpolicy.checkpoints.migrations import upgrade_section
from rlpolicy.cli.main import main
from rlpolicy.envs.factory import EnvFactory
from rlpolicy.envs.wrappers import changing_wrappers
from tests.games import Squad
from tests.toys import Counter, Masked, fit


def through_json(value):
    return json.loads(json.dumps(value, default=lambda array: array.tolist()))


ENTITY = Dict(x=Box(0, 9, (2,)), kind=Discrete(3))


@pytest.mark.parametrize(
    "space",
    [
        Box(0, 1e5, (2, 2), np.float64),
        Discrete(4, start=-1),
        Tuple([MultiBinary(3), MultiDiscrete([[2, 3], [4, 5]]), Tuple([Box(0, 1, ())])]),
        Dict(view=Box(0, 255, (5, 5, 3), np.uint8), shelves=Dict({1: Box(0, 9, (1,), np.int32), 2: Discrete(2)})),
        Dict(a=Sequence(ENTITY), b=Sequence(ENTITY, stack=True), c=Sequence(Box(0, 1, (2,)), stack=True)),
    ],
)
def test_json_gives_what_the_environments_own_values_do(space):
    for part in space.values() if isinstance(space, Dict) else ():
        part.max_length = 60
    policy, state = rp.PPO(memory="gru", observation_space=space, action_space=Box(-1, 1, (2,))), None
    space.seed(0)
    for _ in range(3):
        obs = space.sample()
        sent = policy.compute_single_action(through_json(obs), through_json(state), explore=False)
        action, state, _ = policy.compute_single_action(obs, state, explore=False)
        np.testing.assert_equal(sent[:2], (action, state))


def test_a_policy_trained_with_masks_obeys_a_list_and_refuses_to_act_without():
    fit(rp.PPO(), lambda: Masked("method")).save_checkpoint("a.ckpt")
    policy = rp.load("a.ckpt")
    masks = np.eye(4, dtype=int).tolist()
    assert [policy.compute_single_action([1], action_mask=mask)[0] for mask in masks] == [0, 1, 2, 3]
    request = {"obs": [[1]] * 4, "action_mask": (np.eye(4) > 0).tolist()}
    assert policy.compute_actions_from_input_dict(request)[0].tolist() == [0, 1, 2, 3]
    for act in (lambda: policy.compute_single_action([1], info={}), lambda: policy.compute_actions([[1]])):
        with pytest.raises(rp.ConfigError, match="trained with action masks"):
            act()
    for mask, message in (([0] * 4, "allows nothing"), ([0, 3], "4 zeros and ones"), ([0, 1, None, 1], "4 zeros")):
        with pytest.raises(rp.EnvError, match=message):
            policy.compute_single_action([1], action_mask=mask)


class Doubles(gym.Wrapper):
    def step(self, action):
        obs, *rest = super().step(action)
        return obs * 2, *rest


class Bonus(gym.RewardWrapper):
    def reward(self, reward):
        return reward + 1


class Renames(BaseParallelWrapper):
    pass


@pytest.mark.parametrize(
    ("env", "wrappers", "names"),
    [
        ("Pendulum-v1", ["RecordEpisodeStatistics", "NormalizeReward", Bonus, gym.Wrapper], []),
        ("Pendulum-v1", ["ClipAction", Doubles], ["ClipAction", "Doubles"]),
        (lambda: gym.wrappers.FrameStackObservation(Counter(), 2), [], ["FrameStackObservation"]),
        (lambda: gym.vector.SyncVectorEnv([lambda: Doubles(Counter())]), [], ["Doubles"]),
        ("mpe2:mpe/simple_spread-v4", [], []),
        (Squad, [Renames], ["Renames"]),
    ],
)
def test_the_wrappers_that_may_change_observations_or_actions(env, wrappers, names):
    assert changing_wrappers(EnvFactory(env, None, wrappers).make()) == names


def test_a_checkpoint_without_that_list_is_judged_by_its_wrappers():
    wrappers = [{"TimeLimit": {}}, "gymnasium.wrappers.ClipReward", "FlattenObservation", {"class_path": "my:Own"}]
    section = upgrade_section({"format_version": 4, "data": {"init_args": {"wrappers": wrappers}}})
    assert section["outside_wrappers"] == ["FlattenObservation", "my:Own"]
    assert upgrade_section({"format_version": 4})["outside_wrappers"] == []


def test_export_warns_of_them_and_only_of_them(capsys):
    fit(policy := rp.PPO(), Counter, wrappers=[Bonus])
    with warnings.catch_warnings(action="error"):
        policy.export_model("plain")
    fit(policy := rp.PPO(), Counter, wrappers=[Doubles]).save_checkpoint("a.ckpt")
    with pytest.warns(UserWarning, match=r"\['Doubles'\], which are not in the export"):
        path = policy.export_model("wrapped")
    torch.export.load(path, extra_files=(files := {"rlpolicy": ""}))
    assert json.loads(files["rlpolicy"])["wrappers"] == ["Doubles"]
    assert main(["export", "--ckpt_path", "a.ckpt", "--output", "a.pt2"]) == 0
    assert "warning: The policy was trained behind the wrappers ['Doubles']" in capsys.readouterr().err
