"""Which path a run is on, in its checkpoints."""

from typing import Any

from lightning.pytorch import Callback

from rlpolicy.checkpoints.format import KEY
from rlpolicy.strategies.fused import FastPath


class KeepPath(Callback):
    """Keeps a resumed run of unchanged length on its path, because the paths round differently."""

    @staticmethod
    def _length(trainer: Any) -> list[int | None]:
        return [trainer.max_epochs, trainer.max_steps] if trainer.total_steps is None else [trainer.total_steps]

    def on_save_checkpoint(self, trainer: Any, policy: Any, checkpoint: dict[str, Any]) -> None:
        path = getattr(trainer.strategy, "path", "stock")
        checkpoint.setdefault(KEY, {})["path"] = {
            "fused": path == "fused",
            "traced": path == "traced",
            "graph": getattr(trainer.strategy, "fingerprint", None),
            "run_length": self._length(trainer),
        }

    def on_load_checkpoint(self, trainer: Any, policy: Any, checkpoint: dict[str, Any]) -> None:
        saved, strategy = checkpoint.get(KEY, {}).get("path"), trainer.strategy
        if isinstance(strategy, FastPath) and isinstance(saved, dict):
            path = next((name for name in ("fused", "traced") if saved.get(name) is True), "stock")
            strategy.resumed_path = path if saved.get("run_length") == self._length(trainer) else None
            strategy.fingerprint = saved.get("graph")
