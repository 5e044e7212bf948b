"""The known formats, each imported on first use, and detection by content."""

from collections.abc import Iterator
from functools import cache
from importlib import import_module

from ckptio._formats.base import Contents, Format
from ckptio._formats.diagnose import explain
from ckptio._model.blobs import Source
from ckptio._model.errors import ArgumentError, concerning, warn
from ckptio._model.limits import Limits

# In order of detection. Each module has a `FORMAT`.
_BUILT_IN = {
    "safetensors": "safetensors",
    "mila": "mila",
    "npz": "npz",
    "torch": "torch.format",
    "gguf": "gguf.format",
    "npy": "npy",
    "dcp": "dcp",
    "parquet": "tabular.parquet",
    "arrow": "tabular.ipc",
}


@cache
def plugins() -> dict[str, Format]:
    from importlib.metadata import entry_points

    found = {}
    for entry in entry_points(group="ckptio.formats"):
        try:
            plugin = entry.load()
            if not isinstance(plugin, Format):
                raise TypeError("it is not an instance of ckptio.plugin.Format")
            found[plugin.name] = plugin
        except Exception as error:
            warn(f"ignoring the format plugin {entry.name!r}, which failed to load: {error}")
    return found


def named(name: str) -> Format:
    if name in _BUILT_IN:
        built_in: Format = import_module(f"ckptio._formats.{_BUILT_IN[name]}").FORMAT
        return built_in
    if name not in plugins():
        raise ArgumentError(f"{name!r} is not a format: choose from {', '.join([*_BUILT_IN, *plugins()])}")
    return plugins()[name]


def every() -> Iterator[Format]:
    yield from map(named, _BUILT_IN)
    yield from plugins().values()


def read(source: Source, format: str | None, limits: Limits) -> tuple[Format, Contents]:
    """List one file, as the named format or as the one that its content shows."""
    with concerning(source.url):
        candidates = every() if format is None else [named(format)]
        found = next((candidate for candidate in candidates if candidate.sniff(source)), None)
        if found is None:
            raise explain(source, format)
        return found, found.read(source, limits)
