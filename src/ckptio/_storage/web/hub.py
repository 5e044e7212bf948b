"""The Hugging Face Hub, pinned to one commit."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, TypeVar
from urllib.parse import quote, unquote, urljoin

import msgspec
from huggingface_hub import constants, get_token

from ckptio._addresses.redact import redact
from ckptio._core.errors import (
    AccessDeniedError,
    ArgumentError,
    Error,
    NotFoundError,
    StorageError,
    UnsupportedError,
    printable,
)
from ckptio._core.limits import Limits
from ckptio._core.process import process_lock
from ckptio._storage.retry import MAX_BAD_REPLIES, BadReplyError, Retry, RetryableError
from ckptio._storage.store import HEAD_BYTES, File, FileVersion, Listing, Location
from ckptio._storage.web.hub_cache import Download, HubCache
from ckptio._storage.web.ranged import is_the_file
from ckptio._storage.web.reply import Receiver, Reply
from ckptio._storage.web.settings import ConnectionSettings
from ckptio._storage.web.site import RedirectedFile, RedirectingStore
from ckptio._storage.web.store import redirect_of

T = TypeVar("T")

_URL = re.compile(
    r"hf://(?:(?P<kind>datasets|spaces|models)/)?(?P<repo>[\w.-]+(?:/[\w.-]+)?)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<path>.*))?"
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_NEXT_PAGE = re.compile(r'<([^>]*)>\s*;\s*rel="?next\b')
# From this many files on, the list that comes with a revision may be incomplete.
_MOST_SIBLINGS = 1000
_TOKEN_ADVICE = "set HF_TOKEN, or run 'hf auth login'"


class _Sibling(msgspec.Struct):
    rfilename: str
    size: int | None = None
    oid: str | None = msgspec.field(default=None, name="blobId")
    lfs: dict[str, Any] | None = None


class _Revision(msgspec.Struct):
    sha: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{40}\Z")]
    siblings: list[_Sibling] = []


class _HubEntry(msgspec.Struct):
    type: str
    path: str
    size: int | None = None
    oid: str | None = None
    lfs: dict[str, Any] | None = None


def _digest(entry: _Sibling | _HubEntry) -> str:
    """The hash of the content. For a large file, git's own is only that of a pointer."""
    return str((entry.lfs.get("sha256") or entry.lfs.get("oid") if entry.lfs else entry.oid) or "")


class HubFile(RedirectedFile):
    """A file whose version is the commit. Its ETag belongs to whichever host serves it today."""

    store: "HubStore"
    may_be_a_copy = True
    _downloaded: Download | None = None

    def __init__(self, store: "HubStore", path: str, pin: FileVersion | None) -> None:
        super().__init__(store, path, pin)
        self._validator, self._commit = "", store.commit
        self._link_lock = process_lock()

    def _copy_on_disk(self) -> Download | None:
        """The file in the Hugging Face cache. One of another size than the Hub's was cut short or edited."""
        store = self.store
        if self._downloaded is None and store.downloads:
            copy = store.downloads.find(self._commit, self.path, store.digests.get(self.path), store.limits)
            if copy and self._is_usable(copy):
                self._pin, self._downloaded = self._pin or FileVersion(copy.size, self._commit), copy
        return self._downloaded

    def _is_usable(self, copy: Download) -> bool:
        if self._pin and copy.size != self._pin.size:
            return False
        # A small file is checked before any of it is used, so the Hub can still stand in for it.
        with suppress(StorageError):
            return bool(copy.size > HEAD_BYTES or constants.HF_HUB_OFFLINE or copy.is_sound())
        return False

    def _check_copy(self, copy: Download) -> None:
        try:
            is_sound = copy.is_sound()
        except StorageError:  # Reading will find that it is gone, and ask the Hub.
            return
        if not is_sound:
            raise StorageError(
                f"cannot read {self.url}: its copy in the Hugging Face cache is damaged, and does not match "
                f"its checksum. Delete {copy.file.url}, and run the command again"
            )

    def check_whole(self) -> None:
        if copy := self._copy_on_disk():
            self._check_copy(copy)

    def _read_head(self) -> bytes:
        downloads = self.store.downloads
        if not self._copy_on_disk() and downloads and downloads.lacks(self._commit, self.path):
            raise NotFoundError(f"cannot read {self.url}: not found")
        return super()._read_head()

    def _fill(self, offset: int, buffers: Sequence[memoryview], length: int) -> None:
        if copy := self._copy_on_disk():
            # A slice must not cost a pass over the file. From half of it on, that pass costs little more.
            if 2 * copy.count(length) > copy.size:
                self._check_copy(copy)
            try:
                return copy.file.read_into(offset, buffers)
            except StorageError:  # The user may clear that cache at any time.
                self._downloaded = None
        return super()._fill(offset, buffers, length)

    def _check_identity(self, size: int, validator: str) -> None:
        self._pin = self._pin or FileVersion(size, self._commit)
        super()._check_identity(size, validator)

    def _get(self, headers: dict[str, str], receive: Receiver) -> Reply:
        store, home = self.store, self.store.address(self.path)
        if self._pin and self.size <= HEAD_BYTES and headers.get("Range") == f"bytes=0-{self.size - 1}":
            # All of a small file needs no range, and so no link to keep.
            return self._answered(store.get(home, home, store.credentials, {}, receive), home)
        if reply := self._get_by_link(self._resolve(home), headers, receive):
            return reply
        problem = f"cannot read {self.url}: access denied by the host that the Hub sends us to for it"
        raise RetryableError(AccessDeniedError(problem), tries=MAX_BAD_REPLIES)

    def _resolve(self, home: str) -> str:
        """The file's link. One thread asks, with no Range: the Hub would sign it for that range alone."""
        store, lock = self.store, self._link_lock()
        if not lock.acquire(timeout=store.limits.stall_seconds):
            raise RetryableError("the server stalled")
        try:
            store.check_open()
            if not (link := self._link):
                reply = store.get(home, home, store.credentials, {}, lambda _: None, stay_home=True)
                link = redirect_of(reply) or self._answered(reply, home).url
                if reply.status == 200 and not is_the_file(reply):
                    raise BadReplyError("the Hub sends an HTML page, perhaps a login page, in its place")
                self._link = link
            return link
        finally:
            lock.release()


