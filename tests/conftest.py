import json
import os
import re
import shutil
import subprocess
import sys
import urllib.request
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

from support.certificates import Authority
from support.forks import run_command
from support.servers import s3_server
from support.web import serving

LIGHT = "not heavy"
HEAVY_FIXTURES = {"browser", "corpus", "hub", "ipython", "odd_llama", "s3", "samples", "secure_s3"}

# For the tests that are asked to use a real store. pytest's workers inherit what follows, and so this too.
if os.environ.get("CKPTIO_TEST_URL"):
    os.environ.setdefault("CKPTIO_OWN_ENVIRONMENT", json.dumps(dict(os.environ)))
# No client may look for credentials beyond the ones that a test gives it.
for name in [name for name in os.environ if name.startswith("AWS_") and name != "AWS_CA_BUNDLE"]:
    del os.environ[name]
os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
# What this machine has cached must not change what a test fetches.
os.environ.pop("CKPTIO_CACHE", None)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def own_credentials():
    with mock.patch.dict(os.environ, json.loads(os.environ["CKPTIO_OWN_ENVIRONMENT"]), clear=True):
        yield


@pytest.fixture(scope="session")
def corpus():
    folder = Path(os.environ.get("CKPTIO_CORPUS", ""))
    if not (folder / "expected.json").is_file():
        if os.environ.get("CKPTIO_REQUIRE_CORPUS"):
            pytest.fail("CKPTIO_CORPUS does not name the sample corpus")
        pytest.skip("set CKPTIO_CORPUS to the folder of sample checkpoints")
    return folder.resolve()


@pytest.fixture(scope="session")
def frameworks(corpus):
    """Other frameworks' checkpoints, with the right results. They lie beside the corpus."""
    return corpus.parent / "frameworks"


@pytest.fixture(scope="session")
def hub():
    """Skips the test where the Hub cannot be reached."""
    endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co")
    try:
        urllib.request.urlopen(
            f"{endpoint}/api/models/sentence-transformers/all-MiniLM-L6-v2", timeout=20
        ).close()
    except OSError as error:
        pytest.skip(f"the Hub cannot be reached: {error}")


def pytest_configure(config):
    """Without the test-all extra, a bare `pytest` runs the light tier."""
    if not config.option.markexpr and not find_spec("transformers"):
        config.option.markexpr = LIGHT


def pytest_ignore_collect(collection_path, config):
    """A file that is heavy as a whole may import what it likes, so the light tier does not even load it."""
    if config.option.markexpr == LIGHT and collection_path.match("test_*.py"):
        return bool(re.search(rb"(?m)^pytestmark = .*\.heavy\b", collection_path.read_bytes())) or None
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if HEAVY_FIXTURES.intersection(item.fixturenames):
            item.add_marker("heavy")
        for needed in {"corpus", "hub"}.intersection(item.fixturenames):
            item.add_marker(needed)


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3") / "data") as server:
        yield server


@pytest.fixture(scope="session")
def tls(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="session")
def secure_s3(tmp_path_factory, tls):
    """MinIO over TLS, in another region than its `options` name."""
    if not shutil.which("minio"):
        pytest.skip("needs minio on PATH")
    with s3_server(tmp_path_factory.mktemp("s3") / "data", tls=tls, region="eu-west-1") as server:
        yield server


@pytest.fixture
def bucket(s3):
    return s3.new_bucket()


@pytest.fixture
def web(tmp_path):
    """`tmp_path` over HTTP."""
    with serving(tmp_path) as server:
        yield server


@pytest.fixture(scope="session")
def cli():
    """Runs the command line in a process of its own: a fork, or with `env` a new interpreter."""

    def run(*args, env=None):
        if env is None:
            return run_command(list(map(str, args)))
        command = [sys.executable, "-m", "ckptio", *map(str, args)]
        return subprocess.run(command, capture_output=True, text=True, env=os.environ | env, timeout=600)

    return run
