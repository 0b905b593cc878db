"""Follows a page as a reader would: its blocks in order, in one folder and one Python session."""

import importlib
import io
import re
import shlex
import sys
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from rlpolicy.cli.main import main
from rlpolicy.yaml_files import parse_yaml
from tests.docs.pages import blocks
from tests.toys import ROOT

_COMMAND = re.compile(r"(?:scripts/run |python -m )?rlpolicy ")
_FILE_NAME = re.compile(r"# (\w+)\.py\n")
_SECTIONS = {"model", "data", "trainer", "total_steps"}


@dataclass(frozen=True)
class Step:
    """A Python or YAML block, or one `rlpolicy` command. No other program on a page is ever started."""

    language: str
    text: str
    place: str


def steps_of(page):
    steps = []
    for block in blocks(page):
        place = f"{page}:{block.line}"
        if block.language in ("python", "yaml"):
            steps.append(Step(block.language, block.text, place))
        elif block.language == "bash":
            lines = block.text.replace("\\\n", "").splitlines()
            steps += [Step("bash", line[found.end() :], place) for line in lines if (found := _COMMAND.match(line))]
        else:
            assert block.language in ("", "text", "csv", "json"), f"{place}: nothing runs {block.language} blocks"
            assert block.language or not _COMMAND.match(block.text), f"{place}: mark it as bash, so that it runs"
    return steps


def command(line):
    """What `rlpolicy LINE` prints. It must succeed."""
    words = shlex.split(line, comments=True)
    words, target = (words[:-2], words[-1]) if words[-2:-1] == [">"] else (words, None)
    with redirect_stdout(io.StringIO()) as printed:
        try:
            status = main(words)
        except SystemExit as stop:  # --help and --print_config
            status = stop.code
    assert not status, f"rlpolicy {line} exited with {status}"
    if target:
        Path(target).write_text(printed.getvalue())
    return printed.getvalue()


class Reader:
    """
    Args:
        shorten: Rewrites a step's text, or that of a file in `examples`, to make it quicker.

    Attributes:
        names: What the Python blocks have defined.
        printed: Each command's output.
    """

    def __init__(self, shorten=str):
        self.shorten, self.names, self.printed = shorten, {"__name__": "__main__"}, []
        Path("examples").mkdir()
        for file in (ROOT / "examples").glob("*.py"):
            Path("examples", file.name).symlink_to(file)
        for file in (ROOT / "examples").glob("*.yaml"):
            Path("examples", file.name).write_text(shorten(file.read_text()))

    def follow(self, steps):
        with _own_modules():
            for step in steps:
                try:
                    getattr(self, f"_{step.language}")(self.shorten(step.text), step.place)
                except Exception as error:
                    error.add_note(f"in the block at {step.place}")
                    raise
        return self

    def _bash(self, line, place):
        self.printed.append(command(line))

    def _python(self, text, place):
        """A block that begins with a file's name is saved, for later steps to import."""
        if found := _FILE_NAME.match(text):
            Path(f"{found[1]}.py").write_text(text)
            importlib.invalidate_caches()
            self.names[found[1]] = importlib.import_module(found[1])
        else:
            exec(compile(text, place, "exec"), self.names)

    def _yaml(self, text, place):
        """A config, or a part of one, also goes through `fit`'s parser, which refuses an unknown option."""
        if _SECTIONS & set(parse_yaml(text, place)):
            Path("block.yaml").write_text(text)
            command("fit --config block.yaml --print_config")


@contextmanager
def _own_modules():
    """The folder's files can be imported, and are forgotten afterwards: another page may use their names."""
    folder, path = Path.cwd(), list(sys.path)
    sys.path.append(str(folder))
    try:
        yield
    finally:
        sys.path[:] = path
        for file in folder.glob("*.py"):
            sys.modules.pop(file.stem, None)
