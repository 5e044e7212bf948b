"""The text of fsspec URLs: the links of a chain, and where in them a file's path goes.

fsspec is imported only for a chain, since plans and jobs bring every kind of path here.
"""

import re
from inspect import signature
from typing import NamedTuple

from ckptio._addresses.parts import KINDS, Address

_HEAD = re.compile(r"([^/]*)://([^/?]*)")
# Where the next link starts, from the surest sign to the least. An archive's member may have "::" too.
_NEXT_LINK = (re.compile(r"::(?=[\w+.-]+://)"), re.compile(r"::(?=[/~]|\.\.?/)"), re.compile("::"))


def is_protocol(name: str) -> bool:
    from fsspec.registry import available_protocols, registry

    return name in registry or name in available_protocols()


def _takes(link: str, argument: str) -> bool:
    """Whether the link names a filesystem that we have, and that takes this argument."""
    from fsspec import get_filesystem_class

    try:
        kind = get_filesystem_class(link.partition("://")[0])
    except (ValueError, ImportError):
        return False
    return bool(link) and argument in signature(kind.__init__).parameters


def _wraps(link: str) -> bool:
    """Whether the link names a cache, an archive or the like, which needs another link after it."""
    protocol = link.partition("://")[0]
    if protocol in KINDS or not re.fullmatch(r"[\w+.-]+", protocol) or not is_protocol(protocol):
        return False
    from fsspec import get_filesystem_class
    from fsspec.implementations.cached import CachingFileSystem

    try:
        is_cache = issubclass(get_filesystem_class(protocol), CachingFileSystem)
    except ImportError:
        return True  # Opening it names the package to install.
    return is_cache or _takes(link, "fo") or _takes(link, "target_protocol")


def links_of(url: str) -> list[str]:
    """Split a chain. `::` makes one only after a cache, an archive or the like, and is otherwise a name's."""
    links = []
    while "::" in url and _wraps(link := url.partition("::")[0]):
        if link.partition("://")[2] and not _wraps(url.split("::")[1]):
            link = url[: next(found for sign in _NEXT_LINK if (found := sign.search(url))).start()]
        links.append(link)
        url = url[len(link) + 2 :]
    return [*links, url]


def is_url(text: str) -> bool:
    """Whether it is a URL or a chain, and no local path."""
    return bool(Address.parse(text).start) or len(links_of(text)) > 1


class Chain(NamedTuple):
    """A URL cut around the link that holds the path. A plain URL is a chain of one link."""

    before: str
    link: str
    after: str

    @classmethod
    def parse(cls, url: str) -> "Chain":
        links = links_of(url)
        for at, link in enumerate(links[:-1]):
            # A cache has no paths of its own. What opens a file (`fo`), as an archive does, has them.
            if link.partition("://")[2] or _takes(link, "fo"):
                before, after = "::".join([*links[:at], ""]), "::".join(["", *links[at + 1 :]])
                return cls(before, link if "://" in link else f"{link}://", after)
        return cls(url.removesuffix(links[-1]), links[-1], "")

    @property
    def is_plain(self) -> bool:
        return not (self.before or self.after)

    def with_link(self, link: str) -> str:
        return self.before + link + self.after

    def below(self, name: str) -> str:
        """The URL of something in this folder, with the folder's credentials."""
        query = Address.parse(self.link).query
        folder = self.link.removesuffix(query).removesuffix("/")
        return self.with_link(f"{folder}/{name}{query}")

    def split(self) -> tuple[str, str] | None:
        """The URL of a folder that holds this file, and the name in it. An archive's members get its root."""
        protocol, _, member = self.link.partition("://")
        if self.after and protocol in ("zip", "tar"):
            return self.with_link(f"{protocol}://"), member.lstrip("/")
        folder, slash, name = self.link.rpartition("/")
        return (self.with_link(f"{folder}/"), name) if slash and not folder.endswith("/") else None

    def with_host(self, path: str) -> str | None:
        """The URL of a filesystem's path, if the link has a host that its paths leave out."""
        from fsspec.core import strip_protocol

        head = _HEAD.match(self.link)
        if head is None or not head[2]:
            return None
        # The host stands for no path in ftp://host, and for the container in abfs://container@account.
        top = strip_protocol(f"{head[0]}/").strip("/")
        if head[2] in top or not f"{path.lstrip('/')}/".startswith(f"{top}/" if top else ""):
            return None
        return self.with_link(f"{head[0]}/{path.lstrip('/').removeprefix(top).lstrip('/')}")

    def with_path(self, path: str) -> str:
        """The URL of a filesystem's path, where the path says everything but the protocol."""
        protocol = f"{head[1]}://" if (head := _HEAD.match(self.link)) else ""
        return self.with_link(protocol + path.removeprefix(protocol))
