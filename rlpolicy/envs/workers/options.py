"""The settings of worker processes."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlpolicy.arguments import count, positive_or_none
from rlpolicy.errors import ConfigError

DEFAULT_TIMEOUT = 120.0
MAX_WORKERS = 1024
_QUOTA = Path("/sys/fs/cgroup/cpu.max")


@dataclass(frozen=True)
class WorkerOptions:
    """A DataModule's `num_workers`, `worker_timeout` and `worker_restarts`, and the ranks that share this machine."""

    count: int | None = None
    timeout: float = DEFAULT_TIMEOUT
    restarts: int = 0
    ranks: int = 1

    def shares(self, num_envs: int) -> list[range]:
        """Each worker's environments. By default there are as few workers as keep the largest share least."""
        workers = self.count or math.ceil(num_envs / math.ceil(num_envs / cores_for_each(self.ranks)))
        workers = min(workers, num_envs)
        return [range(num_envs * n // workers, num_envs * (n + 1) // workers) for n in range(workers)]


def worker_options(vectorization: str, arguments: Mapping[str, Any]) -> WorkerOptions:
    """The options among a DataModule's arguments, checked."""
    num_workers = arguments.get("num_workers")
    options = WorkerOptions(
        None if num_workers is None else count("num_workers", num_workers, 1, MAX_WORKERS),
        positive_or_none("worker_timeout", arguments.get("worker_timeout", DEFAULT_TIMEOUT)) or math.inf,
        count("worker_restarts", arguments.get("worker_restarts", 0), 0),
    )
    if vectorization != "workers" and options != WorkerOptions():
        raise ConfigError(
            f"num_workers, worker_timeout and worker_restarts need vectorization 'workers', but it is "
            f"{vectorization!r}. Set that (--data.vectorization workers), or leave them out."
        )
    return options


def cores_for_each(ranks: int) -> int:
    """A rank's share of the cores that the machine or the container has, within those that this process may use."""
    ranks = max(ranks, int(os.environ.get("LOCAL_WORLD_SIZE") or 1))  # torchrun's, known before the Trainer is
    cores = os.cpu_count() or 1
    try:
        quota, period = _QUOTA.read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):
        pass
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    return max(min(allowed, cores // ranks), 1)
