"""From s3fs's options to a botocore client, which builds, signs and parses requests but sends none itself."""

import os
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any

from botocore import UNSIGNED
from botocore.config import Config
from botocore.credentials import CredentialResolver, RefreshableCredentials
from botocore.session import Session
from botocore.utils import parse_timestamp

from ckptio._core.errors import ArgumentError, StorageError
from ckptio._storage.clients import Clients
from ckptio._storage.options import SWITCH, TABLE, TEXT, VERIFY, checked
from ckptio._storage.redact import redact
from ckptio._storage.web.settings import ConnectionSettings

sender: ContextVar[Callable[[Any, str], Any]] = ContextVar("sender")
"""Sends this thread's requests. It gets botocore's request and the operation's name."""

_KINDS = {
    **dict.fromkeys(("key", "secret", "token", "username", "password", "profile", "endpoint_url"), TEXT),
    **dict.fromkeys(("client_kwargs", "config_kwargs", "s3_additional_kwargs"), TABLE),
    **dict.fromkeys(("use_ssl", "requester_pays", "local_expiry_check"), SWITCH),
}
# s3fs's settings for its own files, caches and event loop, which have no meaning here.
_IGNORED = {
    *("default_block_size", "default_fill_cache", "default_cache_type", "version_aware", "cache_regions"),
    *("asynchronous", "loop", "max_concurrency", "fixed_upload_size", "skip_instance_cache"),
    *("use_listings_cache", "listings_expiry_time", "max_paths"),
}
_SESSION_OPTIONS = {"profile", "session_vars", "event_hooks", "include_builtin_handlers"}


@dataclass(repr=False)
class Connection:
    """One set of options in one process, and what has been learnt with it. The client keeps the regions."""

    client: Any
    settings: ConnectionSettings
    options: Mapping[str, Any]
    checks_crc32: bool
    lacks_conditions: set[str] = field(default_factory=set)
    """The conditions that the store does not have for a write, by botocore's names."""
    signatures: dict[str, tuple[str, dict[str, str], float]] = field(default_factory=dict)
    """The URL and headers of a signed GET, and when they expire, by path."""


_connections = Clients[Connection]()


def check_options(options: Mapping[str, Any]) -> dict[str, Any]:
    given = checked(options, **_KINDS)
    checked(given.get("client_kwargs", {}), verify=VERIFY, region_name=TEXT)
    checked(given.get("config_kwargs", {}), proxies=TABLE, proxies_config=TABLE, s3=TABLE)
    if misplaced := {"region", "region_name"}.intersection(given):
        raise ArgumentError(f"S3 has no option {misplaced.pop()!r}: set region_name inside client_kwargs")
    if unknown := sorted(given.keys() - _KINDS.keys() - _IGNORED - _SESSION_OPTIONS - {"anon", "session"}):
        raise StorageError(f"S3 has no storage option {unknown[0]!r}")
    return given


class _BorrowedCredentials:
    """Provides the credentials of a caller's aiobotocore session, which s3fs takes as `session`."""

    METHOD = "aiobotocore"

    def __init__(self, session: Any) -> None:
        self._session = session

    def current(self) -> Any:
        from fsspec.asyn import get_loop, sync

        return sync(get_loop(), self._session.get_credentials)

    def _fetch(self) -> dict[str, str] | None:
        from fsspec.asyn import get_loop, sync

        if (credentials := self.current()) is None:
            return None
        # botocore refreshes 15 minutes before the expiry, so it asks the session again after one.
        expiry = (datetime.now(UTC) + timedelta(minutes=16)).isoformat()
        return {**sync(get_loop(), credentials.get_frozen_credentials)._asdict(), "expiry_time": expiry}

    def load(self) -> Any:
        found = self._fetch()
        return found and RefreshableCredentials.create_from_metadata(found, self._fetch, self.METHOD)


def _session(options: Mapping[str, Any]) -> Any:
    given = options.get("session")
    if given is None:
        return Session(**{name: options[name] for name in _SESSION_OPTIONS.intersection(options)})
    session = Session(profile=given.profile)
    session.register_component("config_store", given.get_component("config_store"))
    session.register_component("credential_provider", CredentialResolver([_BorrowedCredentials(given)]))
    return session


def _config(options: Mapping[str, Any]) -> Any:
    # aiobotocore's additions are about its own HTTP client.
    aiohttp_only = ("connector_args", "http_session_cls")
    given = {
        name: value for name, value in options.get("config_kwargs", {}).items() if name not in aiohttp_only
    }
    forced = {
        "retries": {"mode": "standard", "total_max_attempts": 1},
        # Each upload brings a checksum of ours, which is far cheaper than a signed SHA-256.
        "s3": {"payload_signing_enabled": False, **given.get("s3", {})},
        "request_checksum_calculation": "when_required",
        "response_checksum_validation": "when_required",
    }
    return Config(**given | forced | ({"signature_version": UNSIGNED} if options.get("anon") else {}))


def _timestamp(value: Any) -> Any:
    """Parse a time quickly. botocore's own parser takes most of the time of a long listing."""
    try:
        parsed = datetime.fromisoformat(value) if value.endswith("Z") else None
    except (ValueError, AttributeError):
        parsed = None
    return parsed or parse_timestamp(value)


def _new_connection(options: Mapping[str, Any]) -> Connection:
    session, config = _session(options), _config(options)
    session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=_timestamp)
    arguments = {
        "aws_access_key_id": options.get("key") or options.get("username"),
        "aws_secret_access_key": options.get("secret") or options.get("password"),
        "aws_session_token": options.get("token"),
        "endpoint_url": options.get("endpoint_url"),
        "use_ssl": options.get("use_ssl", True),
        **checked(options.get("client_kwargs", {})),
    }
    client = session.create_client("s3", config=config, **arguments)
    client.meta.events.register(
        "before-send.s3",
        lambda request, event_name, **_: sender.get()(request, event_name.rpartition(".")[2]),
    )
    proxy = config.proxies_config or {}
    settings = ConnectionSettings(
        verify=arguments.get("verify", session.get_config_variable("ca_bundle") or True),
        client_cert=config.client_cert,
        proxies=config.proxies,
        obeys_all_proxy=False,
        proxy_ca_bundle=proxy.get("proxy_ca_bundle"),
        proxy_client_cert=proxy.get("proxy_client_cert"),
    )
    # People set this for stores that reject the newer checksums.
    wanted = options.get("config_kwargs", {}).get("request_checksum_calculation")
    crc32 = (wanted or session.get_config_variable("request_checksum_calculation")) != "when_required"
    return Connection(client, settings, options, crc32)


def connect(options: Mapping[str, Any]) -> Connection:
    """The connection for these options and AWS_* variables. Only the first call for them is costly."""
    variables = {name: os.environ[name] for name in os.environ if name.startswith("AWS_")}
    anew, session = bool(options.get("skip_instance_cache")), options.get("session")
    try:
        # A session may have been given other credentials since the last call.
        borrowed = _BorrowedCredentials(session).current() if session and not options.get("anon") else None
        return _connections.get((options, variables, borrowed), lambda: _new_connection(options), anew=anew)
    except Exception as error:
        raise StorageError(f"cannot set up S3: {redact(error)}") from None
