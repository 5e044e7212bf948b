"""Which store and host an address leads to, and storage options that know which they are for."""

import re
from collections.abc import Mapping, Set
from contextlib import suppress
from typing import Any, NamedTuple

from ckptio._addresses.azure_address import AzureAddress, account_of
from ckptio._addresses.chains import links_of
from ckptio._addresses.options import flattened, merged
from ckptio._addresses.parts import KINDS, LOCAL, Address, hub_address
from ckptio._core.errors import ArgumentError


class Service(NamedTuple):
    kind: str
    """Empty for this machine."""
    host: str = ""
    """Empty where only the options choose it, as for S3."""

    def __str__(self) -> str:
        return self.host if self.kind == "http" else f"{self.kind}://{self.host}"


def _host_in_fsspec(link: str, scheme: str, options: Mapping[str, Any]) -> str:
    """Only the filesystem knows whether its URLs begin with a host, or with a bucket."""
    from fsspec import get_filesystem_class

    with suppress(ValueError, ImportError):
        found = {**options, **get_filesystem_class(scheme)._get_kwargs_from_urls(link)}
        return ":".join(str(found[name]).lower() for name in ("host", "port") if found.get(name))
    return ""


def service_of(url: str, options: Mapping[str, Any]) -> Service:
    """Where the URL would lead with these options. A chain leads where its last link does."""
    *outer, link = links_of(url)
    address = Address.parse(link)
    kind, authority = address.kind, address.place.partition("/")[0].lower()
    if kind in LOCAL:
        return Service("")
    # Opening the place names the cause of any error here.
    with suppress(ArgumentError):
        if not outer and hub_address(link, flattened(options, "hf").get("endpoint")):
            return Service("hf")
        if kind == "az":
            account = AzureAddress.parse(link).account or account_of(flattened(options, kind))
            return Service(kind, account.host if account else "")
    if kind in ("http", "az"):
        origin = f"{address.scheme}://{authority}"
        return Service(kind, re.sub(r"^(https:.*):443$|^(http:.*):80$", r"\1\2", origin))
    if kind in KINDS:
        return Service(kind)
    return Service(kind, _host_in_fsspec(address.shown, kind, flattened(options, kind)))


def start_of(url: str) -> str:
    """The kind of its store, with the host if it is a web server. A bare path has none."""
    return str(service_of(url, {})) if (kind := Address.parse(url).kind) == "http" else kind


class Assigned(dict[Any, list[Mapping[str, Any]]]):
    """Sets of storage options by the `Service` that they belong to. Under None are those of caches."""

    filesystem: Any = None
    """The `Instances` of a ready filesystem, in place of options."""
    starts: Set[str] | None = None
    """How the addresses on that filesystem start, by `start_of`. None means that all are on it."""

    def filesystem_of(self, url: str) -> Any:
        if self.filesystem and (self.starts is None or start_of(url) in self.starts):
            return self.filesystem()
        return None

    def of(self, url: str) -> dict[str, Any]:
        """The options that may go to this place."""
        return merged(
            each
            for owner, sets in self.items()
            for each in sets
            if owner is None or owner == service_of(url, each)
        )
