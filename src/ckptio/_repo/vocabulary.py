"""A model's tokenizer: where its files are, and which token each row of the embedding stands for."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from ckptio._core.errors import FormatError
from ckptio._repo.config import Json, read_json
from ckptio._repo.folder import StoredFolder
from ckptio._repo.inputs import Input
from ckptio._repo.model import Model
from ckptio._storage.store import File

TOKENIZER, ADDED_TOKENS = "tokenizer.json", "added_tokens.json"
VOCABULARY_FILES = (
    *(TOKENIZER, "vocab.json", "vocab.txt"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "tekken.json"),
    ADDED_TOKENS,
)
"""A tokenizer may be saved in several forms, and the first of these is the one that a loader takes."""
GGUF_TOKENS = "tokenizer.ggml.tokens"
_SETTINGS = "tokenizer_config.json"


def repos_of(model: Model) -> list[Input]:
    """Where the model's small files come from, its own first. A lone file's neighbours yield to a lender."""
    lent = [model.files.lender.repo] if model.files.lender else []
    return [model.source, *lent] if model.source and (model.source.is_repo or not lent) else lent


def files_named(model: Model, names: Sequence[str], folder: str = "") -> dict[str, File]:
    """Those of the `names` that a conversion would write into one of the model's folders, in that order."""
    paths = {name: f"{folder}/{name}" if folder else name for name in names}
    changes = model.files
    found = {name: changes.replacing[path] for name, path in paths.items() if path in changes.replacing}
    for repo in repos_of(model):
        stored = StoredFolder(repo.folder / folder)
        if not folder:  # Opening has listed it if it could, and the folder of a lone file may be huge.
            stored.listing = repo.listing
        found |= stored.among([n for n in names if n not in found and not changes.supersedes(paths[n])])
    return {name: found[name] for name in names if name in found}


def read_bytes(file: File) -> bytes:
    file.limits.check("max_json_bytes", file.size, f"the size of {file.url}")
    return file.read(0, file.size)


@contextmanager
def as_tokenizer(url: str) -> Iterator[None]:
    """For code that takes a stranger's JSON to have the structure of a tokenizer."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise FormatError(f"{url} does not have the structure of a tokenizer ({error!r})") from None


def _by_id(ids: Json) -> dict[int, str]:
    return {number: token for token, number in ids.items() if type(number) is int and number >= 0}


def listed_tokens(tokenizer: Json) -> dict[int, str]:
    """The tokens in the contents of a tokenizer.json, by their ids."""
    ids = tokenizer["model"]["vocab"]
    ids = ids if isinstance(ids, dict) else {token: number for number, (token, *_) in enumerate(ids)}
    pairs = [*ids.items(), *((each["content"], each["id"]) for each in tokenizer.get("added_tokens") or ())]
    if not all(type(number) is int and number >= 0 for _, number in pairs):
        raise ValueError("a token's id is not a whole number, from 0 up")
    tokens = {number: token for token, number in pairs}
    if not set(map(type, tokens.values())) <= {str}:
        raise TypeError("a token is not text")
    return tokens


def tokens_in(files: Mapping[str, File]) -> dict[int, str]:
    """The tokens by their ids, from `VOCABULARY_FILES`. Empty for a form that ckptio does not read."""
    if file := files.get(TOKENIZER):
        with as_tokenizer(file.url):
            tokens = listed_tokens(read_json(file))
    elif file := files.get("vocab.json"):
        tokens = _by_id(read_json(file))
    elif file := files.get("vocab.txt"):
        tokens = dict(enumerate(line.decode(errors="replace") for line in read_bytes(file).splitlines()))
    else:
        return {}
    return tokens | _by_id(read_json(files[ADDED_TOKENS])) if ADDED_TOKENS in files else tokens


def tokens_of(model: Model) -> dict[int, str]:
    """The model's tokens by their ids, from a GGUF file's list or from the files. Ids may have gaps."""
    listed = model.metadata.values.get(GGUF_TOKENS)
    if isinstance(listed, list):
        return dict(enumerate(listed))
    files = files_named(model, [*VOCABULARY_FILES, _SETTINGS])
    if (tokens := tokens_in(files)) and (file := files.get(_SETTINGS)):
        with as_tokenizer(file.url):
            added = read_json(file).get("added_tokens_decoder") or {}
            tokens |= _by_id({str(each["content"]): int(number) for number, each in added.items()})
    return tokens
