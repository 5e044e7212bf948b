"""The known formats, each imported on first use, and detection by content."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib import import_module

from ckptio._core.blobs import Source
from ckptio._core.collector import collector_paused
from ckptio._core.errors import ArgumentError, error_prefix, warn
from ckptio._core.limits import Limits
from ckptio._formats.base import Contents, Format, RankFormat, Writer
from ckptio._formats.diagnose import explain
from ckptio._formats.foreign import ForeignFormat

# In order of detection. Each module has a `FORMAT`.
_BUILT_IN = {
    "safetensors": "safetensors",
    # Its data files start with anything, and its other files as those of other formats do.
    "tensorflow": "tensorflow.format",
    "mila": "mila",
    "npz": "npz",
    "archive": "archive",
    "torch": "torch.format",
    "gguf": "gguf.format",
    "parquet": "tabular.parquet",
    "arrow": "tabular.ipc",
    "npy": "npy",
    "dcp": "dcp.format",
    "pt2": "pt2",
    "onnx": "onnx",
    "hdf5": "hdf5.format",
    "orbax": "orbax.format",
    "flax": "flax.format",
    "zero": "zero",
    "fsdp": "fsdp",
    "meta": "meta",
}
WRITTEN = ("safetensors", "mila", "npz", "torch", "gguf", "parquet", "arrow")
"""The built-in formats that have a writer. No plugin replaces these, so they need no search for plugins."""

FOREIGN = ("tensorflow", "archive", "hdf5", "orbax", "flax")
"""Those of other frameworks. Every conversion asks them about a repo's files, which imports no others."""

DEFAULT = "safetensors"
"""What a folder is written in, unless the caller chooses."""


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
    """The format of that name. A plugin takes the place of a built-in reader with its name."""
    if name not in WRITTEN and name in plugins():
        return plugins()[name]
    if name not in _BUILT_IN:
        choices = ", ".join(each.name for each in every())
        raise ArgumentError(f"{name!r} is not a format: choose from {choices}")
    return _built_in(name)


@cache
def _built_in(name: str) -> Format:
    format: Format = import_module(f"ckptio._formats.{_BUILT_IN[name]}").FORMAT
    return format


def writer_for(name: str) -> Writer:
    problem = f"{name!r} is not a format"
    with suppress(ArgumentError):
        if writer := named(name).writer:
            return writer
        problem = f"ckptio reads {name} but does not write it"
    raise ArgumentError(f"{problem}: choose from {', '.join(each.name for each in every() if each.writer)}")


def every() -> Iterator[Format]:
    """Every format, in order of detection. A caller that stops early is spared the import of the rest."""
    yield from map(named, _BUILT_IN)
    yield from (plugin for name, plugin in plugins().items() if name not in _BUILT_IN)


def of_files() -> Iterator[Format]:
    """The formats that a file's content may show, and that any folder is offered to."""
    return (format for format in every() if not isinstance(format, RankFormat))


@cache
def of_ranks() -> list[RankFormat]:
    return [format for format in every() if isinstance(format, RankFormat)]


@cache
def of_other_frameworks() -> list[ForeignFormat]:
    return [format for format in map(_built_in, FOREIGN) if isinstance(format, ForeignFormat)]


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
