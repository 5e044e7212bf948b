"""Two versions of a model, and what an update from one to the other must leave wherever it stops."""

import itertools
import json
import os
import shutil
import threading

import pytest
from safetensors.numpy import save_file

import ckptio
from support.proxy import behave
from support.values import files_in, random_arrays

KINDS = pytest.mark.parametrize("kind", ["one file", "sharded", "pipeline"])
_PIPELINE = {"unet": ["diffusers", "UNet2DModel"], "vae": ["diffusers", "AutoencoderKL"]}


def save_version(folder, kind, version):
    """Every file differs between the versions, and each version has a file that the other lacks."""
    shutil.rmtree(folder, ignore_errors=True)
    texts = {"config.json": {}, "tokenizer.json": {}, f"notes-{version}.json": {}}
    weights = {"model.safetensors": 1 + version}
    if kind == "pipeline":
        texts = {"model_index.json": _PIPELINE, "unet/config.json": {}, "vae/config.json": {}}
        weights = {f"{name}/diffusion_pytorch_model.safetensors": n for name, n in (("unet", 2), ("vae", 1))}
    for name, value in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({**value, "_version": version}))
    for name, count in weights.items():
        save_file(random_arrays(count, seed=version), folder / name)
    for path in folder.rglob("*"):
        os.utime(path, (version, version))
    return folder


class Update:
    def __init__(self, tmp_path, kind, **options):
        self.kind, self.source = kind, tmp_path / "source"
        layout = {"max_shard_size": "5GB" if kind == "one file" else 1, "fsync": False}
        self.options = {"update": True, **layout, **options}
        for version in (1, 2):
            ckptio.convert(save_version(self.source, kind, version), tmp_path / f"v{version}", **layout)
        self.old, self.new = files_in(tmp_path / "v1"), files_in(tmp_path / "v2")
        self.states = []

    def run(self, dest):
        return ckptio.convert(self.source, dest, **self.options)

    def prepare(self, dest):
        save_version(self.source, self.kind, 1)
        self.run(dest)
        save_version(self.source, self.kind, 2)

    def break_source(self):
        for path in self.source.rglob("*.safetensors"):
            os.truncate(path, 20)

    def check(self, dest, stored):
        """After a stop. `stored` gives the destination's files, hidden ones too."""

        def shown():
            return {name: data for name, data in stored().items() if "/." not in f"/{name}"}

        files, storage = shown(), self.options.get("dest_options")
        state = "old" if files == self.old else "new" if files == self.new else "switching"
        if state == "switching":
            assert files.keys().isdisjoint(["config.json", "model_index.json"])
            with pytest.raises(ckptio.FormatError, match="its update did not finish"):
                ckptio.open(dest, storage_options=storage)
        shutil.rmtree(self.source)
        with pytest.raises(ckptio.NotFoundError):
            self.run(dest)
        assert shown() == (self.old if state == "old" else self.new)
        save_version(self.source, self.kind, 2)
        self.run(dest)
        assert shown() == self.new and ckptio.verify(dest, deep=True, storage_options=storage).ok
        assert all(
            name.endswith((".run.json", ".receipt.json")) for name in stored().keys() - self.new.keys()
        )
        self.states.append(state)

    def stop_at_each_request(self, relay, url, stored, fault):
        """From each writing request on in turn, the store answers as `fault` does."""
        for step in itertools.count():
            self.prepare(dest := url(f"{step}/"))
            relay.intercept = cut = _From(step, fault)
            try:
                self.run(dest)
            except ckptio.Error:
                assert cut.is_reached
            finally:
                relay.intercept = behave
            if not cut.is_reached:
                return
            self.check(dest, lambda step=step: stored(f"{step}/"))


class _From:
    def __init__(self, count, fault):
        self._left, self._fault, self._lock, self.is_reached = count, fault, threading.Lock(), False

    def __call__(self, call, forward):
        with self._lock:
            if call.method not in ("GET", "HEAD"):
                self.is_reached |= self._left == 0
                self._left -= 1
            is_reached = self.is_reached
        return self._fault(call, forward) if is_reached else forward()
