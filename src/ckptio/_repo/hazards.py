"""Files that are unwise to pass on: pickles, which run code in most loaders, and secrets."""

import re
from collections.abc import Iterator, Mapping

from ckptio._model.errors import quote_list
from ckptio._repo import filenames
from ckptio._storage.store import File

_PICKLE = re.compile(r".+\.(pkl|pickle|joblib|dill|pt|pth|ckpt|(pth?|ckpt)\.tar)|(__\d+)?\.metadata", re.I)
_SECRET = re.compile(
    r".*\.env|\.env\.(?!example|sample|template).+|\.(envrc|netrc|npmrc|pypirc|git-credentials|s3cfg|boto)"
    r"|id_(rsa|dsa|ecdsa|ed25519)|.+\.(pem|key|p12|pfx)|\.?(hf_)?token(\.txt)?"
    r"|(credentials|secrets?|service[_-]account)(\.(json|ya?ml|toml|ini|txt))?",
    re.I,
)


def may_be_pickle(name: str) -> bool:
    return _PICKLE.fullmatch(name) is not None or name.lower().endswith(".bin")


def is_pickle(file: File) -> bool:
    """By its name, and by its first bytes where that is a `.bin` which PyTorch's tools did not name."""
    name = file.location.name
    if not name.lower().endswith(".bin"):
        return may_be_pickle(name)
    if filenames.is_leftover(name) or name.startswith(
        ("pytorch_", "diffusion_pytorch_model", filenames.ADAPTER_STEM)
    ):
        return True
    head = file.head()
    return re.match(rb"\x80[\x02-\x05]", head) is not None or (head[:2] == b"PK" and b".pkl" in head[:1024])


def warnings_about(carried: Mapping[str, File]) -> Iterator[str]:
    if pickles := [path for path, file in carried.items() if is_pickle(file)]:
        yield f"carried over {quote_list(pickles)} unconverted: loading a pickle can run code"
    if secrets := [path for path in carried if _SECRET.fullmatch(path.rpartition("/")[2])]:
        yield f"carried over {quote_list(secrets)}, which may hold secrets: check before you publish it"
