"""Keeping credentials out of messages."""

import re

from ckptio._addresses.chains import links_of
from ckptio._addresses.parts import Address, signature_at

# A quote ends an address, unless a word goes on after it.
_ADDRESS_OR_QUERY = re.compile(r"(?:\b[a-zA-Z][\w+.-]+://|\?)(?:[^\s'\"]|'(?=[\w%]))*")


def shown(url: str) -> str:
    """A path, a URL or a chain, without its passwords, tokens and signatures."""
    return "::".join(Address.parse(link).shown for link in links_of(url))


def redact(message: object) -> str:
    """A library's or a server's message, with the addresses that it quotes as `shown` gives them."""
    return _ADDRESS_OR_QUERY.sub(
        lambda found: found[0][: signature_at(found[0])] if found[0][0] == "?" else shown(found[0]),
        str(message),
    )
