"""What comes back to a process that has spawned or forked its ranks. Lightning hands it only the weights."""

from typing import Any

from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher


class _Launcher(_MultiProcessingLauncher):
    def get_extra_results(self, trainer: Any) -> dict[str, Any]:
        return super().get_extra_results(trainer) | {
            "policy": trainer.lightning_module.checkpoint_section(),
            "last": trainer.last_checkpoint.last_model_path,
            "best": None if trainer.evaluation is None else trainer.evaluation.best,
        }

    def _recover_results_in_main_process(self, worker_output: Any, trainer: Any) -> None:
        extra = worker_output.extra
        trainer.lightning_module.take_description(extra["policy"])  # before the weights: self-play adds networks
        super()._recover_results_in_main_process(worker_output, trainer)
        trainer.last_checkpoint.last_model_path = extra["last"]
        if trainer.evaluation is not None:
            trainer.evaluation.best = extra["best"]


def hear_from_ranks(launcher: Any) -> None:
    """Under `ddp_spawn` and `ddp_fork`, have the policy's counters and the run's checkpoints come back too."""
    if type(launcher) is _MultiProcessingLauncher:
        launcher.__class__ = _Launcher
