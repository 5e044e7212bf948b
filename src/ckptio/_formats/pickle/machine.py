"""The opcode interpreter, for protocols 0 to 5. It builds only the inert `values`."""

import re
import struct
from typing import Any, NamedTuple

from ckptio._core.blobs import Source
from ckptio._core.errors import FormatError, UnsupportedError
from ckptio._core.limits import Limits
from ckptio._formats.pickle import shortcut
from ckptio._formats.pickle.imports import not_read, pickles_of
from ckptio._formats.pickle.strings import ByteStrings
from ckptio._formats.pickle.values import Call, Global, Pairs, Persistent, malformed

# The most memory that each can leave behind. One wide character makes a whole text four bytes a letter.
_OPCODE_BYTES, _SHORTCUT_BYTES, _BYTES_PER_BYTE = 72, 640, 4
_OPCODES_BETWEEN_CHECKS = 4096
_LONGEST_GLOBAL = 1024
_RENAMED_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_STORAGE_LOADER, _PICKLES_IN_A_STORAGE = "torch.storage._load_from_bytes", 5
# What is named as an unpickler is, in any module. What it is given is read if it is bytes, and else marked.
_LOADER = re.compile(r"\.(?:_?loads?|_load_from_bytes|read_pickle|\w*Unpickler)(?![^.])")
_DEEPEST_NESTING = 8

_U32, _I32, _F64 = (struct.Struct(code).unpack_from for code in ("<I", "<i", ">d"))
_ESCAPE = re.compile(rb"\\(x[0-9a-fA-F]{2}|[0-7]{1,3}|.)", re.DOTALL)
_ESCAPES = {b"n": b"\n", b"r": b"\r", b"t": b"\t"}


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def _python2_text(data: bytes) -> str:
    """Decode Python 2's `str` in a way that can be undone, since it held both names and array data."""
    return data.decode("utf-8", "surrogateescape")


