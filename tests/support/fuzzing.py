"""What the mutation tests and the fuzzer share. A target is a module in `seeds`."""

import json
import warnings
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import ckptio

TARGETS = sorted(path.stem for path in (Path(__file__).parents[1] / "seeds").glob("[!_]*.py"))
_MOST_READ = 1 << 22


def seed_files(target, folder):
    return import_module(f"seeds.{target}").write(folder)


def exercise(target, path):
    """List the file and read it. Anything but a result or a `ckptio.Error` escapes."""
    whole_folder = getattr(import_module(f"seeds.{target}"), "OPEN_FOLDER", False)
    with warnings.catch_warnings(action="ignore"), suppress(ckptio.Error):
        checkpoint = ckptio.open(path.parent if whole_folder else path)
        checkpoint.table()
        json.dumps([checkpoint.metadata, checkpoint.skipped], allow_nan=False, ensure_ascii=False).encode()
        for name in list(checkpoint)[:50]:
            if checkpoint[name].nbytes <= _MOST_READ:
                with suppress(ckptio.Error):
                    assert checkpoint[name].to_numpy(raw=True).nbytes == checkpoint[name].nbytes
        return True
    return False
