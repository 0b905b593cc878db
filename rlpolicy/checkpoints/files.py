"""Writing a checkpoint whole or not at all, and reading one without running code from it.

Replay buffers are large, and only a resumed run needs them, so they go in a replay file beside the checkpoint.
"""

import glob
import pickle
import re
import uuid
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import CheckpointIO

from rlpolicy.checkpoints.format import BUFFERS, IS_EARLIER, loadable
from rlpolicy.checkpoints.outputs import whole_file
from rlpolicy.errors import CheckpointError, StorageError
from rlpolicy.storage import AnyPath, PathOrUrl, as_path, as_public_path, is_file, local_copy, modified_at

REPLAY_VERSION = 1
_REPLAY_FILE = "replay_file"  # takes the place of BUFFERS in a DataModule's state


class WriteError(CheckpointError):
    """A checkpoint could not be written, as on a full disk. A later attempt may succeed."""


def write_checkpoint(checkpoint: dict[str, Any], path: PathOrUrl) -> None:
    """Replace `path` atomically, so that a failed write leaves the previous checkpoint."""
    path, checkpoint = as_path(path), loadable(checkpoint)
    try:
        with whole_file(path, keep_suffix=False) as temporary, temporary.open("wb") as file:
            torch.save(checkpoint, file)
    except StorageError as error:
        raise WriteError(str(error)) from None
    except (OSError, RuntimeError) as error:  # torch reports a full disk as a RuntimeError
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        reason = getattr(cause, "strerror", None) or cause
        raise WriteError(
            f"Cannot write the checkpoint {path}: {reason}. Check the folder's permissions and free space."
        ) from error


def locate(path: PathOrUrl) -> AnyPath:
    """The checkpoint file at `path`, which may also be a run's folder."""
    path = as_path(path)
    for candidate in (path, path / "checkpoints" / "last.ckpt", path / "last.ckpt"):
        if is_file(candidate):
            return candidate
    found = sorted([*path.glob("checkpoints/*.ckpt"), *path.glob("*/checkpoints/*.ckpt")], key=modified_at)
    hint = f"Did you mean {found[-1]}?" if found else "A run keeps one in checkpoints/last.ckpt."
    raise CheckpointError(f"There is no checkpoint at {path}. {hint}")


def read_checkpoint(path: PathOrUrl, mmap: bool = False) -> dict[str, Any]:
    """The tensors (on the CPU) and plain data in the file."""
    path = locate(path)
    with local_copy(path) as file:
        return _read(file, path, mmap)


def _read(file: Path, path: AnyPath, mmap: bool) -> dict[str, Any]:
    """Read `file`, which messages call `path`."""
    damaged = f"{path} is cut short, damaged or not a checkpoint. Copy it again, or use an earlier one."
    try:
        # torch.load skips the archive's checksums, and would load a flipped bit as a weight.
        with zipfile.ZipFile(file) as archive:
            if "_stable_baselines3_version" in archive.namelist():
                raise CheckpointError(
                    f"{path} is a Stable-Baselines3 model, which rlpolicy cannot load. Train anew; or load it with "
                    "Stable-Baselines3, and give `lambda obs: model.predict(obs, deterministic=True)[0]` to "
                    "rp.evaluate, or to rp.record so that BC can clone it."
                )
            unpacked = sum(entry.file_size for entry in archive.infolist())
            if unpacked > 2 * file.stat().st_size + 2**20 or archive.testzip() is not None:
                raise zipfile.BadZipFile
        checkpoint = torch.load(file, map_location="cpu", weights_only=True, mmap=mmap)
    except CheckpointError:
        raise
    except pickle.UnpicklingError:
        raise CheckpointError(
            f"{path} holds objects other than tensors and plain data. Loading them could run code, so "
            "it is refused. Keep what your policy or callbacks save to tensors, numbers, text, lists and dicts."
        ) from None
    except PermissionError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
    except Exception as error:
        raise CheckpointError(damaged) from error
    if not isinstance(checkpoint, dict):
        raise CheckpointError(damaged)
    return checkpoint


def replay_files(path: AnyPath) -> list[AnyPath]:
    """Every replay file that was written for a checkpoint of this name."""
    return list(path.parent.glob(f"{glob.escape(path.name)}.{'[0-9a-f]' * 8}.replay"))


