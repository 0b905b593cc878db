"""`rlpolicy fit`: build a policy, a DataModule and a Trainer from the settings, and train."""

import argparse
import inspect
import json
import os
import secrets
import shlex
from contextlib import suppress
from typing import Any

import lightning.pytorch as pl
import torch
from jsonargparse import Namespace, register_unresolvable_import_paths
from lightning.pytorch.utilities import LightningEnum
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from rlpolicy.arguments import SPACE_ARGUMENTS, count, record
from rlpolicy.callbacks.lightning_internals import quiet_lightning
from rlpolicy.checkpoints.format import KEY
from rlpolicy.checkpoints.outputs import whole_file
from rlpolicy.cli.config import SECTIONS, Settings, read_schema, shipped_configs
from rlpolicy.cli.help import short_help
from rlpolicy.cli.parser import ClassParser, read_command_line
from rlpolicy.cli.saved import KNOWN_ENCODERS, RunStart, eval_options_with_own_code, run_start
from rlpolicy.cli.scenarios import read_scenarios
from rlpolicy.cli.scores import SCORES_FILE, leave_scores
from rlpolicy.credentials import HIDDEN, hidden, hidden_options, refuse_hidden
from rlpolicy.data.offline.module import OfflineDataModule
from rlpolicy.data.replay import ReplayDataModule
from rlpolicy.data.rollout import RolloutDataModule
from rlpolicy.envs.factory import are_known_wrappers, is_known_env
from rlpolicy.errors import CheckpointError, ConfigError, RLPolicyError, shown_path
from rlpolicy.loading import MODELS, class_name
from rlpolicy.multiagent.container import MultiAgent
from rlpolicy.policy.policy import Policy
from rlpolicy.storage import as_path
from rlpolicy.trainer import Trainer
from rlpolicy.yaml_files import dump_yaml

register_unresolvable_import_paths(torch)  # as LightningCLI does, so that a default such as torch.relu has a name

_USAGE = """\
rlpolicy fit --model PPO --env CartPole-v1 --total_steps 100000 [options]
       rlpolicy fit --config ppo/cartpole [options]
       rlpolicy fit --model BC --data.path logs/ --total_steps 20000 [options]
       rlpolicy fit --ckpt_path CKPT --total_steps 200000 [options]"""

# The untyped options, with their help. They reach the classes as they are written: with a type, jsonargparse would
# import or open what they name, and a checkpoint could no longer hold them.
_ENCODER_OPTIONS = {
    "encoder": "Your own nn.Module as the encoder: module:Name, or '{class_path: module:Name, init_args: {...}}'."
}
_MULTI_AGENT_OPTIONS = {
    "policies": "Names, each with PPO, '{class_path: PPO, init_args: {...}}', '{checkpoint: PATH}', random, "
    "'{script: module:function}' or '{past: NAME}'. One at a time: --model.policies.NAME PPO.",
    "mapping": "Agents or patterns, each with a policy's name: '{\"adversary_*\": hunter}'. With a list of these, "
    "episodes take each in turn. Null gives agent adversary_0 the policy adversary_0 or adversary.",
    "policies_to_train": "The names of the policies that learn. Null means all that can.",
}
_ENV_OPTIONS = {
    "env": "A Gymnasium or PettingZoo id, or your own class as my_envs:Name or my_envs.py:Name. Short: --env.",
    "env_kwargs": "Arguments of the environment: --data.env_kwargs.NAME VALUE, or all as '{NAME: VALUE}'.",
    "wrappers": "Names in gymnasium.wrappers or import paths, alone or with arguments, applied in order: "
    "'[FlattenObservation, {TimeLimit: {max_episode_steps: 200}}]'.",
    "episode_metrics": "Keys of info or of the observation to log for each episode: '[battle_won]' for the last "
    "value, or '{cost: sum, kpi.fill_rate: mean}'.",
}
_ONLINE_OPTIONS = {"curriculum": "Attributes of the environment with schedules: '{noise: [[0, 0.1], [50%, 0.5]]}'."}
_ROLLOUT_OPTIONS = {
    "per_policy": "Settings for single members of a MultiAgent: '{fast: {epochs: 4}, q: {buffer_size: 50000}}', or "
    "--data.per_policy.NAME.OPTION VALUE."
}
_REPLAY_OPTIONS = {
    "demonstrations": "Recorded episodes that fill a share of every minibatch: a file, a folder, a glob or a list of "
    "those. With options for reading them: '{path: demos/, schema: columns.yaml, dones: truncated}'."
}
_FILE_OPTIONS = {
    "path": "Recorded episodes: a file, a folder, a glob or a list of those. The environment is then optional.",
    "schema": "The files' own names of the columns: a YAML file, or '{obs: [price, stock], rewards: profit}'.",
    "observation_space": "In place of the environment's, the files' or an inferred one: '{type: Box, shape: [4]}'.",
    "action_space": "Likewise: '{type: Discrete, n: 3}' or '{type: Box, low: -2, high: 2, shape: [1]}'.",
    "prelearner": "Your own subclass of rlpolicy.PreLearner, as module:Name.",
}
_EVAL_OPTIONS = {
    "eval_env": "Evaluate in this environment, in place of the training one and its env_kwargs.",
    "eval_env_kwargs": "Arguments of eval_env; without one, changes to those of the training environment: "
    "--trainer.eval_env_kwargs.NAME VALUE.",
    "eval_wrappers": "Wrappers in place of the training environment's.",
    "eval_scenarios": "The episodes of each evaluation: a YAML, JSON or CSV file, or a list such as [1,2,3].",
    "eval_opponents": "In a game, also play from every seat against these, and log wins, draws and losses: "
    "'{random: random, rule: module:function, old: runs/version_0}', or --trainer.eval_opponents.NAME WHO.",
    "best_metric": "What chooses best.ckpt: return, length or a key of data.episode_metrics. Null means return; with "
    "eval_opponents, the share of those games that are won, with a draw as half a win.",
}


