"""Coverage-guided fuzzing of one parser: python tests/fuzz.py TARGET [-max_total_time=600]

Findings are written to the current folder; pass one as an argument to replay it.
"""

import sys
import tempfile
from importlib import import_module
from pathlib import Path
from pkgutil import walk_packages

import atheris

with atheris.instrument_imports(include=["ckptio"]):
    from ckptio import _formats, _ops
    from ckptio._stream import codecs

    # Parsers are imported on first use, which would be too late to instrument them.
    for package in (_formats, _ops, codecs):
        for module in walk_packages(package.__path__, f"{package.__name__}."):
            import_module(module.name)
    from support.fuzzing import TARGETS, exercise, seed_files


def main(target, *flags):
    with tempfile.TemporaryDirectory() as scratch:
        samples, inputs = Path(scratch, "samples"), Path(scratch, "inputs")
        samples.mkdir()
        inputs.mkdir()
        originals = [(path, path.read_bytes()) for path in seed_files(target, samples)]
        # The first byte picks the file to replace, since a folder's files depend on each other.
        for index, (_, data) in enumerate(originals):
            (inputs / str(index)).write_bytes(bytes([index]) + data)

        def one_input(data):
            path, original = originals[data[0] % len(originals) if data else 0]
            path.write_bytes(data[1:])
            exercise(target, path)
            path.write_bytes(original)

        replay = any(not flag.startswith("-") for flag in flags)
        defaults = ["-max_total_time=600", "-timeout=60", "-rss_limit_mb=4096", "-print_final_stats=1"]
        atheris.Setup([sys.argv[0], *defaults, *flags, *([] if replay else [str(inputs)])], one_input)
        atheris.Fuzz()


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(f"name a target: {', '.join(TARGETS)}")
    main(*sys.argv[1:])
