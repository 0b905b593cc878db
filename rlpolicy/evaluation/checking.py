"""Trying an environment with random actions, in the collector that training uses."""

import hashlib
import math
import os
import pickle
import random
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, chdir
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng

from rlpolicy.arguments import count
from rlpolicy.collect.collector import ActorMapping, Collector, CollectorOptions
from rlpolicy.collect.multi_agent import MultiAgentCollector
from rlpolicy.collect.observer import AgentEnd, copy_raw
from rlpolicy.collect.rollout import EpisodeResult
from rlpolicy.collect.single_agent import SingleAgentCollector
from rlpolicy.columns import MASK
from rlpolicy.distributions.masks import TREE_KEY, MaskFinder, MaskKey, find_mask, value_at
from rlpolicy.envs.factory import EnvFactory, EnvSource
from rlpolicy.envs.interface import with_gradients
from rlpolicy.envs.masks import mask_attribute_of
from rlpolicy.envs.multi_agent import AgentEnvs
from rlpolicy.envs.opening import group_of, open_envs
from rlpolicy.envs.report import EnvReport, Fault, Range, numbers_in, short
from rlpolicy.envs.simulator import Simulator
from rlpolicy.envs.simulator_checking import check_simulator
from rlpolicy.envs.vector import Envs, GymVectorEnvs, Narrow
from rlpolicy.envs.wrappers import time_limit
from rlpolicy.errors import ConfigError
from rlpolicy.evaluation.evaluate import as_every_agent
from rlpolicy.evaluation.scenarios import Scenario
from rlpolicy.multiagent.opponents import RandomPlayer
from rlpolicy.policy.mapping import PolicyGroup, PolicyMapping
from rlpolicy.spaces.base import Codec
from rlpolicy.spaces.choose import codec_for, narrowing
from rlpolicy.spaces.leaves import as_numbers
from rlpolicy.timeline import Timeline

STEPS, MAX_EPISODE_STEPS = 2000, 10_000
_REPLAYED_STEPS = 500
_MAX_INFO_KEYS = 100
_ONE_TO_A_PROCESS = (
    "Keep all state on self. If a process can hold only one simulator, train with --data.num_envs 1, or with "
    "--data.vectorization runners and as many num_workers as num_envs. Then check with --data.num_envs 1."
)


def check_env(
    env: EnvSource,
    steps: int = STEPS,
    seed: int = 0,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] | None = None,
    observation_keys: Sequence[str] | None = None,
    max_entities: int | None = None,
    num_envs: int | None = None,
    mask_key: MaskKey = None,
    max_episode_steps: int = MAX_EPISODE_STEPS,
) -> EnvReport:
    """Take random legal actions in an environment, as training would, and report what it gives and its faults.

    Args:
        env: Anything that `RolloutDataModule` takes.
        steps: The least number of steps. The last episode is played to its end.
        seed: The same seed gives the same episodes.
        env_kwargs: The arguments of the environment's constructor.
        wrappers: The wrappers to put around it, as for `RolloutDataModule`.
        observation_keys: The keys of a `Dict` observation to keep.
        max_entities: The most items that a `Sequence` observation holds.
        num_envs: That of the training. Unless it is 1, a second copy is built, to see if the two share any state.
        mask_key: The policy's option of that name.
        max_episode_steps: An episode that is still going after so many steps shows that a time limit is missing.

    Returns:
        A report, whose `ok` says that its `faults` are empty. Print it to read it.
    """
    steps, seed, cap = count("steps", steps), count("seed", seed, 0), count("max_episode_steps", max_episode_steps)
    is_alone = num_envs is not None and count("num_envs", num_envs) == 1
    if not (mask_key is None or mask_key is False or isinstance(mask_key, str)):
        raise ConfigError(f"mask_key must be a name, or false, but it is {mask_key!r}.")
    narrow, factory = narrowing(observation_keys, max_entities), EnvFactory(env, env_kwargs, wrappers)
    keep_folder = chdir(os.getcwd())  # an environment may change the current folder
    with keep_folder, isolate_rng(include_cuda=torch.cuda.is_initialized()), torch.no_grad():
        checker = _Checker(factory, narrow, seed, mask_key)
        try:
            with checker.opened:
                checker.run(steps, cap, is_alone)
        except _FatalFault as fatal:
            checker.report.faults.append(fatal.fault)
        except ConfigError:
            raise
        except Exception as error:  # from outside any step, as in close()
            checker.report.faults.append(Fault.of(error, "Outside the episodes"))
    return checker.report


