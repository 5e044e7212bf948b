"""Which Azure account an address, an endpoint or a set of options names."""

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckptio._addresses.endpoints import endpoint_name
from ckptio._addresses.parts import Address
from ckptio._core.errors import ArgumentError

PUBLIC = "core.windows.net"
# An address may be a stranger's, and a token that goes to one of Microsoft's clouds stays with Microsoft.
_ACCOUNT_HOST = re.compile(
    r"([\w-]+?)(?:-secondary)?(?:\.privatelink|\.z\d+)?\.(?:dfs|blob)\."
    r"(core\.windows\.net|core\.usgovcloudapi\.net|core\.chinacloudapi\.cn|storage\.azure\.net"
    r"|fabric\.microsoft\.com)(?::443)?"
)


class AccountName(NamedTuple):
    name: str
    cloud: str = ""
    """The end of its hosts' names; empty if nothing says, as for an emulator."""

    @classmethod
    def of_endpoint(cls, url: str) -> "AccountName":
        """An emulator has the account in its path. Any other host stands for an account of its own."""
        host, _, path = Address.parse(url if "://" in url else f"https://{url}").place.partition("/")
        if match := _ACCOUNT_HOST.fullmatch(host.lower()):
            return cls(*match.groups())
        return cls((path.strip("/").rpartition("/")[2] or host).lower())

    @property
    def host(self) -> str:
        return f"{self.name}.blob.{self.cloud or PUBLIC}"

    def agrees_with(self, other: "AccountName") -> bool:
        return self.name == other.name and len({self.cloud, other.cloud} - {""}) < 2

    def __str__(self) -> str:
        return repr(self.host if self.cloud else self.name)


class AzureAddress(NamedTuple):
    path: str
    """The container and the blob."""
    host: str
    """The account's, as it was typed; empty if the address has none."""
    around: tuple[str, str]
    """What stands before and after the container."""

    @classmethod
    def parse(cls, url: str) -> "AzureAddress":
        scheme, _, path = url.partition("://")
        authority, _, rest = path.lstrip("/").partition("/")
        container, _, host = authority.rpartition("@")
        if container:
            return cls(f"{container}/{rest}".strip("/"), host.lower(), (f"{scheme}://", f"@{host}"))
        if "." in host:  # No container's name has one.
            return cls(rest.strip("/"), host.lower(), (f"{scheme}://{host}/", ""))
        return cls(path.strip("/"), "", ("abfs://", ""))

    @property
    def account(self) -> AccountName | None:
        return AccountName.of_endpoint(self.host) if self.host else None

    def check(self, account: AccountName | None, endpoint: str, source: str) -> None:
        """Refuse an account that is not this address's. `source` says where it comes from."""
        is_the_host = self.host.replace(".dfs.", ".blob.") == endpoint.rpartition("://")[2].partition("/")[0]
        if self.account and account and not (self.account.agrees_with(account) or is_the_host):
            raise ArgumentError(f"the address names the account {self.account}, and {source} is for another")


def account_in(connection_string: str) -> AccountName:
    pairs = (each.partition("=") for each in connection_string.split(";"))
    fields = {name.strip().lower(): value for name, _, value in pairs}
    if fields.get("usedevelopmentstorage") == "true":
        return AccountName("devstoreaccount1")
    if "blobendpoint" in fields:
        return _account_at(fields["blobendpoint"], fields.get("accountname"))
    return AccountName(fields.get("accountname", "").lower(), fields.get("endpointsuffix", PUBLIC).lower())


def _account_at(endpoint: str, name: object) -> AccountName:
    """A custom domain does not tell its account, which the `name` beside it then does."""
    account = AccountName.of_endpoint(endpoint)
    return AccountName(str(name).lower()) if name and re.search("[.:]", account.name) else account


def account_named_in(options: Mapping[str, Any]) -> AccountName | None:
    """The account that the options choose, in adlfs's order."""
    if text := options.get("connection_string"):
        return account_in(str(text))
    name = options.get("account_name")
    if host := options.get("account_host"):
        return _account_at(str(host), name)
    return AccountName(str(name).lower()) if name else None


def account_of(options: Mapping[str, Any]) -> AccountName | None:
    """The account of an address that names none."""
    variables = {
        name: os.environ.get(f"AZURE_STORAGE_{name.upper()}")
        for name in ("connection_string", "account_name")
    }
    return account_named_in(options) or account_named_in(variables)


def identity(endpoint: str, path: str) -> str:
    """What tells a blob from those of every other account and cloud."""
    account = AccountName.of_endpoint(endpoint)
    return f"{account.host if account.cloud else f'{endpoint_name(endpoint)}/{account.name}'} abfs://{path}"
