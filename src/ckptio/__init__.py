"""Read, stream and convert model checkpoints where they lie.

The names here, in `ckptio.plot` and in `ckptio.plugin` are the public API.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from ckptio._api.checkpoint import Checkpoint as Checkpoint
from ckptio._api.combining import concat as concat, stack as stack, where as where
from ckptio._api.opening import average as average, open as open
from ckptio._api.tensor import Tensor as Tensor
from ckptio._core.errors import (
    AccessDeniedError as AccessDeniedError,
    ArgumentError as ArgumentError,
    Error as Error,
    FormatError as FormatError,
    LimitError as LimitError,
    NotFoundError as NotFoundError,
    PlanError as PlanError,
    SourceChangedError as SourceChangedError,
    StorageError as StorageError,
    UnsupportedError as UnsupportedError,
)
from ckptio._core.limits import Limits as Limits
from ckptio._core.notes import DoubtError as DoubtError, Note as Note

__version__ = "0.2.0"

# These import numpy or pyarrow, which listing a file does not need.
_LATE = {
    "BulkReport": "_bulk.result",
    "Chunk": "_stream.chunks",
    "Plan": "_api.plan",
    "Report": "_records.report",
    "Verification": "_convert.verify",
    "diff": "_api.diff",
    "verify": "_api.verify",
    **dict.fromkeys(("Series", "series"), "_api.series"),
    **dict.fromkeys(("bulk", "convert_many", "scan"), "_api.bulk"),
    **dict.fromkeys(("StorageReader", "from_pretrained"), "_api.serving"),
    **dict.fromkeys(("convert", "plan", "write"), "_api.convert"),
}

if TYPE_CHECKING:
    from ckptio._api.bulk import bulk as bulk, convert_many as convert_many, scan as scan
    from ckptio._api.convert import convert as convert, plan as plan, write as write
    from ckptio._api.diff import diff as diff
    from ckptio._api.plan import Plan as Plan
    from ckptio._api.series import Series as Series, series as series
    from ckptio._api.serving import StorageReader as StorageReader, from_pretrained as from_pretrained
    from ckptio._api.verify import verify as verify
    from ckptio._bulk.result import BulkReport as BulkReport
    from ckptio._convert.verify import Verification as Verification
    from ckptio._records.report import Report as Report
    from ckptio._stream.chunks import Chunk as Chunk
else:

    def __getattr__(name: str) -> object:
        if name in ("plot", "plugin"):
            return _import_module(f"ckptio.{name}")
        if name not in _LATE:
            raise AttributeError(f"module 'ckptio' has no attribute {name!r}")
        return getattr(_import_module(f"ckptio.{_LATE[name]}"), name)

    __all__ = sorted([*_LATE, *(name for name in dir() if name[0] != "_" and name != "TYPE_CHECKING")])

    def __dir__() -> list[str]:
        return __all__
