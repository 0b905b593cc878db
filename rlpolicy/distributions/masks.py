"""Finding and checking the action masks that environments give. Every route looks them up with `find_mask`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, Literal, TypeAlias

import numpy as np
from gymnasium.spaces import Discrete

from rlpolicy.errors import MaskError, MaskOptionError
from rlpolicy.spaces.base import Codec

MASK_KEY = "action_mask"
TREE_KEY = "valid_action_tree"
MASK_METHOD = "action_masks"

MASK_NAMES = (
    *(MASK_KEY, MASK_METHOD, "actions_mask", "get_action_mask", "get_action_masks"),
    *("legal_action_mask", "legal_actions_mask", "valid_action_mask", "valid_actions_mask"),
)
"""Names that can only mean a mask with 1 for legal."""

DOUBTFUL_ATTRIBUTES = tuple(
    f"{get}{kind}_{what}"
    for get in ("", "get_")
    for kind in ("legal", "valid", "avail", "available")
    for what in ("actions", "moves")
)
"""Names that may mean the legal actions, or a table of what each action does."""

_DOUBTFUL_KEY = re.compile(r"mask|(legal|valid|avail(able)?|allowed|possible|feasible)_?(action|move)s", re.IGNORECASE)

MaskKey: TypeAlias = str | Literal[False] | None
"""A policy's `mask_key`."""


def find_mask(keys: Sequence[str], obs: Any, info: Any) -> tuple[str, str, Any] | None:
    """Look for a mask under each key in turn, first in the observation and then in the info.

    Returns:
        The place (`"obs"` or `"info"`), the key and the raw mask; or `None` if there is no mask.
    """
    # Testing for `dict` first is much quicker, and this runs for every agent at every step.
    in_obs = type(obs) is dict or (type(obs) is not np.ndarray and isinstance(obs, Mapping))
    in_info = type(info) is dict or isinstance(info, Mapping)
    for key in keys:
        is_path = "." in key
        if in_obs and (is_path or key in obs) and (raw := value_at(obs, key)) is not None:
            return "obs", key, raw
        if in_info and (is_path or key in info) and (raw := value_at(info, key)) is not None:
            return "info", key, raw
    return None


class _EmptyMaskError(MaskError):
    pass


class MaskFinder:
    """The names under which the masks of one action space are looked for, and how they are read.

    Args:
        mask_key: The policy's option of that name.
        actions: The action space's codec.
        columns: The columns of a whole step's action, if they are not the codec's.

    Attributes:
        keys: The names to look under in an observation or an info, best first.
        attributes: The names to look under among an environment's attributes and methods.
        has_doubts: Whether to stop and ask about a name that only might mean a mask, such as `legal_moves`.
    """

    def __init__(self, mask_key: MaskKey, actions: Codec, columns: Sequence[int] | None = None) -> None:
        self.mask_key, self.columns = mask_key, actions.columns if columns is None else columns
        self.has_doubts = mask_key is None and any(self.columns)
        self.keys: tuple[str, ...] = (mask_key,) if mask_key else MASK_NAMES if self.has_doubts else (MASK_KEY,)
        self.attributes: tuple[str, ...] = self.keys if mask_key else (MASK_METHOD,)
        if self.has_doubts:
            self.attributes += tuple(name for name in MASK_NAMES if name != MASK_METHOD)
        space = actions.space
        self._first_action = int(space.start) if isinstance(space, Discrete) else None
        self._takes_lists = actions.kind == "category" and "mask" not in (mask_key or "mask").lower()

    def find(self, obs: Any, info: Any = None) -> Any:
        """The raw mask in an observation or its info; `None` if neither has one."""
        found = find_mask(self.keys, obs, info)
        return None if found is None else found[2]

    def checked(self, rows: Any, live: np.ndarray | None = None) -> np.ndarray:
        """As `checked_mask`. Under a `mask_key` such as `legal_moves`, a row may list the legal actions instead."""
        if self._takes_lists:
            rows = [self._as_flags(row) if live is None or live[i] else None for i, row in enumerate(rows)]
        return checked_mask(rows, self.columns, live)

    def last(self, raw: Any) -> np.ndarray | None:
        """The mask of an episode's last observation; `None` if it is missing or allows nothing, as it may there."""
        try:
            return None if raw is None else self.checked([raw])[0]
        except MaskError:
            return None

    def _as_flags(self, row: Any) -> Any:
        """A list of legal actions as a mask; anything else as it is. Unlike a mask, such a list has no repeats."""
        values, size = np.asarray(sorted(row) if isinstance(row, set | frozenset) else row), self.columns[0]
        if (
            values.ndim != 1
            or (values.size and values.dtype.kind not in "iu")
            or len(set(values.tolist())) < values.size
        ):
            return row
        places = values.astype(np.int64) - (self._first_action or 0)
        if not ((places >= 0) & (places < size)).all():
            return row
        if size == values.size == 2 and self._first_action == 0:
            raise MaskError(f"{values} could list both actions or mask one of them; give a mask of booleans")
        return np.isin(np.arange(size), places)

    def interpret(self, raw: Any) -> np.ndarray | None:
        """What a value would allow, if it has the form of a mask or of a list of legal actions."""
        try:
            flags = raw if self._first_action is None else self._as_flags(raw)
        except MaskError:
            flags = raw
        except (TypeError, ValueError):
            return None
        try:
            return checked_mask([flags], self.columns)[0]
        except _EmptyMaskError:  # an inverted mask may well be all zeros
            return np.zeros(sum(self.columns), bool) if np.size(raw) else None
        except MaskError:
            return None

    def refuse_doubtful(self, **sources: Any) -> None:
        """Stop if one environment's `obs` or `info`, which has no mask, has something that may be one."""
        for place, source in sources.items() if self.has_doubts else ():
            for path, value in _entries(source):
                if _DOUBTFUL_KEY.search(path.rpartition(".")[2]) and self.interpret(value) is not None:
                    raise doubtful_mask_error(f"{place}[{path!r}]", path)


