"""The errors for an object store's refusals, and for credentials that fail."""

from enum import Enum, auto

from ckptio._addresses.redact import redact
from ckptio._core.errors import AccessDeniedError, NotFoundError, StorageError, printable
from ckptio._storage.retry import BadReplyError
from ckptio._storage.store import Conflict, UploadLostError
from ckptio._storage.web.reply import Reply


class RejectedError(StorageError):
    """The store does not take the request in this form. It may take it without an optional header."""


class UnsupportedRequestError(RejectedError):
    """The store says that it lacks a feature that the request uses."""


class StaleCredentialsError(AccessDeniedError):
    """The credentials are missing, expired or revoked. Their source may have others by now."""


class Reason(Enum):
    DENIED = auto()
    EXPIRED = auto()
    ARCHIVED = auto()
    DAMAGED = auto()
    CONFLICT = auto()
    MISSING = auto()
    PARTS_GONE = auto()


_BY_STATUS = {401: Reason.DENIED, 403: Reason.DENIED, 404: Reason.MISSING, 412: Reason.CONFLICT}


def refusal(failure: str, reply: Reply, reason: Reason | None, detail: str, *, anonymous: bool) -> Exception:
    """The error to raise: a `RetryableError` if another attempt may help, a `Conflict` for a false condition.

    `reason` is for what the status does not tell, and `detail` is the store's own account.
    """
    cause = printable(redact(detail))[:300] or reply.describe()
    match reason or _BY_STATUS.get(reply.status):
        case Reason.DENIED:
            advice = (
                "No credentials were sent: give some"
                if anonymous
                else "Check the credentials and their rights"
            )
            return AccessDeniedError(f"{failure}: access denied ({cause}). {advice}")
        case Reason.EXPIRED:
            return StaleCredentialsError(
                f"{failure}: access denied, as the credentials have expired or are not valid ({cause})"
            )
        case Reason.ARCHIVED:
            return StorageError(f"{failure}: it is archived ({cause}). Restore it first")
        case Reason.DAMAGED:
            error = StorageError(f"{failure}: the bytes are damaged on their way to the store ({cause})")
            return BadReplyError(error)
        case Reason.CONFLICT:
            return Conflict()
        case Reason.MISSING:
            return NotFoundError(f"{failure}: not found ({cause})")
        case Reason.PARTS_GONE:
            return UploadLostError(
                f"{failure}: the store has dropped the parts that were uploaded, as it does when another "
                f"program writes to that name ({cause}). Run it again"
            )
    kind = RejectedError if reply.status in (400, 501) else StorageError
    return kind(f"{failure}: the store answers HTTP {reply.status} ({cause})")
