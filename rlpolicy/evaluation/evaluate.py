"""`evaluate`: whole episodes with a frozen policy or a baseline, and the choice of where and against whom they play."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager
from functools import partial
from typing import Any, TextIO

import gymnasium as gym
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities.seed import isolate_rng

from rlpolicy.arguments import choice, count
from rlpolicy.data.base import DataModule
from rlpolicy.data.online import OnlineDataModule
from rlpolicy.envs.episode_metrics import EpisodeMetrics, MetricNames
from rlpolicy.envs.factory import EnvFactory, EnvSource
from rlpolicy.envs.group import EnvGroup
from rlpolicy.envs.multi_agent import AgentEnvs
from rlpolicy.envs.opening import VECTORIZATIONS, open_envs
from rlpolicy.envs.restarts import EnvRestarts
from rlpolicy.envs.simulator import Simulator
from rlpolicy.envs.training_wrappers import TrainingWrappers, refuse_missing_wrappers
from rlpolicy.envs.vector import Envs, Narrow, PlainEnvs
from rlpolicy.envs.workers import IN_WORKERS
from rlpolicy.errors import ConfigError
from rlpolicy.evaluation.baselines import Player, as_policy, factory_for_script, storable_space
from rlpolicy.evaluation.episodes import EpisodeRunner
from rlpolicy.evaluation.result import Evaluation, PlayedEpisode
from rlpolicy.evaluation.scenarios import Scenario, Scenarios, planned
from rlpolicy.evaluation.trajectories import TracePrinter, TrajectoryBuilder, TrajectoryWriter
from rlpolicy.multiagent.container import MultiAgent
from rlpolicy.multiagent.opponents import Opponent
from rlpolicy.multiagent.specs import opponent_from
from rlpolicy.policy.mapping import PolicyGroup, PolicyMapping, fits
from rlpolicy.policy.policy import Policy
from rlpolicy.spaces.agents import AgentSpaces
from rlpolicy.spaces.choose import narrowed_like

MAX_EPISODE_STEPS = 100_000


def evaluate(
    policy: Player,
    env: EnvSource | EnvFactory,
    episodes: int | None = None,
    seed: int = 0,
    *,
    explore: bool = False,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] | None = None,
    vectorization: str = "sync",
    max_episode_steps: int = MAX_EPISODE_STEPS,
    watch: Callable[[int, Any], None] | None = None,
    opponent: Any = None,
    every_seat: bool = False,
    episode_metrics: MetricNames | None = None,
    scenarios: Scenarios | None = None,
    trace: TextIO | None = None,
    in_place_of: Policy | None = None,
    sinks: Sequence[TrajectoryWriter] = (),
    rank_share: tuple[int, int] = (0, 1),
) -> Evaluation:
    """Play whole episodes, each from its own seed. Neither the policy nor any global random stream changes.

    Args:
        policy: A policy; "random", which obeys masks; or a function of the raw observation, whose parameters
            named `info`, `action_mask` and `agent` get those.
        env: The environment, as for `RolloutDataModule`.
        episodes: How many to play. `None` means 10, or one for each scenario.
        seed: The same seed gives the same episodes.
        explore: Use the policy's exploration, instead of taking the most likely action.
        env_kwargs: The arguments of the environment.
        wrappers: `None` means those that the policy was trained with, and `[]` means none.
        vectorization: "native" uses the environment's own vector version. Anything else plays in one environment.
        max_episode_steps: An episode is cut off here, and counted in `capped`.
        watch: Called with the episode's number and the environments, after the reset and after every step.
        opponent: In a multi-agent environment, the policy takes each agent's seat in turn, and this plays the
            others: "random", a policy, a checkpoint's path, or a function of the observation or its `module:name`.
        every_seat: Against an `opponent`, play each episode from every seat, and not from one. An episode's games
            share their chance, so they count as one in the interval.
        episode_metrics: Keys of `info` or of the observation to report for each episode, as for `RolloutDataModule`.
        scenarios: The episodes to play: each a seed, or a mapping with any of `seed`, `options` and `name`.
        trace: A stream, such as `sys.stdout`, that gets a line for each decision.
        in_place_of: Against an `opponent`, take only the seats that this other policy would take.
        sinks: Functions that are each given every episode, as a list with a trajectory for each agent.
        rank_share: This rank and the number of ranks, if all call this together. Each then plays a share of the
            episodes, and gets the whole result.
    """
    to_play = planned(scenarios, episodes, seed)
    max_episode_steps = count("max_episode_steps", max_episode_steps)
    policy = as_policy(policy)
    if not isinstance(policy, Opponent):
        policy.require_spaces()
    if explore:
        for member in policy.modules():
            if isinstance(member, Policy):
                member.move_exploration()
    infers_wrappers = wrappers is None and not isinstance(env, EnvFactory)

    keep_folder = chdir(os.getcwd())  # an environment may change the current folder
    with keep_folder, isolate_rng(include_cuda=torch.cuda.is_initialized()), policy.lock, policy.acting():
        Scenario(int(seed)).begin()  # an environment may draw random numbers as it is built
        opponent = None if opponent is None else opponent_from("opponent", opponent)
        factory = _factory_for(policy, env, env_kwargs, wrappers, is_recorded=bool(sinks))
        if isinstance(policy, Opponent):
            narrow: Any = storable_space
        else:
            narrow = partial(narrowed_like, model=policy.observation_space)
        vectorization = vectorization_like(choice("vectorization", vectorization, VECTORIZATIONS))
        with _opened(factory.of_copy(0), vectorization, narrow, _datamodule_of(policy)) as envs:
            if infers_wrappers:
                _check_wrappers(policy, factory, envs.built()[0], "policy")
                if opponent is not None:
                    _check_wrappers(opponent, factory, envs.built()[0], "opponent")
            agents = None if isinstance(envs, Envs) else envs.agent_spaces
            seats = []
            if opponent is not None:
                if agents is None:
                    raise ConfigError(f"An opponent needs a multi-agent environment, which {factory.name} is not.")
                seats = _seats_of(policy if in_place_of is None else in_place_of, agents)
                if every_seat:
                    to_play = [scenario for scenario in to_play for _ in seats]
            writers = list(sinks)
            if trace is not None:
                writers.append(TracePrinter(trace, to_play))
            runner = EpisodeRunner(
                scenarios=to_play,
                one_by_one=scenarios is not None,
                explore=explore,
                max_episode_steps=max_episode_steps,
                metrics=EpisodeMetrics(episode_metrics, envs.count),
                seed=int(seed),
                rank_share=rank_share,
                watch=watch or (lambda *_: None),
                trajectories=TrajectoryBuilder(envs, writers) if writers else None,
                recover=_recovery(envs, factory, _datamodule_of(policy)),
                prepare=partial(_take_turns, envs, factory, len(seats) if seats and every_seat else 1),
            )
            if agents is not None:
                assert not isinstance(envs, Envs)
                played = _play_agents(runner, envs, policy, opponent, seats)
                return Evaluation.of(played, list(map(str, seats)), every_seat)
            assert not isinstance(envs, AgentEnvs)
            policy.set_spaces(envs.observations.space, envs.actions.space)
            if isinstance(envs, Simulator):
                return Evaluation.of(runner.play_simulator(PolicyMapping([PolicyGroup("", policy, [])], []), envs, []))
            return Evaluation.of(runner.play_single_agent(policy, envs))


# Who plays which agent.


def _play_agents(
    runner: EpisodeRunner, envs: AgentEnvs | Simulator, policy: Policy, opponent: Policy | None, seats: list[Any]
) -> list[PlayedEpisode]:
    agents = envs.agent_spaces
    assert agents is not None
    players = policy if opponent is None else _against(policy.only_policy(), opponent.only_policy(), agents, seats)
    mapping = as_every_agent(players, agents) if isinstance(players, Opponent) else players.map_agents(agents)
    scored = players.learner_names() if opponent is None else ["policy"]
    with players.acting():
        if isinstance(envs, Simulator):
            return runner.play_simulator(mapping, envs, scored)
        return runner.play_multi_agent(mapping, envs, scored)


def _seats_of(policy: Policy, spaces: AgentSpaces) -> list[Any]:
    """The agents that a policy can play against an opponent."""
    policy = policy.only_policy()
    seats = [agent for agent in spaces.agents if isinstance(policy, Opponent) or fits(policy, spaces, agent)]
    if not seats or len(spaces.agents) < 2:
        raise ConfigError("An opponent needs an environment with an agent that the policy fits, and another agent.")
    return seats


def _against(policy: Policy, opponent: Policy, spaces: AgentSpaces, seats: list[Any]) -> MultiAgent:
    """`policy` in each of the seats, one after another, with `opponent` in all the others."""
    if opponent is policy:
        raise ConfigError("The opponent is the policy itself. Leave it out, and the policy plays every agent.")
    lineups = [{agent: "policy" if agent == seat else "opponent" for agent in spaces.agents} for seat in seats]
    players = MultiAgent({"policy": policy, "opponent": opponent}, lineups)
    players.require_spaces()
    return players


def as_every_agent(baseline: Opponent, spaces: AgentSpaces) -> PolicyMapping:
    """A baseline can play all agents, even if their spaces differ."""
    groups = baseline.groups_for("", spaces, spaces.agents)
    group_of = {agent: index for index, group in enumerate(groups) for agent in group.agents}
    return PolicyMapping(groups, [{agent: group_of[agent] for agent in spaces.agents}])


# Where they play: with the wrappers of the policy's training, and never in the training's own environment,
# unless that is a tensor simulator.


@contextmanager
def _opened(
    factory: EnvFactory, vectorization: str, narrow: Narrow, data: LightningDataModule | None
) -> Iterator[Envs | AgentEnvs | Simulator]:
    if (simulator := training_simulator(factory, data)) is not None:
        with simulator.borrowed():
            yield simulator
        return
    if factory.is_instance:  # before opening resets it
        refuse_training_env([factory.source], data)
    envs = open_envs(factory, None, 1, vectorization, narrow)
    refuse_training_env(envs.built(), data)
    try:
        yield envs
    finally:
        if not factory.is_instance:
            envs.close()


def _take_turns(envs: EnvGroup, factory: EnvFactory, repeats: int, episode: int) -> None:
    """If `env` is a list, build the copy whose turn it is. Each scenario is played `repeats` times in a row."""
    if factory.copies is not None:
        envs.replace(0, partial(factory.make, episode // repeats))


def _recovery(envs: EnvGroup, factory: EnvFactory, data: object) -> Callable[[Exception, int], None]:
    """Rebuilds the one ordinary environment after an exception in the training's `restart_on`, and raises any other."""
    applies = isinstance(envs, PlainEnvs | AgentEnvs) and not factory.is_instance
    restarts = EnvRestarts(factory, data.restart_on if applies and isinstance(data, OnlineDataModule) else ())

    def recover(error: Exception, episode: int) -> None:
        if not restarts.applies_to(error):
            raise error
        restarts.rebuild(envs.backend, 0, error, step=2 * episode)  # only one episode's failures count as in a row

    return recover


