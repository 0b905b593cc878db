import pytest
import torch

import rlpolicy as rp
from rlpolicy.cli.main import main
from tests.toys import Counter, assert_same_state, fit, scalars


def run(pay, **options):
    """Train on an environment whose evaluation copies pay the next of `pay` for an episode."""
    rewards = iter([0, 0, *pay])
    options = {"eval_every_steps": 64, "eval_episodes": 1, "enable_checkpointing": True, "logger": True} | options
    return fit(rp.PPO(), lambda: Counter(1, reward=next(rewards)), 7, options)


def test_the_best_checkpoint_is_kept_and_the_end_is_evaluated_too():
    trainer = run([1, 5, 2, 3])
    assert scalars(trainer.log_dir)["eval/return_mean"] == [(64, 1), (128, 5), (192, 2), (224, 3)]
    assert rp.load(trainer.evaluation.best_model_path).counters.env_steps == 128


def test_a_target_return_stops_the_run():
    assert rp.load(run([1, 5], target_return=4).log_dir).counters.env_steps == 128
    with pytest.raises(rp.ConfigError, match="eval_every_steps"):
        rp.Trainer(target_return=1)


def test_evaluating_does_not_change_training():
    policies = [rp.PPO(memory="gru") for _ in range(2)]
    for policy, options in zip(policies, [{"eval_every_steps": 1, "eval_episodes": 1}, {}], strict=True):
        torch.manual_seed(0)
        fit(policy, "CartPole-v1", 3, options)
    assert_same_state(*policies)


@pytest.mark.parametrize("name", ["a.gif", "a.mp4"])
def test_record_writes_a_frame_for_every_step(name):
    imageio = pytest.importorskip("imageio.v2")
    fit(rp.PPO(), "Pendulum-v1").save_checkpoint("a.ckpt")
    assert (
        main(f"record --ckpt_path a.ckpt --episodes 2 --max_episode_steps 4 --output out --video {name}".split()) == 0
    )
    frames = imageio.mimread(f"out/{name}")
    assert len(frames) == 10
    assert (frames[0][..., :3] != frames[-1][..., :3]).any()