class AtomicCheckpointIO(CheckpointIO):
    """Keeps a whole checkpoint with its own replay file on the disk at every moment.

    Lightning's own writer may copy across file systems, and swallows permission errors.
    """

    def __init__(self) -> None:
        super().__init__()
        self._replay_files: dict[AnyPath, AnyPath | None] = {}  # of the checkpoints written or resumed

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        path = as_public_path(path)  # a callback may keep it in the checkpoint
        if storage_options is not None:
            raise CheckpointError(f"Cannot write {path} with storage_options. Give them to fsspec's configuration.")
        try:
            self._save(checkpoint, path)
        except StorageError as error:
            raise WriteError(str(error)) from None

    def _save(self, checkpoint: dict[str, Any], path: AnyPath) -> None:
        if len(replay_files(path)) > 1:  # a killed save has left one, which takes room
            _remove_unused_replay_files(path)
        replay = None
        if (key := _state_with(checkpoint, BUFFERS)) is None:
            write_checkpoint(checkpoint, path)
        else:
            replay = self._save_with_replay(checkpoint, key, path)
        for unused in set(replay_files(path)) - {replay}:
            unused.unlink(missing_ok=True)
        self._replay_files[path] = replay

    def _save_with_replay(self, checkpoint: dict[str, Any], key: str, path: AnyPath) -> AnyPath | None:
        """Write the buffers in `checkpoint[key]` and then the rest. Returns the replay file that `path` names."""
        state = dict(checkpoint[key])
        # The name is new each time, so that a failed write leaves the previous pair whole.
        replay = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.replay")
        try:
            write_checkpoint({"format_version": REPLAY_VERSION, BUFFERS: state.pop(BUFFERS)}, replay)
            write_checkpoint(checkpoint | {key: state | {_REPLAY_FILE: replay.name}}, path)
            return replay
        except BaseException as error:
            _remove_unused_replay_files(path)
            if not isinstance(error, WriteError):
                raise
        # The weights are small and matter most, so they are saved even if the buffers do not fit.
        earlier = self._replay_files.get(path)
        if earlier is not None and not earlier.exists():  # the write arrived, and only the store's answer was lost
            earlier = None
        if earlier is not None:
            state |= {_REPLAY_FILE: earlier.name, IS_EARLIER: True}
        write_checkpoint(checkpoint | {key: state}, path)
        kept = "without a replay buffer" if earlier is None else "with an earlier replay buffer"
        warnings.warn(f"{path} is saved {kept}, because there is no room for this one.", stacklevel=1)
        return earlier

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: Any = None) -> dict[str, Any]:
        path = locate(path).absolute()
        checkpoint = read_checkpoint(path)
        replay = self._replay_files[path] = _replay_file_of(checkpoint, path)
        if replay is not None:
            state = checkpoint[str(_state_with(checkpoint, _REPLAY_FILE))]
            state[BUFFERS] = _read_buffers(replay)
            del state[_REPLAY_FILE]
        return checkpoint

    def remove_checkpoint(self, path: Any) -> None:
        with suppress(StorageError):  # an old checkpoint that stays is no reason to end the run
            for file in (as_path(path), *replay_files(as_path(path))):
                file.unlink(missing_ok=True)

    def teardown(self) -> None:
        self._replay_files.clear()


def _state_with(checkpoint: dict[str, Any], key: str) -> str | None:
    """The name of the entry that has `key`. Lightning keeps a DataModule's state under the name of its class."""
    return next((name for name, state in checkpoint.items() if isinstance(state, dict) and key in state), None)


def _replay_file_of(checkpoint: dict[str, Any], path: AnyPath) -> AnyPath | None:
    """The replay file that the checkpoint at `path` names, if that is beside it."""
    if (key := _state_with(checkpoint, _REPLAY_FILE)) is None:
        return None
    name = str(checkpoint[key][_REPLAY_FILE])
    if not re.fullmatch(r"[^/\\\0]{1,240}\.replay", name) or "::" in name:
        raise CheckpointError(f"The checkpoint names {name!r:.100} as its replay file, which cannot be.")
    return next((file for file in (path.with_name(name), path.resolve().with_name(name)) if file.is_file()), None)


def _read_buffers(path: AnyPath) -> Any:
    content = read_checkpoint(path, mmap=True)
    if content.get("format_version") != REPLAY_VERSION or BUFFERS not in content:
        raise CheckpointError(
            f"The replay file has format version {content.get('format_version')!r}, but this rlpolicy reads version "
            f"{REPLAY_VERSION}. Upgrade rlpolicy, or move the file away to resume with an empty buffer."
        )
    return content[BUFFERS]


def _remove_unused_replay_files(path: AnyPath) -> None:
    """Keep only the replay file that the checkpoint on the disk names."""
    with suppress(CheckpointError, OSError):
        if files := replay_files(path):
            named = _replay_file_of(read_checkpoint(path, mmap=True), path) if path.exists() else None
            for file in set(files) - {named}:
                file.unlink()
