"""What ckptio raises and warns."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module


class Error(Exception):
    """Base of every error that ckptio raises.

    >>> try:
    ...     ckptio.open("nowhere")
    ... except ckptio.Error as error:
    ...     print(error)
    cannot read ...nowhere: No such file or directory
    """

    __module__ = "ckptio"

    option: str | None = None
    """The option whose value is the cause, by its keyword, if there is one."""

    def __init_subclass__(cls) -> None:
        """Show each of our errors under the name by which users can catch it.

        The classes in `_core` are public. The others let one part of ckptio catch another's error, and to
        users they are the public class that they derive from.
        """
        module, name = cls.__module__, cls.__name__
        if not module.startswith("ckptio._"):
            return
        cls.__module__ = "ckptio"
        if not module.startswith("ckptio._core."):
            cls.__name__ = cls.__qualname__ = cls.__mro__[1].__name__

            def reduced(error: Error) -> tuple[object, ...]:
                return _unpickled, (module, name, error.args), vars(error)

            # pickle would look the class up by its new name.
            cls.__reduce__ = reduced  # type: ignore[method-assign, assignment]


def _unpickled(module: str, name: str, args: tuple[object, ...]) -> Error:
    error: Error = getattr(import_module(module), name)(*args)
    return error


class FormatError(Error):
    """A file is damaged, or is not a checkpoint.

    >>> ckptio.open("model/config.json")
    Traceback (most recent call last):
    FormatError: ...this JSON file is not an index of shards...
    """


class UnsupportedError(Error):
    """The input is sound, but ckptio cannot do this with it, or lacks an optional package.

    >>> ckptio.open("model")["embed.weight"].cast("bfloat16").to_arrow()
    Traceback (most recent call last):
    UnsupportedError: tensor 'embed.weight' is bfloat16, which pyarrow.Tensor lacks: ...
    """


class LimitError(Error):
    """The input passes one of the settings in `Limits`.

    >>> ckptio.open("model", limits=ckptio.Limits(max_rank=1))
    Traceback (most recent call last):
    LimitError: ...is 2, over the limit of 1. ...
    """


class PlanError(Error):
    """The request cannot be carried out as given.

    >>> ckptio.plan("model", "out.bin")
    Traceback (most recent call last):
    PlanError: ...could be either of two formats: choose with --to torch or --to mila
    """


class StorageError(Error):
    """A read or a write failed.

    >>> ckptio.convert("model", "model/config.json/out")
    Traceback (most recent call last):
    StorageError: cannot write ...
    """


class SourceChangedError(StorageError):
    """A file was replaced or cut short after it was opened.

    >>> import os
    >>> ckpt = ckptio.open("model")
    >>> os.replace("tuned/model.safetensors", "model/model.safetensors")
    >>> ckpt.to_numpy()
    Traceback (most recent call last):
    SourceChangedError: ...was replaced or changed after it was opened...
    """


class ArgumentError(PlanError, ValueError):
    """An argument has an unusable value. A report gives its `error_type` as "PlanError".

    >>> ckptio.open("model").select("decoder.*")
    Traceback (most recent call last):
    ArgumentError: no tensor matches 'decoder.*'...
    """


class NotFoundError(StorageError):
    """The store says that there is no such file.

    >>> ckptio.open("nowhere")
    Traceback (most recent call last):
    NotFoundError: cannot read ...nowhere: No such file or directory
    """


class AccessDeniedError(StorageError):
    """The store refuses the credentials, or they lack a permission.

    >>> issubclass(ckptio.AccessDeniedError, ckptio.StorageError)
    True
    """


def type_name(error: BaseException) -> str:
    """The `error_type` of a report. For an error of ours, that is the nearest class that `ckptio` exports."""
    exported = vars(sys.modules["ckptio"]).keys() - {"ArgumentError"}  # Reports have it as a PlanError.
    return next((kind for kind in type(error).__mro__ if kind.__name__ in exported), type(error)).__name__


def quote(name: str) -> str:
    """A stranger's text, made short and printable for a message."""
    return repr(name if len(name) <= 200 else name[:200] + "…")


def printable(text: str) -> str:
    """Spell out the control characters that a terminal would obey."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def quote_list(names: "list[str]", most: int = 5) -> str:
    """The first few of `names`, quoted, and a count of the rest."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(quote, names[:most])) + rest


def missing_extra(extra: str, purpose: str) -> UnsupportedError:
    return UnsupportedError(
        f"{purpose} needs ckptio's '{extra}' extra. Install ckptio again with it: pip install '.[{extra}]' "
        f"in a checkout, or pip install 'ckptio[{extra}] @ git+URL' with the repository's URL"
    )


def crc_failure(url: str, label: str) -> FormatError:
    return FormatError(f"{url} is damaged: {label} fails its CRC check. Download or copy the file again")


def warn(message: str) -> None:
    warnings.warn(message, UserWarning, stacklevel=2)


@contextmanager
def blaming(option: str, kind: type[Error] = ArgumentError) -> Iterator[None]:
    """Record that an error is caused by this option's value, so that the command line can name its flag."""
    try:
        yield
    except kind as error:
        error.option = error.option or option
        raise


@contextmanager
def error_prefix(subject: str) -> Iterator[None]:
    """Put `subject` (a file or a tensor) before the message of an error that lacks it."""
    try:
        yield
    except Error as error:
        if subject not in str(error):
            error.args = (f"{subject}: {error}",)
        raise
