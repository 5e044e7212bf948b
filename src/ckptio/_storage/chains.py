"""The text of fsspec URLs: the links of a chain, and where in them a file's path goes.

fsspec is imported only for a chain, since plans and jobs bring every kind of path here.
"""

import re
from inspect import signature
from typing import NamedTuple

from ckptio._storage.redact import QUERY

_HEAD = re.compile(r"([^/]*)://([^/?]*)")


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


def links_of(url: str) -> list[str]:
    """Split a chain. `::` makes one only after a cache, an archive or the like, and is otherwise a name's."""
    first, *rest = url.split("::")
    if not rest:
        return [url]
    bare = not first.partition("://")[2] and is_protocol(first.removesuffix("://"))
    return [first, *rest] if bare or _takes(first, "fo") or _takes(first, "target_protocol") else [url]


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
        cut = query.start() if (query := QUERY.search(self.link)) else len(self.link)
        folder = self.link[:cut].removesuffix("/")
        return self.with_link(f"{folder}/{name}{self.link[cut:]}")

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
