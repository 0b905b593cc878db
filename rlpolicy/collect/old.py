"""Acting in environments for a fixed number of steps."""

from itertools import compress
from time import perf_counter
from typing import Any

import numpy as np
import torch

from rlpolicy.batch import MASK, Batch
from rlpolicy.collect.episodes import EpisodeTally
from rlpolicy.collect.hooks import EpisodeResult, kept
from rlpolicy.envs.episode_metrics import EpisodeMetrics, MetricNames
from rlpolicy.envs.masks import NO_REPLAYED_TREES, MaskReader
from rlpolicy.envs.seeding import Stream, derive_seed
from rlpolicy.envs.vector import Envs, Steps
from rlpolicy.errors import ConfigError, EnvError, NonFiniteError
from rlpolicy.policy.actor import Actor, Step
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.statistics import RolloutStats
from rlpolicy.spaces.nested import as_tree


class Collector:
    """Collects rollouts, each going on where the last one stopped.

    Per step it runs only the actor and the environments. The rest is done once, on the whole rollout.

    Args:
        envs: The environments, which it resets.
        policy: The policy that acts.
        seed: The run's seed.
        place: What else sets these streams apart: the rank, and the iteration that the run starts from.
        metrics: The keys of `info` or of the observation to follow.
        next_masks: Add `new_invalid_action_mask`, where there are masks, as replay needs. Trees are then refused.
        reports: Fill `episodes`.

    Attributes:
        episodes: Those that ended in the rollout that was last taken.
        cut_off: By policy name, the seats whose episode was lost with a worker before their first step of that
            rollout. Their last step of the one before was its last, which was not known then.
    """

    def __init__(
        self,
        envs: Envs,
        policy: Policy,
        seed: int,
        *place: int,
        metrics: MetricNames = (),
        next_masks: bool = False,
        reports: bool = False,
    ) -> None:
        envs.metrics = EpisodeMetrics(metrics, envs.count) if metrics else None
        self.envs, self.policy = envs, policy
        seeds = [derive_seed(seed, Stream.ENVIRONMENTS, *place, index) for index in range(envs.count)]
        try:
            self._obs = envs.reset(seeds)
        except (EnvError, NonFiniteError) as error:
            raise located("the first reset", error) from None
        obs, wants_trees = as_tree(self._obs), policy.action_tree is not None
        self._limits = MaskReader(envs, obs, wants_trees, policy.distribution.walks, policy.mask_key)
        self._limits.refuse_doubtful(obs)
        if self._limits.kind == "tree" and policy.samples_by_itself:
            raise ConfigError("action_sampler_fn cannot draw from action trees. Leave it out, or give a flat mask.")
        if self._limits.kind == "tree" and next_masks:
            raise ConfigError(NO_REPLAYED_TREES)
        policy.limited_by = self._limits.kind
        self._next_masks = next_masks and self._limits.kind == "mask"
        self._reports = reports
        envs.on_end = self._note_end if self._next_masks or reports else None
        self.episodes: list[EpisodeResult] = []
        self.cut_off: dict[str, np.ndarray] = {}
        self._ends: list[tuple[int, int, Any]] = []
        self._actor = Actor(policy, explore=True)
        self._generator = torch.Generator().manual_seed(derive_seed(seed, Stream.ACTIONS, *place))
        self._tally = EpisodeTally(envs.count)
        self._taken: list[Step] = []
        self._steps_taken = 0

    @property
    def follows_weights(self) -> bool:
        """Whether it acts through views of the weights, and so needs neither `refresh` nor `acting()`."""
        return self._actor.follows_weights

    @property
    def is_in_a_rollout(self) -> bool:
        """Whether steps have been played, or begun, that are not yet taken."""
        return hasattr(self, "_out")

    def refresh(self) -> None:
        """Take up the policy's current weights."""
        self._actor.refresh()

    def collect(self, steps: int) -> tuple[Batch, RolloutStats]:
        """`steps` steps of every environment, as `[time, env]` columns on the CPU. Call it within `acting()`."""
        self.refresh()
        self.play(steps, room=steps)
        return self.take()

    def play(self, steps: int, room: int) -> None:
        """Take more steps toward a rollout, which may grow to `room` steps before it is taken."""
        envs, actor, limits, decode = self.envs, self._actor, self._limits, self.policy.decode_actions
        timeline, taken = self.policy.timeline, self._taken
        if not taken:
            self._out = envs.allocate(room)
            self._out.obs[0] = self._obs
            self._noise = self.policy.distribution.noise((room, envs.count), self._generator)
        out, noise = self._out, self._noise
        try:
            for t in range(len(taken), len(taken) + steps):
                began, obs = perf_counter(), as_tree(out.obs[t])
                step = actor.act(obs, *limits.read(obs), noise[t])
                acted = perf_counter()
                envs.step(decode(step["actions"]), out, t)
                taken.append(step)
                if envs.on_step is not None:
                    envs.on_step(actor, step, out, t)
                if actor.remembers:
                    actor.observe(out.rewards[t], out.terminateds[t] | out.truncateds[t] | ~out.valid[t])
                if timeline is not None:
                    timeline.add(f"act: {type(self.policy).__name__}", began, acted)
                    timeline.add("step environments", acted, perf_counter())
                if t == 0:
                    limits.refuse_latecomers()
        except (EnvError, NonFiniteError) as error:
            raise located(self._step(t), error) from None

    def take(self) -> tuple[Batch, RolloutStats]:
        """The rollout of the steps that were played since the last one."""
        taken, self._taken = self._taken, []
        steps, out = len(taken), self._out.first(len(taken))
        del self._out
        self._obs = out.obs[-1].copy()
        if self._limits.kind == "tree" and self.policy.action_tree != "none" and not self._limits.has_seen_a_tree:
            raise ConfigError(
                "A whole rollout had no info['valid_action_tree'], so every action was zero. "
                "Give trees, or leave out action_tree, allow_nop and actions_per_step."
            )

        new_obs = self._true_next_observations(out)
        out.rewards[~out.valid] = out.raw_rewards[~out.valid] = 0
        with np.errstate(over="ignore"):
            rewards = out.rewards.astype(np.float32)
        if not np.isfinite(rewards).all():
            t, index = np.argwhere(~np.isfinite(rewards))[0].tolist()
            problem = f"the reward (rewards) of environment {index} is {rewards[t, index]} as a float32"
            raise located(self._step(t), NonFiniteError(problem))
        self._steps_taken += steps

        ends = {"terminateds": out.terminateds & out.valid, "truncateds": out.truncateds & out.valid}
        observations = {"obs": as_tree(out.obs[:-1]), "new_obs": as_tree(new_obs)}
        if self._next_masks:
            try:
                masks = [step[MASK] for step in taken[1:]] + [self._limits.read(as_tree(self._obs))[0]]
            except EnvError as error:
                raise located(self._step(-1), error) from None
            observations[f"new_{MASK}"] = self._limits.with_last_masks(np.stack(masks))
        episodes = self._count_episodes(out, ends["terminateds"] | ends["truncateds"])
        self._truncate_broken(out, **ends)
        rollout = self._actor.rollout(taken, rewards=rewards, valid=out.valid, **observations, **ends)
        rollout = self.policy.store_observations(rollout)
        experience = RolloutStats(int(np.count_nonzero(out.valid)), *episodes)
        if self._reports:
            noted, self._ends = self._ends, []
            self.episodes = [
                EpisodeResult(index, total, length, bool(out.terminateds[t, index]), info)
                for (t, index, info), total, length in zip(noted, *episodes, strict=True)
            ]
        if self.envs.metrics is not None:
            experience.add_metrics(self.envs.metrics.take())
        return rollout, experience

    def _count_episodes(self, out: Steps, ended: np.ndarray) -> tuple[list[float], list[int]]:
        """The part of an episode that was played before its worker was lost says nothing of the policy's return."""
        if not out.broken:
            return self._tally.add(out.raw_rewards, ended, out.valid)
        stopped = ended.copy()
        stopped[tuple(np.transpose(out.broken))] = True
        returns, lengths = self._tally.add(out.raw_rewards, stopped, out.valid)
        return list(compress(returns, ended[stopped])), list(compress(lengths, ended[stopped]))

    def _truncate_broken(self, out: Steps, terminateds: np.ndarray, truncateds: np.ndarray) -> None:
        """A step that was lost has no outcome, so the one before it is its episode's last."""
        for t, index in out.broken:
            if t and out.valid[t - 1, index] and not terminateds[t - 1, index]:
                truncateds[t - 1, index] = True
        at_once = [index for t, index in out.broken if not t]
        self.cut_off = {"": np.array(at_once)} if at_once else {}

    def _note_end(self, t: int, index: int, obs: Any, info: Any, can_ask: bool) -> None:
        if self._next_masks:
            self._limits.note_end(t, index, obs, info, can_ask)
        if self._reports:
            self._ends.append((t, index, kept(info)))

    def _true_next_observations(self, out: Steps) -> Any:
        new_obs = out.obs[1:].copy()
        for t, index, final in out.finals:
            try:
                self.envs.observations.admit(final, index)
            except (EnvError, NonFiniteError) as error:
                raise located(f"{self._step(t)}, an episode's last", error) from None
            new_obs[t, index] = final[0]
        return new_obs

    def _step(self, t: int) -> str:
        return f"step {self._steps_taken + t + 1:,}"


def located(moment: str, error: Exception) -> Exception:
    """An environment's error, with the moment of the run at which it came."""
    return type(error)(
        f"At {moment}: {error}. Steps are counted per environment, from this run's start. "
        "Fix the environment; the last checkpoint stays."
    )
