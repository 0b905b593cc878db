"""Errors whose message names the cause and the fix. The command line prints them without a traceback."""

import os
import traceback
from collections.abc import Iterable
from difflib import get_close_matches


class RLPolicyError(Exception):
    """Base of every error that rlpolicy raises on purpose."""


class ConfigError(RLPolicyError, ValueError):
    """An option, a config file or a combination of them cannot work."""


class CheckpointError(RLPolicyError, ValueError):
    """A checkpoint cannot be read, written or used here."""


class EnvError(RLPolicyError, ValueError):
    """An environment returned something that its spaces or Gymnasium's API rule out."""


class DataError(RLPolicyError, ValueError):
    """Recorded data cannot be read, written or learned from."""


class StorageError(RLPolicyError, OSError):
    """The store behind a URL cannot be reached, or refuses. `strerror` is the reason alone."""


class NonFiniteError(RLPolicyError, FloatingPointError):
    """An observation, reward, loss or weight is NaN or infinite."""


def did_you_mean(name: object, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the known name nearest to `name`; or nothing."""
    by_lower_case = {option.lower(): option for option in known}
    nearest = get_close_matches(str(name).lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""


def printable(text: str) -> str:
    """`text` with its control characters spelt out, so that a terminal does not obey them."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def summarize(error: BaseException) -> str:
    """An error from someone else's code in one line, with the place where it was raised."""
    text = f"{type(error).__name__}: {error}"
    frames = traceback.extract_tb(error.__traceback__)
    if frames and not isinstance(error, SyntaxError):
        text += f" ({frames[-1].filename}, line {frames[-1].lineno})"
    return text


def shown_path(path: object) -> str:
    """`path` for people: from the current folder, if it lies in there."""
    return str(path).removeprefix(os.path.join(os.getcwd(), ""))
