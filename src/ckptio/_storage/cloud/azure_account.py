"""From adlfs's options to an endpoint and credentials."""

import os
import re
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

from ckptio._addresses.azure_address import AccountName, AzureAddress, account_in, account_named_in
from ckptio._core.errors import ArgumentError
from ckptio._core.process import process_lock
from ckptio._storage.cloud.store import CloudAccount

_API_VERSION = "2021-08-06"
_SCOPE = "https://storage.azure.com/.default"
# A token is renewed this long before it expires, so that it outlasts the request that carries it.
_MARGIN_SECONDS = 120
_TOKEN_WAIT_SECONDS = 120
# What adlfs takes from the environment, where the options lack it.
_CREDENTIALS = ("connection_string", "account_key", "sas_token", "client_id")


def _checked(options: Mapping[str, Any]) -> dict[str, Any]:
    given = dict(options)
    credential = given.get("credential", "")
    keys = str | dict | AzureNamedKeyCredential | AzureSasCredential
    if not (isinstance(credential, keys) or hasattr(credential, "get_token")):
        raise ArgumentError("the storage option credential takes a key, a SAS or one of Azure's credentials")
    if isinstance(credential, AzureNamedKeyCredential):
        # Its owner may update it, and the SDK reads it only once.
        given["credential"] = dict(zip(("account_name", "account_key"), credential.named_key))
    return given


def options_for(address: AzureAddress, options: Mapping[str, Any]) -> dict[str, Any]:
    """The checked options, with the account and the cloud that the address names."""
    given, account = _checked(options), address.account
    if account is None:
        return given
    endpoint = given.get("account_host", "")
    if found := re.search("BlobEndpoint=([^;]*)", given.get("connection_string", ""), re.IGNORECASE):
        endpoint = found[1]
    for name in ("connection_string", "account_host", "account_name"):
        if name in given:
            chosen = account_named_in({name: given[name], "account_name": given.get("account_name")})
            address.check(chosen, endpoint, f"the storage option {name}")
    if account.cloud:
        return {"account_name": account.name, "account_host": address.host.replace(".dfs.", ".blob.")} | given
    if re.search("[.:]", account.name) and not endpoint:
        raise ArgumentError(
            f"{account} is in none of Azure's clouds: to trust it, give it as the storage option account_host"
        )
    return {"account_name": account.name.partition(".")[0]} | given


def _unwanted_variables(options: Mapping[str, Any]) -> set[str]:
    """What must not come from the environment: the call brings its own, or it is another account's."""
    if not options.keys().isdisjoint(("credential", *_CREDENTIALS)):
        return {*_CREDENTIALS} - options.keys()
    unwanted, account = set[str](), account_named_in(options)
    if account and (text := os.environ.get("AZURE_STORAGE_CONNECTION_STRING")):
        unwanted |= set() if account.agrees_with(account_in(text)) else {"connection_string"}
    if account and (name := os.environ.get("AZURE_STORAGE_ACCOUNT_NAME")):
        unwanted |= set() if account.agrees_with(AccountName(name.lower())) else {"account_key", "sas_token"}
    return unwanted


class _Resolved(Exception):
    """Its argument is a filesystem that has its endpoint and credentials."""


class _Resolver(AzureBlobFileSystem):  # type: ignore[misc]
    def __init__(self, **options: Any) -> None:
        object.__setattr__(self, "_unwanted", _unwanted_variables(options))
        super().__init__(**options)

    def __setattr__(self, name: str, value: Any) -> None:
        # adlfs has no option that keeps it from reading a variable.
        super().__setattr__(name, None if name in self._unwanted else value)

    def do_connect(self) -> None:
        super().do_connect()
        # adlfs would go on to register a cleanup on this process's event loop, and a forked child would
        # wait for that for ever as it exits.
        raise _Resolved(self)


class AzureAccount(CloudAccount):
    service = "Azure"
    variables = ("AZURE_",)
    network_errors = (ServiceRequestError, ServiceResponseError)

    def __init__(self, options: Mapping[str, Any]) -> None:
        try:
            fs = _Resolver(**{**options, **self.forced})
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
