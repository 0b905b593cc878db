"""Recorded values in a policy's units."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np
from gymnasium import spaces

from rlpolicy.batch import CONTEXT, MASK
from rlpolicy.errors import DataError, EnvError, NonFiniteError
from rlpolicy.formats.episodes import Episodes, Origin, Tree, layout, leaves, map_tree
from rlpolicy.formats.reading import infer_action_units
from rlpolicy.policy.policy import Policy
from rlpolicy.spaces.labels import Labels, as_labels

# A file's column of one of these names would be taken for the batch's own, so it gets the prefix `recorded_`.
_RESERVED = {
    *CONTEXT,
    *("valid", "kind", "resets", "noise", "discounts", "weights", "errors", "ahead", "burn_in", "new_rows"),
    *("policies", "advantages", "value_targets", "terminateds", "truncateds"),
}


def _leaves(codec: Any) -> list[Any]:
    return [leaf for child in codec.children.values() for leaf in _leaves(child)] if codec.kind == "nested" else [codec]


def _nested_like(codec: Any, parts: list[np.ndarray]) -> Tree:
    if codec.kind != "nested":
        return parts.pop(0)
    return codec.build([_nested_like(child, parts) for child in codec.children.values()])


def _from_one_hot(codec: Any, flat: np.ndarray) -> np.ndarray:
    pieces = np.split(flat, np.cumsum(codec.columns)[:-1], 1)
    if not all(((piece == 1).sum(1) == 1).all() and np.count_nonzero(piece) == len(piece) for piece in pieces):
        raise DataError(f"The recorded {codec.path} has the width of a one-hot {codec.space}, but is not one-hot.")
    return np.stack([piece.argmax(1) for piece in pieces], 1).reshape(len(flat), *codec.shape) + codec.start


def _same_axes(codec: Any, values: np.ndarray) -> bool:
    """Whether reshaping is sound. It is not from an image with channels first to one with channels last."""
    own, recorded = ([size for size in shape if size > 1] for shape in (codec.shape, values.shape[1:]))
    return own == recorded or min(len(own), len(recorded)) <= 1


def _entities(codec: Any, padded: Any) -> Any:
    """Each row's entities, as an environment would give them. A recording pads them, to a length of its own."""
    if not isinstance(padded, dict) or set(padded) != {"items", "mask"}:
        raise DataError(f"The recorded {codec.path} is no padded Sequence: it needs the parts items and mask.")
    return [_unpadded(codec, map_tree(itemgetter(row), padded)) for row in range(len(padded["mask"]))]


def _unpadded(codec: Any, value: Any) -> Any:
    """One recorded value, without the padding of the sequences in it."""
    if codec.kind == "sequence":
        return [_unpadded(codec.item, map_tree(itemgetter(i), value["items"])) for i in np.flatnonzero(value["mask"])]
    if codec.kind == "nested":
        return codec.build([_unpadded(child, codec.part(value, key)) for key, child in codec.children.items()])
    return value


def _unflattened(codec: Any, values: Tree) -> Tree:
    """`values` in the layout of the codec's space. They may be stored flattened, with categories one-hot or not."""
    if codec.kind == "sequence":
        return _entities(codec, values)
    if isinstance(values, dict | tuple) and codec.kind == "nested":
        parts = {str(key): part for key, part in (values.items() if isinstance(values, dict) else enumerate(values))}
        if missing := [key for key in codec.children if str(key) not in parts]:
            raise DataError(f"The recorded {codec.path} has no part {missing[0]!r}, only: {', '.join(parts)}.")
        return codec.build([_unflattened(child, parts[str(key)]) for key, child in codec.children.items()])
    leaves = _leaves(codec)
    if isinstance(values, np.ndarray) and all(leaf.kind != "sequence" and _same_axes(leaf, values) for leaf in leaves):
        flat = values.reshape(len(values), math.prod(values.shape[1:]))
        for one_hot in (False, True):
            hot = [one_hot and leaf.kind in ("category", "categories") for leaf in leaves]
            widths = [
                sum(leaf.columns) if is_hot else len(leaf.columns) for leaf, is_hot in zip(leaves, hot, strict=True)
            ]
            if sum(widths) == flat.shape[1]:
                pieces = zip(leaves, hot, np.split(flat, np.cumsum(widths)[:-1], 1), strict=True)
                shaped = [_from_one_hot(c, x) if is_hot else x.reshape(len(x), *c.shape) for c, is_hot, x in pieces]
                return _nested_like(codec, shaped)
    found = map_tree(lambda leaf: list(leaf.shape[1:]), values)
    raise DataError(
        f"The recorded {codec.path} has the shape {found}, which does not fit {codec.space}. "
        "Check the environment or the spaces that you gave, and the schema."
    )


