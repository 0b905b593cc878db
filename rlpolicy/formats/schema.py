"""Which of a file's columns are the observation, the action and so on: by the user's schema, or by their names."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from numbers import Integral, Real
from typing import Any

import numpy as np

from rlpolicy.arguments import choice
from rlpolicy.errors import ConfigError, DataError, did_you_mean
from rlpolicy.spaces.labels import Label, is_number, spellings

# The usual names for each of our columns, the likeliest first. They match in any case, with or without separators.
USUAL_NAMES = {
    "obs": "obs observations observation state states state_feature",
    "actions": "actions action act acts",
    "rewards": "rewards reward rew rews next_reward",
    "new_obs": "new_obs next_obs next_observations next_observation next_state next_states new_state obs_next",
    "terminateds": "terminateds terminated terminations termination terminals terminal is_terminal is_terminated",
    "truncateds": "truncateds truncated truncations truncation timeouts timeout is_truncated",
    "dones": "dones done is_done next_done",
    "eps_id": "eps_id episode_id episode episode_ids episodes episode_index episode_number ep_id trajectory_id traj_id",
    "t": "t timestep step step_id step_index frame_index transition_number",
    "agent_id": "agent_id agent_index",
    "module_id": "module_id",
    "action_logp": "action_logp action_log_prob log_prob logp",
    "action_prob": "action_prob action_probability propensity pscore",
    "invalid_action_mask": "invalid_action_mask action_mask action_masks",
}
# Other ways to mark where episodes begin and end.
MARKERS = {
    "episode_starts": "episode_starts episode_start is_first",
    "episode_ends": "episode_ends episode_end episode_terminals is_last end_of_episode dones_float",
    "not_dones": "not_dones not_done not_terminals not_terminal nonterminals nonterminal",
}
# Beside these columns a marker would add nothing, so a column with its name probably means something else.
_SUPERSEDED_BY = {"episode_starts": "eps_id", "episode_ends": "truncateds"}
_ALL_NAMES = USUAL_NAMES | MARKERS
IDS = ("eps_id", "agent_id", "module_id")
FLAGS = ("terminateds", "truncateds", "dones")
REQUIRED = ("obs", "actions", "rewards")
PADDINGS = {
    "none": {},
    "last": {"actions": "last", "rewards": "last"},
    "first": {"actions": "first", "rewards": "first"},
    "both": {"actions": "last", "rewards": "first"},
}
"""For each value of a schema's `padding`: the row of an episode whose action is no real one, and that whose reward."""
MAX_EXTRA_COLUMNS = 256
NEXT_OBS = "_next/{}"
"""What a reader calls the next values of an observation's column, which it has cut from T + 1 of them."""
SCHEMA_REORDERED = "The schema's categories and columns are taken in the order that the policy was trained with."
_IGNORED = ("infos", "unroll_id", "agent_index", "seq_lens", "type")

ColumnMap = dict[str, Any]
"""For each of our columns that a file has, an entry: a column's name, a list of names, a dict of entries, or `True`.

The file's other columns map to themselves. Markers are among those too, so their own keys begin with `_`.
"""


@lru_cache(4096)
def _normalize(name: str) -> str:
    return re.sub(r"[\s_\-.\ufeff]", "", name).lower()


_STANDARD_NAMES = {_normalize(name): column for column, names in _ALL_NAMES.items() for name in names.split()}


@lru_cache(4096)
def _split_number(name: str) -> tuple[str, int]:
    """The normalized stem and the number of a name such as `obs_3` or `State[3]`. The stem is empty for other names."""
    match = re.fullmatch(r"(.*[^\d\[])\[?(\d{1,6})\]?", _normalize(name)[:200])
    return (match[1], int(match[2])) if match else ("", 0)


@lru_cache(4096)
def _forms(name: str) -> set[str]:
    """A name, normalized: whole, up to its first key, and without its number."""
    return {_normalize(name), _normalize(re.split(r"[./]", name)[0]), _split_number(name)[0]}


def names_in(entry: Any) -> Iterator[str]:
    """The file's columns in one entry of a schema or column map, or in a dict of entries."""
    if isinstance(entry, str):
        yield entry
    elif isinstance(entry, dict | list):
        for part in entry.values() if isinstance(entry, dict) else entry:
            yield from names_in(part)


def file_columns(column_map: ColumnMap, *columns: str) -> list[str]:
    """The file's columns from which these of our columns are made."""
    return [name for column in columns for name in names_in(column_map.get(column))]


