"""What the mutation tests and the fuzzer share. A target is a module in `seeds`."""

import json
import warnings
from contextlib import nullcontext, suppress
from importlib import import_module
from pathlib import Path
from unittest.mock import ANY, patch

import ckptio

TARGETS = sorted(path.stem for path in (Path(__file__).parents[1] / "seeds").glob("[!_]*.py"))
_MOST_READ = 1 << 22


def seed_files(target, folder):
    return import_module(f"seeds.{target}").write(folder)


def exercise(target, path):
    """List the file and read it. Anything but a result or a `ckptio.Error` escapes."""
    seeds = import_module(f"seeds.{target}")
    whole_folder, checksum = getattr(seeds, "OPEN_FOLDER", False), getattr(seeds, "CHECKSUM", None)
    # A checksum would keep changed bytes from the parser, so the function of that name matches anything.
    unchecked = patch(checksum, lambda *_: ANY) if checksum else nullcontext()
    with unchecked, warnings.catch_warnings(action="ignore"), suppress(ckptio.Error):
        checkpoint = ckptio.open(path.parent if whole_folder else path)
        checkpoint.table()
        texts = [checkpoint.metadata, checkpoint.skipped, checkpoint.pickle_imports]
        json.dumps(texts, allow_nan=False, ensure_ascii=False).encode()
        for name in list(checkpoint)[:50]:
            if checkpoint[name].nbytes <= _MOST_READ:
                with suppress(ckptio.Error):
                    assert checkpoint[name].to_numpy(raw=True).nbytes == checkpoint[name].nbytes
        return True
    return False
