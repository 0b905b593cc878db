"""Actors playing in a tensor simulator, a step at a time."""

import copy
import math
from collections.abc import Mapping, Sequence
from operator import itemgetter
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor
from torch.utils._pytree import tree_map

from rlpolicy.collect.collector import ActorMapping
from rlpolicy.collect.observer import AgentEnd, StepObserver, choice_columns
from rlpolicy.collect.rollout import EpisodeResult
from rlpolicy.collect.tensor_episodes import EndedEpisodes, TensorTally
from rlpolicy.columns import MASK, map_leaves
from rlpolicy.envs.simulator import Outcome, Simulator, View, on_host, where_rows
from rlpolicy.envs.vector import row_of
from rlpolicy.errors import ConfigError, EnvError, NonFiniteError
from rlpolicy.policy.script import ScriptInput
from rlpolicy.policy.tensor_actor import TensorActor
from rlpolicy.timeline import Timeline

Columns = dict[str, Any]
"""One step of one group, as tensors with a row for each of its agents in each environment."""


class TensorGroup:
    """An actor, and the rows of its agents: row `env * len(places) + i` is agent `places[i]` of the simulator."""

    def __init__(self, name: str, actor: TensorActor, places: list[int]) -> None:
        self.name, self.actor, self.places = name, actor, places
        self.device = actor.spec.device

    def rows(self, by_agent: Sequence[Any]) -> Any:
        """Each agent's tree of `[env, ...]` tensors as one of `[row, ...]`, on the policy's device."""

        def joined(*leaves: Tensor) -> Tensor:
            return (leaves[0] if len(leaves) == 1 else torch.stack(leaves, 1).flatten(0, 1)).to(self.device)

        return map_leaves(joined, *(by_agent[place] for place in self.places))

    def repeated(self, by_env: Tensor) -> Tensor:
        """An `[env, ...]` tensor as `[row, ...]`."""
        return (by_env if len(self.places) == 1 else by_env.repeat_interleave(len(self.places), 0)).to(self.device)

    def stored(self, views: Sequence[View]) -> tuple[Any, Tensor | None]:
        """The rows' observations as batches hold them, and their masks."""
        view = self.rows(views)
        return self.actor.observations.stored(view["obs"]), view.get(MASK)


