"""Playing in single-agent environments."""

import math
from collections.abc import Callable, Sequence
from itertools import compress
from time import perf_counter
from typing import Any

import numpy as np

from rlpolicy.collect.collector import MID_ROLLOUT, ActorMapping, Collector, CollectorOptions, with_step
from rlpolicy.collect.observer import AgentEnd, StepObserver, choice_columns, copy_raw
from rlpolicy.collect.rollout import HAS_NEW_OBS, EpisodeResult, GroupRollout, Rollout, copy_info
from rlpolicy.columns import MASK, leaves
from rlpolicy.envs.episode_metrics import EpisodeMetrics
from rlpolicy.envs.masks import NO_REPLAYED_TREES, MaskReader
from rlpolicy.envs.snapshot import NotRestored
from rlpolicy.envs.vector import Envs, StepArrays
from rlpolicy.errors import ConfigError, EnvError, NonFiniteError
from rlpolicy.policy.actor import Actor, Step
from rlpolicy.policy.rollout_stats import RolloutStats
from rlpolicy.spaces.nested import as_tree
from rlpolicy.timeline import Timeline


class SingleAgentStepper:
    """One actor playing in several environments, a step at a time. Training, evaluation and recording all use it.

    Args:
        on_end: Is called at each episode's end, as `Envs.step` describes.

    Attributes:
        masks: Reads the environments' masks or trees, from the first `reset` on.
    """

    masks: MaskReader

    def __init__(
        self,
        envs: Envs,
        actor: Actor,
        metrics: EpisodeMetrics,
        observers: Sequence[StepObserver] = (),
        on_end: Callable[[int, int, Any, Any, bool], None] | None = None,
    ) -> None:
        self.envs, self.actor, self._spec = envs, actor, actor.spec
        self._metrics = metrics
        self._observers, self._callers_on_end = observers, on_end
        self._on_end = self._keep_last_observation if observers else on_end
        self._last_observations: dict[int, Any] = {}

    def reset(self, seeds: Sequence[int], expected: str | None = None, **how: Any) -> Any:
        """Start an episode in every environment, and return the observations.

        Args:
            expected: `"mask"` or `"tree"`, if the environments must give those.
            how: It may hold the reset's `options`.
        """
        spec, obs = self._spec, self.envs.reset(seeds, **how)
        wants_trees = spec.action_tree is not None or expected == "tree"
        self.masks = MaskReader(self.envs, as_tree(obs), wants_trees, spec.distribution.walks, spec.mask_key)
        if expected == "mask" and self.masks.kind is None:
            raise ConfigError("The policy was trained with action masks, but this environment gives none.")
        for env in range(self.envs.count):
            self._report_reset(env)
        return obs

    def resume(self, elapsed: Sequence[int]) -> None:
        """Go on in environments that a checkpoint has restored, each so many steps into its episode."""
        self.envs.reset([0] * self.envs.count)  # each answers with its latest observation and info
        for env, steps in enumerate(elapsed):
            self._report_reset(env, steps)

    def step(
        self,
        out: StepArrays,
        t: int,
        noise: np.ndarray | None,
        timeline: Timeline | None = None,
        restart: bool = True,
        observed: np.ndarray | None = None,
    ) -> Step:
        """Act on `out.obs[t]`, step the environments into row `t` of `out`, and return the actor's columns.

        Args:
            noise: The actor's, if it explores.
            restart: Reset an environment whose episode ends.
            observed: Marks the environments that observers are told about; by default, all.
        """
        actor = self.actor
        began = 0.0 if timeline is None else perf_counter()
        actions, step = self.choose(as_tree(out.obs[t]), noise)
        acted = 0.0 if timeline is None else perf_counter()
        sent = copy_raw(actions) if self._observers else None  # an environment may change its action in place
        self.envs.step(actions, out, t, restart, self._on_end, self._metrics)
        if sent is not None:
            self._report_step(sent, step, out, t, restart, observed)
        if actor.remembers:
            actor.observe(out.rewards[t], out.terminateds[t] | out.truncateds[t] | ~out.valid[t])
        if timeline is not None:
            timeline.add(f"act: {self._spec.name}", began, acted)
            timeline.add("step environments", acted, perf_counter())
        return step

    def choose(self, obs: Any, noise: np.ndarray | None) -> tuple[Any, Step]:
        """The actions as the environments take them, and the actor's columns."""
        mask, trees = self.masks.read(obs)
        step = self.actor.act(obs, mask, trees, noise)
        return self._spec.decode_actions(step["actions"]), step

    def _keep_last_observation(self, t: int, env: int, obs: Any, info: Any, is_current: bool) -> None:
        self._last_observations[env] = copy_raw(obs)
        if self._callers_on_end is not None:
            self._callers_on_end(t, env, obs, info, is_current)

    def _report_reset(self, env: int, elapsed: int = 0) -> None:
        for observer in self._observers:
            observer.on_reset(env, {None: self.envs.latest(env)[0]}, elapsed)

    def _report_step(
        self, sent: Any, step: Step, out: StepArrays, t: int, restart: bool, observed: np.ndarray | None
    ) -> None:
        actions, choices, live = self.envs.actions.split(sent), choice_columns(self.actor, step), self.envs.live()
        for env in range(self.envs.count) if observed is None else np.flatnonzero(observed).tolist():
            if not out.valid[t, env]:  # the environment was reset instead: by next-step autoreset, or in a new worker
                if (t, env) in out.broken:
                    for observer in self._observers:
                        observer.on_episode_lost(env)
                self._report_reset(env)
                continue
            reward = float(out.raw_rewards[t, env])
            if not math.isfinite(reward):
                raise NonFiniteError(f"the reward (rewards) of environment {env} is {reward}")
            flags = bool(out.terminateds[t, env]), bool(out.truncateds[t, env])
            ends = {}
            if any(flags):
                last = self._last_observations.pop(env)
                is_missing = flags[0] and not self.envs.observations.accepts(last)
                ends = {None: AgentEnd(None if is_missing else last, *flags)}
            observations = {} if ends else {None: self.envs.latest(env)[0]}
            for observer in self._observers:
                observer.on_action(env, None, "", actions[env], choices[env])
                observer.on_step(env, observations, {None: reward}, ends)
                if ends:
                    observer.on_episode_end(env)
            if ends and restart and (live is None or live[env]):
                self._report_reset(env)


