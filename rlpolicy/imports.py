"""Importing the classes and functions that a user names."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from rlpolicy.errors import ConfigError, did_you_mean, summarize


def import_module(name: str) -> ModuleType:
    """Import `name`, which is a dotted module name (found in the current folder too) or a `.py` file."""
    folder, file = Path.cwd(), None
    if name.endswith(".py"):
        file = Path(name).expanduser().resolve()
        if not file.is_file():
            raise ConfigError(f"There is no file {name!r} (the current folder is {folder}).")
        folder, name = file.parent, file.stem
    importlib.invalidate_caches()
    # The folder is not added for an installed module. A checkpoint may have named that module, and its optional
    # imports would then run files from the folder.
    package = name.partition(".")[0]
    is_installed = not package or package in sys.modules or importlib.util.find_spec(package) is not None
    if (file is not None or not is_installed) and str(folder) not in sys.path:
        sys.path.append(str(folder))  # last, so that a stray file cannot shadow an installed package
    try:
        module = importlib.import_module(name)
    except Exception as error:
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
