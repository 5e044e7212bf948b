"""What numpy's functions do with a tensor.

Reductions stream, as the tensor's own methods. The others get its values, and never in a narrow float.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ckptio._api.labels import SYMBOLS
from ckptio._core.dtypes import FLOAT64, widened
from ckptio._core.errors import ArgumentError

Function = Callable[..., Any]

_REDUCTIONS: dict[Function, str] = {
    **{getattr(np, name): name for name in ("sum", "mean", "std", "var", "min", "max", "any", "all")},
    np.argmin: "argmin",
    np.argmax: "argmax",
    np.amin: "min",
    np.amax: "max",
    np.linalg.norm: "norm",
}
# These need only a tensor's attributes and lazy methods.
_LAZY = {np.shape, np.ndim, np.size, np.transpose, np.moveaxis}
# These only move values, so float16 may stay what it is.
_MOVING = {np.save, np.savez, np.savez_compressed, np.copy, np.reshape, np.ravel, np.concatenate, np.stack}
_WRITING = {np.copyto, np.put, np.place, np.putmask, np.fill_diagonal}


def _read(value: Any, kind: type, read: Function) -> Any:
    """The value, with an array in place of each tensor, which is of the class `kind`."""
    if type(value) in (list, tuple):
        return type(value)(_read(each, kind, read) for each in value)
    return read(value) if isinstance(value, kind) else value


def _call(function: Function, args: Any, keywords: Mapping[str, Any], kind: type, read: Function) -> Any:
    return function(*_read(args, kind, read), **{k: _read(v, kind, read) for k, v in keywords.items()})


def _wide(tensor: Any) -> Any:
    return tensor.to_numpy(dtype=widened(tensor.dtype))


def _double(tensor: Any) -> Any:
    return tensor.to_numpy(dtype=FLOAT64) if tensor.dtype.kind == "float" else _wide(tensor)


def _refuse_as_output(outputs: Any, kind: type) -> None:
    if any(isinstance(each, kind) for each in (outputs if isinstance(outputs, tuple) else [outputs])):
        raise TypeError("a lazy tensor cannot be written to: call .to_numpy() first")


@cache
def _parameters(function: Function) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def _streamed(tensor: Any, reduction: str, given: dict[str, Any]) -> Any:
    """The result of a tensor's own reduction, or NotImplemented for arguments that it lacks."""
    dtype, out = given.pop("dtype", None), given.pop("out", None)
    rounds_each_value = dtype is not None and np.dtype(dtype).kind in "biu"
    if rounds_each_value or not given.keys() <= {"axis", "keepdims", "ddof"}:
        return NotImplemented
    normalize_axis_tuple(given.get("axis", ()), tensor.ndim)  # for numpy's own error
    result = getattr(tensor, reduction)(**given)
    if out is None:
        return result if dtype is None else result.astype(dtype)
    if out.shape != result.shape:
        raise ArgumentError(f"out has the shape {out.shape}, and the result has {result.shape}")
    np.copyto(out, result, casting="unsafe")
    return out


def call_function(kind: type, function: Any, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> Any:
    """`__array_function__`, for tensors of the class `kind`."""
    _refuse_as_output(args[:1] if function in _WRITING else keywords.get("out"), kind)
    # numpy's own code, which does not come back here for a tensor in some other container.
    plain = getattr(function, "__wrapped__", function)
    if function in _LAZY:
        return plain(*args, **keywords)
    if function not in _REDUCTIONS:
        return _call(plain, args, keywords, kind, np.asarray if function in _MOVING else _wide)
    names = _parameters(function)
    pairs = (*zip(names, args), *keywords.items())
    given = {name: each for name, each in pairs if each is not None and each is not names[name].default}
    _refuse_as_output(given.get("out"), kind)
    if isinstance(tensor := given.pop(next(iter(names))), kind):
        if "correction" in given and "ddof" not in given:
            given["ddof"] = given.pop("correction")
        if (result := _streamed(tensor, _REDUCTIONS[function], given)) is not NotImplemented:
            return result
    return _call(plain, args, keywords, kind, _double)


def call_ufunc(
    kind: type, ufunc: Any, method: str, args: tuple[Any, ...], keywords: Mapping[str, Any]
) -> Any:
    """`__array_ufunc__`. An operator with an array on its left comes here too, and stays lazy."""
    _refuse_as_output(args[:1] if method == "at" else keywords.get("out"), kind)
    is_operator = method == "__call__" and ufunc.__name__ in SYMBOLS and not keywords
    if is_operator and isinstance(args[0], np.ndarray | np.generic):
        result = args[1]._operate(ufunc.__name__, args[0], reflected=True)
        if result is not NotImplemented:
            return result
    return _call(getattr(ufunc, method), args, keywords, kind, _wide)
