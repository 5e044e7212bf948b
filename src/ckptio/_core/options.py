"""The options of a conversion. Keywords, flags and the lines of a list of jobs all follow this one table."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

from ckptio._core.dtypes import DType, as_dtype
from ckptio._core.errors import ArgumentError, blaming, quote
from ckptio._core.limits import Limits
from ckptio._core.notes import CODES, Note, doubt_error
from ckptio._core.sizes import parse_size

Renaming = Mapping[str, str] | Callable[[str], str] | tuple[tuple[str, str], ...]


def float_dtype(dtype: Any) -> DType:
    target = as_dtype(dtype)
    if target.kind != "float" or target.block > 1:
        raise ArgumentError(
            f"a checkpoint casts to floating-point types such as bfloat16, and not to {target}"
        )
    return target


def as_texts(value: str | Iterable[str]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value)


def _ties(value: str) -> str:
    if value not in ("copy", "drop"):
        raise ArgumentError(f"ties is 'copy' or 'drop', not {value!r}")
    return value


GROUP_SIZES = (128, 64, 32)
"""Those that vLLM's kernels take, the largest first."""


def as_group_size(value: int | str) -> int:
    if str(value) not in map(str, GROUP_SIZES):
        raise ArgumentError(f"the group size is 128, 64 or 32, and not {value!r}")
    return int(value)


def _rule(rule: Any) -> tuple[str, str]:
    pair = (rule.rpartition("=")[::2] if "=" in rule else ()) if isinstance(rule, str) else tuple(rule)
    if len(pair) != 2:
        raise ArgumentError(f"a renaming is REGEX=NEW, or a pair of those, and not {rule!r}")
    try:
        re.sub(pair[0], pair[1], "")
    except (re.error, IndexError) as error:
        raise ArgumentError(f"cannot rename {quote(pair[0])} to {quote(pair[1])}: {error}") from None
    return pair[0], pair[1]


def _renaming(value: Any) -> Renaming:
    return value if isinstance(value, Mapping) or callable(value) else tuple(map(_rule, as_texts(value)))


def _codes(value: str | Iterable[str]) -> tuple[str, ...]:
    codes = as_texts(value)
    for code in sorted({each.partition(":")[0] for each in codes} - CODES.keys()):
        doubts = ", ".join(name for name, each in CODES.items() if each.level == "doubt")
        raise ArgumentError(f"{quote(code)} is not the code of a doubt: choose from {doubts}")
    return codes


class ValueType(NamedTuple):
    parse: Callable[[Any], Any]
    """Checks a value from any front end, and gives it in the form that the rest of ckptio uses."""
    in_json: Any = str
    """What a job's line may give, as a type. None if only the whole run may set the option."""
    spelled: str = "text"


_TEXT, _SWITCH = ValueType(lambda value: value), ValueType(bool, bool, "true or false")
_OF_RUN, _RUN_SWITCH = _TEXT._replace(in_json=None), _SWITCH._replace(in_json=None)
_PLACE = ValueType(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)
_SIZE = ValueType(parse_size, int | str, 'a size, such as "5GB"')
_GROUP_SIZE = ValueType(as_group_size, int, "128, 64 or 32")
_GLOBS = ValueType(as_texts, str | list[str], "a glob, or a list of them")
_CODES = ValueType(_codes, str | list[str], "a code, or a list of them")
_RENAMING = ValueType(
    _renaming,
    str | list[str | tuple[str, str]] | dict[str, str],
    'a list of "REGEX=NEW", or an object of old and new names',
)


class Option(NamedTuple):
    default: Any
    """As a user would give it."""
    type: ValueType
    metavar: str
    help: str


def _option(default: Any, type: ValueType, metavar: str, help: str) -> Any:
    parsed = default if default is None else type.parse(default)
    return field(default=parsed, metadata={"option": Option(default, type, metavar, help)})


