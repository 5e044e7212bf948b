"""The endpoint and the credentials that storage options stand for, shared by the calls that give the same."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, ClassVar

from ckptio._addresses.redact import redact
from ckptio._core.errors import AccessDeniedError, ArgumentError, StorageError, printable
from ckptio._core.process import PerProcess, process_lock
from ckptio._storage.retry import RetryableError, causes, is_passing
from ckptio._storage.web.settings import ConnectionSettings

# A service may bring other credentials for each of its callers.
_MOST_ACCOUNTS = 16
_BUSY_REPLY = re.compile(r"response:? (408|429|5\d\d)\b")


class Account(ABC):
    """An endpoint and its credentials, for one process: the libraries behind it hold locks and sockets."""

    service: str
    variables: tuple[str, ...]
    """How the names start of the environment variables that its library reads."""
    files: ClassVar[Mapping[str, str]] = {}
    """The usual paths of the files that its library reads only once, by the variables that move them."""
    network_errors: tuple[type[Exception], ...]
    """What its library raises if the service that gives the credentials does not answer."""
    settings = ConnectionSettings()
    endpoint: str
    anonymous: bool

    @abstractmethod
    def __init__(self, options: Mapping[str, Any]) -> None: ...

    def renew(self) -> bool:
        """Replace a token that the store has refused. False means that it takes a new account."""
        return False

    @classmethod
    def outage(cls, error: Exception) -> RetryableError | None:
        """The error to raise, if the service that gives the credentials has failed in a way that may pass."""
        for each in causes(error):
            if is_passing(each) or isinstance(each, cls.network_errors) or _BUSY_REPLY.search(str(each)):
                return RetryableError(f"the service that gives the credentials fails ({type(each).__name__})")
        return None

    @classmethod
    def not_authorized(cls, failure: str, error: Exception) -> Exception:
        """The error to raise for the library's failure to give credentials."""
        cause = printable(redact(error))[:300]
        return cls.outage(error) or AccessDeniedError(
            f"{failure}: the credentials have expired, are unusable or cannot be renewed ({cause})"
        )


_accounts = PerProcess(dict[Hashable, tuple[Account, object]])
"""Those that were used last, each with the objects whose addresses its key holds."""
_lock = process_lock()


def _frozen(value: object, kept: list[object]) -> Hashable:
    if isinstance(value, Mapping):
        return frozenset((name, _frozen(each, kept)) for name, each in value.items())
    if isinstance(value, list | tuple):
        return tuple(_frozen(each, kept) for each in value)
    kept.append(value)
    return type(value), value if isinstance(value, Hashable) else id(value)


def _surroundings(kind: type[Account]) -> Iterator[Hashable]:
    """All but the options that decides which credentials the library finds."""
    yield from ((name, os.environ[name]) for name in sorted(os.environ) if name.startswith(kind.variables))
    for variable, usual in kind.files.items():
        if os.path.isfile(path := os.path.expanduser(os.environ.get(variable, usual))):
            status = os.stat(path)
            yield path, status.st_mtime_ns, status.st_size, status.st_ino


def connect(kind: type[Account], options: Mapping[str, Any], stale: Account | None = None) -> Account:
    """The account for these options, other than the `stale` one. Finding credentials may take seconds."""
    kept: list[object] = []
    key, known = (kind, _frozen(options, kept), *_surroundings(kind)), _accounts()
    with _lock():
        account, _ = known.pop(key, (stale, None))
        try:
            if account is None or account is stale or options.get("skip_instance_cache"):
                account = kind(options)
        except Exception as error:
            failure = ArgumentError if isinstance(error, ValueError | TypeError) else StorageError
            problem = f"cannot set up {kind.service} with these storage options: {redact(error)}"
            raise kind.outage(error) or failure(problem) from None
        known[key] = account, kept
        if len(known) > _MOST_ACCOUNTS:
            del known[next(iter(known))]
    return account
