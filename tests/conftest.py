import socket
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from support import buckets, worlds
from support.daemons import Daemon

# `make gpu` runs where pytest is the only test tool installed.
with suppress(ModuleNotFoundError):
    from hypothesis import settings

    settings.register_profile(
        "quick", derandomize=True, deadline=None, database=None, max_examples=50
    )
    settings.load_profile("quick")


def pytest_addoption(parser, pluginmanager):
    if not pluginmanager.has_plugin("timeout"):
        parser.addini("timeout", "has no effect without pytest-timeout")


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if "torchtitan" in item.nodeid and torch.__version__ < "2.13":
            item.add_marker(pytest.mark.skip(reason="torchtitan does not import on this torch"))


@pytest.fixture(scope="session", autouse=True)
def no_cloud():
    """A test that names a bucket by mistake reaches a closed port, and no metadata service."""
    with socket.socket() as closed, pytest.MonkeyPatch.context() as patch:
        closed.bind(("127.0.0.1", 0))
        buckets.point_at(f"http://127.0.0.1:{closed.getsockname()[1]}", patch)
        yield


@pytest.fixture(scope="session", autouse=True)
def shared_daemon(no_cloud):
    """Serves every Client that names no socket, so that none starts a private daemon."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        daemon = Daemon(Path(folder, "shared.sock"))
        patch.setenv("CKPTD_SOCKET", str(daemon.socket))
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        yield daemon
        daemon.kill()
        worlds.stop_server()
        assert "Traceback" not in daemon.log()


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root"


@pytest.fixture
def start_daemon(tmp_path):
    started = []

    def start(fault=None, *arguments):
        started.append(Daemon(tmp_path / f"daemon-{len(started)}.sock", fault, arguments))
        return started[-1]

    yield start
    for daemon in started:
        daemon.kill()
    assert not [daemon.log() for daemon in started if "Traceback" in daemon.log()]


@pytest.fixture
def daemon(start_daemon):
    """A daemon of the test's own, to pause or kill."""
    return start_daemon()


@pytest.fixture(scope="session", params=buckets.SERVERS)
def server(request, tmp_path_factory):
    started = buckets.Server(request.param, tmp_path_factory.mktemp(request.param))
    yield started
    started.stop()


@pytest.fixture
def bucket(server, monkeypatch):
    """The URL of a new root, with the environment set to reach it."""
    server.point_at(monkeypatch)
    return f"s3://{buckets.BUCKET}/{uuid.uuid4().hex}/run"
