"""A model's config as a lazy value, and the edits that keep it true of the weights."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from ckptio._core.caching import cached_attribute
from ckptio._core.errors import AccessDeniedError, FormatError, LimitError, NotFoundError
from ckptio._core.json import read_object
from ckptio._storage.store import File, Location

Json = dict[str, Any]
WEIGHTS_KEY = "transformers_weights"
"""If a config has it, transformers loads the file that it names, and no other."""
ROPE_KEYS = ("rope_parameters", "rope_theta", "partial_rotary_factor", "rope_scaling")
"""transformers 5 saves only the first, so any other beside it was added later."""
_MODEL_KEYS = {"model_type", "architectures", "_class_name", "peft_type"}
_DTYPES = ("float16", "bfloat16", "float32", "float64")


def read_json(file: File, *, finite: bool = True) -> Json:
    return read_object(file, file.limits, finite=finite)


def json_if_present(location: Location) -> Json | None:
    file = location.file()
    try:
        file.head()
    except NotFoundError:
        return None
    except AccessDeniedError:
        # A link signed for one file says nothing of its neighbours.
        if location.store.portable:
            raise
        return None
    return read_json(file, finite=False)


class ConfigFile:
    """A config where it is stored. It is read once, on first use, for all the models made from it."""

    def __init__(self, location: Location) -> None:
        self.location = location

    @cached_attribute
    def value(self) -> Json | None:
        # While the file is held its store remembers the bytes, so carrying it over takes no second request.
        self._held = self.location.file()
        return json_if_present(self.location)


@dataclass(frozen=True)
class Config:
    """A stored or a given config, with the edits to apply once somebody asks for it."""

    file: ConfigFile | None = None
    given: Json | None = None
    """What the user set. It takes the file's place."""
    edits: tuple[Callable[[Json], Json], ...] = ()
    is_required: bool = False
    """Whether the output must have it even where the source's own files are not carried over."""

    @property
    def value(self) -> Json | None:
        """The config that goes with the tensors as they are now. It may take a request."""
        config = self.file.value if self.file and self.given is None else self.given
        config = {} if config is None and self.is_required else config
        for edit in self.edits:
            config = None if config is None else edit(config)
        return config

    @property
    def readable(self) -> Json | None:
        """The value, or None if the file is damaged."""
        try:
            return self.value
        except (FormatError, LimitError):
            return None

    @property
    def known(self) -> Json | None:
        """The value, or None if it would take a request."""
        is_unread = self.file and self.given is None and "value" not in vars(self.file)
        return None if is_unread else self.value

    def edited(self, edit: Callable[[Json], Json], *, required: bool = False) -> "Config":
        return replace(self, edits=(*self.edits, edit), is_required=self.is_required or required)

    def replaced(self, value: Json) -> "Config":
        return Config(self.file, value, (), True)

    def after(self, base: "Config") -> "Config":
        """This config, or if it has only edits, those applied to `base`."""
        if self.file or self.given is not None:
            return replace(self, file=self.file or base.file)
        return replace(base, edits=base.edits + self.edits, is_required=base.is_required or self.is_required)


def names_a_model(config: Json | None) -> bool:
    """Whether the config says which architecture it is for, as a trainer's settings do not."""
    return not _MODEL_KEYS.isdisjoint(config or ())


def rope_in(config: Json, keys: Iterable[str]) -> Json:
    """The rotary embedding's settings under these of the `ROPE_KEYS`. The later take precedence."""
    rope: Json = {"partial_rotary_factor": 1, "rope_type": "default"}
    for key in keys:
        part = value if isinstance(value := config.get(key), dict) else {key: value}
        part = part | {"type": None, "rope_type": part.get("rope_type") or part.get("type")}
        rope |= {name: each for name, each in part.items() if each is not None}
    return rope


def rope_of(config: Json) -> Json:
    """The rotary embedding's settings as transformers 5 reads them, in its spelling or in version 4's.

    It takes a `rope_scaling` in place of the whole of `rope_parameters`.
    """
    nested = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    return rope_in(config, ("rope_theta", "partial_rotary_factor", nested))


def with_dtype(config: Json, dtype: str, *, is_nested: bool = False) -> Json:
    """The config of the same model after a cast."""
    if dtype not in _DTYPES or "peft_type" in config:
        return config
    changed = {
        key: with_dtype(each, dtype, is_nested=True)
        if key.endswith("_config") and type(each) is dict
        else each
        for key, each in config.items()
    }
    # Older transformers reads one key, and newer the other. diffusers warns of keys that it does not know.
    keys = ("dtype", "torch_dtype")
    if not (is_nested or "_class_name" in config) or any(config.get(key) in _DTYPES for key in keys):
        changed |= dict.fromkeys(keys, dtype)
    return changed


def naming_weights(config: Json | None, file: str | None) -> Json | None:
    """The config, made true of new weights. `file` is None where transformers would not accept its name."""
    if config is None or config.get(WEIGHTS_KEY) is None:
        return config
    return config | {WEIGHTS_KEY: file} if file else {k: v for k, v in config.items() if k != WEIGHTS_KEY}


def rewritten(config: Json | None, stored: Json | None) -> bytes | None:
    """The new config.json, or None if the `stored` one still holds, and can keep its own bytes."""
    if config is None or json.dumps(config, sort_keys=True) == json.dumps(stored, sort_keys=True):
        return None
    return json.dumps(config, indent=2).encode() + b"\n"
