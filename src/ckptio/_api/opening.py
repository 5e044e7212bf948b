"""`ckptio.open` and `ckptio.average`."""

from collections.abc import Iterable
from typing import Any

from ckptio._addresses.owners import assign
from ckptio._api.checkpoint import Checkpoint, from_model, model_of
from ckptio._api.editing import warning_of_doubts
from ckptio._core.errors import ArgumentError
from ckptio._core.limits import Limits
from ckptio._core.notes import warn_of
from ckptio._core.shared_options import SharedOptions
from ckptio._formats import registry
from ckptio._repo.opening import open_model
from ckptio._storage.urls import Readable, StorageOptions, Url, locate


def open(
    url: Readable,
    *,
    format: str | None = None,
    storage_options: StorageOptions | None = None,
    filesystem: Any = None,
    limits: Limits | None = None,
    cache: bool | Url | None = None,
) -> Checkpoint:
    """List a file, a folder, an index or a Hub repo from its headers. No tensor data is read.

    Args:
        url: A path; a URL such as `s3://bucket/model`, `https://…` or `hf://owner/repo`; or an open file.
        format: Read the files as this format. By default, their content decides.
        storage_options: The credentials and settings of the store, as fsspec spells them.
        filesystem: A ready fsspec or pyarrow filesystem, in place of `storage_options`.
        limits: Caps on what a file or a server may ask of ckptio.
        cache: True or a folder, to keep what is fetched on disk. By default, CKPTIO_CACHE decides.

    >>> ckpt = ckptio.open("model")
    >>> list(ckpt)
    ['embed.weight', 'layers.0.q_proj.weight']
    """
    if format is not None:
        registry.named(format)
    if isinstance(storage_options, SharedOptions):
        storage_options = assign(storage_options, [url])
    location = locate(url, storage_options, limits, filesystem)
    location.store.use_cache(cache)
    model = open_model(location, format)
    warn_of(model.source.notes if model.source else ())
    return from_model(model)


def average(checkpoints: Iterable[Url | Checkpoint], weights: Iterable[float] | None = None) -> Checkpoint:
    """The weighted mean of checkpoints with the same names and shapes, lazily, in the first one's dtypes.

    Adapters are refused. Configs or vocabularies that differ are a doubt, which warns here, and stops a
    conversion.

    Args:
        checkpoints: URLs or checkpoints. The config, the other files and all but floats come from the first.
        weights: One number for each, which are normalised. By default they are equal.

    >>> ckptio.average(["model", "tuned"])["embed.weight"][0].to_numpy()
    array([0.5, 1.5, 2.5], dtype=float32)
    """
    from ckptio._edits.average import averaged, checked_weights

    if isinstance(checkpoints, str | Checkpoint):
        raise ArgumentError("average takes a list of checkpoints or URLs")
    given = list(checkpoints)
    numbers = checked_weights(weights, len(given))
    models = [model_of(each if isinstance(each, Checkpoint) else open(each)) for each in given]
    return from_model(warning_of_doubts(averaged(models, numbers), *models))
