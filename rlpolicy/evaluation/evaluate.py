"""Playing whole episodes with a frozen policy."""

import random
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng

from rlpolicy.arguments import choice, count
from rlpolicy.envs.episode_metrics import EpisodeMetrics, MetricNames
from rlpolicy.envs.games import AgentEnvs
from rlpolicy.envs.limits import Limits
from rlpolicy.envs.opening import VECTORIZATIONS, open_envs
from rlpolicy.envs.recipe import EnvSource, Recipe
from rlpolicy.envs.seeding import Stream, derive_seed
from rlpolicy.envs.vector import Envs
from rlpolicy.errors import ConfigError, EnvError, NonFiniteError
from rlpolicy.evaluation.matches import play_matches
from rlpolicy.evaluation.result import Evaluation
from rlpolicy.policy.actor import Actor
from rlpolicy.policy.base import Policy
from rlpolicy.spaces.choose import narrowed_like
from rlpolicy.spaces.nested import as_tree

MAX_EPISODE_STEPS = 100_000


def evaluate(
    policy: Policy,
    env: EnvSource | Recipe,
    episodes: int = 10,
    seed: int = 0,
    *,
    explore: bool = False,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] | None = None,
    vectorization: str = "sync",
    max_episode_steps: int = MAX_EPISODE_STEPS,
    watch: Callable[[int, Any], None] | None = None,
    opponent: Any = None,
    episode_metrics: MetricNames | None = None,
) -> Evaluation:
    """Play `episodes` episodes. Neither the policy nor any global random stream changes.

    Each episode has its own seed. A vector environment plays in rounds of one episode for each copy,
    because taking the first to finish would favour short ones.

    Args:
        policy: The policy.
        env: As for `RolloutDataModule`, and so are `env_kwargs`, `wrappers` and `vectorization`.
        episodes: How many.
        seed: The same seed gives the same episodes.
        explore: Use the policy's exploration, instead of taking the most likely action.
        max_episode_steps: An episode is cut off here, and counted in `capped`.
        watch: Called with the episode's number and the environments, after the reset and after every step.
        opponent: In a multi-agent environment, the policy takes each agent's place in turn, and this plays the
            others: "random", a policy, a function of the observation, or any other member of a `MultiAgent`.
        episode_metrics: As for `RolloutDataModule`.
    """
    episodes, seed = count("episodes", episodes), count("seed", seed, 0)
    cap = count("max_episode_steps", max_episode_steps)
    if not isinstance(policy, Policy):
        raise ConfigError(f"evaluate takes a policy, but got {policy!r:.80}. Open a checkpoint with rp.load first.")
    policy.require_spaces()
    for player in policy.modules() if explore else ():
        if isinstance(player, Policy):
            player.move_exploration()
    with isolate_rng(include_cuda=policy.device.type == "cuda"), policy.lock, policy.acting():
        # For environments that draw from the global generators.
        shared_seed = derive_seed(seed, Stream.EVALUATION)
        random.seed(shared_seed)
        np.random.seed(shared_seed)
        torch.default_generator.manual_seed(shared_seed)
        recipe = env if isinstance(env, Recipe) else Recipe(env, env_kwargs, wrappers)
        narrow = partial(narrowed_like, model=policy.observation_space)
        envs = open_envs(recipe, None, 1, choice("vectorization", vectorization, VECTORIZATIONS), narrow)
        metrics, watch = EpisodeMetrics(episode_metrics, envs.count), watch or (lambda *_: None)
        try:
            if isinstance(envs, AgentEnvs):
                return play_matches(policy, opponent, envs, episodes, seed, explore, cap, metrics, watch)
            if opponent is not None:
                raise ConfigError(f"An opponent needs a multi-agent environment, which {recipe.name} is not.")
            policy.set_spaces(envs.observations.space, envs.actions.space)
            return _play_rounds(policy, envs, episodes, seed, explore, cap, metrics, watch)
        finally:
            if not recipe.is_instance:
                envs.close()


def _play_rounds(
    policy: Policy,
    envs: Envs,
    episodes: int,
    seed: int,
    explore: bool,
    cap: int,
    metrics: EpisodeMetrics,
    watch: Callable[[int, Any], None],
) -> Evaluation:
    returns: list[float] = []
    lengths: list[int] = []
    capped, envs.metrics = 0, metrics if metrics.reductions else None
    while (first := len(returns)) < episodes:
        seeds = [derive_seed(seed, Stream.EVALUATION, first + index) for index in range(envs.count)]
        metrics.counts = playing = np.arange(envs.count) < episodes - first
        try:
            sums, steps = _play(Actor(policy, explore), envs, seeds, playing, cap, partial(watch, first, envs))
        except (EnvError, NonFiniteError) as error:
            raise type(error)(f"In evaluation episode {first + 1}: {error}.") from None
        returns += sums[: episodes - first].tolist()
        lengths += steps[: episodes - first].tolist()
        capped += int(playing.sum())
        for env in range(envs.count):
            metrics.end(env)
    return Evaluation(returns, lengths, capped, metrics=metrics.take())


def _play(
    actor: Actor, envs: Envs, seeds: list[int], playing: np.ndarray, cap: int, show: Callable[[], None]
) -> tuple[np.ndarray, np.ndarray]:
    """One episode of each environment that is `playing`, which stays true where the cap cuts it off."""
    policy, out = actor.policy, envs.allocate(1)
    out.obs[1] = envs.reset(seeds)
    wants_trees = policy.action_tree is not None or policy.limited_by == "tree"
    limits = Limits(envs, as_tree(out.obs[1]), wants_trees, policy.distribution.walks)
    if policy.limited_by == "mask" and limits.kind is None:
        raise ConfigError("The policy was trained with action masks, but this environment gives none.")
    sums, steps = np.zeros(envs.count), np.zeros(envs.count, int)
    show()
    for step in range(1, cap + 1):
        obs, noise = as_tree(out.obs[1]), policy.distribution.noise((envs.count,), None) if actor.explore else None
        actions = actor.act(obs, *limits.read(obs), noise)["actions"]
        envs.step(policy.decode_actions(actions), out, 0, restart=envs.count > 1)
        show()
        rewards = np.where(playing, out.raw_rewards[0], 0)
        if not np.isfinite(rewards).all():
            index = np.flatnonzero(~np.isfinite(rewards))[0]
            raise NonFiniteError(f"the reward of environment {index} is {rewards[index]} at step {step:,}")
        sums += rewards
        steps += playing
        playing &= ~(out.terminateds[0] | out.truncateds[0])
        if not playing.any():
            break
        actor.observe(out.rewards[0], ~playing)
    return sums, steps
