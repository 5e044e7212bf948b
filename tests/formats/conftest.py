import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def samples():
    """Tiny models that the real libraries wrote, each with its `expected.safetensors`."""
    folder = os.environ.get("CKPTIO_MODELS")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set CKPTIO_MODELS to the folder of sample models")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def odd_llama():
    from support.fsdp_ranks import odd_llama

    return odd_llama


@pytest.fixture
def file_of(tmp_path):
    """Saves bytes as m.bin."""

    def file_of(content):
        (tmp_path / "m.bin").write_bytes(content)
        return tmp_path / "m.bin"

    return file_of
