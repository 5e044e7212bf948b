"""S3's uploads: parts that the store checks, parts that it copies, and a commit with a condition."""

from base64 import b64encode
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

from ckptio._core.errors import AccessDeniedError, NotFoundError, StorageError
from ckptio._core.log import log
from ckptio._core.sizes import MIB
from ckptio._storage.objects import ObjectStore, bucket_and_key
from ckptio._storage.refusals import RejectedError, UnsupportedRequestError
from ckptio._storage.s3.client import Client, is_directory_bucket, target
from ckptio._storage.store import Conflict, CopyRefused, Expected, File, FileVersion, Location
from ckptio._storage.upload import Body, Upload

_COPY_PART = 256 * MIB
WRITER_ENTRY = "ckptio-upload"
"""The entry in an object's metadata that names its upload. Proxies such as nginx drop a header with a `_`."""

_PartEntry = dict[str, Any]
"""What CompleteMultipartUpload is told of a part."""


def abort_uploads(client: Client, path: str, *, cleanup: bool = False) -> None:
    """Abort this key's uploads. MinIO lists them by no shorter prefix, and S3 Express only by folder."""
    bucket, key = bucket_and_key(path)
    prefix = key[: key.rfind("/") + 1] if is_directory_bucket(path) else key
    found = client.call("list", path, "list_multipart_uploads", cleanup=cleanup, Bucket=bucket, Prefix=prefix)
    for upload in found.get("Uploads", []):
        if upload["Key"] == key:
            params = target(path) | {"UploadId": upload["UploadId"]}
            client.call("abort", path, "abort_multipart_upload", cleanup=cleanup, **params)


def _condition(expected: Expected | None) -> dict[str, str]:
    if expected is None:
        return {}
    if expected.info is None:
        return {"IfNoneMatch": "*"}
    return {"IfMatch": expected.info.version} if expected.info.version.startswith('"') else {}


