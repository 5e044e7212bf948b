"""A shaped link: `python -m benchmarks.relay PORT TARGET_PORT` delays and throttles each connection."""

import fcntl
import os
import socket
import sys
import threading
import time
from contextlib import suppress

DELAY_SECONDS, BYTES_A_SECOND = 0.030, 80e6
_PIECE = 256 * 1024


def _pump(source: socket.socket, sink: socket.socket, asked: threading.Event, is_reply: bool) -> None:
    """Splicing keeps the bytes in the kernel, so that the link takes little CPU from the contenders."""
    out, into = os.pipe()
    fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, _PIECE)
    due = 0.0
    with suppress(OSError):
        while count := os.splice(source.fileno(), into, _PIECE):
            if not is_reply:
                asked.set()
            elif asked.is_set():
                asked.clear()
                time.sleep(DELAY_SECONDS)
            due = max(due, time.monotonic() - 0.005) + count / BYTES_A_SECOND
            while count:
                count -= os.splice(out, sink.fileno(), count)
            if (early := due - time.monotonic()) > 0:
                time.sleep(early)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
    os.close(out)
    os.close(into)


def _relay(client: socket.socket, target_port: int) -> None:
    with client, socket.create_connection(("127.0.0.1", target_port)) as server:
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        asked = threading.Event()
        requests = threading.Thread(target=_pump, args=(client, server, asked, False), daemon=True)
        requests.start()
        _pump(server, client, asked, True)
        requests.join()


if __name__ == "__main__":
    port, target_port = map(int, sys.argv[1:])
    with socket.create_server(("127.0.0.1", port), backlog=1024) as listener:
        while True:
            threading.Thread(target=_relay, args=(listener.accept()[0], target_port), daemon=True).start()
