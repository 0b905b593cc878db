"""Which of a file's columns are the observation, the action and so on: by the user's schema, or by their names."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rlpolicy.errors import ConfigError, DataError, did_you_mean

# The usual names for each column, the likeliest first. They match in any letter case, with or without separators.
NAMES = {
    "obs": "obs observations observation state states",
    "actions": "actions action act",
    "rewards": "rewards reward rew",
    "new_obs": "new_obs next_obs next_observations next_observation next_state next_states new_state obs_next",
    "terminateds": "terminateds terminated terminations termination terminals terminal is_terminal is_terminated",
    "truncateds": "truncateds truncated truncations truncation timeouts timeout is_truncated",
    "dones": "dones done is_done",
    "eps_id": "eps_id episode_id episode episode_ids episodes episode_index episode_number ep_id trajectory_id traj_id",
    "t": "t timestep step step_id step_index",
    "agent_id": "agent_id agent_index",
    "module_id": "module_id",
    "action_logp": "action_logp action_log_prob log_prob logp",
    "action_prob": "action_prob action_probability propensity pscore",
    "invalid_action_mask": "invalid_action_mask action_mask action_masks",
}
# Other ways to mark where episodes begin and end. They are carried along too, so `resolve` puts `_` before their names.
MARKERS = {
    "episode_starts": "episode_starts episode_start is_first",
    "episode_ends": "episode_ends episode_end episode_terminals is_last end_of_episode dones_float",
    "not_dones": "not_dones not_done not_terminals not_terminal nonterminals nonterminal",
}
# Beside these, a marker would add nothing, so a column with its name means something else.
_SUPERSEDED_BY = {"episode_starts": "eps_id", "episode_ends": "truncateds"}
_COLUMNS = NAMES | MARKERS
IDS = ("eps_id", "agent_id", "module_id")
FLAGS = ("terminateds", "truncateds", "dones")
REQUIRED = ("obs", "actions", "rewards")
MAX_CARRIED = 256
SCHEMA_REORDERED = "The schema's categories and columns are taken in the order that the policy was trained with."
_NOT_CARRIED = ("infos", "unroll_id", "agent_index", "seq_lens", "type")


def _bare(name: str) -> str:
    return re.sub(r"[\s_\-.\ufeff]", "", name).lower()


_STANDARD = {_bare(name): column for column, names in _COLUMNS.items() for name in names.split()}


def _numbered(name: str) -> tuple[str, int] | None:
    match = re.fullmatch(r"(.*[^\d\[])\[?(\d{1,6})\]?", _bare(name)[:200])
    return (match[1], int(match[2])) if match else None


def mentioned(choice: Any) -> Iterator[str]:
    """The file's columns in one entry of a schema."""
    if isinstance(choice, str):
        yield choice
    elif isinstance(choice, dict | list):
        for part in choice.values() if isinstance(choice, dict) else choice:
            yield from mentioned(part)


def _checked(name: str, choice: Any, depth: int = 0) -> Any:
    if isinstance(choice, str) or (not depth and (choice is None or (choice is True and name in FLAGS))):
        return choice
    if name not in (*FLAGS, *MARKERS, "t", "rewards") and choice and depth < 16:
        if isinstance(choice, Mapping) and name not in IDS:
            return {str(key): _checked(name, part, depth + 1) for key, part in choice.items()}
        if isinstance(choice, list | tuple) and all(isinstance(part, str) for part in choice):
            return list(choice)
    raise ConfigError(
        f"The schema gives {choice!r:.80} for {name}. It takes a column's name; obs, new_obs and actions also take "
        "a list of names (a vector) or a mapping to names (a Dict)."
    )


def _listing(found: Sequence[str]) -> str:
    more = f" and {len(found) - 40} more" if len(found) > 40 else ""
    return f"Its columns are {', '.join(f'{name!r:.40}' for name in found[:40]) or 'none'}{more}."


def lacking(file: str, found: Sequence[str], chosen: dict[str, Any]) -> str:
    """The message for a file without some of the columns that are required."""
    taken = set(mentioned({name: choice for name, choice in chosen.items() if name in NAMES}))
    spare = [name for name in found if name and name not in taken and name not in _NOT_CARRIED]
    missing = [name for name in REQUIRED if name not in chosen]
    example = {name: (spare[:4] or ["COLUMN"]) if name == "obs" else "COLUMN" for name in missing}
    return (
        f"{file} has no column for {' or '.join(missing)}. {_listing(found)} "
        f"Say which to use with a schema, such as {json.dumps(example)}."
    )


