"""Bytes in a pickle, which each protocol spells in its own way."""

from typing import Any

from ckptio._formats.pickle.values import Call, malformed

BYTES = {"_codecs.encode", "builtins.bytes", "builtins.bytearray"}


class ByteStrings:
    """It caches by the input's id, since a pickle can mention one many times."""

    def __init__(self) -> None:
        self._encoded: dict[int, tuple[str, bytes]] = {}

    def bytes_of(self, value: Any) -> bytes | None:
        """The content of bytes or a bytearray; None for any other value."""
        if type(value) is Call and value.name == "builtins.bytearray" and len(value.args) == 1:
            value = value.args[0]
        match value:
            case bytes():
                return value
            case Call(args=()) if value.name in BYTES:
                return b""
            case Call(args=(str(text), "latin1" | "latin-1")) if value.name in BYTES:
                codec = "latin-1"
            case str(text):  # Python 2
                codec = "utf-8"
            case _:
                return None
        if id(text) not in self._encoded:
            try:
                self._encoded[id(text)] = text, text.encode(codec, "surrogateescape")
            except UnicodeEncodeError:
                raise malformed("string of bytes") from None
        return self._encoded[id(text)][1]
