"""The stores that the benchmarks run against, all on loopback."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tests.support.servers import S3, free_port, running, s3_server

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

_NGINX = """
load_module /usr/lib/nginx/modules/ngx_http_echo_module.so;
{user}
daemon off;
worker_processes auto;
pid {folder}/nginx.pid;
error_log {folder}/error.log;
events {{ worker_connections 2048; }}
http {{
  access_log off;
  sendfile on;
  keepalive_requests 100000;
  {temporary}
  server {{
    listen 127.0.0.1:{plain} backlog=1024;
    listen 127.0.0.1:{secure} ssl backlog=1024;
    ssl_certificate {folder}/certificate.pem;
    ssl_certificate_key {folder}/key.pem;
    root {root};
    location / {{ auth_request /_delay; limit_rate 80m; sendfile_max_chunk 512k; }}
    location = /_delay {{ internal; echo_sleep 0.030; echo -n ""; }}
  }}
}}
"""


def _require(program: str) -> None:
    if not shutil.which(program):
        raise SystemExit(f"this benchmark needs {program} on PATH: see docs/performance.md")


@contextmanager
def minio(data: Path) -> Iterator[S3]:
    """An empty MinIO, whose files last until the block ends."""
    _require("minio")
    # A real store does not compute each upload's MD5 on the client's cores, so this one computes none.
    with (
        tempfile.TemporaryDirectory(dir=data) as folder,
        s3_server(Path(folder, "store"), "--no-compat") as server,
    ):
        yield server


@contextmanager
def shaped(server: S3) -> Iterator[S3]:
    """The same store, 30 ms away and at 80 MB/s a connection."""
    port, relay = free_port(), Path(__file__).with_name("relay.py")
    with running([sys.executable, "-I", str(relay), str(port), server.endpoint.rpartition(":")[2]], port):
        yield S3(f"http://127.0.0.1:{port}")


class Emulated(NamedTuple):
    http: str
    https: str
    certificate: Path


@contextmanager
def emulated_store(root: Path) -> Iterator[Emulated]:
    """nginx, as far and as fast as `shaped`. To an S3 client, each folder in `root` is a bucket."""
    _require("nginx")
    plain, secure = free_port(), free_port()
    with tempfile.TemporaryDirectory() as folder:
        sign = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=127.0.0.1 -keyout key.pem"
        uses = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
        subprocess.run(
            f"{sign} {uses} -out certificate.pem".split(), cwd=folder, check=True, capture_output=True
        )
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        config = Path(folder, "nginx.conf")
        config.write_text(
            _NGINX.format(
                user="user root;" if os.geteuid() == 0 else "",
                temporary=" ".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds),
                folder=folder,
                root=root,
                plain=plain,
                secure=secure,
            )
        )
        with running(["nginx", "-e", f"{folder}/error.log", "-c", str(config)], plain):
            yield Emulated(
                f"http://127.0.0.1:{plain}", f"https://127.0.0.1:{secure}", Path(folder, "certificate.pem")
            )
