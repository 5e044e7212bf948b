"""Keeping credentials out of messages."""

import re

# A lone name before "@" is a token only in HTTP: elsewhere it is a user, a container or a repo.
_TOKEN = r"(?:(?<=http://)|(?<=https://))[^/\s]*@"
# An archive has no login, and the colons of `zip://model::a@2.zip` make a chain.
_PASSWORD = r"(?<=://)(?<!\bzip://)(?<!\btar://)[^/\s:]*:[^/\s]*@"
_LOGIN = re.compile(f"{_TOKEN}|{_PASSWORD}", re.IGNORECASE)
QUERY = re.compile(r"\?[^\s'\"]*=[^\s'\"]*")


def redact(text: object) -> str:
    """`text` without the passwords, tokens and queries of the URLs in it."""
    return QUERY.sub("", _LOGIN.sub("", str(text)))
