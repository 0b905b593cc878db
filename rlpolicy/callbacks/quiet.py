"""Keeping Lightning's notices and advertisements out of a run's output. Warnings still show."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_LOGGERS = (
    "lightning.pytorch.utilities.rank_zero",
    "lightning.fabric.utilities.rank_zero",
    "lightning.fabric.utilities.distributed",
    "lightning.fabric.utilities.seed",
    "lightning.pytorch.accelerators.cuda",
    "torch._subclasses.fake_tensor",
)
_NOTICES = (
    "GPU available",
    "TPU available",
    "HPU available",
    "LOCAL_RANK",
    "Seed set to",
    "💡 Tip",
    "Restoring states",
    "Restored all states",
    "`Trainer.fit` stopped",
    "`weights_only` was not set",
    "The following callbacks returned in `LightningModule.configure_callbacks`",
    "Initializing distributed",
    "-" * 20,
)


def _is_news(record: logging.LogRecord) -> bool:
    if record.name.startswith("torch."):  # a mistake in a loss, met while tracing; the stock path raises it plainly
        return not record.getMessage().startswith("failed while attempting to run meta")
    return record.levelno > logging.INFO or not any(notice in record.getMessage() for notice in _NOTICES)


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Drop the routine notices within this block."""

    def keep(record: logging.LogRecord) -> bool:  # its own object, so that blocks can nest
        return _is_news(record)

    for name in _LOGGERS:
        logging.getLogger(name).addFilter(keep)
    try:
        with warnings.catch_warnings():
            # Lightning's own use of a torch class that is deprecated; a user can do nothing about it.
            warnings.filterwarnings("ignore", r".*isinstance\(treespec, LeafSpec\)")
            # Metrics are logged every iteration, however few updates it has.
            warnings.filterwarnings("ignore", r"The number of training batches \(\d+\) is smaller")
            # Target networks are, on purpose.
            warnings.filterwarnings("ignore", r"Found \d+ module\(s\) in eval mode")
            # The strategy says in one line why a loss could not be traced.
            warnings.filterwarnings("ignore", "Dynamo (does not know how to trace|detected a call to)")
            yield
    finally:
        for name in _LOGGERS:
            logging.getLogger(name).removeFilter(keep)
