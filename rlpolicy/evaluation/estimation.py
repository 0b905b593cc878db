"""Estimating a policy's return from another's episodes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import torch

from rlpolicy.arguments import choice, count, flag, number
from rlpolicy.batch import Batch
from rlpolicy.data.offline.casting import agent_name
from rlpolicy.data.offline.encoding import drawn_actions, encoded, place_of, recorded_units
from rlpolicy.data.offline.source import agents_of
from rlpolicy.data.offline.table import Table
from rlpolicy.errors import ConfigError, DataError
from rlpolicy.evaluation.estimates import Estimate, Estimates
from rlpolicy.evaluation.fitted_q import FittedQ, Steps
from rlpolicy.evaluation.target_policy import TargetPolicy, refuse_unless_estimable
from rlpolicy.formats.episodes import Episodes
from rlpolicy.formats.reading import Recording
from rlpolicy.formats.schema import SCHEMA_REORDERED, align_schema
from rlpolicy.functional import estimators
from rlpolicy.policy.action_rows import as_batch_actions
from rlpolicy.policy.policy import Policy
from rlpolicy.ranks import on_this_rank
from rlpolicy.spaces.agents import listed

METHODS = ("importance_sampling", "weighted_importance_sampling", "direct_method", "doubly_robust")
FIT_UPDATES = 3000

# Two float32 computations of one log-probability differ by about this, which a product over steps would amplify.
_ROUNDING = 1e-5
_FEW_EPISODES = 10
_MAX_UNSEEN_SHARE = 0.1
_UNSEEN_DEVIATIONS = 5  # how far from the mean the return of an episode that outlasts all others may well lie


def estimate(
    policy: Policy,
    path: Any,
    methods: Sequence[str] | None = None,
    *,
    gamma: float | None = None,
    greedy: bool = False,
    agent: str | None = None,
    fit_updates: int = FIT_UPDATES,
    seed: int = 0,
    schema: Mapping[str, Any] | None = None,
    **reading: Any,
) -> Estimates:
    """Estimate a policy's mean discounted return from recorded episodes, without running it.

    Args:
        policy: The target policy. Neither it nor any random stream changes.
        path: The data, as for `read_episodes`, and so are `schema` and the other keyword arguments.
        methods: Some of importance_sampling, weighted_importance_sampling, direct_method and doubly_robust. `None`
            means all that the data allows: without behaviour probabilities, only the direct method.
        gamma: The discount; by default the policy's.
        greedy: Estimate the policy that always takes its likeliest action, as `evaluate` plays it by default.
        agent: In multi-agent data, whose place the policy takes. The others play as they were recorded.
        fit_updates: The gradient updates of each of the two fitted Q-functions.
        seed: That of the fit.
    """
    members = [module for module in policy.modules() if isinstance(module, Policy) and module.reading]
    ordered = reduce(align_schema, (member.reading["schema"] for member in members), schema)  # type: ignore[index]
    read = Recording(path, ordered, **reading).read()
    episodes, agent = _of_agent(read.groups, agent)
    if agent is not None:
        module = None if episodes.module_ids is None else str(episodes.module_ids[0])
        try:
            policy = policy.policy_of(agent)
        except ConfigError:
            if module not in policy.policies:  # type: ignore[operator]
                raise ConfigError(
                    f"Which policy takes the place of {agent}? Name it with --policy, or only_policy()."
                ) from None
            policy = policy.only_policy(module)
    elif hasattr(policy, "policies"):
        policy = policy.only_policy()
    policy.require_spaces()
    units = recorded_units(read.origin, [(policy, episodes)])
    result = estimate_on(policy, episodes, units, methods, gamma, greedy, fit_updates, seed)
    # The estimators value an episode up to its end, of whichever kind that is.
    notes = [note for note in read.origin.notes if note != read.origin.open_question]
    return replace(result, notes=[*notes, *([] if ordered is schema else [SCHEMA_REORDERED]), *result.notes])


def _of_agent(groups: Mapping[str, Episodes], agent: str | None) -> tuple[Episodes, str | None]:
    if "" in groups:
        if agent is not None:
            raise ConfigError(f"agent={agent} picks from multi-agent data, but this has one agent. Leave it out.")
        return groups[""], None
    names = {group: np.array([agent_name(one) for one in agents_of(episodes)]) for group, episodes in groups.items()}
    known = sorted({str(name) for column in names.values() for name in column})
    if agent is None and len(known) == 1:
        agent = known[0]
    if agent not in known:
        raise ConfigError(f"Whose place does the policy take? Give agent (--agent) as one of: {listed(known)}.")
    own = [groups[group].select(column == agent) for group, column in names.items() if agent in column]
    return Episodes.concatenate(own), agent


def checked_methods(methods: Sequence[str] | None) -> list[str] | None:
    """The names of estimators, or `None` for all that the data allows."""
    if methods is None:
        return None
    return [choice("A method", name, METHODS) for name in ([methods] if isinstance(methods, str) else methods)] or None


def estimate_on(
    policy: Policy,
    episodes: Episodes,
    units: str,
    methods: Sequence[str] | None = None,
    gamma: float | None = None,
    greedy: bool = False,
    fit_updates: int = FIT_UPDATES,
    seed: int = 0,
) -> Estimates:
    """`estimate`, for one agent's episodes, whose continuous actions are in these `units`."""
    policy.require_spaces()
    refuse_unless_estimable(policy)
    gamma, asked = number("gamma", policy.gamma if gamma is None else gamma, 0, 1), checked_methods(methods)
    fit_updates, recorded = count("fit_updates", fit_updates), len(np.unique(episodes.eps_ids))
    pieces, (episodes, weights, unseen) = len(episodes), whole_episodes(episodes)
    rewards, offsets = np.asarray(episodes.columns["rewards"], np.float64), episodes.offsets
    notes: list[str] = []
    doubts: list[str] = []  # reasons to give no interval for the methods that use probabilities
    with torch.random.fork_rng(devices=[]), policy.lock, policy.acting(), np.errstate(over="ignore", invalid="ignore"):
        torch.default_generator.manual_seed(count("seed", seed, 0))
        table = Table(policy, encoded(policy, episodes, units))
        if policy.memory is not None:
            table.remember(policy, limit=episodes.steps)
        rows = Batch({name: column for name, column in table.rows(table.steps).items() if name[:4] != "new_"})
        target = TargetPolicy(policy, rows, flag("greedy", greedy))
        ratios, why_not = _log_ratios(policy, target, episodes, units, doubts)
        if why_not:
            if impossible := [name for name in asked or () if name != "direct_method"]:
                raise DataError(f"{impossible[0]} cannot be used. {why_not}")
            notes.append(why_not)
        chosen = asked or (["direct_method"] if ratios is None else list(METHODS))
        was, found = estimators.discounted_returns(rewards, offsets, gamma), {}
        if {"direct_method", "doubly_robust"} & set(chosen):
            with on_this_rank():
                q, values = _fitted(policy, target, rows, rewards, ratios, offsets, weights, gamma, fit_updates)
            found["direct_method"] = Estimate.of(was, values[offsets[:-1]], weights, None)
        if ratios is not None:
            reweighted = ratios.copy()
            reweighted[offsets[:-1]] += np.log(weights)
            size = estimators.effective_sample_size(reweighted, offsets)
            plain = estimators.importance_sampling(rewards, ratios, offsets, gamma)
            weighted, influences = estimators.weighted_importance_sampling(rewards, reweighted, offsets, gamma)
            found["importance_sampling"] = Estimate.of(was, plain, weights, size)
            found["weighted_importance_sampling"] = Estimate.of(was, weighted / weights, weights, size, influences)
            if "doubly_robust" in chosen:
                robust = estimators.doubly_robust(rewards, ratios, q, values, offsets, gamma)
                found["doubly_robust"] = Estimate.of(was, robust, weights, size)
            if size < min(_FEW_EPISODES, len(episodes) / 2):
                doubts.append(
                    f"The effective sample size is {size:.3g} of {len(episodes):,} episodes: the policy seldom acts as "
                    "the recorded one did."
                )
    uncertain = set(chosen) - {"direct_method"} if doubts and ratios is not None else set()
    if uncertain:
        notes += [
            f"{doubt} The estimates that use probabilities are unreliable, and have no interval." for doubt in doubts
        ]
    if pieces > len(episodes):
        notes.append(
            f"Left out {pieces - len(episodes):,} of {pieces:,} runs of steps, which lack their episode's start or its "
            "end. The whole episodes are weighted by how often one of their length is cut."
        )
    # The weights suppose that cuts fall at random. If they do not, the error is about as large as their share.
    if (lost := 1 - len(episodes) / recorded) > len(episodes) ** -0.5:
        uncertain = set(chosen)
        notes.append(f"There are no intervals: {lost:.0%} of the episodes are cut, and may be unlike the others.")
    elif _UNSEEN_DEVIATIONS * unseen > len(episodes) ** -0.5:
        uncertain = set(chosen)
        notes.append(f"There are no intervals: about {unseen:.0%} of the episodes outlast all that are valued.")
    # Its error is mostly that of the fit, which the spread between episodes does not show.
    uncertain |= {"direct_method"} & set(chosen)
    found |= {name: replace(found[name], ci_low=None, ci_high=None) for name in uncertain}
    return Estimates(
        {name: found[name] for name in METHODS if name in chosen}, len(episodes), len(rewards), gamma, notes
    )