@dataclass(frozen=True, kw_only=True)
class Options:
    """Checked options. `Options.parse` makes them from what a user gave."""

    # The edits, in the order in which they apply.
    subtree: str | None = _option(None, _TEXT, "PREFIX|auto", "Only what is under a prefix, without it.")
    select: tuple[str, ...] = _option((), _GLOBS, "GLOB", "Only the tensors that match.")
    exclude: tuple[str, ...] = _option((), _GLOBS, "GLOB", "Not the tensors that match.")
    rename: Renaming = _option((), _RENAMING, "REGEX=NEW", "Substitute in every name.")
    files_from: str | None = _option(None, _PLACE, "URL", "Take the config and the tokenizer from this repo.")
    dequantize: bool = _option(False, _SWITCH, "", "Turn quantised weights into floats.")
    adapter: Any = _option(None, _PLACE, "URL", "Merge the LoRA adapter that a run saved here.")
    recipe: Any = _option(None, _OF_RUN, "NAME", "transformers, mila, or your own package.module:function.")
    cast: DType | None = _option(None, ValueType(float_dtype), "DTYPE", "Cast the floating-point tensors.")
    quantize: str | None = _option(None, _TEXT, "SCHEME", "fp8, fp8-block, int8 or int4; for GGUF, q8_0.")
    group_size: int | None = _option(
        None,
        _GROUP_SIZE,
        "128|64|32",
        "The weights to a scale in int4. By default, the most that fit.",
    )
    keep: tuple[str, ...] = _option((), _GLOBS, "GLOB", "Tensors that quantising, or else the cast, spares.")
    # The output's files.
    to: str | None = _option(None, _TEXT, "FORMAT", "The format. A folder gets safetensors by default.")
    max_shard_size: int = _option("5GB", _SIZE, "SIZE", "The most tensor data in one file.")
    ties: str = _option(
        "copy", ValueType(_ties), "copy|drop", "Write a tied weight under each name, or once."
    )
    include_files: tuple[str, ...] = _option((), _GLOBS, "GLOB", "Carry over these files of the repo too.")
    exclude_files: tuple[str, ...] = _option((), _GLOBS, "GLOB", "Leave out these files of the repo.")
    # What a run may do.
    allow_skipped: bool = _option(False, _SWITCH, "", "Go on without unreadable tensors.")
    allow: tuple[str, ...] = _option((), _CODES, "CODE", "Go on despite doubts with this code.")
    strict: bool = _option(True, _SWITCH, "", "Stop at any doubt about the new model.")
    update: bool = _option(False, _SWITCH, "", "Replace what ckptio wrote from another source or options.")
    overwrite: bool = _option(False, _RUN_SWITCH, "", "Replace whatever else is at the destination.")
    verify: bool = _option(False, _RUN_SWITCH, "", "Read back each file, before the model's index appears.")
    dry_run: bool = _option(False, _RUN_SWITCH, "", "Say what a run would do, and change nothing.")
    # How it does that.
    memory: int = _option("512MiB", _SIZE, "SIZE", "The most memory to spend on tensor data.")
    server_copy: bool = _option(True, _SWITCH, "", "Let S3 copy unchanged bytes by itself.")
    fsync: bool = _option(True, _SWITCH, "", "Wait for local files to reach the disk.")
    limits: Limits | None = _option(None, _OF_RUN, "", "Caps on what a file or a server may ask of ckptio.")
    source_options: Mapping[str, Any] | None = _option(None, _OF_RUN, "", "The source's storage options.")
    dest_options: Mapping[str, Any] | None = _option(None, _OF_RUN, "", "The destination's storage options.")

    def parse(self, given: Mapping[str, Any], accepted: Collection[str] | None = None) -> "Options":
        """These options, with the `given` ones checked and put in their place. None means the default."""
        parsed = {}
        for name, value in given.items():
            if name not in (OPTIONS if accepted is None else accepted):
                raise TypeError(f"got an unexpected keyword argument {name!r}")
            with blaming(name):
                parsed[name] = getattr(Options, name) if value is None else OPTIONS[name].type.parse(value)
        return replace(self, **parsed)

    def only(self, names: Iterable[str]) -> "Options":
        """These options, with the default for all but the named ones."""
        return Options(**{name: getattr(self, name) for name in names})

    def within(self, memory: int) -> "Options":
        return replace(self, memory=min(memory, self.memory))

    def stops_at(self, note: Note) -> bool:
        guards_output = note.code in CODES and CODES[note.code].guards_output
        return note.level == "doubt" and note.code not in self.allow and (self.strict or guards_output)

    def refuse_doubts(self, notes: Iterable[Note]) -> None:
        """Raise `DoubtError` if any of the notes is a doubt that is not allowed."""
        if doubts := list(filter(self.stops_at, notes)):
            raise doubt_error(doubts)


OPTIONS: dict[str, Option] = {each.name: each.metadata["option"] for each in fields(Options)}
EDITS = tuple(OPTIONS)[: tuple(OPTIONS).index("to")]
MODES = ("update", "overwrite", "verify", "dry_run")
"""Given for each run of a plan."""
STORED = ("allow", "strict", "memory", "server_copy", "fsync", "limits")
"""Those that a stored plan holds. Its tasks already say all that the edits and the output's options do."""
