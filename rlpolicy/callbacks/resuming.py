"""What `fit` does with the checkpoint that it resumes. Checks come first, so that bad input leaves no folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback

from rlpolicy.checkpoints.files import read_checkpoint
from rlpolicy.checkpoints.format import KEY
from rlpolicy.checkpoints.jobs import is_of_the_same_run
from rlpolicy.data.resuming import say_in_doubt
from rlpolicy.errors import CheckpointError, shown_path
from rlpolicy.policy.policy import Policy
from rlpolicy.version import __version__


def resume(trainer: Any, policy: Policy, path: str, is_last: bool) -> str | None:
    """Load the policy from `path`. If that is the last checkpoint of a job that has ended early, say so."""
    checkpoint = read_checkpoint(path)
    policy.on_load_checkpoint(checkpoint)
    policy.load_state_dict(checkpoint["state_dict"], strict=policy.strict_loading)
    if not checkpoint.get("optimizer_states"):
        raise CheckpointError(
            f"{shown_path(path)} holds weights only, so its run cannot resume. To train them further with a "
            "new optimizer, fit the policy that rp.load returns."
        )
    trainer.run_folder.resume_job(checkpoint, path)
    if not is_last:
        return None
    trainer.print(f"Resuming {shown_path(path)} at step {policy.counters.steps:,}.")
    trainer.last_checkpoint.last_model_path = path
    rule = trainer.run_folder.has_ended(trainer, checkpoint)
    return rule and f"{rule} has ended this run. To go on, give its folder as ckpt_path."


def past_the_end(total_steps: int | None, policy: Policy) -> str | None:
    """If the policy has its steps already, say so."""
    if total_steps is None or policy.counters.steps < total_steps:
        return None
    return (
        f"the policy has {policy.counters.steps:,} steps already, and total_steps ({total_steps:,}) counts from its "
        "first. Raise total_steps to go on."
    )


@contextmanager
def starting_afresh(trainer: Any) -> Iterator[None]:
    """Under SLURM, Lightning would otherwise resume any job's `hpc_ckpt_N.ckpt` that is in the folder."""
    connector = trainer._checkpoint_connector
    connector._ckpt_path, connector._user_managed = None, True
    try:
        yield
    finally:
        connector._user_managed = False


class ForgetForeignPaths(Callback):
    """`ModelCheckpoint` deletes or replaces the files that its saved state names. It gets only this run's own."""

    def on_load_checkpoint(self, trainer: Any, policy: Any, checkpoint: dict[str, Any]) -> None:
        is_own = partial(is_of_the_same_run, checkpoint=checkpoint, source=Path(trainer.ckpt_path))
        for state in checkpoint["callbacks"].values():
            if not (isinstance(state, dict) and "best_model_path" in state):
                continue
            for name in ("best_model_path", "last_model_path", "kth_best_model_path"):
                if not is_own(state.get(name)):
                    state[name] = ""
            # With one fewer than it keeps, the callback does not look at kth_best_model_path.
            kept = state.get("best_k_models", {})
            state["best_k_models"] = {path: x for path, x in kept.items() if is_own(path)}


class NoticeOtherRounding(Callback):
    """Says so when a run is resumed under conditions that round differently, such as another version of torch."""

    def __init__(self) -> None:
        self._conditions: dict[str, Any] = {}
        self._saved: Any = None

    def on_load_checkpoint(self, trainer: Any, policy: Any, checkpoint: dict[str, Any]) -> None:
        self._saved = checkpoint[KEY].get("conditions") or {"rlpolicy version": "an earlier one"}

    def on_train_epoch_start(self, trainer: Any, policy: Any) -> None:
        self._conditions = {
            "rlpolicy version": __version__,
            "torch version": str(torch.__version__),
            "device": policy.device.type,
            "instruction set": torch.backends.cpu.get_cpu_capability(),
            "number of threads": torch.get_num_threads(),
            "path": getattr(trainer.strategy, "path", "stock"),
        }
        saved, self._saved = self._saved, None
        for name, own in self._conditions.items() if isinstance(saved, dict) and trainer.is_global_zero else ():
            if saved.get(name, own) != own:
                say_in_doubt(trainer, f"the {name} was {saved[name]}, and is {own}")
                return

    def on_save_checkpoint(self, trainer: Any, policy: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint.setdefault(KEY, {})["conditions"] = self._conditions or self._saved
