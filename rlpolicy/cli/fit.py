"""`rlpolicy fit`."""

import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from rlpolicy.callbacks.quiet import quiet_lightning
from rlpolicy.checkpoints.format import KEY
from rlpolicy.checkpoints.whole_file import whole_file
from rlpolicy.cli import yaml_text
from rlpolicy.cli.building import FitCLI
from rlpolicy.cli.evaluation_options import names_own_code
from rlpolicy.cli.settings import read_command_line
from rlpolicy.cli.start import starting_point
from rlpolicy.credentials import HIDDEN, hidden_options
from rlpolicy.envs.factory import are_known_wrappers, is_known_env
from rlpolicy.errors import CheckpointError, ConfigError, shown_path
from rlpolicy.loading import class_name
from rlpolicy.policy.policy import Policy


class _KeepConfig(Callback):
    """Puts the settings in the run's folder and in its checkpoints."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.config = config

    def on_train_start(self, trainer: Any, policy: Any) -> None:
        folder = Path(trainer.log_dir)
        if trainer.is_global_zero and not trainer.fast_dev_run and (trainer.loggers or trainer.checkpoint_callbacks):
            self.config["seed_everything"] = self._seed(trainer)
            options = self.config["model"]["init_args"]
            options.update({name: value for name, value in policy.former_settings.items() if name in options})
            try:
                with whole_file(folder / "config.yaml", keep_suffix=False) as temporary:
                    temporary.write_text(yaml_text.dump(self.config), encoding="utf-8")
            except OSError as error:
                raise CheckpointError(
                    f"Cannot write to {folder}: {error}. Check its permissions and free space."
                ) from None

    def _seed(self, trainer: Any) -> Any:
        """A resubmitted job draws a seed again, but the one that repeats the run is its first."""
        job = trainer.run_folder.job
        return job.seed if job.drawn and job.seed is not None else self.config["seed_everything"]

    def on_save_checkpoint(self, trainer: Any, policy: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint.setdefault(KEY, {})["config"] = self.config


def _what_next(cli: FitCLI, command: str) -> None:
    trainer, data = cli.trainer, cli.run_config["data"]
    if not (trainer.is_global_zero and (path := shown_path(trainer.last_checkpoint.last_model_path))):
        return
    folder = Path(path).parents[1]
    words = ["rlpolicy", command, "--ckpt_path", path]
    policies = [module for module in cli.model.modules() if isinstance(module, Policy)]
    built_in = all(
        type(p).__module__.startswith("rlpolicy.") and not (p.encoder_setting or p.scripted_by) for p in policies
    )
    if data["env"] is None and command == "test":
        print(f"Estimate its return: rlpolicy estimate --ckpt_path {shlex.quote(path)} --path MORE_DATA")
        return
    is_known = (data["env"] is None or is_known_env(data["env"])) and are_known_wrappers(data["wrappers"])
    resumes_alone = not (data.get("prelearner") or names_own_code(cli.evaluation) or trainer.recording)
    if not (built_in and is_known) or (command == "fit" and not resumes_alone):
        words += ["--config", str(folder / "config.yaml")]  # a checkpoint alone may not name code to import
    needed = cli.run_config if command == "fit" else {"data": data}
    words += [word for option in hidden_options(needed) for word in (f"--{option}", HIDDEN)]
    print(f"{'Test' if command == 'test' else 'Resume'} it: {shlex.join(words)}")


def run(arguments: list[str]) -> None:
    """Train, or resume."""
    line = read_command_line(arguments)
    start = starting_point(line)
    with quiet_lightning():
        cli = FitCLI(start.policy_class, start.name or class_name(start.policy_class), start.settings, line.rest)
    cli.trainer.run_folder.seed_is_drawn, cli.trainer.run_folder.chosen = cli.seed_is_drawn, start.newest
    cli.trainer.callbacks.insert(0, _KeepConfig(cli.run_config))  # type: ignore[attr-defined]
    try:
        paths = {name: path for name in ("ckpt_path", "init_from") if (path := cli.config[name]) is not None}
        cli.trainer.fit(cli.model, datamodule=cli.datamodule, **paths)
    except MisconfigurationException as error:
        raise ConfigError(str(error)) from error
    except RuntimeError as error:
        if not str(error).startswith("Early stopping conditioned on"):
            raise
        raise ConfigError(str(error)) from error
    except SystemExit:  # how a run ends on a signal
        with suppress(OSError):  # Ctrl-C has ended the reader of a pipe too
            _what_next(cli, "fit")
        raise
    _what_next(cli, "test")
