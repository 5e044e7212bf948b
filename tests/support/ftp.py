"""An FTP server on loopback."""

import threading
from contextlib import contextmanager

from pyftpdlib.authorizers import DummyAuthorizer
from pyftpdlib.handlers import FTPHandler
from pyftpdlib.ioloop import IOLoop
from pyftpdlib.servers import FTPServer


@contextmanager
def ftp_server(folder):
    """It has `host`, with its port, and the `commands` that it got. It hangs up on those in `drops`, once."""

    class Handler(FTPHandler):
        authorizer = DummyAuthorizer()

        def pre_process_command(self, line, command, argument):
            server.commands.append(command)
            if command in server.drops:
                server.drops.remove(command)
                self.close()
            else:
                super().pre_process_command(line, command, argument)

    Handler.authorizer.add_anonymous(str(folder))
    Handler.authorizer.add_user("me", "hunter2", str(folder), perm="elradfmw")
    server, stop = FTPServer(("127.0.0.1", 0), Handler, IOLoop()), threading.Event()
    server.host, server.commands, server.drops = f"127.0.0.1:{server.address[1]}", [], []

    def serve():
        while not stop.is_set():
            server.ioloop.loop(0.02, blocking=False)
        server.close_all()

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        yield server
    finally:
        stop.set()
        thread.join()
