"""Off-policy estimation: a policy's return, from episodes that another policy played."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpolicy.arguments import choice, count, flag, number, refuse_unknown_keywords
from rlpolicy.batch import MASK, Batch, network_inputs
from rlpolicy.data.offline.encoding import drawn_actions, encoded, place_of, recorded_units
from rlpolicy.data.offline.source import agent_name, agents_of
from rlpolicy.data.offline.table import StepTable, on_device
from rlpolicy.distributions.categorical import masked
from rlpolicy.distributions.gaussian import DiagGaussian
from rlpolicy.errors import ConfigError, DataError
from rlpolicy.evaluation.baselines import Player, as_policy
from rlpolicy.evaluation.fitted_q import RecordedSteps, cross_fitted_values
from rlpolicy.evaluation.rules import fitted_to, rule_actions
from rlpolicy.formats.episodes import Episodes, Origin
from rlpolicy.formats.reading import SCHEMA_REORDERED, Recording, align_schema
from rlpolicy.functional import estimators
from rlpolicy.functional.student import t_quantile
from rlpolicy.multiagent.container import MultiAgent
from rlpolicy.policy.exploration import EpsilonGreedy, Exploration, GaussianNoise, Random, SoftQ
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.values import in_passes
from rlpolicy.ranks import on_this_rank
from rlpolicy.spaces.agents import listed

METHODS = ("importance_sampling", "weighted_importance_sampling", "direct_method", "doubly_robust")
FIT_UPDATES = 3000
CONFIDENCE = 0.95

# Two float32 computations of one log-probability differ by about this, which a product over steps would amplify.
_ROUNDING = 1e-5
_MIN_EFFECTIVE_EPISODES = 10
_MAX_UNSEEN_SHARE = 0.1
_UNSEEN_DEVIATIONS = 5  # how far from the mean the return of an episode that outlasts all others may well lie
_DRAWS = 8  # the actions over which a value is averaged, where there are too many to sum over


@dataclass(frozen=True)
class Estimate:
    """One method's estimate of the mean discounted return.

    Attributes:
        v_behavior: The mean discounted return of the recorded episodes.
        v_behavior_std: Its standard deviation between episodes.
        v_target: The estimated mean discounted return of the policy.
        v_target_std: Its standard deviation between episodes.
        v_delta: `v_target - v_behavior`.
        ci_low: The lower end of a 95% confidence interval of `v_target`. It is `None` for one episode, for the direct
            method, or where a note says why an interval could not be trusted.
        ci_high: The upper end of that interval.
        effective_sample_size: How many of the policy's own episodes would tell as much; `None` for the direct method.
    """

    v_behavior: float
    v_behavior_std: float
    v_target: float
    v_target_std: float
    v_delta: float
    ci_low: float | None
    ci_high: float | None
    effective_sample_size: float | None

    @staticmethod
    def of(
        behaviour: np.ndarray,
        target: np.ndarray,
        weights: np.ndarray,
        effective_size: float | None,
        influences: np.ndarray | None = None,
    ) -> "Estimate":
        """From each episode's values, with `weights` of mean 1. A weighted ratio brings its own `influences`."""
        behaviour_mean, behaviour_std = _weighted_moments(behaviour, weights)
        mean, std = _weighted_moments(target, weights)
        low = high = None
        if (episodes := len(target)) > 1:
            influences = weights * (target - mean) if influences is None else influences
            margin = t_quantile(CONFIDENCE, episodes - 1) * (influences.std(ddof=1) / math.sqrt(episodes))
            low, high = mean - margin, mean + margin
        return Estimate(behaviour_mean, behaviour_std, mean, std, mean - behaviour_mean, low, high, effective_size)