def labels_of(policy: Policy, origin: Origin, episodes: Episodes) -> Labels:
    """The schema's categories, by the field of the policy's spaces that each column of these episodes goes into."""
    found = {}
    for name, codec in (("obs", policy.observation_codec), ("actions", policy.action_codec)):
        if (row := origin.categories.get((name, layout(episodes.columns[name])))) is None:
            continue
        with suppress(DataError):  # they are stored one-hot, or are entities
            parts = [part for _, part in leaves(_unflattened(codec, row))]
            for leaf, part in zip(_leaves(codec), parts, strict=True):
                columns = part.ravel().tolist()
                # An action without a label could not be returned as text.
                sizes = zip(columns, leaf.columns, strict=True)
                if any(columns) and (name == "obs" or all(0 < size <= len(own) for own, size in sizes if own)):
                    found[leaf.path] = columns
    return found


def logged_observations(policy: Policy, origin: Origin, episodes: Episodes) -> Tree:
    """The observations as a user's function expects them: with the log's own text, or else as members of the space."""
    obs = episodes.columns["obs"]
    row = origin.categories.get(("obs", layout(obs)))
    if row is None or not any(any(part.ravel()) for _, part in leaves(row)):
        return _unflattened(policy.observation_codec, obs)
    return map_tree(lambda values, labels: as_labels(values, labels.ravel().tolist()), obs, row)


def place_of(episodes: Episodes, row: int) -> str:
    """A row of the columns, for a message."""
    index = int(np.searchsorted(episodes.offsets, row, "right")) - 1
    step = row - episodes.offsets[index] + episodes.starts[index]
    return f"step {step:,} of episode {str(episodes.eps_ids[index])!r:.80}"


def _observations(policy: Policy, values: Tree) -> Tree:
    codec = policy.observation_codec
    values = _unflattened(codec, values)
    try:
        with np.errstate(over="ignore"):
            return policy.preprocessor.encode(values, codec.length(values), observe=True)
    except (EnvError, NonFiniteError) as error:
        raise DataError(f"In the recorded data, {str(error).replace('of environment', 'of row')}.") from None


def _flat_actions(codec: Any, values: Tree, units: str) -> np.ndarray:
    if codec.kind == "nested":
        return np.concatenate([_flat_actions(child, values[key], units) for key, child in codec.children.items()], 1)
    if units == "policy" and isinstance(codec.space, spaces.Box) and not codec.whole:
        return values.reshape(len(values), -1).astype(np.float32)
    return codec.encode_actions(values)


def recorded_units(origin: Origin, learners: Iterable[tuple[Policy | None, Episodes]]) -> str:
    """The units of the actions that these policies learn from. `None` stands for one whose space is inferred."""
    found = set()
    for policy, episodes in learners:
        if len(episodes) and (policy is None or not all(policy.action_columns)):
            actions, space = episodes.columns["actions"], None
            if policy is not None:
                actions, space = _unflattened(policy.action_codec, actions), policy.action_space
            found.add(infer_action_units(actions, space, origin, "action_dist_inputs" in episodes.columns))
    if len(found) > 1:
        raise DataError("Some agents' actions look like the policy's units, and some do not. Set action_units.")
    return found.pop() if found else origin.action_units


