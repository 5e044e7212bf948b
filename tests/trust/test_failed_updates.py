"""An update that fails before its last shard is written leaves the earlier output as it was."""

import numpy as np
import pytest

import ckptio
from support.updates import HOW, assert_update_fails_harmlessly, save_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def all_files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@HOW
@pytest.mark.parametrize("mode", ["update", "overwrite"])
@pytest.mark.parametrize("shard_size", [1, "5GB"])
def test_on_disk(tmp_path, how, mode, shard_size):
    out = tmp_path / "out"
    options = {mode: True, "max_shard_size": shard_size}
    assert_update_fails_harmlessly(tmp_path, out, lambda: all_files_in(out), how, **options)


@HOW
@pytest.mark.parametrize("shard_size", [1, "5GB"])
def test_on_s3(tmp_path, bucket, how, shard_size):
    def stored():
        return {key: bucket.get(key) for key in bucket.keys("")}, bucket.open_uploads()

    options = {"update": True, "max_shard_size": shard_size, "dest_options": bucket.s3.options}
    assert_update_fails_harmlessly(tmp_path, bucket.url("out"), stored, how, **options)


def test_a_damaged_source_replaces_nothing(tmp_path):
    source, out, arrays = tmp_path / "m.npz", tmp_path / "out", {n: np.ones(9000, "f4") for n in "abcd"}
    np.savez(source, **arrays)
    ckptio.convert(source, out, max_shard_size=1)
    before = all_files_in(out)
    np.savez(source, **{name: 2 * each for name, each in arrays.items()})
    data = bytearray(source.read_bytes())
    data[-5000] ^= 1
    source.write_bytes(data)
    with pytest.raises(ckptio.FormatError, match="fails its CRC"):
        ckptio.convert(source, out, max_shard_size=1, update=True)
    assert all_files_in(out) == before


def test_an_allowed_doubt_goes_through(tmp_path):
    source, out = save_model(tmp_path / "in", 1), tmp_path / "out"
    ckptio.convert(source, out, cast="float16", max_shard_size=1)
    save_model(source, 2, overflows=True)
    report = ckptio.convert(source, out, cast="float16", max_shard_size=1, update=True, allow="cast-overflow")
    assert (report.action, report.codes) == ("update", ["cast-overflow"])
    assert np.isinf(ckptio.open(out)["layers.3.weight"].to_numpy()).sum() == 1
    assert ckptio.open(out).config["step"] == 2