class _FatalFault(Exception):
    """A fault at which training would stop."""

    def __init__(self, fault: Fault) -> None:
        self.fault = fault


@dataclass
class _Moment:
    """A reset or a step of one copy, with values by agent. A single agent's id is `None`.

    Attributes:
        episode, time: Episodes count from 1, and time 0 is the reset.
        observations: Those that the agents act on next, and the last ones of those whose episode has ended.
        actions: Those that led here.
        ends: Whether each agent whose episode has ended was terminated.
    """

    env: int
    episode: int = 0
    time: int = 0
    observations: Mapping[Any, Any] = field(default_factory=dict)
    actions: Mapping[Any, Any] = field(default_factory=dict)
    rewards: Mapping[Any, Any] = field(default_factory=dict)
    ends: Mapping[Any, bool] = field(default_factory=dict)

    @property
    def place(self) -> str:
        copy = f" of environment {self.env}" if self.env else ""
        return f"At {f'step {self.time:,}' if self.time else 'the reset'} of episode {self.episode:,}{copy}"


class _Stopwatch(Timeline):
    """Keeps only the time that the environments' steps take."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def add(self, name: str, start: float, end: float) -> None:
        self.seconds += end - start if name == "step environments" else 0.0


class _RandomPlay:
    """A training collector with a random player, and the `StepObserver` of its steps.

    Attributes:
        observations, actions: Each agent's codecs.
        latest: Each copy's latest moment.
        episodes: Those that ended in the latest step.
        legal, choices: How many actions the masks have allowed, and out of how many.
    """

    collector: Collector[Any]

    def __init__(self, envs: Envs | AgentEnvs, seed: int, mask_key: MaskKey) -> None:
        self.envs, self._seed, self.stopwatch = envs, seed, _Stopwatch()
        player = RandomPlayer()
        player.mask_key = mask_key
        if isinstance(envs, AgentEnvs):
            spaces, self._mapping = envs.agent_spaces, as_every_agent(player, envs.agent_spaces)
            self.observations = {agent: codec_for(space, "obs") for agent, space in spaces.observations.items()}
            self.actions = {agent: codec_for(space, "actions") for agent, space in spaces.actions.items()}
        else:
            player.set_spaces(envs.observations.space, envs.actions.space)
            self._mapping = PolicyMapping([PolicyGroup("", player, [])], [])
            self.observations, self.actions = {None: envs.observations}, {None: envs.actions}
        self.latest = [_Moment(env) for env in range(envs.count)]
        self.episodes: list[EpisodeResult] = []
        self.legal = self.choices = 0
        self._sent: list[dict[Any, Any]] = [{} for _ in range(envs.count)]
        self._moments: list[_Moment] = []

    def steps(self, with_state: bool = False) -> Iterator[list[_Moment]]:
        """The moments of the first reset, and then those of each step, without end. It may read the global state."""
        envs, place = self.envs, "At the first reset"
        kind: Any = MultiAgentCollector if isinstance(envs, AgentEnvs) else SingleAgentCollector
        actors = ActorMapping.of(self._mapping, envs.count, True, [group.name for group in self._mapping.groups])
        Scenario(self._seed).begin()
        try:
            if with_state and isinstance(envs, AgentEnvs):
                envs.find_state()
                readers = [replace(group, reads_state=True, replays_team=True) for group in actors.groups]
                actors = replace(actors, groups=readers)
            envs.start_snapshots()
            self.collector = kind(envs, actors, CollectorOptions(self._seed, report_episodes=True, observers=[self]))
            for step in range(1, 2**62):
                moments, self._moments = self._moments, []
                yield moments
                last = self.latest[0]
                place = _Moment(0, last.episode, last.time + 1).place if envs.count == 1 else f"At step {step:,}"
                self.episodes = self.collector.collect(1, self.stopwatch).episodes
        except Exception as error:
            raise _FatalFault(Fault.of(error, place)) from error

    def fields(self, moment: _Moment) -> Iterator[tuple[Any, Any, np.ndarray]]:
        """The agent, the codec and the value of each leaf of the observations."""
        for agent, obs in moment.observations.items():
            yield from ((agent, *leaf) for leaf in _leaves(self.observations[agent], obs))

    def _add(self, moment: _Moment) -> None:
        self.latest[moment.env], self._sent[moment.env] = moment, {}
        self._moments.append(moment)

    def on_reset(self, env: int, observations: Mapping[Any, Any], elapsed: int) -> None:
        self._add(_Moment(env, self.latest[env].episode + 1, 0, copy_raw(observations)))

    def on_action(self, env: int, agent: Any, policy: str, action: Any, columns: dict[str, Any]) -> None:
        self._sent[env][agent] = action
        if MASK in columns:
            self.legal, self.choices = self.legal + int(columns[MASK].sum()), self.choices + columns[MASK].size

    def on_step(
        self, env: int, observations: Mapping[Any, Any], rewards: Mapping[Any, Any], ends: Mapping[Any, AgentEnd]
    ) -> None:
        finals = {agent: end.obs for agent, end in ends.items() if end.obs is not None}
        last, seen = self.latest[env], copy_raw({**finals, **observations})
        paid = {agent: as_numbers(reward).item() for agent, reward in rewards.items()}
        flags = {agent: end.terminated for agent, end in ends.items()}
        self._add(_Moment(env, last.episode, last.time + 1, seen, self._sent[env], paid, flags))

    def on_episode_end(self, env: int) -> None:
        return None

    def on_episode_lost(self, env: int) -> None:
        return None


_Trace = list[list[tuple[_Moment, dict[str, Any]]]]
"""For each of the first steps, its moments without their observations, each with what must repeat."""


class _Checker:
    """Plays, and fills a report.

    Attributes:
        opened: Closes the environments that it has built.
    """

    def __init__(self, factory: EnvFactory, narrow: Narrow, seed: int, mask_key: MaskKey) -> None:
        self.report, self.opened = EnvReport(factory.name), ExitStack()
        self._factory, self._narrow, self._seed, self._mask_key = factory, narrow, seed, mask_key
        self._faults: dict[str, Fault] = {}  # by the field that was outside its space
        self._prefixes: dict[Any, str] = {}

    def run(self, steps: int, cap: int, is_alone: bool) -> None:
        """Make all the checks."""
        factory, envs = self._factory, self._open()
        if isinstance(envs, Simulator):
            self.report = check_simulator(factory.name, envs, self._seed, steps, cap, self._mask_key)
            return
        play = self._play(envs)
        trace = self._explore(play, steps, cap)
        self._check_repeats(trace, play, is_alone)
        if isinstance(envs, AgentEnvs):
            self._check_state(envs, max([len(trace), *self.report.lengths[:1]]))

    def _check_state(self, envs: AgentEnvs, steps: int) -> None:
        """Play the beginning again, and read the global state as an algorithm with a central critic does."""
        if any(fault.kind in ("seed", "shared_state") for fault in self.report.faults):
            return  # a failure could have another cause
        try:
            deque(islice(self._play(envs).steps(with_state=True), steps + 1), maxlen=0)
        except _FatalFault as fatal:
            message = f"{fatal.fault.message} Only algorithms that call state(), such as MAPPO and QMIX, stop at this."
            self.report.faults.append(Fault("state", message))

    def _check_repeats(self, trace: _Trace, play: _RandomPlay, is_alone: bool) -> None:
        """See that the environment reproduces. If it does, make the checks that need that."""
        factory, envs = self._factory, play.envs
        can_build = not factory.is_instance and factory.copies is None and not is_alone
        if difference := self._difference(trace, envs):
            if can_build and not self._difference(trace, self._open_second()):
                fix = "A new environment does reproduce, so reset() keeps earlier episodes' state, or ignores the seed."
            else:
                fix = (
                    "Seed a generator of the environment's own in reset(), as super().reset(seed=seed) does for "
                    "self.np_random, and draw only from that."
                )
            self.report.faults.append(Fault("seed", f"With the same seed and actions, {difference}. {fix}"))
            return
        if isinstance(envs, AgentEnvs) and envs.agent_spaces.turn_based:
            Scenario(self._seed).begin()
            moments = [moment for step in trace for moment, _ in step if moment.env == 0]
            self.report.faults += _reward_faults(envs.built()[0], play.collector.env_seeds[0], moments)
        if can_build and not isinstance(envs, GymVectorEnvs):
            self._check_independence(trace, envs, self._open_second())
        elif (factory.copies or 0) > 1:
            one, other = (group_of([env], self._narrow) for env in envs.built()[:2])
            alone = self._play(one)
            self._check_independence([_traced(alone, step) for step in islice(alone.steps(), len(trace))], one, other)

    def _open(self) -> Any:
        Scenario(self._seed).begin()  # an environment may draw random numbers as it is built
        envs = open_envs(self._factory, None, 1, "sync", self._narrow)
        if not self._factory.is_instance:
            self.opened.callback(envs.close)
        return envs

    def _open_second(self) -> Any:
        try:
            return self._open()
        except ConfigError as error:
            message = f"A second copy cannot be built. {str(error).rstrip('.')}. {_ONE_TO_A_PROCESS}"
            raise _FatalFault(Fault("shared_state", message)) from error

    def _play(self, envs: Envs | AgentEnvs, seed_offset: int = 0) -> _RandomPlay:
        return _RandomPlay(envs, self._seed + seed_offset, self._mask_key)

    def _check_independence(self, trace: _Trace, envs: Envs | AgentEnvs, other: Envs | AgentEnvs) -> None:
        if difference := self._difference(trace, envs, self._play(other, 1).steps()):
            message = f"While a second copy plays in the same process, {difference}. {_ONE_TO_A_PROCESS}"
            self.report.faults.append(Fault("shared_state", message))

    def _difference(self, trace: _Trace, envs: Envs | AgentEnvs, beside: Iterator[Any] | None = None) -> str | None:
        """Play the beginning again, with a step of `beside` after each, and describe the first difference."""
        play = self._play(envs)
        try:
            for before, step in zip(trace, play.steps(), strict=False):
                for (_, old), (moment, new) in zip(before, _traced(play, step), strict=False):
                    if names := [name for name in old | new if old.get(name) != new.get(name)]:
                        return f"{names[0]} differs {moment.place.lower()}"
                if beside is not None:
                    with isolate_rng(include_cuda=False):  # drawing from the same global generator does no harm
                        next(beside)
        except _FatalFault as fatal:
            return f"a second run fails: a{fatal.fault.message[1:].rstrip('.')}"
        return None

    # Exploring.

    def _explore(self, play: _RandomPlay, steps: int, cap: int) -> _Trace:
        """Play until there are enough steps and each copy has then ended an episode, or one has reached the cap."""
        report, trace, rewards = self.report, _Trace(), Range("")
        self._describe_agents(play)
        playing, was_truncated, streams = set(range(play.envs.count)), False, b""
        try:
            for moments in play.steps():
                if len(trace) < _REPLAYED_STEPS:
                    trace.append(_traced(play, moments))
                streams = streams or _global_streams()
                self._inspect_infos(play)
                for moment in moments:
                    self._inspect(play, moment)
                    report.steps += moment.time > 0
                    was_truncated |= not all(moment.ends.values())
                    for reward in moment.rewards.values():
                        rewards.include(float(reward), float(reward))
                for episode in (episode for episode in play.episodes if episode.env_index in playing):
                    report.returns.append(episode.total_reward)
                    report.lengths.append(episode.length)
                    playing -= {episode.env_index} if report.steps >= steps else set()
                if not playing or max(moment.time for moment in play.latest) >= cap:
                    break
        finally:
            report.ranges["reward"], report.seconds = rewards, play.stopwatch.seconds
            report.legal_share = play.legal / play.choices if play.choices else None
        if _global_streams() != streams:
            report.notes.append(
                "It draws from the global generator of numpy, random or torch, so a resumed run will begin new "
                "episodes. Draw from self.np_random to avoid that."
            )
        self._judge_time_limit(play, has_ended=not playing, was_truncated=was_truncated)
        return trace

    def _describe_agents(self, play: _RandomPlay) -> None:
        """Agents with equal spaces share their rows of the report, which are named after the first of them."""
        spaces = {agent: (play.observations[agent].space, codec.space) for agent, codec in play.actions.items()}
        first = {agent: next(other for other in spaces if spaces[other] == own) for agent, own in spaces.items()}
        are_alike = len(set(first.values())) == 1
        self._prefixes = {agent: "" if are_alike else f"{like}: " for agent, like in first.items()}
        self.report.agents = [str(agent) for agent in spaces if agent is not None]
        for agent, codec in play.actions.items():
            self.report.action_spaces[f"{self._prefixes[agent]}actions"] = short(codec.space)

    def _inspect_infos(self, play: _RandomPlay) -> None:
        """Note the numbers in the infos, and where the masks are."""
        envs, report = play.envs, self.report
        if isinstance(envs, AgentEnvs):
            turn = envs.turns[0]
            infos, due = list(turn.infos.values()), [(a, obs, turn.infos.get(a)) for a, obs in turn.due.items()]
            infos += [info for episode in play.episodes for info in episode.info.values()]
        else:
            due = [(None, *envs.latest(0))]
            infos = [due[0][2], *(episode.info for episode in play.episodes)]
        keys = dict.fromkeys([*report.info_keys, *(key for info in infos for key in numbers_in(info))])
        report.info_keys = list(keys)[:_MAX_INFO_KEYS]
        for agent, obs, info in due if report.masks is None else ():
            finder = MaskFinder(self._mask_key, play.actions[agent])
            if value_at(info, TREE_KEY) is not None:
                report.masks = f"info[{TREE_KEY!r}]"
            elif found := find_mask(finder.keys, obs, info):
                report.masks = f"{found[0]}[{found[1]!r}]"
            elif play.choices and isinstance(envs, Envs) and (name := mask_attribute_of(envs, finder)):
                report.masks = f"{name}()" if envs.is_method(name) else f"self.{name}"

    def _inspect(self, play: _RandomPlay, moment: _Moment) -> None:
        """Widen each field's range, and note values outside its space, unless they follow a termination."""
        for agent, codec, value in play.fields(moment):
            name = f"{self._prefixes[agent]}{codec.path}"
            if name not in self.report.ranges:
                self.report.ranges[name] = Range(short(codec.space))
            seen = self.report.ranges[name]
            seen.include(float(value.min()), float(value.max()))
            if moment.ends.get(agent) or not (outside := _outside(codec.space, value)).any():
                continue
            if name in self._faults:
                self._faults[name].count += 1
                continue
            index = np.argwhere(outside)[0].tolist() if value.size > 1 else ""
            problem = f"{name}{index} is {value[outside][0]}, outside {seen.space}"
            self._faults[name] = Fault("outside_space", f"{moment.place}: {problem}. Widen the space, or limit it.")
            self.report.faults.append(self._faults[name])

    def _judge_time_limit(self, play: _RandomPlay, has_ended: bool, was_truncated: bool) -> None:
        report, longest = self.report, max(play.latest, key=lambda moment: moment.time)
        limit = time_limit(play.envs.built()[0 if isinstance(play.envs, GymVectorEnvs) else longest.env])
        fix = "Return truncated=True after some number of steps"
        fix += "." if report.agents else ", or add the wrapper {TimeLimit: {max_episode_steps: 1000}}."
        if not has_ended and limit:
            report.notes.append(f"Episode {longest.episode:,} was left before its time limit of {limit:,} steps.")
        elif not has_ended:
            problem = f"the episode has not ended. {fix} If it is longer, raise max_episode_steps."
            report.faults.append(Fault("time_limit", f"{longest.place}: {problem}"))
        elif not (limit or was_truncated) and len(set(report.lengths)) > 1:
            report.notes.append(f"No time limit was seen, so a good policy may never end an episode. If so: {fix}")


