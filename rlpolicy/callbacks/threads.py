"""Training small networks on one thread."""

import os
from typing import Any

import torch
from lightning.pytorch import Callback

# Weights times minibatch rows. Below this, an operation is over before threads have met.
_SMALL = 5e7


class OneThreadWhenSmall(Callback):
    """More threads gain nothing on a small network, and on a busy machine their waiting slows it tenfold.

    `OMP_NUM_THREADS` overrides this. torch's own setting is back when the run ends.
    """

    def __init__(self) -> None:
        self._before: int | None = None

    def on_train_start(self, trainer: Any, policy: Any) -> None:
        rows = getattr(trainer.train_dataloader, "minibatch_size", _SMALL)
        work = sum(weight.numel() for weight in policy.parameters()) * rows
        if work < _SMALL and "OMP_NUM_THREADS" not in os.environ:
            self._before = torch.get_num_threads()
            torch.set_num_threads(1)

    def on_train_end(self, trainer: Any, policy: Any) -> None:
        if self._before is not None:
            torch.set_num_threads(self._before)
            self._before = None

    def on_exception(self, trainer: Any, policy: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, policy)
