"""Run the benchmarks, and write their table and chart."""

import os
import platform
import sys
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from benchmarks import chart
from benchmarks.harness import Row, arguments, data_folder, table

NAMES = (
    "loading",
    "modules",
    "remote",
    "converting",
    "editing",
    "schemes",
    "casting",
    "stats",
    "gguf_speed",
    "scaling",
    "bulk",
    "inventory",
    "ranks",
    "gpu",
)
_PEERS = ("torch", "safetensors", "runai-model-streamer", "pyarrow", "obstore", "s3fs", "gguf")


def _machine() -> str:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    peers = ", ".join(f"{name} {version(name)}" for name in _PEERS)
    hardware = f"{os.cpu_count()} {platform.machine()} cores, {memory:.0f} GiB"
    return f"{hardware}; Python {platform.python_version()}, {peers}."


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"))
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    rows: list[Row] = []
    with data_folder(given.data, given.tiny) as data:
        for name in given.only:
            print(f"running {name}", file=sys.stderr)
            rows += import_module(f"benchmarks.{name}").run(data, given.tiny)
            (given.out / "results.md").write_text(f"{_machine()}\n\n{table(rows)}\n")
    print(table(rows))
    chart.draw(rows, given.out / "results.png")


if __name__ == "__main__":
    main()
