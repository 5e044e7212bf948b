"""The storage options that our own stores read: their names, their types and their nesting."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ckptio._addresses.chains import is_protocol
from ckptio._addresses.parts import KINDS
from ckptio._core.errors import ArgumentError


class _Takes(NamedTuple):
    types: Any
    wanted: str


_TEXT, _SWITCH, _ANY = _Takes(str, "text"), _Takes(int, "true or false"), _Takes(object, "")
_TABLE = _Takes(Mapping, "a dict, which on the command line is NAME.KEY=VALUE")
_VERIFY = _Takes(bool | str | os.PathLike, "true, false or the path of a CA bundle")


def _each(takes: _Takes, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), takes)


# What each of our stores understands. A plain value is the only one that it does, and a dict lists the keys.
_UNDERSTOOD: dict[str, dict[str, Any]] = {
    "http": {"headers": _TABLE, "verify": _VERIFY, "client_kwargs": {"headers": _TABLE, "trust_env": True}},
    "hf": _each(_TEXT, "endpoint revision") | {"token": _ANY, "headers": _TABLE, "verify": _VERIFY},
    "s3": _each(_TEXT, "key secret token username password profile endpoint_url")
    | _each(_SWITCH, "anon use_ssl requester_pays local_expiry_check")
    | {
        "s3_additional_kwargs": _TABLE,
        "client_kwargs": _each(_TEXT, "aws_access_key_id aws_secret_access_key aws_session_token")
        | {"region_name": _TEXT, "endpoint_url": _TEXT, "use_ssl": _SWITCH, "verify": _VERIFY},
        # The rest of botocore's settings are for its own connections and retries.
        "config_kwargs": _each(_TABLE, "proxies proxies_config s3")
        | _each(
            _ANY, "region_name signature_version user_agent user_agent_extra user_agent_appid client_cert"
        )
        | _each(_ANY, "use_dualstack_endpoint use_fips_endpoint request_checksum_calculation")
        | {"response_checksum_validation": "when_required"},
    },
    "gs": _each(_TEXT, "access endpoint_url")
    | {
        "token": _ANY,
        "project": _Takes(str | int, "text"),  # The command line reads a project's number as a number.
        "requester_pays": _Takes(int | str, "true, false or the project to bill"),
        "session_kwargs": {"trust_env": True},
    },
    "az": _each(_TEXT, "account_name account_key account_host connection_string sas_token")
    | _each(_TEXT, "client_id client_secret tenant_id")
    | {"anon": _SWITCH, "credential": _ANY},
}
_EVERYWHERE = {"skip_instance_cache": _SWITCH, "encoded": True} | dict.fromkeys(
    ("use_listings_cache", "version_aware", "asynchronous"), False
)
ONLY_OURS = {"http": {"verify"}, "hf": {"revision", "headers", "verify"}}
"""The options that fsspec's filesystem lacks."""
# Those that say where to connect and as whom. They tell one store's options from another's.
_NAMES = {kind: {*table, *["session"] * (kind == "s3")} for kind, table in _UNDERSTOOD.items()}
_ALL_NAMES = set[str]().union(*_NAMES.values())


def foreign_names(kind: str, options: Mapping[str, Any]) -> list[str]:
    """The options that are another of our stores', and not this one's. Other filesystems may take any."""
    theirs = _ALL_NAMES - _NAMES.get(kind, _ALL_NAMES)
    return sorted(name for name, value in options.items() if name in theirs and value is not None)


def only_kind(options: Mapping[str, Any]) -> str | None:
    """The kind of store that the options are for, if their names fit no other."""
    kinds = [kind for kind in _NAMES if not foreign_names(kind, options)]
    return kinds[0] if len(kinds) == 1 else None


def is_section(name: str, value: object) -> bool:
    """Whether this is a dict of options under a scheme, as fsspec takes them for the links of a chain."""
    return isinstance(value, Mapping) and name not in _ALL_NAMES and (name in KINDS or is_protocol(name))


def flattened(options: Mapping[str, Any], kind: str) -> dict[str, Any]:
    """The options for one kind of store: those under its schemes, and those under none."""
    sections = [name for name, value in options.items() if is_section(name, value)]
    own = (options[name] for name in sections if KINDS.get(name, name) == kind)
    return merged([*own, {name: value for name, value in options.items() if name not in sections}])


def merged(sets: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """The options of all the sets, at any depth. A later one's come first."""
    result: dict[str, Any] = {}
    for name, value in (item for each in sets for item in each.items()):
        is_in_both = isinstance(value, Mapping) and isinstance(result.get(name), Mapping)
        result[name] = merged([result[name], value]) if is_in_both else value
    return result


def without_unset(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are not None. So are those of `client_kwargs`, which override the others."""
    given = {name: value for name, value in options.items() if value is not None}
    if isinstance(nested := given.get("client_kwargs"), Mapping):
        given["client_kwargs"] = without_unset(nested)
    return given


def _beyond(table: Mapping[str, Any], options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        takes = _TABLE if isinstance(rule := table.get(name), dict) else rule
        if not isinstance(takes, _Takes):
            yield from [name] * (value != rule)
        elif value is not None and not isinstance(value, takes.types):
            raise ArgumentError(f"the storage option {name} takes {takes.wanted}")  # The value may be secret.
        elif isinstance(rule, dict) and value:
            yield from (f"{name}.{each}" for each in _beyond(rule, value))


def not_understood(kind: str, url: str, options: Mapping[str, Any]) -> list[str]:
    """What our store of this kind would not obey. It raises for an option's value of the wrong type."""
    if kind == "s3" and (misplaced := {"region", "region_name"}.intersection(options)):
        raise ArgumentError(f"S3 has no option {misplaced.pop()!r}: set region_name inside client_kwargs")
    found = list(_beyond(_EVERYWHERE | _UNDERSTOOD[kind], options))
    if kind == "gs" and os.environ.get("GOOGLE_API_USE_CLIENT_CERTIFICATE", "").lower() == "true":
        found.append("a client certificate")
    return found + ["a version"] * (kind == "az" and "?versionid=" in url)
