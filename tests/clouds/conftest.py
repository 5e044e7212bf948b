import pytest

from support.clouds import Azure, Gcs, azurite
from support.proxy import behave, relayed


@pytest.fixture(scope="session")
def _azurite(tmp_path_factory):
    with azurite(tmp_path_factory.mktemp("azurite")) as server, relayed(server) as relay:
        yield server, relay


@pytest.fixture
def azure(_azurite):
    server, relay = _azurite
    relay.intercept = behave
    relay.log.clear()
    return Azure(server, relay)


@pytest.fixture
def gcs():
    from support.gcs import gcs_server

    with gcs_server() as server, relayed(server) as relay:
        yield Gcs(server, relay)


@pytest.fixture(params=["gcs", "azure"])
def cloud(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def small_parts(monkeypatch):
    """Parts of 1,000 bytes."""
    monkeypatch.setattr("ckptio._storage.upload.part_size", lambda size: 1000)
