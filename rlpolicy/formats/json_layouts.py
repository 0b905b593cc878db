"""The ways in which pandas and people nest steps in JSON."""

from typing import Any

from rlpolicy.formats.schema import FLAGS, IDS, Schema


def _has_steps_keys(value: Any, schema: Schema) -> bool:
    return isinstance(value, dict) and all(schema.has_any([column], value) for column in ("obs", "actions"))


def _is_list_of_steps(value: Any, schema: Schema) -> bool:
    return isinstance(value, list) and bool(value) and _has_steps_keys(value[0], schema)


def _key_of_steps(value: Any, schema: Schema) -> str | None:
    """The key of an object's only list of steps, unless the object is itself a step."""
    if not isinstance(value, dict):
        return None
    keys = [key for key, part in value.items() if _is_list_of_steps(part, schema)]
    return keys[0] if len(keys) == 1 and not _has_steps_keys(value, schema) else None


def steps_as_columns(value: Any, schema: Schema) -> dict[str, Any] | None:
    """An episode that is a list of steps, or an object with one, as a list for each key. `None` for other values."""
    key = _key_of_steps(value, schema)
    steps = value if key is None else value[key]
    if not _is_list_of_steps(steps, schema) or not all(isinstance(step, dict) for step in steps):
        return None
    columns = {name: [step.get(name) for step in steps] for name in {name: 0 for step in steps for name in step}}
    outer = {} if key is None else {name: part for name, part in value.items() if name != key}
    # An episode's total reward and its length may be named like columns of steps.
    taken = {"rewards", "t", *map(schema.standard_name, columns)} - {None}
    return {name: part for name, part in outer.items() if schema.standard_name(name) not in taken} | columns


def unwrapped(document: dict[str, Any], schema: Schema) -> list[Any]:
    """The steps or episodes in a file that is one object. It may be the only one itself."""
    parts = list(document.values())
    if isinstance(names := document.get("columns"), list) and isinstance(rows := document.get("data"), list):
        fitting = (row if isinstance(row, list) and len(row) == len(names) else None for row in rows)
        return [row and dict(zip(map(str, names), row, strict=True)) for row in fitting]  # pandas' orient="split"
    if _has_steps_keys(document, schema):
        are_indexed = all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts)
        if are_indexed and all(map(str.isdecimal, parts[0])):  # pandas' default
            return [{name: column[index] for name, column in document.items()} for index in parts[0]]
        return [document]

    def are_items(values: list[Any]) -> bool:
        return bool(values) and (_has_steps_keys(values[0], schema) or steps_as_columns(values[0], schema) is not None)

    if parts and all(are_items([part]) for part in parts[:20]) and (len(parts) > 1 or isinstance(parts[0], dict)):
        return parts  # by index or by name
    lists = [key for key, part in document.items() if isinstance(part, list) and are_items(part)]
    is_one_episode = schema.has_any((*IDS, *FLAGS), document.keys() - lists) and _key_of_steps(document, schema)
    return document[lists[0]] if len(lists) == 1 and not is_one_episode else [document]
