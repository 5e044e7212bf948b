"""S3 and stores like it. s3fs authenticates, signs and lists; the bytes go over our own transport."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from fsspec.asyn import sync

from ckptio._model.errors import AccessDeniedError, NotFoundError, StorageError, missing_extra
from ckptio._model.limits import Limits
from ckptio._storage.generic import explained
from ckptio._storage.ranged import WebFile, WebStore
from ckptio._storage.redact import redact
from ckptio._storage.retry import Fault, Retry
from ckptio._storage.store import File, Info, Listing, Location, Sink, scatter
from ckptio._storage.transport import Reply, Route
from ckptio._storage.workers import CONNECTIONS


class SignedUrlRefused(Exception):
    """The store wants something that a signed URL cannot give; its API may still serve us."""


def _connect(options: Mapping[str, Any]) -> Any:
    try:
        from s3fs import S3FileSystem
    except ImportError:
        raise missing_extra("s3", "reading and writing s3://") from None
    # s3fs signs URLs with V2 by default, which newer buckets refuse.
    config = {"max_pool_connections": CONNECTIONS, **(options.get("config_kwargs") or {})}
    config["signature_version"] = "s3v4"
    with explained("set up", "S3"):
        fs = S3FileSystem(
            **{**options, "config_kwargs": config, "use_listings_cache": False, "asynchronous": False}
        )
        fs.connect()
    return fs


def error_code(reply: Reply) -> str:
    match = re.search(r"<Code>(\w+)</Code>", reply.text())
    return match[1] if match else reply.describe()


class S3Store(WebStore):
    """Paths are `bucket/key`, taken literally."""

    follows_redirects = False

    def __init__(self, options: Mapping[str, Any], limits: Limits) -> None:
        self._options = options
        self.fs = fs = _connect(options)
        verify = fs.client_kwargs.get("verify")
        route = Route(
            verify=(fs.session.get_config_variable("ca_bundle") or True) if verify is None else verify,
            client_cert=fs.config_kwargs.get("client_cert"),
            proxies=tuple((fs.config_kwargs.get("proxies") or {}).items()),
        )
        super().__init__(limits, route, {})
        self._region: str = fs.s3.meta.region_name
        endpoint = fs.s3.meta.endpoint_url
        self.endpoint: str = "aws" if endpoint.endswith(".amazonaws.com") else endpoint.rstrip("/")
        # A signed URL cannot carry an encryption key or a promise to pay.
        self.signs = not fs.req_kw and "SSECustomerKey" not in fs.s3_additional_kwargs
        self.copies = True

    def url(self, path: str) -> str:
        return f"s3://{path}"

    def identities(self, path: str) -> set[str]:
        host = urlsplit(self.endpoint).netloc.lower().replace("localhost", "127.0.0.1")
        return {f"{host} {self.url(path)}"}

    @staticmethod
    def target(path: str) -> dict[str, str]:
        bucket, _, key = path.partition("/")
        return {"Bucket": bucket, "Key": key}

    def can_sign(self, path: str) -> bool:
        # HTTP clients fold dots out of a URL, which would name another key.
        return self.signs and not {".", ".."} & set(path.split("/"))

    def _run(
        self, action: str, path: str, function: Any, *args: Any, patient: bool = False, **params: Any
    ) -> Any:
        """Await one of s3fs's coroutines."""
        from botocore.exceptions import NoCredentialsError

        self.check_open()
        timeout = None if patient else self.limits.retry_seconds + self.limits.stall_seconds
        with explained(action, self.url(path)):
            try:
                return sync(self.fs.loop, function, *args, timeout=timeout, **params)
            except NoCredentialsError:
                raise AccessDeniedError(
                    f"cannot {action} {self.url(path)}: there are no S3 credentials. Set the AWS_* variables or a "
                    "profile, or for a public bucket the storage option anon=true"
                ) from None

    def call(self, action: str, path: str, method: str, **params: Any) -> Any:
        self.count(requests=1)
        patient = method in ("complete_multipart_upload", "upload_part_copy", "upload_part", "put_object")
        return self._run(action, path, self.fs._call_s3, method, patient=patient, **params)

    def sign(self, path: str, method: str, **params: Any) -> str:
        async def presign() -> Any:
            await self.fs.set_session()
            client = await self.fs.get_s3(self.target(path)["Bucket"])
            return await client.generate_presigned_url(method, self.target(path) | params, ExpiresIn=3600)

        return str(self._run("reach", path, presign))

    def address(self, path: str) -> str:
        return self.sign(path, "get_object")

    def follow_region(self, region: str | None) -> bool:
        """Sign for the bucket's own region from now on. False if that is no news."""
        if not region or region == self._region:
            return False
        client = {**(self._options.get("client_kwargs") or {}), "region_name": region}
        self.fs, self._region = _connect({**self._options, "client_kwargs": client}), region
        return True

    def _new_file(self, path: str, pin: Info | None) -> File:
        return S3File(self, path, pin)

    def _pages(self, path: str, **params: str) -> Iterator[tuple[int, Any]]:
        bucket, _, key = path.partition("/")
        params |= {"Bucket": bucket, "Prefix": f"{key}/" if key else ""}
        while True:
            page = self.call("list", path, "list_objects_v2", **params)
            headers = page["ResponseMetadata"]["HTTPHeaders"]
            self.follow_region(headers.get("x-amz-bucket-region"))
            yield len(params["Prefix"]), page
            if not page.get("IsTruncated"):
                return
            params["ContinuationToken"] = page["NextContinuationToken"]

    @staticmethod
    def _objects(skip: int, page: Any) -> Iterator[tuple[str, Info]]:
        for each in page.get("Contents", []):
            if not each["Key"].endswith("/"):
                yield each["Key"][skip:], Info(each["Size"], each.get("ETag", ""))

    def list(self, path: str) -> Listing:
        listing = Listing()
        for skip, page in self._pages(path, Delimiter="/"):
            listing.files.update(self._objects(skip, page))
            listing.folders += [
                name for each in page.get("CommonPrefixes", []) if (name := each["Prefix"][skip:-1])
            ]
        return listing

    def walk(self, path: str) -> Iterator[tuple[str, Info]]:
        for skip, page in self._pages(path):
            yield from self._objects(skip, page)

    def check_writable(self, path: str) -> None:
        pass

    def can_copy(self, source: File) -> bool:
        same_endpoint = isinstance(source.store, S3Store) and source.store.endpoint == self.endpoint
        return same_endpoint and bool(source.pin.version)

    def create(self, path: str, *, size: int, memory: int, fsync: bool) -> Sink:
        from ckptio._storage.upload import Upload

        return Upload(self, path, size, memory)

    def delete(self, path: str) -> None:
        self.call("delete", path, "delete_object", **self.target(path))

    def clear_partial(self, path: str) -> None:
        bucket, _, key = path.partition("/")
        # Writing must not need the right to list or abort uploads.
        with suppress(StorageError):
            for upload in self.call("list", path, "list_multipart_uploads", Bucket=bucket, Prefix=key).get(
                "Uploads", []
            ):
                if upload["Key"] == key:
                    self.call(
                        "abort",
                        path,
                        "abort_multipart_upload",
                        **self.target(path),
                        UploadId=upload["UploadId"],
                    )


