import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence

import rlpolicy as rp
from rlpolicy.cli.main import main
from tests.toys import Masked, Strict, fit, python

pytest.importorskip("onnxruntime")

SERVE = """
import pickle, sys, numpy as np, onnxruntime
for name, (steps, state) in pickle.load(open("cases.pkl", "rb")).items():
    session = onnxruntime.InferenceSession(f"{name}/model.onnx")
    for feed, expected in steps:
        outputs = session.run(None, feed | {f"state_in_{i}": part for i, part in enumerate(state)})
        state = outputs[len(expected):]
        for got, wanted in zip(outputs, expected):
            assert got.dtype == wanted.dtype, name
            np.testing.assert_allclose(got, wanted, atol=1e-4, err_msg=name)
    print(name)
assert "torch" not in sys.modules
"""

NESTED = Dict(money=Box(0, 1e5, (2,), np.float64), kind=Discrete(3, start=2), view=Box(0, 255, (5, 5, 3), np.uint8))
MIXED = Dict(a=Box(-3, 7, (2,), np.int32), b=MultiDiscrete([2, 3], start=[1, -1]), c=MultiBinary(2))
STATEFUL = {"use_prev_action": True, "use_prev_reward": True, "frame_stack": 2}
CASES = {
    "discrete": (lambda: Strict(Box(100, 900, (3,)), Discrete(5, start=-2)), {}),
    "continuous": (lambda: Strict(Box(-1, 1, (3,)), Box(0, 4, (2,))), {"normalize_observations": False}),
    "masked": (Masked, {}),
    "masked_obs": (lambda: Masked("obs"), {}),
    "dict": (lambda: Strict(NESTED, MIXED), {}),
    "lstm": (lambda: Strict(Box(0, 9, (2,)), Box(0, 4, (2,))), {"memory": "lstm", **STATEFUL}),
    "gru": (Masked, {"memory": "gru"}),
}


def leaves(batch):
    return dict(batch) if isinstance(batch, dict) else {"obs": np.array(batch)}


@pytest.mark.slow
def test_onnx_runtime_alone_gives_the_same_actions():
    cases = {}
    for name, (make, options) in CASES.items():
        policy, env, steps, state = rp.PPO(lr=0.02, **options), make(), [], None
        fit(policy, make, 3)
        policy.export_model(name, onnx=18)
        for step in range(3):
            observations, infos = zip(*(env.reset(seed=7 * step + row) for row in range(4)), strict=True)
            obs, rewards = policy.observation_codec.join(list(observations)), np.float32([0, 1, -5, 30])
            actions, state, _ = policy.compute_actions(obs, state, None, rewards, infos, explore=False)
            feed = {key: np.array(value) for key, value in leaves(obs).items()}
            feed |= {"action_mask": np.array([info["action_mask"] for info in infos], bool)} if infos[0] else {}
            steps.append(
                (feed | ({"prev_reward": rewards} if policy.use_prev_reward else {}), [*leaves(actions).values()])
            )
        cases[name] = steps, [np.stack([part] * 4) for part in policy.get_initial_state()]
    Path("cases.pkl").write_bytes(pickle.dumps(cases))
    result = python("-c", SERVE)
    assert result.stdout.split() == list(CASES), result.stderr
    assert result.returncode == 0


@pytest.mark.slow
def test_the_command_writes_one_versioned_file(capsys):
    import onnxruntime

    policy = rp.PPO()
    fit(policy, lambda: Strict(Dict(e=Sequence(Box(0, 1, (2,)))), Box(0, 4, (1,))), max_entities=40).save_checkpoint(
        "a.ckpt"
    )
    assert main(["export", "--ckpt_path", "a.ckpt", "--output", "out/p.onnx"]) == 0
    assert capsys.readouterr().out == "Wrote out/p.onnx. Inputs: e.items, e.mask. Outputs: actions.\n"
    assert [path.name for path in Path("out").iterdir()] == ["p.onnx"]
    session = onnxruntime.InferenceSession("out/p.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["rlpolicy"])["format_version"] == 1
    [actions] = session.run(None, {"e.items": np.ones((1, 40, 2), np.float32), "e.mask": np.arange(40)[None] < 1})
    assert actions[0] == pytest.approx(policy.compute_single_action({"e": [[1, 1]]}, explore=False)[0])


def test_a_key_with_the_name_of_an_output_is_refused():
    policy = rp.PPO(observation_space=Dict(actions=Discrete(2)), action_space=Discrete(2))
    with pytest.raises(rp.ConfigError, match="two tensors named 'actions'"):
        policy.export_model("out")


def test_action_trees_are_refused():
    policy = rp.PPO()
    fit(policy, "rlpolicy/Harvest-v0")
    with pytest.raises(rp.ConfigError, match="action trees cannot be exported"):
        policy.export_model("out")
