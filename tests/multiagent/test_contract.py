"""What every way of playing several agents must do."""

import lightning as L
import numpy as np
import onnxruntime
import pytest
import torch

import rlpolicy as rp
from tests.contract import EXPORTED, TEAMS
from tests.toys import SILENT, assert_same_state, data_for, fit


@pytest.fixture(params=TEAMS)
def case(request):
    return TEAMS[request.param]


@pytest.mark.slow
def test_a_plain_trainer_and_the_fast_path_reach_the_same_weights_and_logs(case, fast):
    policies, logs = [], []
    for trainer in (L.Trainer(max_epochs=2, **SILENT), rp.Trainer(max_epochs=2, strategy=fast, **SILENT)):
        torch.manual_seed(0)
        policies.append(case[0]())
        sizes = {} if policies[-1].learns_from == "replay" else {"rollout_steps": 15, "minibatch_size": 12}
        trainer.fit(policies[-1], datamodule=data_for(policies[-1], case[1], **sizes))
        logs.append({name: value for name, value in trainer.callback_metrics.items() if not name.startswith("time/")})
    assert_same_state(*policies, 2e-4)
    torch.testing.assert_close(*logs, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_loads_whole_and_evaluation_changes_nothing(case):
    policy = case[0]()
    fit(policy, case[1], 2).save_checkpoint("a.ckpt")
    loaded, random_state = rp.load("a.ckpt"), torch.get_rng_state()
    assert rp.evaluate(policy, case[1], 4, explore=True) == rp.evaluate(loaded, case[1], 4, explore=True)
    assert torch.equal(random_state, torch.get_rng_state())
    assert_same_state(loaded, policy)
    assert loaded.checkpoint_section() == policy.checkpoint_section()


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPORTED)
def test_the_export_acts_as_the_policy_does_through_an_episode(name):
    policy, env = TEAMS[name][0](), TEAMS[name][1]()
    fit(policy, TEAMS[name][1])
    session = onnxruntime.InferenceSession(policy.export_model("out", onnx=True))
    (observations, infos), states = env.reset(seed=0), None
    served = [np.stack([part] * 3) for part in policy.get_initial_state()]
    while env.agents:
        inputs = {"obs": np.array([*observations.values()]), "action_mask": np.stack([env.mask] * 3)}
        inputs |= {"agent_id": np.arange(3)} | {f"state_in_{index}": part for index, part in enumerate(served)}
        chosen, *served = session.run(None, inputs)
        actions, states, _ = policy.compute_agent_actions(observations, states, infos=infos, explore=False)
        assert chosen.tolist() == [*actions.values()]
        np.testing.assert_allclose(served[0], [state[0] for state in states.values()], atol=1e-5)
        observations, *_, infos = env.step(actions)
