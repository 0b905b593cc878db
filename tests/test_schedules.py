import lightning as L
import pytest

import rlpolicy as rp
from rlpolicy.schedules import Schedule
from tests.toys import SILENT, Counter, History


@pytest.mark.parametrize(("steps", "value"), [(0, 1), (100, 1), (300, 2), (500, 3), (750, 1.5), (5000, 0)])
def test_is_linear_between_points_and_flat_outside(steps, value):
    schedule = Schedule("x", [[100, 1], ["50%", 3], ["100%", 0]])
    schedule.move_to(steps, 1000)
    assert schedule() == schedule.value == value


@pytest.mark.parametrize(
    "setting", ["fast", [], [1, 2], [[5, 1], [5, 0]], [["half", 1]], [[0, 1], [1, 0]], -1, [[0, -1]], float("nan")]
)
def test_a_bad_schedule_is_refused_by_name(setting):
    with pytest.raises(rp.ConfigError, match="lr"):
        rp.PPO(lr=setting)


def test_percentages_need_the_length_of_the_run():
    with pytest.raises(rp.ConfigError, match="total_steps"):
        Schedule("x", [[0, 1], ["100%", 0]]).move_to(0, None)


@pytest.mark.parametrize(
    ("trainer_class", "limit"), [(rp.Trainer, {"total_steps": 80}), (L.Trainer, {"max_epochs": 4})]
)
def test_follows_environment_steps_under_any_trainer(trainer_class, limit):
    policy, history = rp.PPO(lr=[[0, 0.004], ["100%", 0]], entropy_coeff=[[0, 0.1], [40, 0.3]]), History()
    data = rp.RolloutDataModule(Counter, num_envs=2, rollout_steps=10)
    trainer_class(callbacks=[history], **limit, **SILENT).fit(policy, datamodule=data)
    assert history.column("train/lr") == pytest.approx([0.004, 0.003, 0.002, 0.001])
    assert history.column("train/entropy_coeff") == pytest.approx([0.1, 0.2, 0.3, 0.3])


def test_a_mistyped_number_in_a_curriculum_is_refused():
    with pytest.raises(rp.ConfigError, match=r"'O.3' among numbers"):
        rp.RolloutDataModule("CartPole-v1", curriculum={"gravity": [[0, 0.1], ["50%", "O.3"]]})
