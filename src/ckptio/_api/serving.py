"""`ckptio.from_pretrained` and `ckptio.StorageReader`."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from ckptio._api.checkpoint import Checkpoint, model_of
from ckptio._api.opening import open
from ckptio._convert.companions import OtherFiles
from ckptio._core.errors import ArgumentError
from ckptio._core.options import Options
from ckptio._integrations import pretrained
from ckptio._integrations.torch_ranks import RankReader
from ckptio._repo.model import Model
from ckptio._storage.urls import Readable, StorageOptions


def _opened(source: Readable | Checkpoint, **how: Any) -> Model:
    if not isinstance(source, Checkpoint):
        return model_of(open(source, **how))
    for name in (name for name, value in how.items() if value is not None):
        raise ArgumentError(f"the checkpoint is open already: give {name} to ckptio.open")
    return model_of(source)


def from_pretrained(
    source: Readable | Checkpoint,
    cls: Any = None,
    *,
    strict: bool = True,
    allow: str | Iterable[str] = (),
    storage_options: StorageOptions | None = None,
    filesystem: Any = None,
    **options: Any,
) -> Any:
    """Load a transformers model, or its tokenizer or processor, with no copy of the weights on disk.

    Args:
        source: What `ckptio.open` takes, or a checkpoint, with any edits.
        cls: A class with `from_pretrained`, such as `AutoTokenizer`. By default, the config's architecture.
        strict: Refuse a missing weight, or one of another shape. Otherwise transformers makes a random one.
        allow: Go on despite doubts with these codes.
        storage_options, filesystem: As for `ckptio.open`.
        options: For transformers, such as `dtype` and `device_map`. No code from the repo runs without
            `trust_remote_code=True`.

    >>> import transformers
    >>> config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1)
    >>> transformers.GPT2LMHeadModel(config).save_pretrained("gpt2")
    >>> model = ckptio.from_pretrained("gpt2", dtype="bfloat16")
    >>> type(model).__name__, model.dtype
    ('GPT2LMHeadModel', torch.bfloat16)
    """
    allowing = Options().parse({"allow": allow})
    model = _opened(source, storage_options=storage_options, filesystem=filesystem)
    return pretrained.from_pretrained(model, OtherFiles, cls, strict, allowing, options)


class StorageReader(RankReader):
    """A reader for `torch.distributed.checkpoint.load`, with which each rank reads only its own slices.

    Values are cast to the dtypes of the state, and a quantised weight gives its values.

    Args:
        source: What `ckptio.open` takes, or a checkpoint, with any edits.
        allow: Go on despite doubts with these codes.
        storage_options, filesystem: As for `ckptio.open`.

    >>> import torch, torch.distributed.checkpoint as dcp
    >>> state = {"embed.weight": torch.empty(4, 3)}
    >>> dcp.load(state, storage_reader=ckptio.StorageReader("model"), no_dist=True)
    >>> state["embed.weight"][1]
    tensor([3., 4., 5.])
    """

    def __init__(
        self,
        source: Readable | Checkpoint,
        *,
        allow: str | Iterable[str] = (),
        storage_options: StorageOptions | None = None,
        filesystem: Any = None,
    ) -> None:
        opener = partial(_opened, storage_options=storage_options, filesystem=filesystem)
        super().__init__(source, opener, Options().parse({"allow": allow}))
