"""MOVED."""

from rlpolicy.envs.workers import DEFAULT_TIMEOUT, WorkerOptions, worker_options  # noqa: F401