class Schema:
    """The user's schema, checked.

    Attributes:
        given: For our column names, the file's: a name, a list or a mapping of names, or `None` for no column.
        categories: For columns of text, the values that become 0, 1, 2 and so on.
    """

    def __init__(self, schema: Mapping[str, Any] | None) -> None:
        if not isinstance(schema, Mapping | None):
            raise ConfigError(f'The schema must be a mapping such as {{"rewards": "profit"}}, not {schema!r:.80}.')
        self.given: dict[str, Any] = {}
        self.categories: dict[str, list[str]] = {}
        self._resolved: dict[tuple[str, ...], dict[str, Any]] = {}
        for key, choice in (schema or {}).items():
            name = _STANDARD.get(_bare(str(key)))
            if key == "categories":
                self._set_categories(choice)
            elif name is not None:
                self.given[name] = _checked(name, choice)
            elif key not in _NOT_CARRIED:
                turned = isinstance(choice, str) and _bare(choice) in _STANDARD
                hint = f" Our name comes first: {{{choice!r}: {key!r}}}." if turned else did_you_mean(key, _COLUMNS)
                keys = ", ".join(_COLUMNS)
                raise ConfigError(f"A schema has no key {key!r}.{hint} Its keys are {keys} and categories.")

    def _set_categories(self, choice: Any) -> None:
        if not isinstance(choice, Mapping) or not all(isinstance(v, list | tuple) and v for v in choice.values()):
            raise ConfigError('The schema\'s categories list the values of columns, as in {"action": ["buy", "sell"]}.')
        for column, values in choice.items():
            if len(set(map(str, values))) < len(values):
                raise ConfigError(f"The schema's categories list a value of {column!r} twice.")
            self.categories[_bare(str(column))] = [str(value) for value in values]

    def categories_of(self, column: str) -> list[str] | None:
        """The values that the schema lists for one of the file's columns."""
        return self.categories.get(_bare(column))

    def column_for(self, name: str) -> str | None:
        """Which of our columns a file's column of this name usually is."""
        return _STANDARD.get(_bare(name))

    def knows(self, name: str) -> bool:
        """Whether a cell looks like a column's name, by which a header is told from a title."""
        stems = {_bare(name), (_numbered(name) or ("",))[0]}
        return any(stem in _STANDARD or stem in map(_bare, mentioned(self.given)) for stem in stems)

    def finds(self, columns: Sequence[str], found: Iterable[str]) -> bool:
        """Whether any name in `found` is that of one of our `columns`, or of a part of one."""
        given = {name for column in columns for name in mentioned(self.given.get(column))}
        wanted = {_bare(name) for column in columns for name in _COLUMNS[column].split()}
        wanted |= {_bare(part) for name in given for part in (name, name.partition(".")[0])}
        forms = ((name, re.split(r"[./]", name)[0], (_numbered(name) or ("",))[0]) for name in found)
        return any(_bare(form) in wanted for each in forms for form in each)

    def resolve(self, found: Sequence[str], file: str) -> dict[str, Any]:
        """For each of our columns that the file has, the file's names. Other columns stand for themselves."""
        if tuple(found) not in self._resolved:
            self._resolved[tuple(found)] = self._resolve(_Header(found, file))
        return self._resolved[tuple(found)]

    def _resolve(self, header: "_Header") -> dict[str, Any]:
        chosen = {name: header.named(choice, name) for name, choice in self.given.items() if choice is not None}
        if "new_obs" not in self.given and isinstance(chosen.get("obs"), dict | list):
            chosen |= header.following(chosen["obs"])
        taken = set(mentioned(chosen))
        for name, usual in _COLUMNS.items():
            if name not in chosen and name not in self.given and _SUPERSEDED_BY.get(name) not in chosen:
                options = (header.find(other) for other in usual.split())
                options = (c for c in options if name not in MARKERS or isinstance(c, str))
                if choice := next((c for c in options if c and not taken.intersection(mentioned(c))), None):
                    chosen[name] = choice
        markers = {f"_{name}": chosen.pop(name) for name in MARKERS if name in chosen}
        taken = set(mentioned(chosen))
        spare = [name for name in header.found if name not in taken and name not in (*_NOT_CARRIED, *NAMES)]
        # Rewards are missed only when episodes are built, since a user's own step may compute them first.
        if "obs" not in chosen or "actions" not in chosen:
            raise DataError(lacking(header.file, header.found, chosen))
        return chosen | markers | {name: name for name in spare[:MAX_CARRIED] if name and not name.startswith("_")}


