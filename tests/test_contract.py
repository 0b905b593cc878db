"""What every algorithm must do. The cases are in contract.py."""

import copy
from concurrent.futures import ThreadPoolExecutor

import lightning as L
import numpy as np
import pytest
import torch

import rlpolicy as rp
from tests.contract import ALGORITHMS
from tests.toys import SILENT, assert_same_state, collect, data_for, fit


@pytest.fixture(params=ALGORITHMS)
def case(request):
    cls, options, env = ALGORITHMS[request.param]
    return lambda: cls(lr=0.01, **options), env


@pytest.fixture
def trained(case):
    policy = case[0]()
    fit(policy, case[1], 2).save_checkpoint("a.ckpt")
    envs = [rp.RolloutDataModule(case[1], 1).envs.built()[0] for _ in range(5)]
    observations, infos = zip(*(env.reset(seed=seed) for seed, env in enumerate(envs)), strict=True)
    return policy, list(observations), list(infos)


@pytest.mark.slow
def test_acts_in_request_order_and_the_same_after_loading(trained):
    policy, observations, infos = trained
    actions, _, extras = rp.load("a.ckpt").compute_actions(observations, info_batch=infos, explore=False)
    for row, (obs, info) in enumerate(zip(observations, infos, strict=True)):
        action, state, single = policy.compute_single_action(obs, policy.get_initial_state(), info=info, explore=False)
        assert action in policy.action_space
        assert action == pytest.approx(actions[row], abs=1e-5)
        assert single["action_logp"] == pytest.approx(extras["action_logp"][row], abs=1e-5)
        assert len(state) == policy.num_state_tensors()


def test_log_likelihoods_agree_with_the_actions_just_drawn(trained):
    policy, observations, infos = trained
    actions, _, extras = policy.compute_actions_from_input_dict({"obs": observations, "infos": infos})
    logp = policy.compute_log_likelihoods(
        extras["normalized_actions"], observations, actions_normalized=True, info_batch=infos
    )
    assert logp == pytest.approx(extras["action_logp"], abs=1e-5)
    unclipped = (np.abs(extras["normalized_actions"]) < 1).reshape(5, -1).all(1) | (actions.ndim == 1)
    assert policy.compute_log_likelihoods(actions, observations, info_batch=infos)[unclipped] == pytest.approx(
        logp[unclipped], abs=1e-4
    )


def test_threads_lose_no_timestep(trained):
    policy, observations, infos = trained
    before = policy.global_timestep
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: policy.compute_actions(observations, info_batch=infos), range(40)))
    assert policy.global_timestep == before + 200
    assert all(
        module.training != name.startswith("target") for name, module in policy.named_modules() if name != "target"
    )


def test_learns_with_no_trainer_and_its_state_carries_everything(case):
    policy = case[0]()
    rollout, _ = collect(case[1], 3, policy=policy, num_envs=1)
    batch = policy.postprocess_trajectory(rollout.map(lambda column: column[:, 0].numpy()))
    batch["noise"] = torch.randn(3, policy.replay_noise_size)
    untouched, first = policy.get_weights(), policy.learn_on_batch(batch)
    state, twin = policy.get_state(), case[0]()
    second = policy.learn_on_batch(batch)
    twin.set_spaces(policy.observation_space, policy.action_space)
    twin.set_state(state)
    gradients, info = twin.compute_gradients(batch)
    np.testing.assert_equal(twin.get_weights(), state["weights"])
    twin.apply_gradients([None if g is None else g.numpy() for g in gradients])
    assert_same_state(twin, policy)
    assert info["learner_stats"] == second["learner_stats"]
    assert [result["num_grad_updates_lifetime"] for result in (first, second)] == [1, 2]
    assert [result["diff_num_grad_updates_vs_sampler_policy"] for result in (first, second)] == [0, 1]
    assert any((untouched[name] != weight).any() for name, weight in policy.get_weights().items())


@pytest.mark.slow
def test_exports_a_program_that_acts_alike(trained):
    policy, observations, infos = trained
    program = torch.export.load(policy.export_model("out")).module()
    obs = policy.observation_codec.join(observations)
    inputs = [np.array(leaf) for leaf in (obs.values() if isinstance(obs, dict) else [obs])]
    inputs += [np.array([info["action_mask"] for info in infos], bool)] if "action_mask" in infos[0] else []
    inputs += [np.stack([part] * 5) for part in policy.get_initial_state()]
    expected = policy.compute_actions(observations, info_batch=infos, explore=False)[0]
    np.testing.assert_allclose(program(*map(torch.from_numpy, inputs))[0], expected, atol=1e-5)


@pytest.mark.slow
def test_a_plain_trainer_and_the_fast_path_reach_the_same_weights(case, fast):
    policies = []
    for trainer in (L.Trainer(max_epochs=2, **SILENT), rp.Trainer(max_epochs=2, strategy=fast, **SILENT)):
        torch.manual_seed(0)
        policies.append(case[0]())
        trainer.fit(policies[-1], datamodule=data_for(policies[-1], case[1], minibatch_size=12))
    assert_same_state(*policies, 1e-4)
    assert_same_state(copy.deepcopy(policies[1]), policies[1])
