import shlex

import pytest

from rlpolicy.cli.main import main


@pytest.fixture
def cli(capsys):
    """Runs a command in this process. Gives its output, or its error if a `status` is expected."""

    def run(command, status=0):
        try:
            code = main(shlex.split(command))
        except SystemExit as stop:
            code = stop.code
        output = capsys.readouterr()
        assert code == status, output.err
        return output.err if status else output.out

    return run
