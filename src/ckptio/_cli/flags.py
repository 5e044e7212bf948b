"""The flags that all commands share, and the options of a conversion as flags."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

import ckptio
from ckptio._cli import options
from ckptio._core.options import EDITS, OPTIONS, Option
from ckptio._core.shared_options import SharedOptions

_FROM_PAIRS: dict[str, Any] = {"source_options": options.SourcePairs, "dest_options": options.DestPairs}


class Flags:
    """What every command takes, as its first parameter."""

    def __init__(
        self,
        *,
        as_json: options.Json = False,
        verbose: options.Verbose = 0,
        storage_option: options.StoragePairs = None,
        limit: options.LimitPairs = None,
    ) -> None:
        self.as_json, self.pairs, self.limits = as_json, storage_option, options.limits(limit)
        self.storage = options.storage(storage_option)

    def storage_with(self, own: list[str] | None, beside: Sequence[str] = ()) -> SharedOptions:
        """The storage options of one side, given its `own`."""
        side = SharedOptions(options.storage(self.pairs, own))
        side.shared, side.own, side.beside = self.storage, options.storage(own), beside
        return side

    def open(self, url: str, dequantize: bool, storage: SharedOptions | None = None) -> ckptio.Checkpoint:
        """Open a checkpoint to look at."""
        checkpoint = ckptio.open(url, storage_options=storage or self.storage, limits=self.limits)
        return checkpoint.dequantize(None) if dequantize else checkpoint


def _flag(name: str, option: Option) -> inspect.Parameter:
    settings: dict[str, Any] = {"help": option.help}
    settings |= {"rich_help_panel": "Edits, in the order they apply"} if name in EDITS else {}
    flag, default, kind = options.flag_of(name), option.default, _FROM_PAIRS.get(name)
    if isinstance(default, bool):
        kind = Annotated[bool, typer.Option(f"{flag}/--no-{flag[2:]}" if default else flag, **settings)]
    elif kind is None:
        value = list[str] if default == () else str
        kind = Annotated[value | None, typer.Option(flag, metavar=option.metavar, **settings)]
    default = None if default == () else default
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """The command as typer wants it. One with the parameter `keywords` gets a conversion's options there."""
    own, shared = inspect.signature(command).parameters, inspect.signature(Flags).parameters
    added = [_flag(n, option) for n, option in OPTIONS.items() if "keywords" in own and n != "limits"]

    @functools.wraps(command)
    def wrapped(**given: Any) -> None:
        flags = Flags(**{name: given.pop(name) for name in shared})
        if keywords := {flag.name: given.pop(flag.name) for flag in added}:
            stores = {name: flags.storage_with(keywords[name]) for name in _FROM_PAIRS}
            given["keywords"] = keywords | stores | {"limits": flags.limits}
        command(flags, **given)

    parameters = [*(p for p in own.values() if p.name not in ("flags", "keywords")), *added, *shared.values()]
    wrapped.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapped.__annotations__ = {each.name: each.annotation for each in parameters}
    return wrapped