@with_gradients
def _reward_faults(env: Any, seed: int, moments: list[_Moment]) -> list[Fault]:
    """Repeat a turn-based game's moves. `last()` must pay each agent what `rewards` has held since its last turn."""
    owed: Counter[Any] = Counter()
    faults, uses_rewards = [], False
    for moment in moments:
        if moment.time:
            env.step(*moment.actions.values())
            rewards = {agent: as_numbers(reward).item() for agent, reward in getattr(env, "rewards", {}).items()}
            owed.update(rewards)
            uses_rewards |= any(rewards.values())
        else:
            env.reset(seed=seed if moment.episode == 1 else None)
            owed.clear()
        while env.agents:
            agent, (_, reward, terminated, truncated, _) = env.agent_selection, env.last()
            paid, due = as_numbers(reward).item(), owed.pop(agent, 0)
            if moment.time and not math.isclose(paid, due, rel_tol=1e-4, abs_tol=1e-4):
                message = (
                    f"{moment.place}: last() pays {agent} {paid:g}, which training would use, but self.rewards has "
                    f"given it {due:g} since its previous turn. In step(), set self._cumulative_rewards[agent] = 0 for "
                    "the mover, fill self.rewards anew, and then call self._accumulate_rewards()."
                )
                faults.append(Fault("rewards", message))
            if not (terminated or truncated):
                break
            env.step(None)
    return faults[:1] if uses_rewards else []  # a game may keep its accounts in last() alone


