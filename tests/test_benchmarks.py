"""The scripts that compare with other libraries say what to install before they measure anything."""

import runpy
import sys

import pytest

from tests.toys import ROOT


@pytest.mark.parametrize("script", ["bench_speed.py", "bench_solve.py", "compare_own_env.py"])
def test_a_missing_peer_names_the_extra(script, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "stable_baselines3", None)
    monkeypatch.syspath_prepend(ROOT / "scripts")
    monkeypatch.setattr(sys, "argv", [script])
    with pytest.raises(SystemExit, match=r"needs stable_baselines3.*pip install -e '\.\[bench\]'"):
        runpy.run_path(str(ROOT / "scripts" / script), run_name="__main__")
    assert capsys.readouterr().out == ""