def drawn_actions(policy: Policy, episodes: Episodes, units: str) -> np.ndarray:
    """The actions in the policy's units, as `[row, column]`. Continuous ones may lie past their bounds."""
    codec, values = policy.action_codec, episodes.columns["actions"]
    if policy.actions_per_step > 1 and len(policy.action_columns) > len(codec.columns):
        values = values.reshape(-1, len(codec.columns))
    flat = _flat_actions(codec, _unflattened(codec, values), units).reshape(episodes.steps, -1)
    if not (fits := policy.acting_spec.are_possible(flat)).all():
        row = int(fits.argmin())
        action = map_tree(lambda leaf: leaf[row].tolist(), episodes.columns["actions"])
        raise DataError(f"The action at {place_of(episodes, row)} is {action}, outside {policy.action_space}.")
    return flat


def flat_masks(raw: Tree) -> np.ndarray:
    """Recorded masks, which may have a part for each action, as `[row, entry]` booleans."""
    if isinstance(raw, dict):
        raw = tuple(raw[key] for key in sorted(raw))
    parts = raw if isinstance(raw, tuple) else [raw]
    return np.concatenate([part.reshape(len(part), -1) for part in parts], 1) > 0


def _masks(policy: Policy, episodes: Episodes, actions: np.ndarray) -> np.ndarray | None:
    raw, sizes = episodes.columns.get(MASK, policy.masks.find(episodes.columns["obs"])), np.array(policy.action_columns)
    if raw is None or not sizes.any():
        return None
    masks = flat_masks(raw)
    if masks.shape[1] != sizes.sum():
        raise DataError(
            f"The recorded masks have {masks.shape[1]} entries, but {policy.action_space} needs {sizes.sum()}."
        )
    places = (actions + (sizes.cumsum() - sizes))[:, sizes > 0].astype(np.int64)
    if not (allowed := np.take_along_axis(masks, places, 1).all(1)).all():
        raise DataError(
            f"The action at {place_of(episodes, int(allowed.argmin()))} is one that its own mask rules out. "
            "A mask must be that of its row's observation, with 1 for legal."
        )
    return masks


def encoded(policy: Policy, episodes: Episodes, units: str) -> Episodes:
    """`episodes` with the columns that the policy's own rollouts would have, and the files' other ones.

    Continuous actions are clipped to their bounds, as the environment got them.
    """
    flat = drawn_actions(policy, episodes, units)
    columns: dict[str, Any] = {}
    for name, column in episodes.columns.items():
        if isinstance(column, np.ndarray) and column.dtype.kind in "bif" and name not in ("obs", "actions", MASK):
            key = f"recorded_{name}" if name in _RESERVED or name.startswith("new_") else name
            with np.errstate(over="ignore"):
                columns[key] = column.astype(np.float32) if column.dtype.kind == "f" else column
    if episodes.has_rewards and not (finite := np.isfinite(columns["rewards"])).all():
        raise DataError(f"The reward at {place_of(episodes, int(finite.argmin()))} is too large for a float32.")
    columns["obs"] = _observations(policy, episodes.columns["obs"])
    spec = policy.acting_spec
    columns["actions"] = spec.as_batch_actions(spec.encode_actions(spec.decode_actions(flat)))
    known, final_obs = episodes.has_final_obs, map_tree(lambda leaf: leaf[episodes.offsets[1:] - 1], columns["obs"])
    if known.any():  # elsewhere the last step's stands in, and nothing learns from it
        finals = _observations(policy, map_tree(lambda leaf: leaf[known], episodes.final_obs))
        map_tree(lambda whole, part: whole.__setitem__(known, part), final_obs, finals)
    if (masks := _masks(policy, episodes, flat)) is not None:
        columns[MASK] = masks
    return replace(episodes, columns=columns, final_obs=final_obs)
