"""Read, stream and convert model checkpoints where they lie.

The names here, in `ckptio.plot` and in `ckptio.plugin` are the public API.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from ckptio._api.checkpoint import Checkpoint
from ckptio._api.opening import average, open
from ckptio._api.tensor import Tensor, concat, stack
from ckptio._core.errors import (
    AccessDeniedError,
    Error,
    FormatError,
    LimitError,
    NotFoundError,
    PlanError,
    SourceChangedError,
    StorageError,
    UnsupportedError,
)
from ckptio._core.limits import Limits
from ckptio._core.notes import DoubtError, Note

__version__ = "0.2.0"

# These import numpy or pyarrow, which listing a file does not need.
_LATE = {
    "BulkReport": "_bulk.result",
    "Chunk": "_stream.chunks",
    "Plan": "_api.plan",
    "Report": "_records.report",
    "diff": "_api.diff",
    **dict.fromkeys(("Verification", "verify"), "_convert.verify"),
    **dict.fromkeys(("bulk", "convert_many", "scan"), "_api.bulk"),
    **dict.fromkeys(("convert", "plan", "write"), "_api.convert"),
}

if TYPE_CHECKING:
    from ckptio._api.bulk import bulk, convert_many, scan
    from ckptio._api.convert import convert, plan, write
    from ckptio._api.diff import diff
    from ckptio._api.plan import Plan
    from ckptio._bulk.result import BulkReport
    from ckptio._convert.verify import Verification, verify
    from ckptio._records.report import Report
    from ckptio._stream.chunks import Chunk
else:

    def __getattr__(name: str) -> object:
        if name in ("plot", "plugin"):
            return _import_module(f"ckptio.{name}")
        if name not in _LATE:
            raise AttributeError(f"module 'ckptio' has no attribute {name!r}")
        return getattr(_import_module(f"ckptio.{_LATE[name]}"), name)

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "AccessDeniedError",
    "BulkReport",
    "Checkpoint",
    "Chunk",
    "DoubtError",
    "Error",
    "FormatError",
    "LimitError",
    "Limits",
    "NotFoundError",
    "Note",
    "Plan",
    "PlanError",
    "Report",
    "SourceChangedError",
    "StorageError",
    "Tensor",
    "UnsupportedError",
    "Verification",
    "average",
    "bulk",
    "concat",
    "convert",
    "convert_many",
    "diff",
    "open",
    "plan",
    "scan",
    "stack",
    "verify",
    "write",
]
