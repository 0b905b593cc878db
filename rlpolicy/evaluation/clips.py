"""A short film of an evaluation's episode, for the loggers."""

import importlib.util
import shutil
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger, MLFlowLogger, TensorBoardLogger, WandbLogger

from rlpolicy.checkpoints.outputs import whole_file
from rlpolicy.envs.multi_agent import AgentEnvs
from rlpolicy.envs.vector import Envs
from rlpolicy.errors import ConfigError, StorageError
from rlpolicy.evaluation.recording import INSTALL_VIDEO, frame_rate, rendered
from rlpolicy.storage import as_path

_MAX_SIDE = 320  # pixels


class Clip:
    """A `watch` for `evaluate` that keeps small frames. It becomes a GIF, the one video that every logger shows."""

    MAX_STEPS = 500

    def __init__(self) -> None:
        if importlib.util.find_spec("PIL") is None:
            raise ConfigError(f"eval_video needs {INSTALL_VIDEO}")
        self._frames: list[Any] = []
        self._rate = 0.0

    def __call__(self, episode: int, envs: Envs | AgentEnvs) -> None:
        from PIL import Image

        image = Image.fromarray(rendered(envs).astype("uint8")).convert("RGB")
        image.thumbnail((_MAX_SIDE, _MAX_SIDE), Image.Resampling.BOX)
        self._frames.append(image.quantize(method=Image.Quantize.FASTOCTREE))
        self._rate = frame_rate(envs)

    def log(self, loggers: Iterable[Logger], folder: str, group: str, step: int) -> None:
        """Write `videos/GROUP_STEP.gif` in the folder, and give it to the loggers that take videos as `GROUP/video`."""
        path, tag, first = as_path(folder) / "videos" / f"{group}_{step}.gif", f"{group}/video", self._frames[0]
        milliseconds = max(1000 / self._rate, 20)  # browsers slow shorter frames down to 100
        try:
            with whole_file(path) as temporary:
                first.save(temporary, save_all=True, append_images=self._frames[1:], duration=milliseconds, loop=0)
                for logger in loggers:
                    _hand_over(logger, tag, temporary, path.name, first.size, step)
        except (OSError, StorageError) as error:
            warnings.warn(f"Cannot write {path}: {error}. The run goes on without it.", stacklevel=1)


def _hand_over(logger: Logger, tag: str, gif: Path, name: str, size: tuple[int, int], step: int) -> None:
    if isinstance(logger, TensorBoardLogger):  # its own add_video makes the same summary, but needs moviepy
        from tensorboard.compat.proto.summary_pb2 import Summary

        image = Summary.Image(width=size[0], height=size[1], colorspace=3, encoded_image_string=gif.read_bytes())
        logger.experiment._get_file_writer().add_summary(Summary(value=[Summary.Value(tag=tag, image=image)]), step)
    elif isinstance(logger, WandbLogger):
        logger.log_video(tag, [str(gif)], step, format=["gif"])
    elif isinstance(logger, MLFlowLogger):
        with tempfile.TemporaryDirectory() as folder:  # an artifact is named after its file
            logger.experiment.log_artifact(logger.run_id, shutil.copy(gif, Path(folder, name)), "videos")
