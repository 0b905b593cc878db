"""What `test`, `record`, `export` and `estimate` share: a checkpoint's policy, and where to play it."""

import os
import re
from collections.abc import Sequence
from typing import Any

from rlpolicy.arguments import SPACE_ARGUMENTS
from rlpolicy.checkpoints.files import read_checkpoint
from rlpolicy.checkpoints.format import section_of
from rlpolicy.cli.config import Settings, merged
from rlpolicy.cli.parser import ClassParser, Parser, parse_command
from rlpolicy.cli.saved import policy_class, saved_data, saved_reading
from rlpolicy.cli.scenarios import read_scenarios
from rlpolicy.errors import ConfigError
from rlpolicy.evaluation.baselines import Player
from rlpolicy.evaluation.evaluate import MAX_EPISODE_STEPS, training_wrappers, vectorization_like
from rlpolicy.imports import import_callable
from rlpolicy.loading import load
from rlpolicy.multiagent.specs import opponent_from
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.saving import restore, saved_class
from rlpolicy.storage import is_url
from rlpolicy.yaml_files import parse_yaml, scalar


def checkpoint_parser(command: str, usage: str, description: str) -> Parser:
    """A parser with the options that find a policy."""
    parser = Parser(command, usage=f"rlpolicy {command} --ckpt_path CKPT {usage}", description=description)
    add = parser.add_argument
    add("--ckpt_path", metavar="CKPT", help="A checkpoint, or a run's folder.")
    add("--model.class_path", "--model", metavar="CLASS", help="The policy's class, if it is your own code.")
    add("--model.encoder", metavar="CLASS", help="The encoder's class, if it is your own code.")
    add("--model.policies", metavar="POLICIES", help="Those of a MultiAgent's policies that are your own code.")
    add("--policy", metavar="NAME", help="Use only this one of a MultiAgent's policies.")
    add("-c", "--config", metavar="FILE", help="A config of `fit`, to take those and the environment from.")
    return parser


def add_episode_options(parser: Parser, default_seed: str) -> None:
    """Add the options that play a policy. `default_seed` is the help's sentence on what happens without a seed."""
    add = parser.add_argument
    add("--baseline", metavar="WHO", help="random, your own rule as module:function, or another checkpoint.")
    add("--episodes", type=scalar, help="How many to play: 10, or one for each scenario.")
    add("--scenarios", metavar="FILE", help="The episodes' seeds and reset options: YAML, JSON, CSV, or [1,2,3].")
    add("--seed_everything", "--seed", metavar="SEED", help=f"The same seed gives the same episodes. {default_seed}")
    add("--explore", action="store_true", help="Explore, instead of taking the most likely action.")
    add("--max_episode_steps", type=scalar, default=MAX_EPISODE_STEPS, help="Cut an episode off here: %(default)s.")
    opponent = "Take each agent's seat in turn, against random, a checkpoint or module:function."
    add("--opponent", metavar="WHO", help=opponent)
    add("--model.mapping", metavar="MAPPING", help="Another mapping from agents to a MultiAgent's policies.")
    add("--data.episode_metrics", metavar="KEYS", help="Keys of info to report, in place of the saved ones.")
    add("--data.env", "--env", metavar="ENV", help="Another environment; needed if the saved one is your own code.")
    add("--data.env_kwargs", metavar="KWARGS", help="Changes to its arguments: --data.env_kwargs.NAME VALUE.")
    add("--data.wrappers", metavar="WRAPPERS", help="Wrappers in place of the saved ones.")


