"""What the keys of a checkpoint's metadata mean, where a conversion can make them false."""

import re

from msgspec.structs import replace

from ckptio._formats.base import Metadata

# From kohya's scripts and Stability's ModelSpec. `ss_sd_model_hash` and the like describe another file.
_HASH_OF_DATA = re.compile(
    r"sshs_\w*hash|modelspec\.hash_\w+|((model|content|tensors?|weights?|data)[_.])?(hash|sha256|checksum)"
)


def has_hashes(metadata: Metadata) -> bool:
    return any(map(_HASH_OF_DATA.fullmatch, metadata.values))


def without_hashes(metadata: Metadata, stored: Metadata) -> Metadata:
    """Without the hashes of the data that came from the `stored` metadata. Those that the user set stay."""
    stale = {key for key in filter(_HASH_OF_DATA.fullmatch, metadata.values) if key in stored.values}
    kept = {k: value for k, value in metadata.values.items() if k not in stale or stored.values[k] != value}
    return replace(metadata, values=kept)
