"""The known formats, each imported on first use, and detection by content."""

from collections.abc import Iterator
from functools import cache
from importlib import import_module

from ckptio._formats.base import Contents, Format, RankFormat
from ckptio._formats.diagnose import explain
from ckptio._model.blobs import Source
from ckptio._model.collector import collector_paused
from ckptio._model.errors import ArgumentError, error_prefix, warn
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
# A plugin may have covered these before ckptio did. They are tried after the plugins, and give way to one
# that has the same name.
_AFTER_PLUGINS = {"pt2": "pt2", "onnx": "onnx", "zero": "zero", "fsdp": "fsdp"}

DEFAULT = "safetensors"
"""What a folder is written in, unless the caller chooses."""
DESTINATIONS = {
    ".safetensors": ("safetensors",),
    ".pt": ("torch",),
    ".pth": ("torch",),
    ".bin": ("torch", "mila"),
    ".gguf": ("gguf",),
    ".npz": ("npz",),
    ".parquet": ("parquet",),
    ".arrow": ("arrow",),
}
"""The endings that make a destination one file, and the formats that each may mean.

It is a closed list, which new formats do not join, so that a name which means a folder today always will.
"""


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


def _load(module: str) -> Format:
    format: Format = import_module(f"ckptio._formats.{module}").FORMAT
    return format


def named(name: str) -> Format:
    if name in _BUILT_IN:
        return _load(_BUILT_IN[name])
    if name in plugins():
        return plugins()[name]
    if name in _AFTER_PLUGINS:
        return _load(_AFTER_PLUGINS[name])
    raise ArgumentError(f"{name!r} is not a format: choose from {', '.join(each.name for each in every())}")


def built_in() -> Iterator[Format]:
    """The formats that can be had without the slow search for plugins."""
    return map(_load, _BUILT_IN.values())


def every() -> Iterator[Format]:
    """A caller that stops early is spared the import of the rest."""
    yield from built_in()
    yield from plugins().values()
    yield from (_load(module) for name, module in _AFTER_PLUGINS.items() if name not in plugins())


def of_files() -> Iterator[Format]:
    """The formats that a file's content may show, and that any folder is offered to."""
    return (format for format in every() if not isinstance(format, RankFormat))


@cache
def of_ranks() -> list[RankFormat]:
    return [format for format in every() if isinstance(format, RankFormat)]


@cache
def by_extension(extension: str) -> Format | None:
    """The first format that declares this ending, which is in lower case."""
    return next((format for format in every() if extension in format.extensions), None)


def read(source: Source, format: str | None, limits: Limits) -> tuple[Format, Contents]:
    """List one file, as the named format or as the one that its content shows."""
    with error_prefix(source.url):
        candidates = of_files() if format is None else [named(format)]
        found = next((candidate for candidate in candidates if candidate.sniff(source)), None)
        if found is None:
            raise explain(source, format)
        with collector_paused():
            return found, found.read(source, limits)
