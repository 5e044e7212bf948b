"""The expression that a tensor stands for, such as `(a - b)[:4, :6]`, as its display and plots spell it."""

from itertools import islice
from typing import Any

_LONGEST, _MOST_LISTED = 240, 6
SYMBOLS = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "power": "**",
    "matmul": "@",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "equal": "==",
    "not_equal": "!=",
}


def bounded(label: str) -> str:
    """An expression that uses its own result twice doubles in length with each step."""
    return label if len(label) <= _LONGEST else f"{label[: _LONGEST // 2]} … {label[-_LONGEST // 3 :]}"


def _item(item: Any) -> str:
    if isinstance(item, slice):
        parts = (item.start, item.stop) if item.step is None else (item.start, item.stop, item.step)
        return ":".join("" if part is None else str(part) for part in parts)
    if isinstance(item, list | tuple | range) or getattr(item, "ndim", 0) > 0:
        listed = [str(each) for each in islice(item, _MOST_LISTED)]
        return f"[{', '.join(listed + ['…'] * (len(item) > _MOST_LISTED))}]"
    return "..." if item is ... else str(item)


def subscript(key: Any) -> str:
    if type(key) is int:
        return f"[{key}]"
    return f"[{', '.join(map(_item, key)) or '()'}]" if isinstance(key, tuple) else f"[{_item(key)}]"
