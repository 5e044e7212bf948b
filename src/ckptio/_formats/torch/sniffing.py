"""Which container a PyTorch file uses, by its first bytes."""

import re

from ckptio._archives.magic import is_tar
from ckptio._archives.zip_records import LOCAL_MAGIC, local_name

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
DCP_MODULE = b"torch.distributed.checkpoint.metadata"

_BINARY_MAGIC = b"\x8a\x0a" + LEGACY_MAGIC.to_bytes(10, "little")
_PICKLE_STARTS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_EXPORTED_MEMBER = re.compile(
    rb"PK\x03\x04.{26}[^/\0]{1,255}/(archive_format|data/(weights|constants|aotinductor)/)", re.DOTALL
)


def is_exported(head: bytes) -> bool:
    """Whether this is a .pt2 archive, which is also a zip that PyTorch writes."""
    if not head.startswith(LOCAL_MAGIC) or local_name(head).endswith(b"data.pkl"):
        return False
    return _EXPORTED_MEMBER.search(head) is not None


def container(head: bytes) -> str | None:
    """The module that reads a file which starts this way."""
    if head.startswith(LOCAL_MAGIC):
        return None if is_exported(head) else "archive"
    if _BINARY_MAGIC in head[:23] or head.startswith(b"L%dL" % LEGACY_MAGIC):
        return "legacy"
    if is_tar(head):
        return "tar"
    if head.startswith(_PICKLE_STARTS) and DCP_MODULE not in head[:64]:
        return "plain" if b"torch" in head or b"numpy" in head else None
    return None