def whole_episodes(episodes: Episodes) -> tuple[Episodes, np.ndarray, float]:
    """Those with a start and an end, their weights, and the share of all episodes that outlast them.

    With the weights, whose mean is 1, they stand for the episodes that were cut too.
    """
    are_whole, begun = episodes.are_whole, episodes.starts == 0
    advice = (
        "If an episode is over where its rows stop, as at a time limit, mark its last row as truncated, or set "
        'dones="truncated".'
    )
    if not are_whole.any():
        raise DataError(f"An estimate needs whole episodes, but each lacks its start or an end flag. {advice}")
    weights = estimators.completion_weights(episodes.lengths[begun], are_whole[begun])
    if (unseen := 1 - weights.sum() / begun.sum()) > max(_MAX_UNSEEN_SHARE, 1.5 / begun.sum()):
        raise DataError(
            f"About {unseen:.0%} of the episodes last longer than any that was recorded to its end, so nothing tells "
            f"what they earn. {advice}"
        )
    return episodes if are_whole.all() else episodes.select(are_whole), weights / weights.mean(), unseen


def _log_ratios(
    policy: Policy, target: TargetPolicy, episodes: Episodes, units: str, doubts: list[str]
) -> tuple[np.ndarray | None, str]:
    """The log of the target's probability of each recorded action over the behaviour's; or why there is none."""
    if "action_logp" not in episodes.columns:
        return None, (
            "The data has no behaviour probabilities (action_logp or action_prob), so only the direct method applies."
        )
    behaviour = np.asarray(episodes.columns["action_logp"], np.float64).reshape(episodes.steps, -1).sum(1)
    is_real = np.array(policy.action_columns) == 0
    if (bad := ~np.isfinite(behaviour) | ((behaviour > _ROUNDING) & ~is_real.any())).any():
        row = int(bad.argmax())
        raise DataError(
            f"The behaviour's probability at {place_of(episodes, row)} is {np.exp(behaviour[row]):.6g}, which an "
            "action that was taken cannot have. Check that action_logp holds logarithms, and action_prob does not."
        )
    if "policy_actions" in episodes.columns and is_real.any():  # our own recordings keep the draw before clipping
        flat = np.asarray(episodes.columns["policy_actions"], np.float32).reshape(episodes.steps, -1)
    else:
        flat = drawn_actions(policy, episodes, units)
        if units == "environment" and is_real.any():
            behaviour = behaviour + _log_radius(policy.action_codec)  # a density, in the policy's units
            if policy.action_codec.bounded and (clipped := (np.abs(flat[:, is_real]) >= 1).any(1).mean()):
                doubts.append(
                    f"{clipped:.1%} of the actions are at a bound. If they were clipped to it, their densities say "
                    "little of their chances."
                )
    if (logp := target.logp(as_batch_actions(policy, flat))) is None:
        return None, "A greedy policy with continuous actions has no density, so only the direct method applies."
    if target.family.squashes:
        logp[(np.abs(flat) > 1).any(1)] = -np.inf
    log_ratios = np.where(np.abs(logp - behaviour) < _ROUNDING, 0, logp - behaviour)
    ratios = np.exp(log_ratios)
    if abs(ratios.mean() - 1) > 0.02 + 4 * ratios.std() / np.sqrt(len(ratios)) and len(ratios) >= 100:
        doubts.append(
            f"The probability ratios average {ratios.mean():.3g}, where 1 is expected. Either the policy takes actions "
            "that the recorded one never would, or the recorded probabilities or action_units are wrong."
        )
    return log_ratios, ""


