"""What the commands that use a checkpoint share: its policy, and the environment that it was trained in."""

import os
import re
from collections.abc import Sequence
from typing import Any

from rlpolicy.arguments import SPACE_ARGUMENTS
from rlpolicy.checkpoints.files import read_checkpoint
from rlpolicy.checkpoints.format import section_of
from rlpolicy.cli import yaml_text
from rlpolicy.cli.parser import Parser, option_keys
from rlpolicy.cli.saved import policy_class, saved_data, saved_reading
from rlpolicy.cli.scenario_files import read_scenarios
from rlpolicy.cli.settings import SECTIONS, merged, read_command_line
from rlpolicy.errors import ConfigError
from rlpolicy.evaluation.baselines import Player
from rlpolicy.evaluation.environment import training_wrappers
from rlpolicy.evaluation.evaluate import MAX_EPISODE_STEPS, vectorization_like
from rlpolicy.imports import import_callable
from rlpolicy.loading import load
from rlpolicy.multiagent.specs import member_from
from rlpolicy.policy.policy import Policy
from rlpolicy.restoring import restore, saved_class


def checkpoint_parser(command: str, usage: str, description: str, episodes: int | None = None) -> Parser:
    """The options that find a policy; given the number of `episodes` that is usual, also those that play it."""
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
        usual_seed = "By default one is drawn; a video has 0." if command == "record" else "The default is 0."
        add("--baseline", metavar="WHO", help="random, your own rule as module:function, or another checkpoint.")
        add("--episodes", help=f"How many to play: {episodes}, or one for each scenario.")
        add("--scenarios", metavar="FILE", help="The episodes' seeds and reset options: YAML, JSON, CSV, or [1,2,3].")
        add("--seed_everything", "--seed", help=f"The same seed gives the same episodes. {usual_seed}")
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


def _baseline(who: str) -> Player:
    if who == "random":
        return who
    if (os.path.exists(os.path.expanduser(who)) and not who.endswith(".py")) or who.endswith(".ckpt"):
        return load(who)
    if not re.search("[.:]", who.removesuffix(".py")):
        raise ConfigError(f"--baseline takes random, module:function or a checkpoint, but it is {who!r}.")
    return import_callable(who)


class Trained:
    """A command line that names a checkpoint, or where the command plays episodes, a baseline.

    Attributes:
        options: The command's own options.
    """

    def __init__(self, parser: Parser, arguments: Sequence[str]) -> None:
        self._line = read_command_line(arguments)
        self.options = parser.parse_args(self._line.rest)
        parser.refuse_unknown(option_keys(self._line.flags, SECTIONS))
        self._settings = self._line.settings
        path = self._settings.get("ckpt_path")
        if path is None and self.options.get("baseline") is None:
            other = ", or --baseline random --env CartPole-v1" if "baseline" in self.options else ""
            raise ConfigError(f"Which policy? Add --ckpt_path runs/version_0/checkpoints/last.ckpt{other}, say.")
        self._has_checkpoint = path is not None
        self._players: list[Player] = []
        self._checkpoint = read_checkpoint(str(path)) if self._has_checkpoint else {}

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

    @property
    def given_seed(self) -> int | None:
        """That of the command line, never a config's: a run's own seed would repeat its episodes."""
        return self._line.flags.get("seed_everything")

    @property
    def seed(self) -> int:
        """`given_seed`, or else 0."""
        return 0 if self.given_seed is None else self.given_seed

    def reading_options(self) -> dict[str, Any]:
        """How the run read its files, from its config if that is given, and otherwise from the checkpoint."""
        saved = saved_reading(self._checkpoint)
        return saved | {name: value for name, value in self._settings.get("data", {}).items() if name in saved}

    def players(self) -> list[Player]:
        """The checkpoint's policy and the baseline, as far as they are given."""
        players: list[Player] = [self.policy()] if self._has_checkpoint else []
        self._players = players + ([] if self.options.baseline is None else [_baseline(str(self.options.baseline))])
        return self._players

    def _opponent(self) -> Any:
        who = self.options.opponent
        if who is None or who == "random":
            return who
        kind = "script" if re.fullmatch(r".+:[^\W\d]\w*", str(who)) else "checkpoint"
        return member_from("opponent", {kind: str(who)})

    def _wrappers(self, data: dict[str, Any], opponent: Any) -> Any:
        """Those of the flag, the config or the checkpoint. `None` leaves each player to ask for its own."""
        if "wrappers" in self._line.flags.get("data", {}):
            return data["wrappers"] or []
        players = [player for player in (*self._players, opponent) if isinstance(player, Policy)]
        known = [own.wrappers for own in map(training_wrappers, players) if own is not None]
        return data.get("wrappers") if all(own == known[0] for own in known) else None

    def evaluation_arguments(self) -> dict[str, Any]:
        """The keyword arguments of `evaluate`, for the `players`, which must be asked for first."""
        given = self._settings.get("data", {})
        data = merged(saved_data(self._checkpoint, given), given) if self._has_checkpoint else given
        if data.get("env") is None:
            raise ConfigError("Which environment? Add --env CartPole-v1 or --env my_env:Shop, say.")
        episodes, scenarios = self.options.episodes, self.options.scenarios
        if isinstance(scenarios, str) and scenarios.startswith("["):
            scenarios = yaml_text.parse(scenarios, "the value of --scenarios")
        opponent = self._opponent()
        return {
            **{name: data.get(name) for name in ("env", "env_kwargs")},
            "wrappers": self._wrappers(data, opponent),
            "episodes": yaml_text.scalar(str(episodes)),
            "scenarios": read_scenarios(scenarios),
            "max_episode_steps": yaml_text.scalar(str(self.options.max_episode_steps)),
            "vectorization": vectorization_like(data.get("vectorization")),
            "seed": self.seed,
            "opponent": opponent,
            "episode_metrics": data.get("episode_metrics"),
            "explore": self.options.explore,
        }