def doubtful_mask_error(what: str, name: str) -> MaskOptionError:
    """The error that asks whether something is the action mask."""
    return MaskOptionError(
        f"{what} may tell which actions are legal. If it does, with 1 for legal or as a list of them, set the "
        f"policy's mask_key to {name!r} (--model.mask_key {name}). If it does not, set mask_key to false."
    )


def value_at(source: Any, key: str) -> Any:
    """A mapping's entry, where `a.b` reaches inside; `None` if there is none."""
    if not isinstance(source, Mapping):
        return None
    head, _, rest = key.partition(".")
    return source.get(key) if key in source or not rest else value_at(source.get(head), rest)


def _entries(source: Any, prefix: str = "", depth: int = 3) -> Iterator[tuple[str, Any]]:
    for key, value in source.items() if isinstance(source, Mapping) and depth else ():
        yield f"{prefix}{key}", value
        yield from _entries(value, f"{prefix}{key}.", depth - 1)


def checked_mask(rows: Any, columns: Sequence[int], live: np.ndarray | None = None) -> np.ndarray:
    """A boolean `[row, logit]` copy of raw masks, for an action codec's `columns`.

    A row is flat, or has one array for each choice. A row that is not `live` allows everything.
    """
    sizes = [size for size in columns if size]
    if not sizes:
        raise MaskOptionError("The environment gives an action mask, but its actions are continuous. Remove the mask.")
    *offsets, width = accumulate(sizes, initial=0)
    try:
        if isinstance(rows, tuple):  # a batched Tuple space
            rows = np.concatenate(rows, 1)
        elif live is None and isinstance(rows, list) and isinstance(rows[0], np.ndarray):
            rows = np.array(rows)
        elif not (isinstance(rows, np.ndarray) and rows.dtype != object):
            rows = [np.ones(width) if live is not None and not live[i] else row for i, row in enumerate(rows)]
            rows = [[row[key] for key in sorted(row)] if isinstance(row, dict) else row for row in rows]
            rows = np.array([np.hstack(row) if isinstance(row, tuple | list) else np.ravel(row) for row in rows])
        raw = rows.reshape(len(rows), -1)
        mask = raw.astype(bool)
        sound = raw.shape[1] == width and raw.dtype.kind in "biuf" and not np.count_nonzero(raw != mask)
    except (TypeError, ValueError, IndexError):
        sound = False
    if not sound:
        raise MaskError(f"an action mask must be {width} zeros and ones, with 1 for legal, but they are {rows!r:.120}")
    if live is not None:
        mask[~live] = True
    possible = np.logical_or.reduceat(mask, offsets, 1)
    if np.count_nonzero(possible) < possible.size:  # quicker than `all`
        row, choice = np.argwhere(~possible)[0]
        part = f" for component {choice}" if len(sizes) > 1 else ""
        raise _EmptyMaskError(
            f"the action mask of environment {row} allows nothing{part}, but its episode goes on; always allow one "
            "action, such as doing nothing"
        )
    return mask