class TensorStepper:
    """Training, evaluation and recording all use it. Unless it has observers or scripts, it never leaves the device.

    Args:
        actors: Their actors are `TensorActor`s.
        reductions: The `episode_metrics`.

    Attributes:
        groups: In the order of `actors.groups`.
        tally: It follows the episodes, from the first `reset` on.
        observers: They are told of the environments that `step` is given as `observed`.
    """

    tally: TensorTally

    def __init__(
        self,
        simulator: Simulator,
        actors: ActorMapping,
        reductions: Mapping[str, str],
        observers: Sequence[StepObserver] = (),
    ) -> None:
        self.simulator, self._reductions, self.observers = simulator, reductions, observers
        agents = simulator.agents
        self.groups: list[TensorGroup] = []
        for group in actors.groups:
            assert isinstance(group.actor, TensorActor)
            self.groups.append(TensorGroup(group.name, group.actor, [agents.index(a) for a in group.agents or [None]]))
        self._lineups = [[lineup[agent] for agent in agents] for lineup in actors.lineups] or [[0]]
        self._lineup_table = torch.tensor(self._lineups, device=simulator.device)
        self._envs = torch.arange(simulator.count, device=simulator.device)
        self._pools = {group.name: group.actor.pool for group in self.groups if group.actor.pool is not None}
        self._versions: dict[tuple[int, int], dict[str, int]] = {}  # by the environment and number of an ended episode
        self._open: set[int] = set()  # the environments whose episode the observers are following

    def reset(self, seeds: Sequence[int], staggered: bool = False, episode: int = 0, **how: Any) -> None:
        """Start the episode of this number in every environment. `how` may hold the reset's `options`."""
        simulator = self.simulator
        finders = [self.groups[index].actor.spec.masks for index in self._lineups[0]]
        is_new = simulator.reset(seeds, finders, **how)
        for group in self.groups:
            group.actor.load_state_dict({})
            if group.actor.spec.limited_by == "mask" and MASK not in simulator.views[group.places[0]]:
                raise ConfigError("The policy was trained with action masks, but this environment gives none.")
        limits = simulator.stagger(seeds[0]) if staggered else torch.full_like(is_new, math.inf, dtype=torch.float32)
        self.tally = TensorTally(simulator, self._reductions, limits.masked_fill(~is_new, 0))
        self.tally.sums["numbers"] += episode
        for env in sorted(self._open):
            for observer in self.observers:
                observer.on_episode_lost(env)
        self._open, self._versions = set(), {}

    def step(
        self, generator: Generator | None, timeline: Timeline | None = None, observed: Sequence[int] | None = None
    ) -> tuple[list[Columns], Outcome]:
        """Act, and step every environment. Returns each group's transitions, and the simulator's own outcome.

        Args:
            observed: The environments that scripts play and that observers are told about; by default, all.
        """
        simulator, views, began = self.simulator, self.simulator.views, perf_counter()
        observed = range(simulator.count) if observed is None else observed
        casts = None  # `[env, agent]`: the group that plays each agent, if that changes between episodes
        if len(self._lineups) > 1:
            casts = self._lineup_table[(self._envs + self.tally.sums["numbers"]) % len(self._lineups)]
        try:
            chosen = [self._act(group, generator, observed) for group in self.groups]
            actions = self._by_agent([sent for sent, _ in chosen], casts)
            shown = copy.deepcopy(on_host(actions)) if self.observers else None
            acted = perf_counter()
            outcome = simulator.step(actions)
        except (EnvError, NonFiniteError, AssertionError, RuntimeError, ValueError):
            simulator.checks.raise_first()  # an earlier NaN is the likely cause
            raise
        steps = [step for _, step in chosen]
        if shown is not None:
            self._report(views, shown, steps, outcome, observed)
        if self._pools:
            numbers, is_over = on_host([self.tally.sums["numbers"], outcome.terminateds | outcome.truncateds])
            for env in np.flatnonzero(is_over).tolist():
                self._versions[env, int(numbers[env])] = {n: pool.drawn.pop(env) for n, pool in self._pools.items()}
        self.tally.add(outcome)
        for index, (group, step) in enumerate(zip(self.groups, steps, strict=True)):
            step["new_obs"], mask = group.stored(outcome.arrivals)
            if mask is not None:
                step[f"new_{MASK}"] = mask
            step["rewards"] = group.rows(outcome.rewards.unbind(1))
            step |= {name: group.repeated(getattr(outcome, name)) for name in ("terminateds", "truncateds", "valid")}
            if casts is not None:
                step["valid"] = step["valid"] & group.rows((casts == index).unbind(1))
                step["rewards"] = step["rewards"] * step["valid"]
            if group.actor.remembers:
                group.actor.observe(step["rewards"], step["terminateds"] | step["truncateds"] | ~step["valid"])
        if timeline is not None:
            timeline.add(f"act: {self.groups[0].actor.spec.name}", began, acted)
            timeline.add("step environments", acted, perf_counter())
        return steps, outcome

    def _act(self, group: TensorGroup, generator: Generator | None, observed: Sequence[int]) -> tuple[Any, Columns]:
        simulator, actor = self.simulator, group.actor
        obs, mask = group.stored(simulator.views)
        if actor.pool is not None:
            actor.pool.assign(np.arange(simulator.count).repeat(len(group.places)).tolist(), generator)
        sent, step = actor.act(obs, mask, generator)  # a script's stand-in network takes the first legal action
        if actor.script is None or not observed:
            return sent, step
        inputs, views, infos = {}, on_host(simulator.views), on_host(simulator.infos)
        for env in observed:
            for row, place in enumerate(group.places, env * len(group.places)):
                view, agent = map_leaves(itemgetter(env), views[place]), simulator.agents[place]
                who = f"environment {env}" if agent is None else agent
                inputs[row] = ScriptInput(view["obs"], row_of(infos[place], env), view.get(MASK), agent, who)
        _, asked = actor.script.ask(inputs, simulator.count * len(group.places))
        rows, asked = list(inputs), {name: torch.from_numpy(x).to(group.device) for name, x in asked.items()}
        step["actions"][rows] = asked.pop("actions")[rows]
        return actor.actions.decode(step["actions"]), step | asked

    def _by_agent(self, sent: list[Any], casts: Tensor | None) -> list[Any]:
        """The groups' rows of actions as each agent's `[env, ...]`, on the simulator's device."""
        actions: dict[int, Any] = {}
        for index, (group, rows) in enumerate(zip(self.groups, sent, strict=True)):
            for offset, place in enumerate(group.places):
                own = map_leaves(itemgetter(slice(offset, None, len(group.places))), rows)
                own = map_leaves(lambda leaf: leaf.to(self.simulator.device).contiguous(), own)
                if casts is not None and place in actions:
                    actions[place] = where_rows(casts[:, place] == index, own, actions[place])
                elif casts is not None or self._lineups[0][place] == index:
                    actions[place] = own
        return [actions[place] for place in range(len(actions))]

    def _report(
        self, views: list[View], actions: list[Any], steps: list[Columns], outcome: Outcome, observed: Sequence[int]
    ) -> None:
        """Tell the observers of a step, one environment after another."""
        self.simulator.checks.raise_first()
        agents, sums = self.simulator.agents, self.tally.sums
        numbers, lengths = on_host(sums["numbers"]), on_host(sums["lengths"])
        before, after = ([on_host(view["obs"]) for view in each] for each in (views, outcome.arrivals))
        valid, rewards, *flags = on_host([outcome.valid, outcome.raw_rewards, outcome.terminateds, outcome.truncateds])
        choices = []
        for group, step in zip(self.groups, steps, strict=True):
            own = {name: on_host(step[name]) for name in ("actions", "action_logp", MASK) if name in step}
            choices.append(choice_columns(group.actor.script or group.actor, own))  # type: ignore[arg-type]
        for env in observed:
            if not valid[env]:
                continue
            obs, new_obs, sent = (tree_map(itemgetter(env), each) for each in (before, after, actions))
            terminated, truncated = (bool(flag[env]) for flag in flags)
            is_over, seen = terminated or truncated, dict(zip(agents, new_obs, strict=True))
            ends = {
                agent: AgentEnd(seen[agent] if outcome.has_finals else None, terminated, truncated) for agent in agents
            }
            for observer in self.observers:
                if env not in self._open:
                    observer.on_reset(env, dict(zip(agents, obs, strict=True)), int(lengths[env]))
                for place, index in enumerate(self._lineup_of(env, numbers[env])):
                    group = self.groups[index]
                    row = env * len(group.places) + group.places.index(place)
                    observer.on_action(env, agents[place], group.name, sent[place], choices[index][row])
                own_rewards = dict(zip(agents, rewards[env].tolist(), strict=True))
                observer.on_step(env, {} if is_over else seen, own_rewards, ends if is_over else {})
                if is_over:
                    observer.on_episode_end(env)
            (self._open.discard if is_over else self._open.add)(env)

    def lineup_number(self, env: int, episode: int) -> int:
        """Which line-up plays an environment's episode of this number."""
        return (env + episode) % len(self._lineups)

    def _lineup_of(self, env: int, episode: int) -> list[int]:
        return self._lineups[self.lineup_number(env, episode)]

    def results(self, ended: EndedEpisodes, infos: Sequence[list[Any]] = ()) -> list[EpisodeResult]:
        """These episodes one by one. `infos` are the agents' at each step, if they were kept."""
        agents, results = self.simulator.agents, []
        host_infos = {t: on_host(infos[t]) for t in np.unique(ended.times).tolist()} if infos else {}
        for t, env, number, length, terminated, returns in zip(*(column.tolist() for column in ended[:6]), strict=True):
            last = [row_of(info.get("final_info", info), env) for info in host_infos.get(t, [{}] * len(agents))]
            if agents == [None]:
                results.append(EpisodeResult(env, returns[0], length, terminated, last[0]))
                continue
            names = [self.groups[index].name for index in self._lineup_of(env, number)]
            by_policy = {n: [r for r, own in zip(returns, names, strict=True) if own == n] for n in names if n}
            info, by_agent, policies = (dict(zip(agents, each, strict=True)) for each in (last, returns, names))
            means = {name: sum(values) / len(values) for name, values in by_policy.items()}
            versions = {name: own for name, own in self._versions.pop((env, number), {}).items() if name in means}
            results.append(
                EpisodeResult(env, sum(returns), length, terminated, info, by_agent, means, policies, versions)
            )
        return results
