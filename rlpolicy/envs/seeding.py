"""Independent random streams from one seed."""

from enum import IntEnum

import numpy as np

ENV_SEED_LIMIT = 2**31
"""Every seed that is derived for an environment is below this, because simulators keep theirs in a C `int`."""


class Stream(IntEnum):
    """What a derived seed is for."""

    ENVIRONMENTS = 0
    ACTIONS = 1
    MINIBATCHES = 2
    EVALUATION = 3
    PERIODIC_EVALUATION = 4


def derive_seed(seed: int, stream: Stream, *place: int) -> int:
    """A seed that no other `(seed, stream, place)` shares, as it would if they were added up.

    It has 32 bits, the most that `np.random.seed` accepts; that of an environment has 31.
    """
    derived = int(np.random.SeedSequence(seed, spawn_key=(int(stream), *place)).generate_state(1)[0])
    return derived % ENV_SEED_LIMIT if stream is Stream.ENVIRONMENTS else derived
