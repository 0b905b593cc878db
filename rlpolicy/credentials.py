"""Keeping passwords, keys and tokens out of everything that a run writes."""

import os
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import takewhile
from typing import Any
from urllib.parse import unquote

from rlpolicy.errors import ConfigError

HIDDEN = "<hidden credential>"

# Names are matched by their last words, so `password_file` and `max_tokens` are ordinary.
_PASSWORD = re.compile(
    r"(pass(word|wd|phrase|code)?|pwd|credentials?|creds|authorization|bearer|cookies?"
    r"|(api|access|secret|private|licen[cs]e|app|client|auth|account|subscription|signing)_?(key|token|secret)s?)"
)
# The group is the secret part: a URL's password, a token in place of its user, or the value of a parameter.
_IN_TEXT = re.compile(
    r"://[^/\s:@]*:([^/\s]+)@|://([\w-]{16,})@(?![\w-]+\.(?:dfs|blob)\.)"  # Azure names a container there
    r"|[?&]key=([\w-]{12,})|^bearer (\S+)|^(-+BEGIN [\w ]*PRIVATE KEY.*)"
    r"|(?:^|[?&;\s])[\w-]{0,40}(?:password|pwd|token|secret|api[_-]?key|accountkey|signature|sig)=([^&;\s]+)",
    re.IGNORECASE | re.DOTALL,
)
_GROUPS = re.compile(r"(^|_)(auth|credentials?|secrets|cookies|api_?keys)$")  # every text within one is a credential


_MIN_VARIABLE_LENGTH = 8  # a shorter value of an environment variable would turn up in ordinary text

_Path = tuple[Any, ...]  # the keys and indices that lead to a value in nested settings


def hidden(settings: Any) -> Any:
    """Nested settings with `HIDDEN` in place of each credential. If they have none, the same object comes back."""
    for path, _, shown in list(_credentials(settings)):
        settings = _replaced(settings, path, shown)
    return settings


def hidden_in_text(text: str, settings: Any) -> str:
    """A message without the credentials that `settings` hold."""
    for _, value, shown in sorted(_credentials(settings), key=lambda found: -len(str(found[1]))):
        text = text.replace(str(value), shown)
    return text


def hidden_in_url(url: str) -> str:
    """A URL without its password, token or signature."""
    return url if HIDDEN in url else _hide_parts(url, [])


def hidden_in_error(message: str, url: str) -> str:
    """A library's message without the secret parts of `url`, which it may quote in any form."""
    for found in _IN_TEXT.finditer(url):
        secret = found[found.lastindex or 0]
        message = message.replace(secret, HIDDEN).replace(unquote(secret), HIDDEN)
    return hidden_in_url(message)


def stand_ins(settings: Any) -> dict[str, str]:
    """For each credential that is text, a placeholder that says where in `settings` it is."""
    return {value: f"{HIDDEN} {path}" for path, value, _ in _credentials(settings) if isinstance(value, str)}


def translated(value: Any, table: Mapping[str, str]) -> Any:
    """`value` with each text that is a key of `table` replaced."""
    if table:
        for path, _, leaf in list(_leaves(value)):
            if isinstance(leaf, str) and leaf in table:
                value = _replaced(value, path, table[leaf])
    return value


def hidden_options(settings: Any) -> list[str]:
    """The options that hold a hidden credential, such as `data.env_kwargs.api_key`. A list is one option."""
    options = []
    for path, _, leaf in _leaves(settings):
        if isinstance(leaf, str) and HIDDEN in leaf:
            keys = takewhile(lambda key: isinstance(key, str), path)
            options.append(".".join(key for key in keys if key != "init_args"))
    return list(dict.fromkeys(options))


def refuse_hidden(settings: Any) -> None:
    """Ask for the credentials that a checkpoint or a run's config has left out."""
    if options := hidden_options(settings):
        raise ConfigError(
            f"Credentials are never saved, and {', '.join(options)} held one. Give it again; on the command line, "
            f"as --{options[0]}."
        )


def _credentials(settings: Any) -> Iterator[tuple[_Path, Any, str]]:
    """The path and value of each credential, and the text to write in its place."""
    variables = None
    for path, names, value in _leaves(settings):
        if type(value) not in (str, int):
            continue
        is_list_item = bool(path) and isinstance(path[-1], int)
        is_in_group = any(map(_GROUPS.search, names if is_list_item else names[:-1]))
        if _is_credential(names[-1], value) or (type(value) is str and value and is_in_group):
            yield path, value, HIDDEN
        elif type(value) is str and HIDDEN not in value:
            if variables is None and len(value) >= _MIN_VARIABLE_LENGTH:  # most settings never need this scan
                variables = _secret_variables()
            if (shown := _hide_parts(value, variables or [])) != value:
                yield path, value, shown


def _hide_parts(text: str, secrets: list[str]) -> str:
    """Hide only the secret parts of a text, because the rest may tell two runs apart."""
    for found in reversed(list(_IN_TEXT.finditer(text))):
        start, end = found.span(found.lastindex or 0)
        text = text[:start] + HIDDEN + text[end:]
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    return text


def _secret_variables() -> list[str]:
    """Values such as that of `OPENAI_API_KEY`, which are credentials under any name. The longest comes first."""
    variables = {name: text for name, text in os.environ.items() if name != "PWD" and len(text) >= _MIN_VARIABLE_LENGTH}
    return sorted((text for name, text in variables.items() if _is_credential(name, text)), key=len, reverse=True)


def _is_credential(name: str, value: str | int) -> bool:
    word, is_password = _read_name(name)
    if isinstance(value, int):  # a password of digits, as YAML reads it
        return is_password and word != "pass" and value >= 1000
    if word in ("token", "secret", "auth") and not is_password:  # but not a ticker, a short word or a <pad>
        return not re.fullmatch(r"\D{0,7}|<.*>|\[.*\]", value)
    if word == "key" and not is_password:  # but not image_key="robot0_agentview_image"
        return any(len(run) >= 12 and not run.isalpha() for run in re.findall(r"[A-Za-z0-9]+", value))
    return is_password and bool(value)


@lru_cache(maxsize=1024)
def _read_name(name: str) -> tuple[str, bool]:
    """The name's last word, and whether the name alone marks a credential."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()) or [""]
    return words[-1], any(_PASSWORD.fullmatch("_".join(words[-count:])) for count in (1, 2))


def _leaves(value: Any, path: _Path = (), names: tuple[str, ...] = ("",)) -> Iterator[tuple[_Path, Any, Any]]:
    """The path, the names above it and the value of all but the floats in nested mappings, lists and tuples."""
    if not (children := _children(value)):
        yield path, names, value
    is_header = type(value) in (list, tuple) and len(value) == 2 and type(value[0]) is str and _read_name(value[0])[1]
    for key, child in children:
        if type(child) is float:  # never a credential, and there may be a great many
            continue
        if isinstance(key, str):
            yield from _leaves(child, (*path, key), (*names, key))
        elif is_header and key == 1:  # as in ("Authorization", "Token abc")
            yield from _leaves(child, (*path, key), (*names, value[0]))
        else:  # an item of a list goes by the list's name
            yield from _leaves(child, (*path, key), names)


def _children(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    return list(enumerate(value)) if type(value) in (list, tuple) else []


def _replaced(value: Any, path: _Path, new: Any) -> Any:
    if not path:
        return new
    items = {key: _replaced(child, path[1:], new) if key == path[0] else child for key, child in _children(value)}
    return items if isinstance(value, Mapping) else type(value)(items.values())
