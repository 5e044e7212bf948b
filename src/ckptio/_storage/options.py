"""The storage options that our own stores read: their names, their types and their nesting."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from ckptio._core.errors import ArgumentError
from ckptio._storage.addresses import KINDS
from ckptio._storage.chains import is_protocol

TEXT = (str,), "text"
TABLE = (Mapping,), "a dict, which on the command line is NAME.KEY=VALUE"
VERIFY = (bool, str, os.PathLike), "true, false or the path of a CA bundle"
SWITCH = (int,), "true or false"

# Those that say where to connect and as whom. They tell one store's options from another's.
_NAMES = {
    "http": {"headers", "verify", "client_kwargs"},
    "hf": {"token", "endpoint", "revision", "headers", "verify"},
    "s3": {
        *("key", "secret", "token", "username", "password", "profile", "session", "anon", "endpoint_url"),
        *("use_ssl", "requester_pays", "client_kwargs", "config_kwargs", "s3_additional_kwargs"),
    },
    "gs": {"token", "project", "access", "endpoint_url", "requester_pays", "session_kwargs"},
    "az": {
        *("account_name", "account_key", "account_host", "connection_string", "sas_token", "credential"),
        *("client_id", "client_secret", "tenant_id", "anon"),
    },
}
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


def checked(options: Mapping[str, Any], **kinds: tuple[tuple[type, ...], str]) -> dict[str, Any]:
    """The options that are set, once those named in `kinds` are known to be of their kind."""
    given = {name: value for name, value in options.items() if value is not None}
    for name, (types, wanted) in kinds.items():
        if name in given and not isinstance(given[name], types):
            # The value may be a secret.
            raise ArgumentError(f"the storage option {name} takes {wanted}")
    return given
