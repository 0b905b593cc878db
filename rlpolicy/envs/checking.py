"""Trying an environment before anything is trained in it."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, chdir
from typing import Any

import gymnasium as gym
import numpy as np

from rlpolicy.arguments import count
from rlpolicy.envs.check_report import EnvReport, Fault, Range
from rlpolicy.envs.factory import EnvFactory, EnvSource
from rlpolicy.envs.layers import layers
from rlpolicy.envs.random_play import Halt, Moment, RandomPlay
from rlpolicy.errors import ConfigError, EnvError
from rlpolicy.spaces.choose import MAX_DEPTH, narrowing

STEPS, MAX_EPISODE_STEPS = 2000, 10_000
_REPLAYED_MOMENTS = 500
_MAX_INFO_KEYS = 100


def check_env(
    env: EnvSource,
    steps: int = STEPS,
    seed: int = 0,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] | None = None,
    observation_keys: Sequence[str] | None = None,
    max_entities: int | None = None,
    max_episode_steps: int = MAX_EPISODE_STEPS,
) -> EnvReport:
    """Take random legal actions in a Gymnasium or PettingZoo environment, and report what it gives and its faults.

    Args:
        env: As for `RolloutDataModule`, and so are `env_kwargs`, `wrappers`, `observation_keys` and `max_entities`.
        steps: The least number of steps. The last episode is played to its end.
        seed: That of the first reset, and of the actions.
        max_episode_steps: An episode that is still going after so many steps shows that a time limit is missing.
    """
    steps, seed, cap = count("steps", steps), count("seed", seed, 0), count("max_episode_steps", max_episode_steps)
    narrow, recipe = narrowing(observation_keys, max_entities), EnvFactory(env, env_kwargs, wrappers)
    with chdir(os.getcwd()), ExitStack() as stack:  # an environment may change the folder

        def opened() -> RandomPlay:
            built = recipe.make()
            if not recipe.is_instance:
                stack.callback(built.close)
            if isinstance(built, gym.vector.VectorEnv):
                raise ConfigError(f"{recipe.name} is a vector environment. Check the single one that it is made of.")
            return RandomPlay(built, narrow)

        check = _Check(recipe.name, opened())
        if check.explore(seed, steps, cap) and (difference := check.replay(check.play, seed)):
            is_leak = not recipe.is_instance and not check.replay(opened(), seed)
            fix = (
                "A new environment does reproduce, so reset() keeps state from earlier episodes, or ignores the seed."
                if is_leak
                else "Seed a generator of the environment's own in reset(), as super().reset(seed=seed) does for "
                "self.np_random, and draw only from that."
            )
            check.report.faults.append(Fault("seed", f"With the same seed and actions, {difference}. {fix}"))
    return check.report


def _fields(codec: Any, raw: Any) -> Iterator[tuple[Any, np.ndarray]]:
    """Each leaf's codec and its checked value."""
    if codec.kind == "nested":
        checked = codec.check(raw)
        for key, child in codec.children.items():
            yield from _fields(child, checked[key])
    elif codec.kind == "sequence":
        for entity in codec.entities(raw):
            yield from _fields(codec.item, entity)
    else:
        yield codec, codec.check(raw)


def _outside(space: Any, values: np.ndarray) -> np.ndarray:
    """Which numbers the space does not hold. Floats are compared in its own precision, as it would round them."""
    if isinstance(space, gym.spaces.Box):
        if space.dtype.kind == "f":
            values = values.astype(space.dtype)
        return (values < space.low) | (values > space.high) | (space.dtype.kind != "f" and values % 1 != 0)
    if isinstance(space, gym.spaces.MultiBinary):
        return (values != 0) & (values != 1)
    return (values < space.start) | (values >= space.start + getattr(space, "nvec", getattr(space, "n", 0)))


def _numbers_in(info: Any, prefix: str = "", depth: int = 0) -> Iterator[str]:
    for key, value in info.items() if isinstance(info, Mapping) and depth < MAX_DEPTH else ():
        if isinstance(value, int | float | np.number | np.bool_):
            yield f"{prefix}{key}"
        else:
            yield from _numbers_in(value, f"{prefix}{key}.", depth + 1)


def _short(space: Any) -> str:
    text = " ".join(str(space).split())
    return text if len(text) <= 100 else f"{text[:70]} … {text[-27:]}"


