"""A user's own encoder, and the guard against parameters that appear while a network runs."""

import inspect
import sys
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
from lightning.pytorch import LightningModule
from torch import nn

from rlpolicy.errors import CheckpointError, ConfigError, summarize
from rlpolicy.imports import import_callable, split_path
from rlpolicy.networks import connect_four as connect_four  # a checkpoint may name only what is imported
from rlpolicy.spaces.keys import picked

_LIBRARIES = ("torch", "lightning", "pytorch_lightning", "lightning_fabric", "torchmetrics", "rlpolicy")


def _path_and_arguments(setting: Any) -> tuple[Any, dict[str, Any]]:
    if not isinstance(setting, Mapping):
        return setting, {}
    if not {"class_path"} <= set(setting) <= {"class_path", "init_args"}:
        raise ConfigError(f"encoder must be module:Name, or {{class_path: …, init_args: …}}, but it is {setting!r}.")
    return setting["class_path"], dict(setting.get("init_args") or {})


def storable(setting: Any) -> Any:
    """An `encoder` setting with an importable class replaced by its path, so that a checkpoint can hold it."""
    source, arguments = _path_and_arguments(setting)
    if not isinstance(source, type) or "." in source.__qualname__:
        return setting
    return {"class_path": f"{source.__module__}:{source.__qualname__}", "init_args": arguments}


def _does_more(cls: type) -> bool:
    """Whether it is a library's module that is no plain layer. Its arguments could name code to import, or files."""
    is_library = cls.__module__.partition(".")[0] in _LIBRARIES
    is_layer = cls.__module__.startswith(("torch.nn.modules.", "rlpolicy.networks."))
    return issubclass(cls, LightningModule) or (is_library and not is_layer)


def already_imported(setting: Any) -> Any:
    """A saved `encoder` setting with its class in place of the path. A file never chooses code to import."""
    path, arguments = _path_and_arguments(setting)
    module, name = split_path(str(path))
    module = module.removesuffix(".py").replace("\\", "/").rpartition("/")[2]
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if not (isinstance(found, type) and issubclass(found, nn.Module)) or _does_more(found):
        raise CheckpointError(
            f"The checkpoint's encoder is {path!r}, and loading a file never imports code. If you trust it, import "
            "it before rp.load, or pass it as encoder=; on the command line, give --model.encoder or --config."
        )
    return {"class_path": found, "init_args": arguments}


def custom_encoder(setting: Any, observation_space: gym.Space[Any]) -> nn.Module:
    """The module that `setting` is or names. A class that takes `observation_space` is given it."""
    source, arguments = _path_and_arguments(setting)
    if isinstance(source, nn.Module):
        return source
    make = import_callable(source) if isinstance(source, str) else source
    try:
        if "observation_space" in inspect.signature(make).parameters:
            arguments["observation_space"] = observation_space
        module = make(**arguments)
    except Exception as error:
        raise ConfigError(f"Building the encoder {source!r} failed with {summarize(error)}") from error
    if not isinstance(module, nn.Module):
        raise ConfigError(f"The encoder {source!r} gave a {type(module).__name__}, not a torch.nn.Module.")
    return module


class KeyFilter(nn.Module):
    """Gives a user's encoder only the keys of `space`."""

    def __init__(self, space: gym.Space[Any], module: nn.Module) -> None:
        super().__init__()
        self.space, self.module = space, module

    def forward(self, observations: Any) -> Any:
        return self.module(picked(self.space, observations))


def refuse_new_parameters(module: nn.Module, before: Mapping[str, nn.Parameter]) -> None:
    """Stop if `module` has gained a parameter since `before` was taken from `named_parameters`."""
    for name, parameter in module.named_parameters():
        if before.get(name) is not parameter:
            raise ConfigError(
                f"The parameter {name} was created in a forward pass, so no optimizer would train it. "
                "Create it in __init__ or build."
            )
