"""The schema of an Arrow IPC file, and where its batches are."""

from typing import NamedTuple

from ckptio._formats.tabular.assembly import COLUMNS, require_columns, wrong_column
from ckptio._formats.tabular.flatbuffer import Table, damaged
from ckptio._formats.tabular.footer import OUR_KEYS, Tail
from ckptio._model.errors import UnsupportedError
from ckptio._model.limits import Limits

# Members of Arrow's Type union.
_INT, _UNION = 2, 14
VIEWS = (23, 24)
STRING_OFFSETS = {4: "i", 5: "i", 19: "q", 20: "q"}
LIST_OFFSETS = {12: "i", 21: "q"}
# Type -> its buffers in a batch. Other columns' types matter only because their buffers must be passed over.
_BUFFERS = {
    **dict.fromkeys((1, 22), 0),
    **dict.fromkeys((13, _UNION, 16), 1),
    **dict.fromkeys((_INT, 3, *range(6, 12), 15, 17, 18, *LIST_OFFSETS, *VIEWS), 2),
    **dict.fromkeys((*STRING_OFFSETS, 25, 26), 3),
}
_INTEGER_CODES = {8: "b", 16: "h", 32: "i", 64: "q"}


class Field(NamedTuple):
    type: int
    buffers: int
    code: str = ""
    """The struct code of an integer type."""
    children: "tuple[Field, ...]" = ()
    dictionary: "tuple[int, Field] | None" = None
    """If these integers are indices: the id of their dictionary, and the field of its values."""

    @property
    def holds_strings(self) -> bool:
        kind = self.dictionary[1].type if self.dictionary else self.type
        return kind in STRING_OFFSETS or kind in VIEWS

    @property
    def holds_integers(self) -> bool:
        return self.type == _INT and not self.dictionary

    @property
    def holds_shapes(self) -> bool:
        return self.type in LIST_OFFSETS and len(self.children) == 1 and self.children[0].holds_integers


class Block(NamedTuple):
    offset: int
    header_bytes: int
    body_bytes: int

    @property
    def end(self) -> int:
        return self.offset + self.header_bytes + self.body_bytes


class IpcFooter:
    def __init__(self, tail: Tail, limits: Limits) -> None:
        footer = Table(tail.footer)
        schema = footer.table(1)
        if schema.number(0, "h"):
            raise UnsupportedError("this Arrow file is big-endian. Rewrite it on a little-endian machine")
        self._limits = limits
        # Fields can share children, so that a small footer could describe billions.
        self._fields_left = len(tail.footer) // 8
        self.fields: list[Field] = []
        self.columns: dict[str, int] = {}
        for table in schema.tables(1):
            for name in COLUMNS:
                if table.text(0) == name.encode():
                    if name in self.columns:
                        raise wrong_column(name)
                    self.columns[name] = len(self.fields)
            self.fields.append(self._field(table, 1))
        require_columns(self.columns)
        for name, index in self.columns.items():
            if not _suits(name, self.fields[index]):
                raise wrong_column(name)
        values = {key: pair.text(1) for pair in schema.tables(2) for key in OUR_KEYS if pair.text(0) == key}
        self.keys = {key: bytes(value) for key, value in values.items()}
        self.dictionaries, self.batches = (
            [Block(*block) for block in footer.structs(index, "QI4xQ")] for index in (2, 3)
        )
        if any(block.end > tail.body_end for block in self.dictionaries + self.batches):
            raise damaged("a batch lies outside the file")

    def _field(self, table: Table, depth: int) -> Field:
        self._limits.check("max_depth", depth, "the nesting of the schema")
        self._fields_left -= 1
        if self._fields_left < 0:
            raise damaged("its schema has more fields than fit in it")
        kind = table.number(2, "B")
        if kind not in _BUFFERS:
            raise UnsupportedError(f"a column has Arrow type {kind}, which is new to ckptio. Leave it out")
        if kind == _INT:
            field = _integers(table.table(3))
        else:
            dense = kind == _UNION and table.table(3).number(0, "h") == 1
            children = tuple([self._field(child, depth + 1) for child in table.tables(5)])
            field = Field(kind, _BUFFERS[kind] + dense, children=children)
        if encoding := table.optional(4):
            indices = _integers(index) if (index := encoding.optional(1)) else Field(_INT, 2, "i")
            return indices._replace(dictionary=(encoding.number(0, "q"), field))
        return field


def _integers(table: Table) -> Field:
    code = _INTEGER_CODES.get(table.number(0, "i"))
    if code is None:
        raise damaged("an integer type has an impossible width")
    return Field(_INT, 2, code if table.number(1, "B") else code.upper())


def _suits(name: str, field: Field) -> bool:
    if name == "shape":
        return field.holds_shapes
    return field.holds_integers if name in ("offset", "count") else field.holds_strings
