"""Keeping credentials out of messages."""

import re

_USER = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"\?[^\s'\"]*=[^\s'\"]*")


def redact(text: object) -> str:
    """`text` without the passwords and queries of the URLs in it."""
    return _QUERY.sub("", _USER.sub("", str(text)))
