"""Recording played episodes: as data in rlpolicy's own format, or as a video."""

import importlib.util
import io
import secrets
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rlpolicy.checkpoints.outputs import VIDEOS, checked_output, whole_file
from rlpolicy.envs.factory import EnvFactory, EnvSource
from rlpolicy.envs.group import EnvGroup
from rlpolicy.envs.multi_agent import AgentEnvs
from rlpolicy.envs.simulator import Simulator, on_host
from rlpolicy.envs.vector import PlainEnvs
from rlpolicy.errors import ConfigError, EnvError
from rlpolicy.evaluation.baselines import Player
from rlpolicy.evaluation.evaluate import evaluate
from rlpolicy.evaluation.result import Evaluation
from rlpolicy.evaluation.trajectories import Trajectory
from rlpolicy.formats.episodes import Episode, Episodes, Tree, map_tree
from rlpolicy.formats.recording import RecordingWriter
from rlpolicy.spaces.choose import codec_for
from rlpolicy.spaces.nested import as_tree
from rlpolicy.storage import AnyPath, PathOrUrl, as_path

_STEPS_PER_WRITE = 4096  # episodes are written in groups, because each write has a fixed cost
INSTALL_VIDEO = "rlpolicy's video extra: pip install 'imageio[ffmpeg]' 'gymnasium[classic-control]'"
_MAX_GIF_BYTES = 2**31  # a GIF's frames stay in memory until it is closed


def _stacked(space: Any, members: list[Any], path: str) -> Tree:
    """Raw members of `space` as arrays of the space's own types."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        try:
            parts = {key: _stacked(child, [m[key] for m in members], f"{path}.{key}") for key, child in children}
        except (KeyError, IndexError) as error:
            raise EnvError(f"Cannot record {path}: it lacks an entry of {space!r:.200} ({error}).") from None
        return parts if isinstance(space, spaces.Dict) else tuple(parts.values())
    if isinstance(space, spaces.Sequence):
        padded = codec_for(space, path).allocate(len(members))
        padded[...] = members
        return as_tree(padded)
    try:
        raw = np.array(list(map(codec_for(space, path).check, members)))
        stored = raw.astype(space.dtype)
    except (TypeError, ValueError):
        raw = stored = np.zeros(0)
    if not stored.size or (stored.dtype.kind != "f" and (stored != raw).any()):
        raise EnvError(f"Cannot record {path}: it has values that {space} cannot hold. Fix the space.")
    return stored


def _as_episode(trajectory: Trajectory) -> Episode:
    (observation_space, action_space), steps = trajectory.spaces[trajectory.agent], trajectory.steps
    names = dict.fromkeys(name for step in steps for name in step if name not in ("time", "obs", "actions"))
    if "action_logp" in names and not all("action_logp" in step for step in steps):
        raise ConfigError("The function returns a Decision at some steps only. Return one at every step, or at none.")
    has_final = trajectory.final_obs is not None
    seen = [step["obs"] for step in steps] + ([trajectory.final_obs] if has_final else [])
    observations = _stacked(observation_space, seen, "obs")
    columns = {
        "obs": map_tree(lambda leaf: leaf[: len(steps)], observations),
        "actions": _stacked(action_space, [step["actions"] for step in steps], "actions"),
        **{name: np.array([step[name] for step in steps]) for name in names},
    }
    if "action_logp" in columns:
        columns["action_prob"] = np.exp(columns["action_logp"].astype(np.float64))
    final = map_tree(lambda leaf: leaf[-1], observations) if has_final else None
    episode_id = f"{trajectory.episode}.{trajectory.life}" if trajectory.life else str(trajectory.episode)
    agent = None if trajectory.agent is None else str(trajectory.agent)
    ends = trajectory.terminated, trajectory.truncated
    return Episode(columns, final, *ends, episode_id, agent, trajectory.module, trajectory.start)


class Recorder:
    """A `TrajectoryWriter` that writes a recording to a folder. Call `flush` at the end.

    Attributes:
        writer: It counts the `steps` and lists the `files`.
        unscored: How many of the steps have no probability.
    """

    def __init__(self, folder: PathOrUrl, env_id: str, prefix: str = "") -> None:
        self.writer = RecordingWriter(folder, env_id=env_id, prefix=prefix)
        self.unscored = 0
        self._pending: dict[tuple[Any, ...], list[Episode]] = {}  # by agent and columns, which a write must share
        self._pending_steps = 0
        self._has_declared_spaces = False

    def __call__(self, trajectories: list[Trajectory]) -> None:
        if not self._has_declared_spaces:
            self._has_declared_spaces = True
            self._declare_spaces(trajectories[0])
        for episode in map(_as_episode, trajectories):
            self._pending.setdefault((episode.agent_id, *episode.columns), []).append(episode)
            self._pending_steps += len(episode)
            if "action_logp" not in episode.columns:
                self.unscored += len(episode)
        if self._pending_steps >= _STEPS_PER_WRITE:
            self._write_pending()

    def _declare_spaces(self, first: Trajectory) -> None:
        if None in first.spaces:
            self.writer.declare(*first.spaces[None])
        else:
            self.writer.declare(agent_spaces=first.spaces)
        obs, (space, _) = first.steps[0]["obs"], first.spaces[first.agent]
        if isinstance(space, spaces.Dict) and (lost := sorted(map(str, set(obs) - set(space.spaces)))):
            warnings.warn(f"The recording leaves out obs.{lost[0]}, which has no space of numbers.", stacklevel=1)

    def _write_pending(self) -> None:
        pending, self._pending, self._pending_steps = self._pending, {}, 0
        for episodes in pending.values():
            self.writer.write(Episodes.from_list(episodes))

    def flush(self) -> None:
        """Write everything that it has been given to the disk."""
        self._write_pending()
        self.writer.flush()


@dataclass(frozen=True)
class Recorded:
    """What `record` wrote.

    Attributes:
        files: The files that were written.
        steps: The number of rows; with several agents, one for each agent's move.
        unscored: How many of them have no `action_logp`.
        evaluation: The returns of the episodes.
        seed: The seed that was given or drawn.
    """

    files: list[AnyPath]
    steps: int
    unscored: int
    evaluation: Evaluation
    seed: int


def record(
    policy: Player,
    env: EnvSource | EnvFactory,
    output: PathOrUrl,
    episodes: int | None = None,
    seed: int | None = None,
    *,
    explore: bool = True,
    **options: Any,
) -> Recorded:
    """Play episodes, and write them to the folder `output`, beside any that are there.

    If an error stops it, the episodes that had ended stay on the disk.

    Args:
        policy: A policy, "random" or a function, as for `evaluate`.
        env: The environment, as for `evaluate`.
        output: The folder.
        episodes: How many to play. `None` means 10, or one for each scenario.
        seed: `None` draws one, so that no two recordings hold the same episodes, nor those that `evaluate` plays.
        explore: Use the policy's exploration. Offline RL and estimates need other actions than the most likely one.
        options: Any other arguments of `evaluate`.
    """
    seed = secrets.randbelow(2**31) if seed is None else seed
    output = as_path(output).absolute()
    recorder = Recorder(output, env.name if isinstance(env, EnvFactory) else EnvFactory(env, None, None).name)
    try:
        evaluation = evaluate(policy, env, episodes, seed, explore=explore, sinks=[recorder], **options)
    finally:
        recorder.flush()
    return Recorded(recorder.writer.files, recorder.writer.steps, recorder.unscored, evaluation, seed)


def rendered(envs: EnvGroup) -> np.ndarray:
    """The `[height, width, channel]` image of an evaluation's one environment."""
    if not isinstance(envs, PlainEnvs | AgentEnvs | Simulator):
        raise ConfigError("A video needs an ordinary environment, not a vector one.")
    if not hasattr(envs.built()[0], "render"):
        raise ConfigError("A video needs a simulator with a render() that gives an image.")
    try:
        frame: Any = on_host(envs.built()[0].render())
    except gym.error.DependencyNotInstalled as error:
        raise ConfigError(f"Rendering needs {INSTALL_VIDEO} ({error})") from None
    except NotImplementedError:
        frame = None
    if isinstance(envs, Simulator) and np.ndim(frame) == 4:  # one image for each environment
        frame = frame[0]
    if np.ndim(frame) != 3:
        raise ConfigError("A video needs an environment whose render() gives an image with render_mode='rgb_array'.")
    return np.array(frame)


