"""How much memory this process may use, and refusing what would need more."""

import math
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rlpolicy.errors import ConfigError

if sys.platform != "win32":
    import resource

_GROUPS, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


class Need(NamedTuple):
    """The least memory that one part of a run takes.

    Attributes:
        size: The bytes that it fills.
        what: The part, as the subject of a sentence.
        fix: Sentences on what makes it large, and what to change.
        spare: Further bytes that it reserves, but will not fill in this run.
    """

    size: int
    what: str
    fix: str
    spare: int = 0


class Limit(NamedTuple):
    """So many bytes, and the words for who says so."""

    size: float
    who: str


def _machine() -> Limit:
    size = math.inf if sys.platform == "win32" else os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return Limit(size, "this machine has")


def memory_limit() -> Limit:
    """What this process and its fellow ranks may fill together."""
    limits = [_machine()]
    with suppress(OSError):
        for line in _OWN_GROUPS.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            # A control group obeys its parents too. Version 1 has a tree for each controller, and version 2 has one.
            name = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controllers)
            for folder in (own := Path(group.lstrip("/")), *own.parents) if name else ():
                with suppress(OSError, ValueError):
                    size = int((_GROUPS / controllers / folder / str(name)).read_text())
                    limits.append(Limit(size, "this container or job may use"))
    return min(limits)


def address_limit() -> Limit:
    """What this one process may reserve, whether or not it fills it."""
    if sys.platform == "win32" or (size := resource.getrlimit(resource.RLIMIT_AS)[0]) == resource.RLIM_INFINITY:
        return _machine()
    return min(_machine(), Limit(size, "ulimit -v allows"))


def refuse_past_memory(needs: Sequence[Need], ranks: int = 1) -> None:
    """Stop unless so many ranks can each have all of `needs`. The message names the largest."""
    _refuse_past(address_limit(), [need._replace(size=need.size + need.spare) for need in needs], 1)
    _refuse_past(memory_limit(), needs, ranks)


def _refuse_past(limit: Limit, needs: Sequence[Need], ranks: int) -> None:
    if (total := ranks * sum(need.size for need in needs)) > limit.size:
        largest = max(needs)
        own, whole, most = (f"{size / 1e9:,.1f} GB" for size in (largest.size, total, limit.size))
        rest = "" if own == whole else f", and the run {whole}" + (f" on its {ranks} ranks" if ranks > 1 else "")
        raise ConfigError(f"{largest.what} needs {own} of memory{rest}, but {limit.who} {most}. {largest.fix}")
