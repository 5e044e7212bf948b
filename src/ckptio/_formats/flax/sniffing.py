"""How a tree of arrays in msgpack starts. It has no magic number."""

import re

_MAP = rb"(?:[\x81-\x8f]|\xde..|\xdf....)[\x00-\x7f\xa0-\xbf\xcc\xcd\xd9\xda]"
_LIST = rb"(?:[\x91-\x9f]|\xdc..)[\x80-\x9f\xc0\xc7-\xc9\xd8\xdc\xde]"
_EXTENSION = rb"(?:\xc7.|\xc8..|\xc9....|\xd8)[\x01\x03]\x93"
TREE_START = re.compile(b"|".join((_MAP, _LIST, _EXTENSION)), re.DOTALL)
# Three values: a shape, the name of a dtype, and bytes.
_ARRAY = re.compile(rb"\x93[\x90-\x9f\xdc].{0,96}?[\xa4-\xb4][a-z][a-z0-9_]{3,19}[\xc4-\xc6]", re.DOTALL)
# Flax leaves this text in place of an array that several hosts saved in a folder beside the file.
SAVED_APART = "//GDAPlaceholder:"


def has_arrays(head: bytes) -> bool:
    return bool(TREE_START.match(head) and (_ARRAY.search(head) or SAVED_APART.encode() in head))
