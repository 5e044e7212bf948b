"""Files that Keras 0 to 3, transformers and h5py wrote, from disk and over HTTP."""

import hashlib
import json

import pytest

import ckptio
from support.web import serving


def summary(where):
    return {
        name: {
            "dtype": str(tensor.dtype),
            "shape": list(tensor.shape),
            "sha256": hashlib.sha256(tensor.to_numpy(raw=True).tobytes()).hexdigest(),
        }
        for name, tensor in ckptio.open(where).items()
    }


@pytest.mark.parametrize("remote", [False, True], ids=["disk", "http"])
def test_every_sample(frameworks, remote):
    made = json.loads((frameworks / "manifest.json").read_text())
    published = json.loads((frameworks / "published/expected.json").read_text())
    endings = (".h5", ".keras")
    expected = {
        each["path"]: summary(frameworks / each["expected"])
        for each in made
        if each["path"].endswith(endings)
    }
    expected |= {
        f"published/{name}": each["tensors"] for name, each in published.items() if name.endswith(endings)
    }
    assert len(expected) >= 10
    with serving(frameworks) as server:
        for name, tensors in expected.items():
            assert summary(server.url(name) if remote else frameworks / name) == tensors, name
