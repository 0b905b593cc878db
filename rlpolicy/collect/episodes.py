"""Raw episode returns and lengths, summed across rollouts."""

import numpy as np


class EpisodeTally:
    """Remembers each environment's unfinished episode."""

    def __init__(self, num_envs: int) -> None:
        self._unfinished = np.zeros((2, num_envs))

    def add(self, rewards: np.ndarray, ends: np.ndarray, valid: np.ndarray) -> tuple[list[float], list[int]]:
        """The returns and lengths of the episodes that end in these `[time, env]` steps, oldest first."""
        steps, num_envs = rewards.shape
        # Each environment's steps in a row, with a spare last column, so that no stretch is empty.
        amounts = np.zeros((2, num_envs, steps + 1))
        amounts[0, :, :-1], amounts[1, :, :-1] = rewards.T, valid.T
        amounts[:, :, 0] += self._unfinished
        starts = np.ones((num_envs, steps + 1), bool)
        starts[:, 1:] = ends.T
        first = np.flatnonzero(starts)
        sums = np.add.reduceat(amounts.reshape(2, -1), first, axis=1)
        stop = np.append(first[1:], starts.size) % (steps + 1)
        self._unfinished = sums[:, stop == 0]
        returns, lengths = sums[:, np.argsort(stop, kind="stable")[num_envs:]]
        return returns.tolist(), lengths.astype(int).tolist()
