"""What S3's refusals and botocore's exceptions mean."""

from botocore import exceptions

from ckptio._core.errors import AccessDeniedError, Error, NotFoundError, StorageError, printable
from ckptio._storage.redact import redact
from ckptio._storage.retry import MAX_BAD_REPLIES, BadReplyError, RetryableError
from ckptio._storage.store import Conflict
from ckptio._storage.web.reply import busy

_PASSING = ("RequestTimeout", "SlowDown", "OperationAborted", "ConditionalRequestConflict", "IncompleteBody")
_CORRUPTED = ("BadDigest", "XAmzContentChecksumMismatch", "XAmzContentSHA256Mismatch")
_EXPIRED = ("ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired")
_DENIED = ("InvalidToken", "InvalidAccessKeyId")
_NO_RENEWAL = (exceptions.CredentialRetrievalError, exceptions.TokenRetrievalError, exceptions.SSOError)


class RejectedError(StorageError):
    """The store does not take the request in this form. It may take it without an optional header."""


def _refusal(action: str, path: str, status: int, code: str, message: str) -> Error:
    failure, cause = f"cannot {action} s3://{path}", printable(redact(f"{code}: {message}".strip(": ")))[:300]
    if code == "InvalidObjectState":
        return StorageError(f"{failure}: it is archived ({cause}). Restore it first")
    if code in _EXPIRED:
        return AccessDeniedError(f"{failure}: access denied, as the credentials have expired ({cause})")
    if code in _CORRUPTED:
        return StorageError(f"{failure}: the bytes are damaged on their way to the store ({cause})")
    if status in (401, 403) or code in _DENIED:
        return AccessDeniedError(
            f"{failure}: access denied ({cause}). Check the credentials, and that they may {action} this key"
        )
    if status == 404:
        return NotFoundError(f"{failure}: not found ({cause})")
    kind = RejectedError if status in (400, 501) else StorageError
    return kind(f"{failure}: the store answers HTTP {status} ({cause})")


def translate(action: str, path: str, error: Exception) -> Exception:
    """A `RetryableError` if another attempt may help, and a `Conflict` if a condition did not hold."""
    failure, cause = f"cannot {action} s3://{path}", redact(error) or type(error).__name__
    if isinstance(error, exceptions.ClientError):
        about, details = error.response["ResponseMetadata"], error.response.get("Error", {})
        status, code = about["HTTPStatusCode"], details.get("Code") or ""
        if status == 412:
            return Conflict()
        refused = _refusal(action, path, status, code, details.get("Message") or "")
        if code in (*_PASSING, *_CORRUPTED) and status < 500:
            return RetryableError(refused, tries=MAX_BAD_REPLIES if code in _CORRUPTED else 0)
        return busy(status, about["HTTPHeaders"]) or refused
    if isinstance(error, exceptions.NoCredentialsError):
        return AccessDeniedError(
            f"{failure}: there are no S3 credentials. Set the AWS_* variables or a profile, or for a public "
            "bucket the storage option anon=true"
        )
    # botocore raises a plain RuntimeError where fresh credentials have already expired.
    if isinstance(error, _NO_RENEWAL) or (isinstance(error, RuntimeError) and "credentials" in cause.lower()):
        return AccessDeniedError(f"{failure}: the credentials have expired or cannot be renewed ({cause})")
    if isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError):
        return RetryableError(
            f"the service that gives the credentials does not answer ({cause})", tries=MAX_BAD_REPLIES
        )
    if not isinstance(error, exceptions.BotoCoreError):
        return BadReplyError(f"the store's reply is malformed ({type(error).__name__})")
    return StorageError(f"{failure}: {cause}")
