"""Playing an evaluation's episodes, on the steppers that training uses."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from rlpolicy.collect.collector import ActorMapping
from rlpolicy.collect.multi_agent import MultiAgentStepper
from rlpolicy.collect.single_agent import SingleAgentStepper
from rlpolicy.collect.tensor_stepper import TensorStepper
from rlpolicy.envs.episode_metrics import EpisodeMetrics
from rlpolicy.envs.multi_agent import AgentEnvs
from rlpolicy.envs.seeding import Stream, derive_seed
from rlpolicy.envs.simulator import Simulator
from rlpolicy.envs.vector import Envs
from rlpolicy.errors import EnvError, NonFiniteError
from rlpolicy.evaluation.baselines import ScriptStepper
from rlpolicy.evaluation.result import PlayedEpisode
from rlpolicy.evaluation.scenarios import Scenario
from rlpolicy.evaluation.simulated import play_round
from rlpolicy.evaluation.trajectories import TrajectoryBuilder
from rlpolicy.policy.mapping import PolicyMapping
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.script import ScriptActor
from rlpolicy.policy.tensor_actor import TensorActor
from rlpolicy.ranks import from_all_ranks
from rlpolicy.spaces.nested import NestedArray


@dataclass(frozen=True)
class EpisodeRunner:
    """Plays each scenario once, with new actors for each.

    Attributes:
        one_by_one: Each scenario needs a reset of its own, even in a vector environment.
        seed: That of the players' own random numbers, which so leave the environment's alone.
        rank_share: This rank and the number of ranks that play together.
        watch: Is given the episode's number and the environments, after the reset and after every step.
        trajectories: It observes the steps, if they are wanted.
        recover: Is given an exception and its episode's number. Unless it raises, the episode is played again.
        prepare: Is given each round's first number before it is played.
    """

    scenarios: list[Scenario]
    one_by_one: bool
    explore: bool
    max_episode_steps: int
    metrics: EpisodeMetrics
    seed: int
    rank_share: tuple[int, int]
    watch: Callable[[int, Any], None]
    trajectories: TrajectoryBuilder | None
    recover: Callable[[Exception, int], None]
    prepare: Callable[[int], None]

    def play_single_agent(self, policy: Policy, envs: Envs) -> list[PlayedEpisode]:
        """Play in rounds of one episode for each copy. Taking the first episodes to end would favour short ones."""
        size = 1 if self.one_by_one else envs.count
        return self._play_shared(size, lambda first: self._play_round(policy, envs, first, size))

    def play_multi_agent(self, mapping: PolicyMapping, envs: AgentEnvs, scored: list[str]) -> list[PlayedEpisode]:
        """Play in one environment, with the line-ups in turn. The `scored` policies' agents are each episode's own."""
        return self._play_shared(1, lambda number: [self._play_game(mapping, envs, scored, number)])

    def play_simulator(self, mapping: PolicyMapping, simulator: Simulator, scored: list[str]) -> list[PlayedEpisode]:
        """Play in rounds of one episode for each of a tensor simulator's environments."""
        size = 1 if self.one_by_one else simulator.count
        actors = ActorMapping.of(mapping, simulator.count, self.explore, actor_class=TensorActor)

        def play(first: int) -> list[PlayedEpisode]:
            stepper = TensorStepper(simulator, actors, self.metrics.reductions, self._observers)
            scenarios, seed = self.scenarios[first : first + size], self._generator(first).initial_seed()
            watch = partial(self.watch, first, simulator)
            return play_round(stepper, scenarios, first, seed, self.max_episode_steps, scored, watch)

        return self._play_shared(size, play)

    def _play_shared(self, size: int, play: Callable[[int], list[PlayedEpisode]]) -> list[PlayedEpisode]:
        """Deal rounds of `size` episodes to the ranks, and gather them in order. `play` gets a round's first number."""
        (rank, ranks), rounds = self.rank_share, dict[int, list[PlayedEpisode]]()
        firsts = range(0, len(self.scenarios), size)
        for first in firsts[rank::ranks]:
            while first not in rounds:
                with self._playing(first):
                    try:
                        self.prepare(first)
                        rounds[first] = play(first)
                    except Exception as error:
                        self.recover(error, first)
                        self.metrics.forget(0)
        if ranks > 1:
            rounds = {first: played for theirs in from_all_ranks(rounds) for first, played in theirs.items()}
        return [episode for first in firsts for episode in rounds[first]]

    def _generator(self, number: int) -> torch.Generator:
        """Each episode has its own, so that it goes the same way on whichever rank plays it."""
        return torch.Generator().manual_seed(derive_seed(self.seed, Stream.ACTIONS, number))

    @contextmanager
    def _playing(self, number: int) -> Iterator[None]:
        try:
            yield
        except (EnvError, NonFiniteError) as error:
            raise type(error)(f"In evaluation {self.scenarios[number].title(number)}: {error}.") from None
        if self.trajectories is not None:
            self.trajectories.stop()  # an episode that reached `max_episode_steps` is written as an unfinished piece

    @property
    def _observers(self) -> list[TrajectoryBuilder]:
        return [] if self.trajectories is None else [self.trajectories]

    def _play_round(self, policy: Policy, envs: Envs, first: int, size: int) -> list[PlayedEpisode]:
        """One episode in each of the first `size` copies. Copies with no episode to play step along, unread."""
        scenarios, actor = self.scenarios[first : first + size], policy.new_actor(self.explore)
        size, generator = len(scenarios), self._generator(first)
        stepper: SingleAgentStepper
        if isinstance(actor, ScriptActor):
            stepper = ScriptStepper(envs, actor, self.metrics, self._observers, scenarios[0].title(first))
        else:
            stepper = SingleAgentStepper(envs, actor, self.metrics, self._observers)
        seeds = [scenarios[env if env < size else 0].seed for env in range(envs.count)]
        out, playing = envs.allocate(1), np.arange(envs.count) < size
        out.obs[1] = stepper.reset(seeds, policy.limited_by, **scenarios[0].begin())
        self.watch(first, envs)

        returns, lengths = np.zeros(envs.count), np.zeros(envs.count, int)
        checksums = [first + env if policy.always_explores else 0 for env in range(size)]
        metrics: dict[int, dict[str, float]] = {}
        for time in range(1, self.max_episode_steps + 1):
            out.obs[0] = out.obs[1]
            for env in playing.nonzero()[0].tolist():
                checksums[env] = _checksum(out.obs[0][env], checksums[env])
            noise = actor.noise((envs.count,), generator)
            stepper.step(out, 0, noise, restart=envs.count > 1, observed=playing)
            self.watch(first, envs)
            rewards = np.where(playing, out.raw_rewards[0], 0)
            if not np.isfinite(rewards).all():
                env = np.flatnonzero(~np.isfinite(rewards))[0]
                raise NonFiniteError(f"the reward of environment {env} is {rewards[env]} at step {time:,}")
            returns += rewards
            lengths += playing
            ended = out.terminateds[0] | out.truncateds[0]
            if ended.any():
                latest = self.metrics.take_latest()
                metrics |= {env: latest[env] for env in np.flatnonzero(playing & ended).tolist()}
                playing &= ~ended
                if not playing.any():
                    break
        for env in range(envs.count):
            self.metrics.end(env)
        metrics = dict(enumerate(self.metrics.take_latest())) | metrics  # the capped episodes' too
        return [
            PlayedEpisode(scenario, returns[env].item(), lengths[env].item(), playing[env].item(), metrics[env], own)
            for env, (scenario, own) in enumerate(zip(scenarios, checksums, strict=True))
        ]

    def _play_game(self, mapping: PolicyMapping, envs: AgentEnvs, scored: list[str], number: int) -> PlayedEpisode:
        actors = ActorMapping.of(mapping, envs.count, self.explore)
        stepper = MultiAgentStepper(envs, actors, self.metrics, self._observers)
        scenario, generator = self.scenarios[number], self._generator(number)
        stepper.reset([scenario.seed], number, **scenario.begin())
        self.watch(number, envs)

        checksum = number if any(group.policy.always_explores for group in mapping.groups) else 0
        while not (ended := stepper.take_episodes()) and stepper.lengths[0] < self.max_episode_steps:
            for batch in stepper.batches:
                checksum = _checksum(batch.obs.values[batch.due], checksum)
            stepper.act(generator)
            stepper.step(restart=False)
            for batch in stepper.batches:
                batch.close_transitions()
            self.watch(number, envs)
        episode = ended[0] if ended else stepper.finish(0)
        return PlayedEpisode(
            scenario,
            episode.total_reward,
            episode.length,
            capped=not ended,
            metrics=self.metrics.take_latest()[0],
            checksum=checksum,
            agents=episode.agent_returns,
            policies=episode.policy_returns,
            lineup=number % len(mapping.lineups),
            own_agents=episode.agents_of(scored) if episode.policy_returns else None,
        )


def _checksum(observations: Any, so_far: int) -> int:
    """The checksum `so_far`, continued over these stored observations."""
    if not isinstance(observations, NestedArray):
        return zlib.crc32(observations.tobytes(), so_far)
    for part in observations.parts.values():
        so_far = _checksum(part, so_far)
    return so_far
