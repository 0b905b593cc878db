"""What the commands that use a checkpoint share: its policy, and the environment that it was trained in."""

import re
from collections.abc import Sequence
from typing import Any

from rlpolicy.arguments import SPACE_ARGUMENTS
from rlpolicy.checkpoints.files import read_checkpoint
from rlpolicy.checkpoints.format import section_of
from rlpolicy.cli import yaml_text
from rlpolicy.cli.parser import Parser, option_keys
from rlpolicy.cli.saved import policy_class, saved_data
from rlpolicy.cli.settings import SECTIONS, merged, read_command_line
from rlpolicy.errors import ConfigError
from rlpolicy.evaluation.evaluate import MAX_EPISODE_STEPS
from rlpolicy.policy.base import Policy
from rlpolicy.restoring import restore, saved_class


def checkpoint_parser(command: str, usage: str, description: str, episodes: int | None = None) -> Parser:
    """The options that find a policy; with a default number of `episodes`, also those that play it."""
    parser = Parser(
        prog=f"rlpolicy {command}", usage=f"rlpolicy {command} --ckpt_path CKPT {usage}", description=description
    )
    add = parser.add_argument
    add("--ckpt_path", help="A checkpoint, or a run's folder.")
    add("--model.class_path", "--model", metavar="CLASS", help="The policy's class, if it is your own code.")
    add("--model.encoder", metavar="CLASS", help="The encoder's class, if it is your own code.")
    add("--model.policies", metavar="POLICIES", help="Those of a MultiAgent's policies that are your own code.")
    add("--policy", metavar="NAME", help="Use only this one of a MultiAgent's policies.")
    add("-c", "--config", metavar="FILE", help="A config of `fit`, to take those and the environment from.")
    if episodes is not None:
        add("--episodes", default=episodes, help="How many to play.")
        add("--seed_everything", "--seed", default=0, help="The same seed gives the same episodes.")
        add("--explore", action="store_true", help="Explore, instead of taking the most likely action.")
        add("--max_episode_steps", default=MAX_EPISODE_STEPS, help="Cut an episode off here.")
        add(
            "--opponent",
            metavar="WHO",
            help="Take each agent's place in turn, against random, a checkpoint or module:function.",
        )
        add("--model.mapping", metavar="MAPPING", help="Another mapping from agents to a MultiAgent's policies.")
        add("--data.episode_metrics", metavar="KEYS", help="Keys of info to report, in place of the saved ones.")
        add("--data.env", "--env", metavar="ENV", help="Another environment; needed if the saved one is your own code.")
        add("--data.env_kwargs", metavar="KWARGS", help="Changes to its arguments: --data.env_kwargs.NAME VALUE.")
        add("--data.wrappers", metavar="WRAPPERS", help="Wrappers in place of the saved ones.")
    return parser


class Trained:
    """A command line that names a checkpoint.

    Attributes:
        options: The command's own options.
    """

    def __init__(self, parser: Parser, arguments: Sequence[str]) -> None:
        self._line = read_command_line(arguments)
        self.options = parser.parse_args(self._line.rest)
        parser.refuse_unknown(option_keys(self._line.flags, SECTIONS))
        self._settings = self._line.settings
        if self._settings.get("ckpt_path") is None:
            raise ConfigError("Which policy? Add --ckpt_path runs/version_0/checkpoints/last.ckpt, say.")
        self._checkpoint = read_checkpoint(str(self._settings["ckpt_path"]))

    def policy(self) -> Policy:
        """The checkpoint's policy. What the file could not hold, or may not import, comes from the user."""
        given, saved = self._settings.get("model", {}), section_of(self._checkpoint)["policy"]
        cls = saved_class(self._checkpoint) if given.get("class_path") is None else policy_class(given["class_path"])
        overrides = {name: given[name] for name in ("policies", "mapping") if name in given}
        if overrides and "policies" not in saved["init_args"]:
            raise ConfigError(f"model.{next(iter(overrides))} is an option of MultiAgent, but this is a lone policy.")
        if (encoder := given.get("encoder")) is not None:
            old = saved["init_args"].get("encoder")
            keeps_arguments = isinstance(encoder, str) and isinstance(old, dict)
            overrides["encoder"] = old | {"class_path": encoder} if keeps_arguments else encoder
        names = [name for name in saved["unsaved"] if name not in overrides]
        if missing := [name for name in names if name not in given]:
            raise ConfigError(f"The checkpoint could not hold model.{missing[0]}. Give it in a file, as --config.")
        if names:
            parser = Parser()
            parser.add_class_arguments(
                cls, "model", instantiate=False, fail_untyped=False, skip={*SPACE_ARGUMENTS, "encoder"}
            )
            known = {name: value for name, value in given.items() if f"model.{name}" in parser.option_names()}
            built = parser.instantiate(parser.parse_object({"model": known})).model
            overrides |= {name: built[name] for name in names}
        policy = restore(self._checkpoint, cls, overrides)
        return policy if self.options.policy is None else policy.only_policy(str(self.options.policy))

    def _opponent(self) -> Any:
        who = self.options.opponent
        if who is None or who == "random":
            return who
        return {"script" if re.fullmatch(r".+:[^\W\d]\w*", str(who)) else "checkpoint": str(who)}

    def evaluation_arguments(self) -> dict[str, Any]:
        """The keyword arguments of `evaluate`."""
        given = self._settings.get("data", {})
        data = merged(saved_data(self._checkpoint, given), given)
        return {
            **{name: data[name] for name in ("env", "env_kwargs", "wrappers")},
            **{name: yaml_text.scalar(str(self.options[name])) for name in ("episodes", "max_episode_steps")},
            "vectorization": "native" if data.get("vectorization") == "native" else "sync",
            "seed": self._line.flags.get("seed_everything", 0),
            "opponent": self._opponent(),
            "episode_metrics": data.get("episode_metrics"),
            "explore": self.options.explore,
        }
