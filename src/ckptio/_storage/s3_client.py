"""The S3 client that s3fs sets up: its API calls, under our retries, and the requests that it signs."""

import asyncio
import math
import re
import time
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import wait
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlencode

from ckptio._model.errors import (
    AccessDeniedError,
    ArgumentError,
    Error,
    NotFoundError,
    StorageError,
    missing_extra,
    printable,
)
from ckptio._model.limits import Limits
from ckptio._storage.endpoints import endpoint_name
from ckptio._storage.generic import explained
from ckptio._storage.redact import redact
from ckptio._storage.retry import FEW, Fault, Retry
from ckptio._storage.store import Store
from ckptio._storage.transport import Reply, Route, busy
from ckptio._storage.workers import CONNECTIONS

try:
    from botocore import exceptions
    from botocore.auth import S3SigV4QueryAuth
    from botocore.awsrequest import AWSRequest
    from s3fs import S3FileSystem
except ImportError:
    raise missing_extra("s3", "reading and writing s3://") from None

# The store works on these before it answers, and may send spaces for as long as that takes.
_LONG_CALLS = ("complete_multipart_upload", "upload_part_copy", "upload_part", "put_object")
_CALLS_WITHOUT_RESULT = ("delete_object", "abort_multipart_upload", "list_multipart_uploads")
_PASSING_CODES = ("RequestTimeout", "SlowDown", "OperationAborted")
_DENIAL_CODES = ("ExpiredToken", "InvalidToken", "InvalidAccessKeyId")
# Some stores accept signed headers for only five minutes.
_SIGNATURE_SECONDS = 240
_CLEANUP_SECONDS = 5.0


def target(path: str) -> dict[str, str]:
    bucket, _, key = path.partition("/")
    return {"Bucket": bucket, "Key": key}


def refusal(action: str, path: str, status: int, code: str, message: str = "") -> Error:
    failure, cause = f"cannot {action} s3://{path}", printable(redact(f"{code}: {message}".strip(": ")))[:300]
    if status in (401, 403) or code in _DENIAL_CODES:
        return AccessDeniedError(
            f"{failure}: access denied ({cause}). Check the credentials, and that they may {action} this key"
        )
    if status == 404:
        return NotFoundError(f"{failure}: not found ({cause})")
    return StorageError(f"{failure}: the store answers HTTP {status} ({cause})")


@dataclass(repr=False)
class Signed:
    url: str
    headers: Mapping[str, str]
    region: str
    in_url: bool
    expires: float

    def __post_init__(self) -> None:
        # HTTP clients fold dots out of a URL, which would name another key.
        self.url = re.sub(r"(?<=/)\.\.?(?=[/?]|$)", lambda dots: "%2E" * len(dots[0]), self.url)


@dataclass(repr=False)
class _Signer:
    """What the client worked out to sign one URL of a bucket. That costs five times the signature itself."""

    base: str
    auth: Any
    expires: float


_signers: dict[tuple[Any, str], _Signer] = {}


def _expiry() -> float:
    return time.monotonic() + _SIGNATURE_SECONDS


class _Unsent(Exception):
    """Carries a signed request out of botocore."""


def _intercept(request: Any, **_: Any) -> None:
    raise _Unsent(request)


def _connect(options: Mapping[str, Any], limits: Limits) -> Any:
    """fsspec keeps one filesystem for each set of options, so only the first call is costly."""
    if misplaced := {"region", "region_name"}.intersection(options):
        raise ArgumentError(f"S3 has no option {misplaced.pop()!r}: set region_name inside client_kwargs")
    config = {
        "max_pool_connections": CONNECTIONS,
        "connect_timeout": limits.stall_seconds,
        "read_timeout": 2 * limits.stall_seconds,
        **(options.get("config_kwargs") or {}),
        "retries": {"total_max_attempts": 1},
        "signature_version": "s3v4",  # s3fs signs URLs with V2, which newer buckets refuse
    }
    with explained("set up", "S3"):
        fs = S3FileSystem(**{**options, "config_kwargs": config, "asynchronous": False})
        fs.s3  # noqa: B018
    return fs


