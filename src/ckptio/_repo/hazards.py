"""Files that are unwise to pass on: pickles, which run code in most loaders, and secrets."""

import re
from collections.abc import Iterator, Mapping

from ckptio._core.errors import quote_list
from ckptio._core.notes import Note, noted
from ckptio._formats.pickle import files as pickles
from ckptio._repo import filenames
from ckptio._storage.store import File

_SECRET = re.compile(
    r".*\.env|\.env\.(?!example|sample|template).+|\.(envrc|netrc|npmrc|pypirc|git-credentials|s3cfg|boto)"
    r"|id_(rsa|dsa|ecdsa|ed25519)|.+\.(pem|key|p12|pfx)|\.?(hf_)?token(\.txt)?"
    r"|(credentials|secrets?|service[_-]account)(\.(json|ya?ml|toml|ini|txt))?",
    re.I,
)


def is_pickle(file: File) -> bool:
    name = file.location.name
    # A trainer pickles its own state, so that takes no request to know.
    return pickles.may_be_pickle(name) if filenames.is_leftover(name) else pickles.is_pickle(name, file)


def notes_on(carried: Mapping[str, File]) -> Iterator[Note]:
    if pickled := [path for path, file in carried.items() if is_pickle(file)]:
        text = f"carried over {quote_list(pickled)} unconverted: loading a pickle can run code"
        yield noted("pickles-carried", text, pickled)
    if secrets := [path for path in carried if _SECRET.fullmatch(path.rpartition("/")[2])]:
        text = f"carried over {quote_list(secrets)}, which may hold secrets"
        yield noted("secrets-carried", text, secrets, "check before you publish it")