def missing_columns_message(file_name: str, names: Sequence[str], column_map: ColumnMap) -> str:
    """The error for a file whose columns, `names`, lack some of those that are required."""
    used = set(file_columns(column_map, *USUAL_NAMES))
    names = [name for name in names if not name.startswith(NEXT_OBS.format(""))]
    unused = [name for name in names if name and name not in used and name not in _IGNORED]
    missing = [column for column in REQUIRED if column not in column_map]
    example = {column: (unused[:4] or ["COLUMN"]) if column == "obs" else "COLUMN" for column in missing}
    return (
        f"{file_name} has no column for {' or '.join(missing)}. {_list_columns(names)} "
        f"Say which to use with a schema, such as {json.dumps(example)}."
    )


def _list_columns(names: Sequence[str]) -> str:
    more = f" and {len(names) - 40} more" if len(names) > 40 else ""
    return f"Its columns are {', '.join(f'{name!r:.40}' for name in names[:40]) or 'none'}{more}."


class Schema:
    """The user's schema, validated.

    Attributes:
        given: For our column names, the user's entries, as in `ColumnMap`. `None` means that no column is to be used.
        categories: For columns of text, by their normalized names, the values that become 0, 1, 2 and so on.
        settings: Its `padding`, if it has one.
    """

    def __init__(self, schema: Mapping[str, Any] | None) -> None:
        if not isinstance(schema, Mapping | None):
            raise ConfigError(f'The schema must be a mapping such as {{"rewards": "profit"}}, not {schema!r:.80}.')
        self.given: dict[str, Any] = {}
        self.categories: dict[str, list[Label]] = {}
        self.settings: dict[str, str] = {}
        self._resolved: dict[tuple[str, ...], ColumnMap] = {}
        for key, entry in (schema or {}).items():
            if key == "categories":
                self.categories = _validate_categories(entry)
            elif key == "padding":
                self.settings[key] = choice("The schema's padding", entry, tuple(PADDINGS))
            elif column := self.standard_name(str(key)):
                self.given[column] = _validate_entry(column, entry)
            elif key not in _IGNORED:
                hint = did_you_mean(key, _ALL_NAMES)
                if isinstance(entry, str) and self.standard_name(entry):
                    hint = f" Our name comes first: {{{entry!r}: {key!r}}}."
                keys = ", ".join(_ALL_NAMES)
                raise ConfigError(f"A schema has no key {key!r}.{hint} Its keys are {keys}, padding and categories.")
        self._names = {column: set(map(_normalize, usual.split())) for column, usual in _ALL_NAMES.items()}
        for column, entry in self.given.items():
            self._names[column] |= {_normalize(form) for name in names_in(entry) for form in (name, name.split(".")[0])}

    @staticmethod
    def standard_name(name: str) -> str | None:
        """Which of our columns a file's column of this name usually is."""
        return _STANDARD_NAMES.get(_normalize(name))

    def categories_of(self, name: str) -> list[Label] | None:
        """The values that the schema lists for one of the file's columns."""
        return self.categories.get(_normalize(name))

    def is_column_name(self, cell: str) -> bool:
        """Whether a cell is a usual name or one that the schema gives. That tells a header from a title."""
        stems = {_normalize(cell), _split_number(cell)[0]}
        return any(stem in _STANDARD_NAMES or stem in map(_normalize, names_in(self.given)) for stem in stems)

    def has_any(self, columns: Sequence[str], names: Iterable[str]) -> bool:
        """Whether any of a file's `names` is that of one of our `columns`, or of a part of one."""
        return any(not self._names[column].isdisjoint(_forms(name)) for name in names for column in columns)

    def resolve(self, names: Sequence[str], file_name: str) -> ColumnMap:
        """The column map for a file with these columns. Raises `DataError` if observations or actions are missing."""
        key = tuple(names)
        if key not in self._resolved:
            self._resolved[key] = self._resolve(_FileHeader(names, file_name))
        return self._resolved[key]

    def _resolve(self, header: "_FileHeader") -> ColumnMap:
        found = {column: header.look_up(entry, column) for column, entry in self.given.items() if entry is not None}
        if "new_obs" not in self.given and isinstance(found.get("obs"), dict | list):
            found |= header.find_new_obs(found["obs"], "next_{}", "{}_next", "new_{}")
        given_names = set(names_in(found))
        for column, usual_names in _ALL_NAMES.items():
            if column in found or column in self.given or _SUPERSEDED_BY.get(column) in found:
                continue
            for entry in filter(None, map(header.find, usual_names.split())):
                if (column not in MARKERS or isinstance(entry, str)) and given_names.isdisjoint(names_in(entry)):
                    found[column] = entry
                    break
        markers = {f"_{column}": found.pop(column) for column in MARKERS if column in found}
        if "obs" not in found or "actions" not in found:
            raise DataError(missing_columns_message(header.file_name, header.names, found))
        if "new_obs" not in found and "new_obs" not in self.given:
            found |= header.find_new_obs(found["obs"], NEXT_OBS)
        not_extra = {*names_in(found), *_IGNORED, *USUAL_NAMES}
        extras = [name for name in header.names if name not in not_extra][:MAX_EXTRA_COLUMNS]
        return found | markers | {name: name for name in extras if name and not name.startswith("_")}


