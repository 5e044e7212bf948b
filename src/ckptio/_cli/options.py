"""Options that several commands share."""

import json
import logging
from collections.abc import Callable
from dataclasses import fields
from typing import Annotated, Any

import typer

import ckptio
from ckptio._core.errors import ArgumentError, error_prefix
from ckptio._core.sizes import parse_size
from ckptio._core.verbose import print_log


def flag_of(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def checked(check: Callable[[Any], object]) -> Callable[..., Any]:
    """A callback that runs `check` on each value given for an option, and puts its flag in a refusal."""

    def callback(parameter: typer.CallbackParam, value: Any) -> Any:
        with error_prefix(parameter.opts[0]):
            for each in value if isinstance(value, list | tuple) else [value]:
                if each is not None:
                    check(each)
        return value

    return callback


def size(help: str) -> Any:
    return typer.Option(metavar="SIZE", help=help, callback=checked(parse_size))


def _be_verbose(count: int) -> int:
    if count:
        print_log(logging.INFO if count == 1 else logging.DEBUG)
    return count


def _split(pair: str) -> tuple[str, str]:
    """The message leaves the text out, as it may be a secret."""
    key, equals, value = pair.partition("=")
    if not key or not equals:
        raise ArgumentError("it takes KEY=VALUE")
    return key, value


UrlArgument = Annotated[
    str, typer.Argument(metavar="URL", help="A file, a folder, an index or hf://owner/repo.")
]
GlobArguments = Annotated[
    list[str] | None, typer.Argument(metavar="GLOB", help="Only the tensors that match.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Dequantize = Annotated[
    bool, typer.Option("--dequantize", help="Look at a quantised repo as its dense model.")
]
Only = Annotated[
    list[str] | None,
    typer.Option(
        metavar="GLOB", help="Only the repos whose path under the prefix matches. * crosses slashes."
    ),
]
Skip = Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Not the repos that match.")]
MemoryFlag = Annotated[str, size("The most memory to spend on tensor data.")]
Verbose = Annotated[
    int,
    typer.Option(
        "--verbose",
        "-v",
        count=True,
        callback=_be_verbose,
        metavar="",
        show_default=False,
        help="Log phases, retries and fallbacks to stderr. Twice for more.",
    ),
]


def _pairs(*flags: str, help: str) -> Any:
    return typer.Option(
        *flags, metavar="KEY=VALUE", help=help, callback=checked(_split), rich_help_panel="Storage and limits"
    )


StoragePairs = Annotated[
    list[str] | None,
    _pairs(
        "--storage-option", "-o", help="An fsspec option, such as anon=true or endpoint_url=URL. Repeatable."
    ),
]
SourcePairs = Annotated[list[str] | None, _pairs("--source-option", help="The same, for the source alone.")]
DestPairs = Annotated[list[str] | None, _pairs("--dest-option", help="The same, for the destination alone.")]
APairs = Annotated[list[str] | None, _pairs("--a-option", help="The same, for A alone.")]
BPairs = Annotated[list[str] | None, _pairs("--b-option", help="The same, for B alone.")]
LimitPairs = Annotated[list[str] | None, _pairs("--limit", help="Change a limit, such as max_rank=64.")]

# A key or a token that happens to be all digits is still text.
_TEXT_KEYS = ("key", "secret", "token", "password", "profile", "username", "revision")


def storage(*groups: list[str] | None) -> dict[str, Any]:
    """Values are JSON where they parse as such, and dotted keys nest: client_kwargs.region_name=eu-west-1."""
    options: dict[str, Any] = {}
    for pair in (pair for group in groups for pair in group or ()):
        key, text = _split(pair)
        *outer, last = key.split(".")
        try:
            value = json.loads(text.lower() if text in ("True", "False") else text)
        except ValueError:
            value = text
        is_text = (last in _TEXT_KEYS or outer[-1:] == ["headers"]) and not isinstance(value, bool)
        level = options
        for name in outer:
            level = level.setdefault(name, {})
            if not isinstance(level, dict):
                raise ArgumentError(f"the storage option {name} has a value already, so {key} cannot be set")
        level[last] = text if is_text else value
    return options


def limits(pairs: list[str] | None) -> ckptio.Limits:
    names = [field.name for field in fields(ckptio.Limits)]
    values: dict[str, Any] = {}
    for pair in pairs or ():
        key, text = _split(pair)
        key = key.replace("-", "_")
        if key not in names:
            raise ArgumentError(f"--limit: {key!r} is not a limit: choose from {', '.join(names)}")
        try:
            values[key] = float(text) if key.endswith("_seconds") else parse_size(text)
        except ValueError:
            raise ArgumentError(f"--limit {key} takes a positive number, not {text!r}") from None
    with error_prefix("--limit"):
        return ckptio.Limits(**values)
