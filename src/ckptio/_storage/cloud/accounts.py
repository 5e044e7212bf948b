"""The endpoint and the credentials that storage options for GCS or Azure stand for."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from fsspec.config import conf

from ckptio._core.errors import ArgumentError, StorageError
from ckptio._storage.clients import Clients
from ckptio._storage.redact import redact


class Account(ABC):
    """An endpoint and its credentials, for one process: the libraries behind it hold locks and sockets."""

    service: str
    variables: tuple[str, ...]
    """How the names start of the environment variables that its library reads."""
    network_errors: tuple[type[Exception], ...]
    """What `authorize` raises if the service that gives the credentials does not answer."""
    endpoint: str
    anonymous: bool

    @abstractmethod
    def __init__(self, options: Mapping[str, Any]) -> None: ...

    @abstractmethod
    def query(self) -> str:
        """What every URL must carry. It may be a secret."""

    @abstractmethod
    def authorize(self, method: str, url: str, headers: Mapping[str, str]) -> Mapping[str, str]:
        """The headers to add to this request. It renews a token that is about to expire."""


_accounts = Clients[Account]()


def connect(kind: type[Account], options: Mapping[str, Any]) -> Account:
    """The account for these options. Equal settings share one, as finding credentials may take seconds."""
    variables = sorted(each for each in os.environ.items() if each[0].startswith(kind.variables))
    # We run nothing on the filesystem's event loop, and fsspec's own cache overlooks the variables.
    forced = {"asynchronous": False, "loop": None, "skip_instance_cache": True}
    settings, anew = (kind, options, variables, conf), bool(options.get("skip_instance_cache"))
    try:
        return _accounts.get(settings, lambda: kind({**options, **forced}), anew=anew)
    except Exception as error:
        failure = ArgumentError if isinstance(error, ValueError | TypeError) else StorageError
        cause = redact(error) if isinstance(error, ValueError | OSError) else type(error).__name__
        raise failure(f"cannot set up {kind.service} with these storage options: {cause}") from None
