"""From gcsfs's options to an endpoint and credentials."""

import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlencode

from gcsfs.core import GCSFileSystem
from google.auth.credentials import Credentials
from google.auth.exceptions import TransportError

from ckptio._core.errors import ArgumentError
from ckptio._storage.cloud.accounts import Account
from ckptio._storage.options import TABLE, TEXT, checked


def check_options(options: Mapping[str, Any]) -> dict[str, Any]:
    given = checked(
        options,
        token=((str, dict, Credentials), "text, a dict or google-auth's credentials"),
        requester_pays=((int, str), "true, false or the project to bill"),
        # The command line reads a project's number as a number.
        project=((str, int), "text"),
        access=TEXT,
        endpoint_url=TEXT,
        session_kwargs=TABLE,
    )
    if not given.get("endpoint_url", "http://").lower().startswith(("http://", "https://")):
        raise ArgumentError(
            "the storage option endpoint_url takes a URL that starts with http:// or https://"
        )
    return given


def needs_own_client(options: Mapping[str, Any]) -> bool:
    """Whether the settings are for gcsfs's own connections, which ours would not follow."""
    for_aiohttp = options.get("session_kwargs", {}).keys() - {"trust_env", "timeout"}
    return bool(for_aiohttp) or os.environ.get("GOOGLE_API_USE_CLIENT_CERTIFICATE", "").lower() == "true"


class GcsAccount(Account):
    service = "GCS"
    variables = ("GOOGLE_", "GCSFS_", "CLOUDSDK_", "STORAGE_EMULATOR_HOST")
    network_errors = (TransportError,)

    def __init__(self, options: Mapping[str, Any]) -> None:
        fs = GCSFileSystem(**options)
        self.endpoint = fs.base.removesuffix("storage/v1/").rstrip("/")
        self._credentials = fs.credentials
        self.anonymous = fs.credentials.credentials is None
        payer = fs.requester_pays if isinstance(fs.requester_pays, str) else fs.project
        self._query = urlencode({"userProject": payer}) if fs.requester_pays and payer else ""

    def query(self) -> str:
        return self._query

    def authorize(self, method: str, url: str, headers: Mapping[str, str]) -> Mapping[str, str]:
        added: dict[str, str] = {}
        self._credentials.apply(added)
        return added
