"""An update whose last tensor overflows in the cast, when all the shards before it have been written."""

import os

import pytest
from safetensors.numpy import save_file

import ckptio
from support.values import random_arrays

HOW = pytest.mark.parametrize("how", ["convert", "in workers"])


def save_model(folder, step, *, overflows=False):
    folder.mkdir(exist_ok=True)
    arrays = random_arrays(seed=step)
    arrays["layers.3.weight"][-1, -1] = 1e9 if overflows else 1
    save_file(arrays, folder / "model.safetensors")
    os.utime(folder / "model.safetensors", (step, step))
    (folder / "config.json").write_text(f'{{"step": {step}}}')
    return folder


def assert_update_fails_harmlessly(tmp_path, dest, stored, how, **options):
    """`stored` gives all that the destination holds, our own records and unfinished files included."""
    source, options = save_model(tmp_path / "in", 1), {"cast": "float16", **options}

    def run():
        if how == "convert":
            return ckptio.convert(source, dest, **options)
        (report,) = ckptio.convert_many([(source, dest)], workers=2, **options)
        return report

    assert run().status == "converted"
    before = stored()
    save_model(source, 2, overflows=True)
    if how == "convert":
        with pytest.raises(ckptio.DoubtError, match="--allow cast-overflow"):
            run()
    else:
        assert ((report := run()).status, report.codes) == ("failed", ["cast-overflow"])
    assert stored() == before
    save_model(source, 3)
    assert run().action == "update"
    assert ckptio.verify(dest, deep=True, storage_options=options.get("dest_options")).ok
    assert ckptio.open(dest, storage_options=options.get("dest_options")).config["step"] == 3
