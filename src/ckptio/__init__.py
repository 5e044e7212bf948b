"""Read, stream and convert model checkpoints where they lie.

The names here, in `ckptio.plot` and in `ckptio.plugin` are the public API.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from ckptio._checkpoint.checkpoint import Checkpoint
from ckptio._checkpoint.tensor import Tensor, concat, stack
from ckptio._model.errors import (
    Error,
    FormatError,
    LimitError,
    PlanError,
    SourceChangedError,
    StorageError,
    UnsupportedError,
)
from ckptio._model.limits import Limits
from ckptio._repo.opening import open

__version__ = "0.1.0"

# These import numpy or pyarrow, which listing a file does not need.
_LATE = {
    "Chunk": "_stream.chunks",
    "Plan": "_convert.plan",
    "Report": "_convert.report",
    "Verification": "_convert.verify",
    "average": "_edits.average",
    "convert": "_convert.api",
    "convert_many": "_bulk.api",
    "diff": "_explore.diff",
    "plan": "_convert.api",
    "scan": "_bulk.inventory",
    "verify": "_convert.verify",
    "write": "_convert.write",
}

if TYPE_CHECKING:
    from ckptio._bulk.api import convert_many
    from ckptio._bulk.inventory import scan
    from ckptio._convert.api import convert, plan
    from ckptio._convert.plan import Plan
    from ckptio._convert.report import Report
    from ckptio._convert.verify import Verification, verify
    from ckptio._convert.write import write
    from ckptio._edits.average import average
    from ckptio._explore.diff import diff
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
    "Checkpoint",
    "Chunk",
    "Error",
    "FormatError",
    "LimitError",
    "Limits",
    "Plan",
    "PlanError",
    "Report",
    "SourceChangedError",
    "StorageError",
    "Tensor",
    "UnsupportedError",
    "Verification",
    "average",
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
