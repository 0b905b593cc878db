"""Writing played episodes in our own format."""

import os
import secrets
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from rlpolicy.envs.factory import EnvFactory, EnvSource
from rlpolicy.errors import ConfigError, EnvError
from rlpolicy.evaluation.baselines import Player
from rlpolicy.evaluation.evaluate import evaluate
from rlpolicy.evaluation.result import Evaluation
from rlpolicy.evaluation.trajectories import Trajectory
from rlpolicy.formats.episodes import Episode, Episodes, Tree, map_tree
from rlpolicy.formats.recording import RecordingWriter
from rlpolicy.spaces.choose import codec_for
from rlpolicy.spaces.nested import as_tree

_GROUP_STEPS = 4096  # the writer's cost is by the call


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
        raw = np.array(members)
        stored = raw.astype(space.dtype)
    except (TypeError, ValueError):
        raw = stored = np.zeros(0)
    if stored.shape[1:] != space.shape or not stored.size or (stored.dtype.kind != "f" and (stored != raw).any()):
        raise EnvError(f"Cannot record {path}: it has values that {space} cannot hold. Fix the space.")
    return stored


def _episode(track: Trajectory) -> Episode:
    (observation_space, action_space), steps = track.spaces[track.agent], track.steps
    names = dict.fromkeys(name for step in steps for name in step if name not in ("time", "obs", "actions"))
    if "action_logp" in names and not all("action_logp" in step for step in steps):
        raise ConfigError("The function returns a Decision at some steps only. Return one at every step, or at none.")
    seen = [step["obs"] for step in steps] + ([] if track.final_obs is None else [track.final_obs])
    observations = _stacked(observation_space, seen, "obs")
    columns = {
        "obs": map_tree(lambda leaf: leaf[: len(steps)], observations),
        "actions": _stacked(action_space, [step["actions"] for step in steps], "actions"),
        **{name: np.array([step[name] for step in steps]) for name in names},
    }
    if "action_logp" in columns:
        columns["action_prob"] = np.exp(columns["action_logp"].astype(np.float64))
    final = None if track.final_obs is None else map_tree(lambda leaf: leaf[-1], observations)
    name = f"{track.episode}.{track.life}" if track.life else str(track.episode)
    agent = None if track.agent is None else str(track.agent)
    return Episode(columns, final, track.terminated, track.truncated, name, agent, track.module, track.start)


class Recorder:
    """A sink that writes to a folder. Call `flush` at the end.

    Attributes:
        writer: It counts the `steps` and lists the `files`.
        unscored: How many of the steps have no probability.
    """

    def __init__(self, folder: str | os.PathLike[str], env_id: str, prefix: str = "") -> None:

        self.writer = RecordingWriter(folder, env_id=env_id, prefix=prefix)
        self.unscored = self._waiting_steps = 0
        self._waiting: dict[Any, list[Episode]] = {}
        self._knows_spaces = False

    def __call__(self, tracks: list[Trajectory]) -> None:
        if not self._knows_spaces:
            table, self._knows_spaces = tracks[0].spaces, True
            if None in table:
                self.writer.declare(*table[None])
            else:
                self.writer.declare(agent_spaces=table)
            first = tracks[0].steps[0]["obs"], table[tracks[0].agent][0]
            if isinstance(first[1], spaces.Dict) and (lost := sorted(map(str, set(first[0]) - set(first[1].spaces)))):
                warnings.warn(f"The recording leaves out obs.{lost[0]}, which has no space of numbers.", stacklevel=1)
        for episode in map(_episode, tracks):
            self._waiting.setdefault((episode.agent_id, *episode.columns), []).append(episode)
            self._waiting_steps += len(episode)
            self.unscored += len(episode) * ("action_logp" not in episode.columns)
        if self._waiting_steps >= _GROUP_STEPS:
            self._hand_over()

    def _hand_over(self) -> None:
        waiting, self._waiting, self._waiting_steps = self._waiting, {}, 0
        for episodes in waiting.values():
            self.writer.write(Episodes.from_list(episodes))

    def flush(self) -> None:
        """Bring all that it has been given to the disk."""
        self._hand_over()
        self.writer.flush()


@dataclass(frozen=True)
class Recorded:
    """What `record` wrote.

    Attributes:
        steps: The rows; with several agents, one for each agent's move.
        unscored: How many of them have no `action_logp`.
        evaluation: The returns of the episodes.
        seed: The one that was given or drawn.
    """

    files: list[Path]
    steps: int
    unscored: int
    evaluation: Evaluation
    seed: int


def record(
    policy: Player,
    env: EnvSource | EnvFactory,
    output: str | os.PathLike[str],
    episodes: int | None = None,
    seed: int | None = None,
    *,
    explore: bool = True,
    **options: Any,
) -> Recorded:
    """Play episodes, and write them to the folder `output`, beside any that are there.

    The arguments are those of `evaluate`. But it explores unless told not to, because learning from the
    data and estimating with it need other actions than the likeliest. Without a `seed` it draws one, so that no two
    recordings hold the same episodes, nor those that `evaluate` plays. After an error, the whole episodes stay.
    """
    seed = secrets.randbelow(2**31) if seed is None else seed
    output = Path(output).expanduser().absolute()
    recorder = Recorder(output, env.name if isinstance(env, EnvFactory) else EnvFactory(env, None, None).name)
    try:
        evaluation = evaluate(policy, env, episodes, seed, explore=explore, sinks=[recorder], **options)
    finally:
        recorder.flush()
    return Recorded(recorder.writer.files, recorder.writer.steps, recorder.unscored, evaluation, seed)
