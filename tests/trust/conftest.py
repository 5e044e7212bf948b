import pytest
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


@pytest.fixture(scope="session")
def _relay(s3):
    with relayed(s3) as relay:
        yield relay


@pytest.fixture
def relay(_relay):
    _relay.intercept = behave
    _relay.log.clear()
    return _relay