def _integer(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


def _unescape(match: re.Match[bytes]) -> bytes:
    code = match[1]
    if code[0] in b"01234567":
        return bytes([int(code, 8) & 0xFF])
    return bytes([int(code[1:], 16)]) if len(code) == 3 else _ESCAPES.get(code, code)


# Opcode -> the width of the length that comes before its bytes, and what those bytes mean.
_COUNTED: dict[int, tuple[int, Any]] = {
    0x8D: (8, _text),  # BINUNICODE8
    0x55: (1, _python2_text),  # SHORT_BINSTRING
    0x54: (4, _python2_text),  # BINSTRING
    0x43: (1, bytes),  # SHORT_BINBYTES
    0x42: (4, bytes),  # BINBYTES
    0x8E: (8, bytes),  # BINBYTES8
    0x96: (8, bytes),  # BYTEARRAY8
    0x8A: (1, _integer),  # LONG1
    0x8B: (4, _integer),  # LONG4
}
# Opcode -> what the rest of its line means.
_LINES: dict[int, Any] = {
    0x49: lambda line: line == b"01" if line in (b"00", b"01") else int(line),  # INT
    0x4C: lambda line: int(line.removesuffix(b"L")),  # LONG
    0x46: float,  # FLOAT
    0x53: lambda line: _python2_text(_ESCAPE.sub(_unescape, line[1:-1])),  # STRING
    0x56: lambda line: line.decode("raw-unicode-escape"),  # UNICODE
}


class Truncated(FormatError):
    """The bytes ended before the pickle did. It has at least `needed`."""

    needed = 0


class Loaded(NamedTuple):
    value: Any
    length: int
    references: list[Persistent]
    """Every persistent id, wherever in the value it ended up."""


class Machine:
    """Reads the pickles of one file, which share one budget. The `source` records what they import."""

    def __init__(self, limits: Limits, source: Source | None = None) -> None:
        self.limits = limits
        self.bytes_of = ByteStrings().bytes_of
        self._imports = pickles_of(source).imports if source else set()
        self._opcodes = self._depth = 0
        self._unpickling: dict[str, list[Call]] = {}
        """For each `_LOADER` that the present pickle imports, the calls of it."""
        self._nested: dict[tuple[int, str], tuple[bytes, list[Loaded]]] = {}

    def _global(self, module: Any, name: Any) -> Global:
        if type(module) is not str or type(name) is not str or len(module) + len(name) > _LONGEST_GLOBAL:
            raise ValueError
        self._imports.add(dotted := f"{_RENAMED_MODULES.get(module, module)}.{name}")
        if _LOADER.search(dotted):
            self._unpickling.setdefault(dotted, [])
        return Global(dotted)

    def _call(self, function: Any, args: Any) -> Call:
        if type(args) is not tuple:
            raise ValueError
        if type(function) is not Global:
            return Call("", (function, args))  # It is kept with its arguments, since it may hold tensors.
        call = Call(function, args)
        if function in self._unpickling:
            self._unpickling[function].append(call)
        return call

    def nested(self, call: Call) -> tuple[bytes, list[Loaded]]:
        """The bytes that a call of a `_LOADER` would unpickle, and the pickles that they start with."""
        data = self.bytes_of(call.args[0]) if call.args else None
        if data is None or self._depth >= _DEEPEST_NESTING:
            raise malformed("pickle")
        if (key := (id(data), call.name)) not in self._nested:
            pickles: list[Loaded] = []
            at = 0
            self._depth += 1
            try:
                for _ in range(_PICKLES_IN_A_STORAGE if call.name == _STORAGE_LOADER else 1):
                    pickles.append(self.load(data, at))
                    at += pickles[-1].length
            finally:
                self._depth -= 1
            self._nested[key] = data, pickles
        return self._nested[key]

    def _read_nested(self) -> None:
        """Read the pickles inside the one that just ended, whatever became of the calls' results."""
        for loader, calls in self._unpickling.items():
            try:
                for call in calls or [Call(loader, ())]:  # With no call in sight, other code makes it.
                    self.nested(call)
            except (FormatError, UnsupportedError):
                self._imports.add(not_read(f"what {loader} is given"))

    def _check(self, opcodes: int, shortcuts: int, length: int) -> int:
        """Hold the pickle so far to the limits, and return the count of opcodes in all the file's pickles."""
        total = self._opcodes + opcodes + shortcuts * shortcut.OPCODES
        memory = opcodes * _OPCODE_BYTES + shortcuts * _SHORTCUT_BYTES + length * _BYTES_PER_BYTE
        limits = self.limits
        # A plain pickle of tensors has five short ones inside it for each.
        if (
            length > limits.max_pickle_bytes
            or total > limits.max_pickle_opcodes
            or memory > limits.max_pickle_memory
        ):
            limits.check("max_pickle_bytes", length, "the size of the pickle")
            limits.check("max_pickle_opcodes", total, "the number of opcodes in the pickle")
            limits.check("max_pickle_memory", memory, "the memory that the pickle's objects could take")
        return total

    def load(self, data: bytes, start: int = 0) -> Loaded:
        """Read the pickle at `start`, in one loop with common opcodes first: calls would double its time."""
        stack: list[Any] = []
        below_marks: list[list[Any]] = []
        memo: list[Any] = []
        references: list[Persistent] = []
        operands, take_tensor = shortcut.Operands(), shortcut.take_tensor
        at, size, opcodes, shortcuts = start, len(data), 0, 0
        self._unpickling, call, has_gaps = {}, self._call, False
        frame_end = no_frame = size + 1
        try:
            while True:
                for step in range(_OPCODES_BETWEEN_CHECKS):
                    # Python skips the rest of a frame that an opcode overruns, and so may meet other opcodes.
                    if at >= frame_end:
                        if at > frame_end:
                            raise ValueError
                        frame_end = no_frame
                    op = data[at]
                    at += 1
                    if op == 0x72:  # LONG_BINPUT
                        at += 4
                        index = _U32(data, at - 4)[0]
                        if index == len(memo):
                            memo.append(stack[-1])
                        else:
                            has_gaps |= _remember(memo, index, stack[-1], at - start)
                    elif op == 0x68:  # BINGET
                        at += 1
                        stack.append(memo[data[at - 1]])
                    elif op == 0x94:  # MEMOIZE
                        memo.append(stack[-1])
                    elif op == 0x4B:  # BININT1
                        at += 1
                        stack.append(data[at - 1])
                    elif op == 0x58:  # BINUNICODE
                        first = at = at + 4
                        at += _U32(data, first - 4)[0]
                        stack.append(data[first:at].decode("utf-8", "surrogatepass"))
                    elif op == 0x8C:  # SHORT_BINUNICODE
                        first = at = at + 1
                        at += data[first - 1]
                        stack.append(data[first:at].decode("utf-8", "surrogatepass"))
                    elif op == 0x28:  # MARK
                        if data[at] == 0x28 and (
                            end := take_tensor(data, at, stack, memo, references, operands)
                        ):
                            at = end
                            shortcuts += 1
                        else:
                            below_marks.append(stack)
                            stack = []
                    elif op == 0x71:  # BINPUT
                        at += 1
                        if data[at - 1] == len(memo):
                            memo.append(stack[-1])
                        else:
                            has_gaps |= _remember(memo, data[at - 1], stack[-1], at - start)
                    elif op == 0x74:  # TUPLE
                        marked, stack = stack, below_marks.pop()
                        stack.append(tuple(marked))
                    elif op == 0x52 or op == 0x81:  # REDUCE, NEWOBJ
                        args = stack.pop()
                        stack[-1] = call(stack[-1], args)
                    elif op == 0x6A:  # LONG_BINGET
                        at += 4
                        stack.append(memo[_U32(data, at - 4)[0]])
                    elif op == 0x4D:  # BININT2
                        at += 2
                        stack.append(data[at - 2] | data[at - 1] << 8)
                    elif op == 0x29:  # EMPTY_TUPLE
                        stack.append(())
                    elif op in _COUNTED:
                        width, meaning = _COUNTED[op]
                        first = at + width
                        at = first + int.from_bytes(data[at:first], "little")
                        if at >= size:
                            raise IndexError
                        stack.append(meaning(data[first:at]))
                    elif op == 0x86:  # TUPLE2
                        last = stack.pop()
                        stack[-1] = (stack[-1], last)
                    elif op == 0x85:  # TUPLE1
                        stack[-1] = (stack[-1],)
                    elif op == 0x89 or op == 0x88:  # NEWFALSE, NEWTRUE
                        stack.append(op == 0x88)
                    elif op == 0x51:  # BINPERSID
                        stack[-1] = Persistent(stack[-1])
                        references.append(stack[-1])
                    elif op == 0x7D:  # EMPTY_DICT
                        stack.append(Pairs())
                    elif op == 0x4A:  # BININT
                        at += 4
                        stack.append(_I32(data, at - 4)[0])
                    elif op == 0x73:  # SETITEM
                        last = stack.pop()
                        pair = [stack.pop(), last]
                        _set_items(stack[-1], pair)
                    elif op == 0x75:  # SETITEMS
                        marked, stack = stack, below_marks.pop()
                        _set_items(stack[-1], marked)
                    elif op == 0x62:  # BUILD
                        state = stack.pop()
                        if type(stack[-1]) is not Call or stack[-1].state is not None:
                            raise ValueError
                        stack[-1].state = state
                    elif op == 0x4E:  # NONE
                        stack.append(None)
                    elif op == 0x47:  # BINFLOAT
                        at += 8
                        stack.append(_F64(data, at - 8)[0])
                    elif op == 0x5D or op == 0x8F:  # EMPTY_LIST, EMPTY_SET
                        stack.append([])
                    elif op == 0x65 or op == 0x90:  # APPENDS, ADDITEMS
                        marked, stack = stack, below_marks.pop()
                        _append(stack[-1], marked)
                    elif op == 0x61:  # APPEND
                        last = stack.pop()
                        _append(stack[-1], [last])
                    elif op == 0x87:  # TUPLE3
                        last, middle = stack.pop(), stack.pop()
                        stack[-1] = (stack[-1], middle, last)
                    elif op == 0x2E:  # STOP
                        if frame_end not in (at, no_frame):
                            raise ValueError
                        self._opcodes = self._check(opcodes + step, shortcuts, at - start)
                        if self._unpickling:
                            self._read_nested()
                        return Loaded(stack.pop(), at - start, references)
                    elif op == 0x93:  # STACK_GLOBAL
                        # After a gap Python numbers the memo otherwise, and might import another name.
                        if has_gaps:
                            raise ValueError
                        last = stack.pop()
                        stack[-1] = self._global(stack[-1], last)
                    elif op == 0x80:  # PROTO
                        at += 1
                        if data[at - 1] > 5:
                            raise UnsupportedError(
                                f"pickle protocol {data[at - 1]} is newer than ckptio reads"
                            )
                    elif op == 0x95:  # FRAME
                        if frame_end != no_frame:
                            raise ValueError
                        at += 8
                        if (frame_end := at + int.from_bytes(data[at - 8 : at], "little")) > size:
                            at = frame_end - 1
                            raise IndexError
                    elif op in b"cipgP" or op in _LINES:
                        first = at
                        for _ in range(2 if op in b"ci" else 1):
                            at = data.find(b"\n", at) + 1 or size + 1
                        if at > size:
                            raise IndexError
                        line = data[first : at - 1]
                        if op == 0x70:  # PUT
                            has_gaps |= _remember(memo, int(line), stack[-1], at - start)
                        else:
                            stack = self._line_opcode(op, line, stack, below_marks, memo, references)
                    elif op in b"\x82\x83\x84":  # EXT1, EXT2, EXT4: only the writer knows what a code names
                        first, at = at, at + (1 << op - 0x82)
                        stack.append(Global(f"<extension code {int.from_bytes(data[first:at], 'little')}>"))
                        if at < size:
                            self._imports.add(str(stack[-1]))
                    else:
                        stack = self._rare_opcode(op, stack, below_marks)
                opcodes += _OPCODES_BETWEEN_CHECKS
                self._check(opcodes, shortcuts, min(at, size) - start)
        except (IndexError, ValueError, struct.error):
            if at < size:
                raise FormatError(
                    f"the pickle is damaged at its byte {at - start:,}. Download or copy the file again"
                ) from None
            error = Truncated("the pickle is damaged: it has no end. Download or copy the file again")
            error.needed = at - start + 1
            raise error from None

    def _line_opcode(
        self,
        op: int,
        line: bytes,
        stack: list[Any],
        below_marks: list[list[Any]],
        memo: list[Any],
        references: list[Persistent],
    ) -> list[Any]:
        """Perform an opcode whose operand is text, and return the stack that is then in use."""
        if op == 0x63:  # GLOBAL
            stack.append(self._global(*_text(line).split("\n")))
        elif op == 0x69:  # INST
            marked, stack = stack, below_marks.pop()
            stack.append(self._call(self._global(*_text(line).split("\n")), tuple(marked)))
        elif op == 0x67:  # GET
            stack.append(memo[int(line)])
        elif op == 0x50:  # PERSID
            references.append(Persistent(_text(line)))
            stack.append(references[-1])
        else:
            stack.append(_LINES[op](line))
        return stack

    def _rare_opcode(self, op: int, stack: list[Any], below_marks: list[list[Any]]) -> list[Any]:
        """Perform an opcode that has no operand, and return the stack that is then in use."""
        if op == 0x92:  # NEWOBJ_EX
            keywords, args = stack.pop(), stack.pop()
            stack[-1] = self._call(stack[-1], (args, keywords) if keywords else args)
        elif op == 0x32:  # DUP
            stack.append(stack[-1])
        elif op == 0x30 and stack:  # POP
            stack.pop()
        elif op in b"01":  # POP of a mark, POP_MARK
            stack = below_marks.pop()
        elif op in b"l\x91do":
            marked, stack = stack, below_marks.pop()
            if op == 0x64:  # DICT
                stack.append(Pairs())
                _set_items(stack[-1], marked)
            elif op == 0x6F:  # OBJ
                stack.append(self._call(marked[0], tuple(marked[1:])))
            else:  # LIST, FROZENSET
                stack.append(marked)
        elif op == 0x97:  # NEXT_BUFFER
            raise UnsupportedError("the pickle's data was saved out of band, and is not in this file")
        elif op != 0x98:  # READONLY_BUFFER
            raise ValueError
        return stack


def _remember(memo: list[Any], index: int, value: Any, length: int) -> bool:
    """Put a value in the memo, and return whether that leaves a gap before it."""
    # Picklers number objects as they meet them, so a true index is never past the bytes so far.
    if not 0 <= index <= length:
        raise ValueError
    added = index + 1 - len(memo)
    memo += [None] * added
    memo[index] = value
    return added > 1


def _set_items(target: Any, items: list[Any]) -> None:
    if type(target) is Call:
        if target.pairs is None:
            target.pairs = Pairs()
        target = target.pairs
    if type(target) is not Pairs or len(items) % 2:
        raise ValueError
    target += items


def _append(target: Any, items: list[Any]) -> None:
    if type(target) is Call:
        if target.items is None:
            target.items = []
        target = target.items
    if type(target) is not list:
        raise ValueError
    target += items
