"""The options of a conversion as flags, which `convert`, `average` and `bulk` share."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from ckptio._cli import options
from ckptio._core.options import EDITS, OPTIONS, Option

# These take pairs of a key and a value, and the other commands have them too.
_PAIRS = {
    "storage_option": options.StoragePairs,
    "source_option": options.SourcePairs,
    "dest_option": options.DestPairs,
    "limit": options.LimitPairs,
}
_FROM_PAIRS = ("source_options", "dest_options", "limits")


def _flag(name: str, option: Option) -> inspect.Parameter:
    settings: dict[str, Any] = {"help": option.help}
    settings |= {"rich_help_panel": "Edits, in the order they apply"} if name in EDITS else {}
    flag, default = options.flag_of(name), option.default
    if isinstance(default, bool):
        kind: Any = Annotated[bool, typer.Option(f"{flag}/--no-{flag[2:]}" if default else flag, **settings)]
    else:
        value = list[str] if default == () else str
        kind = Annotated[value | None, typer.Option(flag, metavar=option.metavar, **settings)]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None if default == () else default, annotation=kind
    )


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command these flags. Its first parameter gets them, as keywords for `ckptio.convert`."""
    flags = [_flag(name, option) for name, option in OPTIONS.items() if name not in _FROM_PAIRS]
    pairs = [
        inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=k)
        for n, k in _PAIRS.items()
    ]

    @functools.wraps(command)
    def wrapped(**given: Any) -> None:
        both, source, dest, limit = map(given.pop, _PAIRS)
        keywords = {flag.name: given.pop(flag.name) for flag in flags}
        keywords |= zip(
            _FROM_PAIRS, (options.storage(both, source), options.storage(both, dest), options.limits(limit))
        )
        command(keywords, **given)

    signature = inspect.Signature([*list(inspect.signature(command).parameters.values())[1:], *flags, *pairs])
    wrapped.__signature__ = signature  # type: ignore[attr-defined]
    wrapped.__annotations__ = {name: parameter.annotation for name, parameter in signature.parameters.items()}
    return wrapped
