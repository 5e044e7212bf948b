"""The names and the marks of Orbax's files."""

TREE, AGGREGATE, MANIFEST = "_METADATA", "checkpoint", "manifest.ocdbt"
PLACEHOLDER = "PLACEHOLDER://"
MANIFEST_MAGIC, NODE_MAGIC = b"\x0c\xdb\x3a\x2a", b"\x0c\xdb\x20\xde"