def frame_rate(envs: EnvGroup) -> float:
    """The frames per second that an evaluation's one environment asks for."""
    return getattr(envs.built()[0], "metadata", {}).get("render_fps") or 30


class Video:
    """A `watch` for `evaluate` that renders every step. Use it in `with`: it leaves a whole file or none."""

    def __init__(self, path: AnyPath) -> None:
        if path.suffix not in VIDEOS:
            raise ConfigError(f"A video's name must end in .mp4 or .gif, but it is {path}.")
        needed = ["imageio", "imageio_ffmpeg"] if path.suffix == ".mp4" else ["imageio"]
        if not all(map(importlib.util.find_spec, needed)):
            raise ConfigError(f"Recording a video needs {INSTALL_VIDEO}")
        self.path, self.frames = path, 0
        self._target = checked_output(path, VIDEOS[path.suffix])
        self._closing = ExitStack()
        self._writer: Any = None

    def __enter__(self) -> "Video":
        return self

    def __call__(self, episode: int, envs: EnvGroup) -> None:
        frame = rendered(envs)
        if self._writer is None:
            self._open(frame_rate(envs))
        self.frames += 1
        if self.path.suffix == ".gif" and self.frames * np.size(frame) > _MAX_GIF_BYTES:
            raise ConfigError("This GIF would need over 2 GB of memory. Record an .mp4, or fewer steps.")
        with self._write_errors():
            self._writer.append_data(frame)

    def _open(self, rate: float) -> None:
        import imageio.v2 as imageio

        with self._write_errors():
            temporary = self._closing.enter_context(whole_file(self._target))
        gif = io.BytesIO()  # it is held in memory anyway, and imageio does not survive a failed write

        def finish(failure: object, *_: object) -> None:
            if failure is None and self.path.suffix == ".gif":
                temporary.write_bytes(gif.getbuffer())
            elif failure is None and not is_whole_mp4(temporary):  # imageio ignores how ffmpeg has ended
                raise OSError

        self._closing.push(finish)
        if self.path.suffix == ".gif":
            writer = imageio.get_writer(gif, ".gif", duration=1000 / rate, loop=0)
        else:
            writer = imageio.get_writer(temporary, fps=rate, macro_block_size=2)
        self._writer = self._closing.enter_context(writer)

    @contextmanager
    def _write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            reason = error.strerror or "ffmpeg did not finish it, as on a full disk"
            raise ConfigError(f"Cannot write {self.path}: {reason}. Choose another place.") from error

    def __exit__(self, *error: Any) -> None:
        with self._write_errors():
            self._closing.__exit__(*error)


def is_whole_mp4(path: Path) -> bool:
    """Whether the file is a row of whole boxes that ends with the index, which ffmpeg writes last."""
    with path.open("rb") as file:
        end, name = 0, b""
        while header := file.read(16):
            size, name = int.from_bytes(header[:4]), header[4:8]
            end = file.seek(end + max(int.from_bytes(header[8:]) if size == 1 else size, 8))
    return name == b"moov" and end == path.stat().st_size
