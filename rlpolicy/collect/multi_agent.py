"""Playing in multi-agent environments, parallel or turn-based."""

import copy
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from rlpolicy.collect.agent_batch import AgentBatch
from rlpolicy.collect.collector import MID_ROLLOUT, ActorMapping, Collector, CollectorOptions, with_step
from rlpolicy.collect.observer import AgentEnd, StepObserver, choice_columns, copy_raw
from rlpolicy.collect.rollout import EpisodeResult, Rollout, copy_info
from rlpolicy.collect.transitions import GlobalState, TransitionBuilder
from rlpolicy.columns import MASK, leaves, map_leaves
from rlpolicy.distributions.draws import Generator
from rlpolicy.envs.episode_metrics import EpisodeMetrics
from rlpolicy.envs.multi_agent import AgentEnvs, Turn
from rlpolicy.envs.snapshot import NotRestored
from rlpolicy.errors import EnvError, NonFiniteError
from rlpolicy.packing import packed_where_possible
from rlpolicy.policy.actor import Step
from rlpolicy.policy.rollout_stats import RolloutStats
from rlpolicy.spaces.nested import as_tree
from rlpolicy.timeline import Timeline

_FLOAT32_MAX = float(np.finfo(np.float32).max)


class MultiAgentStepper:
    """Several actors playing in several environments, a step at a time. Training, evaluation and recording all use it.

    One step is `act`, then `step`, then each batch's `close_transitions`.

    Args:
        for_replay: The learners' steps go into a replay buffer.
        keep_infos: Fill in each episode's `info`.
        among: If these are only some of the run's environments: the number of the first, and how many the run has.

    Attributes:
        batches: One for each group of actors.
        episodes: The number of each environment's episode, which picks its line-up.
        lengths: The steps of that episode so far.
        finished: The episodes that have ended since the last `take_episodes`.
    """

    def __init__(
        self,
        envs: AgentEnvs,
        actors: ActorMapping,
        metrics: EpisodeMetrics,
        observers: Sequence[StepObserver] = (),
        for_replay: bool = False,
        keep_infos: bool = False,
        among: tuple[int, int] | None = None,
    ) -> None:
        self.envs = envs
        self.batches = [AgentBatch(group, envs.count, for_replay) for group in actors.groups]
        self.episodes, self.lengths = [0] * envs.count, [0] * envs.count
        self._mapping, self._metrics, self._observers, self._keep_infos = actors, metrics, observers, keep_infos
        self._first_env, self._all_envs = among or (0, envs.count)
        self._places = {agent: place for place, agent in enumerate(envs.agent_spaces.agents)}
        self._pools = {batch.name: batch.actor.pool for batch in self.batches if batch.actor.pool is not None}
        self.finished: list[EpisodeResult] = []
        # For each environment, by agent:
        self._groups: list[dict[Any, int]] = [{} for _ in range(envs.count)]  # of those that have taken part
        self._rows: list[dict[Any, tuple[AgentBatch, int]]] = [{} for _ in range(envs.count)]  # of those alive
        self._returns: list[dict[Any, float]] = [{} for _ in range(envs.count)]
        self._actions: list[dict[Any, Any]] = [{} for _ in range(envs.count)]
        self._last_infos: list[dict[Any, Any]] = [{} for _ in range(envs.count)]

    def reset(self, seeds: Sequence[int], episode: int = 0, **how: Any) -> None:
        """Start the episode of this number in every environment. `how` may hold the reset's `options`."""
        for env, seed in enumerate(seeds):
            self._start(env, episode, seed, **how)
        self._commit()

    def act(self, generator: Generator, timeline: Timeline | None = None, everyone: bool = False) -> list[Step | None]:
        """Run each actor that has an agent due, or `everyone`, once. Returns the columns of each that ran."""
        steps: list[Step | None] = []
        for batch in self.batches:
            if not (everyone or batch.due.any()):
                steps.append(None)
                continue
            began = perf_counter()
            steps.append(step := batch.act(generator, self._actions))
            if self._observers:
                self._report_actions(batch, step)
            if timeline is not None:
                timeline.add(f"act: {batch.name or batch.spec.name}", began, perf_counter())
        return steps

    def step(self, restart: bool = True, after_step: Callable[[int, Turn], None] | None = None) -> Collection[int]:
        """Send every environment its agents' actions.

        Args:
            restart: Reset an environment whose episode ends.
            after_step: Is given each environment and its turn, before any such reset.

        Returns:
            The environments whose step was lost with a worker or a restart. They have begun a new episode.
        """
        lost = self.envs.send(self._actions, restart)
        for env in range(self.envs.count):
            actions, self._actions[env] = self._actions[env], {}
            if env in lost:
                self._forget_episode(env)
                self._start(env, self.episodes[env] + 1)
                continue
            try:
                turn = self.envs.step(env, actions)
            except Exception as error:
                seed, lost = self.envs.rebuild_after(error, env), [*lost, env]
                self._forget_episode(env)
                self._start(env, self.episodes[env] + 1, seed)
                continue
            self.lengths[env] += 1
            ends = self._deliver(env, turn)
            for observer in self._observers:
                observer.on_step(env, turn.due, turn.rewards if turn.raw_rewards is None else turn.raw_rewards, ends)
                if turn.is_over:
                    observer.on_episode_end(env)
            if self._metrics.reductions:
                self._metrics.note(env, _metric_sources(turn))
            for agent in turn.ends:
                self._metrics.note_last(env, turn.infos, turn.infos.get(agent))
            if after_step is not None:
                after_step(env, turn)
            if self._keep_infos and (turn.ends or turn.is_over):
                last = {key: copy_info(info) for key, info in turn.infos.items() if turn.is_over or key in turn.ends}
                self._last_infos[env] |= last
            if turn.is_over:
                self.finished.append(self.finish(env, _is_terminated(turn)))
                if restart:
                    self._start(env, self.episodes[env] + 1)
        self._commit()
        return lost

    def finish(self, env: int, terminated: bool = False) -> EpisodeResult:
        """Sum up the environment's episode, as far as it has gone."""
        returns = self._returns[env]
        names = {agent: self._batch_of(env, agent).name for agent in sorted(returns, key=self._places.__getitem__)}
        by_policy: dict[str, list[float]] = {}
        for agent, value in returns.items():
            by_policy.setdefault(names[agent], []).append(value)
        agent_returns = {str(agent): returns[agent] for agent in names}
        info, self._last_infos[env] = self._last_infos[env], {}
        self._metrics.end(env)
        return EpisodeResult(
            env_index=env,
            total_reward=sum(agent_returns.values()),
            length=self.lengths[env],
            terminated=terminated,
            info=info,
            agent_returns=agent_returns,
            policy_returns={name: sum(values) / len(values) for name, values in by_policy.items() if name},
            agent_policies={str(agent): name for agent, name in names.items()},
            versions={n: pool.drawn[env] for n, pool in self._pools.items() if n in by_policy and env in pool.drawn},
        )

    def take_episodes(self) -> list[EpisodeResult]:
        """The episodes that have ended since the last call."""
        finished, self.finished = self.finished, []
        return finished

    def _batch_of(self, env: int, agent: Any) -> AgentBatch:
        """That of the group that plays an agent in the present episode. The mapping is asked once."""
        groups = self._groups[env]
        if agent not in groups:
            mapping, episode, index = self._mapping, self.episodes[env], self._first_env + env
            if mapping.per_episode is None:
                groups[agent] = mapping.lineups[(index + episode) % len(mapping.lineups)][agent]
            else:
                groups[agent] = mapping.per_episode(agent, episode * self._all_envs + index)
        return self.batches[groups[agent]]

    def _start(self, env: int, episode: int, seed: int | None = None, **how: Any) -> None:
        for batch, row in self._rows[env].values():
            batch.free_row(env, row)
        for pool in self._pools.values():
            pool.drawn.pop(env, None)
        self.episodes[env], self.lengths[env] = episode, 0
        self._groups[env], self._rows[env], self._returns[env] = {}, {}, {}
        self._reset(env, seed, **how)

    def _reset(self, env: int, seed: int | None = None, **how: Any) -> None:
        turn = self.envs.reset(env, seed, **how)
        self._deliver(env, turn)
        for observer in self._observers:
            observer.on_reset(env, turn.due, self.lengths[env])

    def _forget_episode(self, env: int) -> None:
        self._metrics.forget(env)
        self._last_infos[env] = {}
        for observer in self._observers:
            observer.on_episode_lost(env)

    def _commit(self) -> None:
        for batch in self.batches:
            batch.commit()

    def _deliver(self, env: int, turn: Turn) -> dict[Any, AgentEnd]:
        """Hand each agent's part of a turn to its batch. Returns the ends of the agents that had acted."""
        rows, returns, infos = self._rows[env], self._returns[env], turn.infos
        for agent in (*turn.rewards, *(turn.raw_rewards or ()), *turn.due):
            if agent not in self._places:
                raise EnvError(
                    f"environment {env} has the agent {agent!r}, which is not in its possible_agents; list every id "
                    "there, also those that it makes up as it goes"
                )
        paid = {agent: _checked_reward(raw, env, agent) for agent, raw in turn.rewards.items()}
        for agent, reward in paid.items():
            if agent in rows:
                batch, row = rows[agent]
                batch.add_reward(row, reward)
        for agent, reward in (paid if turn.raw_rewards is None else turn.raw_rewards).items():
            if reward or agent in returns:  # zeros for an absent agent do not make it take part
                returns[agent] = returns.get(agent, 0.0) + reward
        ends, closed = turn.ends, {}
        if turn.is_over:  # an agent that left without a flag ends as the episode does
            ends = dict.fromkeys(returns, (None, _is_terminated(turn))) | ends
        for agent, (obs, terminated) in ends.items():
            if agent in rows:
                batch, row = rows.pop(agent)
                batch.free_row(env, row)
                if batch.is_open[row]:
                    batch.add_end(row, obs, terminated, infos.get(agent))
                    closed[agent] = AgentEnd(obs, terminated, not terminated)
        for agent in sorted(turn.due.keys() - rows.keys(), key=self._places.__getitem__):  # in the roster's order
            batch = self._batch_of(env, agent)
            rows[agent] = batch, batch.take_row(env, agent)
        for agent, obs in turn.due.items():
            batch, row = rows[agent]
            batch.add_observation(row, obs, infos.get(agent))
            returns.setdefault(agent, 0.0)
        return closed

    def _report_actions(self, batch: AgentBatch, step: Step) -> None:
        choices = choice_columns(batch.actor, step if batch.mask is None else {MASK: batch.mask} | step)
        for row, env, agent in batch.players(batch.due):
            for observer in self._observers:
                observer.on_action(env, agent, batch.name, copy_raw(self._actions[env][agent]), choices[row])

    def state_dict(self) -> dict[str, Any]:
        """Each environment's unfinished episode, without what the batches hold."""
        infos = [packed_where_possible(by_agent) for by_agent in self._last_infos]
        own = {"episodes": self.episodes, "lengths": self.lengths, "returns": self._returns, "groups": self._groups}
        return own | {"last_infos": infos}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on in environments that a checkpoint has restored, each of which answers a reset with its latest turn.

        The batches must have been loaded. They take that turn again, so load them once more afterwards.
        """
        self.episodes, self.lengths, self._last_infos = state["episodes"], state["lengths"], state["last_infos"]
        self._groups, self._rows = state.get("groups", [{} for _ in self.episodes]), [{} for _ in self.episodes]
        for batch in self.batches:
            for row, env, agent in batch.players(batch.due | batch.is_open):
                self._rows[env][agent] = batch, row
        for env in range(self.envs.count):
            self._reset(env)
        self._commit()
        self._returns = state["returns"]


def _is_terminated(last_turn: Turn) -> bool:
    return all(terminated for _, terminated in last_turn.ends.values())


def _checked_reward(raw: Any, env: int, agent: Any) -> float:
    try:
        number = raw.item() if type(raw) is np.ndarray else raw
        reward = math.nan if number is None else float(number + 0)  # adding refuses text, which `float` would parse
    except (TypeError, ValueError, OverflowError):
        raise EnvError(
            f"the reward of environment {env}, agent {agent} must be one number, but it is {raw!r:.80}"
        ) from None
    if not abs(reward) <= _FLOAT32_MAX:
        raise NonFiniteError(f"the reward (rewards) of environment {env}, agent {agent} is {raw}")
    return reward


def _metric_sources(turn: Turn) -> list[tuple[Any, ...]]:
    """Where to look for each agent's episode metrics. A value for the whole team, beside the agents' infos, wins."""
    shown = turn.due | {agent: obs for agent, (obs, _) in turn.ends.items()}
    agents = [*shown, *(key for key, info in turn.infos.items() if key not in shown and isinstance(info, Mapping))]
    return [(turn.infos, turn.infos.get(agent), shown.get(agent)) for agent in agents]


class MultiAgentCollector(Collector[AgentEnvs]):
    """Collects a `[time, agent row]` batch for each group of actors.

    A batch has the single-agent columns, and also `agent_index`, the agent's place among the group's; `eps_id`,
    the number of the environment's episode; `t`, the episode's step at which the agent acted; `arrival`, which is equal
    for outcomes that came in the same step of the same environment; and, with masks, `new_invalid_action_mask`.
    """

    tells_observers = True

    def __init__(self, envs: AgentEnvs, actors: ActorMapping, options: CollectorOptions) -> None:
        super().__init__(envs, actors, options)
        self._keeps_states = any(group.replays_team for group in actors.groups)
        self._states: list[Step] = []  # of the rollout that is under way
        among = options.first_env, options.num_envs or envs.count
        self._stepper = MultiAgentStepper(
            envs, actors, self.metrics, options.observers, options.for_replay, options.report_episodes, among
        )
        try:
            self._stepper.reset(self.env_seeds)
            self._state = GlobalState(envs) if any(group.reads_state for group in actors.groups) else None
        except (EnvError, NonFiniteError) as error:
            raise with_step("the first reset", error) from None
        self._builders = [
            TransitionBuilder(batch, self._state if group.reads_state and not group.replays_team else None)
            for batch, group in zip(self._stepper.batches, actors.groups, strict=True)
        ]
        self._steps_taken = 0  # by each environment, in earlier rollouts
        self._steps_played = 0  # in the rollout that is under way
        self._ended_at: list[int] = []  # the step of each episode that has ended in it

    def play(self, steps: int, capacity: int, timeline: Timeline | None = None) -> None:
        try:
            for _ in range(steps):
                self._steps_played += 1
                self._step(timeline)
        except (EnvError, NonFiniteError) as error:
            raise with_step(f"step {self._steps_taken + self._steps_played:,}", error) from None

    def _step(self, timeline: Timeline | None) -> None:
        stepper, state, num_envs = self._stepper, self._state, self.envs.count
        # Every actor runs at a rollout's first step, so that one with no agent due still has its columns.
        steps = stepper.act(self.generator, timeline, everyone=self._steps_played == 1)
        for builder, step in zip(self._builders, steps, strict=True):
            if step is not None:
                builder.open(step, eps_id=stepper.episodes, t=stepper.lengths)
        if self._keeps_states:
            number, times = np.full(num_envs, self._steps_taken + self._steps_played), np.array(stepper.lengths)
            before = {} if state is None else {"state": as_tree(state.current.values.copy())}
            self._states.append({"step": number, "t": times} | before)
        began = perf_counter()
        lost = stepper.step(after_step=None if state is None else state.read_after_step)
        self._ended_at += [self._steps_played - 1] * (len(stepper.finished) - len(self._ended_at))
        if state is not None:
            state.read_after_resets(lost)
            if self._keeps_states:
                self._states[-1]["new_state"] = as_tree(state.after_step.values.copy())
        arrival = np.arange(num_envs) + (self._steps_taken + self._steps_played) * num_envs
        for builder in self._builders:
            for env in lost:
                builder.abandon(env)
            builder.close(arrival=arrival)
        if timeline is not None:
            timeline.add("step environments", began, perf_counter())

    def take(self) -> Rollout:
        groups, episodes = [builder.take() for builder in self._builders], self._stepper.take_episodes()
        stats = RolloutStats(
            self._steps_played * self.envs.count,
            [episode.total_reward for episode in episodes],
            [episode.length for episode in episodes],
            agent_steps=sum(int(group.batch["valid"].sum()) for group in groups),
        )
        stats.add_agent_returns(episodes)
        stats.add_metrics(self.metrics.take())
        self._steps_taken += self._steps_played
        self._steps_played, ended_at, self._ended_at = 0, self._ended_at, []
        states = map_leaves(lambda *steps: np.stack(steps), *self._states) if self._states else {}
        self._states = []
        return Rollout(groups, episodes, stats, ended_at, states)

    def save_episodes(self) -> dict[str, Any]:
        if self._steps_played:
            raise NotRestored(MID_ROLLOUT)
        stepper, steps = self._stepper.state_dict(), {"steps": self._steps_taken}
        last_infos = stepper.pop("last_infos")
        parts = {"collector": steps, "rollouts": steps, "match": stepper}
        parts |= {name: part.state_dict() for name, part in self._parts().items()}
        return {"parts": parts, "observations": self._observations(), "last_infos": last_infos}

    def load_episodes(self, saved: dict[str, Any]) -> None:
        parts = saved["parts"]
        self._steps_taken = parts["collector"]["steps"]
        for name, part in self._parts().items():
            part.load_state_dict(copy.deepcopy(parts[name]))
        self._stepper.load_state_dict(parts["match"] | {"last_infos": saved["last_infos"]})
        for name, part in self._parts().items():
            part.load_state_dict(parts[name])
        for array, values in zip(self._observations(), saved["observations"], strict=True):
            array[...] = values

    def _parts(self) -> dict[str, Any]:
        """Each group's stateful objects, by the name that a checkpoint has for them."""
        parts: dict[str, Any] = {}
        for index, builder in enumerate(self._builders):
            prefix = f"{index}:{builder.batch.name}"
            parts[f"{prefix}/seats"] = builder.batch
            parts[f"{prefix}/actor"] = builder.batch.actor
            parts[f"{prefix}/ledger"] = builder
            if builder.team is not None:
                parts[f"{prefix}/team"] = builder.team
        return parts

    def _observations(self) -> list[np.ndarray]:
        stores = [store for batch in self._stepper.batches for store in (batch.obs, batch.finals)]
        if self._state is not None:
            stores += [self._state.current, self._state.after_step]
        return leaves(tuple(as_tree(store.values) for store in stores))
