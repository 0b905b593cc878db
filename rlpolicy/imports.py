"""Importing the classes and functions that a user names."""

import importlib
import importlib.util
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from rlpolicy.errors import ConfigError, did_you_mean, summarize


def users_argv() -> list[str]:
    """The command line that a user's code may parse. That of the `rlpolicy` command is not meant for it."""
    program = Path(sys.argv[0] if sys.argv else "")
    is_ours = (program.parent if program.name == "__main__.py" else program).name in ("rlpolicy", "rlpolicy.exe")
    return sys.argv[:1] if is_ours else sys.argv


@contextmanager
def running_users_code() -> Iterator[None]:
    """Give `users_argv` to the code within, and turn its `sys.exit` into an ordinary error."""
    argv, sys.argv = sys.argv, users_argv()
    try:
        yield
    except SystemExit as stop:
        if type(stop) is not SystemExit:  # Lightning's, after a signal
            raise
        raise RuntimeError(
            f"it called sys.exit({stop.code!r}), as argparse does when an argument is missing. Put a script's own work "
            "under `if __name__ == '__main__':`"
        ) from stop
    finally:
        sys.argv = argv


def _locate(file: Path) -> tuple[list[Path], str]:
    """The folders that a file's imports need, and its module's name: a dotted one if it imports relatively."""
    dots = re.findall(r"^[ \t]*from +(\.+)[\w.]* +import\b", file.read_text(errors="replace"), re.MULTILINE)
    root = file.parents[min(max(map(len, dots), default=0), len(file.parents) - 1)]
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    parts = file.relative_to(root).with_suffix("").parts
    is_dotted = dots and not any("." in part for part in parts)
    return [file.parent, root], ".".join(parts) if is_dotted else file.stem


def import_module(name: str) -> ModuleType:
    """Import `name`, which is a dotted module name (found in the current folder too) or a `.py` file."""
    folders, file = [Path.cwd()], None
    if name.endswith(".py"):
        file = Path(name).expanduser().resolve()
        if not file.is_file():
            raise ConfigError(f"There is no file {name!r} (the current folder is {folders[0]}).")
        folders, name = _locate(file)
    importlib.invalidate_caches()
    # The folder is not added for an installed module. A checkpoint may have named that module, and its optional
    # imports would then run files from the folder.
    package = name.partition(".")[0]
    is_installed = not package or package in sys.modules or importlib.util.find_spec(package) is not None
    for folder in folders if file is not None or not is_installed else ():
        if str(folder) not in sys.path:
            sys.path.append(str(folder))  # last, so that a stray file cannot shadow an installed package
    try:
        with running_users_code():
            module = importlib.import_module(name)
    except Exception as error:
        folder = folders[0]
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            nearby = did_you_mean(error.name, [path.stem for path in folder.glob("*.py")])
            raise ConfigError(f"There is no module {error.name!r}, installed or in {folder}.{nearby}") from None
        raise ConfigError(f"Importing {name!r} failed with {summarize(error)}") from error
    if file is not None and Path(module.__file__ or "").resolve() != file:
        raise ConfigError(f"{file} has the name of another module, {module!r}. Rename the file.")
    return module


def split_path(path: str) -> tuple[str, str]:
    """The module and the name in `module.Name`, `module:Name` or `file.py:Name`."""
    module, _, name = path.rpartition(":" if ":" in path else ".")
    if not module or not name or (name == "py" and ":" not in path):
        raise ConfigError(f"{path!r} does not name a class. Write it as module:Name or file.py:Name.")
    return module, name


def public_names(module: ModuleType) -> list[str]:
    """The classes and functions of `module`."""
    return [name for name, value in vars(module).items() if callable(value) and not name.startswith("_")]


def import_callable(path: str) -> Any:
    """The class or function at `path`."""
    module_name, name = split_path(path)
    module = import_module(module_name)
    found = getattr(module, name, None)
    if not callable(found):
        raise ConfigError(f"{module_name} has no class or function {name!r}.{did_you_mean(name, public_names(module))}")
    return found