def _validate_entry(column: str, entry: Any, depth: int = 0) -> Any:
    if isinstance(entry, str) or (depth == 0 and (entry is None or (entry is True and column in FLAGS))):
        return entry
    if column not in (*FLAGS, *MARKERS, "t", "rewards") and entry and depth < 16:
        if isinstance(entry, Mapping) and column not in IDS:
            return {str(key): _validate_entry(column, part, depth + 1) for key, part in entry.items()}
        if isinstance(entry, list | tuple) and all(isinstance(part, str) for part in entry):
            return list(entry)
    raise ConfigError(
        f"The schema gives {entry!r:.80} for {column}. It takes a column's name; obs, new_obs and actions also take "
        "a list of names (a vector) or a mapping to names (a Dict)."
    )


def _validate_categories(categories: Any) -> dict[str, list[Label]]:
    if not isinstance(categories, Mapping) or not all(isinstance(v, list | tuple) and v for v in categories.values()):
        raise ConfigError('The schema\'s categories list the values of columns, as in {"action": ["buy", "sell"]}.')
    for name, values in categories.items():
        forms = [form for value in values for form in spellings(value)]
        if len(set(forms)) < len(forms):
            raise ConfigError(f"The schema's categories list a value of {name!r} twice.")
    return {_normalize(str(name)): list(map(_label, values)) for name, values in categories.items()}


def _label(value: Any) -> Label:
    """A category as plain data. A number stays one, so that it is served as it was logged."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, Real) and is_number(text := str(value)):  # through text, a float32 keeps its short form
        return int(text) if isinstance(value, Integral) else float(text)
    return str(value)


class _FileHeader:
    """The names of one file's columns, indexed for loose matching."""

    def __init__(self, names: Sequence[str], file_name: str) -> None:
        self.names, self.file_name = list(names), file_name
        self._by_normalized: dict[str, list[str]] = {}
        self._by_stem: dict[str, list[tuple[int, str]]] = {}
        for name in names:
            self._by_normalized.setdefault(_normalize(name), []).append(name)
            stem, number = _split_number(name)
            if stem:
                self._by_stem.setdefault(stem, []).append((number, name))

    def find(self, name: str) -> Any:
        """The column of that name, its numbered columns in order, a dict of those called `name.key`, or `None`."""
        if same := self._by_normalized.get(_normalize(name)):
            if name in same:
                return name
            if len(same) > 1:
                raise DataError(
                    f"{self.file_name} has both {same[0]!r} and {same[1]!r}. Name one of them in the schema."
                )
            return same[0]
        if numbered := sorted(self._by_stem.get(_normalize(name), [])):
            first = min(numbered[0][0], 1)  # they count from 0 or 1
            for expected, (number, column) in enumerate(numbered, first):
                if number != expected:
                    raise DataError(
                        f"{self.file_name} has the column {column!r} where number {expected} should come. If that is "
                        "meant, list the columns in the schema."
                    )
            return [column for _, column in numbered]
        inside = [column for column in self.names if column.lower().startswith((f"{name}.", f"{name}/"))]
        return {column[len(name) + 1 :]: column for column in inside} or None

    def look_up(self, entry: Any, column: str) -> Any:
        """The user's entry for one of our columns, spelled as the file spells it."""
        if entry is True:
            return True
        if isinstance(entry, dict):
            return {key: self.look_up(part, column) for key, part in entry.items()}
        if isinstance(entry, list):
            return [name for part in entry for name in names_in(self.look_up(part, column))]
        if found := self.find(entry):
            return found
        if entry.partition(".")[0] in self.names:  # a key inside a column
            return entry
        raise DataError(
            f"{self.file_name} has no column {entry!r}, which the schema gives for {column}."
            f"{did_you_mean(entry, self.names)} {_list_columns(self.names)}"
        )

    def find_new_obs(self, obs: Any, *patterns: str) -> ColumnMap:
        """The entry for `new_obs`, if each column of the observation has a counterpart such as `next_price`."""

        def renamed(entry: Any, pattern: str) -> Any:
            if isinstance(entry, dict):
                return {key: renamed(part, pattern) for key, part in entry.items()}
            return [pattern.format(name) for name in entry] if isinstance(entry, list) else pattern.format(entry)

        for pattern in patterns:
            entry = renamed(obs, pattern)
            if all(_normalize(name) in self._by_normalized for name in names_in(entry)):
                return {"new_obs": self.look_up(entry, "new_obs")}
        return {}


