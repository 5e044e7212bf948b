"""What this process knows of the servers that it talks to."""

from urllib.parse import urlsplit

reached: set[str] = set()
"""The origins that have answered. One that now refuses connections is down, and not mistyped."""


def origin(url: str) -> str:
    """The scheme, host and port."""
    scheme, host = urlsplit(url)[:2]
    return f"{scheme}://{host.rpartition('@')[2]}".lower()


def endpoint_name(url: str) -> str:
    """A name that all spellings of one store share. A cloud has one set of buckets for all its regions."""
    host = urlsplit(url).netloc.rpartition("@")[2].lower().replace("localhost", "127.0.0.1")
    host = host.removesuffix(":443").removesuffix(":80")
    if host.endswith(".amazonaws.com"):
        return "aws-us-gov" if "us-gov-" in host else "aws"
    if host.endswith(".amazonaws.com.cn"):
        return "aws-cn"
    return "google" if host.endswith(".googleapis.com") else host