def _global_streams() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))


def _leaves(codec: Any, raw: Any) -> Iterator[tuple[Codec, np.ndarray]]:
    """Each leaf's codec and its checked value."""
    if codec.kind == "nested":
        for key, child in codec.children.items():
            yield from _leaves(child, codec.part(raw, key))
    elif codec.kind == "sequence":
        for entity in codec.entities(raw):
            yield from _leaves(codec.item, entity)
    else:
        yield codec, codec.check(raw)


def _outside(space: Any, values: np.ndarray) -> np.ndarray:
    """Which numbers a `Box` does not hold, in its own precision. The collector refuses those of other spaces."""
    if not isinstance(space, gym.spaces.Box):
        return np.zeros((), bool)
    if space.dtype.kind == "f":
        with np.errstate(over="ignore"):
            values = values.astype(space.dtype)
    return (values < space.low) | (values > space.high) | (space.dtype.kind != "f" and values % 1 != 0)


def _traced(play: _RandomPlay, moments: list[_Moment]) -> list[tuple[_Moment, dict[str, Any]]]:
    """Each moment, with what must repeat in a second run, by a name for messages."""
    traced = []
    for moment in moments:
        digests: dict[str, Any] = {}
        for agent, codec, value in play.fields(moment):
            name = codec.path + ("" if agent is None else f" of {agent}")
            digests[name] = hashlib.blake2b(digests.get(name, b"") + value.tobytes()).digest()
        digests |= {"the reward": moment.rewards, "the episode's end": moment.ends}
        traced.append((replace(moment, observations={}), digests))
    return traced