# A policy remembers the schema that it was trained with


def merge_schemas(older: Mapping[str, Any] | None, newer: Mapping[str, Any] | None) -> dict[str, Any]:
    """What two schemas say, as plain data. The newer one wins."""
    old, new = Schema(older), Schema(newer)
    return old.given | old.settings | new.given | new.settings | {"categories": old.categories | new.categories}


def align_schema(schema: Mapping[str, Any] | None, trained: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """`schema` with its categories and its vectors' columns in the order of `trained`, which a policy has learned.

    Returns the same object if they are in that order already.
    """
    new, old = Schema(schema), Schema(trained)
    given = dict(new.given)
    for column, guide in (("obs", "obs"), ("new_obs", "obs"), ("actions", "actions")):
        if column in given:
            given[column] = _align_columns(given[column], new.given.get(guide), old.given.get(guide))
    categories = {name: _align_categories(name, values, old.categories) for name, values in new.categories.items()}
    for name in map(_normalize, names_in([given.get("obs"), given.get("actions")])):
        if name not in categories and any(map(is_number, old.categories.get(name, ()))):
            categories[name] = old.categories[name]  # or its labels would be read as indices
    is_in_order = (given, categories) == (new.given, new.categories)
    return schema if is_in_order else given | new.settings | {"categories": categories}


def _align_columns(entry: Any, guide: Any, trained: Any) -> Any:
    """`entry`, with each list permuted in the way that turns the one in `guide` into the one in `trained`."""
    if all(isinstance(part, dict) for part in (entry, guide, trained)):
        return {key: _align_columns(part, guide.get(key), trained.get(key)) for key, part in entry.items()}
    if all(isinstance(part, list) for part in (entry, guide, trained)) and len(entry) == len(guide):
        names, wanted = list(map(_normalize, guide)), list(map(_normalize, trained))
        if sorted(names) == sorted(wanted):
            return [entry[names.index(name)] for name in wanted]
        if any(name in wanted and wanted.index(name) != index for index, name in enumerate(names)):
            raise ConfigError(
                f"The schema lists the columns {guide!r:.200}, but the policy was trained with {trained!r:.200}. "
                "Give each of those its old place."
            )
    return entry


def _align_categories(name: str, values: list[Label], trained: dict[str, list[Label]]) -> list[Label]:
    """`values` in the order that gives them their numbers from training. A renamed column is known by its values."""
    # Those of training, as this schema writes them: older checkpoints hold every label as text.
    same = {form: value for value in values for form in spellings(value)}
    lists = {column: [same.get(spellings(label)[0], label) for label in labels] for column, labels in trained.items()}
    candidates = [known for known in lists.values() if set(known) & set(values)]
    if name in lists:
        candidates = [known for known in candidates if known is lists[name]]
    else:
        candidates = [known for known in candidates if set(known) == set(values)] or candidates
    if not candidates:  # every category has a new name
        return values
    known = candidates[0]
    keeps_places = all(one.index(v) == index for one in candidates for index, v in enumerate(values) if v in one)
    if name not in lists and keeps_places:
        return values
    if all(other == known for other in candidates) and (set(values) <= set(known) or set(known) <= set(values)):
        return known + [value for value in values if value not in known]
    raise ConfigError(
        f"The schema's categories of {name!r} are {values!r:.200}, but the policy was trained with {known!r:.200}. "
        "Give the column its old name, and list all its old values, so that no new one takes the number of another."
    )
