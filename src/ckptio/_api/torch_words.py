"""Errors that answer torch's words for a tensor's methods and arguments with ours."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_CASTS = {"float": "float32", "double": "float64", "half": "float16", "bfloat16": "bfloat16"}
_CASTS |= {"long": "int64", "int": "int32", "bool": "bool"}
_ATTRIBUTES = {
    **{word: f't.cast("{dtype}")' for word, dtype in _CASTS.items()},
    **dict.fromkeys(("cpu", "detach", "clone", "contiguous", "data"), "t.to_torch()"),
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max"), "t.clip(low, high)"),
    **dict.fromkeys(("view", "squeeze"), "t.reshape(shape)"),
    **dict.fromkeys(("numel", "nelement"), "t.size"),
    **dict.fromkeys(("matmul", "mm", "mv", "dot"), "t @ other"),
    **dict.fromkeys(("cuda", "device"), "t.to_torch(device)"),
    "numpy": "t.to_numpy()",
    "tolist": "t.to_numpy().tolist()",
    "to": "t.cast(dtype) or t.to_torch(device)",
    "type": "t.cast(dtype)",
    "dim": "t.ndim",
    "t": "t.T",
    "permute": "t.transpose(axes)",
    "unsqueeze": "t[None]",
    "abs": "abs(t)",
    "pow": "t ** exponent",
    "square": "t ** 2",
    "amax": "t.max(axis)",
    "amin": "t.min(axis)",
    "eq": "t == other",
    "equal": "(t == other).all()",
    "where": "ckptio.where(condition, t, other)",
    "masked_fill": "ckptio.where(mask, value, t)",
}
_KEYWORDS = {
    "dim": "axis",
    "keepdim": "keepdims",
    "unbiased": "ddof",
    "correction": "ddof",
    "min": "low",
    "max": "high",
}


def no_attribute(name: str) -> AttributeError:
    hint = f": write {_ATTRIBUTES[name]}" if name in _ATTRIBUTES else ""
    return AttributeError(f"a ckptio.Tensor has no attribute {name!r}{hint}")


def refusing_keywords(function: Callable[P, R]) -> Callable[P, R]:
    """The function, with an error that gives our word for a keyword of torch's."""

    @wraps(function)
    def checked(*args: P.args, **keywords: P.kwargs) -> R:
        for word in keywords:
            if word in _KEYWORDS:
                ours = _KEYWORDS[word]
                hint = f"write {ours}=" if ours in function.__code__.co_varnames else f"it has no {ours}"
                raise TypeError(f"{function.__name__}() takes no argument {word!r}: {hint}")
        return function(*args, **keywords)

    return checked
