"""Building a run's policy, DataModule and Trainer from its settings, with a typed option for each argument."""

import argparse
import inspect
import os
import secrets
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from rlpolicy.arguments import SPACE_ARGUMENTS, count, record
from rlpolicy.cli import yaml_text
from rlpolicy.cli.config_files import shipped_configs
from rlpolicy.cli.data_options import checked_options, data_class, untyped_options
from rlpolicy.cli.evaluation_options import EVAL_OPTIONS, take_evaluation
from rlpolicy.cli.parser import Parser, option_keys
from rlpolicy.cli.settings import SECTIONS
from rlpolicy.credentials import hidden, refuse_hidden
from rlpolicy.errors import ConfigError, RLPolicyError
from rlpolicy.loading import MODELS
from rlpolicy.multiagent.container import MultiAgent
from rlpolicy.policy.policy import Policy
from rlpolicy.trainer import Trainer

_ENCODER = {
    "encoder": "Your own nn.Module as the encoder: module:Name, or '{class_path: module:Name, init_args: {...}}'."
}
_MEMBERS = {
    "policies": "Names, each with PPO, '{class_path: PPO, init_args: {...}}', '{checkpoint: PATH}', random, "
    "'{script: module:function}' or '{past: NAME}'. One at a time: --model.policies.NAME PPO.",
    "mapping": "Agents or patterns, each with a policy's name: '{\"adversary_*\": hunter}'. With a list of these, "
    "episodes take each in turn. Null gives agent adversary_0 the policy adversary_0 or adversary.",
    "policies_to_train": "The names of the policies that learn. Null means all that can.",
}


def _data_class(model_class: type[Policy], settings: dict[str, Any]) -> Any:
    """The DataModule that the model declares; for a `MultiAgent`, that which its policies do."""
    declared, model = model_class.learns_from, settings.get("model", {})
    if issubclass(model_class, MultiAgent) and "policies" in model:
        declared = MultiAgent(**{name: model[name] for name in _MEMBERS if name in model}).learns_from
    return data_class(declared, settings.get("data", {}))


