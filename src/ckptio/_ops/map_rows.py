"""The kernel that calls a user's function on a strip of rows, and checks what it gives."""

from typing import Any

import numpy as np

from ckptio._core.errors import PlanError, printable, quote
from ckptio._core.nodes import Map
from ckptio._ops.effects import Effect
from ckptio._ops.units import Array, values
from ckptio._ops.user_function import UserFunction


def _result(user: UserFunction, rows: Array) -> Array:
    subject = f"the function {quote(user.name)}"
    try:
        # It gets a copy, which it may change or keep.
        given = user.function(np.array(rows, order="C"))
        result = np.asarray(given)
    except Exception as error:
        cause = printable(f"{type(error).__name__}: {error}")
        raise PlanError(f"{subject} failed on rows of the shape {rows.shape} with {cause}") from error
    if result.dtype.kind != "c" and not np.can_cast(result.dtype, np.float64, "same_kind"):
        raise PlanError(f"{subject} gave a {type(given).__name__}, and must give an array of numbers")
    if result.shape != rows.shape:
        raise PlanError(
            f"{subject} gave the shape {result.shape} for rows of the shape {rows.shape}: it must keep that"
        )
    return result


def _has_spoiled_row(rows: Array, result: Array) -> bool:
    """Whether a row of finite values has become one that is not."""
    if (finite := np.isfinite(result)).all():
        return False
    within = tuple(range(rows.ndim > 1, rows.ndim))
    return bool((np.isfinite(rows).all(within) & ~finite.all(within)).any())


def call(node: Map, out: Array, units: Array) -> Effect:
    user: Any = node.args[0]
    rows, target = values(units, node.inputs[0].dtype), values(out, node.dtype)
    # Only the result counts: the function may divide by zero where it then takes another value.
    with np.errstate(all="ignore"):
        result = _result(user, rows)
        is_held = result.dtype.kind != "c" or node.dtype.kind == "complex"
        if is_held:
            np.copyto(target, result, casting="unsafe")
        if is_held and node.dtype.kind in ("float", "complex"):
            return Effect.NON_FINITE if _has_spoiled_row(rows, target) else Effect.NONE
        if not is_held or (result.dtype != target.dtype and not np.array_equal(target, result)):
            raise PlanError(
                f"the function {quote(user.name)} gave {result.dtype} values that {node.dtype} cannot hold: "
                "pass another dtype=, or round them in the function"
            )
    return Effect.NONE
