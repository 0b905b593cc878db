"""Errors whose message names the cause and the fix. The command line prints them without a traceback."""

import os
import re
import traceback
from collections.abc import Iterable


class RLPolicyError(Exception):
    """Base of every error that rlpolicy raises on purpose.

    Attributes:
        problem: If the message also says where in a run it came, the rest.
    """

    problem: str | None = None


class ConfigError(RLPolicyError, ValueError):
    """An option, a config file or a combination of them cannot work."""


class CheckpointError(RLPolicyError, ValueError):
    """A checkpoint cannot be read, written or used here."""


class EnvError(RLPolicyError, ValueError):
    """An environment returned something that its spaces or Gymnasium's API rule out."""


class ObservationError(EnvError):
    """An observation does not fit its space."""


class MaskError(EnvError):
    """An action mask or tree is malformed, missing, or allows nothing."""


class MaskOptionError(ConfigError):
    """The policy's options do not settle, or do not suit, the environment's action masks or trees."""


class DataError(RLPolicyError, ValueError):
    """Recorded data cannot be read, written or learned from."""


class StorageError(RLPolicyError, OSError):
    """The store behind a URL cannot be reached, or refuses. `strerror` is the reason alone."""


class NonFiniteError(RLPolicyError, FloatingPointError):
    """An observation, reward, loss or weight is NaN or infinite."""


def did_you_mean(name: object, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the `nearest` known name; or nothing."""
    close = nearest(name, known)
    return "" if close is None else f" Did you mean {close!r}?"


def nearest(name: object, known: Iterable[str]) -> str | None:
    """The one known name that `name` is likely to be meant for, whatever its case and separators.

    That is a name which it misspells by a letter, or by two if it is long; or a name such as `train/entropy` of
    which it is a part. Slips seldom hit the first letter, so APPO is not taken for MAPPO.
    """
    words = _words(str(name))
    letters, options = "".join(words), {option: _words(option) for option in known}
    alike = {option: "".join(own) for option, own in options.items() if "".join(own)[:1] == letters[:1]}
    for slips in range(1 + (len(letters) > 2) + (len(letters) > 7)):
        if found := [option for option, own in alike.items() if _differ_by(letters, own, slips)]:
            break
    else:
        found = [option for option, own in options.items() if "/" in option and words and set(words) <= set(own)]
        found = [option for option in found if len(options[option]) == min(len(options[each]) for each in found)]
    return found[0] if len(found) == 1 else None


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def _differ_by(first: str, second: str, slips: int) -> bool:
    """Whether so many letters, added, dropped, changed or swapped with the next, turn one text into the other."""
    if first == second or not slips:
        return first == second
    shared = next((at for at, letter in enumerate(first) if letter != second[at : at + 1]), len(first))
    a, b = first[shared:], second[shared:]
    repairs = [(a[1:], b), (a, b[1:]), (a[1:], b[1:]), (a[1:2] + a[:1] + a[2:], b)]
    return any(_differ_by(*pair, slips - 1) for pair in repairs)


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
