"""From gcsfs's options to an endpoint and credentials."""

from collections.abc import Mapping
from typing import Any, ClassVar
from urllib.parse import urlencode

from gcsfs.core import GCSFileSystem
from google.auth.credentials import Credentials
from google.auth.exceptions import RefreshError, TransportError
from google.auth.transport.requests import Request

from ckptio._storage.cloud.store import CloudAccount


class GcsAccount(CloudAccount):
    service = "GCS"
    variables = ("GOOGLE_", "GCSFS_", "CLOUDSDK_", "STORAGE_EMULATOR_HOST")
    files: ClassVar = {
        "GOOGLE_APPLICATION_CREDENTIALS": "~/.config/gcloud/application_default_credentials.json"
    }
    network_errors = (TransportError,)

    def __init__(self, options: Mapping[str, Any]) -> None:
        if not isinstance(options.get("token", ""), str | dict | Credentials):
            raise ValueError("token takes text, a dict or google-auth's credentials")
        if not options.get("endpoint_url", "http://").lower().startswith(("http://", "https://")):
            raise ValueError("endpoint_url takes a URL that starts with http:// or https://")
        fs = GCSFileSystem(**{**options, **self.forced})
        self.endpoint = fs.base.removesuffix("storage/v1/").rstrip("/")
        self._credentials = fs.credentials
        self.anonymous = fs.credentials.credentials is None
        payer = fs.requester_pays if isinstance(fs.requester_pays, str) else fs.project
        self._query = urlencode({"userProject": payer}) if fs.requester_pays and payer else ""

    def renew(self) -> bool:
        try:
            with self._credentials.lock:
                self._credentials.credentials.refresh(Request())
        except RefreshError as error:
            if error.retryable:
                raise
            return False
        return True

    def query(self) -> str:
        return self._query

    def authorize(self, method: str, url: str, headers: Mapping[str, str]) -> Mapping[str, str]:
        added: dict[str, str] = {}
        self._credentials.apply(added)
        return added
