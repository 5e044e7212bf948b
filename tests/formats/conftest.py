import pytest


@pytest.fixture
def file_of(tmp_path):
    """Saves bytes as m.bin."""

    def file_of(content):
        (tmp_path / "m.bin").write_bytes(content)
        return tmp_path / "m.bin"

    return file_of
