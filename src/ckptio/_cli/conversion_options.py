"""The options that `convert` and `bulk` share, declared once."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from ckptio._cli import options
from ckptio._formats.registry import DEFAULT, DESTINATIONS
from ckptio._model.errors import ArgumentError, error_prefix, quote

# Asking each format whether it has a writer would import them all before every command.
_WRITTEN = dict.fromkeys(name for names in DESTINATIONS.values() for name in names)


def _edit(*flags: str, **settings: Any) -> Any:
    return typer.Option(*flags, **settings, rich_help_panel="Edits, in the order they apply")


def _as_for_plan(name: str, convert: Callable[[str], object] = str) -> Callable[..., Any]:
    """A callback that refuses what `ckptio.plan` would refuse for this keyword, whatever the source."""

    def check(value: str) -> None:
        from ckptio._convert.api import check_options

        check_options(**{name: convert(value)})

    return options.checked(check)


def _renaming(rule: str) -> tuple[str, str]:
    pattern, equals, replacement = rule.rpartition("=")
    if not equals:
        raise ArgumentError(f"--rename takes REGEX=NEW, not {rule!r}")
    return pattern, replacement


def _plan_options(
    to: Annotated[
        str | None,
        typer.Option(
            metavar="FORMAT",
            callback=_as_for_plan("to"),
            help=f"One of {', '.join(_WRITTEN)}. A folder gets {DEFAULT} by default.",
        ),
    ] = None,
    max_shard_size: Annotated[str, options.size("The most tensor data in one file.")] = "5GB",
    memory: options.Memory = "512MiB",
    ties: Annotated[
        str,
        typer.Option(
            metavar="copy|drop",
            callback=_as_for_plan("ties"),
            help="Write tied weights under every name, or the first.",
        ),
    ] = "copy",
    allow_skipped: Annotated[
        bool, typer.Option("--allow-skipped", help="Go on without unreadable tensors.")
    ] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Refuse a result that is in doubt.")] = False,
    no_server_copy: Annotated[
        bool, typer.Option("--no-server-copy", help="Stream even what S3 could copy.")
    ] = False,
    no_fsync: Annotated[
        bool, typer.Option("--no-fsync", help="Do not wait for local files to reach the disk.")
    ] = False,
    subtree: Annotated[
        str | None, _edit(metavar="PREFIX|auto", help="Only what is under a prefix, without it.")
    ] = None,
    select: Annotated[list[str] | None, _edit(metavar="GLOB", help="Only the tensors that match.")] = None,
    exclude: Annotated[list[str] | None, _edit(metavar="GLOB", help="Not the tensors that match.")] = None,
    rename: Annotated[
        list[str] | None,
        _edit(
            metavar="REGEX=NEW",
            callback=_as_for_plan("rename", lambda rule: [_renaming(rule)]),
            help="Substitute in every name.",
        ),
    ] = None,
    dequantize: Annotated[bool, _edit("--dequantize", help="Turn quantised weights into floats.")] = False,
    adapter: Annotated[str | None, _edit(metavar="URL", help="Merge this PEFT LoRA adapter.")] = None,
    recipe: Annotated[
        str | None,
        _edit(
            metavar="NAME", callback=_as_for_plan("recipe"), help="mila, or your own package.module:function."
        ),
    ] = None,
    cast: Annotated[
        str | None,
        _edit(metavar="DTYPE", callback=_as_for_plan("cast"), help="Cast the floating-point tensors."),
    ] = None,
    quantize: Annotated[
        str | None,
        _edit(metavar="SCHEME", callback=_as_for_plan("quantize"), help="fp8, fp8-block, int8 or int4."),
    ] = None,
    keep: Annotated[
        list[str] | None, _edit(metavar="GLOB", help="Tensors that --quantize, or else --cast, leaves alone.")
    ] = None,
    files_from: Annotated[
        str | None, typer.Option(metavar="URL", help="Take the config and the tokenizer from this repo.")
    ] = None,
    storage_option: options.StorageOptions = None,
    source_option: options.SourceOptions = None,
    dest_option: options.DestOptions = None,
    limit: options.LimitOptions = None,
) -> dict[str, Any]:
    return {
        "to": to,
        "max_shard_size": max_shard_size,
        "memory": memory,
        "ties": ties,
        "allow_skipped": allow_skipped,
        "strict": strict,
        "server_copy": not no_server_copy,
        "fsync": not no_fsync,
        "subtree": subtree,
        "select": select or (),
        "exclude": exclude or (),
        "rename": [_renaming(rule) for rule in rename or ()],
        "dequantize": dequantize,
        "recipe": recipe,
        "cast": cast,
        "adapter": adapter,
        "quantize": quantize,
        "files_from": files_from,
        "keep": keep or (),
        "source_options": options.storage(storage_option, source_option),
        "dest_options": options.storage(storage_option, dest_option),
        "limits": options.limits(limit),
    }


def _flag_quoted_in(error: ArgumentError, plan_options: dict[str, Any]) -> str:
    """The edit whose value matched no tensor, which shows only once the source is open."""
    values = {name: plan_options[name] for name in ("select", "exclude", "keep")}
    values["rename"] = [pattern for pattern, _ in plan_options["rename"]]
    values["subtree"] = [plan_options["subtree"].removesuffix(".")] if plan_options["subtree"] else []
    flags = [f"--{name}" for name, given in values.items() if any(quote(v) in str(error) for v in given)]
    return " or ".join(flags)


def with_plan_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command these options. Its first parameter gets them, as keywords for `ckptio.plan`."""
    shared = inspect.signature(_plan_options).parameters
    own = list(inspect.signature(command).parameters.values())[1:]

    @functools.wraps(command)
    def wrapped(**given: Any) -> None:
        plan_options = _plan_options(**{name: given.pop(name) for name in shared})
        try:
            command(plan_options, **given)
        except ArgumentError as error:
            with error_prefix(_flag_quoted_in(error, plan_options)):
                raise

    signature = inspect.Signature([*own, *shared.values()])
    wrapped.__signature__ = signature  # type: ignore[attr-defined]
    wrapped.__annotations__ = {name: parameter.annotation for name, parameter in signature.parameters.items()}
    return wrapped


DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Print the plan, from headers alone, and write nothing.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace other weights at the destination.")]
Update = Annotated[
    bool,
    typer.Option("--update", help="Replace what ckptio wrote earlier, if the source or the options changed."),
]
