"""Stores and servers on this machine. No test here names any other."""

import json
import os
import shutil
import socket
import subprocess
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest

from tests.cli.conftest import cli  # noqa: F401

KEY, SECRET = "dummy-key", "dummy-secret"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def closed_port():
    return free_port()


@pytest.fixture
def memory():
    yield f"memory://{uuid.uuid4().hex[:8]}"
    fsspec.filesystem("memory").store.clear()


@pytest.fixture
def file(tmp_path):
    return f"file://{tmp_path}/there"


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """The endpoint of a real S3 server."""
    if shutil.which("minio") is None:
        pytest.skip("it needs the program minio")
    pytest.importorskip("s3fs")
    home, port = tmp_path_factory.mktemp("minio"), free_port()
    variables = {"HOME": str(home), "PATH": os.environ["PATH"], "MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
    variables |= dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off")
    command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", str(home / "data")]
    with subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL) as server:
        try:
            deadline = time.monotonic() + 60
            while not fsspec.filesystem("http").exists(f"http://127.0.0.1:{port}/minio/health/cluster"):
                assert time.monotonic() < deadline
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.fixture
def s3_as(minio, monkeypatch):
    """Sets the options of every S3 client, in this process and its children."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")

    def configure(**changes):
        options = {"key": KEY, "secret": SECRET, "endpoint_url": minio, "client_kwargs": {"region_name": "us-east-1"}}
        options |= {"config_kwargs": {"retries": {"total_max_attempts": 1}}} | changes
        monkeypatch.setitem(fsspec.config.conf, "s3", options)
        monkeypatch.setenv("FSSPEC_S3", json.dumps(options))

    configure()
    return configure


@pytest.fixture
def s3(s3_as):
    fsspec.filesystem("s3").mkdir(bucket := f"bucket-{uuid.uuid4().hex[:8]}")
    return f"s3://{bucket}"


@pytest.fixture(params=["memory", "file", "s3"])
def root(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def web():
    """A read-only web server for the bytes in `web.files`, by path. It lists what it was asked in `web.asked`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            content = server.files.get(self.path.partition("?")[0])
            self.send_response(404 if content is None else 200)
            self.send_header("Content-Length", str(len(content or b"")))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(content or b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.asked, server.url = {}, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
