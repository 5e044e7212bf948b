"""Telling a tar from its first bytes, without the import of `tarfile`."""


def is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar"
