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
        size: In bytes.
        what: The part, as the subject of a sentence.
        fix: Sentences on what makes it large, and what to change.
    """

    size: int
    what: str
    fix: str


def memory_limit() -> tuple[float, str]:
    """The bytes that this process may use, and the words for who says so."""
    if sys.platform == "win32":
        return math.inf, "this machine has"
    limits = [(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), "this machine has")]
    with suppress(OSError):
        for line in _OWN_GROUPS.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            # A control group obeys its parents too. Version 1 has a tree for each controller, and version 2 has one.
            name = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controllers)
            for folder in (own := Path(group.lstrip("/")), *own.parents) if name else ():
                with suppress(OSError, ValueError):
                    size = int((_GROUPS / controllers / folder / str(name)).read_text())
                    limits.append((size, "this container or job may use"))
    if (size := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append((size, "ulimit -v allows"))
    return min(limits)


def refuse_past_memory(needs: Sequence[Need], ranks: int = 1) -> None:
    """Stop unless so many ranks can each have all of `needs`. The message names the largest."""
    total, largest, (limit, who) = ranks * sum(need.size for need in needs), max(needs), memory_limit()
    if total > limit:
        own, whole = f"{largest.size / 1e9:,.1f} GB", f"{total / 1e9:,.1f} GB"
        rest = "" if own == whole else f", and the run {whole}" + (f" on its {ranks} ranks" if ranks > 1 else "")
        raise ConfigError(f"{largest.what} needs {own} of memory{rest}, but {who} {limit / 1e9:,.1f} GB. {largest.fix}")