class _Check:
    def __init__(self, name: str, play: RandomPlay) -> None:
        self.play, self.report = play, EnvReport(name, [str(agent) for agent in play.actions if agent is not None])
        self._faults: dict[tuple[str, str], Fault] = {}
        self._first_run: list[dict[str, Any]] = []
        # Agents with equal spaces share their rows of the report, which are named after the first of them.
        spaces = {agent: (play.observations[agent].space, play.actions[agent].space) for agent in play.actions}
        first = {agent: next(other for other in spaces if spaces[other] == own) for agent, own in spaces.items()}
        self._prefixes = {agent: f"{like}: " * (len(set(first.values())) > 1) for agent, like in first.items()}
        for agent, codec in play.actions.items():
            self.report.action_spaces[f"{self._prefixes[agent]}actions"] = _short(codec.space)

    def _fault(self, kind: str, field: str, problem: str) -> None:
        if fault := self._faults.get((kind, field)):
            fault.count += 1
        else:
            self._faults[kind, field] = fault = Fault(kind, f"{self.play.place}: {problem}")
            self.report.faults.append(fault)

    def explore(self, seed: int, steps: int, cap: int) -> bool:
        """Fill the report. Returns whether play went on to the end."""
        report, play, rewards = self.report, self.play, Range("")
        total, was_truncated, has_ended = 0.0, False, True
        try:
            for moment in play.moments(seed):
                values = self._values(moment, play)
                if len(self._first_run) < _REPLAYED_MOMENTS:
                    self._first_run.append(_digest(moment, values))
                total = self._inspect(moment, values, rewards) + (total if moment.step else 0)
                report.steps += moment.step > 0
                if moment.turn.is_over:
                    report.returns.append(total)
                    report.lengths.append(moment.step)
                    was_truncated |= not all(terminated for _, terminated in moment.turn.ends.values())
                    if report.steps >= steps:
                        break
                elif moment.step >= cap:
                    break
            self._judge_time_limit(moment, was_truncated)
        except Halt as halt:
            self._fault(halt.args[0], "", halt.args[1])
            has_ended = False
        report.ranges["reward"], report.seconds = rewards, play.seconds
        report.masks = ", ".join(sorted({source for source in play.sources.values() if source})) or None
        report.legal_share = play.legal / play.choices if play.choices else None
        return has_ended

    def _values(self, moment: Moment, play: RandomPlay) -> list[tuple[Any, Any, np.ndarray]]:
        """`(agent, codec, value)` of each field that was shown; the codec of a reward is `None`."""
        values: list[tuple[Any, Any, np.ndarray]] = []
        observations = moment.observations()
        if strangers := [agent for agent in (*observations, *moment.turn.rewards) if agent not in play.actions]:
            raise Halt("interface", f"the agent {strangers[0]!r:.80} is not in possible_agents.")
        for agent, obs in observations.items():
            try:
                values += [(agent, *leaf) for leaf in _fields(play.observations[agent], obs)]
            except EnvError as error:
                raise Halt("outside_space", f"{self._prefixes[agent]}{error}.") from None
        for agent, raw in moment.turn.rewards.items():
            try:
                values.append((agent, None, np.array(float(raw.item() if type(raw) is np.ndarray else raw + 0))))
            except (TypeError, ValueError, OverflowError):
                raise Halt("interface", f"the reward must be one number, but it is {raw!r:.80}.") from None
        return values

    def _inspect(self, moment: Moment, values: list[tuple[Any, Any, np.ndarray]], rewards: Range) -> float:
        """Note the ranges and the faults of one moment, and return the sum of its finite rewards."""
        total, report = 0.0, self.report
        for agent, codec, value in values:
            name = "reward" if codec is None else f"{self._prefixes[agent]}{codec.path}"
            if codec is not None and name not in report.ranges:
                report.ranges[name] = Range(_short(codec.space))
            with np.errstate(over="ignore", invalid="ignore"):
                finite = np.isfinite(value.astype(np.float32))
                outside = finite & (codec is not None and _outside(codec.space, value))
            if not finite.all():
                self._fault("not_finite", name, f"{name} holds {value[~finite][0]}, which would stop training.")
            if outside.any():
                index = np.argwhere(outside)[0].tolist() if value.size > 1 else ""
                problem = f"{name}{index} is {value[outside][0]}, outside {_short(codec.space)}."
                self._fault("outside_space", name, f"{problem} Widen the space, or limit the value.")
            if finite.any():
                seen = rewards if codec is None else report.ranges[name]
                seen.include(float(value[finite].min()), float(value[finite].max()))
                total += float(value) if codec is None else 0
        for key in (key for info in moment.turn.infos.values() for key in _numbers_in(info)):
            if key not in report.info_keys and len(report.info_keys) < _MAX_INFO_KEYS:
                report.info_keys.append(key)
        return total

    def _judge_time_limit(self, last: Moment, was_truncated: bool) -> None:
        limits = [w._max_episode_steps for w in layers(self.play.env) if isinstance(w, gym.wrappers.TimeLimit)]
        fix = "Return truncated=True after some number of steps"
        fix += "." if self.report.agents else ", or add the wrapper {TimeLimit: {max_episode_steps: 1000}}."
        if not last.turn.is_over and limits:
            self.report.notes.append(
                f"Episode {last.episode:,} was left before its time limit of {min(limits):,} steps."
            )
        elif not last.turn.is_over:
            self._fault("time_limit", "", f"the episode has not ended. {fix} If it is longer, raise max_episode_steps.")
        elif not (limits or was_truncated) and len(set(self.report.lengths)) > 1:
            self.report.notes.append(f"No time limit was seen, so a good policy may never end an episode. If so: {fix}")

    def replay(self, play: RandomPlay, seed: int) -> str | None:
        """The first difference from the first run, if there is one."""
        try:
            for before, moment in zip(self._first_run, play.moments(seed), strict=False):
                now = _digest(moment, self._values(moment, play))
                if names := [name for name in before | now if before.get(name) != now.get(name)]:
                    return f"{names[0]} differs {play.place.lower()}"
        except Halt as halt:
            return f"a second run fails {play.place.lower()}: {halt.args[1].rstrip('.')}"
        return None


def _digest(moment: Moment, values: list[tuple[Any, Any, np.ndarray]]) -> dict[str, Any]:
    digests: dict[str, Any] = {}
    for agent, codec, value in values:
        name = ("the reward" if codec is None else codec.path) + ("" if agent is None else f" of {agent}")
        digests[name] = hashlib.blake2b(digests.get(name, b"") + value.astype(np.float64).tobytes()).digest()
    return digests | {"the episode's end": (moment.turn.is_over, {a: end for a, (_, end) in moment.turn.ends.items()})}
