import ast
from collections import Counter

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


def package_nodes():
    for path in sorted((ROOT / "rlpolicy").rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            yield path.name, node


def test_no_two_classes_share_a_name():
    names = Counter(node.name for _, node in package_nodes() if isinstance(node, ast.ClassDef))
    assert names["Policy"] == 1
    assert [name for name, count in names.items() if count > 1] == []


def patches(node):
    if isinstance(node, ast.Attribute):
        return isinstance(node.ctx, ast.Store) and node.attr == "__class__"
    return isinstance(node, ast.Import | ast.ImportFrom) and "mock" in ast.unparse(node)


def test_the_package_neither_changes_a_class_nor_mocks():
    for code in ("env.__class__ = Other", "from unittest import mock"):
        assert any(map(patches, ast.walk(ast.parse(code))))
    assert [(name, node.lineno) for name, node in package_nodes() if patches(node)] == []
