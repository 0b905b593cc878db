"""Playing whole episodes with a frozen policy or a baseline."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import chdir
from functools import partial
from typing import Any, TextIO

import torch
from lightning.pytorch.utilities.seed import isolate_rng

from rlpolicy.arguments import choice, count
from rlpolicy.envs.episode_metrics import EpisodeMetrics, MetricNames
from rlpolicy.envs.factory import EnvFactory, EnvSource
from rlpolicy.envs.games import AgentEnvs
from rlpolicy.envs.opening import VECTORIZATIONS, open_envs
from rlpolicy.envs.seeding import Stream, derive_seed
from rlpolicy.errors import ConfigError
from rlpolicy.evaluation.baselines import Player, as_policy, for_a_function, storable
from rlpolicy.evaluation.environment import check_wrappers, refuse_training_env, wrappers_for
from rlpolicy.evaluation.matches import play_matches
from rlpolicy.evaluation.plan import Plan
from rlpolicy.evaluation.result import Evaluation
from rlpolicy.evaluation.rounds import play_rounds
from rlpolicy.evaluation.scenarios import Scenario, Scenarios, planned
from rlpolicy.evaluation.trace import Trace
from rlpolicy.evaluation.tracks import Sink, tracker_for
from rlpolicy.multiagent.opponents import Opponent
from rlpolicy.multiagent.specs import member_from
from rlpolicy.policy.policy import Policy
from rlpolicy.spaces.choose import narrowed_like

MAX_EPISODE_STEPS = 100_000


def vectorization_like(training: Any) -> str:
    """How to evaluate a run with this `vectorization`. Only where it was insisted on may native be all that works."""
    return "native" if training == "native" else "sync"


def evaluate(
    policy: Player,
    env: EnvSource | EnvFactory,
    episodes: int | None = None,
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
    scenarios: Scenarios | None = None,
    trace: TextIO | None = None,
    in_place_of: Policy | None = None,
    sinks: Sequence[Sink] = (),
) -> Evaluation:
    """Play whole episodes, each from its own seed. Neither the policy nor any global random stream changes.

    Args:
        policy: A policy; "random", which obeys masks; or a function of the raw observation, whose parameters
            named `info`, `action_mask` and `agent` get those.
        env: As for `RolloutDataModule`, and so are `env_kwargs` and `vectorization`.
        episodes: How many. `None` means 10, or one for each scenario.
        seed: The same seed gives the same episodes.
        explore: Use the policy's exploration, instead of taking the most likely action.
        wrappers: `None` means those that the policy was trained behind, and `[]` means none.
        max_episode_steps: An episode is cut off here, and counted in `capped`.
        watch: Called with the episode's number and the environments, after the reset and after every step.
        opponent: In a multi-agent environment, the policy takes each agent's place in turn, and this plays the
            others: "random", a policy, a function of the observation, or any other member of a `MultiAgent`.
        episode_metrics: As for `RolloutDataModule`.
        scenarios: The episodes to play: each a seed, or a mapping with any of `seed`, `options` and `name`.
        trace: A stream, such as `sys.stdout`, that gets a line for each decision.
        in_place_of: Against an `opponent`, take only the places that this other policy would.
        sinks: Each is given every episode's steps.
    """
    episodes_to_play, cap = planned(scenarios, episodes, seed), count("max_episode_steps", max_episode_steps)
    policy, shared_seed = as_policy(policy), derive_seed(int(seed), Stream.EVALUATION)
    if not isinstance(policy, Opponent):
        policy.require_spaces()
    for player in policy.modules() if explore else ():
        if isinstance(player, Policy):
            player.move_exploration()
    is_recorded, infers_wrappers = bool(sinks), wrappers is None and not isinstance(env, EnvFactory)
    sinks = [*sinks, *([] if trace is None else [Trace(trace, episodes_to_play)])]
    here = chdir(os.getcwd())  # an environment may leave the current folder
    with here, isolate_rng(include_cuda=policy.device.type == "cuda"), policy.lock, policy.acting():
        Scenario(int(seed)).begin()  # an environment may draw as it is built
        opponent = None if opponent is None else member_from("opponent", opponent)
        if infers_wrappers:
            wrappers = wrappers_for(policy, EnvFactory(env, env_kwargs, None))  # type: ignore[arg-type]
        recipe = env if isinstance(env, EnvFactory) else EnvFactory(env, env_kwargs, wrappers)
        if policy.scripted_by is not None:
            recipe = for_a_function(recipe, is_recorded)
        narrow = storable if isinstance(policy, Opponent) else partial(narrowed_like, model=policy.observation_space)
        how = choice("vectorization", vectorization, VECTORIZATIONS)
        envs = open_envs(recipe, None, 1, vectorization_like(how), narrow)  # one environment gains nothing in a worker
        refuse_training_env(envs.built(), getattr(policy._trainer, "datamodule", None))
        try:
            if infers_wrappers:
                check_wrappers(policy, recipe, envs)
                if isinstance(opponent, Policy):
                    check_wrappers(opponent, recipe, envs, "opponent")
            plan = Plan(
                scenarios=episodes_to_play,
                one_by_one=scenarios is not None,
                explore=explore,
                cap=cap,
                metrics=EpisodeMetrics(episode_metrics, envs.count),
                generator=torch.Generator().manual_seed(shared_seed),
                watch=watch or (lambda *_: None),
                tracker=tracker_for(envs, sinks) if sinks else None,
            )
            if isinstance(envs, AgentEnvs):
                return play_matches(policy, opponent, envs, plan, policy if in_place_of is None else in_place_of)
            if opponent is not None:
                raise ConfigError(f"An opponent needs a multi-agent environment, which {recipe.name} is not.")
            return play_rounds(policy, envs, plan)
        finally:
            if not recipe.is_instance:
                envs.close()
