"""Paths that may be fsspec URLs, such as `s3://bucket/runs`.

`as_path` gives a `pathlib.Path` or a `RemotePath`, and other code need not tell them apart. The functions here do what
pathlib lacks. Nothing is contacted or imported until a file is asked for.
"""

import errno
import glob
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from rlpolicy.credentials import HIDDEN, hidden_in_url
from rlpolicy.errors import ConfigError
from rlpolicy.remote_path import RemotePath

_URL = re.compile(r"((?:[\w+]+::)*[A-Za-z][\w+]+://)(.*?)(::.*)?", re.DOTALL)

AnyPath = Path | RemotePath
PathOrUrl = str | os.PathLike[str] | RemotePath


def is_url(text: object) -> bool:
    """Whether `as_path` would take `text` for a URL."""
    return _URL.fullmatch(str(text)) is not None


def as_path(given: PathOrUrl) -> AnyPath:
    """A local path with `~` expanded, or the path of a URL. `file://` is local."""
    if isinstance(given, RemotePath):
        return given
    text = os.fspath(given)
    if (url := _URL.fullmatch(text)) is None:
        if re.match(r"(s3a?|gc?s|az|abfss?|hf|https?|s?ftp|memory|file):[/\\]", text):
            meant = hidden_in_url(text.replace(":/", "://", 1))
            raise ConfigError(f"The URL {meant} has lost a slash, as it does in a pathlib.Path. Give it as text.")
        return Path(os.path.expanduser(text))
    scheme, path, rest = url[1], url[2], url[3] or ""
    if scheme in ("file://", "local://") and not rest:
        return Path(os.path.expanduser(re.sub(r"^/(?=[A-Za-z]:)", "", path)))
    if HIDDEN in text:
        raise ConfigError(
            f"The URL {text} holds a credential, which logs and checkpoints must not get. Leave it out, and give it "
            "to fsspec in the environment, as in AWS_SECRET_ACCESS_KEY or FSSPEC_SFTP_PASSWORD."
        )
    if scheme.endswith(("http://", "https://")):
        path, mark, query = path.partition("?")
        rest = mark + query + rest
    return RemotePath(scheme, path.rstrip("/").removeprefix("/" if scheme == "memory://" else ""), rest)


def as_public_path(given: PathOrUrl) -> AnyPath:
    """An absolute `as_path` whose text may be printed, stored and opened again. So it cannot hold a credential."""
    return as_path(str(as_path(given).absolute()))


def normalized(given: PathOrUrl) -> str:
    """The text by which to store a path and to compare it later. Nothing is opened."""
    text = str(given) if isinstance(given, RemotePath) else os.fspath(given)
    return hidden_in_url(text).rstrip("/") if is_url(text) else os.path.normpath(text)


def absolute(given: PathOrUrl) -> AnyPath:
    """The absolute path without `..`. Links stay."""
    path = as_path(given)
    return Path(os.path.abspath(path)) if isinstance(path, Path) else path.resolve()


def resolved(given: PathOrUrl) -> AnyPath:
    """The absolute path without links and `..`. Unlike `Path.resolve`, it takes a loop of links."""
    path = as_path(given)
    return Path(os.path.realpath(path)) if isinstance(path, Path) else path.resolve()


def is_file(path: AnyPath) -> bool:
    """Unlike `Path.is_file`, it takes a name that is too long, or in a folder that is closed to us, for no file."""
    return os.path.isfile(path) if isinstance(path, Path) else path.is_file()


def is_dir(path: AnyPath) -> bool:
    """Likewise, for a folder."""
    return os.path.isdir(path) if isinstance(path, Path) else path.is_dir()


def is_same_file(one: PathOrUrl, other: PathOrUrl) -> bool:
    """Whether two paths lead to one file, which need not exist yet."""
    one, other = resolved(one), resolved(other)
    if isinstance(one, Path) and isinstance(other, Path) and one.exists() and other.exists():
        return one.samefile(other)
    return one == other


def relative_text(path: AnyPath, start: AnyPath) -> str:
    """The way from `start` to `path`, or `path` in full if it is in another bucket or store."""
    common = common_folder([path, start])
    is_apart = common is None or (isinstance(common, RemotePath) and not common.path)
    return str(path) if is_apart else os.path.relpath(str(path), str(start))


def modified_at(file: AnyPath) -> float:
    """When the file was written, in seconds; zero if its store does not tell."""
    if isinstance(file, Path):
        return file.stat().st_mtime
    with file.store() as (store, path), suppress(NotImplementedError):
        return float(store.modified(path).timestamp())
    return 0.0


def common_folder(folders: Iterable[AnyPath]) -> AnyPath | None:
    """The deepest folder that is or holds each of these; `None` if they are in different stores."""
    first, *others = ([folder, *folder.parents] for folder in map(absolute, set(folders)))
    return next((folder for folder in first if all(folder in other for other in others)), None)


def expand_glob(pattern: AnyPath) -> list[AnyPath]:
    """The path itself if it exists, or else those that match it as a glob. Wildcards match nothing hidden."""
    if isinstance(pattern, Path):
        return [pattern] if os.path.exists(pattern) else [*map(Path, glob.glob(str(pattern), recursive=True))]
    if (wildcard := re.search(r"(?<=/)[^/]*[*?[]", pattern.path)) is None or pattern.exists():
        return [pattern] if pattern.exists() else []
    return [*replace(pattern, path=pattern.path[: wildcard.start() - 1]).glob(pattern.path[wildcard.start() :])]


def walk(
    top: AnyPath, onerror: Callable[[OSError], None] | None = None
) -> Iterator[tuple[AnyPath, list[str], list[str]]]:
    """As `os.walk`, in the order of the names and without hidden folders. Links are followed, to each folder once."""
    waiting, seen = [top], set()
    while waiting:
        folder = waiting.pop()
        if (real := resolved(folder)) in seen:
            continue
        seen.add(real)
        if isinstance(folder, Path):
            _, folders, files = next(os.walk(folder, onerror=onerror), ("", [], []))
        else:
            entries = folder.entries()
            folders, files = ([name for name in entries if entries[name] is wanted] for wanted in (True, False))
        folders = sorted(name for name in folders if not name.startswith("."))
        yield folder, folders, files
        waiting += [folder / name for name in reversed(folders)]


def local_copy(file: AnyPath) -> AbstractContextManager[Path]:
    """The file on this machine, for a library that wants a name. A remote one is downloaded for this block."""
    return nullcontext(file) if isinstance(file, Path) else file.downloaded()


def check_writable(folder: AnyPath) -> None:
    """Create the folder, and raise an `OSError` unless files can be written in it."""
    folder.mkdir(parents=True, exist_ok=True)
    if isinstance(folder, RemotePath):
        probe = folder / f".{uuid.uuid4().hex[:8]}.tmp"
        probe.touch(exist_ok=False)
        probe.unlink()
    elif not os.access(folder, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
