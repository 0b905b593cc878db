"""Lightning's validation loop, run between two iterations.

Lightning validates after an epoch's last batch, but before the epoch's end. The iteration is not complete by then:
its steps may be uncounted, and a checkpoint could not resume exactly. So that validation waits for the epoch's end.

This is private to Lightning, so check it at each upgrade.
"""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loops import _EvaluationLoop
from lightning.pytorch.trainer.states import RunningStage, TrainerFn

from rlpolicy.errors import ConfigError
from rlpolicy.policy.logs import publish


def log_scores(module: LightningModule, scores: Mapping[str, float]) -> None:
    """`self.log` for each score, unrounded. All ranks have the same ones, so their maximum is exact too."""
    if not (isinstance(scores, Mapping) and all(isinstance(score, float) for score in scores.values())):
        raise ConfigError(
            f"{type(module).__name__} has got a batch from a validation or test loader of your own. Override "
            "validation_step or test_step to score it."
        )
    if module.trainer.barebones:  # which turns self.log off
        return publish(module.trainer, scores)
    dtype = torch.float32 if module.device.type == "mps" else torch.float64
    for name, score in scores.items():
        value = torch.tensor(score, dtype=dtype, device=module.device)
        module.log(name, value, batch_size=1, reduce_fx="max", sync_dist=True, add_dataloader_idx=False)


class DeferredValidation(_EvaluationLoop):
    """The validation loop of a fit. Asked to run when an iteration's updates are over, it only notes that it is due."""

    def __init__(self, replaced: _EvaluationLoop) -> None:
        super().__init__(replaced.trainer, TrainerFn.FITTING, RunningStage.VALIDATING, False, inference_mode=False)
        self._data_source = replaced._data_source
        self.is_due = False

    def setup_data(self) -> None:
        if self._combined_loader is None or self._should_reload_val_dl:
            with warnings.catch_warnings():  # a fit that has nothing to validate gets an empty loader
                warnings.filterwarnings("ignore", "Total length of `ScoreLoader` across ranks is zero")
                super().setup_data()

    def run(self) -> list[Any]:
        trainer = self.trainer
        if trainer.sanity_checking or not (trainer.should_stop or trainer.fit_loop.epoch_loop._is_training_done):
            return super().run()
        self.is_due = True
        return []

    def use_unless_given(self, loader: Iterable[Any]) -> None:
        """Take batches from this loader, if the fit has no validation data."""
        if not self._data_source.is_defined():
            self._data_source.instance = loader

    def run_now(self) -> None:
        """Validate, unless the Trainer has that turned off. All ranks call this together, between two iterations."""
        self.is_due = False
        if self.trainer.enable_validation:
            self.trainer.validating = True
            super().run()
            self.trainer.training = True


def validation_loop(trainer: Trainer) -> DeferredValidation:
    """The Trainer's `DeferredValidation`, which it gets at the first call."""
    epochs = trainer.fit_loop.epoch_loop
    if not isinstance(epochs.val_loop, DeferredValidation):
        epochs.val_loop = DeferredValidation(epochs.val_loop)
    return epochs.val_loop


class ValidateAfterIteration(Callback):
    """Runs the validation that Lightning's own schedule asks for, once the iteration is complete and logged."""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        validation_loop(trainer).is_due = False

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loop = validation_loop(trainer)
        # Lightning does not ask after an iteration that ends early, as the last of a run may.
        if loop.is_due or (trainer.val_check_interval == 1.0 and trainer.fit_loop.epoch_loop._should_check_val_epoch()):
            loop.run_now()