def _log_radius(codec: Any) -> float:
    if codec.kind == "nested":
        return sum(map(_log_radius, codec.children.values()))
    return 0.0 if any(codec.columns) else float(np.log(codec.radius[codec.radius > 0]).sum())


def _fitted(
    policy: Policy,
    target: TargetPolicy,
    rows: Batch,
    rewards: np.ndarray,
    log_ratios: np.ndarray | None,
    offsets: np.ndarray,
    weights: np.ndarray,
    gamma: float,
    updates: int,
) -> tuple[np.ndarray, np.ndarray]:
    """`Q` and `V` at each step.

    Each half of the episodes is valued by a fit to the other. A fit to an episode's own luck would bias the doubly
    robust estimate and narrow its interval.
    """
    choices, chances = target.choices()
    actions = rows["actions"].reshape(len(rewards), -1).float()
    own = Batch({name: rows[name] for name in ("obs", "state_in") if name in rows})
    own.update(actions=actions, choices=choices, chances=chances)
    if log_ratios is not None:
        traces = np.exp(log_ratios.clip(max=0))
    else:  # the target's probability is a trace that is safe under any behaviour (Precup et al., 2000)
        traces = (chances * (choices == actions.unsqueeze(1)).all(-1)).sum(1).double().numpy()
        traces *= all(policy.action_columns)
    steps, order = Steps(own, rewards, traces, offsets), torch.randperm(len(offsets) - 1).numpy()
    halves = np.array_split(order, min(2, len(order)))
    q, values = np.zeros(len(rewards)), np.zeros(len(rewards))
    for learned, valued in zip(halves, reversed(halves), strict=True):
        repeats = np.diff(np.round(np.cumsum(weights[learned] / weights[learned].mean())), prepend=0).astype(int)
        fit_q, fit_values = FittedQ(policy, steps.of_episodes(learned.repeat(repeats))[0], gamma, updates)(steps)
        index = steps.of_episodes(valued)[1]
        q[index], values[index] = fit_q[index], fit_values[index]
    return q, values