def run(arguments: list[str]) -> None:
    """Train, or resume."""
    line = read_command_line(arguments)
    start = run_start(line)
    with quiet_lightning():
        builder = _RunBuilder(start, line.rest)
        if builder.options.print_config:
            print(dump_yaml(hidden(builder.config)), end="")
            raise SystemExit(0)
        policy, data, trainer = builder.build()
    config = hidden(builder.config)
    trainer.callbacks.insert(0, _SaveConfig(config))  # type: ignore[attr-defined]
    try:
        trainer.fit(policy, datamodule=data, ckpt_path=builder.options.ckpt_path, init_from=builder.options.init_from)
    except MisconfigurationException as error:
        raise ConfigError(str(error)) from error
    except RuntimeError as error:
        if not str(error).startswith("Early stopping conditioned on"):
            raise
        raise ConfigError(str(error)) from error
    except SystemExit:  # how a run ends on a signal
        with suppress(OSError):  # Ctrl-C has ended the reader of a pipe too
            _suggest("fit", trainer, policy, config)
        raise
    if SCORES_FILE in os.environ and trainer.is_global_zero:
        leave_scores(_last_metrics(trainer))
    _suggest("test", trainer, policy, config)


def _last_metrics(trainer: Trainer) -> dict[str, float]:
    """What the run logged last. One that had ended before this command began has them only in its folder."""
    if not trainer.callback_metrics and (checkpoint := trainer.last_checkpoint.last_model_path):
        from rlpolicy.report.runs import read_runs  # no other run needs it at start-up

        with suppress(ConfigError):  # its logger keeps them elsewhere
            ended = read_runs([checkpoint.rsplit("checkpoints", 1)[0]], [])[-1]
            return {tag: ended.last(tag) for tag in ended.curves}
    return {tag: float(value) for tag, value in trainer.callback_metrics.items()}


