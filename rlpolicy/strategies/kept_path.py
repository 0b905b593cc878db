"""Which path a run is on, in its checkpoints."""

from typing import Any

from lightning.pytorch import Callback

from rlpolicy.checkpoints.format import KEY
from rlpolicy.strategies.fused import FusedPath


class KeepPath(Callback):
    """Keeps a resumed run of unchanged length on its path, because the two paths round differently."""

    @staticmethod
    def _length(trainer: Any) -> list[int | None]:
        return [trainer.max_epochs, trainer.max_steps] if trainer.total_steps is None else [trainer.total_steps]

    def on_save_checkpoint(self, trainer: Any, policy: Any, checkpoint: dict[str, Any]) -> None:
        fused = getattr(trainer.strategy, "fused", False)
        checkpoint.setdefault(KEY, {})["path"] = {"fused": fused, "run_length": self._length(trainer)}

    def on_load_checkpoint(self, trainer: Any, policy: Any, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get(KEY, {}).get("path")
        if isinstance(trainer.strategy, FusedPath) and isinstance(saved, dict):
            is_same_run = saved.get("run_length") == self._length(trainer)
            trainer.strategy.was_fused = saved.get("fused") is True if is_same_run else None
