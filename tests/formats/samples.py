"""Episodes to write, and a comparison of what is read."""

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from rlpolicy.formats.episodes import Episode, leaves, take

VECTOR, CHOICE = spaces.Box(-9, 9, (3,), np.float32), spaces.Discrete(3)


def episodes_in(observation_space=VECTOR, action_space=CHOICE, lengths=(3, 1, 6, 4), seed=0, **ids):
    """Episodes that end in turn by termination, by truncation, and by stopping."""
    rng, made = np.random.default_rng(seed), []

    def draw(space, count):
        batched = batch_space(space, count)
        batched.seed(int(rng.integers(1 << 30)))
        return batched.sample()

    for number, length in enumerate(lengths):
        obs = draw(observation_space, length + 1)
        columns = {"obs": take(obs, slice(length)), "actions": draw(action_space, length)}
        columns["rewards"] = rng.integers(-40, 40, length) / 8
        made.append(Episode(columns, take(obs, length), number % 3 == 0, number % 3 == 1, str(number), **ids))
    return made


def plain(tree):
    return None if tree is None else [(path, np.asarray(leaf).tolist()) for path, leaf in leaves(tree)]


def summary(episodes, *fields):
    """What must be equal: columns, final observations and flags, and any other `fields`."""
    return [
        (plain(e.columns), plain(e.final_obs), e.terminated, e.truncated, *(getattr(e, name) for name in fields))
        for e in episodes
    ]
