"""MOVED."""

from rlpolicy.callbacks.job import EXECUTION_OPTIONS as FREE  # noqa: F401
from rlpolicy.callbacks.run_folder import last_checkpoints  # noqa: F401
from rlpolicy.checkpoints.describe import outline  # noqa: F401
