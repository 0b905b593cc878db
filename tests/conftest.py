import gc
import os

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", max_examples=50, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)
os.environ["SDL_VIDEODRIVER"] = "dummy"


def pytest_addoption(parser):
    parser.addoption("--build-all", action="store_true", help="build every update as C++, and run all on two ranks")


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


@pytest.fixture
def traced_only(monkeypatch):
    """Trace the update as usual, but run the graph without the slow C++ build."""
    from tests.toys import unbuilt

    monkeypatch.setattr("rlpolicy.strategies.compiled.compile_graph", unbuilt)


@pytest.fixture
def built_on_request(request):
    """A build takes up to a minute, so an update that resembles another is built only with --build-all."""
    if not request.config.getoption("--build-all"):
        request.getfixturevalue("traced_only")