class S3File(WebFile):
    store: S3Store

    def _refused(self, reply: Reply, retry: Retry, *, may_pass: bool) -> Exception:
        if reply.status in (404, 412):
            if reply.status == 404 and self._pin is None:
                return NotFoundError(f"cannot read {self.url}: not found ({error_code(reply)})")
            return self.changed("was deleted" if reply.status == 404 else "was replaced or changed")
        moved = self.store.follow_region(reply.headers.get("x-amz-bucket-region"))
        if (moved or may_pass) and retry.failures < 2:
            return Fault(f"the store answers {error_code(reply)}")  # signed anew on the next try
        return SignedUrlRefused()

    def _fill(self, offset: int, buffers: Sequence[memoryview], length: int) -> None:
        if self.store.can_sign(self.path):
            with suppress(SignedUrlRefused):
                return super()._fill(offset, buffers, length)
        Retry(self.store, "read", self.url).run(lambda: self._fill_through_api(offset, buffers, length))
        self.store.signs = False
        return None

    def _fill_through_api(self, offset: int, buffers: Sequence[memoryview], length: int) -> None:
        """Slower, as botocore copies; but with the same checks."""
        params = self.store.target(self.path) | {"Range": f"bytes={offset}-{offset + length - 1}"}
        if self._validator:
            params["IfMatch"] = self._validator

        async def get() -> tuple[Any, bytes]:
            try:
                reply = await self.store.fs._call_s3("get_object", **params)
            except OSError as error:
                status = (
                    getattr(error.__cause__, "response", {}).get("ResponseMetadata", {}).get("HTTPStatusCode")
                )
                if status == 416 and not offset:
                    return {"ContentRange": "bytes 0--1/0"}, b""
                if status in (412, 416) or (status == 404 and self._pin):
                    raise self.changed() from None
                raise
            try:
                if not reply.get("ContentRange") or reply.get("ContentEncoding", "identity") != "identity":
                    return reply, b""
                return reply, await reply["Body"].read()
            except Exception as error:
                return None, redact(error).encode()
            finally:
                reply["Body"].close()

        reply, data = self.store._run("read", self.path, get, patient=True)
        if reply is None:
            raise Fault(f"the connection failed ({data.decode()})")
        self.store.count(1, len(data))
        match = re.fullmatch(rf"bytes {offset}-{offset + len(data) - 1}/(\d+)", reply.get("ContentRange", ""))
        if match is None or len(data) != min(length, int(match[1]) - offset):
            raise Fault("the store sends another range than we ask for, or an encoded one", tries=4)
        self._check_identity(int(match[1]), reply.get("ETag", ""))
        scatter(data.ljust(length, b"\0"), buffers)


def locate(url: str, options: Mapping[str, Any], limits: Limits) -> Location:
    return Location(S3Store(options, limits), url.partition("://")[2].strip("/"))