def _weighted_moments(values: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    mean = values[0] + np.mean(weights * (values - values[0]))  # exact where all are equal
    return float(mean), float(np.sqrt(np.mean(weights * (values - mean) ** 2)))


@dataclass(frozen=True)
class Estimates(Mapping[str, Estimate]):
    """The estimates by method, as a mapping.

    Attributes:
        methods: The `Estimate` of each method.
        episodes: The number of whole episodes that they are made from.
        steps: The number of steps in those episodes.
        gamma: The discount.
        notes: What makes the estimates less trustworthy, and why any method is missing.
    """

    methods: dict[str, Estimate]
    episodes: int
    steps: int
    gamma: float
    notes: list[str]

    def __getitem__(self, method: str) -> Estimate:
        return self.methods[method]

    def __iter__(self) -> Iterator[str]:
        return iter(self.methods)

    def __len__(self) -> int:
        return len(self.methods)

    def as_dict(self) -> dict[str, Any]:
        """Plain data for JSON, with each method at the top. A number that overflowed is `None`."""
        methods = {
            method: {key: x if x is not None and math.isfinite(x) else None for key, x in asdict(estimate).items()}
            for method, estimate in self.methods.items()
        }
        return methods | {"episodes": self.episodes, "steps": self.steps, "gamma": self.gamma, "notes": self.notes}


def estimate(
    policy: Player,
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
        policy: The target policy, "random", or a function of the logged observation, as for `evaluate`. Neither
            a policy nor any random stream changes.
        path: The data, as for `read_episodes`.
        methods: Some of importance_sampling, weighted_importance_sampling, direct_method and doubly_robust. `None`
            means all that the data allows: without behaviour probabilities, only the direct method.
        gamma: The discount; by default the policy's, or 0.99.
        greedy: Estimate the policy that always takes its likeliest action, as `evaluate` plays it by default.
        agent: In multi-agent data, the agent whose place the policy takes. The others play as they were recorded.
        fit_updates: The gradient updates of each of the two fitted Q-functions.
        seed: The seed of those fits.
        schema: As for `read_episodes`.
        reading: Any other arguments of `read_episodes`.
    """
    refuse_unknown_keywords("estimate", reading, Recording)
    policy = as_policy(policy)
    # Columns and categories must be in the order that the policy was trained with.
    readings = [member.reading for member in policy.modules() if isinstance(member, Policy) and member.reading]
    aligned = reduce(align_schema, (saved["schema"] for saved in readings), schema)
    read = Recording(path, aligned, needs_probabilities=True, **reading).read()
    episodes, agent = _episodes_of_agent(read.groups, agent)
    policy = _policy_of_agent(policy, agent, episodes)
    policy, space_notes = fitted_to(policy, read.origin, episodes)
    policy.require_spaces()
    units = recorded_units(read.origin, [(policy, episodes)])
    result = estimate_on(policy, episodes, units, methods, gamma, greedy, fit_updates, seed, read.origin, agent)
    # The estimators value an episode up to its end, so it does not matter which kind of end that is.
    notes = [note for note in read.origin.notes if note != read.origin.open_question]
    if aligned is not schema:
        notes.append(SCHEMA_REORDERED)
    return replace(result, notes=notes + space_notes + result.notes)


def _episodes_of_agent(groups: Mapping[str, Episodes], agent: str | None) -> tuple[Episodes, str | None]:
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


def _policy_of_agent(policy: Policy, agent: str | None, episodes: Episodes) -> Policy:
    """The member of a `MultiAgent` that plays the agent, or else the one whose name the recording has."""
    if not isinstance(policy, MultiAgent):
        return policy
    if agent is None:
        return policy.only_policy()
    try:
        return policy.policy_of(agent)
    except ConfigError:
        name = None if episodes.module_ids is None else str(episodes.module_ids[0])
        if name not in policy.policies:
            raise ConfigError(
                f"Which policy takes the place of {agent}? Name it with --policy, or only_policy()."
            ) from None
        return policy.only_policy(name)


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
    origin: Origin | None = None,
    agent: str | None = None,
) -> Estimates:
    """`estimate`, for one `agent`'s episodes, with continuous actions in these `units`. A function needs `origin`."""
    policy.require_spaces()
    if policy.samples_by_itself or policy.limited_by == "tree" or policy.action_tree or policy.team_agents:
        raise ConfigError("A policy with action trees, its own sampler or a team's ids cannot be estimated.")
    gamma, asked = number("gamma", policy.gamma if gamma is None else gamma, 0, 1), checked_methods(methods)
    fit_updates = count("fit_updates", fit_updates)
    whole, weights, unseen_share = whole_episodes(episodes)
    notes: list[str] = []
    doubts: list[str] = []  # reasons to give no interval for the methods that use probabilities

    with torch.random.fork_rng(devices=[]), policy.lock, policy.acting(), np.errstate(over="ignore", invalid="ignore"):
        torch.default_generator.manual_seed(count("seed", seed, 0))
        rows, answers = _network_rows(policy, whole, units), None
        if policy.scripted_by is not None:
            assert origin is not None
            answers = rule_actions(policy, origin, whole, rows.get(MASK), agent)
        target = TargetPolicy(policy, rows, flag("greedy", greedy) and not policy.always_explores, answers)
        log_ratios = None
        if reason := _no_ratios_reason(target, whole):
            if impossible := [name for name in asked or () if name != "direct_method"]:
                raise DataError(f"{impossible[0]} cannot be used. {reason}")
            notes.append(reason)
        else:
            log_ratios, doubts = _log_ratios(policy, target, whole, units)
        chosen = asked or (["direct_method"] if log_ratios is None else METHODS)
        found = _run_estimators(target, whole, weights, log_ratios, chosen, gamma, fit_updates)

    if log_ratios is not None:
        size = found["importance_sampling"].effective_sample_size
        if size is not None and size < min(_MIN_EFFECTIVE_EPISODES, len(whole) / 2):
            doubts.append(
                f"The effective sample size is {size:.3g} of {len(whole):,} episodes: the policy seldom acts as the "
                "recorded one did."
            )
    if set(chosen) != {"direct_method"}:
        notes += [
            f"{doubt} The estimates that use probabilities are unreliable, and have no interval." for doubt in doubts
        ]
    if len(whole) < len(episodes):
        notes.append(
            f"Left out {len(episodes) - len(whole):,} of {len(episodes):,} runs of steps, which lack their episode's "
            "start or its end. The whole episodes are weighted by how often one of their length is cut."
        )
    if bias := _bias_from_cuts(len(whole), len(np.unique(episodes.eps_ids)), unseen_share):
        notes.append(f"There are no intervals: {bias}.")
    # The direct method's error is mostly that of the fit, which the spread between episodes does not show.
    without_interval = METHODS if doubts or bias else ("direct_method",)
    results = {
        name: replace(found[name], ci_low=None, ci_high=None) if name in without_interval else found[name]
        for name in METHODS
        if name in chosen
    }
    return Estimates(results, len(whole), whole.steps, gamma, notes)


def whole_episodes(episodes: Episodes) -> tuple[Episodes, np.ndarray, float]:
    """The episodes that have a start and an end, their weights, and the share of all episodes that outlast them.

    The weights have a mean of 1, and let the whole episodes stand for those that were cut too.
    """
    if not episodes.has_rewards:
        raise DataError("An estimate needs rewards, but the data has none. If a column holds them, give a schema.")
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


def _bias_from_cuts(whole: int, recorded: int, unseen_share: float) -> str | None:
    """Why the episodes that are left out may bias an estimate by more than its standard error, if they may."""
    # The weights suppose that cuts fall at random. If they do not, the error is about as large as their share.
    if (cut_share := 1 - whole / recorded) > whole**-0.5:
        return f"{cut_share:.0%} of the episodes are cut, and may be unlike the others"
    if _UNSEEN_DEVIATIONS * unseen_share > whole**-0.5:
        return f"about {unseen_share:.0%} of the episodes outlast all that are valued"
    return None


def _network_rows(policy: Policy, episodes: Episodes, units: str) -> Batch:
    """Each step as the policy's networks take it, with the recurrent state that it would have had."""
    table = StepTable(policy, encoded(policy, episodes, units))
    if policy.memory is not None:
        table.remember(policy, limit=episodes.steps)
    return Batch({name: column for name, column in table.rows(table.steps).items() if not name.startswith("new_")})


class TargetPolicy:
    """What a policy would have done at recorded steps. Make and use it within `policy.acting()`.

    Args:
        rows: The steps, as its networks take them.
        greedy: The policy always takes its most likely action. Otherwise it explores, as it does in training.
        answers: A function's action at each step, as `[row, column]`. They take the place of the greedy ones.
    """

    def __init__(self, policy: Policy, rows: Batch, greedy: bool, answers: np.ndarray | None = None) -> None:
        if policy.limited_by == "mask" and MASK not in rows:
            raise DataError(
                "The policy was trained with action masks, but the data has none. Add the column action_mask."
            )
        self.spec, self.rows, self.greedy = policy.acting_spec, rows, greedy or answers is not None
        self._answers = answers
        self._random: Random | None = None
        self.family: Any = self.spec.distribution

        def outputs(some: Batch) -> Tensor:
            obs, context = network_inputs(on_device(policy, some))
            return policy(obs, **context).float().cpu()

        inputs = in_passes(outputs, rows)
        if MASK in rows:
            inputs[:, : self.family.logits] = masked(inputs[:, : self.family.logits], rows[MASK])
        self._inputs = inputs.numpy()
        if not (self.greedy or policy.is_on_policy):
            self._explore(policy.exploration)

    def _explore(self, exploration: Exploration) -> None:
        kinds = EpsilonGreedy, SoftQ, GaussianNoise, Random
        self._random = exploration if isinstance(exploration, Random) else None
        needs_context = isinstance(exploration, EpsilonGreedy) and (exploration.per_env or exploration.repeat.value)
        if type(exploration) not in kinds or needs_context:
            raise ConfigError("This policy's exploration gives single steps no probability. Estimate it as greedy.")
        if isinstance(exploration, EpsilonGreedy) and exploration.epsilon.varies and exploration.epsilon.value == 1:
            raise ConfigError(
                "This policy's epsilon is still 1, so it would be valued as random play whatever it has learned. "
                "Estimate it as greedy, or give its exploration a fixed epsilon."
            )
        if self.family.squashes:  # the noise is added to the squashed mean
            self._inputs, self.family = self.family.around_mode(self._inputs), DiagGaussian(self.family.means)
        self._inputs = exploration.behaviour(self._inputs, {})

    def _draw(self, noise: np.ndarray | None) -> np.ndarray:
        if self._answers is not None:
            return self.spec.as_batch_actions(self._answers)
        actions = self.family.draw(self._inputs, noise)
        return actions if self._random is None else self._random.drawn(actions, self._inputs, {})

    def logp(self, flat_actions: np.ndarray) -> np.ndarray:
        """The log-probability of each row's action, given as `[row, column]`. Greedy ones must be discrete."""
        actions, rows = self.spec.as_batch_actions(flat_actions), len(flat_actions)
        if self.greedy:
            is_same = self._draw(None).reshape(rows, -1) == actions.reshape(rows, -1)
            return np.where(is_same.all(1), 0, -np.inf)
        logp = self.family.score(self._inputs, actions, None).astype(np.float64)
        if self._random is not None:
            logp += self._random.log_correction(actions)
        if self.family.squashes or self._random is not None:
            logp[(np.abs(flat_actions[:, np.array(self.spec.action_columns) == 0]) > 1).any(1)] = -np.inf
        return logp

    def choices(self) -> tuple[Tensor, Tensor]:
        """`[row, choice, column]` actions, clipped as an environment gets them, and the probability of each."""
        spec, rows = self.spec, len(self._inputs)
        if spec.action_codec.kind == "category" and not self.greedy:
            every = torch.arange(self.family.logits, dtype=torch.float32).expand(rows, -1).unsqueeze(-1)
            return every, torch.from_numpy(self._inputs).softmax(-1)
        noises = [None] if self.greedy else self.family.noise((_DRAWS, rows), None)
        drawn = [spec.encode_actions(spec.decode_actions(self._draw(noise))) for noise in noises]
        return torch.from_numpy(np.stack(drawn, 1)), torch.full((rows, len(drawn)), 1 / len(drawn))


def _no_ratios_reason(target: TargetPolicy, episodes: Episodes) -> str | None:
    """Why the two policies' probabilities cannot be compared, if they cannot."""
    if "action_logp" not in episodes.columns:
        return (
            "The data has no behaviour probabilities (action_logp or action_prob), so only the direct method applies."
        )
    if missing := int(np.isnan(episodes.columns["action_logp"]).sum()):
        return f"The behaviour's probability is missing in {missing:,} steps, so only the direct method applies."
    if target.greedy and target.family.means:
        _behaviour_logp(target, episodes)  # impossible values are reported all the same
        return "A greedy policy with continuous actions has no density, so only the direct method applies."
    return None


def _behaviour_logp(target: TargetPolicy, episodes: Episodes) -> np.ndarray:
    logp = np.asarray(episodes.columns["action_logp"], np.float64).reshape(episodes.steps, -1).sum(1)
    is_impossible = ~np.isfinite(logp)
    if all(target.spec.action_columns):  # only a density may be above 1
        is_impossible |= logp > _ROUNDING
    if is_impossible.any():
        row = int(is_impossible.argmax())
        raise DataError(
            f"The behaviour's probability at {place_of(episodes, row)} is {np.exp(logp[row]):.6g}, which an "
            "action that was taken cannot have. Check that action_logp holds logarithms, and action_prob does not."
        )
    return logp


def _log_ratios(policy: Policy, target: TargetPolicy, episodes: Episodes, units: str) -> tuple[np.ndarray, list[str]]:
    """`log(target / behaviour)` for each recorded action, and any reasons to doubt these ratios."""
    behaviour, doubts = _behaviour_logp(target, episodes), []
    codec, is_continuous = target.spec.action_codec, np.array(target.spec.action_columns) == 0
    if "policy_actions" in episodes.columns and is_continuous.any():  # our recordings keep the draw before clipping
        actions = np.asarray(episodes.columns["policy_actions"], np.float32).reshape(episodes.steps, -1)
    else:
        actions = drawn_actions(policy, episodes, units)
        if units == "environment" and is_continuous.any():
            behaviour = behaviour + _log_radius(codec)  # the density in the policy's units
            if codec.bounded and (at_bound := (np.abs(actions[:, is_continuous]) >= 1).any(1).mean()):
                doubts.append(
                    f"{at_bound:.1%} of the actions are at a bound. If they were clipped to it, their densities say "
                    "little about how likely they were."
                )
    log_ratios = target.logp(actions) - behaviour
    log_ratios[np.abs(log_ratios) < _ROUNDING] = 0
    ratios = np.exp(log_ratios)
    if abs(ratios.mean() - 1) > 0.02 + 4 * ratios.std() / np.sqrt(len(ratios)) and len(ratios) >= 100:
        doubts.append(
            f"The probability ratios average {ratios.mean():.3g}, where 1 is expected. Either the policy takes actions "
            "that the recorded one never would, or the recorded probabilities or action_units are wrong."
        )
    return log_ratios, doubts


def _log_radius(codec: Any) -> float:
    """The log of the volume by which the environment's units stretch the policy's."""
    if codec.kind == "nested":
        return sum(map(_log_radius, codec.children.values()))
    return 0.0 if any(codec.columns) else float(np.log(codec.radius[codec.radius > 0]).sum())


def _run_estimators(
    target: TargetPolicy,
    episodes: Episodes,
    weights: np.ndarray,
    log_ratios: np.ndarray | None,
    methods: Sequence[str],
    gamma: float,
    fit_updates: int,
) -> dict[str, Estimate]:
    """The estimates of these `methods`, and of any others that come at little cost."""
    rewards, offsets = np.asarray(episodes.columns["rewards"], np.float64), episodes.offsets
    returns, found = estimators.discounted_returns(rewards, offsets, gamma), {}
    if "direct_method" in methods or "doubly_robust" in methods:
        with on_this_rank():
            steps = RecordedSteps.of(target.spec, target.rows, *target.choices(), rewards, log_ratios, offsets)
            q, values = cross_fitted_values(target.spec, steps, weights, gamma, fit_updates)
        found["direct_method"] = Estimate.of(returns, values[offsets[:-1]], weights, None)
    if log_ratios is None:
        return found
    weighted_ratios = log_ratios.copy()
    weighted_ratios[offsets[:-1]] += np.log(weights)
    size = estimators.effective_sample_size(weighted_ratios, offsets)
    plain = estimators.importance_sampling(rewards, log_ratios, offsets, gamma)
    found["importance_sampling"] = Estimate.of(returns, plain, weights, size)
    weighted, influences = estimators.weighted_importance_sampling(rewards, weighted_ratios, offsets, gamma)
    found["weighted_importance_sampling"] = Estimate.of(returns, weighted / weights, weights, size, influences)
    if "doubly_robust" in methods:
        robust = estimators.doubly_robust(rewards, log_ratios, q, values, offsets, gamma)
        found["doubly_robust"] = Estimate.of(returns, robust, weights, size)
    return found
