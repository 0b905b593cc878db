"""`rlpolicy fit --seeds`: one run for each seed, in turn.

Each is a process of its own, so nothing that one leaves in a module can reach the next, and Lightning can start
further ranks from its command line. This process only waits, and imports neither torch nor Lightning.
"""

import os
import re
import shlex
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from types import FrameType

from rlpolicy.arguments import count
from rlpolicy.cli.config import describes_a_job, root_folder
from rlpolicy.cli.parser import CommandLine, read_command_line
from rlpolicy.credentials import hidden_in_text
from rlpolicy.errors import ConfigError
from rlpolicy.stop_signals import STOP_SIGNALS, exit_status

MAX_SEEDS = 1000

_FORMS = "Write a list, as in --seeds 0 1 2, or a range, as in --seeds 0-4."


def take_seeds(arguments: Sequence[str]) -> tuple[list[int], list[str]]:
    """The seeds, and the other arguments, which each run gets as they were typed."""
    values, others, follows_flag = [], [], False
    for argument in arguments:
        flag, equals, value = argument.partition("=")
        if flag == "--seeds":
            values.append(value)
            follows_flag = not equals
        elif follows_flag and not re.match(r"-\D", argument):
            values.append(argument)
        else:
            others.append(argument)
            follows_flag = False
    words = re.findall(r"[^\s,\[\]]+", " ".join(values))
    if not words:
        raise ConfigError(f"--seeds needs seeds after it. {_FORMS}")
    seeds: list[int] = []
    for word in words:
        found = re.fullmatch(r"([0-9]{1,12})(?:-([0-9]{1,12}))?", word)
        if not found or (first := int(found[1])) > (last := int(found[2] or found[1])):
            raise ConfigError(f"--seeds cannot take {word!r:.40}. {_FORMS}")
        if len(seeds) + last - first >= MAX_SEEDS:
            raise ConfigError(f"--seeds takes at most {MAX_SEEDS:,} seeds. Name fewer.")
        seeds += range(first, count("Each of --seeds", last, 0, 2**32 - 1) + 1)
    if len(words) == 1 and words[0].isdecimal():
        as_count = f"--seeds 0-{seeds[0] - 1} for {seeds[0]} seeds, or " if seeds[0] > 1 else ""
        raise ConfigError(
            f"--seeds {seeds[0]} could be a count or a seed. Write {as_count}--seed {seeds[0]} for one run."
        )
    if repeated := [seed for seed, times in Counter(seeds).items() if times > 1]:
        raise ConfigError(f"--seeds has {repeated[0]} twice, which would repeat a run. Keep one.")
    return seeds, others


def _check(line: CommandLine) -> None:
    """Refuse the options that cannot go with several seeds."""
    settings = line.settings
    if "seed_everything" in line.flags:
        raise ConfigError("--seed is for one run, and --seeds for several. Give one of them.")
    if any(argument.partition("=")[0] == "--print_config" for argument in line.rest):
        raise ConfigError("A config describes one run, so --print_config takes --seed, not --seeds.")
    if settings.get("ckpt_path") not in (None, "last"):
        raise ConfigError("A checkpoint belongs to one seed. Resume --seeds with --ckpt_path last, or use --init_from.")
    if settings.get("ckpt_path") == "last" and not describes_a_job(settings):
        raise ConfigError("To resume --seeds, repeat the whole command, with its --config or --env.")
    sizes = [os.environ.get("WORLD_SIZE"), settings.get("trainer", {}).get("num_nodes")]
    if os.environ.get("SLURM_JOB_NAME") not in ("bash", "interactive"):  # which is Lightning's rule
        sizes.append(os.environ.get("SLURM_NTASKS"))
    if any(str(size).isdecimal() and int(str(size)) > 1 for size in sizes):
        raise ConfigError(
            "--seeds cannot keep ranks in step that torchrun or SLURM has started, or that are on several nodes. "
            "Submit one job for each --seed, or use --trainer.devices alone."
        )


class _Runner:
    """Runs one process at a time, and passes signals on to it."""

    def __init__(self) -> None:
        self.stopped_by: signal.Signals | None = None
        self._process: subprocess.Popen[bytes] | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        heard = [number for number in STOP_SIGNALS if signal.getsignal(number) is not signal.SIG_IGN]
        before = {number: signal.signal(number, self._pass_on) for number in heard}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _pass_on(self, number: int, frame: FrameType | None) -> None:
        # SLURM's call to requeue counts too: the current run may go on, but the job has no time for another seed.
        self.stopped_by = self.stopped_by or signal.Signals(number)
        # After Ctrl-C at a terminal the run gets the signal twice. It takes two that close for one press.
        if self._process is not None and sys.platform != "win32":
            self._process.send_signal(number)

    def run(self, arguments: list[str]) -> int:
        """The exit status, as a shell would give it."""
        self._process = subprocess.Popen([sys.executable, "-m", "rlpolicy", *arguments])
        if self.stopped_by is not None:  # it came while the process was being made
            self._process.terminate()
        status = self._process.wait()
        return status if status >= 0 else 128 - status


def run(arguments: Sequence[str]) -> None:
    """Train each seed, and stop at the first that does not finish."""
    seeds, others = take_seeds(arguments)
    line, runner = read_command_line(others), _Runner()
    _check(line)
    with runner.listening():
        for place, seed in enumerate(seeds, 1):
            status = 0
            if runner.stopped_by is None:
                print(f"Seed {seed} ({place} of {len(seeds)})", flush=True)
                status = runner.run(["fit", *others, "--seed", str(seed)])
            if status == 2 and runner.stopped_by is None:  # a bad option, which the run has explained
                raise SystemExit(status)
            if status or runner.stopped_by is not None:
                resume = [] if line.settings.get("ckpt_path") else ["--ckpt_path", "last"]
                again = ["rlpolicy", "fit", *arguments, *resume]
                command = shlex.join(hidden_in_text(word, line.flags) for word in again)
                with suppress(OSError):  # Ctrl-C has ended the reader of a pipe too
                    print(f"Stopped at seed {seed}. Go on with all seeds: {command}", flush=True)
                raise SystemExit(status if runner.stopped_by is None else exit_status(runner.stopped_by))
    root = root_folder(line.settings)
    root = os.path.join(os.curdir, root) if root.startswith("-") else root
    print(f"Compare them: {shlex.join(['rlpolicy', 'report', root, '--output', 'report.html'])}")
