"""`rlpolicy record`."""

import shlex
from pathlib import Path
from typing import Any

from rlpolicy.cli.test import summary
from rlpolicy.cli.trained import CheckpointCommand, add_episode_options, checkpoint_parser
from rlpolicy.errors import ConfigError
from rlpolicy.evaluation.baselines import Player
from rlpolicy.evaluation.evaluate import evaluate
from rlpolicy.evaluation.recording import Video, record
from rlpolicy.policy.policy import Policy
from rlpolicy.storage import AnyPath, as_path


def _film(player: Player, settings: dict[str, Any], path: AnyPath) -> None:
    settings["env_kwargs"] = (settings["env_kwargs"] or {}) | {"render_mode": "rgb_array"}
    settings["vectorization"] = "sync"
    with Video(path) as video:
        result = evaluate(player, **settings, watch=video)
    print(f"{summary(result)}\nWrote {video.path}, {video.frames:,} frames.")


def _write(player: Player, settings: dict[str, Any], folder: AnyPath) -> None:
    written = record(player, output=folder, **settings)
    if not isinstance(player, Policy):
        how = "The baseline chose the actions."
    elif settings["explore"]:
        how = "The policy explored, as in training; --greedy takes its likeliest actions."
    else:
        how = "The policy took its likeliest actions, so the data shows no others."
    probabilities = "Each has the probability of its action."
    if written.unscored:
        lacking = "None of them has" if written.unscored == written.steps else f"{written.unscored:,} of them lack"
        probabilities = f"{lacking} a probability, which importance sampling needs."
    print(summary(written.evaluation), how, sep="\n")
    print(f"Wrote {written.steps:,} steps to {folder}. {probabilities}")
    if others := len(list(written.files[0].parent.glob("*.parquet"))) - len(written.files):
        print(f"The folder has {others:,} earlier files too.")
    if settings["seed"] is None:
        print(f"The seed was drawn: --seed {written.seed} plays the same episodes again.")
    print(f"Look at it: {shlex.join(['rlpolicy', 'inspect', str(folder)])}")


def run(arguments: list[str]) -> None:
    """Write or film the episodes of a checkpoint's policy, or of a baseline."""
    description = (
        "Write episodes of a checkpoint's policy or of a baseline to Parquet files, with the probability of each "
        "action. The policy explores. With --video, film them instead, one after another in one file."
    )
    usage = "(--output DIR | --video [FILE]) [options]"
    parser = checkpoint_parser("record", usage, description)
    add_episode_options(parser, "By default one is drawn; a video has 0.")
    parser.add_argument("--output", metavar="DIR", help="The folder to write into.")
    parser.add_argument("--greedy", action="store_true", help="Write the likeliest actions, without exploring.")
    parser.add_argument(
        "--video",
        nargs="?",
        const="video.mp4",
        metavar="FILE",
        help="An .mp4 or .gif; video.mp4 if left bare. By default it shows one episode, without exploring.",
    )
    command = CheckpointCommand(parser, arguments)
    options = command.options
    if options.video is None and options.output is None:
        raise ConfigError(
            "What should be recorded? Add --output DIR for the steps; or --video, or --video FILE for an .mp4 or "
            "a .gif of that name."
        )
    if options.greedy and options.explore:
        raise ConfigError("--greedy is the opposite of --explore. Give one of them.")
    player, *others = command.players()
    if others:
        raise ConfigError("A recording has one player. Give --ckpt_path, or --baseline with --env or --config.")
    settings, folder = command.evaluation_arguments([player]), as_path(options.output or ".")
    if options.video is None:
        _write(player, settings | {"explore": not options.greedy, "seed": command.given_seed}, folder)
    else:
        one = {"episodes": 1} if options.episodes is None and options.scenarios is None else {}
        video = as_path(options.video)
        is_relative = isinstance(video, Path) and not video.is_absolute()
        _film(player, settings | one, folder / str(video) if is_relative else video)
