"""Which files are Flax's. They have no magic number, and no one extension."""

import re

from ckptio._core.blobs import Source
from ckptio._core.limits import Limits
from ckptio._formats.base import Contents
from ckptio._formats.foreign import ForeignFormat

_MAP = rb"(?:[\x81-\x8f]|\xde..|\xdf....)[\x00-\x7f\xa0-\xbf\xcc\xcd\xd9\xda]"
_LIST = rb"(?:[\x91-\x9f]|\xdc..)[\x80-\x9f\xc0\xc7-\xc9\xd8\xdc\xde]"
_EXTENSION = rb"(?:\xc7.|\xc8..|\xc9....|\xd8)[\x01\x03]\x93"
TREE_START = re.compile(b"|".join((_MAP, _LIST, _EXTENSION)), re.DOTALL)
# Three values: a shape, the name of a dtype, and bytes.
_ARRAY = re.compile(rb"\x93[\x90-\x9f\xdc].{0,96}?[\xa4-\xb4][a-z][a-z0-9_]{3,19}[\xc4-\xc6]", re.DOTALL)
# Flax leaves this text in place of an array that several hosts saved in a folder beside the file.
SAVED_APART = "//GDAPlaceholder:"


class FlaxFormat(ForeignFormat):
    name = "flax"
    extensions = (".msgpack", ".mpk", ".mpack")
    usual_names = ("flax_model.msgpack", "diffusion_flax_model.msgpack")
    checkpoint_pattern = r"(checkpoint_\d+)"

    def sniff(self, source: Source) -> bool:
        head = source.head()
        return bool(TREE_START.match(head) and (_ARRAY.search(head) or SAVED_APART.encode() in head))

    def read(self, source: Source, limits: Limits) -> Contents:
        from ckptio._formats.flax.msgpack import parse
        from ckptio._formats.flax.tree import contents_of

        return contents_of(parse(source, limits), self.name, limits)

    def indexed_names(self, listed: set[str], contents: Contents) -> set[str]:
        return {name if name in contents.tensors else name.replace("/", ".") for name in listed}


FORMAT = FlaxFormat()
