"""TLS settings, and a socket that many threads can read at speed."""

import os
import ssl
import threading
from contextlib import suppress
from typing import Any

from ckptio._model.errors import StorageError

_RECORD_BYTES = 16 * 1024


class _DrainingSocket(ssl.SSLSocket):
    """`ssl` gives up the GIL for each record, and dozens of threads then spend their time passing it around.

    So a thread waits for its first record freely, and then takes a turn to decrypt all that has arrived.
    """

    turn = threading.Lock()

    def recv_into(self, buffer: Any, nbytes: int | None = None, flags: int = 0) -> int:
        count = super().recv_into(buffer, nbytes, flags)
        if not count or nbytes is not None or len(buffer) - count < _RECORD_BYTES:
            return count
        view, timeout, read = memoryview(buffer), self.gettimeout(), self._sslobj.read  # type: ignore[attr-defined]
        self.settimeout(0)
        try:
            # If the error is more than a lack of data, the next call meets it again.
            with self.turn, suppress(ssl.SSLError):
                while count < len(view) and (more := read(len(view) - count, view[count:])):
                    count += more
        finally:
            self.settimeout(timeout)
        return count


os.register_at_fork(after_in_child=lambda: setattr(_DrainingSocket, "turn", threading.Lock()))


def tls_context(verify: bool | str, client_cert: str | tuple[str, str] | None) -> ssl.SSLContext:
    bundle = verify if isinstance(verify, str) else None
    try:
        folder = bundle is not None and os.path.isdir(bundle)
        context = (
            ssl.create_default_context(capath=bundle) if folder else ssl.create_default_context(cafile=bundle)
        )
        if client_cert:
            context.load_cert_chain(*([client_cert] if isinstance(client_cert, str) else client_cert))
    except OSError as error:
        raise StorageError(f"cannot load the certificates in {bundle or client_cert}: {error}") from None
    if verify is False:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.sslsocket_class = _DrainingSocket
    return context
