"""Which keys of an observation the actor sees, and which the critic sees."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from gymnasium import spaces

from rlpolicy.errors import ConfigError
from rlpolicy.spaces.agents import listed
from rlpolicy.spaces.choose import codec_for, leaves_of, narrowed

Keys = list[str] | None
"""Keys of a `Dict`, where `a.b` reaches inside. `None` is the whole observation, or as an option, the default."""

# The names that Isaac Lab, mjlab, MuJoCo Playground and rsl_rl give to groups of observations.
_ACTOR_GROUPS = ("actor", "policy")
_CRITIC_GROUPS = ("critic", "privileged_state")  # each is complete in itself
_PRIVILEGED_GROUPS = (*_CRITIC_GROUPS, "critic_obs", "privileged", "privileged_obs")
_DOUBTFUL_WORDS = {"critic", "priv", "privileged", "teacher"}  # a key such as `teacher_id` may or may not be privileged


class View(NamedTuple):
    """The part of an observation that one network sees, with the codec of that part."""

    keys: Keys
    codec: Any

    @property
    def paths(self) -> list[str]:
        """Its fields."""
        return [leaf.path for leaf in leaves_of(self.codec)]

    def __str__(self) -> str:
        return "the whole observation" if self.keys is None else listed(self.keys)


def checked_keys(option: str, keys: Any) -> Keys:
    """The value of `actor_keys` or `critic_keys`."""
    if keys is not None and not (isinstance(keys, list | tuple) and keys and all(isinstance(k, str) for k in keys)):
        raise ConfigError(f"{option} must be a list of keys such as [policy], but it is {keys!r}.")
    return None if keys is None else list(keys)


def view_of(codec: Any, keys: Keys, option: str) -> View:
    """The view of these keys. `option` is where they came from."""
    if keys is None:
        return View(None, codec)
    try:
        space = narrowed(codec.space, keys, None)
    except ConfigError as error:
        raise ConfigError(f"{option} is {keys}. {str(error).replace('observation_keys', 'It')}") from None
    images = [leaf.path for leaf in leaves_of(codec) if leaf.kind == "image"]
    view, whole = View(keys, codec_for(space, "obs", images)), View(None, codec)
    return whole if view.paths == whole.paths else view


def _groups(space: spaces.Space[Any]) -> list[Any]:
    return list(space.spaces) if isinstance(space, spaces.Dict) else []


def _is_doubtful(name: Any) -> bool:
    """Whether a word of a name suggests privileged data, however its words are joined."""
    return any(word.lower() in _DOUBTFUL_WORDS for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", str(name)))


def default_actor_keys(space: spaces.Space[Any]) -> Keys:
    """The group that is named for the actor, or else all whose names do not suggest privileged data."""
    groups = _groups(space)
    named = [key for key in _ACTOR_GROUPS if key in groups]
    return named or [key for key in groups if not _is_doubtful(key)] or None


def default_critic_keys(space: spaces.Space[Any]) -> Keys:
    """The group that is named for the critic, or else everything."""
    return [key for key in _CRITIC_GROUPS if key in _groups(space)] or None


def doubt_about(space: spaces.Space[Any], actor: View, critic_keys: Keys) -> str | None:
    """What to ask the user, unless the names of the groups settle that `actor`, the default, is the right view."""
    groups, seen = _groups(space), _groups(actor.codec.space)
    fields = [path.removeprefix("obs.") for path in actor.paths]
    if unclear := [key for key in groups if key not in seen and key not in _PRIVILEGED_GROUPS]:
        reason = f"Beside {actor}, the observation has {listed(unclear)}, which may be privileged."
    elif len(fields) > 1 and set(seen).isdisjoint(_ACTOR_GROUPS) and (inner := list(filter(_is_doubtful, fields))):
        reason = f"The actor would see {listed(inner)}, which may be privileged."
    elif critic_keys is not None and actor.keys is None:
        reason = "critic_keys is set, but the actor would still see the whole observation."
    else:
        return None
    return f"{reason} List what the actor may see in actor_keys (--model.actor_keys), from: {listed(groups)}."


def holds(codec: Any, raw: Any) -> bool:
    """Whether a raw observation, or a batch or a list of them, has every key of a codec."""
    if not isinstance(codec.space, spaces.Dict):
        return True
    if isinstance(raw, Sequence):
        return all(holds(codec, member) for member in raw)
    return hasattr(raw, "keys") and all(key in raw and holds(part, raw[key]) for key, part in codec.children.items())


def picked(space: spaces.Space[Any], obs: Any) -> Any:
    """Observations with only the keys of `space`."""
    if not isinstance(space, spaces.Dict):
        return obs
    return {key: picked(part, obs[key]) for key, part in space.spaces.items()}


def overlaid(obs: Any, part: Any) -> Any:
    """Observations in which `part` has replaced some keys."""
    if not isinstance(obs, dict):
        return part
    return {key: overlaid(value, part[key]) if key in part else value for key, value in obs.items()}
