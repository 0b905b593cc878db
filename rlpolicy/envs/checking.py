"""Trying an environment with random actions before anything is trained in it."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, chdir
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from rlpolicy.arguments import count
from rlpolicy.distributions.draws import tree_paths
from rlpolicy.distributions.masks import TREE_KEY, MaskFinder, find_mask, value_at
from rlpolicy.envs.conventions import probe
from rlpolicy.envs.factory import EnvFactory, EnvSource
from rlpolicy.envs.interface import episode_end
from rlpolicy.envs.masks import mask_attribute_of
from rlpolicy.envs.multi_agent import AgentEnvs, Turn
from rlpolicy.envs.opening import group_of
from rlpolicy.envs.report import EnvReport, Fault, Range, numbers_in, short
from rlpolicy.envs.simulator import Simulator
from rlpolicy.envs.simulator_checking import check_simulator
from rlpolicy.envs.vector import PlainEnvs
from rlpolicy.envs.wrappers import layers
from rlpolicy.errors import ConfigError, EnvError, NonFiniteError, summarize
from rlpolicy.spaces.base import Codec
from rlpolicy.spaces.choose import codec_for, narrowing
from rlpolicy.spaces.leaves import LeafCodec

STEPS, MAX_EPISODE_STEPS = 2000, 10_000
_REPLAYED_STEPS = 500
_MAX_INFO_KEYS = 100
_TREE_SOURCE = f"info[{TREE_KEY!r}]"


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
    """Take random legal actions in an environment or a tensor simulator, and report what it gives and its faults.

    Args:
        env: An id, an import path, a callable or a built environment, as for `RolloutDataModule`.
        steps: The least number of steps. The last episode is played to its end.
        seed: The seed of the first reset, and of the actions.
        env_kwargs: The arguments of the environment's constructor.
        wrappers: The wrappers to put around it, as for `RolloutDataModule`.
        observation_keys: The keys of a `Dict` observation to keep.
        max_entities: The most items that a `Sequence` observation holds.
        max_episode_steps: An episode that is still going after so many steps shows that a time limit is missing.

    Returns:
        A report, whose `ok` says that its `faults` are empty. Print it to read it.
    """
    steps, seed, cap = count("steps", steps), count("seed", seed, 0), count("max_episode_steps", max_episode_steps)
    narrow, factory = narrowing(observation_keys, max_entities), EnvFactory(env, env_kwargs, wrappers)
    with chdir(os.getcwd()), ExitStack() as stack:  # an environment may change the folder

        def build() -> Any:
            built = factory.make()
            if not factory.is_instance and hasattr(built, "close"):
                stack.callback(built.close)
            return built

        def new_driver(built: Any) -> _RandomDriver:
            if isinstance(built, gym.vector.VectorEnv):
                raise ConfigError(f"{factory.name} is a vector environment. Check the single one that it is made of.")
            return _RandomDriver(group_of([built], narrow))

        first = build()
        if (observations := probe(first)) is not None:
            return check_simulator(factory.name, Simulator(first, observations, narrow), seed, steps, cap)
        driver = new_driver(first)
        checker = _Checker(factory.name, driver)
        if checker.explore(seed, steps, cap) and (difference := checker.replay(driver, seed)):
            if not factory.is_instance and not checker.replay(new_driver(build()), seed):
                fix = (
                    "A new environment does reproduce, so reset() keeps state from earlier episodes, or ignores the "
                    "seed."
                )
            else:
                fix = (
                    "Seed a generator of the environment's own in reset(), as super().reset(seed=seed) does for "
                    "self.np_random, and draw only from that."
                )
            checker.report.faults.append(Fault("seed", f"With the same seed and actions, {difference}. {fix}"))
    return checker.report


class _FatalFault(Exception):
    """A fault after which the check cannot go on."""

    def __init__(self, kind: str, problem: str) -> None:
        self.kind, self.problem = kind, problem


class _Field(NamedTuple):
    """One leaf of an agent's observation; or its reward, which has no codec."""

    agent: Any
    codec: LeafCodec | None
    value: np.ndarray


