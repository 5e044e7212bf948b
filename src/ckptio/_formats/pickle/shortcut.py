"""One step for the run of opcodes that makes up nearly all of a state dict's pickle.

The run is the arguments of a tensor, and the call that takes them:

    f(persistent(tag, class, key, location, count), offset, shape, strides, flag, hooks())

It leaves the stack and the memo just as the opcodes would. Any other spelling is left to them.
"""

import re
from struct import Struct
from typing import Any

from ckptio._formats.pickle.values import Call, Global, Persistent

OPCODES = 28
"""About how many opcodes one run stands for."""

_GET = rb"(?:h.|j....)"
_INT = rb"(?:K.|M..|J....)"
_TUPLE = rb"(%b(?:\x85|%b(?:\x86|%b\x87))|\(%b{4,8}t)" % (_INT, _INT, _INT, _INT)
_PUT = rb"r(....)"
_RUN = re.compile(
    b"".join(
        [
            rb"\((%b%b)X(.)\0\0\0([0-9]+)%b" % (_GET, _GET, _PUT),  # tag, class, key
            rb"(?:(%b)|X\x06\0\0\0(cuda:[0-9])%b)" % (_GET, _PUT),  # location
            rb"(%bN?)t%bQ" % (_INT, _PUT),  # count
            rb"(%b)%b%b%b%b" % (_INT, _TUPLE, _PUT, _TUPLE, _PUT),  # offset, shape, strides
            rb"([\x88\x89]%b)\)R%bt%bR%b" % (_GET, _PUT, _PUT, _PUT),  # flag, hooks
        ]
    ),
    re.DOTALL,
).match
_OPERANDS = re.compile(rb"[hK].|M..|[jJ]....|[N\x88\x89]", re.DOTALL).findall
_CONSTANTS = {b"N": None, b"\x88": True, b"\x89": False}
_SEVEN, _EIGHT = Struct("<7I").pack, Struct("<8I").pack


class Operands(dict[bytes, tuple[Any, ...]]):
    """The operands of a few opcodes, by their bytes. Tensors repeat them, and so share their shapes."""

    def __missing__(self, code: bytes) -> tuple[Any, ...]:
        found = self[code] = tuple(
            int.from_bytes(op[1:], "little", signed=op[:1] == b"J") if len(op) > 1 else _CONSTANTS[op]
            for op in _OPERANDS(code)
        )
        return found


def take_tensor(
    data: bytes, at: int, stack: list[Any], memo: list[Any], references: list[Persistent], operands: Operands
) -> int:
    """Perform the run whose second MARK is at `at`, and return its end; or do nothing and return 0."""
    run = _RUN(data, at)
    if run is None:
        return 0
    head, size, key, p0, place, cuda, p, count, p1, offset, shape, p2, strides, p3, tail, p4, p5, p6 = (
        run.groups()
    )
    n = len(memo)
    if cuda is None:
        puts = b"".join((p0, p1, p2, p3, p4, p5, p6))
        in_order = _SEVEN(n, n + 1, n + 2, n + 3, n + 4, n + 5, n + 6)
    else:
        puts, in_order = b"".join((p0, p, p1, p2, p3, p4, p5, p6)), _EIGHT(*range(n, n + 8))
    if puts != in_order or size[0] != len(key):
        return 0
    tag, kind = operands[head]
    flag, hooks = operands[tail]
    try:
        function, tag, kind, hooks = stack[-1], memo[tag], memo[kind], memo[hooks]
        location = memo[operands[place][0]] if cuda is None else cuda.decode()
    except IndexError:
        return 0
    if type(function) is not Global or type(hooks) is not Global:
        return 0
    key, shape, strides, hooks = key.decode(), operands[shape], operands[strides], Call(hooks, ())
    identity = (tag, kind, key, location) + operands[count]
    storage = Persistent(identity)
    references.append(storage)
    args = (storage, operands[offset][0], shape, strides, flag, hooks)
    tensor = stack[-1] = Call(function, args)
    if cuda is None:
        memo += (key, identity, shape, strides, hooks, args, tensor)
    else:
        memo += (key, location, identity, shape, strides, hooks, args, tensor)
    return run.end()
