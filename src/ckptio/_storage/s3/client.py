"""S3's API calls: botocore makes the requests, and they go over our transport, under our retries."""

import io
import re
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from botocore.awsrequest import AWSResponse

from ckptio._core.errors import Error, NotFoundError
from ckptio._core.log import log
from ckptio._core.process import PerProcess
from ckptio._storage.objects import bucket_and_key
from ckptio._storage.retry import BadReplyError, Retry, RetryableError
from ckptio._storage.s3.errors import translate
from ckptio._storage.s3.session import connect, sender
from ckptio._storage.web.ranged import ANSWERS
from ckptio._storage.web.reply import Reply
from ckptio._storage.web.store import WebStore

# The store works on these before it answers, and may send spaces for as long as that takes.
_SLOW_OPERATIONS = ("CompleteMultipartUpload", "UploadPartCopy")
_CALLS_WITHOUT_RESULT = ("delete_object", "abort_multipart_upload", "list_multipart_uploads")
# Some stores accept a signature for only five minutes.
_SIGNATURE_SECONDS = 240
_MOST_SIGNATURES = 4096

Send = Callable[[str, dict[str, str]], Reply]
"""Sends a signed GET, given its URL and headers."""


def target(path: str) -> dict[str, str]:
    return dict(zip(("Bucket", "Key"), bucket_and_key(path)))


def is_directory_bucket(path: str) -> bool:
    """Whether the path is in a bucket of S3 Express."""
    return bucket_and_key(path)[0].endswith("--x-s3")


class _Content(io.BytesIO):
    """A body, as botocore's responses want it."""

    def stream(self) -> list[bytes]:
        return [self.getvalue()]


def _headers(request: Any) -> dict[str, str]:
    headers = {
        name: each.decode() if isinstance(each, bytes) else each for name, each in request.headers.items()
    }
    headers.pop("Expect", None)
    return headers


def _log_region(path: str, reply: Reply) -> None:
    if reply.status == 301 or b"AuthorizationHeaderMalformed" in reply.body:
        named = re.search(r"<Region>([\w-]+)<", reply.text)
        region = reply.headers.get("x-amz-bucket-region") or (named and named[1])
        log.info(
            "the bucket %s is in the region %s: signing for that from now on", bucket_and_key(path)[0], region
        )


class Client:
    def __init__(self, store: WebStore, options: Mapping[str, Any]) -> None:
        self._store, self._anonymous = store, bool(options.get("anon"))
        self.connection = PerProcess(partial(connect, options))
        self._settings = dict(options.get("s3_additional_kwargs", {}))
        if options.get("requester_pays"):
            self._settings["RequestPayer"] = "requester"

    def settings_for(self, method: str) -> dict[str, Any]:
        """The user's settings for every request, such as encryption, as far as this one takes them."""
        if not self._settings:
            return {}
        meta = self.connection().client.meta
        known = meta.service_model.operation_model(meta.method_to_api_mapping[method]).input_shape.members
        return {name: value for name, value in self._settings.items() if name in known and value is not None}

    def _send(self, request: Any, operation: str, ask_first: bool = False) -> Reply:
        headers, body = _headers(request), request.body
        if ask_first and body:
            headers["Expect"] = "100-continue"
        if request.method in ("PUT", "POST") and not hasattr(body, "read"):
            body = io.BytesIO(body or b"")
        slow = operation in _SLOW_OPERATIONS
        return self._store.transport.send(request.method, request.url, headers, body, slow=slow)

    def _invoke(
        self, action: str, path: str, method: str, params: dict[str, Any], send: Callable[[Any, str], Reply]
    ) -> Any:
        """One call. botocore may make more requests for it: to find the region, or to start a session."""
        if params.get("Key") == "":
            raise NotFoundError(f"cannot {action} s3://{path}: it is a bucket, and holds no files")

        def exchange(request: Any, operation: str) -> Any:
            reply = send(request, operation)
            _log_region(path, reply)
            return AWSResponse(reply.url, reply.status, reply.headers, _Content(reply.body))

        call, token = getattr(self.connection().client, method), sender.set(exchange)
        try:
            return call(**self.settings_for(method) | params)
        except (Error, RetryableError, Warning):
            raise
        except Exception as error:
            raise translate(f"cannot {action} s3://{path}", error, anonymous=self._anonymous) from None
        finally:
            sender.reset(token)

    def call(self, action: str, path: str, method: str, *, cleanup: bool = False, **params: Any) -> Any:
        """Make the call until it succeeds, and return its result."""
        retry = Retry(self._store, action, f"s3://{path}", cleanup=cleanup)

        def attempt() -> Any:
            if "Body" in params:
                params["Body"].seek(0)
            # A store that refuses an upload may hang up before its reason is read, unless we ask first.
            send = partial(self._send, ask_first=retry.failures > 0)
            result = self._invoke(action, path, method, params, send)
            if len(result) == 1 and method not in _CALLS_WITHOUT_RESULT:
                raise BadReplyError("the reply is not one of S3's; perhaps it is an HTML login page")
            return result

        return retry.run(attempt)

    def get(self, path: str, send: Send) -> Reply:
        """Have a GET of the object signed, for `send` to add its range to. A refusal is raised.

        Signing costs as much CPU as a megabyte of data does, so one signature serves many reads.
        """
        signatures, now = self.connection().signatures, time.monotonic()
        url, headers, expires = signatures.get(path, ("", {}, now))
        if now < expires and (reply := send(url, headers)).status in ANSWERS:
            return reply
        # Where an old signature was refused, a new one either serves or has the refusal explained.
        signatures.pop(path, None)
        if len(signatures) > _MOST_SIGNATURES:
            signatures.clear()
        replies: list[Reply] = []

        def send_get(request: Any, operation: str) -> Reply:
            if operation != "GetObject":
                return self._send(request, operation)
            replies.append(reply := send(request.url, headers := _headers(request)))
            if reply.status not in ANSWERS:
                return reply
            signatures[path] = request.url, headers, now + _SIGNATURE_SECONDS
            # The body has gone where it belongs, so botocore is left nothing to parse.
            return Reply(reply.url, 200)

        self._invoke("read", path, "get_object", target(path), send_get)
        return replies[-1]
