"""Which files are pickles, or archives of them, whether or not ckptio can read them."""

import re

from ckptio._core.blobs import Source

_CERTAIN = re.compile(
    r".+\.(pkl|pickle|joblib|dill|pt|pth|ckpt|(pth?|ckpt)\.tar)|(__\d+)?\.metadata"
    r"|(pytorch_|diffusion_pytorch_model|adapter_model).*\.bin",
    re.I,
)


def may_be_pickle(name: str) -> bool:
    return _CERTAIN.fullmatch(name) is not None or name.lower().endswith(".bin")


def is_pickle(name: str, source: Source) -> bool:
    """Whether a file holds a pickle: by its name, or for a `.bin` of another name by its first bytes."""
    if _CERTAIN.fullmatch(name):
        return True
    if not may_be_pickle(name):
        return False
    head = source.head()
    return re.match(rb"\x80[\x02-\x05]", head) is not None or (head[:2] == b"PK" and b".pkl" in head[:1024])