class _RunBuilder:
    """Checks a run's settings against the arguments of its three classes, and builds those.

    Args:
        start: The algorithm and the merged settings.
        flags: The arguments that are not among those, such as `--trainer.callbacks+=Timer` and `--help`.

    Attributes:
        options: The typed options, with their defaults.
        config: Every setting as plain data, in the form of a config file that starts this run afresh.
    """

    def __init__(self, start: RunStart, flags: list[str]) -> None:
        self._start = start
        data_class = _data_class(start.policy_class, start.settings)
        self._classes: dict[str, type] = {"data": data_class, "model": start.policy_class, "trainer": Trainer}
        untyped = _untyped_options(start.policy_class, data_class)
        self._parser = parser = _fit_parser(self._classes, untyped)
        if "--help_all" in flags:  # help must work whatever else is wrong
            parser.parse_args(["--help"])
        if {"-h", "--help"} & set(flags):
            print(short_help(parser, _headings(self._classes)))
            raise SystemExit(0)
        if "seeds" in start.settings:
            raise ConfigError("A config describes one run, so it cannot hold seeds. Give --seeds 0-4 as a flag.")
        if "jobs" in start.settings or "--jobs" in {flag.partition("=")[0] for flag in flags}:
            raise ConfigError("--jobs runs seeds side by side, so give both as flags: --seeds 0-4 --jobs 2.")
        parser.refuse_unknown(start.settings)

        typed = start.settings | {section: dict(start.settings.get(section, {})) for section in SECTIONS}
        self._untyped = {
            "model": {name: typed["model"].pop(name) for name in untyped["model"] if name in typed["model"]},
            "data": {name: typed["data"].pop(name, None) for name in untyped["data"]},
            "trainer": {name: typed["trainer"].pop(name, None) for name in untyped["trainer"]},
        }
        # The run's config holds the scenarios themselves, so that a resume needs no file.
        self._untyped["trainer"]["eval_scenarios"] = read_scenarios(self._untyped["trainer"]["eval_scenarios"])
        self.options = parser.parse_args(flags, namespace=parser.parse_object(typed))
        if self.options.seed_everything is not None:
            count("seed_everything", self.options.seed_everything, 0, 2**32 - 1)
        self.config = self._as_config()

    def _as_config(self) -> Settings:
        dumped = json.loads(self._parser.dump(_with_plain_text(self.options), format="json", skip_unset=False))
        model, data, trainer = (self._untyped[section] for section in SECTIONS)
        return {
            "seed_everything": dumped["seed_everything"],
            "total_steps": dumped["total_steps"],
            **({} if dumped.get("init_from") is None else {"init_from": dumped["init_from"]}),
            "model": {
                "class_path": self._start.class_path or class_name(self._start.policy_class),
                "init_args": dumped.get("model", {}) | _with_import_paths(model),
            },
            "data": data | {name: value for name, value in dumped["data"].items() if name not in data},
            "trainer": dumped["trainer"] | trainer,
        }

    def build(self) -> tuple[Policy, pl.LightningDataModule, Trainer]:
        """Seed the process and build the objects. `config` gets the values that only this decides."""
        refuse_hidden(self.config)
        self._untyped["data"] = _checked_data_options(self._untyped["data"])
        self.config["data"] |= self._untyped["data"]
        if self._start.policy_class is MultiAgent and "policies" not in self._untyped["model"]:
            raise ConfigError("Which policies? Add --model.policies '{hunter: PPO, prey: random}', say.")
        seed_is_drawn = self.options.seed_everything is None
        if seed_is_drawn:  # the variable hands the first rank's seed to the others
            self.config["seed_everything"] = int(os.environ.get("PL_GLOBAL_SEED") or secrets.randbelow(2**31))
        pl.seed_everything(self.config["seed_everything"], workers=True)

        objects = self._parser.instantiate(self.options)
        arguments = {section: vars(objects.get(section, Namespace())) | self._untyped[section] for section in SECTIONS}
        data = self._classes["data"](**arguments["data"])
        policy = self._build_policy(arguments["model"])
        try:
            trainer = Trainer(self.options.total_steps, **arguments["trainer"])
        except RLPolicyError:
            raise
        except (MisconfigurationException, ValueError, TypeError, ImportError, RuntimeError) as error:
            raise ConfigError(f"The trainer options cannot work: {error}") from error
        trainer.job_tracker.use_command_line(seed_is_drawn, self._start.newest)
        return policy, data, trainer

    def _build_policy(self, arguments: Settings) -> Policy:
        # A parent's default is not passed, because a subclass may choose another for what it was not given.
        # Nor is a default that has changed since a release, because a resumed run keeps what it had.
        cls = self._start.policy_class
        passed = set(inspect.signature(cls.__init__).parameters) - set(cls.former_defaults)
        passed |= set(self._start.settings["model"])
        left_out = [
            name
            for name in arguments
            if name not in passed and self.options.model[name] == self._parser.get_default(f"model.{name}")
        ]
        policy = cls(**{name: value for name, value in arguments.items() if name not in left_out})
        chosen = record({name: policy.hparams[name] for name in left_out if name in policy.hparams})
        self.config["model"]["init_args"].update(chosen["init_args"])
        return policy