class S3Upload(Upload[_PartEntry]):
    def __init__(self, store: ObjectStore, client: Client, path: str, size: int, memory: int) -> None:
        super().__init__(store, path, size, memory)
        self._client, self._location = client, Location(store, path)
        self._has_started = False
        self._copied_from: set[File] = set()
        self._algorithm = client.settings_for("upload_part").get("ChecksumAlgorithm")
        """If the user chose one, botocore computes it."""

    def _call(self, method: str, **params: Any) -> Any:
        params |= target(self._path)
        return self._client.call("write", self._path, method, **params)

    def _call_if(
        self, condition: dict[str, str], expected: Expected | None, method: str, **params: Any
    ) -> Any:
        # Another writer may have come and gone since the store looked, and some stores want no quotes.
        for tried in (condition, {name: value.strip('"') for name, value in condition.items()}, condition):
            try:
                return self._call(method, **params, **tried)
            except (Conflict, NotFoundError) as error:
                # A file that is gone fails If-Match with 404.
                if expected and condition and self._location.stat() != expected.info:
                    raise Conflict from None
                if isinstance(error, NotFoundError):
                    raise
        raise StorageError(f"cannot write {self._location.url}: the store fails a true condition")

    def _write(self, method: str, expected: Expected | None, crc32: int | None = None, **params: Any) -> Any:
        """Make the call with a checksum and a condition, as far as the store takes them.

        CRC-32 is several times as quick as MD5, but some stores reject it and some ignore it.
        """
        learnt, condition = self._store.account(), _condition(expected)
        conditions = [condition, {}] if condition.keys() - learnt.lacks else [{}]
        checksums = [""] if crc32 is None or self._algorithm else ["CRC32", "MD5"]
        if "CRC32" in checksums and not learnt.checks_crc32 and not is_directory_bucket(self._path):
            checksums.remove("CRC32")
        rejections: list[StorageError] = []
        for tried, checksum in product(conditions, checksums):
            # The condition keeps other writers out, so it goes only if the store says that it has none.
            drops_it = tried != conditions[0] and checksum == checksums[0]
            if drops_it and not isinstance(rejections[-1], UnsupportedRequestError):
                raise rejections[-1]
            extra = {"ContentMD5": params["Body"].content_md5()} if checksum == "MD5" else {}
            if checksum == "CRC32" and crc32 is not None:
                extra = {"ChecksumAlgorithm": "CRC32", "ChecksumCRC32": b64encode(crc32.to_bytes(4)).decode()}
            try:
                reply = self._call_if(tried, expected, method, **params, **extra)
            except (RejectedError, AccessDeniedError) as error:
                # A store that drops a header it does not know may then find the signature wrong.
                if isinstance(error, AccessDeniedError) and "SignatureDoesNotMatch" not in str(error):
                    raise
                rejections.append(error)
                continue
            if tried != conditions[0]:
                learnt.lacks.update(condition)
                log.info("the store takes no conditional writes: going on without them")
            ignored = checksum == "CRC32" and "ChecksumCRC32" not in reply
            if (ignored or checksum != checksums[0]) and not is_directory_bucket(self._path):
                learnt.checks_crc32 = False
                log.info("the store does not check CRC-32: sending MD5 from now on")
                if ignored:
                    written = expected and Expected(FileVersion(self._size, reply.get("ETag", "")))
                    return self._write(method, written, crc32, **params)
            return reply
        raise rejections[0]

    def _part_entry(self, number: int, reply: dict[str, Any]) -> _PartEntry:
        names = ["ETag", *([f"Checksum{self._algorithm.upper()}"] if self._algorithm else [])]
        return {"PartNumber": number} | {name: reply[name] for name in names if name in reply}

    def _put(self, body: Body, expected: Expected | None) -> str:
        return str(self._write("put_object", expected, body.crc32(), Body=body).get("ETag", ""))

    def _start(self) -> None:
        self._has_started = True
        theirs = self._client.settings_for("create_multipart_upload").get("Metadata", {})
        metadata = {**theirs, WRITER_ENTRY: self._writer}
        self._id = self._call("create_multipart_upload", Metadata=metadata)["UploadId"]

    def _send_part(self, number: int, body: Body) -> _PartEntry:
        reply = self._write(
            "upload_part", None, body.crc32(), Body=body, UploadId=self._id, PartNumber=number
        )
        return self._part_entry(number, reply)

    def expect(self, length: int) -> None:
        # Equal parts, so that the last one before the copy is not too small.
        self._part = -(-length // max(1, length // self._usual_part))

    def copy(self, source: File, offset: int, length: int) -> None:
        self._send_pending()
        self._copied_from.add(source)
        self._size += length
        self._part = self._usual_part
        count = -(-length // _COPY_PART)
        for index in range(count):
            start, stop = (offset + length * edge // count for edge in (index, index + 1))
            self._submit(self._copy_part, source, start, stop)

    def _copy_part(self, number: int, source: File, start: int, stop: int) -> _PartEntry:
        try:
            reply = self._call(
                "upload_part_copy",
                UploadId=self._id,
                PartNumber=number,
                CopySource=target(source.path),
                CopySourceRange=f"bytes={start}-{stop - 1}",
                CopySourceIfMatch=source.pin.version,
            )
        except (StorageError, Conflict) as error:
            # Streaming will name the cause, if it is a changed source or a lasting fault.
            raise CopyRefused(error) from None
        if "ETag" not in reply.get("CopyPartResult", {}):
            raise CopyRefused("it took the copy for an upload")
        return self._part_entry(number, reply["CopyPartResult"])

    def _check_copies(self) -> None:
        """Check the copies' sources and sizes: stores that imitate S3 may ignore a version or a range."""
        for source in self._copied_from:
            source.read_into(0, [memoryview(bytearray(1))])
        stored, page = 0, {"IsTruncated": True, "NextPartNumberMarker": 0}
        with suppress(AccessDeniedError):
            while page.get("IsTruncated"):
                page = self._call(
                    "list_parts", UploadId=self._id, PartNumberMarker=page["NextPartNumberMarker"]
                )
                stored += sum(part["Size"] for part in page.get("Parts", ()))
            if stored != self._size:
                raise CopyRefused("it copied other ranges than were asked for")

    def _gathered(self, parts: list[_PartEntry]) -> list[_PartEntry]:
        try:
            if self._copied_from:
                self._check_copies()
        except StorageError as error:
            raise CopyRefused(error) from None
        return parts

    def _complete(self, parts: list[_PartEntry], expected: Expected | None) -> str:
        params: dict[str, Any] = {"UploadId": self._id, "MultipartUpload": {"Parts": parts}}
        send = partial(self._write, "complete_multipart_upload", expected, **params)
        try:
            return self._create(self._path, None, lambda: send().get("ETag", ""))
        except StorageError as error:
            if self._copied_from:  # some stores take only parts of equal size, and say so only now
                raise CopyRefused(error) from None
            raise

    def _discard(self) -> None:
        if self._id:
            self._call("abort_multipart_upload", cleanup=True, UploadId=self._id)
        elif self._has_started:  # We never learnt its name.
            abort_uploads(self._client, self._path, cleanup=True)
