"""Where `rlpolicy fit` starts: afresh, from a checkpoint's weights, or where a run has left off."""

from pathlib import Path
from typing import Any, NamedTuple

from rlpolicy.callbacks.run_folder import means_last
from rlpolicy.checkpoints.files import locate, read_checkpoint
from rlpolicy.checkpoints.format import section_of
from rlpolicy.checkpoints.jobs import FREE, last_checkpoints
from rlpolicy.cli.saved import policy_class, saved_settings, starting_class, starting_settings
from rlpolicy.cli.settings import CommandLine, describes_a_job, merged
from rlpolicy.credentials import hidden
from rlpolicy.errors import ConfigError
from rlpolicy.policy.policy import Policy
from rlpolicy.restoring import saved_class


class Start(NamedTuple):
    """The user's settings, over those that a checkpoint supplies.

    Attributes:
        name: The policy's class as the user wrote it, if they did.
        newest: The checkpoint that `--ckpt_path last` means, if the command describes no job of its own.
    """

    policy_class: type[Policy]
    name: str | None
    settings: dict[str, Any]
    newest: Path | None


def starting_point(line: CommandLine) -> Start:
    """A command that describes a whole job needs nothing from `last`: the Trainer finds that job's checkpoint."""
    settings = line.settings
    name = settings.get("model", {}).pop("class_path", None)
    cls = None if name is None else policy_class(name)
    resumed, newest = settings.get("ckpt_path"), None
    if means_last(resumed):
        resumed = newest = None if describes_a_job(settings) else _newest(settings)
    if resumed is not None:
        path = locate(str(resumed))
        checkpoint = read_checkpoint(path)
        cls = cls or saved_class(checkpoint)
        if line.flags.get("init_from") is not None:
            raise ConfigError("--ckpt_path resumes a run, and --init_from begins a new one. Give one of them.")
        settings.pop("init_from", None)  # the run's own config tells how it began
        if newest is not None and (changed := _first_change(settings, checkpoint)):
            raise ConfigError(
                f"--ckpt_path last goes on in the run's own folder, so {changed} cannot change. To resume with "
                f"another value in a new folder, write --ckpt_path {newest.parents[1]}."
            )
        try:
            settings = merged(saved_settings(checkpoint, path, settings, line.rest), settings)
        except ConfigError as error:
            if newest is None:
                raise
            # With --env added, the command would describe a job of its own.
            raise ConfigError(f"{error} Then write --ckpt_path {newest.parents[1]} in place of last.") from None
    elif settings.get("init_from") is not None:
        checkpoint = read_checkpoint(str(settings["init_from"]))
        cls = cls or starting_class(checkpoint, settings)
        settings = merged(starting_settings(checkpoint, cls, settings), settings)
    return Start(cls or policy_class("PPO"), name, settings, newest)


def _first_change(settings: dict[str, Any], checkpoint: dict[str, Any]) -> str | None:
    section = section_of(checkpoint)
    for part, call in (("model", section["policy"]), ("data", section.get("data", {}))):
        saved = hidden(call.get("init_args", {}))
        for name, value in hidden(settings.get(part, {})).items():
            is_repeated = name in ("policies", "encoder", "wrappers", *FREE, *call.get("unsaved", ()))
            if not is_repeated and not _holds(saved.get(name), value):
                return f"{part}.{name}"
    return None


def _holds(saved: Any, given: Any) -> bool:
    """Whether merging `given` into `saved` changes nothing."""
    if isinstance(saved, dict) and isinstance(given, dict):
        return all(_holds(saved.get(key), value) for key, value in given.items())
    return bool(saved == given)


def _newest(settings: dict[str, Any]) -> Path:
    root = Path(str(settings.get("trainer", {}).get("default_root_dir") or "runs")).expanduser()
    if not (files := last_checkpoints([root])):
        raise ConfigError(
            f"There is no checkpoint in {root} to resume. Give --trainer.default_root_dir, or to start afresh, --env."
        )
    return files[0]
