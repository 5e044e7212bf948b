"""Run the benchmarks, and print each part's tables as docs/performance.md has them."""

import os
import platform
import sys
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from benchmarks import page
from benchmarks.harness import arguments, data_folder
from benchmarks.tables import each_job, growth, ranges, worst_first

TITLES = {
    "everyday": "Everyday jobs",
    "loading": "Loading",
    "modules": "Loading into a torch module",
    "serving": "Loading a transformers model from a store",
    "remote": "Streaming and listing from a store",
    "filesystems": "Reading through a filesystem that is passed",
    "converting": "Converting",
    "editing": "Editing a 2 GB model",
    "whole_models": "Computing on whole 2 GB models",
    "schemes": "Quantised schemes, on a 4096 × 4096 matrix",
    "casting": "Casting 256 MB of float32, on one thread",
    "stats": "Statistics",
    "gguf_speed": "GGUF, with blocks of a 4096 × 4096 matrix",
    "gguf_writing": "Writing a GGUF for llama.cpp",
    "frameworks": "HDF5 and archives",
    "scaling": "Many tensors",
    "dry_run": "A dry run of a large model",
    "bulk": "Bulk conversion",
    "inventory": "Scans, and runs with nothing to do",
    "ranks": "Joining ranks",
    "gpu": "Loading onto a GPU",
}
_SHAPES = {"everyday": worst_first, "scaling": growth} | dict.fromkeys(
    ("schemes", "casting", "gguf_speed"), ranges
)
_PAGE = Path(__file__).parents[1] / "docs/performance.md"
_PEERS = ("torch", "safetensors", "runai-model-streamer", "pyarrow", "obstore", "s3fs", "gguf", "h5py")


def _machine() -> str:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    peers = ", ".join(f"{name} {version(name)}" for name in _PEERS)
    hardware = f"{os.cpu_count()} {platform.machine()} cores, {memory:.0f} GiB"
    return f"{hardware}; Python {platform.python_version()}, {peers}."


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--only", nargs="+", choices=TITLES, default=TITLES)
    parser.add_argument("--record", action="store_true", help="also put the tables in docs/performance.md")
    given = parser.parse_args()
    if given.record and given.tiny:
        parser.error("a tiny run has no figures to record")
    print(_machine())
    with data_folder(given.data, given.tiny) as data:
        for name in given.only:
            print(f"running {name}", file=sys.stderr)
            if rows := import_module(f"benchmarks.{name}").run(data, given.tiny):
                tables = _SHAPES.get(name, each_job)(rows)
                print(f"\n### {TITLES[name]}\n\n{tables}", flush=True)
                if given.record:
                    page.renew(_PAGE, TITLES[name], tables, None if name == "gpu" else _machine())


if __name__ == "__main__":
    main()