def align_schema(schema: Mapping[str, Any] | None, trained: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """`schema` with its categories and its vectors' columns in the order of `trained`, which a policy has learned.

    It is the same object if they are in that order already.
    """
    own, model = Schema(schema), Schema(trained)
    given = dict(own.given)
    for name, like in (("obs", "obs"), ("new_obs", "obs"), ("actions", "actions")):
        if name in given:
            given[name] = _reordered(given[name], own.given.get(like), model.given.get(like))
    categories = {column: _renumbered(column, values, model.categories) for column, values in own.categories.items()}
    return schema if (given, categories) == (own.given, own.categories) else given | {"categories": categories}


def merge_schemas(older: Mapping[str, Any] | None, newer: Mapping[str, Any] | None) -> dict[str, Any]:
    """What two schemas say, as plain data. The newer one wins."""
    old, new = Schema(older), Schema(newer)
    return old.given | new.given | {"categories": old.categories | new.categories}


def _reordered(choice: Any, names: Any, trained: Any) -> Any:
    """`choice`, with the moves that turn the lists in `names` into those in `trained`."""
    if all(isinstance(part, dict) for part in (choice, names, trained)):
        return {key: _reordered(part, names.get(key), trained.get(key)) for key, part in choice.items()}
    if all(isinstance(part, list) for part in (choice, names, trained)) and len(choice) == len(names):
        own, wanted = list(map(_bare, names)), list(map(_bare, trained))
        if sorted(own) == sorted(wanted):
            return [choice[own.index(name)] for name in wanted]
        if any(name in wanted and wanted.index(name) != index for index, name in enumerate(own)):
            raise ConfigError(
                f"The schema lists the columns {names!r:.200}, but the policy was trained with {trained!r:.200}. "
                "Give each of those its old place."
            )
    return choice


def _renumbered(column: str, values: list[str], trained: dict[str, list[str]]) -> list[str]:
    """`values` with the numbers that they had in training. Under another column's name, the values tell whose."""
    same = [known for known in trained.values() if set(known) == set(values)]
    models = [trained[column]] if column in trained else same or [k for k in trained.values() if set(k) & set(values)]
    if all(known[index : index + 1] == [v] for known in models for index, v in enumerate(values) if v in known):
        return values
    known = models[0]
    if all(other == known for other in models) and (set(values) <= set(known) or set(known) <= set(values)):
        return known + [value for value in values if value not in known]
    raise ConfigError(
        f"The schema's categories of {column!r} are {values!r:.200}, but the policy was trained with {known!r:.200}. "
        "Give the column its old name, and each value its old place."
    )


class _Header:
    """The names of one file's columns."""

    def __init__(self, found: Sequence[str], file: str) -> None:
        self.found, self.file = list(found), file
        self._by_bare: dict[str, list[str]] = {}
        self._by_stem: dict[str, list[tuple[int, str]]] = {}
        for name in found:
            self._by_bare.setdefault(_bare(name), []).append(name)
            if numbered := _numbered(name):
                self._by_stem.setdefault(numbered[0], []).append((numbered[1], name))

    def find(self, name: str) -> Any:
        """The column of that name, its numbered columns in order, or a mapping to those called `name.key`."""
        if same := self._by_bare.get(_bare(name)):
            if len(same) > 1 and name not in same:
                raise DataError(f"{self.file} has both {same[0]!r} and {same[1]!r}. Name one of them in the schema.")
            return name if name in same else same[0]
        if parts := sorted(self._by_stem.get(_bare(name), [])):
            for expected, (number, column) in enumerate(parts, min(parts[0][0], 1)):
                if number != expected:
                    raise DataError(
                        f"{self.file} has the column {column!r} where number {expected} should come. If that is "
                        "meant, list the columns in the schema."
                    )
            return [column for _, column in parts]
        inside = [column for column in self.found if column.lower().startswith((f"{name}.", f"{name}/"))]
        return {column[len(name) + 1 :]: column for column in inside} or None

    def named(self, choice: Any, purpose: str) -> Any:
        """An entry of the user's schema, spelled as the file spells it."""
        if isinstance(choice, dict):
            return {key: self.named(part, purpose) for key, part in choice.items()}
        if isinstance(choice, list):
            return [column for part in choice for column in mentioned(self.named(part, purpose))]
        if choice is True or (found := self.find(choice)):
            return choice is True or found
        if choice.partition(".")[0] in self.found:  # a key inside a column
            return choice
        raise DataError(
            f"{self.file} has no column {choice!r}, which the schema gives for {purpose}."
            f"{did_you_mean(choice, self.found)} {_listing(self.found)}"
        )

    def following(self, obs: Any) -> dict[str, Any]:
        """`new_obs`, if each column of the observation has a twin such as `next_price`."""

        def twin(choice: Any, form: str) -> Any:
            if isinstance(choice, dict):
                return {key: twin(part, form) for key, part in choice.items()}
            return [form.format(name) for name in choice] if isinstance(choice, list) else form.format(choice)

        for form in ("next_{}", "{}_next", "new_{}"):
            if all(_bare(name) in self._by_bare for name in mentioned(twin(obs, form))):
                return {"new_obs": self.named(twin(obs, form), "new_obs")}
        return {}


in_order_of = align_schema  # MOVED
merged = merge_schemas  # MOVED
REORDERED = SCHEMA_REORDERED  # MOVED
