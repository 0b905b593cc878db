"""`rlpolicy test`."""

import json
import sys
from contextlib import redirect_stdout
from typing import Any

from rlpolicy.checkpoints.files import read_checkpoint
from rlpolicy.checkpoints.format import section_of
from rlpolicy.cli import yaml_text
from rlpolicy.cli.parser import Parser, option_keys
from rlpolicy.cli.saved import policy_class, saved_data
from rlpolicy.cli.settings import SECTIONS, merged, read_command_line
from rlpolicy.errors import ConfigError
from rlpolicy.evaluation.evaluate import MAX_EPISODE_STEPS, Evaluation, evaluate
from rlpolicy.loading import restore, saved_class
from rlpolicy.policy.base import SPACE_ARGUMENTS


def _parser() -> Parser:
    parser = Parser(
        prog="rlpolicy test",
        usage="rlpolicy test --ckpt_path CKPT [--episodes 10] [--json] [options]",
        description="Play episodes with a checkpoint's policy, in the environment that it was trained in.",
    )
    add = parser.add_argument
    add("--ckpt_path", help="A checkpoint, or a run's folder.")
    add("--episodes", default=10, help="How many to play.")
    add("--seed_everything", "--seed", default=0, help="The same seed gives the same episodes.")
    add("--explore", action="store_true", help="Sample actions, instead of taking the most likely one.")
    add("--max_episode_steps", default=MAX_EPISODE_STEPS, help="Cut an episode off here.")
    add("--json", action="store_true", help="Print one JSON object, with every episode's return and length.")
    add(
        "--data.env",
        "--env",
        metavar="ENV",
        help="Another environment; needed if the saved one is your own code.",
    )
    add("--data.env_kwargs", metavar="KWARGS", help="Changes to its arguments: --data.env_kwargs.NAME VALUE.")
    add("--data.wrappers", metavar="WRAPPERS", help="Wrappers in place of the saved ones.")
    add("--model.class_path", "--model", metavar="CLASS", help="The policy's class, if it is your own code.")
    add(
        "-c",
        "--config",
        metavar="FILE",
        help="A config of `fit`, to take the environment and the class from.",
    )
    return parser


def _unsaved(checkpoint: dict[str, Any], cls: type, given: dict[str, Any]) -> dict[str, Any]:
    """The policy's arguments that the checkpoint could not hold, built from a config."""
    names = section_of(checkpoint)["policy"]["unsaved"]
    if missing := [name for name in names if name not in given]:
        raise ConfigError(f"The checkpoint could not hold model.{missing[0]}. Give the run's config.yaml as --config.")
    if not names:
        return {}
    parser = Parser()
    parser.add_class_arguments(cls, "model", instantiate=False, fail_untyped=False, skip=set(SPACE_ARGUMENTS))
    known = {name: value for name, value in given.items() if f"model.{name}" in parser.option_names()}
    built = parser.instantiate(parser.parse_object({"model": known})).model
    return {name: built[name] for name in names}


def _summary(result: Evaluation, cap: int) -> str:
    text = (
        f"Mean return {result.mean_return:,.6g} ± {result.std_return:,.3g} (standard deviation) over "
        f"{len(result.returns):,} episodes, from {min(result.returns):,.6g} to {max(result.returns):,.6g}. "
        f"Mean length {result.mean_length:,.6g}."
    )
    return f"{text} {result.capped:,} were cut off at {cap:,} steps." if result.capped else text


def run(arguments: list[str]) -> None:
    """Evaluate a checkpoint."""
    line, parser = read_command_line(arguments), _parser()
    options = parser.parse_args(line.rest)
    episodes, cap = (yaml_text.scalar(str(text)) for text in (options.episodes, options.max_episode_steps))
    parser.refuse_unknown(option_keys(line.flags, SECTIONS))
    settings = line.settings
    if settings.get("ckpt_path") is None:
        raise ConfigError("Which policy? Add --ckpt_path runs/version_0/checkpoints/last.ckpt, say.")
    with redirect_stdout(sys.stderr):  # what an environment prints must not spoil the JSON
        checkpoint = read_checkpoint(str(settings["ckpt_path"]))
        name = settings.get("model", {}).get("class_path")
        cls = saved_class(checkpoint) if name is None else policy_class(name)
        policy, given = (
            restore(checkpoint, cls, _unsaved(checkpoint, cls, settings.get("model", {}))),
            settings.get("data", {}),
        )
        data = merged(saved_data(checkpoint, given), given)
        result = evaluate(
            policy,
            data["env"],
            episodes,
            line.flags.get("seed_everything", 0),
            explore=options.explore,
            env_kwargs=data["env_kwargs"],
            wrappers=data["wrappers"],
            vectorization="native" if data.get("vectorization") == "native" else "sync",
            max_episode_steps=cap,
        )
    print(json.dumps(result.as_dict()) if options.json else _summary(result, cap))
