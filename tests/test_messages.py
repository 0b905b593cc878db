"""Messages name the user's own things, and suggest only what is likely."""

import errno
import random
import re
import zipfile

import gymnasium as gym
import pytest
import torch

import rlpolicy as rp
from rlpolicy.arguments import option_names
from rlpolicy.callbacks.events import Event, EventFile
from rlpolicy.cli.main import main
from rlpolicy.errors import nearest
from rlpolicy.evaluation.recording import is_whole_mp4
from rlpolicy.loading import MODELS
from rlpolicy.option_names import OTHER_NAMES
from tests.toys import SILENT

ENV = "CartPole-v1"
BOX = gym.spaces.Box(-1, 1, (2,))


@pytest.mark.parametrize(
    ("name", "known", "meant"),
    [
        ("APPO", ["MAPPO", "PPO"], None),
        ("A2C", MODELS, None),
        ("TRPO", MODELS, None),
        ("DDPG", MODELS, None),
        ("td3+bc", MODELS, "TD3BC"),
        ("PP0", MODELS, "PPO"),
        ("use_sde", ["use_prev_action", "seed"], None),
        ("agent_7", ["agent_0", "agent_1"], None),
        ("entropy_ceof", ["entropy_coeff"], "entropy_coeff"),
        ("entropy", ["train/entropy", "train/target_entropy"], "train/entropy"),
        ("lt", ["lr"], None),
        ("", ["lr", "a/b"], None),
    ],
)
def test_only_a_likely_name_is_suggested(name, known, meant):
    assert nearest(name, known) == meant


def test_any_slip_after_the_first_letter_is_recognised():
    generator, known = random.Random(0), ["minibatch_size", "rollout_steps", "gamma", "curriculum"]
    for name in generator.choices(known, k=200):
        at = generator.randrange(1, len(name) - 1)
        slips = ["", "q", name[at] * 2]
        typos = [name[:at] + slip + name[at + 1 :] for slip in slips]
        typos.append(name[:at] + name[at + 1] + name[at] + name[at + 2 :])
        assert {nearest(typo, known) for typo in typos} == {name}


def test_every_name_in_the_table_is_an_option():
    classes = {
        "policy": MODELS.values(),
        "rollout": [rp.RolloutDataModule],
        "replay": [rp.ReplayDataModule],
        "offline": [rp.OfflineDataModule],
        "trainer": [rp.Trainer],
    }
    for owner, names in OTHER_NAMES.items():
        assert set(names) <= set().union(*map(option_names, classes[owner]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rp.PPO(learning_rate=1), "PPO has no option 'learning_rate'. Did you mean 'lr'?"),
        (lambda: rp.PPO(gama=1), "PPO has no option 'gama'. Did you mean 'gamma'?"),
        (lambda: rp.PPO(ent_coef=0), "Did you mean 'entropy_coeff'?"),
        (lambda: rp.SAC(ent_coef=0), "Did you mean 'alpha'?"),
        (lambda: rp.PPO(n_steps=3), "Give rollout_steps to rp.RolloutDataModule."),
        (lambda: rp.DQN(n_steps=3), "Give n_step to rp.ReplayDataModule."),
        (lambda: rp.BC(batch_size=3), "Give minibatch_size to rp.OfflineDataModule."),
        (lambda: rp.PPO(total_timesteps=3), "Give total_steps to rp.Trainer."),
        (lambda: rp.PPO(init_noise_std=1), "Did you mean 'log_std_init'? It is the logarithm."),
        (lambda: rp.PPO(seed=0), "Call lightning.seed_everything(seed) first."),
        (lambda: rp.PPO(use_sde=True), "PPO has no option 'use_sde'."),
        (lambda: rp.DQN(clip_range=0.2), "DQN has no option 'clip_range'."),
        (lambda: rp.DQN("MlpPolicy", ENV, verbose=1), "fit(DQN(), datamodule=rp.ReplayDataModule(env))."),
        (lambda: rp.PPO(policy="CnnPolicy", env=ENV), "fit(PPO(), datamodule=rp.RolloutDataModule(env))."),
        (lambda: rp.RolloutDataModule(ENV, n_envs=2), "Did you mean 'num_envs'?"),
        (lambda: rp.Trainer(total_timesteps=2), "Trainer has no option 'total_timesteps'. Did you mean 'total_steps'?"),
        (lambda: rp.MultiAgent({"a": {"learning_rate": 1}}), "Did you mean 'lr'?"),
        (lambda: rp.ReplayDataModule(ENV, learning_rate=2), "Give lr to the policy."),
    ],
)
def test_other_libraries_names_get_ours_in_python(call, message):
    with pytest.raises(rp.ConfigError, match=re.escape(message) + "$"):
        call()


