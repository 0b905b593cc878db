import gc
import os

import pytest
import torch
from hypothesis import settings

from rlpolicy.strategies.fused import with_fast_path

settings.register_profile("quick", max_examples=50, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)
os.environ["SDL_VIDEODRIVER"] = "dummy"


def pytest_addoption(parser):
    parser.addoption("--build-all", action="store_true", help="build every update as C++, and do not only trace it")


def pytest_collection_finish():
    gc.freeze()  # so that collections skip what the imports made


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Each test runs in its own folder, from one seed, and leaves no environment variable behind."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(autouse=True)
def _stock_path_where_updates_are_beside_the_point(request, monkeypatch):
    """Tracing takes a second or two in each run. So in these places `auto` means stock, unless a test is marked."""
    is_beside_the_point = request.path.parent.name in ("callbacks", "checkpoints", "cli", "report", "storage")
    is_beside_the_point |= request.path.name in ("test_blocks.py", "test_warm_start.py")
    if is_beside_the_point and not request.node.get_closest_marker("default_path"):
        monkeypatch.setattr(
            "rlpolicy.trainer.with_fast_path",
            lambda chosen, name: chosen if name == "auto" else with_fast_path(chosen, name),
        )


@pytest.fixture
def unbuilt(monkeypatch):
    """The fused path as usual, but with the traced graph in place of the slow C++ build. Lists what was "built"."""
    from rlpolicy.strategies import paths, runner

    graphs = []
    monkeypatch.setattr(runner, "compile_graph", lambda graph, _: graphs.append(graph) or runner.StaticExecutor(graph))
    monkeypatch.setattr(paths, "missing_compiler_reason", lambda device: None)
    return graphs


@pytest.fixture
def long_run(monkeypatch, unbuilt):
    """`auto` takes any run for one that repays compiling."""
    monkeypatch.setattr("rlpolicy.strategies.paths.repays_compiling", lambda trainer: True)
    return unbuilt


@pytest.fixture
def fast(request):
    """The fast path to test. A build takes up to a minute, so it is the fused one only with --build-all."""
    return "fused" if request.config.getoption("--build-all") else "traced"
