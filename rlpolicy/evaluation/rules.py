"""Random play and a user's function on recorded steps, where there is no environment to give them spaces."""

import numpy as np
from torch import Tensor

from rlpolicy.collect.observer import copy_raw
from rlpolicy.data.offline.encoding import labels_of, logged_observations, place_of, recorded_units
from rlpolicy.data.offline.spaces import first_known
from rlpolicy.errors import ConfigError, EnvError
from rlpolicy.formats.episodes import Episodes, Origin, take
from rlpolicy.formats.reading import Ranges
from rlpolicy.multiagent.opponents import Opponent
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.script import Script, ScriptInput
from rlpolicy.spaces.labels import numbered


def fitted_to(policy: Policy, origin: Origin, episodes: Episodes) -> tuple[Policy, list[str]]:
    """A player that has no spaces yet, with those of the data; and notes on them. Any other passes through."""
    if not isinstance(policy, Opponent) or policy.observation_space is not None:
        return policy, []
    declared = origin.spaces_of("" if episodes.agent_ids is None else str(episodes.agent_ids[0]))
    units = origin.action_units if declared[1] is not None else recorded_units(origin, [(None, episodes)])
    observations, actions = first_known(declared, Ranges.of(episodes).spaces(units, origin.categories))
    assert observations is not None
    assert actions is not None
    player = policy.blank_copy()
    player.set_spaces(observations, actions)
    is_guess = player.always_explores and declared[1] is None
    return player, [f"Random play chooses within {actions}, which is inferred from the data."] if is_guess else []


def rule_actions(
    policy: Policy, origin: Origin, episodes: Episodes, masks: Tensor | None, agent: str | None
) -> np.ndarray:
    """What a scripted player does at each step, in its own units, as `[row, column]`.

    One answer for each step serves a function that draws at random too: that it equals the recorded action is an
    unbiased estimate of that action's probability.
    """
    assert policy.scripted_by is not None
    script, spec, obs = Script(policy.scripted_by), policy.acting_spec, logged_observations(policy, origin, episodes)
    labels, flat = labels_of(policy, origin, episodes), np.zeros((episodes.steps, len(spec.action_columns)), np.float32)
    for row in range(episodes.steps):
        mask = None if masks is None else masks[row].numpy().copy()
        action, _ = script.decide(ScriptInput(copy_raw(take(obs, row)), {}, mask, agent, None), None)
        try:
            action = numbered(spec.action_codec, action, labels, is_batch=False)
            flat[row] = spec.checked_actions([action], normalized=False)
            is_inside = np.allclose(spec.encode_actions(spec.decode_actions(flat[[row]])), flat[row], atol=1e-5)
        except (ConfigError, EnvError):
            is_inside = False
        if not is_inside:
            known = labels.get("actions", [None])[0] if spec.action_codec.kind == "category" else None
            raise ConfigError(
                f"At {place_of(episodes, row)}, the function gave {action!r:.80}, but the data tells only of the "
                f"actions {known or policy.action_space!r:.200}. Keep it to those."
            )
    return flat