class CheckpointCommand:
    """A command line that names a checkpoint. A command that plays episodes may name a baseline instead.

    Attributes:
        options: The command's own options.
        given_seed: That of `--seed`. A config's seed does not count, since it would repeat the run's own episodes.
        seed: `given_seed`, or else 0.
    """

    def __init__(self, parser: Parser, arguments: Sequence[str]) -> None:
        self.options, self._line = parse_command(parser, arguments)
        self.given_seed: int | None = self._line.flags.get("seed_everything")
        self.seed = 0 if self.given_seed is None else self.given_seed
        path = self._line.settings.get("ckpt_path")
        if path is None and getattr(self.options, "baseline", None) is None:
            other = ", or --baseline random" if "baseline" in self.options else ""
            other += " --env CartPole-v1" if other and "episodes" in self.options else ""
            raise ConfigError(f"Which policy? Add --ckpt_path runs/version_0/checkpoints/last.ckpt{other}, say.")
        self._has_checkpoint = path is not None
        self._checkpoint = read_checkpoint(str(path)) if self._has_checkpoint else {}

    def policy(self) -> Policy:
        """The checkpoint's policy. What the file could not hold, or may not import, comes from the user."""
        given, saved = self._line.settings.get("model", {}), section_of(self._checkpoint)["policy"]
        cls = saved_class(self._checkpoint) if given.get("class_path") is None else policy_class(given["class_path"])
        overrides = {name: given[name] for name in ("policies", "mapping") if name in given}
        if overrides and "policies" not in saved["init_args"]:
            raise ConfigError(f"model.{next(iter(overrides))} is an option of MultiAgent, but this is a lone policy.")
        if (encoder := given.get("encoder")) is not None:
            old = saved["init_args"].get("encoder")
            keeps_arguments = isinstance(encoder, str) and isinstance(old, dict)
            overrides["encoder"] = old | {"class_path": encoder} if keeps_arguments else encoder
        if unsaved := [name for name in saved["unsaved"] if name not in overrides]:
            overrides |= _built_arguments(cls, unsaved, given)
        policy = restore(self._checkpoint, cls, overrides)
        return policy if self.options.policy is None else policy.only_policy(self.options.policy)

    def reading_options(self) -> Settings:
        """How the run read its files, from its config if that is given, and otherwise from the checkpoint."""
        names = ("schema", "action_units", "dones", "prelearner")
        saved = saved_reading(self._checkpoint) if self._has_checkpoint else dict.fromkeys(names)
        return saved | {name: value for name, value in self._line.settings.get("data", {}).items() if name in saved}

    def players(self) -> list[Player]:
        """The checkpoint's policy and the baseline, as far as they are given."""
        players: list[Player] = [self.policy()] if self._has_checkpoint else []
        return players if self.options.baseline is None else [*players, _baseline(self.options.baseline)]

    def evaluation_arguments(self, players: Sequence[Player]) -> dict[str, Any]:
        """The keyword arguments of `evaluate`, for these `players`."""
        given = self._line.settings.get("data", {})
        data = merged(saved_data(self._checkpoint, given), given) if self._has_checkpoint else given
        if data.get("env") is None:
            raise ConfigError("Which environment? Add --env CartPole-v1 or --env my_env:Shop, say.")
        scenarios = self.options.scenarios
        if scenarios is not None and scenarios.startswith("["):
            scenarios = parse_yaml(scenarios, "the value of --scenarios")
        opponent = None if self.options.opponent is None else opponent_from("opponent", self.options.opponent)
        return {
            "env": data["env"],
            "env_kwargs": data.get("env_kwargs"),
            "wrappers": self._wrappers(data, [*players, opponent]),
            "episodes": self.options.episodes,
            "scenarios": read_scenarios(scenarios),
            "max_episode_steps": self.options.max_episode_steps,
            "vectorization": vectorization_like(data.get("vectorization")),
            "seed": self.seed,
            "opponent": opponent,
            "episode_metrics": data.get("episode_metrics"),
            "explore": self.options.explore,
        }

    def _wrappers(self, data: Settings, players: Sequence[object]) -> Any:
        """Those of the flag, the config or the checkpoint. If the players' own differ, `None`: each then asks."""
        if "wrappers" in self._line.flags.get("data", {}):
            return data["wrappers"] or []
        policies = [player for player in players if isinstance(player, Policy)]
        known = [own.wrappers for own in map(training_wrappers, policies) if own is not None]
        return data.get("wrappers") if all(own == known[0] for own in known) else None


def _built_arguments(cls: type[Policy], names: list[str], given: Settings) -> dict[str, Any]:
    """The objects for those arguments of `cls` that a checkpoint could not hold, from the user's config."""
    if missing := [name for name in names if name not in given]:
        raise ConfigError(f"The checkpoint could not hold model.{missing[0]}. Give it in a file, as --config.")
    parser = ClassParser("fit")
    parser.add_class_arguments(cls, "model", instantiate=False, fail_untyped=False, skip={*SPACE_ARGUMENTS, "encoder"})
    known = {name: value for name, value in given.items() if f"model.{name}" in parser.option_names()}
    built = parser.instantiate(parser.parse_object({"model": known})).model
    return {name: built[name] for name in names}


def _baseline(who: str) -> Player:
    if who == "random":
        return who
    if is_url(who) or who.endswith(".ckpt") or (os.path.exists(os.path.expanduser(who)) and not who.endswith(".py")):
        return load(who)
    if not re.search("[.:]", who.removesuffix(".py")):
        raise ConfigError(f"--baseline takes random, module:function or a checkpoint, but it is {who!r}.")
    return import_callable(who)
