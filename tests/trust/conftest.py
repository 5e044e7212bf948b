import socket

import pytest

from ckptio._addresses import endpoints
from support.faults import misbehaving
from support.proxy import behave, relayed


@pytest.fixture(scope="module")
def _server(tmp_path_factory):
    """One for a whole file of tests, since each new endpoint costs a new S3 client."""
    with misbehaving(tmp_path_factory.mktemp("served")) as server:
        yield server


@pytest.fixture
def server(_server):
    _server.fail(None, 0)
    _server.log.clear()
    return _server


@pytest.fixture
def deaf():
    """The URL of a port that we hold and do not listen on."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        origin = f"http://127.0.0.1:{held.getsockname()[1]}"
        endpoints.reached.discard(origin)  # an earlier test's server may have had the port
        yield f"{origin}/"


@pytest.fixture(scope="session")
def _relay(s3):
    with relayed(s3) as relay:
        yield relay


@pytest.fixture
def relay(_relay):
    _relay.intercept = behave
    _relay.log.clear()
    return _relay