class _RandomDriver:
    """Takes uniformly random legal actions in a group of one environment. A single agent's id is `None`.

    Attributes:
        observations, actions: Each agent's codecs.
        episode, time: Where play is. Episodes count from 1, and time 0 is the reset.
        refusal: Why training would have stopped at the latest observation or reward, if it would have.
        mask_sources: Where each agent's masks are, or `None`.
        legal, choices: How many actions the masks have allowed, and out of how many.
        seconds: The time spent in resets and steps.
    """

    def __init__(self, envs: PlainEnvs | AgentEnvs) -> None:
        self.envs = envs
        if isinstance(envs, AgentEnvs):
            spaces = envs.agent_spaces
            self.observations = {agent: codec_for(space, "obs") for agent, space in spaces.observations.items()}
            self.actions = {agent: codec_for(space, "actions") for agent, space in spaces.actions.items()}
        else:
            self.observations, self.actions = {None: envs.observations}, {None: envs.actions}
        self.episode = self.time = self.legal = self.choices = 0
        self.refusal: Exception | None = None
        self.mask_sources: dict[Any, str | None] = {}
        self.seconds = 0.0
        self._finders = {agent: MaskFinder(None, codec) for agent, codec in self.actions.items()}
        self._attribute_source: str | None = None

    @property
    def place(self) -> str:
        """Where play is, for a message."""
        return f"At {f'step {self.time:,}' if self.time else 'the reset'} of episode {self.episode:,}"

    def turns(self, seed: int) -> Iterator[Turn]:
        """The result of every reset and step, without end. As in training, only the first reset gets the seed."""
        rng, self.episode = np.random.default_rng(seed), 0
        while True:
            self.episode, self.time = self.episode + 1, 0
            yield (turn := self._guarded(self._reset, seed if self.episode == 1 else None))
            while not turn.is_over:
                actions = {agent: self._draw(agent, obs, turn.infos.get(agent), rng) for agent, obs in turn.due.items()}
                self.time += 1
                yield (turn := self._guarded(self._step, actions))

    def _reset(self, seed: int | None) -> Turn:
        if isinstance(self.envs, AgentEnvs):
            return self.envs.reset(0, seed)
        obs, info = self._result_of(self.envs, self.envs.reset, [seed])
        return Turn({None: obs}, {}, {}, {None: info}, False)

    def _step(self, actions: dict[Any, Any]) -> Turn:
        envs = self.envs
        if isinstance(envs, AgentEnvs):
            return envs.step(0, self._unbatched(actions))
        result = self._result_of(envs, envs.step, actions[None], envs.allocate(1), 0, False)
        obs, reward, terminated, truncated, info = result
        terminated, truncated = episode_end(reward, terminated, truncated, info)
        if (raw_reward := envs.backend.handles[0].raw_reward) is not None:
            reward = raw_reward
        if terminated or truncated:
            return Turn({}, {None: reward}, {None: (obs, terminated)}, {None: info}, True)
        return Turn({None: obs}, {None: reward}, {}, {None: info}, False)

    def _result_of(self, envs: PlainEnvs, call: Callable[..., Any], *arguments: Any) -> Any:
        """What the environment returned in this call, even if the group refused it: the check says more about that."""
        before, self.refusal = envs.results[0], None
        try:
            call(*arguments)
        except (EnvError, NonFiniteError) as error:
            if envs.results[0] is before:
                raise
            self.refusal = error
        return envs.results[0]

    def _unbatched(self, actions: dict[Any, Any]) -> dict[Any, Any]:
        return {agent: self.actions[agent].split(batch)[0] for agent, batch in actions.items()}

    def _guarded(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """Time a call into the environment, and turn its exception into a fault."""
        started = time.perf_counter()
        try:
            return call(*arguments)
        except EnvError as error:
            raise _FatalFault("interface", f"{error}.") from None
        except Exception as error:
            given = ""
            if call == self._step:
                sent = self._unbatched(*arguments)
                given = f", given the action {sent.get(None, sent)!r:.120},"
            raise _FatalFault("exception", f"the environment{given} raised {summarize(error):.500}.") from error
        finally:
            self.seconds += time.perf_counter() - started

    def _find_mask(self, agent: Any, obs: Any, info: Any) -> tuple[str | None, Any]:
        """The source and the raw value of the agent's mask or tree."""
        tree, envs = value_at(info, TREE_KEY), self.envs
        if tree is not None or self.mask_sources.get(agent) == _TREE_SOURCE:
            return _TREE_SOURCE, tree
        if found := find_mask(self._finders[agent].keys, obs, info):
            place, key, raw = found
            return f"{place}[{key!r}]", raw
        if isinstance(envs, AgentEnvs):  # it puts the masks of attributes into the infos
            return None, None
        if not self.mask_sources and (name := self._guarded(mask_attribute_of, envs, self._finders[agent])):
            envs.use_mask_attribute(name)
            is_method = callable(envs.built()[0].get_wrapper_attr(name))
            self._attribute_source = f"{name}()" if is_method else f"self.{name}"
        return self._attribute_source, self._guarded(envs.action_masks)[0] if self._attribute_source else None

    def _draw(self, agent: Any, obs: Any, info: Any, rng: np.random.Generator) -> Any:
        """A batch of one random legal action."""
        codec, (source, raw) = self.actions[agent], self._find_mask(agent, obs, info)
        who = "" if agent is None else f"for {agent}, "
        first = self.mask_sources.setdefault(agent, source)
        if (first is None) != (source is None) and source != _TREE_SOURCE:
            problem = f"{who}{first or source} comes and goes. Give it with every reset and every step."
            raise _FatalFault("mask", problem)
        try:
            if source == _TREE_SOURCE:
                self.mask_sources[agent], paths = source, tree_paths(raw, codec.columns)
                flat = rng.choice(paths) if len(paths) else np.zeros(len(codec.columns))
            else:
                flat = self._flat_action(codec, None if source is None else self._finders[agent].checked([raw])[0], rng)
        except (EnvError, ConfigError) as error:
            problem = str(error).replace(" of environment 0", "").rstrip(".")
            fix = " Always allow one action, such as doing nothing." if "allows nothing" in problem else ""
            raise _FatalFault("mask", f"{who}{problem}.{fix}") from None
        return codec.decode(np.asarray(flat, np.float32)[None])

    def _flat_action(self, codec: Codec, mask: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
        flat, start = rng.uniform(-1, 1, len(codec.columns)), 0
        for column, size in enumerate(codec.columns):
            if size:
                flat[column] = rng.choice(size if mask is None else np.flatnonzero(mask[start : start + size]))
                start += size
        if mask is not None:
            self.legal, self.choices = self.legal + int(mask.sum()), self.choices + len(mask)
        return flat


class _Checker:
    """Fills a report from what a driver's environment gives."""

    def __init__(self, name: str, driver: _RandomDriver) -> None:
        self.report = EnvReport(name, [str(agent) for agent in driver.actions if agent is not None])
        self._driver, self._rewards = driver, Range("")
        self._faults: dict[tuple[str, str], Fault] = {}
        self._first_run: list[dict[str, Any]] = []
        # Agents with equal spaces share their rows of the report, which are named after the first of them.
        spaces = {agent: (driver.observations[agent].space, codec.space) for agent, codec in driver.actions.items()}
        first = {agent: next(other for other in spaces if spaces[other] == own) for agent, own in spaces.items()}
        are_alike = len(set(first.values())) == 1
        self._prefixes = {agent: "" if are_alike else f"{like}: " for agent, like in first.items()}
        for agent, codec in driver.actions.items():
            self.report.action_spaces[f"{self._prefixes[agent]}actions"] = short(codec.space)

    def explore(self, seed: int, steps: int, cap: int) -> bool:
        """Play and fill the report. Returns whether no fault cut the play short."""
        report, driver, is_complete = self.report, self._driver, True
        try:
            self._play(seed, steps, cap)
        except _FatalFault as fault:
            self._add_fault(fault.kind, "", fault.problem)
            is_complete = False
        report.ranges["reward"], report.seconds = self._rewards, driver.seconds
        report.masks = ", ".join(sorted(set(filter(None, driver.mask_sources.values())))) or None
        report.legal_share = driver.legal / driver.choices if driver.choices else None
        return is_complete

    def replay(self, driver: _RandomDriver, seed: int) -> str | None:
        """Play the beginning again, and describe the first difference from the first run, if there is one."""
        try:
            for before, turn in zip(self._first_run, driver.turns(seed), strict=False):
                now = _digest(turn, self._fields(turn))
                if names := [name for name in before | now if before.get(name) != now.get(name)]:
                    return f"{names[0]} differs {driver.place.lower()}"
        except _FatalFault as fault:
            return f"a second run fails {driver.place.lower()}: {fault.problem.rstrip('.')}"
        return None

    def _play(self, seed: int, steps: int, cap: int) -> None:
        report, driver, total, was_truncated = self.report, self._driver, 0.0, False
        for turn in driver.turns(seed):
            fields = self._fields(turn)
            if len(self._first_run) < _REPLAYED_STEPS:
                self._first_run.append(_digest(turn, fields))
            self._inspect(turn, fields)
            reward = sum(float(value) for _, codec, value in fields if codec is None and _is_finite(value))
            total = total + reward if driver.time else float(reward)
            report.steps += driver.time > 0
            if turn.is_over:
                report.returns.append(total)
                report.lengths.append(driver.time)
                was_truncated |= not all(terminated for _, terminated in turn.ends.values())
            if report.steps >= steps if turn.is_over else driver.time >= cap:
                break
        self._judge_time_limit(turn.is_over, was_truncated)

    def _add_fault(self, kind: str, name: str, problem: str) -> None:
        if fault := self._faults.get((kind, name)):
            fault.count += 1
        else:
            self._faults[kind, name] = fault = Fault(kind, f"{self._driver.place}: {problem}")
            self.report.faults.append(fault)

    def _fields(self, turn: Turn) -> list[_Field]:
        codecs, fields = self._driver.observations, []
        finals = {agent: obs for agent, (obs, _) in turn.ends.items() if obs is not None or agent is None}
        observations = finals | turn.due
        if unknown := [agent for agent in (*observations, *turn.rewards) if agent not in codecs]:
            raise _FatalFault("interface", f"the agent {unknown[0]!r:.80} is not in possible_agents.")
        for agent, obs in observations.items():
            try:
                fields += [_Field(agent, *leaf) for leaf in _leaves(codecs[agent], obs)]
            except EnvError as error:
                raise _FatalFault("outside_space", f"{self._prefixes[agent]}{error}.") from None
        for agent, raw in turn.rewards.items():
            try:
                fields.append(_Field(agent, None, np.array(float(raw.item() if type(raw) is np.ndarray else raw + 0))))
            except (TypeError, ValueError, OverflowError):
                raise _FatalFault("interface", f"the reward must be one number, but it is {raw!r:.80}.") from None
        return fields

    def _inspect(self, turn: Turn, fields: list[_Field]) -> None:
        """Note the ranges, the faults and the info's keys of one turn."""
        are_sound = [self._inspect_field(*each) for each in fields]
        if all(are_sound) and self._driver.refusal is not None:
            raise _FatalFault("interface", f"{self._driver.refusal}.")
        known = self.report.info_keys
        for key in (key for info in turn.infos.values() for key in numbers_in(info)):
            if key not in known and len(known) < _MAX_INFO_KEYS:
                known.append(key)

    def _inspect_field(self, agent: Any, codec: LeafCodec | None, value: np.ndarray) -> bool:
        """Widen the field's range, and return whether it has no fault."""
        finite = _is_finite(value)
        name, seen, outside = "reward", self._rewards, np.zeros_like(finite)
        if codec is not None:
            name = f"{self._prefixes[agent]}{codec.path}"
            if name not in self.report.ranges:
                self.report.ranges[name] = Range(short(codec.space))
            seen = self.report.ranges[name]
            with np.errstate(over="ignore", invalid="ignore"):
                outside = finite & _outside(codec.space, value)
        if not finite.all():
            self._add_fault("not_finite", name, f"{name} holds {value[~finite][0]}, which would stop training.")
        if outside.any():
            index = np.argwhere(outside)[0].tolist() if value.size > 1 else ""
            problem = f"{name}{index} is {value[outside][0]}, outside {seen.space}."
            self._add_fault("outside_space", name, f"{problem} Widen the space, or limit the value.")
        if finite.any():
            seen.include(float(value[finite].min()), float(value[finite].max()))
        return bool(finite.all()) and not outside.any()

    def _judge_time_limit(self, has_ended: bool, was_truncated: bool) -> None:
        report, stack = self.report, layers(self._driver.envs.built()[0])
        limits = [layer._max_episode_steps for layer in stack if isinstance(layer, gym.wrappers.TimeLimit)]
        fix = "Return truncated=True after some number of steps"
        fix += "." if report.agents else ", or add the wrapper {TimeLimit: {max_episode_steps: 1000}}."
        if not has_ended and limits:
            episode = self._driver.episode
            report.notes.append(f"Episode {episode:,} was left before its time limit of {min(limits):,} steps.")
        elif not has_ended:
            problem = f"the episode has not ended. {fix} If it is longer, raise max_episode_steps."
            self._add_fault("time_limit", "", problem)
        elif not (limits or was_truncated) and len(set(report.lengths)) > 1:
            report.notes.append(f"No time limit was seen, so a good policy may never end an episode. If so: {fix}")


def _leaves(codec: Any, raw: Any) -> Iterator[tuple[Any, np.ndarray]]:
    """Each leaf's codec and its checked value."""
    if codec.kind == "nested":
        checked = codec.check(raw)
        for key, child in codec.children.items():
            yield from _leaves(child, checked[key])
    elif codec.kind == "sequence":
        for entity in codec.entities(raw):
            yield from _leaves(codec.item, entity)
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


def _is_finite(value: np.ndarray) -> np.ndarray:
    """Which numbers are finite as a float32."""
    with np.errstate(over="ignore", invalid="ignore"):
        return np.isfinite(value.astype(np.float32))


def _digest(turn: Turn, fields: list[_Field]) -> dict[str, Any]:
    """What must repeat in a second run, by a name for messages."""
    digests: dict[str, Any] = {}
    for agent, codec, value in fields:
        name = ("the reward" if codec is None else codec.path) + ("" if agent is None else f" of {agent}")
        digests[name] = hashlib.blake2b(digests.get(name, b"") + value.astype(np.float64).tobytes()).digest()
    return digests | {"the episode's end": (turn.is_over, {agent: end for agent, (_, end) in turn.ends.items()})}
