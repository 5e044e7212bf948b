"""Files that are unwise to pass on: pickles, which run code in most loaders, and secrets."""

import re
from collections.abc import Iterator, Mapping

from ckptio._core.errors import quote_list
from ckptio._core.notes import Note, noted
from ckptio._core.sizes import KIB
from ckptio._formats.pickle import files as pickles
from ckptio._repo import filenames
from ckptio._storage.store import File

_OWNER = (
    "hf|hugging_?face|hub|gh|git(hub|lab)?|aws|s3|gc[ps]|gcloud|google|azure|sas?|wandb|openai|anthropic|slack"
    "|vault|api|access|o?auth|bearer|refresh|session|secret|private|deploy|ssh|account|stored"
)
# A tokenizer's files have "token" in their names too, so that word needs an owner, or must stand alone.
_SECRET_WORDS = (
    rf"token|key|(.*[._-])?(({_OWNER})[._-]?(token|key)s?"
    r"|credentials?|creds|secrets?|passwords?|passwd|netrc|kubeconfig)"
    r"|(.*[._-])?(service[_-]?account|client[_-]secret|credentials[_-]).*"
)
_SECRET_NAMES = (
    rf"({_SECRET_WORDS})([._-](\d+|prod|production|dev|staging))?"
    r"(\.(txt|json|ya?ml|toml|ini|cfg|conf|csv|properties|sh))?",
    r".*\.(env(rc|[._-].+)?|pem|key|p8|p12|pfx|ppk|jks|keystore|keytab|kdbx|ovpn|tfstate|tfvars)",
    r"(.*_)?(rsa|dsa|ecdsa|ed25519)([_-]\w+)?",
    r"rclone\.conf|(kaggle|auth)\.json|cookies\.txt|(credentials|secrets)\.py",
)
_SECRET_NAME = re.compile(rf"({'|'.join(_SECRET_NAMES)})(~|\.(bak|backup|old|orig))?", re.I)
_FOR_PUBLISHING = re.compile(r"\.git(attributes|ignore)|.*\.(example|sample|template|dist)")
# Only forms that nothing else has. The placeholders of a README, such as hf_xxx, do not fit them.
_KEY = re.compile(
    rb"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(\s|\\[rn])+[\w+/:-]{8}"
    rb"|\b(hf_|gh[pousr]_|github_pat_|glpat-|sk-(proj|ant)-|xox[bp]-)(?=[\w-]*[a-z])(?=[\w-]*[A-Z])"
    rb"(?![a-z]+_)[\w-]{30}"
    rb"|\b(AKIA|ASIA)(?!\w*(EXAMPLE|XXXX))[A-Z0-9]{16}\b"
    rb"|AccountKey=[\w+/]{86}=="
)
_LARGEST_SEARCHED = 32 * KIB


def is_secret(name: str) -> bool:
    """Whether files or folders of this name hold keys, passwords or tokens."""
    return _SECRET_NAME.fullmatch(name) is not None and not _FOR_PUBLISHING.fullmatch(name)


def is_hidden(name: str) -> bool:
    """Whether this is where some tool keeps its settings, and perhaps its login. No loader reads those."""
    return name.startswith(".") and not _FOR_PUBLISHING.fullmatch(name)


def holds_key(file: File) -> bool:
    """Whether a small file has a key or a token in it. Configs, tokenizers and weights are not read."""
    name = file.location.name
    if name in filenames.LOADED_NAMES or filenames.is_config(name) or filenames.parse(name):
        return False
    return 0 < file.size <= _LARGEST_SEARCHED and _KEY.search(file.head()) is not None


def is_pickle(file: File) -> bool:
    name = file.location.name
    # A trainer pickles its own state, so that takes no request to know.
    return pickles.may_be_pickle(name) if filenames.is_leftover(name) else pickles.is_pickle(name, file)


def notes_on(carried: Mapping[str, File]) -> Iterator[Note]:
    if pickled := [path for path, file in carried.items() if is_pickle(file)]:
        text = f"carried over {quote_list(pickled)} unconverted: loading a pickle can run code"
        yield noted("pickles-carried", text, pickled)
