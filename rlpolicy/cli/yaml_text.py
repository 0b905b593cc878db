"""YAML as people type it: `3e-4`, `1e6` and `1_000_000` are numbers, and `010` and `1:30` hold no surprise."""

import re
from typing import Any

import yaml

from rlpolicy.errors import ConfigError

MAX_DEPTH = 32
MAX_VALUES = 20_000

_NUMBER = re.compile(r"[-+]?(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?\Z|[-+]?\.(?:inf|Inf|INF)\Z", re.ASCII)
_NULL = re.compile(r"(?:~|null|Null|NULL|None|)\Z")
_BOOL = re.compile(r"(?:true|True|TRUE|false|False|FALSE)\Z")
_TAG = "tag:yaml.org,2002:"
_HINTS = {
    "\t": "Indent with spaces, not tabs.",
    "```": "Remove the lines of backticks, which belong to Markdown.",
    "\xa0": "That line has a non-breaking space; retype its spaces.",
}


def scalar(text: str) -> Any:
    """The value that unquoted `text` stands for. A whole number with an exponent, such as `1e6`, is an int."""
    if _NULL.match(text):
        return None
    if _BOOL.match(text):
        return text.lower() == "true"
    if len(text) > 100 or not _NUMBER.match(text):
        return text
    if text.lstrip("+-").replace("_", "").isdecimal():
        return int(text)
    value = float(text.lower().replace(".inf", "inf"))
    return int(value) if "e" in text.lower() and value.is_integer() and abs(value) <= 2**53 else value


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012 (PyYAML's own class attribute)

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._values = 0
        self._sizes: dict[yaml.Node, tuple[int, int]] = {}

    def fetch_flow_collection_start(self, TokenClass: Any) -> None:
        # The scanner reads far ahead of the composer, at a cost that grows with the square of the depth.
        self._check(self.flow_level)
        super().fetch_flow_collection_start(TokenClass)

    def _check(self, depth: int) -> None:
        if depth > MAX_DEPTH or self._values > MAX_VALUES:
            raise yaml.YAMLError(f"it is past the limits of {MAX_DEPTH} levels and {MAX_VALUES:,} values")

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias, before = self.check_event(yaml.AliasEvent), self._values
        self._depth += 1
        self._values += 1
        self._check(self._depth)
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if is_alias:  # it counts as all that it stands for; one to an unfinished node is a loop
            values, height = self._sizes.get(node, (MAX_VALUES, 0))
            self._values += values
            self._check(self._depth + height)
            return node
        children = [] if isinstance(node, yaml.ScalarNode) else node.value
        if isinstance(node, yaml.MappingNode):
            children = [value for _, value in node.value]
            _refuse_repeated_keys(node)
        self._sizes[node] = self._values - before, 1 + max((self._sizes[c][1] for c in children), default=0)
        return node


def _refuse_repeated_keys(node: yaml.MappingNode) -> None:
    seen = set()
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in seen:
                problem = f"{key.value!r} is given twice; keep one"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)


class _Dumper(yaml.SafeDumper):
    """Quotes whatever text this module or any other YAML reader would take for something else."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


for _pattern in (_NUMBER, _NULL, _BOOL):
    _Loader.add_implicit_resolver("!scalar", _pattern, None)
    _Dumper.add_implicit_resolver("!scalar", _pattern, None)
_Loader.add_implicit_resolver(f"{_TAG}merge", re.compile(r"<<\Z"), None)
_Loader.add_constructor("!scalar", lambda _, node: scalar(node.value))
_Dumper.add_representer(list, lambda dumper, items: dumper.represent_sequence(f"{_TAG}seq", items, _flat(items)))


def _flat(items: list[Any]) -> bool:
    return not any(isinstance(item, dict) for item in items)


def parse(text: str, source: str) -> Any:
    """The plain data in `text`; `source` names it in an error."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        content = "".join(text.split("\n")[line : line + 1])
        hint = next((f" {hint}" for character, hint in _HINTS.items() if character in content), "")
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise ConfigError(f"Cannot read {source}, line {line + 1}: {problem}.{hint}") from None
    except (yaml.YAMLError, ValueError, KeyError, AttributeError) as error:  # the last three: a bad !!tag value
        raise ConfigError(f"Cannot read {source}: {' '.join(str(error).split())}.") from None


def dump(data: Any) -> str:
    """`data` as YAML that `parse` reads back."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
