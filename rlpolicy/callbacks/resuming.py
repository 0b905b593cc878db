"""What `fit` does with a checkpoint before Lightning starts, so that bad input leaves no folder behind."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rlpolicy.checkpoints.files import read_checkpoint
from rlpolicy.errors import CheckpointError
from rlpolicy.policy.base import Policy


def resume(trainer: Any, policy: Policy, path: str, is_last: bool) -> str | None:
    """Load the policy from `path`. If that is the last checkpoint of a job that has ended early, say so."""
    checkpoint = read_checkpoint(path)
    policy.on_load_checkpoint(checkpoint)
    policy.load_state_dict(checkpoint["state_dict"], strict=policy.strict_loading)
    if not checkpoint.get("optimizer_states"):
        raise CheckpointError(
            f"{path} holds weights only, so its run cannot resume. To train them further with a "
            "new optimizer, fit the policy that rp.load returns."
        )
    trainer.run_folder.resume_job(checkpoint)
    if not is_last:
        return None
    trainer.print(f"Resuming {path} at step {policy.counters.steps:,}.")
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
