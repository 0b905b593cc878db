"""A run's `job.json`: which job has the folder, even before a checkpoint, and where an error last ended it."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from rlpolicy.checkpoints.outputs import whole_file

NAME = "job.json"
VERSION = 1


@dataclass
class JobFile:
    """Its content.

    Attributes:
        job: The hashes of the job's settings.
        failed_at: The policy's steps when an error last ended the run.
        failures: How many submissions in a row have ended there.
    """

    job: dict[str, str] = field(default_factory=dict)
    failed_at: int = -1
    failures: int = 0

    @classmethod
    def read(cls, folder: Path) -> "JobFile":
        """A blank one if the folder has none. No result is stored in it, so a damaged one counts as none."""
        try:
            with (folder / NAME).open("rb") as file:
                saved = json.loads(file.read(2**16))
            return cls(dict(saved["job"]), int(saved["failed_at"]), min(int(saved["failures"]), 10**6))
        except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError):
            return cls()

    def is_same_job(self, other: "JobFile") -> bool:
        """As in `Job.difference`, a setting that only one has is not compared."""
        shared = self.job.keys() & other.job.keys()
        return bool(shared) and all(self.job[name] == other.job[name] for name in shared)

    def write(self, folder: Path) -> None:
        """Write it, unless the disk refuses, which the checkpoints report."""
        with suppress(OSError), whole_file(folder / NAME, keep_suffix=False) as temporary:
            temporary.write_text(json.dumps({"format_version": VERSION} | asdict(self)))
