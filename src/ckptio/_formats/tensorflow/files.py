"""The names of TensorFlow's files, and how each kind starts."""

import re

from ckptio._core.blobs import Source

INDEX, POINTER = ".index", "checkpoint"
SAVED_INDEX = "variables/variables.index"
DATA_FILE = re.compile(r"(.+)\.data-[0-9]{5}-of-[0-9]{5}")

# The magic number is in the footer, which would cost a request and is gone from a file that is cut short.
# The table's first entry tells as much: an empty key, and then the fields of the header.
_VARINT = rb"[\x80-\xff]{0,4}[\x00-\x7f]"
_SNAPPY_LITERAL = _VARINT + rb"([\x00-\xec]|\xf0.|\xf4..)"
BUNDLE = re.compile(rb"(%b)?\0\0[\x04-\x20]\x08%b(\x10.)?\x1a.\x08" % (_SNAPPY_LITERAL, _VARINT), re.DOTALL)
SINGLE_FILE = re.compile(rb"\0\0%b\x0a%b(\x0a%b\x0a|\x12.\x08)" % (_VARINT, _VARINT, _VARINT), re.DOTALL)
GRAPHS = {"saved_model.pb": b"\x08\x01\x12", "saved_model.pbtxt": b"saved_model_schema_version"}
_LATEST = re.compile(rb"""(?m)^(?:\xef\xbb\xbf)?[ \t]*model_checkpoint_path[ \t]*:[ \t]*["'](.+)["']""")


def latest_path(source: Source) -> bytes | None:
    """The save that this file names, if it is TensorFlow's `checkpoint`. Orbax has a file of that name."""
    match = _LATEST.search(source.head()) if source.name == POINTER else None
    return match[1] if match else None


def index_beside(source: Source) -> str | None:
    """The name of the index, if this is a data file or a SavedModel's graph, which list no tensors."""
    name = source.name
    if data := DATA_FILE.fullmatch(name):
        return data[1] + INDEX
    return SAVED_INDEX if name in GRAPHS and source.head().startswith(GRAPHS[name]) else None
