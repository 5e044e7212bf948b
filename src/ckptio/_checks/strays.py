"""The files beside a model that a loader would mix into it, if it globs for weights as vLLM does."""

from collections.abc import Iterator

from ckptio._core.errors import FormatError
from ckptio._repo import filenames, shards
from ckptio._repo.config import WEIGHTS_KEY, Config
from ckptio._repo.filenames import ADAPTER_STEM, GLOBBED, NATIVE_STEM, WeightName
from ckptio._repo.inputs import WeightFiles


def _stands_apart(name: WeightName, own: WeightName) -> bool:
    """Whether publishers keep such a file beside a model: a variant, an adapter, or Mistral's own copy."""
    is_variant = name.is_known_variant and name.variant not in ("", own.variant)
    return is_variant or name.stem == ADAPTER_STEM or name.stem.startswith(NATIVE_STEM)


def _repeats_tensors(weights: WeightFiles, file: str) -> bool:
    try:
        names = shards.open_file((weights.folder / file).file(), None).contents.tensors
    except FormatError:  # A `.bin` file may be anything, but the loader would stop at a damaged safetensors.
        return file.endswith(GLOBBED[0])
    return not names.keys().isdisjoint(weights.contents.tensors)


def strays(weights: WeightFiles) -> Iterator[str]:
    """The names of the shards that have no index, and of the files with other values for its tensors."""
    own, listing = weights.name, weights.listing
    if own is None or listing is None or own.extension not in GLOBBED:
        return
    found = filenames.weights_among(listing.files)
    indexed = {name.family for name in found.values() if name.role == "index"}
    # The model's index filters the files of its own format.
    extensions = {GLOBBED[0], own.extension} - {own.extension if own.family in indexed else ""}
    used = {file.location.name for file in weights.files}
    for file, name in sorted(found.items()):
        if file in used or name.role == "index" or name.extension not in extensions:
            continue
        if name.role == "shard" and name.family not in indexed:
            yield file
        elif name.extension == own.extension and not _stands_apart(name, own):
            # diffusers and PEFT load their files by name.
            is_globbed = own.stem in filenames.TRANSFORMERS_STEMS and own.is_known_variant
            is_named = WEIGHTS_KEY in (Config(weights.config_file).readable or {})
            if is_globbed and not is_named and _repeats_tensors(weights, file):
                yield file
