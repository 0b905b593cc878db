"""`rlpolicy fit --seeds`: one run for each seed, `--jobs` at a time.

Each is a process of its own, so nothing that one leaves in a module can reach the next, and Lightning can start
further ranks from its command line. This process only waits, and imports neither torch nor Lightning.
"""

import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import TextIO

from rlpolicy.arguments import count
from rlpolicy.cli.config import describes_a_job, root_folder
from rlpolicy.cli.parser import CommandLine, Parser, read_command_line
from rlpolicy.cli.scores import SCORES_FILE, Scores, read_scores, score_table
from rlpolicy.credentials import hidden_in_text
from rlpolicy.errors import ConfigError
from rlpolicy.stop_signals import STOP_SIGNALS, exit_status
from rlpolicy.yaml_files import scalar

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


class _Jobs:
    """Runs a process for each seed, and passes signals on to them. None starts after a failure or a signal.

    Args:
        arguments: Those of `fit`, without the seed.
        side_by_side: Runs overlap, so each gets one thread, and its seed before each line that it prints.
        folder: Where the runs leave their scores.

    Attributes:
        failures: The exit status, as a shell would give it, of each seed that failed.
        scores: Those of each seed that has finished.
    """

    def __init__(self, arguments: list[str], side_by_side: bool, folder: Path) -> None:
        self.stopped_by: signal.Signals | None = None
        self.failures: dict[int, int] = {}
        self.scores: dict[int, Scores] = {}
        self._arguments, self._side_by_side, self._folder = arguments, side_by_side, folder
        self._processes: list[subprocess.Popen[str]] = []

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
        # SLURM's call to requeue counts too: the current runs may go on, but the job has no time for another seed.
        self.stopped_by = self.stopped_by or signal.Signals(number)
        # After Ctrl-C at a terminal a run gets the signal twice. It takes two that close for one press.
        for process in self._processes if sys.platform != "win32" else ():
            process.send_signal(number)

    def train(self, seed: int, title: str) -> None:
        """Run one seed to its end, unless the command is stopping."""
        if self.failures or self.stopped_by is not None:
            return
        _say(title, sys.stdout)
        file = self._folder / f"{seed}.json"
        variables, pipe = {**os.environ, SCORES_FILE: str(file)}, None
        if self._side_by_side:
            variables, pipe = {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"} | variables, subprocess.PIPE
        command = [sys.executable, "-m", "rlpolicy", "fit", *self._arguments, "--seed", str(seed)]
        with subprocess.Popen(command, env=variables, stdout=pipe, stderr=pipe, errors="replace") as process:
            self._processes.append(process)
            if self.stopped_by is not None:  # it came while the process was being made
                process.terminate()
            with ThreadPoolExecutor(2) as relays:
                relays.submit(_relay, seed, process.stdout or (), sys.stdout)
                relays.submit(_relay, seed, process.stderr or (), sys.stderr)
        if status := process.returncode:
            self.failures[seed] = status if status > 0 else 128 - status
        elif self.stopped_by is None:
            self.scores[seed] = read_scores(file)


def _say(line: str, stream: TextIO) -> None:
    with suppress(OSError):  # Ctrl-C has ended the reader of a pipe too
        print(f"{line}\n", end="", file=stream, flush=True)  # in one write, so that threads do not mix their lines


def _relay(seed: int, lines: Iterable[str], stream: TextIO) -> None:
    for line in lines:
        _say(f"[seed {seed}] {line.rstrip()}", stream)


def run(arguments: Sequence[str]) -> None:
    """Train each seed, and print their scores."""
    seeds, others = take_seeds(arguments)
    parser = Parser("fit", add_help=False)
    parser.add_argument("--jobs", type=scalar, default=1)
    options, others = parser.parse_known_args(others)
    at_once, line = min(count("--jobs", options.jobs), len(seeds)), read_command_line(others)
    _check(line)
    with tempfile.TemporaryDirectory() as folder:
        jobs = _Jobs(others, at_once > 1, Path(folder))
        titles = [f"Seed {seed} ({place} of {len(seeds)})" for place, seed in enumerate(seeds, 1)]
        with jobs.listening(), ThreadPoolExecutor(at_once) as pool:
            for job in [pool.submit(jobs.train, *pair) for pair in zip(seeds, titles, strict=True)]:
                while wait([job], timeout=0.1).not_done:  # a signal that another thread gets does not wake this one
                    pass
                job.result()
    if unfinished := [seed for seed in seeds if seed not in jobs.scores]:
        status = jobs.failures[min(jobs.failures)] if jobs.stopped_by is None else exit_status(jobs.stopped_by)
        if status != 2:  # which is a bad option that the run has explained
            again = [
                "rlpolicy",
                "fit",
                *arguments,
                *([] if line.settings.get("ckpt_path") else ["--ckpt_path", "last"]),
            ]
            command = shlex.join(hidden_in_text(word, line.flags) for word in again)
            _say(f"Stopped at seed {unfinished[0]}. Go on with all seeds: {command}", sys.stdout)
        raise SystemExit(status)
    root = root_folder(line.settings)
    root = os.path.join(os.curdir, root) if root.startswith("-") else root
    advice = f"Compare them: {shlex.join(['rlpolicy', 'report', root, '--output', 'report.html'])}"
    print("", *score_table({seed: jobs.scores[seed] for seed in seeds}), advice, sep="\n")