def _data_class(policy_class: type[Policy], settings: Settings) -> type:
    """The DataModule of files if some are given. Otherwise the one that the policy, or its members, learn from."""
    learns_from, model = policy_class.learns_from, settings["model"]
    if issubclass(policy_class, MultiAgent) and "policies" in model:
        learns_from = MultiAgent(**{name: model[name] for name in _MULTI_AGENT_OPTIONS if name in model}).learns_from
    if learns_from == "offline" or settings.get("data", {}).get("path") is not None:
        if learns_from == "rollout":
            raise ConfigError(
                "This model learns in an environment, not from data.path. Choose --model BC, MARWIL, IQL or CQL."
            )
        return OfflineDataModule
    is_replay = learns_from == "replay" and not settings.get("data", {}).get("per_policy")
    return ReplayDataModule if is_replay else RolloutDataModule


def _untyped_options(policy_class: type[Policy], data_class: type) -> dict[str, dict[str, str]]:
    """For each section, the untyped options that its class takes, with their help."""
    parameters = inspect.signature(policy_class.__init__).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    model = _MULTI_AGENT_OPTIONS if issubclass(policy_class, MultiAgent) else _ENCODER_OPTIONS
    online = _ONLINE_OPTIONS | (_REPLAY_OPTIONS if data_class is ReplayDataModule else _ROLLOUT_OPTIONS)
    return {
        "model": {name: text for name, text in model.items() if takes_any or name in parameters},
        "data": _FILE_OPTIONS | _ENV_OPTIONS if data_class is OfflineDataModule else _ENV_OPTIONS | online,
        "trainer": _EVAL_OPTIONS,
    }


def _fit_parser(classes: dict[str, type], untyped: dict[str, dict[str, str]]) -> ClassParser:
    description = "Train a policy. Flags win over config files, and both over a checkpoint's settings."
    parser = ClassParser("fit", usage=_USAGE, description=description, print_config=None)
    add, shipped = parser.add_argument, ", ".join(shipped_configs())
    add("-c", "--config", metavar="FILE", help=f"A YAML file, or one of: {shipped}. Repeatable.")
    add("--print_config", action="store_true", help="Print every setting as YAML, and stop.")
    steps = "Environment steps, or on recorded data gradient updates; those before a resume too."
    add("--total_steps", type=int | None, help=steps)
    add(
        "--seed_everything",
        "--seed",
        type=int | None,
        help="The seed, or --seed for short. Null draws one, and records it.",
    )
    add("--seeds", help="One run for each of these: a list, 0 1 2, or a range, 0-4.")
    add("--jobs", help="How many of the seeds run side by side. Null means one.")
    resume = "Resume from this checkpoint or run folder. last is this job's newest, or a fresh start if it has none."
    add("--ckpt_path", type=str | None, help=resume)
    add("--init_from", type=str | None, help="Begin a new run from this checkpoint's weights.")
    skipped = {"data": set(), "model": {*SPACE_ARGUMENTS, "encoder"}, "trainer": {"total_steps"}}
    groups: Any = parser.groups
    for section, cls in classes.items():
        skip = skipped[section] | set(untyped[section])
        parser.add_class_arguments(cls, section, skip=skip, instantiate=False, fail_untyped=False)
        for name, text in untyped[section].items():
            groups[section].add_argument(f"--{section}.{name}", metavar=name.upper(), help=text)
    groups["model"].description = _headings(classes)["model"]
    for action in parser._actions:
        if action.dest in SECTIONS:  # jsonargparse's way to give a section as a file, which we do not offer
            action.help = argparse.SUPPRESS
    return parser


def _headings(classes: dict[str, type]) -> dict[str, str]:
    return {
        "": "Flags win over config files, and both over a checkpoint's settings. The values shown are the defaults.",
        "model": f"--model chooses the algorithm: {', '.join(MODELS)}, or your own as module:Name. "
        f"The options of {classes['model'].__name__}:",
        "data": f"Its data ({classes['data'].__name__}):",
        "trainer": "The Trainer's common options:",
    }


