from importlinter.cli import lint_imports

import rlpolicy as rp
from tests.toys import ROOT, python


def test_imports_go_downward(monkeypatch):
    monkeypatch.chdir(ROOT)
    assert lint_imports(no_cache=True) == 0


def test_every_public_name_loads():
    assert all(getattr(rp, name).__name__ == name for name in rp.__all__)


def test_the_top_level_help_does_not_import_torch():
    result = python("-c", "import sys, rlpolicy.cli.main as m; m.main(['--help']); sys.exit('torch' in sys.modules)")
    assert result.returncode == 0
    assert "rlpolicy fit" in result.stdout