@pytest.mark.parametrize(
    ("flags", "hint"),
    [
        ("--model.n_steps 3", " Did you mean 'data.rollout_steps'?"),
        ("--model DQN --model.n_steps 3", " Did you mean 'data.n_step'?"),
        ("--total-timesteps 3", " Did you mean 'total_steps'?"),
        ("--model.use_sde true", ""),
        ("--policy MlpPolicy", " The networks are chosen by the spaces, and the algorithm by --model."),
        ("--config sb3.yaml", " Did you mean 'model.entropy_coeff'?"),
    ],
)
def test_other_libraries_names_get_ours_in_flags_and_configs(flags, hint, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sb3.yaml").write_text("ent_coef: 0.1")
    assert main(["fit", "--env", ENV, *flags.split()]) == 2
    assert capsys.readouterr().err.endswith(f"'.{hint} `rlpolicy fit --help` lists them.\n")


def test_a_subclass_may_take_options_that_no_signature_shows():
    class Own(rp.PPO):
        def __init__(self, **kwargs):
            super().__init__(lr=kwargs.pop("learning_rate"), **kwargs)

    assert Own(learning_rate=0.5).lr.value == 0.5


def test_a_members_unknown_option_is_named_whatever_its_class():
    class Mine(rp.PPO):
        def __init__(self, **options):
            super().__init__(**options)

    with pytest.raises(rp.ConfigError, match=r"Mine has no option 'learning_rate'\. Did you mean 'lr'"):
        rp.MultiAgent({"a": {"class_path": Mine, "learning_rate": 1}})


def test_a_disk_that_is_full_from_the_start_gives_no_warning_before_the_error(tmp_path, monkeypatch, recwarn):
    def write(self):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(EventFile, "_write", write)
    events = EventFile(tmp_path)
    events.add_event(Event())
    assert not recwarn
    with pytest.warns(UserWarning, match="Cannot write the curves"):
        events.add_event(Event(), step=1)


def test_a_stable_baselines3_zip_is_recognised(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "ppo.zip", "w") as archive:
        archive.writestr("_stable_baselines3_version", "2.9.0")
    for call in (rp.load, lambda path: rp.warm_start(rp.PPO(), path), rp.PPO.load_from_checkpoint):
        with pytest.raises(rp.CheckpointError, match="is a Stable-Baselines3 model"):
            call(path)


def test_a_checkpoint_of_another_algorithm_is_named(tmp_path, capsys):
    rp.PPO(observation_space=BOX, action_space=gym.spaces.Discrete(2)).save(path := tmp_path / "a.ckpt")
    with pytest.raises(rp.CheckpointError, match="holds a PPO, which a DQN cannot"):
        rp.load(path, rp.DQN)
    assert main(["fit", "--ckpt_path", str(path), "--model", "DQN"]) == 1
    assert "holds a PPO" in capsys.readouterr().err


def test_hidden_sizes_are_blamed_only_if_they_differ(tmp_path):
    spaces = {"observation_space": BOX, "action_space": gym.spaces.Discrete(2), "activation": "relu"}
    rp.BC(**spaces).save(path := tmp_path / "a.ckpt")
    with pytest.raises(rp.CheckpointError, match=r"here\. Use its hidden_sizes \(\[64, 64\]\)\.$"):
        rp.warm_start(rp.PPO(hidden_sizes=[8], **spaces), path)
    with pytest.raises(rp.CheckpointError, match=r"here\. BC, MARWIL and IQL can start PPO"):
        rp.warm_start(rp.DQN(hidden_sizes=[64, 64], **spaces), path)


def test_other_observation_keys_are_named_as_the_cause(tmp_path):
    both = gym.spaces.Dict(a=BOX, b=BOX)
    rp.BC(observation_space=both, action_space=BOX).save(path := tmp_path / "a.ckpt")
    for space in (gym.spaces.Dict(a=BOX, c=BOX), gym.spaces.Dict(a=BOX)):
        with pytest.raises(rp.RLPolicyError, match="Give both runs the same observation_keys"):
            rp.warm_start(rp.PPO(observation_space=space, action_space=BOX), path)


def test_a_replay_file_with_an_impossible_action_is_refused(tmp_path):
    def fit(steps, **options):
        trainer = rp.Trainer(steps, strategy="stock", **SILENT)
        trainer.fit(rp.DQN(), datamodule=rp.ReplayDataModule(ENV, minibatch_size=4), **options)
        return trainer

    fit(10).save_checkpoint(path := tmp_path / "a.ckpt")
    [file] = tmp_path.glob("*.replay")
    saved = torch.load(file)
    saved["replay_buffers"][""]["columns"]["actions"][3] = 2
    torch.save(saved, file)
    with pytest.raises(rp.CheckpointError, match=r"actions that are not in Discrete\(2\)"):
        fit(20, ckpt_path=path)


@pytest.mark.parametrize("kept", [0, 20, 30, 36])
def test_a_video_that_ffmpeg_has_not_finished_is_noticed(kept, tmp_path):
    whole = b"".join((12).to_bytes(4) + name + b"data" for name in (b"ftyp", b"mdat", b"moov"))
    (path := tmp_path / "a.mp4").write_bytes(whole[:kept])
    assert is_whole_mp4(path) == (kept == len(whole))


def test_a_full_disk_is_one_line_whoever_meets_it(monkeypatch, capsys):
    def run(arguments):
        raise OSError(int(arguments[0]), "", "out.csv")

    monkeypatch.setattr("rlpolicy.cli.inspect.run", run)
    assert main(["inspect", str(errno.ENOSPC)]) == 1
    said = "error: Cannot write out.csv: No space left on device. Free some space, or write elsewhere.\n"
    assert capsys.readouterr().err == said
    with pytest.raises(OSError, match=r"out\.csv"):
        main(["inspect", str(errno.EIO)])