def _checked_data_options(options: Settings) -> Settings:
    """The DataModule's untyped options, with a schema's file read. They must name an environment, or files."""
    if "path" not in options:
        if options["env"] is None:
            raise ConfigError("Which environment? Add --env CartPole-v1, say, or --config ppo/cartpole.")
        if isinstance(reading := options.get("demonstrations"), dict) and "schema" in reading:
            return options | {"demonstrations": reading | {"schema": read_schema(reading["schema"])}}
        return options
    if (paths := options["path"]) is None:
        raise ConfigError("Which data? This model learns from recorded episodes. Add --data.path logs/, say.")
    paths = [str(path) for path in paths] if isinstance(paths, list) else str(paths)  # a folder may be named 2024
    return options | {"path": paths, "schema": read_schema(options["schema"])}


def _with_plain_text(value: Any) -> Any:
    """Options that jsonargparse can dump. It cannot where Lightning uses an enum as text, as `Timer` does."""
    if isinstance(value, Namespace):
        return Namespace(**{name: _with_plain_text(item) for name, item in vars(value).items()})
    if isinstance(value, list):
        return [_with_plain_text(item) for item in value]
    return value.value if isinstance(value, LightningEnum) else value


def _with_import_paths(value: Any) -> Any:
    """Settings with each class, which a checkpoint's members may have brought, as its import path."""
    if isinstance(value, dict):
        return {key: _with_import_paths(item) for key, item in value.items()}
    return f"{value.__module__}:{value.__qualname__}" if isinstance(value, type) else value


class _SaveConfig(pl.Callback):
    """Puts the settings in the run's folder, as `config.yaml`, and in its checkpoints."""

    def __init__(self, config: Settings) -> None:
        self._config = config

    def on_train_start(self, trainer: Trainer, policy: Policy) -> None:  # type: ignore[override]
        folder = as_path(str(trainer.log_dir))  # every rank must ask for it
        if not trainer.is_global_zero or trainer.fast_dev_run or not (trainer.loggers or trainer.checkpoint_callbacks):  # type: ignore[attr-defined]
            return
        job = trainer.job_tracker.job
        if job.drawn and job.seed is not None:  # a resubmitted job draws a seed again, but its first repeats the run
            self._config["seed_everything"] = job.seed
        options = self._config["model"]["init_args"]
        options.update({name: value for name, value in policy.former_settings.items() if name in options})
        try:
            with whole_file(folder / "config.yaml", keep_suffix=False) as temporary:
                temporary.write_text(dump_yaml(self._config), encoding="utf-8")
        except OSError as error:
            raise CheckpointError(
                f"Cannot write to {folder}: {error.strerror or error}. Check its permissions and free space."
            ) from None

    def on_save_checkpoint(self, trainer: pl.Trainer, policy: pl.LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint.setdefault(KEY, {})["config"] = self._config


def _suggest(command: str, trainer: Trainer, policy: Policy, config: Settings) -> None:
    """Print the command that comes next: `test` after a finished run, or `fit` to resume one that was stopped."""
    path, data = shown_path(trainer.last_checkpoint.last_model_path), config["data"]
    if not (trainer.is_global_zero and path):
        return
    if command == "test" and data["env"] is None:
        print(f"Estimate its return: rlpolicy estimate --ckpt_path {shlex.quote(path)} --path MORE_DATA")
        return
    # A checkpoint alone may not name code to import or a folder to write to, so those need the run's config.
    members = [module for module in policy.modules() if isinstance(module, Policy)]
    needs_config = (
        any(not type(m).__module__.startswith("rlpolicy.") or m.scripted_by for m in members)
        or any(member.encoder_setting not in KNOWN_ENCODERS for member in members)
        or (data["env"] is not None and not is_known_env(data["env"]))
        or not are_known_wrappers(data["wrappers"])
    )
    if command == "fit" and (
        data.get("prelearner")
        or "://" in str(data.get("path"))
        or eval_options_with_own_code(config["trainer"])
        or trainer.recording
    ):
        needs_config = True
    words = ["rlpolicy", command, "--ckpt_path", path]
    if needs_config:
        words += ["--config", str(as_path(path).parents[1] / "config.yaml")]
    for option in hidden_options(config if command == "fit" else {"data": data}):
        words += [f"--{option}", HIDDEN]
    print(f"{'Test' if command == 'test' else 'Resume'} it: {shlex.join(words)}")
