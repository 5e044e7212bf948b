"""A bucket on the GCS mock and a container on Azurite, each seen through its maker's own client."""

import os
import shutil
import uuid
from base64 import b64encode
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from support.servers import free_port, running

# Without these, gcsfs asks the metadata server where it runs, even if it is anonymous, and sets up gRPC.
os.environ |= {"NO_GCE_CHECK": "true", "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false"}
for name in [name for name in os.environ if name.startswith(("AZURE_", "GOOGLE_", "STORAGE_EMULATOR_"))]:
    del os.environ[name]

ACCOUNT, KEY = "ckptio", b64encode(b"a dummy key for Azurite").decode()


@contextmanager
def azurite(folder, *flags):
    if not shutil.which("azurite-blob"):
        pytest.skip("azurite-blob is not on PATH: install azurite with npm")
    port = free_port()
    command = ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", str(port), "--location", str(folder)]
    command += ["--disableTelemetry", "--silent", "--skipApiVersionCheck", *map(str, flags)]
    with running(command, port, {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}):
        yield SimpleNamespace(endpoint=f"http{'s' if '--cert' in flags else ''}://127.0.0.1:{port}")


class _Cloud:
    """`options` lead to the server, or through the relay if there is one."""

    def __init__(self, server, relay):
        self.server, self.relay, self.name = server, relay, f"box-{uuid.uuid4().hex[:12]}"
        self.endpoint = relay.url().rstrip("/") if relay else server.endpoint

    def url(self, key=""):
        return f"{self.scheme}://{self.name}/{key}"

    def upload(self, folder, key):
        for file in folder.iterdir():
            self.put(f"{key}/{file.name}", file.read_bytes())
        return self.url(key)


class Gcs(_Cloud):
    scheme = "gs"

    def __init__(self, server, relay=None):
        from google.auth.credentials import AnonymousCredentials
        from google.cloud.storage import Client

        super().__init__(server, relay)
        server.buckets[self.name] = {}
        self.options = {"token": "anon", "project": "dummy", "endpoint_url": self.endpoint}
        client = Client("dummy", AnonymousCredentials(), client_options={"api_endpoint": server.endpoint})
        self.client = client.bucket(self.name)

    def put(self, key, data, **settings):
        blob = self.client.blob(key)
        for name, value in settings.items():
            setattr(blob, name, value)
        blob.upload_from_string(data)
        return self.url(key)

    def get(self, key):
        return self.client.blob(key).download_as_bytes(checksum=None)

    def remove(self, key):
        self.client.delete_blob(key)

    def names(self):
        return [blob.name for blob in self.client.list_blobs()]

    def filesystem(self):
        from gcsfs import GCSFileSystem

        return GCSFileSystem(**self.options)

    @staticmethod
    def is_listing(call):
        return call.method == "GET" and call.key.endswith("/o")

    @staticmethod
    def is_write(call):
        return call.method == "POST"

    @staticmethod
    def denial():
        return 403, {}, b'{"error": {"code": 403, "message": "Permission denied (or it may not exist)."}}'


class Azure(_Cloud):
    scheme = "az"

    def __init__(self, server, relay=None, **settings):
        from azure.storage.blob import ContainerClient

        super().__init__(server, relay)
        self.options = self.reached_by(f"AccountName={ACCOUNT};AccountKey={KEY}")
        credential = {"account_name": ACCOUNT, "account_key": KEY}
        self.client = ContainerClient(f"{server.endpoint}/{ACCOUNT}", self.name, credential, **settings)
        self.client.create_container()

    def reached_by(self, credentials):
        return {"connection_string": f"BlobEndpoint={self.endpoint}/{ACCOUNT};{credentials}"}

    def put(self, key, data, **settings):
        self.client.upload_blob(key, data, overwrite=True, **settings)
        return self.url(key)

    def get(self, key):
        return self.client.download_blob(key).readall()

    def remove(self, key):
        self.client.delete_blob(key)

    def names(self):
        return [blob.name for blob in self.client.list_blobs()]

    def filesystem(self):
        from adlfs import AzureBlobFileSystem

        return AzureBlobFileSystem(**self.options)

    @staticmethod
    def is_listing(call):
        return call.query.get("comp") == "list"

    @staticmethod
    def is_write(call):
        return call.method == "PUT"

    @staticmethod
    def denial():
        return 403, {"x-ms-error-code": "AuthorizationPermissionMismatch"}, b""
