"""Episodes as a video or a GIF."""

import importlib.util
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from rlpolicy.checkpoints.outputs import VIDEOS, checked_output, whole_file
from rlpolicy.envs.games import AgentEnvs
from rlpolicy.envs.vector import Envs, PlainEnvs
from rlpolicy.errors import ConfigError

_INSTALL = "rlpolicy's video extra: pip install 'imageio[ffmpeg]' 'gymnasium[classic-control]'"
_MAX_GIF_BYTES = 2**31  # a GIF's frames stay in memory until it is closed


class Video:
    """A `watch` for `evaluate` that renders every step. As a context, it leaves a whole file or none."""

    def __init__(self, path: Path) -> None:
        if path.suffix not in VIDEOS:
            raise ConfigError(f"A video's name must end in .mp4 or .gif, but it is {path}.")
        if not all(map(importlib.util.find_spec, ["imageio", *["imageio_ffmpeg"] * (path.suffix == ".mp4")])):
            raise ConfigError(f"Recording a video needs {_INSTALL}")
        self.path, self.frames = path, 0
        self._target = checked_output(path, VIDEOS[path.suffix])
        self._closing = ExitStack()
        self._writer: Any = None

    def __enter__(self) -> "Video":
        return self

    def __call__(self, episode: int, envs: Envs | AgentEnvs) -> None:
        if not isinstance(envs, PlainEnvs | AgentEnvs):
            raise ConfigError("A video needs an ordinary environment, not a vector one.")
        try:
            frame: Any = envs.envs[0].render()
        except gym.error.DependencyNotInstalled as error:
            raise ConfigError(f"Rendering needs {_INSTALL} ({error})") from None
        except NotImplementedError:
            frame = None
        if np.ndim(frame) != 3:
            raise ConfigError(
                "A video needs an environment whose render() gives an image with render_mode='rgb_array'."
            )
        if self._writer is None:
            self._open(getattr(envs.envs[0], "metadata", {}).get("render_fps") or 30)
        self.frames += 1
        if self.path.suffix == ".gif" and self.frames * np.size(frame) > _MAX_GIF_BYTES:
            raise ConfigError("This GIF would need over 2 GB of memory. Record an .mp4, or fewer steps.")
        self._writer.append_data(np.array(frame))

    def _open(self, rate: float) -> None:
        import imageio.v2 as imageio

        gif = self.path.suffix == ".gif"
        options: Any = {"duration": 1000 / rate, "loop": 0} if gif else {"fps": rate, "macro_block_size": 2}
        try:
            temporary = self._closing.enter_context(whole_file(self._target))
        except OSError as error:
            raise ConfigError(f"Cannot write {self.path}: {error}. Choose another place.") from None
        self._writer = self._closing.enter_context(imageio.get_writer(temporary, **options))

    def __exit__(self, *error: Any) -> None:
        self._closing.__exit__(*error)
