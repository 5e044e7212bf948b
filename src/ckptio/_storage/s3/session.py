"""From s3fs's options to a botocore client, which builds, signs and parses requests but sends none itself."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from datetime import datetime
from functools import cache
from typing import Any, ClassVar

from botocore import UNSIGNED, exceptions
from botocore.config import Config
from botocore.loaders import create_loader
from botocore.serialize import create_serializer
from botocore.session import Session
from botocore.utils import parse_timestamp

from ckptio._storage.accounts import Account
from ckptio._storage.web.settings import ConnectionSettings

sender: ContextVar[Callable[[Any, str], Any]] = ContextVar("sender")
"""Sends this thread's requests. It gets botocore's request and the operation's name."""

# With a loader of its own, each session would keep 13 MB of botocore's tables.
_loader = cache(create_loader)


def _config(options: Mapping[str, Any]) -> Any:
    given = options.get("config_kwargs", {})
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


class S3Account(Account):
    """It also keeps what has been learnt of its store. The client keeps the buckets' regions."""

    service, variables = "S3", ("AWS_",)
    files: ClassVar = {
        "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
        "AWS_CONFIG_FILE": "~/.aws/config",
    }
    network_errors = (exceptions.ConnectionError, exceptions.HTTPClientError)

    def __init__(self, options: Mapping[str, Any]) -> None:
        session, config = Session(profile=options.get("profile")), _config(options)
        session.register_component("data_loader", _loader(session.get_config_variable("data_path")))
        (parsers := session.get_component("response_parser_factory")).set_parser_defaults(
            timestamp_parser=_timestamp
        )
        arguments = {
            "aws_access_key_id": options.get("key") or options.get("username"),
            "aws_secret_access_key": options.get("secret") or options.get("password"),
            "aws_session_token": options.get("token"),
            "endpoint_url": options.get("endpoint_url"),
            "use_ssl": options.get("use_ssl", True),
            **options.get("client_kwargs", {}),
        }
        self.client = session.create_client("s3", config=config, **arguments)
        if (key := arguments["aws_access_key_id"]) and arguments["aws_secret_access_key"]:
            session.set_credentials(key, arguments["aws_secret_access_key"], arguments["aws_session_token"])
        self.credentials: Any = None if config.signature_version is UNSIGNED else session.get_credentials()
        self.serializer, self.parser = create_serializer("rest-xml", False), parsers.create_parser("rest-xml")
        self.client.meta.events.register(
            "before-send.s3",
            lambda request, event_name, **_: sender.get()(request, event_name.rpartition(".")[2]),
        )
        self.endpoint, self.anonymous = self.client.meta.endpoint_url, bool(options.get("anon"))
        proxy = config.proxies_config or {}
        self.settings = ConnectionSettings(
            verify=arguments.get("verify", session.get_config_variable("ca_bundle") or True),
            client_cert=config.client_cert,
            proxies=config.proxies,
            obeys_all_proxy=False,
            proxy_ca_bundle=proxy.get("proxy_ca_bundle"),
            proxy_client_cert=proxy.get("proxy_client_cert"),
        )
        # People set this for stores that reject the newer checksums.
        name = "request_checksum_calculation"
        wanted = options.get("config_kwargs", {}).get(name) or session.get_config_variable(name)
        self.checks_crc32 = wanted != "when_required"
        self.lacks = set[str]()
        """The calls and the conditions that the store does not have, by botocore's names."""
        self.routes: dict[str, Any] = {}
        """Each bucket's `Route`."""
        self.signatures: dict[str, tuple[str, dict[str, str], float]] = {}
        """The URL and headers of a signed GET, and when they expire, by path."""
