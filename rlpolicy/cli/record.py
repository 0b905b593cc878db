"""`rlpolicy record`."""

from pathlib import Path

from rlpolicy.cli.test import summary
from rlpolicy.cli.trained import Trained, checkpoint_parser
from rlpolicy.errors import ConfigError
from rlpolicy.evaluation.evaluate import evaluate
from rlpolicy.evaluation.video import Video


def run(arguments: list[str]) -> None:
    """Film a checkpoint's policy."""
    description = "Film episodes of a checkpoint's policy, one after another in one file."
    parser = checkpoint_parser("record", "--video [FILE] [options]", description, episodes=1)
    parser.add_argument(
        "--video", nargs="?", const="video.mp4", metavar="FILE", help="An .mp4 or .gif; video.mp4 if left bare."
    )
    parser.add_argument("--output", default=".", metavar="DIR", help="The folder to write into.")
    trained = Trained(parser, arguments)
    if trained.options.video is None:
        raise ConfigError("What should be recorded? Add --video, or --video FILE for an .mp4 or a .gif of that name.")
    policy, settings = trained.policy(), trained.evaluation_arguments()
    settings["env_kwargs"] = (settings["env_kwargs"] or {}) | {"render_mode": "rgb_array"}
    settings["vectorization"] = "sync"
    with Video(Path(str(trained.options.output)).expanduser() / Path(trained.options.video).expanduser()) as video:
        result = evaluate(policy, **settings, watch=video)
    print(f"{summary(result)}\nWrote {video.path}, {video.frames:,} frames.")
