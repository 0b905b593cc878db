"""Chooses the command, and turns errors into one message. It imports nothing heavy."""

import atexit
import errno
import gc
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module

from rlpolicy import __version__
from rlpolicy.errors import ConfigError, RLPolicyError, did_you_mean
from rlpolicy.garbage import gc_paused

_COMMANDS = ("fit", "test", "export", "record", "inspect", "estimate", "check", "report")
_HELP = """\
usage: rlpolicy COMMAND [options]

Reinforcement learning in pure PyTorch on Lightning.

commands:
  check     try an environment with random actions, and report its faults
  fit       train a policy, or resume from a checkpoint
  test      play episodes with a checkpoint, and report the returns
  export    write a checkpoint's policy as ONNX or torch.export
  record    write a policy's episodes to files, or film them
  inspect   describe recorded data
  estimate  estimate a policy's return from recorded data, without running it
  report    compare runs on one HTML page, with curves across seeds

examples:
  rlpolicy fit --model PPO --env CartPole-v1 --total_steps 100000
  rlpolicy fit --config ppo/cartpole --seed 1
  rlpolicy test --ckpt_path runs/version_0/checkpoints/last.ckpt --episodes 20
  rlpolicy fit --config ppo/cartpole --seeds 0-4 --jobs 2
  rlpolicy report runs --output report.html

`rlpolicy COMMAND --help` lists a command's options, and `rlpolicy --version` prints the version."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` (by default the process's own), and return the exit status."""
    command, *arguments = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help", "--version"):
        print(f"rlpolicy {__version__}" if command == "--version" else _HELP)
        return 0
    try:
        if command not in _COMMANDS:
            raise ConfigError(
                f"There is no command {command!r}.{did_you_mean(command, _COMMANDS)} "
                f"Start with one of: {', '.join(_COMMANDS)}."
            )
        flags = {argument.partition("=")[0] for argument in arguments}
        is_several = command == "fit" and "--seeds" in flags and not flags & {"-h", "--help", "--help_all"}
        with gc_paused():
            module = import_module(f"rlpolicy.cli.{'seeds' if is_several else command}")
            if argv is None:  # the process is ours, and what it has imported stays until it ends
                gc.freeze()
                atexit.register(_unfreeze_for_triton)
                warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
        try:
            module.run(arguments)
        finally:
            with suppress(BrokenPipeError):
                sys.stdout.flush()  # it may go to a file
    except (RLPolicyError, OSError) as error:
        message = str(error) if isinstance(error, RLPolicyError) else _full_disk(error)
        if message is None or os.environ.get("RLPOLICY_DEBUG"):
            raise
        print(f"error: {message}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        return 130
    return 0


def _full_disk(error: OSError) -> str | None:
    """The message for a write that found no room, whoever made it; `None` for any other error."""
    if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return None
    try:
        sys.stdout.flush()
    except OSError:
        with suppress(OSError):
            sys.stdout.close()  # or Python would try again, and complain, as it exits
    target = error.filename or "the output"
    return f"Cannot write {target}: {os.strerror(error.errno)}. Free some space, or write elsewhere."


def _unfreeze_for_triton() -> None:
    """Frozen objects are never freed, which makes the exit quick. But Triton would list its own as leaks."""
    if "triton" in sys.modules:
        gc.unfreeze()
