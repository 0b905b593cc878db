"""Acting in multi-agent environments for a fixed number of steps."""

from time import perf_counter
from typing import Any

import numpy as np
import torch

from rlpolicy.batch import Batch
from rlpolicy.collect.hooks import EpisodeResult
from rlpolicy.collect.multi_agent_stepper import MultiAgentStepper
from rlpolicy.collect.old import located
from rlpolicy.collect.team_view import GlobalState, TeamView
from rlpolicy.collect.transitions import TransitionBuilder
from rlpolicy.envs.episode_metrics import EpisodeMetrics, MetricNames
from rlpolicy.envs.games import AgentEnvs
from rlpolicy.envs.seeding import Stream, derive_seed
from rlpolicy.errors import EnvError, NonFiniteError
from rlpolicy.policy.mapping import PolicyGroup
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.statistics import RolloutStats


class AgentCollector:
    """`Collector` for PettingZoo environments: it gives a rollout for each part of the policy's casting.

    Beside the single-agent columns, a rollout has `eps_id`, the number of the environment's episode; `t`,
    the episode's step at which the agent acted; `arrival`, which is equal for outcomes that came together;
    and, with masks, `new_invalid_action_mask`.
    """

    def __init__(
        self,
        envs: AgentEnvs,
        policy: Policy,
        seed: int,
        *place: int,
        metrics: MetricNames = (),
        next_masks: bool = False,
        reports: bool = False,
    ) -> None:
        self.envs, self.policy = envs, policy
        self._match = MultiAgentStepper(
            envs, policy.cast_agents(envs.roster), True, EpisodeMetrics(metrics, envs.count)
        )
        self._match.results = [] if reports else None
        self.episodes: list[EpisodeResult] = []
        self.cut_off: dict[str, np.ndarray] = {}
        for seats in self._match.seats:
            seats.learns = seats.policy in policy.possible_learners().values()
            seats.is_replayed = next_masks and seats.learns
        self._ledgers = [TransitionBuilder(seats) for seats in self._match.seats]
        self._generator = torch.Generator().manual_seed(derive_seed(seed, Stream.ACTIONS, *place))
        self._steps_taken = self._steps_when_taken = self._played = 0
        try:
            for env in range(envs.count):
                self._match.start(env, 0, derive_seed(seed, Stream.ENVIRONMENTS, *place, env))
            self._match.settle()
            self._state = GlobalState(envs) if policy.reads_state else None
        except (EnvError, NonFiniteError) as error:
            raise located("the first reset", error) from None
        self._views = [
            TeamView(seats, self._state) if self._state and seats.policy.reads_state else None
            for seats in self._match.seats
        ]

    @property
    def follows_weights(self) -> bool:
        """As for `Collector`."""
        return all(seats.actor.follows_weights for seats in self._match.seats)

    @property
    def is_in_a_rollout(self) -> bool:
        """As for `Collector`."""
        return self._steps_taken != self._steps_when_taken

    def refresh(self) -> None:
        """Take up the policies' current weights."""
        for seats in self._match.seats:
            seats.actor.refresh()

    def collect(self, steps: int) -> tuple[list[tuple[PolicyGroup, Batch]], RolloutStats]:
        """`steps` steps of every environment, as `[time, seat]` columns on the CPU. Call it within `acting()`."""
        self.refresh()
        self.play(steps, room=steps)
        return self.take()

    def play(self, steps: int, room: int) -> None:
        """Take more steps toward the rollouts."""
        try:
            for _ in range(steps):
                self._steps_taken += 1
                self._step(is_first=not self._played)
                self._played += 1
        except (EnvError, NonFiniteError) as error:
            raise located(f"step {self._steps_taken:,}", error) from None

    def take(self) -> tuple[list[tuple[PolicyGroup, Batch]], RolloutStats]:
        """The rollouts of the steps that were played since the last ones."""
        match, steps, self._played = self._match, self._played, 0
        self.cut_off = {each.seats.part.name: np.array(sorted(each.cut_off)) for each in self._ledgers if each.cut_off}
        rollouts = [(ledger.seats.part, ledger.rollout()) for ledger in self._ledgers]
        learners = self.policy.current_learners().values()
        outcomes, match.outcomes = match.outcomes, []
        if match.results is not None:
            self.episodes, match.results = match.results, []
        experience = RolloutStats(steps * self.envs.count, [o.total for o in outcomes], [o.length for o in outcomes])
        experience.agent_steps = experience.agent_steps_trained = 0
        for seats, (part, rollout) in zip(match.seats, rollouts, strict=True):
            part.policy.store_observations(rollout, learns=part.policy in learners)
            experience.agent_steps += int(rollout["valid"].sum())
            if part.policy in learners:
                experience.agent_steps_trained += int(rollout["valid"].sum())
                part.policy.limited_by = seats.limit or part.policy.limited_by
        for outcome in outcomes:
            if outcome.policies:
                own = outcome.return_of(outcome.agents_of(self.policy.learner_names()))
                experience.series.setdefault("episode/learner_return_mean", []).append(own)
            for kind, returns in (("agents", outcome.agents), ("policies", outcome.policies)):
                for name, value in returns.items():
                    experience.series.setdefault(f"{kind}/{name}/return_mean", []).append(value)
        experience.add_metrics(match.metrics.take())
        self._steps_when_taken = self._steps_taken
        return rollouts, experience

    def _step(self, is_first: bool) -> None:
        match, state, timeline = self._match, self._state, self.policy.timeline
        # At a rollout's first step every policy runs, so that one with no agent still gets its columns.
        moves = match.act(self._generator, timeline, everyone=is_first)
        for ledger, view, move in zip(self._ledgers, self._views, moves, strict=True):
            if move is not None:
                times = self._for_seats(ledger, eps_id=match.episodes, t=match.lengths)
                ledger.open(move, **times, **view.of_move(move["actions"]) if view else {})
        began = perf_counter()
        if state is not None:
            state.restarted = []
        match.step(None if state is None else state.note)
        for env in match.broken:
            for ledger in self._ledgers:
                ledger.abandon(env)
        if state is not None:
            state.restarted += match.broken
            state.settle()
        arrivals = np.arange(self.envs.count) + self._steps_taken * self.envs.count
        for ledger, view in zip(self._ledgers, self._views, strict=True):
            ledger.close(**self._for_seats(ledger, arrival=arrivals), **view.of_outcome() if view else {})
        if timeline is not None:
            timeline.add("step environments", began, perf_counter())

    @staticmethod
    def _for_seats(ledger: TransitionBuilder, **by_env: Any) -> dict[str, np.ndarray]:
        return {name: np.asarray(values).repeat(len(ledger.seats.part.agents)) for name, values in by_env.items()}
