"""What S3's refusals and botocore's exceptions mean."""

import re

from botocore import exceptions

from ckptio._addresses.redact import redact
from ckptio._core.errors import StorageError, quote
from ckptio._storage.refusals import (
    Reason,
    RejectedError,
    StaleCredentialsError,
    UnsupportedRequestError,
    refusal,
)
from ckptio._storage.retry import BadReplyError, RetryableError
from ckptio._storage.s3.session import S3Account
from ckptio._storage.web.reply import Reply

_PASSING = re.compile(
    r"RequestTimeout|SlowDown|Throttl|TooManyRequests|(Limit|Throughput)Exceeded|PriorRequestNotComplete"
    r"|OperationAborted|ConditionalRequestConflict|IncompleteBody"
)
_UNSUPPORTED = re.compile(r"not ?implemented|unsupported|not support|if-(none-)?match", re.IGNORECASE)
_REASONS = {
    "InvalidObjectState": Reason.ARCHIVED,
    **dict.fromkeys(
        ("BadDigest", "XAmzContentChecksumMismatch", "XAmzContentSHA256Mismatch"), Reason.DAMAGED
    ),
    **dict.fromkeys(("ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired"), Reason.EXPIRED),
    **dict.fromkeys(("InvalidToken", "InvalidAccessKeyId"), Reason.EXPIRED),
}
_NO_RENEWAL = (exceptions.CredentialRetrievalError, exceptions.TokenRetrievalError, exceptions.SSOError)


def translate(failure: str, error: Exception, *, anonymous: bool) -> Exception:
    """Our error for one of botocore's. It is a `RetryableError` if another attempt may help."""
    cause = redact(error) or type(error).__name__
    if isinstance(error, exceptions.ClientError):
        about, details = error.response["ResponseMetadata"], error.response.get("Error", {})
        reply, code = Reply("", about["HTTPStatusCode"], about["HTTPHeaders"]), details.get("Code") or ""
        detail = f"{code}: {details.get('Message') or ''}".strip(": ")
        if code == "ConditionalRequestConflict" and error.operation_name == "CompleteMultipartUpload":
            return refusal(failure, reply, Reason.PARTS_GONE, detail, anonymous=anonymous)
        refused = refusal(failure, reply, _REASONS.get(code), detail, anonymous=anonymous)
        if _PASSING.search(code) and reply.status < 500 and isinstance(refused, StorageError):
            # Even if it lasts, it says nothing of the request's form.
            lasting = StorageError(f"{failure}: the store keeps answering {quote(code)}")
            return reply.busy() or RetryableError(lasting)
        if isinstance(refused, RejectedError) and (reply.status == 501 or _UNSUPPORTED.search(detail)):
            return UnsupportedRequestError(str(refused))
        return reply.busy() or refused
    if isinstance(error, exceptions.NoCredentialsError):
        return StaleCredentialsError(
            f"{failure}: there are no S3 credentials. Set the AWS_* variables or a profile, or for a public "
            "bucket the storage option anon=true"
        )
    # botocore raises a plain RuntimeError where fresh credentials have already expired.
    if isinstance(error, _NO_RENEWAL) or (isinstance(error, RuntimeError) and "credentials" in cause.lower()):
        return S3Account.not_authorized(failure, error)
    if outage := S3Account.outage(error):
        return outage
    if not isinstance(error, exceptions.BotoCoreError):
        return BadReplyError(f"the store's reply is malformed ({type(error).__name__})")
    return StorageError(f"{failure}: {cause}")
