"""Run the benchmarks, and print every row, and write the tables and the chart for the docs."""

import os
import platform
import sys
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from benchmarks import chart
from benchmarks.harness import Row, arguments, data_folder, ranges, table, worst_first

TITLES = {
    "everyday": "Everyday jobs",
    "loading": "Loading",
    "modules": "Loading into a torch module",
    "remote": "Streaming and listing from a store",
    "converting": "Converting",
    "editing": "Editing a 2 GB model",
    "schemes": "Quantised schemes, on a 4096 × 4096 matrix",
    "casting": "Casting 256 MB of float32, on one thread",
    "stats": "Statistics",
    "gguf_speed": "GGUF, with blocks of a 4096 × 4096 matrix",
    "scaling": "Many tensors",
    "bulk": "Bulk conversion",
    "inventory": "Scans, and runs with nothing to do",
    "ranks": "Joining ranks",
    "gpu": "Loading onto a GPU",
}
_SHAPES = {"everyday": worst_first, "schemes": ranges, "casting": ranges, "gguf_speed": ranges}
_PEERS = ("torch", "safetensors", "runai-model-streamer", "pyarrow", "obstore", "s3fs", "gguf")


def _machine() -> str:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    peers = ", ".join(f"{name} {version(name)}" for name in _PEERS)
    hardware = f"{os.cpu_count()} {platform.machine()} cores, {memory:.0f} GiB"
    return f"{hardware}; Python {platform.python_version()}, {peers}."


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--only", nargs="+", choices=TITLES, default=TITLES)
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"))
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    rows: list[Row] = []
    sections = [_machine()]
    with data_folder(given.data, given.tiny) as data:
        for name in given.only:
            print(f"running {name}", file=sys.stderr)
            if own := import_module(f"benchmarks.{name}").run(data, given.tiny):
                rows += own
                print((worst_first if name == "everyday" else table)(own), end="\n\n", flush=True)
                sections += [f"### {TITLES[name]}", _SHAPES.get(name, table)(own)]
                (given.out / "results.md").write_text("\n\n".join(sections) + "\n")
    chart.draw(rows, given.out / "results.png")


if __name__ == "__main__":
    main()
