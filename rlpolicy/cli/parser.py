"""The commands' argument parser, whose errors are one plain sentence."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any, NoReturn

from lightning.pytorch.cli import LightningArgumentParser

from rlpolicy.errors import ConfigError

# What Stable-Baselines3 and RLlib call our options, where the spelling gives no clue.
_OTHER_NAMES = {
    "batch_size": "minibatch_size",
    "clip_range": "clip_param",
    "gae_lambda": "lambda_",
    "learning_rate": "lr",
    "learning_starts": "warmup_steps",
    "max_grad_norm": "grad_clip",
    "n_steps": "rollout_steps",
    "net_arch": "hidden_sizes",
    "rollout_fragment_length": "rollout_steps",
    "target_kl": "kl_stop",
    "target_update_interval": "target_update_every",
    "train_freq": "rollout_steps",
}


class Parser(LightningArgumentParser):
    """Raises `ConfigError` in place of printing the usage of a hundred options."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, allow_abbrev=False, **kwargs)

    def option_names(self) -> list[str]:
        """Every option, without its dashes."""
        flags = [flag for action in self._actions for flag in action.option_strings if flag.startswith("--")]
        return [flag[2:] for flag in flags if not flag.endswith(("+", ".help"))]

    def refuse_unknown(self, names: Iterable[str]) -> None:
        """Stop at the first of `names` that is no option, and offer the nearest that is."""
        known = self.option_names()
        for name in names:
            if name not in known:
                # Compared without the section, so that an option in the wrong one is found too.
                by_last_part = {option.rpartition(".")[2]: option for option in reversed(known)}
                last = name.rpartition(".")[2]
                close = get_close_matches(_OTHER_NAMES.get(last, last), by_last_part, n=1)
                hint = f" Did you mean {by_last_part[close[0]]!r}?" if close else ""
                raise ConfigError(f"There is no option {name!r}.{hint} `{self.prog} --help` lists them.")

    def error(self, message: str, ex: Any = None) -> NoReturn:
        if stray := re.match(r"[Uu]nrecognized arguments: (\S+)", message):
            if not stray[1].startswith("-"):
                raise ConfigError(
                    f"{stray[1]!r} belongs to no option. Give a file as --config or --ckpt_path, "
                    "and a list as one word, such as [64,64]."
                )
            self.refuse_unknown([stray[1].lstrip("-").partition("=")[0]])
        key, value = (
            re.search(r'Parser key "([\w.]+)"', message),
            re.search(r"(?:Got|Given) value: (.*)", message),
        )
        action = next((action for action in self._actions if key and action.dest == key[1]), None)
        if action is not None and value and "class_path" not in message and "subclass" not in message:
            kind = re.sub(r"(\w+\.)+|<class '|'>", "", str(getattr(action, "_typehint", "")))
            kind += ", a list written like [64,64]" if kind.startswith("Sequence") else ""
            meaning = " ".join((action.help or "").replace("%%", "%").split())
            raise ConfigError(f"{action.dest} cannot be {value[1]:.100}: it takes {kind}. {meaning}")
        raise ConfigError(" ".join(message.split())[:600])


def option_keys(settings: dict[str, Any], sections: Iterable[str]) -> list[str]:
    """The dotted option names that `settings` uses."""
    keys = [key for key in settings if key not in sections]
    return keys + [f"{section}.{key}" for section in sections for key in settings.get(section, {})]
