import os
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from support.certificates import Authority
from support.servers import s3_server
from support.web import serving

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


@pytest.fixture(scope="session")
def corpus():
    folder = Path(os.environ.get("CKPTIO_CORPUS", ""))
    if not (folder / "expected.json").is_file():
        if os.environ.get("CKPTIO_REQUIRE_CORPUS"):
            pytest.fail("CKPTIO_CORPUS does not name the sample corpus")
        pytest.skip("set CKPTIO_CORPUS to the folder of sample checkpoints")
    return folder.resolve()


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


def pytest_collection_modifyitems(items):
    for item in items:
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
    """Runs the command line in a process of its own."""

    def run(*args, env=None):
        command = [sys.executable, "-m", "ckptio", *map(str, args)]
        return subprocess.run(
            command, capture_output=True, text=True, env=os.environ | (env or {}), timeout=600
        )

    return run