class HubStore(RedirectingStore):
    def __init__(
        self, kind: str, repo: str, revision: str, options: Mapping[str, Any], limits: Limits
    ) -> None:
        super().__init__(limits, ConnectionSettings(verify=options.get("verify", True)))
        self._token, self._headers = options.get("token"), dict(options.get("headers", {}))
        self._endpoint = (options.get("endpoint") or constants.ENDPOINT).rstrip("/")
        self._api = f"{self._endpoint}/api/{kind}/{repo}"
        self._repo = repo if kind == "models" else f"{kind}/{repo}"
        self._sizes: dict[str, int | None] | None = None
        self.digests: dict[str, str] = {}
        """The files' hashes, once the repo has been listed."""
        self.commit = revision
        self.downloads: HubCache | None = HubCache(kind, repo)
        if not _COMMIT.fullmatch(revision):
            self._fetch_revision()

    def use_cache(self, setting: object) -> None:
        super().use_cache(setting)
        if setting is False:
            self.downloads = None

    def cache_identity(self, path: str) -> str:
        return self.address(path)

    def credentials(self) -> Mapping[str, str]:
        """The token and the user's headers. The token is looked up each time, as a login's is renewed."""
        implicit = self._token is None and not constants.HF_HUB_DISABLE_IMPLICIT_TOKEN
        token = get_token() if implicit or self._token is True else self._token
        return ({"Authorization": f"Bearer {token}"} if token else {}) | self._headers

    def get(self, *args: Any, **kwargs: Any) -> Reply:
        if constants.HF_HUB_OFFLINE:
            raise StorageError(
                f"cannot read hf://{self._repo}: HF_HUB_OFFLINE is set, and the Hugging Face cache lacks "
                "what is needed. Unset it, or open a local copy"
            )
        return super().get(*args, **kwargs)

    def _ask(self, address: str, kind: type[T]) -> tuple[T, str | None]:
        """One page of the API's answer, and the address of the next."""
        url = self.url("")

        def attempt() -> tuple[T, str | None]:
            reply = self.get(address, self._api, self.credentials, {})
            if reply.status != 200:
                raise self.refusal(reply, url)
            following = _NEXT_PAGE.search(reply.headers.get("link", ""))
            try:
                page = msgspec.json.decode(reply.body, type=kind)
                return page, urljoin(reply.url, following[1]) if following else None
            except (ValueError, RecursionError):
                raise RetryableError(
                    "the Hub's reply is not a listing; perhaps it is a login page", tries=3
                ) from None

        return Retry(self, "list", url).run(attempt)

    def _fetch_tree(self) -> dict[str, _HubEntry]:
        files: dict[str, _HubEntry] = {}
        asked: set[str] = set()
        address: str | None = f"{self._api}/tree/{self.commit}?recursive=true"
        while address:
            if address in asked:
                raise StorageError(f"cannot list {self.url('')}: the Hub's pages lead in a loop")
            asked.add(address)
            page, address = self._ask(address, list[_HubEntry])
            files |= {each.path: each for each in page if each.type == "file"}
        return files

    def _take_downloaded_revision(self) -> None:
        """Let the cache stand for the repo. It does not record which endpoint a branch came from."""
        commit = self.commit
        if self.downloads and not _COMMIT.fullmatch(commit) and self._endpoint == constants.ENDPOINT:
            commit = self.downloads.commit_of(commit)
        if self.downloads and _COMMIT.fullmatch(commit) and (sizes := self.downloads.sizes(commit)):
            self.commit, self._sizes = commit, sizes

    def _fetch_revision(self) -> dict[str, int | None]:
        # The cache may be old and hold only some files, so an outage is no reason to go by it.
        if self._sizes is None and constants.HF_HUB_OFFLINE:
            self._take_downloaded_revision()
        if self._sizes is None:
            revision, _ = self._ask(
                f"{self._api}/revision/{quote(self.commit, safe='')}?blobs=true", _Revision
            )
            self.commit = revision.sha
            siblings = {each.rfilename: each for each in revision.siblings}
            files = siblings if 0 < len(siblings) < _MOST_SIBLINGS else self._fetch_tree()
            self.digests = {name: _digest(each) for name, each in files.items()}
            self._sizes = {name: each.size for name, each in files.items()}
        return self._sizes

    def refusal(self, reply: Reply, url: str) -> Error:
        code, reason = reply.headers.get("x-error-code"), reply.headers.get("x-error-message")
        error = super().refusal(reply, url)
        if code == "GatedRepo":
            error = AccessDeniedError(
                f"cannot read {url}: access denied, as the repo is gated. Accept its terms on the Hub and "
                f"{_TOKEN_ADVICE}"
            )
        elif code == "RevisionNotFound":
            error = NotFoundError(f"cannot read {url}: the repo has no such revision")
        elif code == "RepoNotFound" or reply.status in (401, 403):
            error = AccessDeniedError(
                f"cannot read {url}: access denied ({reply.describe()}). The repo may be private, or its "
                f"name mistyped; for a private one, {_TOKEN_ADVICE}"
            )
        return type(error)(f"{error}. The Hub says: {printable(redact(reason))[:500]}") if reason else error

    def url(self, path: str) -> str:
        return f"hf://{self._repo}@{self.commit}/{path}".rstrip("/")

    def address(self, path: str) -> str:
        return f"{self._endpoint}/{self._repo}/resolve/{self.commit}/{quote(path)}"

    def new_file(self, path: str, pin: FileVersion | None) -> File:
        size = (self._sizes or {}).get(path)
        return HubFile(self, path, pin or (FileVersion(size, self.commit) if size else None))

    def walk(self, path: str) -> Iterator[tuple[str, FileVersion]]:
        prefix = f"{path}/" if path else ""
        for name, size in sorted(self._fetch_revision().items()):
            if name.startswith(prefix):
                yield name.removeprefix(prefix), FileVersion(size or 0, self.commit)

    def list(self, path: str) -> Listing:
        below = dict(self.walk(path))
        folders = sorted({name.partition("/")[0] for name in below if "/" in name})
        return Listing({name: info for name, info in below.items() if "/" not in name}, folders)


def locate(url: str, options: Mapping[str, Any], limits: Limits) -> Location:
    if other := re.match(r"hf://(buckets|kernels)/", url):
        raise UnsupportedError(
            f"ckptio reads the Hub's models, datasets and spaces, and not its {other[1]}: download the files "
            "with the hf command, and open them on disk"
        )
    match = _URL.fullmatch(url.rstrip("/"))
    if match is None:
        raise ArgumentError(f"{url!r} is not a Hub address: write hf://owner/repo[@revision][/path]")
    revision = unquote(match["revision"] or options.get("revision") or "main")
    store = HubStore(match["kind"] or "models", match["repo"], revision, options, limits)
    return Location(store, match["path"] or "")
