"""The package's one way to read and write YAML: PyYAML's safe loader, with limits and with unsurprising scalars.

`3e-4`, `1e6` and `1_000_000` are numbers. `010` is ten, and `no`, `1:30` and dates are text.
"""

import io
import json
import re
from typing import Any

import yaml

from rlpolicy.errors import ConfigError
from rlpolicy.storage import AnyPath

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 20_000

_NUMBER = re.compile(r"[-+]?(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?\Z|[-+]?\.(?:inf|Inf|INF)\Z", re.ASCII)
_NULL = re.compile(r"(?:~|null|Null|NULL|None|)\Z")
_BOOL = re.compile(r"(?:true|True|TRUE|false|False|FALSE)\Z")
_TAG = "tag:yaml.org,2002:"
_OTHER_TYPES = (f"{_TAG}binary", f"{_TAG}set", f"{_TAG}timestamp")  # safe, but no plain data
_TOO_LARGE = f"it is past the limits of {MAX_DEPTH} levels and {MAX_VALUES:,} values"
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


class PlainLoader(yaml.SafeLoader):
    """Builds only None, bools, numbers, text, lists and dicts."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012 (PyYAML's own class attribute)
    yaml_constructors = {  # noqa: RUF012
        tag: build for tag, build in yaml.SafeLoader.yaml_constructors.items() if tag not in _OTHER_TYPES
    }
    _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > MAX_DEPTH:  # stop early: the scanner's cost grows with the square of the depth
            raise yaml.YAMLError(_TOO_LARGE)
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_scalar(self, node: Any) -> Any:
        """JSON escapes an emoji as two halves, which PyYAML leaves apart."""
        return super().construct_scalar(node).encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    def construct_document(self, node: yaml.Node) -> Any:
        """Check the limits first. An alias counts as all that it stands for, so a loop is too large."""
        waiting, values = [(node, 1)], 0
        while waiting:
            parent, depth = waiting.pop()
            children = [] if isinstance(parent, yaml.ScalarNode) else parent.value
            if isinstance(parent, yaml.MappingNode):
                _refuse_repeated_keys(parent)
                children = [child for pair in parent.value for child in pair]
            values += len(children)
            if depth > MAX_DEPTH or values > MAX_VALUES:
                raise yaml.YAMLError(_TOO_LARGE)
            waiting += [(child, depth + 1) for child in children]
        return super().construct_document(node)


def _refuse_repeated_keys(node: yaml.MappingNode) -> None:
    seen = set()
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in seen:
                problem = f"{key.value!r} is given twice; keep one"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)


class _Dumper(yaml.SafeDumper):
    """Quotes any text that `PlainLoader` or another YAML reader would take for something else."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        on_one_line = not any(isinstance(item, dict) for item in data)
        return self.represent_sequence(f"{_TAG}seq", data, flow_style=on_one_line)


for _pattern in (_NUMBER, _NULL, _BOOL):
    PlainLoader.add_implicit_resolver("!scalar", _pattern, None)
    _Dumper.add_implicit_resolver("!scalar", _pattern, None)
PlainLoader.add_implicit_resolver(f"{_TAG}merge", re.compile(r"<<\Z"), None)
PlainLoader.add_constructor("!scalar", lambda _, node: scalar(node.value))
_Dumper.add_representer(list, _Dumper.represent_list)


def parse_yaml(text: str, source: str, loader: type[PlainLoader] = PlainLoader) -> Any:
    """The plain data in `text`. An error calls it `source`."""
    try:
        return yaml.load(text, loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        content = "".join(text.split("\n")[line : line + 1])
        hint = next((f" {hint}" for character, hint in _HINTS.items() if character in content), "")
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise ConfigError(f"Cannot read {source}, line {line + 1}: {problem}.{hint}") from None
    except (yaml.YAMLError, ValueError, KeyError, AttributeError) as error:  # the last three: a bad !!tag value
        raise ConfigError(f"Cannot read {source}: {' '.join(str(error).split())}.") from None


def dump_yaml(data: Any) -> str:
    """`data` as YAML that `parse_yaml` reads back."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def read_text(path: AnyPath, max_bytes: int = MAX_BYTES) -> str:
    """The text of a file that a person has edited. A byte that cannot be decoded becomes U+FFFD."""
    try:
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if raw.startswith(b"PK\x03\x04"):
        raise ConfigError(f"{path} is not a text file. Give a checkpoint as --ckpt_path; save a spreadsheet as CSV.")
    if len(raw) > max_bytes:
        raise ConfigError(f"{path} is past the limit of {max_bytes // 1024:,} KB.")
    # PyYAML's own decoding knows no UTF-32, and refuses a file for one Windows-1252 letter in a comment.
    text = io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw), errors="replace").read()
    if "\0" in text:
        raise ConfigError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    # Text copied from a web page has non-breaking spaces. Only after a quote could one be meant.
    return re.sub(r"""(?m)^[^'"\n]+""", lambda unquoted: unquoted[0].replace("\xa0", " "), text)


def read_yaml(path: AnyPath, max_bytes: int = MAX_BYTES, loader: type[PlainLoader] = PlainLoader) -> Any:
    """The plain data in a YAML or JSON file."""
    text = read_text(path, max_bytes)
    if path.suffix.lower() == ".json" or text.lstrip().startswith("{"):
        # What editors and Python's own writer put in JSON, and YAML lacks: tabs, comments and Infinity.
        text = re.sub(r"(?m)^ *//.*", "", text.replace("\t", " "))
        text = re.sub(r"""("(?:[^"\\\n]|\\.)*+")|(?<![\w'])Infinity\b""", lambda found: found[1] or ".inf", text)
    content = parse_yaml(text, str(path), loader)
    if "\ufffd" in repr(content):
        raise ConfigError(f"{path} has a value with characters that are not UTF-8. Save it as UTF-8.")
    return content