class Client:
    def __init__(self, store: Store, options: Mapping[str, Any], limits: Limits) -> None:
        self._store, self._options = store, options
        self._fs = fs = _connect(options, limits)
        self._reached = False
        self.region: str = fs.s3.meta.region_name
        self.endpoint = endpoint_name(fs.s3.meta.endpoint_url)
        verify = fs.client_kwargs.get("verify")
        self.route = Route(
            verify=(fs.session.get_config_variable("ca_bundle") or True) if verify is None else verify,
            client_cert=fs.config_kwargs.get("client_cert"),
            proxies=tuple((fs.config_kwargs.get("proxies") or {}).items()),
        )
        self._settings: dict[str, Any] = fs.s3_additional_kwargs | fs.req_kw
        self.signs_urls = True
        """False once the store has refused a signed URL and served the same request otherwise."""

    def _settings_for(self, method: str) -> dict[str, Any]:
        """The user's settings for every request, such as encryption, as far as this one takes them."""
        if not self._settings:
            return {}
        meta = self._fs.s3.meta
        known = meta.service_model.operation_model(meta.method_to_api_mapping[method]).input_shape.members
        return {name: value for name, value in self._settings.items() if name in known}

    def has_settings(self, method: str) -> bool:
        """A signed URL cannot carry an encryption key, an ACL or a promise to pay."""
        return bool(self._settings_for(method))

    def url_serves(self, method: str) -> bool:
        return self.signs_urls and not self.has_settings(method)

    def _await(
        self, action: str, path: str, work: Callable[[Any], Coroutine[Any, Any, Any]], seconds: float
    ) -> Any:
        """Run `work` with the bucket's client, on fsspec's event loop."""
        fs, deadline = self._fs, time.monotonic() + seconds

        async def run() -> Any:
            await fs.set_session()
            return await work(await fs.get_s3(target(path)["Bucket"]))

        future = asyncio.run_coroutine_threadsafe(run(), fs.loop)
        try:
            while not wait([future], 0.1).done:
                self._store.check_open()
                if time.monotonic() > deadline:
                    raise Fault(f"the store stalled, giving no answer in {seconds:g} s")
        except BaseException:
            future.cancel()
            raise
        if error := future.exception():
            raise self._translate(action, path, error) from None
        return future.result()

    def _translate(self, action: str, path: str, error: BaseException) -> Exception:
        cause = redact(error) or type(error).__name__
        if isinstance(error, exceptions.ClientError):
            about, details = error.response["ResponseMetadata"], error.response.get("Error", {})
            status, code = about["HTTPStatusCode"], details.get("Code") or ""
            if fault := busy(status, about["HTTPHeaders"]):
                return fault
            refused = refusal(action, path, status, code, details.get("Message") or "")
            return Fault(refused) if code in _PASSING_CODES else refused
        if isinstance(error, exceptions.NoCredentialsError):
            return AccessDeniedError(
                f"cannot {action} s3://{path}: there are no S3 credentials. Set the AWS_* variables or a "
                "profile, or for a public bucket the storage option anon=true"
            )
        if isinstance(error, exceptions.ReadTimeoutError):
            return Fault("the store stalled")
        if isinstance(error, exceptions.ConnectionError):
            return Fault(f"no connection ({cause})", tries=0 if self._reached else 3)
        if isinstance(error, exceptions.HTTPClientError) or not isinstance(error, exceptions.BotoCoreError):
            return Fault(f"the store's reply broke off or is malformed ({type(error).__name__})")
        return StorageError(f"cannot {action} s3://{path}: {cause}")

    def call(self, action: str, path: str, method: str, *, cleanup: bool = False, **params: Any) -> Any:
        """A `cleanup` follows a failure, so it must not wait long for a store that is down."""
        params = self._settings_for(method) | params
        seconds = _CLEANUP_SECONDS if cleanup else 2 * self._store.limits.stall_seconds

        def attempt() -> Any:
            self._store.count(requests=1)
            try:
                result = self._await(
                    action,
                    path,
                    lambda client: getattr(client, method)(**params),
                    math.inf if method in _LONG_CALLS else seconds,
                )
            except Fault as fault:
                raise Fault(fault.cause, tries=2) if cleanup else fault from None
            self._reached = True
            if len(result) == 1 and method not in _CALLS_WITHOUT_RESULT:
                raise Fault("the reply is not one of S3's; perhaps it is an HTML login page", tries=FEW)
            self._follow_region(result["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region"))
            return result

        return Retry(self._store, action, f"s3://{path}").run(attempt)

    def sign_url(self, action: str, path: str, method: str, **params: Any) -> Signed:
        region, (bucket, _, key) = self.region, path.partition("/")
        if not key:
            raise NotFoundError(f"cannot {action} s3://{path}: it is a bucket, and holds no files")

        async def presign(client: Any, key: str) -> Any:
            return await client.generate_presigned_url(method, {"Bucket": bucket, "Key": key} | params)

        async def learn(client: Any) -> _Signer:
            url, credentials = await presign(client, "key"), client._get_credentials()
            # Other kinds of bucket, such as directory buckets, have signatures of their own.
            usual = re.search(r"X-Amz-Credential=[^&]*%2F([^&%]+)%2Fs3%2Faws4_request", url)
            auth = usual and S3SigV4QueryAuth(await credentials.get_frozen_credentials(), "s3", usual[1])
            return _Signer(url.partition("?")[0].removesuffix("key"), auth, _expiry())

        signer = _signers.get((self._fs, bucket))
        if signer is None or signer.expires < time.monotonic():
            signer = _signers[self._fs, bucket] = self._await(action, path, learn, math.inf)
        if signer.auth is None:
            url = self._await(action, path, lambda client: presign(client, key), math.inf)
        else:
            query = {name[0].lower() + name[1:]: value for name, value in params.items()}
            address = f"{signer.base}{quote(key, safe='/~')}?{urlencode(query)}".removesuffix("?")
            signer.auth.add_auth(request := AWSRequest("GET" if method == "get_object" else "PUT", address))
            url = request.url
        return Signed(url, {}, region, True, signer.expires)

    def sign_get(self, path: str) -> Signed:
        """The very request that the API would make, to send ourselves with every check of a ranged read."""
        region, params = self.region, self._settings_for("get_object") | target(path)

        async def unsent(client: Any) -> Any:
            client.meta.events.register("before-send.s3.GetObject", _intercept, unique_id="ckptio")
            try:
                await client.get_object(**params)
            except _Unsent as intercepted:
                return intercepted.args[0]

        request = self._await("read", path, unsent, math.inf)
        headers = {k: v.decode() if isinstance(v, bytes) else v for k, v in request.headers.items()}
        return Signed(request.url, headers, region, False, _expiry())

    def _follow_region(self, region: str | None) -> None:
        if region and region != self.region and re.fullmatch(r"[a-z0-9-]{1,63}", region):
            client = {**(self._options.get("client_kwargs") or {}), "region_name": region}
            self._fs = _connect({**self._options, "client_kwargs": client}, self._store.limits)
            self.region = region

    def refused(self, action: str, path: str, signed: Signed, reply: Reply) -> Error:
        """Why a request that we sent ourselves failed. It raises a `Fault` if signing it anew may help."""
        if reply.status != 404:  # the credentials may have been renewed
            _signers.pop((self._fs, target(path)["Bucket"]), None)
        fields = dict(re.findall(r"<(Code|Message|Region)>([^<]*)<", reply.text()))
        code = fields.get("Code") or reply.describe()
        error = refusal(action, path, reply.status, code, fields.get("Message", ""))
        self._follow_region(reply.headers.get("x-amz-bucket-region") or fields.get("Region"))
        if signed.region != self.region:
            raise Fault(error, tries=FEW)
        if code in _PASSING_CODES:
            raise Fault(error)
        return error
