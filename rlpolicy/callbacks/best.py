"""MOVED."""

from rlpolicy.callbacks.checkpoint import LEARNER_RETURN  # noqa: F401
from rlpolicy.callbacks.checkpoint import BestCheckpoint as Best  # noqa: F401
