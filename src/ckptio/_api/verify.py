"""`ckptio.verify`."""

import os
from contextlib import closing
from functools import partial
from typing import Any

from ckptio._bulk.audit import audit
from ckptio._convert.verify import Verification, verify_one
from ckptio._core.limits import Limits
from ckptio._storage.urls import Readable, StorageOptions, is_open_file, locate


def verify(
    url: Readable,
    *,
    deep: bool = False,
    storage_options: StorageOptions | None = None,
    filesystem: Any = None,
    limits: Limits | None = None,
) -> Verification:
    """Check the headers, lengths and index of a checkpoint, or of every repo under a prefix.

    Damage is a problem in the result. Failing to reach the files at all is an error. Under a prefix, a repo
    that cannot be reached goes into the result's `errors`, and the others are still checked.

    Args:
        url: A file, a folder, an index, a Hub repo or a prefix; or an open file.
        deep: Also read the data, and check every checksum there is.
        storage_options: The credentials and settings of the store.
        filesystem: A ready fsspec or pyarrow filesystem, in place of `storage_options`.
        limits: Caps on what a file or a server may ask of ckptio.

    >>> ckptio.verify("model").ok
    True
    >>> [repo.ok for repo in ckptio.verify(".").repos]
    [True, True, True]
    """
    place = partial(locate, url, storage_options, limits, filesystem)
    with closing((location := place()).store):
        location.store.use_cache(False)  # A copy says nothing of the files themselves.
        of_prefix = None if is_open_file(url) else audit(os.fspath(url), location, place, deep)
        return verify_one(location, deep) if of_prefix is None else of_prefix
