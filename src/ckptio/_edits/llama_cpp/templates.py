"""A model's chat templates as llama.cpp's keys, from wherever transformers has kept them."""

import re

from ckptio._core.errors import FormatError
from ckptio._repo.config import Json, read_json
from ckptio._repo.filenames import CHAT_TEMPLATE
from ckptio._repo.model import Model
from ckptio._repo.vocabulary import files_named, read_bytes, repos_of
from ckptio._storage.store import File

_KEY, _DEFAULT = "chat_template", "default"
_OLD_FILE, _FOLDER = "chat_template.json", "additional_chat_templates"


def _text(file: File) -> str:
    try:
        return read_bytes(file).decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise FormatError(f"{file.url} is not UTF-8") from None


def _additional(model: Model) -> dict[str, File]:
    """The files of named templates. Where nothing is listed, the one that llama.cpp uses is asked for."""
    names = {path.removeprefix(f"{_FOLDER}/") for path in model.files.replacing if path.startswith(_FOLDER)}
    for repo in repos_of(model):
        if repo.listing is None:
            names.add("tool_use.jinja")
        elif _FOLDER in repo.listing.folders and (listing := (repo.folder / _FOLDER).list()):
            names.update(listing.files)
    wanted = sorted(name for name in names if name.endswith(".jinja"))
    found = files_named(model, wanted, _FOLDER) if wanted else {}
    return {name.removesuffix(".jinja"): file for name, file in found.items()}


def _by_name(model: Model, settings: Json) -> dict[str, str]:
    files = files_named(model, (CHAT_TEMPLATE, _OLD_FILE))
    if own := ({_DEFAULT: files[CHAT_TEMPLATE]} if CHAT_TEMPLATE in files else {}) | _additional(model):
        return {name: _text(file) for name, file in own.items()}
    given = settings.get(_KEY) or (read_json(files[_OLD_FILE]).get(_KEY) if files else None) or {}
    if isinstance(given, list):
        return {each["name"]: each["template"] for each in given}
    return given if isinstance(given, dict) else {_DEFAULT: given}


def template_keys(model: Model, settings: Json) -> Json:
    """`settings` are those of tokenizer_config.json, whose templates give way to files of their own."""
    templates = {re.sub(r"[^A-Za-z0-9]", "_", name): text for name, text in _by_name(model, settings).items()}
    if not all(isinstance(text, str) for text in templates.values()):
        raise FormatError("its chat template is not text")
    keys: Json = {f"tokenizer.{_KEY}": templates.pop(_DEFAULT)} if _DEFAULT in templates else {}
    keys |= {f"tokenizer.{_KEY}.{name}": text for name, text in templates.items()}
    return keys | ({f"tokenizer.{_KEY}s": list(templates)} if templates else {})