def training_simulator(factory: EnvFactory, data: LightningDataModule | None) -> Simulator | None:
    """The DataModule's open simulator, if the factory would build its like. Many allow only one in a process."""
    if not (isinstance(data, DataModule) and isinstance(data.opened_envs, Simulator) and (own := data.env_factory)):
        return None
    is_same = factory.source is own.source and (factory.kwargs, factory.wrappers) == (own.kwargs, own.wrappers)
    return data.opened_envs if is_same else None


def vectorization_like(training: str | None) -> str:
    """The `vectorization` for evaluating a run. Workers gain nothing, but a native environment may be all there is."""
    return "native" if training == "native" else "sync"


def training_wrappers(player: Policy) -> TrainingWrappers | None:
    """The wrappers that a policy, or a `MultiAgent`'s learners, were trained with; `None` if it was never trained."""
    return next(filter(None, (policy.training_wrappers for policy in player.current_learners().values())), None)


def wrappers_for(player: Policy, unwrapped: EnvFactory) -> list[dict[str, Any]]:
    """What `wrappers=None` stands for."""
    known = training_wrappers(player)
    return [] if known is None else known.for_env(unwrapped)


def _factory_for(
    policy: Policy,
    env: EnvSource | EnvFactory,
    env_kwargs: Mapping[str, Any] | None,
    wrappers: Sequence[Any] | None,
    is_recorded: bool,
) -> EnvFactory:
    if not isinstance(env, EnvFactory):
        if wrappers is None:
            wrappers = wrappers_for(policy, EnvFactory(env, env_kwargs, None))
        env = EnvFactory(env, env_kwargs, wrappers)
    return env if policy.scripted_by is None else factory_for_script(env, is_recorded)