class FitCLI(LightningCLI):
    """Builds the policy, DataModule and Trainer from merged settings and the flags that are left.

    The policy's class is chosen beforehand, so that its arguments are typed options with help.
    """

    trainer: Trainer

    def __init__(self, model_class: type[Policy], model_name: str, settings: dict[str, Any], rest: list[str]) -> None:
        self._model_name, self._settings, self._rest = model_name, settings, rest
        self._data_class = _data_class(model_class, settings)
        self._untyped_data = untyped_options(self._data_class)
        takes = inspect.signature(model_class.__init__).parameters
        is_open = any(p.kind is p.VAR_KEYWORD for p in takes.values())
        untyped = _MEMBERS if issubclass(model_class, MultiAgent) else _ENCODER
        self._untyped = {name: text for name, text in untyped.items() if name in takes or is_open}
        super().__init__(
            model_class,
            self._data_class,
            trainer_class=Trainer,
            save_config_callback=None,
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def init_parser(self, **kwargs: Any) -> LightningArgumentParser:
        return Parser(
            prog="rlpolicy fit",
            usage="rlpolicy fit --model PPO --env CartPole-v1 --total_steps 100000 [options]\n"
            "       rlpolicy fit --config ppo/cartpole [options]\n"
            "       rlpolicy fit --model BC --data.path logs/ --total_steps 20000 [options]\n"
            "       rlpolicy fit --ckpt_path CKPT --total_steps 200000 [options]",
            description="Train a policy. Flags win over config files, and both over a checkpoint's settings.",
        )

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        shipped = ", ".join(shipped_configs())
        parser.add_argument("-c", "--config", metavar="FILE", help=f"A YAML file, or one of: {shipped}. Repeatable.")
        parser.add_argument("--print_config", action="store_true", help="Print every setting as YAML, and stop.")
        steps = "Environment steps, or on recorded data gradient updates; those before a resume too."
        parser.add_argument("--total_steps", type=int | None, help=steps)
        parser.add_argument("--seed_everything", "--seed", type=int | None, help="Null draws one, and records it.")
        parser.add_argument("--seeds", help="One run for each of these, in turn: a list, 0 1 2, or a range, 0-4.")
        resume = (
            "Resume from this checkpoint or run folder. last is this job's newest, or a fresh start if it has none."
        )
        parser.add_argument("--ckpt_path", type=str | None, help=resume)
        parser.add_argument("--init_from", type=str | None, help="Begin a new run from this checkpoint's weights.")

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        assert self.model_class is not None
        parser.add_class_arguments(self._data_class, "data", skip=set(self._untyped_data), sub_configs=False)
        for name, text in self._untyped_data.items():
            # Untyped, so that the parser hands them on as they are and imports nothing that they name.
            parser.groups["data"].add_argument(f"--data.{name}", metavar=name.upper(), help=text)  # type: ignore[index]
        skipped = {*SPACE_ARGUMENTS, "encoder", *self._untyped}
        parser.add_class_arguments(self.model_class, "model", skip=skipped, fail_untyped=False)
        for name, text in self._untyped.items():  # so that the policy gets names, which a checkpoint can hold
            parser.groups["model"].add_argument(f"--model.{name}", metavar=name.upper(), help=text)  # type: ignore[index]
        parser.groups["model"].description = (  # type: ignore[index]
            f"--model chooses the algorithm: {', '.join(MODELS)}, or your own class as module:Name. Its options:"
        )
        skipped = {"total_steps", *EVAL_OPTIONS}
        parser.add_class_arguments(Trainer, "trainer", skip=skipped, instantiate=False, fail_untyped=False)
        for name, text in EVAL_OPTIONS.items():
            parser.groups["trainer"].add_argument(f"--trainer.{name}", metavar=name.upper(), help=text)  # type: ignore[index]

    def parse_arguments(self, parser: Any, args: Any) -> None:
        if {"-h", "--help"} & set(self._rest):
            for action in parser._actions:
                if action.dest in SECTIONS:  # jsonargparse's way to give a section as a file
                    action.help = argparse.SUPPRESS
            parser.parse_args(["--help"])
        if "seeds" in self._settings:
            raise ConfigError("A config describes one run, so it cannot hold seeds. Give --seeds 0-4 as a flag.")
        parser.refuse_unknown(option_keys(self._settings, SECTIONS))
        data = dict(self._settings.get("data", {}))
        self.environment = {name: data.pop(name, None) for name in self._untyped_data}
        rest = [flag for flag in self._rest if flag.partition("=")[0] != "--print_config"]
        model = dict(self._settings.get("model", {}))
        self.objects = {name: model.pop(name) for name in self._untyped if name in model}
        trainer = dict(self._settings.get("trainer", {}))
        self.evaluation = take_evaluation(trainer)
        typed = parser.parse_object(self._settings | {"data": data, "model": model, "trainer": trainer})
        self.config = parser.parse_args(rest, namespace=typed)
        if self.config.seed_everything is not None:
            count("seed_everything", self.config.seed_everything, 0, 2**32 - 1)
        if rest != self._rest:
            print(yaml_text.dump(hidden(self.full_config())), end="")
            raise SystemExit(0)
        refuse_hidden(self.full_config())
        self.environment = checked_options(self.environment)
        if "policies" in self._untyped and "policies" not in self.objects and self.model_class is MultiAgent:
            raise ConfigError("Which policies? Add --model.policies '{hunter: PPO, prey: random}', say.")
        self.seed_is_drawn = self.config.seed_everything is None
        if self.seed_is_drawn:  # the variable hands the first rank's seed to the others
            self.config.seed_everything = int(os.environ.get("PL_GLOBAL_SEED") or secrets.randbelow(2**31))

    def before_instantiate_classes(self) -> None:
        self.run_config = hidden(self.full_config())
        self.config.data = Namespace(**vars(self.config.data) | self.environment)
        self.config.model = Namespace(**vars(self.config.model) | self.objects)
        # A parent's default is not passed, because a subclass may choose another for what it was not given.
        # Nor is one that has changed, because a resumed run keeps what it had.
        own = set(inspect.signature(self.model_class.__init__).parameters)  # type: ignore[misc]
        own -= set(getattr(self.model_class, "former_defaults", ()))
        self._inherited = [
            name
            for name, value in vars(self.config.model).items()
            if name not in (*own, *self._settings.get("model", {}))
            and value == self.parser.get_default(f"model.{name}")
        ]
        for name in self._inherited:
            del self.config.model[name]

    def after_instantiate_classes(self) -> None:
        used = record({name: self.model.hparams[name] for name in self._inherited if name in self.model.hparams})
        self.run_config["model"]["init_args"].update(used["init_args"])

    def instantiate_trainer(self, **kwargs: Any) -> Any:
        try:
            return super().instantiate_trainer(total_steps=self.config.total_steps, **self.evaluation, **kwargs)
        except RLPolicyError:
            raise
        except (MisconfigurationException, ValueError, TypeError, ImportError, RuntimeError) as error:
            raise ConfigError(f"The trainer options cannot work: {error}") from error

    def full_config(self) -> dict[str, Any]:
        """Every setting as plain data, in the form of a config file that starts this run afresh."""
        dumped = yaml_text.parse(self.parser.dump(self.config, format="json", skip_unset=False), "the settings")
        return {
            "seed_everything": dumped["seed_everything"],
            "total_steps": dumped["total_steps"],
            **({} if dumped.get("init_from") is None else {"init_from": dumped["init_from"]}),
            "model": {"class_path": self._model_name, "init_args": dumped.get("model", {}) | _with_paths(self.objects)},
            "data": self.environment | {k: v for k, v in dumped["data"].items() if k not in self._untyped_data},
            "trainer": dumped["trainer"] | self.evaluation,
        }


def _with_paths(value: Any) -> Any:
    """Settings with each class, which a checkpoint's members may have brought, as its import path."""
    if isinstance(value, dict):
        return {key: _with_paths(item) for key, item in value.items()}
    return f"{value.__module__}:{value.__qualname__}" if isinstance(value, type) else value
