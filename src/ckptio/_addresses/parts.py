"""The parts of one address, and which of them are secret."""

import os
import re
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from ckptio._core.errors import ArgumentError

KINDS = {
    **dict.fromkeys(("http", "https"), "http"),
    **dict.fromkeys(("s3", "s3a"), "s3"),
    **dict.fromkeys(("gs", "gcs"), "gs"),
    **dict.fromkeys(("az", "abfs", "abfss"), "az"),
    "hf": "hf",
}
"""Our own kinds of store, by scheme."""
LOCAL = ("", "file", "local", "memory")
"""The schemes that lead to no server."""

_WITHOUT_HOST = (*LOCAL, "zip", "tar", "dir")
_IN_BUCKETS = ("s3", "gs", "az", "hf")
_SCHEME = re.compile(r"([a-z][\w+.-]+)://?$", re.IGNORECASE)
# A slip must not turn a URL into a path, which is shown whole: pathlib drops one of the two slashes, and a
# space or a misspelt cache may stand before the scheme.
_START = re.compile(rf"[^/]*[\w+.-]{{2}}://|({'|'.join(KINDS)}|s?ftp):/", re.IGNORECASE)
_HUB_TOKEN = re.compile(r"hf_[a-zA-Z0-9]{30,}@")
_HOST = r"(?:[\w.%-]*|\[[^\]/]*\])(?::\d+)?"
_BEFORE_HOST = re.compile(rf"@{_HOST}(?=[/?#]|$)")
_BEFORE_SURE_HOST = re.compile(r"@(?:[\w.-]+(?:\.[a-z]{2,}|:\d+)|\d+(?:\.\d+){3})/", re.IGNORECASE)
_SIGNED = re.compile(
    r"\?(?:[^?]*&)?(?:sig|(?:x-amz-|x-goog-)?signature|(?:x-amz-security-|access_)?token|password)=",
    re.IGNORECASE,
)
_HUB_PAGE = re.compile(
    r"/(?P<repo>(?:(?:datasets|spaces)/)?[\w.-]+/[\w.-]+)"
    r"(?:/(?:blob|tree|resolve)/(?P<revision>refs/pr/\d+|[^/]+)(?P<path>/.*)?)?/?"
)


def signature_at(text: str) -> int:
    """Where a query with a signature or a token starts, or else the text's length."""
    return found.start() if (found := _SIGNED.search(text)) else len(text)


def _login_length(kind: str, rest: str) -> int:
    """How much of what follows the scheme is a login, with its "@"."""
    authority = re.split("[/?#]", rest, maxsplit=1)[0]
    end, host = len(authority), authority.rpartition("@")[2]
    # A password that nobody quoted may hold a "/", and what stands before that is then no likely host.
    if ":" in authority and "@" in rest[end:] and not rest.startswith("arn:"):
        is_bare = re.fullmatch(r"(?!localhost\b)[\w-]+(:\d+)?", host) and _BEFORE_SURE_HOST.search(rest, end)
        if is_bare or kind in _IN_BUCKETS or not re.fullmatch(_HOST, host):
            return max((each.start() + 1 for each in _BEFORE_HOST.finditer(rest, end)), default=len(rest))
    return authority.rfind("@") + 1


class Address(NamedTuple):
    """A path, a URL or one link of a chain. Its parts, joined, give the text again."""

    start: str
    """The scheme with its slashes."""
    login: str
    """A password, a token or keys, with the "@". A user's or a container's name is part of the `place`."""
    place: str
    query: str
    """With its "?". Only HTTP has queries: elsewhere that is part of a name, unless a signature follows."""

    @classmethod
    def parse(cls, text: str) -> "Address":
        start = found[0] if (found := _START.match(text)) else ""
        whole = cls(start, "", rest := text[len(start) :], "")
        if whole.scheme in _WITHOUT_HOST:
            return whole
        login = rest[: _login_length(whole.kind, rest)]
        if not (":" in login or whole.kind in ("http", "s3", "gs") or _HUB_TOKEN.fullmatch(login)):
            login = ""
        rest = rest[len(login) :]
        end = len(re.split("[?#]", rest, maxsplit=1)[0]) if whole.kind == "http" else signature_at(rest)
        return cls(start, login, rest[:end], rest[end:])

    @property
    def scheme(self) -> str:
        return found[1].lower() if (found := _SCHEME.search(self.start)) else ""

    @property
    def kind(self) -> str:
        return KINDS.get(self.scheme, self.scheme)

    @property
    def shown(self) -> str:
        return self.start + self.place

    def check(self) -> None:
        """Refuse what a store would misread, so that it might show a secret or send one astray."""
        if self.scheme and not _SCHEME.match(self.start):
            before = self.start[: self.start.lower().rindex(self.scheme)]
            problem = f"{before!r} before its scheme, which is neither a cache nor an archive"
        elif self.kind in _IN_BUCKETS and self.login:
            problem = "credentials before an '@', which this store takes only as storage options"
        elif re.search("[/?#]|::", self.login):
            problem = (
                "a password with '/', '?', '#' or '::' in it: quote that, or give it as a storage option"
            )
        elif self.query and self.kind != "http":
            option = "the storage option sas_token" if self.kind == "az" else "a storage option"
            problem = f"a signature or a token after a '?': give that as {option}"
        else:
            return
        raise ArgumentError(f"the address of {self.shown} has {problem}")


def hub_address(url: str, endpoint: object) -> str | None:
    """The hf:// form of a link to a repo, folder or file on the Hub's site."""
    if not url.startswith("http"):
        return None
    try:
        parts, own = urlsplit(url), urlsplit(str(endpoint or os.environ.get("HF_ENDPOINT", ""))).netloc
    except ValueError:
        raise ArgumentError(f"{Address.parse(url).shown!r} is not a valid URL") from None
    match = _HUB_PAGE.fullmatch(parts.path)
    if match is None or parts.netloc not in ("huggingface.co", "www.huggingface.co", "hf.co", own):
        return None
    return f"hf://{match['repo']}@{match['revision'] or 'main'}{unquote(match['path'] or '')}"
