"""Playing whole episodes of a single-agent environment."""

from typing import Any

import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from rlpolicy.batch import MASK
from rlpolicy.envs.masks import MaskReader
from rlpolicy.envs.vector import Envs
from rlpolicy.errors import ConfigError, EnvError, NonFiniteError
from rlpolicy.evaluation.baselines import bare_observation
from rlpolicy.evaluation.plan import Plan
from rlpolicy.evaluation.raw import RawView
from rlpolicy.evaluation.result import Evaluation, Played, checksum
from rlpolicy.policy.actor import Actor, Step
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.script import ScriptInput
from rlpolicy.spaces.nested import as_tree


def play_rounds(policy: Policy, envs: Envs, plan: Plan) -> Evaluation:
    """The work of `evaluate`. A round is one episode for each copy, as the first to end would be the short ones."""
    policy.set_spaces(envs.observations.space, envs.actions.space)
    view = plan.tracker.view if plan.tracker else None if policy.scripted_by is None else RawView(envs)
    played: list[Played] = []
    envs.metrics = plan.metrics if plan.metrics.reductions else None
    while (first := len(played)) < len(plan.scenarios):
        size = min(1 if plan.one_by_one else envs.count, len(plan.scenarios) - first)
        plan.metrics.counts = playing = np.arange(envs.count) < size
        actor = Actor(policy, plan.explore or policy.always_explores)
        try:
            sums, steps, courses = _play(actor, envs, plan, first, playing, view)
        except (EnvError, NonFiniteError) as error:
            raise type(error)(f"In evaluation {plan.scenarios[first].title(first)}: {error}.") from None
        for env in range(envs.count):
            plan.metrics.end(env)
        figures = sums.tolist(), steps.tolist(), playing.tolist(), plan.metrics.take_latest(), courses
        played += map(Played, plan.scenarios[first : first + size], *figures)
        if plan.tracker:
            plan.tracker.stop()  # an episode that the cap has cut off is only a piece
    return Evaluation.of(played)


def _play(
    actor: Actor, envs: Envs, plan: Plan, first: int, playing: np.ndarray, view: RawView | None
) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """One episode of each environment that is `playing`, which stays true where the cap cuts it off.

    Returns each one's return, length and `Played.course`.
    """
    policy, out = actor.policy, envs.allocate(1)
    seeds = [plan.scenarios[first + env * bool(playing[env])].seed for env in range(envs.count)]
    out.obs[1] = envs.reset(seeds, **plan.scenarios[first].begin())
    wants_trees = policy.action_tree is not None or policy.limited_by == "tree"
    limits = MaskReader(envs, as_tree(out.obs[1]), wants_trees, policy.distribution.walks, policy.mask_key)
    if policy.limited_by == "mask" and limits.kind is None:
        raise ConfigError("The policy was trained with action masks, but this environment gives none.")
    sums, steps = np.zeros(envs.count), np.zeros(envs.count, int)
    courses = [first + env if policy.always_explores else 0 for env in range(envs.count)]
    plan.watch(first, envs)
    for time in range(1, plan.cap + 1):
        for env in playing.nonzero()[0].tolist():
            courses[env] = checksum(out.obs[1][env], courses[env])
        obs = as_tree(out.obs[1])
        mask, trees = limits.read(obs)
        if view is not None and policy.scripted_by is not None:
            actions, step = _ask_script(
                policy, envs, view, mask, f"{plan.scenarios[first].title(first)}, step {time:,}"
            )
        else:
            noise = policy.distribution.noise((envs.count,), plan.generator) if actor.explore else None
            step = actor.act(obs, mask, trees, noise)
            actions = policy.decode_actions(step["actions"])
        envs.step(actions, out, 0, restart=envs.count > 1)
        plan.watch(first, envs)
        rewards = np.where(playing, out.raw_rewards[0], 0)
        if not np.isfinite(rewards).all():
            index = np.flatnonzero(~np.isfinite(rewards))[0]
            raise NonFiniteError(f"the reward of environment {index} is {rewards[index]} at step {time:,}")
        if plan.tracker:
            plan.tracker.stepped(actor, step, out, 0, playing)
        sums += rewards
        steps += playing
        playing &= ~(out.terminateds[0] | out.truncateds[0])
        if not playing.any():
            break
        actor.observe(out.rewards[0], ~playing)
    return sums, steps, courses


def _ask_script(policy: Any, envs: Envs, view: RawView, mask: np.ndarray | None, who: str) -> tuple[Any, Step]:
    """The script's own actions as a batch, and the step's columns. It is not asked about an episode that is over."""
    live, space = envs.live(), envs.actions.space
    built = envs.built()[0]
    questions = {
        env: ScriptInput(bare_observation(built, obs), info, None if mask is None else mask[env].copy(), None, who)
        for env, (obs, info) in enumerate(view.shown)
        if live is None or live[env]
    }
    each, step = policy.scripted_moves(questions, envs.count)
    filler = next(iter(each.values()))
    room: Any = create_empty_array(space, envs.count)
    batch = concatenate(space, [each.get(env, filler) for env in range(envs.count)], room)
    return batch, step if mask is None else step | {MASK: mask}
