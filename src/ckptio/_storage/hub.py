"""The Hugging Face Hub, pinned to one commit."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any
from urllib.parse import quote, unquote

import msgspec

from ckptio._model.errors import AccessDeniedError, ArgumentError, Error, NotFoundError, missing_extra
from ckptio._model.limits import Limits
from ckptio._storage.http import Site, SiteFile
from ckptio._storage.redact import redact
from ckptio._storage.retry import Fault, Retry
from ckptio._storage.store import File, Info, Listing, Location
from ckptio._storage.transport import Reply, Route

_URL = re.compile(
    r"hf://(?:(?P<kind>datasets|spaces|models)/)?(?P<repo>[\w.-]+(?:/[\w.-]+)?)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<path>.*))?"
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_TOKEN_ADVICE = "set HF_TOKEN, or run 'hf auth login'"


class _Sibling(msgspec.Struct):
    rfilename: str
    size: int | None = None


class _Revision(msgspec.Struct):
    sha: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{40}\Z")]
    siblings: list[_Sibling] = []


class HubFile(SiteFile):
    """The commit is its version; the ETag belongs to whichever host serves it today."""

    def __init__(self, store: "HubStore", path: str, pin: Info | None) -> None:
        super().__init__(store, path, pin)
        self._validator, self._commit = "", store.commit

    def _check_identity(self, size: int, validator: str) -> None:
        self._pin = self._pin or Info(size, self._commit)
        super()._check_identity(size, validator)


class HubStore(Site):
    def __init__(
        self, kind: str, repo: str, revision: str, options: Mapping[str, Any], limits: Limits
    ) -> None:
        try:
            from huggingface_hub import constants, get_token
        except ImportError:
            raise missing_extra("hf", "reading hf://") from None
        token = options.get("token")
        token = get_token() if token in (None, True) else token
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        super().__init__(
            limits, Route(verify=options.get("verify", True)), headers | options.get("headers", {})
        )
        self._endpoint = (options.get("endpoint") or constants.ENDPOINT).rstrip("/")
        self._api = f"{self._endpoint}/api/{kind}/{repo}"
        self._repo = repo if kind == "models" else f"{kind}/{repo}"
        self._sizes: dict[str, int | None] | None = None
        self.commit = revision
        if not _COMMIT.fullmatch(revision):
            self._fetch_revision()

    def _fetch_revision(self) -> dict[str, int | None]:
        address = f"{self._api}/revision/{quote(self.commit, safe='')}?blobs=true"
        url = f"hf://{self._repo}@{self.commit}"

        def attempt() -> _Revision:
            with self.get(address, address, self.credentials, {}) as (reply, _):
                if reply.status != 200:
                    raise self.refusal(reply, url)
                body = bytearray()
                for piece in reply.pieces():
                    body += piece
                    self.limits.check("max_json_bytes", len(body), f"the listing of {url}")
            try:
                return msgspec.json.decode(body, type=_Revision)
            except (ValueError, RecursionError):
                raise Fault("the Hub's reply is not a listing; perhaps it is a login page", tries=3) from None

        if self._sizes is None:
            revision = Retry(self, "list", url).run(attempt)
            self.commit = revision.sha
            self._sizes = {each.rfilename: each.size for each in revision.siblings}
        return self._sizes

    def refusal(self, reply: Reply, url: str) -> Error:
        code = reply.headers.get("X-Error-Code")
        if code == "GatedRepo":
            return AccessDeniedError(
                f"cannot read {url}: access denied, as the repo is gated. Accept its terms on the Hub and "
                f"{_TOKEN_ADVICE}"
            )
        if code == "RevisionNotFound":
            return NotFoundError(f"cannot read {url}: the repo has no such revision")
        if code == "RepoNotFound" or reply.status in (401, 403):
            return AccessDeniedError(
                f"cannot read {url}: access denied ({reply.describe()}). The repo is private or its name is "
                f"mistyped; for a private one, {_TOKEN_ADVICE}"
            )
        return super().refusal(reply, url)

    def url(self, path: str) -> str:
        return f"hf://{self._repo}@{self.commit}/{path}".rstrip("/")

    def address(self, path: str) -> str:
        return f"{self._endpoint}/{self._repo}/resolve/{self.commit}/{quote(path)}"

    def new_file(self, path: str, pin: Info | None) -> File:
        size = (self._sizes or {}).get(path)
        return HubFile(self, path, pin or (Info(size, self.commit) if size else None))

    def walk(self, path: str) -> Iterator[tuple[str, Info]]:
        prefix = f"{path}/" if path else ""
        for name, size in sorted(self._fetch_revision().items()):
            if name.startswith(prefix):
                yield name.removeprefix(prefix), Info(size or 0, self.commit)

    def list(self, path: str) -> Listing:
        below = dict(self.walk(path))
        folders = sorted({name.partition("/")[0] for name in below if "/" in name})
        return Listing({name: info for name, info in below.items() if "/" not in name}, folders)


def locate(url: str, options: Mapping[str, Any], limits: Limits) -> Location:
    match = _URL.fullmatch(url.rstrip("/"))
    if match is None:
        raise ArgumentError(f"{redact(url)!r} is not a Hub address: write hf://owner/repo[@revision][/path]")
    revision = unquote(match["revision"] or options.get("revision") or "main")
    store = HubStore(match["kind"] or "models", match["repo"], revision, options, limits)
    return Location(store, match["path"] or "")
