"""The loader that makes one Lightning epoch of one iteration."""

from collections.abc import Callable, Iterator

import torch

from rlpolicy.batch import Batch, Iteration


class IterationLoader:
    """Makes a new iteration for each pass, and hands out its minibatches.

    It has an exact length and starts work only on the first `next()`; otherwise Lightning would
    prefetch, and collect with stale weights.
    """

    def __init__(self, make: Callable[[], Iteration], updates: int, minibatch_size: int, env_steps: int) -> None:
        self._make = make
        self._updates = updates
        self.minibatch_size = minibatch_size
        self.env_steps = env_steps
        self.iteration: Iteration | None = None

    def __len__(self) -> int:
        return self._updates

    def __iter__(self) -> Iterator[Batch]:
        self.iteration = None  # frees the last rollout before the next is allocated
        self.iteration = self._make()
        for update in range(self._updates):
            yield self.iteration.minibatch(update)


def shuffled_passes(storage: Batch, minibatch_size: int, epochs: int, generator: torch.Generator) -> Iteration:
    """`epochs` passes over every row, each freshly shuffled.

    Every minibatch has one shape: a short last one is filled up with repeated rows that are not valid.
    """
    count, device = len(storage["valid"]), storage["valid"].device
    rows = torch.stack([torch.randperm(count, generator=generator) for _ in range(epochs)])
    keep = torch.ones((epochs, count + -count % minibatch_size), dtype=torch.bool)
    if count % minibatch_size:
        keep[:, count:] = False
        rows = torch.cat([rows, rows[:, : -count % minibatch_size]], 1)
    return Iteration(storage, rows.view(-1, minibatch_size).to(device), keep.view(-1, minibatch_size).to(device))
