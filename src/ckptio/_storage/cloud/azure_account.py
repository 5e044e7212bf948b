"""From adlfs's options to an endpoint and credentials."""

import time
from collections.abc import Mapping
from email.utils import formatdate
from inspect import isawaitable
from typing import Any

from adlfs import AzureBlobFileSystem
from azure.core.credentials import AzureNamedKeyCredential, AzureSasCredential
from azure.core.exceptions import ServiceRequestError, ServiceResponseError
from azure.core.pipeline import PipelineContext, PipelineRequest
from azure.core.rest import HttpRequest
from fsspec.asyn import get_loop, sync

from ckptio._core.errors import ArgumentError
from ckptio._core.process import process_lock
from ckptio._storage.cloud.accounts import Account
from ckptio._storage.options import SWITCH, TEXT, checked

_API_VERSION = "2021-08-06"
_SCOPE = "https://storage.azure.com/.default"
# A token is renewed this long before it expires, so that it outlasts the request that carries it.
_MARGIN_SECONDS = 120
_TOKEN_WAIT_SECONDS = 120
_TEXTS = (
    *("account_name", "account_key", "account_host", "connection_string", "sas_token"),
    *("client_id", "client_secret", "tenant_id", "location_mode"),
)


def check_options(options: Mapping[str, Any]) -> dict[str, Any]:
    given = checked(options, anon=SWITCH, **dict.fromkeys(_TEXTS, TEXT))
    credential = given.get("credential", "")
    keys = str | dict | AzureNamedKeyCredential | AzureSasCredential
    if not (isinstance(credential, keys) or hasattr(credential, "get_token")):
        raise ArgumentError("the storage option credential takes a key, a SAS or one of Azure's credentials")
    return given


class _Resolved(Exception):
    """Its argument is a filesystem that has its endpoint and credentials."""


class _Resolver(AzureBlobFileSystem):  # type: ignore[misc]
    def do_connect(self) -> None:
        super().do_connect()
        # adlfs would go on to register a cleanup on this process's event loop, and a forked child would
        # wait for that for ever as it exits.
        raise _Resolved(self)


class AzureAccount(Account):
    service = "Azure"
    variables = ("AZURE_",)
    network_errors = (ServiceRequestError, ServiceResponseError, TimeoutError)

    def __init__(self, options: Mapping[str, Any]) -> None:
        try:
            fs = _Resolver(**options)
        except _Resolved as resolved:
            [fs] = resolved.args
        address, _, self._sas = fs.service_client.url.partition("?")
        self.endpoint = address.rstrip("/")
        # Where adlfs makes the credential, it also makes one that needs no event loop.
        self._credential = fs.sync_credential or fs.service_client.credential
        self.anonymous = self._credential is None and not self._sas
        self._token: Any = None
        self._lock = process_lock()

    def query(self) -> str:
        # The owner of such a credential may update it at any time.
        if isinstance(self._credential, AzureSasCredential):
            return str(self._credential.signature).lstrip("?")
        return str(self._sas)

    def _bearer(self) -> str:
        with self._lock():
            if self._token is None or self._token.expires_on < time.time() + _MARGIN_SECONDS:
                token = self._credential.get_token(_SCOPE)
                if isawaitable(token):
                    token = sync(get_loop(), lambda: token, timeout=_TOKEN_WAIT_SECONDS)
                self._token = token
            return f"Bearer {self._token.token}"

    def authorize(self, method: str, url: str, headers: Mapping[str, str]) -> Mapping[str, str]:
        added = {"x-ms-version": _API_VERSION, "x-ms-date": formatdate(usegmt=True)}
        if hasattr(self._credential, "get_token"):
            added["Authorization"] = self._bearer()
        elif hasattr(self._credential, "on_request"):  # the SDK holds a key as the policy that signs with it
            request = HttpRequest(method, url, headers={**headers, **added})
            self._credential.on_request(PipelineRequest(request, PipelineContext(None)))
            added["Authorization"] = request.headers["Authorization"]
        return added
