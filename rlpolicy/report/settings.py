"""What a run was asked to do, as text that is equal for the seeds of one configuration."""

import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml

from rlpolicy.checkpoints.migrations import derive_run_record
from rlpolicy.checkpoints.outputs import RUN_RECORD, read_run_record
from rlpolicy.credentials import hidden
from rlpolicy.errors import CheckpointError, ConfigError
from rlpolicy.storage import AnyPath
from rlpolicy.yaml_files import MAX_VALUES, PlainLoader, read_yaml

ALGORITHM = "algorithm"

_MAX_YAML_BYTES = 2**20
# The beginnings of names that say where a run writes, what it shows and how it survives a fault, not what it does.
_IGNORED = (
    *("trainer.default_root_dir", "trainer.logger", "trainer.record_dir", "trainer.timeline_dir", "trainer.profiler"),
    *("trainer.eval_csv", "trainer.checkpoint_every_", "trainer.enable_", "trainer.log_every_"),
    *("trainer.progress_metrics", "trainer.eval_video"),
    *("worker_timeout", "worker_restarts", "restart_on", "save_buffer"),
)
_FOLDERS = ("dirpath", "save_dir")


@dataclass
class RunSettings:
    """The settings of one run folder.

    Attributes:
        values: As text, by the options' names without `model.` or `data.`. Null ones are left out.
        ended_early: `target_return`, `EarlyStopping` or a NaN has ended the run.
        spaces: A digest of the spaces, which tells apart environments that are functions of the same name.
        resumes: The folder whose run this one goes on with, relative to this one, if it is recorded.
        problems: Why a file was not used.
    """

    values: dict[str, str] = field(default_factory=dict)
    seed: int | None = None
    total_steps: int | None = None
    ended_early: bool = False
    spaces: str = ""
    resumes: str | None = None
    problems: list[str] = field(default_factory=list)


def read_run_settings(folder: AnyPath) -> RunSettings:
    """Those of the folder's `run.json`, or else those that its other files show."""
    try:
        record = read_run_record(folder)
    except ValueError as error:
        return RunSettings(problems=[f"{RUN_RECORD} is passed over: {error}"])
    has_settings = isinstance(record.get("settings"), dict) and ALGORITHM in record["settings"]
    return _from_record(record) if has_settings else _without_a_record(folder)


def _from_record(record: dict[str, Any]) -> RunSettings:
    values, seed, resumes = dict(record["settings"]), record.get("seed"), record.get("resumes")
    found = RunSettings(ended_early=bool(record.get("ended_early")))
    found.seed = seed if type(seed) is int else None
    found.resumes = resumes if isinstance(resumes, str) else None
    if type(values.get("total_steps")) is int:
        found.total_steps = values["total_steps"]
        values.pop("trainer.max_time", None)  # it can only leave the run unfinished
    if isinstance(path := values[ALGORITHM], str) and path.startswith("rlpolicy."):
        values[ALGORITHM] = path.replace(":", ".").rpartition(".")[2]
    kept = {name: value for name, value in values.items() if not str(name).startswith(_IGNORED)}
    try:
        _check_size([kept, record.get("spaces")], itertools.count())
    except ValueError:
        found.problems.append(f"settings past the limit of {MAX_VALUES:,} values are passed over")
        return found
    found.values = dict(_flattened(hidden(kept)))
    if spaces := record.get("spaces"):
        found.spaces = hashlib.sha256(ascii(_text(spaces)).encode()).hexdigest()[:6]
    return found


def _check_size(value: Any, counter: Iterator[int], depth: int = 0) -> None:
    """A small checkpoint can hold a huge value, whose parts refer to each other many times over."""
    if next(counter) > 10 * MAX_VALUES or depth > 100:
        raise ValueError
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _check_size(item, counter, depth + 1)


def _flattened(values: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        elif value is not None:
            yield f"{prefix}{name}", _text(value)


def _text(value: Any) -> str:
    """Equal values get the same text: 1 and 1.0, a tuple and a list, mappings in any order."""
    if isinstance(value, dict):
        items = (f"{key}: {_text(item)}" for key, item in value.items() if key not in _FOLDERS)
        return f"{{{', '.join(sorted(items))}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_text, value))}]"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


# Folders of rlpolicy 0.1.0, or of a plain lightning.Trainer


def _without_a_record(folder: AnyPath) -> RunSettings:
    """The checkpoint's copy of the config comes first, because people edit `config.yaml` to start the next run."""
    problems: list[str] = []
    config, hparams = (_read_mapping(folder / name, problems) for name in ("config.yaml", "hparams.yaml"))
    section = _read_section(folder / "checkpoints" / "last.ckpt", problems)
    saved = section["config"] if isinstance(section.get("config"), dict) else {}
    seed = hparams.pop("seed", None)  # it is no setting, or each seed would be a configuration
    if "policy" in section:
        hparams.pop(ALGORITHM, None)  # the checkpoint has the class's whole path
    found = _from_record(derive_run_record(saved or config, hparams, section))
    if saved and config:
        written = _from_record(derive_run_record(config, hparams, section))
        if (written.values, written.seed) != (found.values, found.seed):
            problems.append("config.yaml differs from the settings in last.ckpt, which are used")
    if found.seed is None and type(seed) is int:
        found.seed = seed
    found.problems += problems
    return found


class _HyperparameterLoader(PlainLoader):
    """Lightning writes tuples, classes and objects with Python's tags. This reads such a tag as a name."""

    def construct_named(self, tag: str, node: Any) -> Any:
        content = node.value
        if isinstance(node, yaml.MappingNode):
            content = self.construct_mapping(node, deep=True)
        elif isinstance(node, yaml.SequenceNode):
            content = tuple(self.construct_sequence(node, deep=True))
        name = tag.partition(":")[2]  # as in python/name:my_envs.Warehouse
        if not name:
            return content
        return {name: content} if content else name


_HyperparameterLoader.add_multi_constructor("tag:yaml.org,2002:", _HyperparameterLoader.construct_named)


def _read_mapping(path: AnyPath, problems: list[str]) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        if isinstance(content := read_yaml(path, _MAX_YAML_BYTES, _HyperparameterLoader), dict):
            return content
        reason = "it holds no settings"
    except ConfigError as error:
        reason = str(error).replace(str(path), path.name).removesuffix(".")
    problems.append(f"{path.name} is passed over: {reason}")
    return {}


def _read_section(path: AnyPath, problems: list[str]) -> dict[str, Any]:
    """rlpolicy's section of a checkpoint. For a run from Python, only that has its class, seed and length."""
    if not path.is_file():
        return {}
    from rlpolicy.checkpoints.files import read_checkpoint  # it imports torch, which other folders do not need

    try:
        section = read_checkpoint(path, mmap=True).get("rlpolicy")
    except CheckpointError as error:
        problems.append(f"last.ckpt is passed over: {str(error).replace(str(path), 'it').removesuffix('.')}")
        return {}
    return section if isinstance(section, dict) else {}