def _check_wrappers(player: Policy, factory: EnvFactory, env: Any, who: str) -> None:
    """Refuse an environment that lacks wrappers which the player was trained with."""
    for policy in player.current_learners().values():
        refuse_missing_wrappers(policy.outside_wrappers, env, who)
    if (known := training_wrappers(player)) is not None:
        known.refuse_if_unsure(factory, env)


def envs_in_training(data: LightningDataModule | None) -> list[Any]:
    """The environments that a DataModule has open in this process."""
    if not isinstance(data, DataModule) or data.opened_envs is None or data.vectorization in IN_WORKERS:
        return []
    return data.opened_envs.built()


def _datamodule_of(policy: Policy) -> LightningDataModule | None:
    try:
        return getattr(policy.trainer, "datamodule", None)
    except RuntimeError:  # it is not attached to a Trainer
        return None


def refuse_training_env(envs: Sequence[Any], data: LightningDataModule | None) -> None:
    """Playing in one of the DataModule's own environments would break its episodes, and then close it."""
    if _identities(envs) & _identities(envs_in_training(data)):
        raise ConfigError(
            "An evaluation needs a second environment, but this is the very one that is being trained in. Give an id, "
            "a class or a callable that builds a new one each time, as env or as eval_env."
        )


def _identities(envs: Sequence[Any]) -> set[int]:
    real = [getattr(env, "unwrapped", env) for env in envs]
    copies = [_identities(env.envs) for env in real if isinstance(env, gym.vector.SyncVectorEnv)]
    return set(map(id, real)).union(*copies)
