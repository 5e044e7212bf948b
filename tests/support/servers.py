"""Real servers on loopback."""

import os
import shutil
import socket
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property

KEY, SECRET, REGION = "ckptio-key", "ckptio-secret-value", "us-east-1"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def running(command, port, env=None):
    """A process of ours, from when it listens on `port` until the block ends."""
    process = subprocess.Popen(
        command, env=os.environ | (env or {}), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        deadline = time.monotonic() + 120
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not start")
            time.sleep(0.05)
        yield process
    finally:
        process.terminate()
        # JupyterLab sometimes waits for a thread of its own for ever.
        with suppress(subprocess.TimeoutExpired):
            process.wait(15)
        process.kill()
        process.wait()


@dataclass
class S3:
    endpoint: str
    is_minio: bool = True
    ca_bundle: str | None = None
    region: str = REGION

    @property
    def options(self):
        client = {"region_name": REGION} | ({"verify": self.ca_bundle} if self.ca_bundle else {})
        return {"key": KEY, "secret": SECRET, "endpoint_url": self.endpoint, "client_kwargs": client}

    @property
    def env(self):
        return {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": REGION,
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    @cached_property
    def client(self):
        import boto3
        from botocore.config import Config

        return boto3.client(
            "s3",
            endpoint_url=self.endpoint,
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            region_name=self.region,
            verify=self.ca_bundle,
            config=Config(signature_version="s3v4", retries={"max_attempts": 10}),
        )

    @property
    def arrow(self):
        from pyarrow.fs import S3FileSystem

        return S3FileSystem(access_key=KEY, secret_key=SECRET, region=REGION, endpoint_override=self.endpoint)

    def new_bucket(self):
        name = f"bucket-{uuid.uuid4().hex[:12]}"
        self.client.create_bucket(Bucket=name)
        return Bucket(self, name)


@dataclass
class Bucket:
    """Reached through boto3, so that tests do not take our own word for what is stored."""

    s3: S3
    name: str

    def url(self, key=""):
        return f"s3://{self.name}/{key}"

    def upload(self, path, key):
        """A file, or a folder's files."""
        for file in [path] if path.is_file() else filter(lambda each: each.is_file(), path.rglob("*")):
            target = key if file == path else f"{key}/{file.relative_to(path)}"
            self.s3.client.upload_file(str(file), self.name, target)
        return self.url(key)

    def put(self, key, data):
        self.s3.client.put_object(Bucket=self.name, Key=key, Body=data)
        return self.url(key)

    def get(self, key):
        return self.s3.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def keys(self, prefix=""):
        pages = self.s3.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return [each["Key"] for page in pages for each in page.get("Contents", [])]

    def download(self, prefix, folder):
        for key in self.keys(f"{prefix}/"):
            target = folder / key.removeprefix(f"{prefix}/")
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(self.get(key))
        return folder

    def open_uploads(self):
        def keys(prefix):
            found = self.s3.client.list_multipart_uploads(Bucket=self.name, Prefix=prefix)
            return [each["Key"] for each in found.get("Uploads", [])]

        # With no prefix, MinIO lists those of every bucket.
        return [key for key in sorted(set(keys(""))) if key in keys(key)]


@contextmanager
def s3_server(folder, *minio_flags, tls=None, region=None, port=None):
    """MinIO where it is on PATH, and moto's server otherwise. Only MinIO takes `tls` and a `region`."""
    port, minio = port or free_port(), shutil.which("minio")
    if minio:
        minio_flags += ("--certs-dir", str(tls.folder)) if tls else ()
        command = [minio, "server", str(folder), "--quiet", "--address", f"127.0.0.1:{port}", *minio_flags]
    else:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    env = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(folder.parent)}
    env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
    with running(command, port, env | ({"MINIO_REGION": region} if region else {})):
        yield S3(
            f"http{'s' * bool(tls)}://127.0.0.1:{port}", bool(minio), tls and tls.bundle, region or REGION
        )
