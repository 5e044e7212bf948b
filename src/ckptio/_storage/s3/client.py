"""S3's API calls: botocore makes the requests, and they go over our transport, under our retries."""

import io
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from botocore.awsrequest import AWSResponse

from ckptio._core.errors import ArgumentError, Error, NotFoundError
from ckptio._core.log import log
from ckptio._storage.objects import ObjectStore, bucket_and_key
from ckptio._storage.retry import RetryableError
from ckptio._storage.s3.errors import translate
from ckptio._storage.s3.route import OPERATIONS, Moved, Route
from ckptio._storage.s3.session import S3Account, sender
from ckptio._storage.web.ranged import ANSWERS
from ckptio._storage.web.reply import Reply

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
    """Whether the path is in a directory bucket (S3 Express), as the end of the bucket's name tells."""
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
    def __init__(self, store: ObjectStore) -> None:
        self._store, options = store, store.options
        self._settings = dict(options.get("s3_additional_kwargs", {}))
        model = store.account().client.meta.service_model
        for name in self._settings:
            shapes = (model.operation_model(each).input_shape for each in model.operation_names)
            if not any(shape and name in shape.members for shape in shapes):
                raise ArgumentError(f"s3_additional_kwargs has {name!r}, which no request of S3's takes")
        if options.get("requester_pays"):
            self._settings["RequestPayer"] = "requester"

    def settings_for(self, method: str) -> dict[str, Any]:
        """The user's settings for every request, such as encryption, as far as this one takes them."""
        if not self._settings:
            return {}
        meta = self._store.account().client.meta
        known = meta.service_model.operation_model(meta.method_to_api_mapping[method]).input_shape.members
        return {name: value for name, value in self._settings.items() if name in known and value is not None}

    def _send(self, request: Any, operation: str, added: Mapping[str, str] | None = None) -> Reply:
        headers, body = _headers(request), request.body
        headers |= added if added and body else {}
        if request.method in ("PUT", "POST") and not hasattr(body, "read"):
            body = io.BytesIO(body or b"")
        slow = operation in _SLOW_OPERATIONS
        return self._store.transport.send(request.method, request.url, headers, body, slow=slow)

    def _invoke(
        self, action: str, path: str, method: str, params: dict[str, Any], send: Callable[[Any, str], Reply]
    ) -> Any:
        """One call. botocore may make more requests for it: to find the region, or to start a session."""
        failure = f"cannot {action} s3://{path}"
        if params.get("Key") == "":
            raise NotFoundError(f"{failure}: it is a bucket, and holds no files")

        # The user's own settings, such as a customer's key, need the client's hooks.
        bucket, is_plain = params["Bucket"], method in OPERATIONS and not self._settings

        def invoke(account: S3Account) -> Any:
            def exchange(request: Any, operation: str) -> Any:
                reply = send(request, operation)
                _log_region(path, reply)
                if is_plain and not route and reply.status < 300 and operation == OPERATIONS[method]:
                    account.routes[bucket] = Route.of(request.url, _headers(request), params)
                return AWSResponse(reply.url, reply.status, reply.headers, _Content(reply.body))

            if "Body" in params:
                params["Body"].seek(0)
            token, route = sender.set(exchange), is_plain and account.routes.get(bucket)
            try:
                if route:
                    with suppress(Moved):
                        return route.call(account, method, params, exchange)
                    account.routes[bucket] = None
                    return invoke(account)
                return getattr(account.client, method)(**self.settings_for(method) | params)
            except (Error, RetryableError, Warning):
                raise
            except Exception as error:
                raise translate(failure, error, anonymous=account.anonymous) from None
            finally:
                sender.reset(token)

        return self._store.authorized(failure, invoke)

    def call(self, action: str, path: str, method: str, *, cleanup: bool = False, **params: Any) -> Any:
        """Make the call until it succeeds, and return its result."""

        def attempt(headers: dict[str, str]) -> Any:
            result = self._invoke(action, path, method, params, partial(self._send, added=headers))
            return result if len(result) > 1 or method in _CALLS_WITHOUT_RESULT else None

        return self._store.retried(action, path, attempt, cleanup=cleanup)

    def get(self, path: str, send: Send) -> Reply:
        """Have a GET of the object signed, for `send` to add its range to. A refusal is raised.

        Signing costs as much CPU as a megabyte of data does, so one signature serves many reads.
        """
        signatures, now = self._store.account().signatures, time.monotonic()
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