class EpisodeTally:
    """Sums the returns and lengths of episodes across rollouts."""

    def __init__(self, num_envs: int) -> None:
        self._unfinished = np.zeros((2, num_envs))

    @property
    def lengths(self) -> list[int]:
        """The steps so far of each environment's unfinished episode."""
        return self._unfinished[1].astype(int).tolist()

    def add(self, rewards: np.ndarray, ends: np.ndarray, valid: np.ndarray) -> tuple[list[float], list[int]]:
        """The returns and lengths of the episodes that end in these `[time, env]` steps, oldest first."""
        steps, num_envs = rewards.shape
        # Lay each environment's steps end to end and sum between the episodes' starts. One more column of zeros
        # for each environment gives its unfinished episode a segment, even if that has no steps yet.
        amounts = np.zeros((2, num_envs, steps + 1))
        amounts[0, :, :-1], amounts[1, :, :-1] = rewards.T, valid.T
        amounts[:, :, 0] += self._unfinished
        is_start = np.ones((num_envs, steps + 1), bool)
        is_start[:, 1:] = ends.T
        starts = np.flatnonzero(is_start)
        sums = np.add.reduceat(amounts.reshape(2, -1), starts, axis=1)
        end_times = np.append(starts[1:], is_start.size) % (steps + 1)  # 0 for the unfinished ones
        self._unfinished = sums[:, end_times == 0]
        returns, lengths = sums[:, np.argsort(end_times, kind="stable")[num_envs:]]
        return returns.tolist(), lengths.astype(int).tolist()

    def state_dict(self) -> dict[str, Any]:
        """The sums of the unfinished episodes."""
        return {"unfinished": self._unfinished}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of `state_dict`."""
        self._unfinished = state["unfinished"]


class SingleAgentCollector(Collector[Envs]):
    """Per step it runs only the actor and the environments. The rest is done once, on the whole rollout."""

    tells_observers = True

    def __init__(self, envs: Envs, actors: ActorMapping, options: CollectorOptions) -> None:
        super().__init__(envs, actors, options)
        [self._group] = actors.groups
        self._actor = self._group.actor
        self._spec = self._actor.spec
        on_end = self._note_end if options.for_replay or options.report_episodes else None
        self._stepper = SingleAgentStepper(envs, self._actor, self.metrics, options.observers, on_end)
        try:
            self._obs = self._stepper.reset(self.env_seeds)
        except (EnvError, NonFiniteError) as error:
            raise with_step("the first reset", error) from None
        self._masks = self._stepper.masks
        self._masks.refuse_doubtful(as_tree(self._obs))
        if self._masks.kind == "tree" and self._spec.samples_by_itself:
            raise ConfigError("action_sampler_fn cannot draw from action trees. Leave it out, or give a flat mask.")
        if self._masks.kind == "tree" and options.for_replay:
            raise ConfigError(NO_REPLAYED_TREES)
        self._needs_next_masks = options.for_replay and self._masks.kind == "mask"
        self._tally = EpisodeTally(envs.count)
        self._steps_taken = 0  # by each environment, in earlier rollouts
        # The rollout that is under way: the environments' arrays, the actor's columns, and its episodes' last infos.
        self._out: StepArrays | None = None
        self._steps: list[Step] = []
        self._last_infos: list[tuple[int, int, Any]] = []

    def play(self, steps: int, capacity: int, timeline: Timeline | None = None) -> None:
        if self._out is None:
            self._out = self.envs.allocate(capacity)
            self._out.obs[0] = self._obs
            self._noise = self._actor.noise((capacity, self.envs.count), self.generator)
        out, noise, played, step = self._out, self._noise, self._steps, self._stepper.step
        try:
            for t in range(len(played), len(played) + steps):
                played.append(step(out, t, None if noise is None else noise[t], timeline))
                if t == 0:
                    self._masks.refuse_latecomers()
        except (EnvError, NonFiniteError) as error:
            raise with_step(self._step_name(t), error) from None

    def take(self) -> Rollout:
        assert self._out is not None
        steps, out = self._steps, self._out.first(len(self._steps))
        self._steps, self._out, self._obs = [], None, out.obs[-1].copy()
        if self._masks.kind == "tree" and self._spec.action_tree != "none" and not self._masks.has_seen_a_tree:
            raise ConfigError(
                "A whole rollout had no info['valid_action_tree'], so every action was zero. "
                "Give trees, or leave out action_tree, allow_nop and actions_per_step."
            )

        observations = {"obs": as_tree(out.obs[:-1]), "new_obs": as_tree(self._true_next_observations(out))}
        out.rewards[~out.valid] = out.raw_rewards[~out.valid] = 0
        rewards = self._as_float32(out.rewards)
        self._steps_taken += len(steps)
        if self._needs_next_masks:
            observations[f"new_{MASK}"] = self._next_masks(steps)
        if out.blind and self.options.for_replay:
            observations[HAS_NEW_OBS] = np.ones_like(out.valid)
            observations[HAS_NEW_OBS][tuple(np.transpose(out.blind))] = False

        terminateds, truncateds = out.terminateds & out.valid, out.truncateds & out.valid
        ended = terminateds | truncateds
        returns, lengths = self._count_episodes(out, ended)
        for t, env in out.broken:  # a step that was lost has no outcome, so the one before ends the episode
            if t > 0 and out.valid[t - 1, env] and not terminateds[t - 1, env]:
                truncateds[t - 1, env] = True
        batch = self._actor.rollout(
            steps, rewards=rewards, valid=out.valid, **observations, terminateds=terminateds, truncateds=truncateds
        )
        cut_off = [env for t, env in out.broken if t == 0]
        stats = RolloutStats(int(np.count_nonzero(out.valid)), returns, lengths)
        stats.add_metrics(self.metrics.take())
        episodes = self._episodes(out, returns, lengths) if self.options.report_episodes else []
        group = GroupRollout(self._group.name, [], batch, cut_off, self._masks.kind)
        return Rollout([group], episodes, stats, ended.nonzero()[0].tolist())

    def _note_end(self, t: int, env: int, obs: Any, info: Any, is_current: bool) -> None:
        if self._needs_next_masks:
            self._masks.note_end(t, env, obs, info, is_current)
        if self.options.report_episodes:
            self._last_infos.append((t, env, copy_info(info)))

    def _true_next_observations(self, out: StepArrays) -> Any:
        """The observation that each step led to, with an episode's last one in place of the reset's."""
        new_obs = out.obs[1:].copy()
        for t, env, final in out.finals:
            new_obs[t, env] = final[0]
        return new_obs

    def _as_float32(self, rewards: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            rewards = rewards.astype(np.float32)
        if not np.isfinite(rewards).all():
            t, env = np.argwhere(~np.isfinite(rewards))[0].tolist()
            problem = f"the reward (rewards) of environment {env} is {rewards[t, env]} as a float32"
            raise with_step(self._step_name(t), NonFiniteError(problem))
        return rewards

    def _next_masks(self, steps: list[Step]) -> np.ndarray:
        try:
            latest, _ = self._masks.read(as_tree(self._obs))
        except EnvError as error:
            raise with_step(f"step {self._steps_taken:,}", error) from None
        masks: list[Any] = [*(step[MASK] for step in steps[1:]), latest]
        return self._masks.with_last_masks(np.stack(masks))

    def _count_episodes(self, out: StepArrays, ended: np.ndarray) -> tuple[list[float], list[int]]:
        """The returns and lengths of the episodes that `ended`. Those that were lost with a worker do not count."""
        if not out.broken:
            return self._tally.add(out.raw_rewards, ended, out.valid)
        stopped = ended.copy()
        stopped[tuple(np.transpose(out.broken))] = True
        returns, lengths = self._tally.add(out.raw_rewards, stopped, out.valid)
        return list(compress(returns, ended[stopped])), list(compress(lengths, ended[stopped]))

    def _episodes(self, out: StepArrays, returns: list[float], lengths: list[int]) -> list[EpisodeResult]:
        infos, self._last_infos = self._last_infos, []
        return [
            EpisodeResult(env, total, length, bool(out.terminateds[t, env]), info)
            for (t, env, info), total, length in zip(infos, returns, lengths, strict=True)
        ]

    def _step_name(self, t: int) -> str:
        return f"step {self._steps_taken + t + 1:,}"

    def save_episodes(self) -> dict[str, Any]:
        if self._out is not None:
            raise NotRestored(MID_ROLLOUT)
        parts = {
            "collector": {"steps": self._steps_taken},
            "actor": self._actor.state_dict(),
            "tally": self._tally.state_dict(),
            "limits": self._masks.state_dict(),
        }
        return {"parts": parts, "observations": leaves(as_tree(self._obs)), "last_infos": []}

    def load_episodes(self, saved: dict[str, Any]) -> None:
        parts = saved["parts"]
        self._steps_taken = parts["collector"]["steps"]
        self._actor.load_state_dict(parts["actor"])
        self._tally.load_state_dict(parts["tally"])
        self._masks.load_state_dict(parts["limits"])
        self._stepper.resume(self._tally.lengths)
        for array, values in zip(leaves(as_tree(self._obs)), saved["observations"], strict=True):
            array[...] = values
