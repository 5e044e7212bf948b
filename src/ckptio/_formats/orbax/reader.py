"""Listing one tree that Orbax saved."""

from dataclasses import replace
from functools import cache, partial
from math import prod
from typing import Any

from ckptio._core.blobs import Folder, Source
from ckptio._core.errors import FormatError, LimitError, NotFoundError, error_prefix, quote
from ckptio._core.json import parse_object, read_object
from ckptio._core.limits import Limits
from ckptio._core.nodes import Node
from ckptio._formats.base import Contents, check_data_file, checked_size
from ckptio._formats.flax import msgpack
from ckptio._formats.flax.tree import Skipped, array_dtype, contents_of, unknown_dtype
from ckptio._formats.orbax import chunks, trees, zarr
from ckptio._formats.orbax.files import AGGREGATE, MANIFEST, TREE
from ckptio._formats.orbax.metadata import TreeMetadata, convert
from ckptio._formats.orbax.numbers import as_number
from ckptio._formats.orbax.ocdbt import Database, Value
from ckptio._formats.orbax.trees import Pointer
from ckptio._formats.tally import Tally

_STRINGS = "_strings.json"


def read(folder: Folder, prefix: str, tree_name: str, tree_file: Source, limits: Limits) -> Contents:
    """List the item whose paths in `folder` start with `prefix`, from its `_METADATA` or its msgpack."""
    try:
        return _Item(folder, prefix, tree_name, tree_file, limits).contents()
    except RecursionError:
        raise LimitError("the tree is nested more deeply than Python's recursion limit") from None


class _Item:
    def __init__(
        self, folder: Folder, prefix: str, tree_name: str, tree_file: Source, limits: Limits
    ) -> None:
        self._folder, self._prefix, self._tree_file, self._limits = folder, prefix, tree_file, limits
        self._chunks = Tally(limits, "max_file_tensors", "the number of chunks")
        self._padding = Tally(
            limits, "max_expanded_bytes", "the size of what chunks hold outside their arrays"
        )
        if tree_name == TREE:
            self._metadata = convert(read_object(tree_file, limits), TreeMetadata, TREE)
            self._tree = trees.from_metadata(self._metadata, cache(self._aggregate), limits)
        else:
            self._metadata, self._tree = TreeMetadata({}), self._aggregate()
        self._version = 3 if self._metadata.use_zarr3 else 2
        self._database: Database | None = None

    def _needed(self, name: str) -> Source:
        if (found := self._folder.find(self._prefix + name)) is None:
            raise FormatError(
                f"its file {quote(name)} is missing: the save or the copy did not finish. Download or copy "
                "the whole folder again"
            )
        return found

    def _aggregate(self) -> Any:
        source = self._needed(AGGREGATE)
        with error_prefix(source.url):
            return msgpack.parse(source, self._limits)

    def _get(self, name: str, key: str) -> Value | None:
        """What is under one of an array's keys. Whether a plain file exists is not yet known."""
        path = f"{name}/{key}" if name else key
        if self._database:
            return self._database.values.get(path.encode())
        return Value(self._tree_file.sibling(path))

    def _description(self, pointer: Pointer) -> tuple[Source, bytes] | None:
        """An array's Zarr metadata, after the file that holds it."""
        value = self._get(pointer.name, zarr.METADATA_NAMES[self._version])
        if value is None or value.inline is not None:
            return value and (value.source, value.inline or b"")
        try:
            length = value.source.size if value.length < 0 else value.length
        except NotFoundError:
            return None
        with error_prefix(value.source.url):
            check_data_file(value.source, value.offset + length, "OCDBT index")
            self._limits.check("max_header_bytes", length, "the size of an array's metadata")
        return value.source, value.source.read(value.offset, length)

    def _array(self, pointer: Pointer, description: bytes | None) -> Node | Skipped:
        if description is None and pointer.type not in trees.ARRAY_TYPES:
            return Skipped(f"it is a {quote(pointer.type)}, which was saved in a way of its own")
        if description is None:
            name = zarr.METADATA_NAMES[self._version]
            hint = ", with its hidden files" * (name[0] == "." and not self._database)
            raise FormatError(f"its {name} is missing. Download or copy the whole folder again{hint}")
        is_whole = bool(self._metadata.store_array_data_equal_to_fill_value)
        array = zarr.parse_array(parse_object(description, self._limits), self._version, is_whole=is_whole)
        if (dtype := array_dtype(array.dtype)) is None:
            return unknown_dtype(array.dtype)
        for shape in (array.shape, array.layout.chunk):
            checked_size(pointer.name, dtype, shape, self._limits)
        self._chunks.add(count := prod(chunks.grid(array.shape, array.layout.chunk)))
        # What lies past the edge is decoded too, to reach each chunk's checksum.
        self._padding.add(count * dtype.nbytes(array.layout.chunk) - dtype.nbytes(array.shape))
        return chunks.array_node(dtype, array, partial(self._get, pointer.name), self._limits)

    def contents(self) -> Contents:
        top = [self._tree]
        slots = list(trees.pointers_in(top))
        pointers = list(dict.fromkeys(each for *_, each in slots if each.type != "string"))
        self._limits.check("max_file_tensors", len(pointers), "the number of tensors")
        find = self._needed if self._metadata.use_ocdbt else lambda n: self._folder.find(self._prefix + n)
        if pointers and (manifest := find(MANIFEST)):
            self._database = Database(self._folder, manifest, self._limits)
        values: dict[Pointer, Any] = {}
        files = dict(self._database.files) if self._database else {}
        for pointer, found in zip(pointers, self._folder.map(self._description, pointers)):
            with error_prefix(f"the array {quote(pointer.name)}"):
                values[pointer] = self._array(pointer, found and found[1])
            files |= {found[0]: None} if found else {}
        numbers = [each for each in pointers if each.type == "scalar"]
        values.update(zip(numbers, self._folder.map(lambda p: as_number(values[p], self._limits), numbers)))
        has_text = any(each.type == "string" for *_, each in slots)
        strings = read_object(self._needed(_STRINGS), self._limits) if has_text else {}
        for branch, key, pointer in slots:
            branch[key] = strings.get(pointer.name) if pointer.type == "string" else values[pointer]
        contents = contents_of(top[0], "orbax", self._limits)
        if self._metadata.custom_metadata:
            contents.metadata.values.setdefault("custom_metadata", self._metadata.custom_metadata)
        return replace(contents, data_files=list(files))
