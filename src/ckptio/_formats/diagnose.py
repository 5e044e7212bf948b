"""Names for the files that people mistake for checkpoints."""

import re
from collections.abc import Collection

from ckptio._core.blobs import Source
from ckptio._core.errors import Error, FormatError, UnsupportedError
from ckptio._core.sizes import format_size

_LFS_POINTER = re.compile(
    rb"\W{0,3}version https://git-lfs\.github\.com/spec/.*?\bsize (\d{1,20})", re.DOTALL
)
_HTML = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body|!--|\?xml)", re.IGNORECASE)
_UNREAD = {
    rb"....TFL3": "a TensorFlow Lite model",
    rb"lmgg|fmgg|tjgg": "a GGML model from before GGUF",
}
_COMPRESSED = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"BZh": "bzip2", b"\xfd7zXZ": "xz"}

MEGATRON_RANK = re.compile(r"mp_rank(_\d+)+")
UNREAD_EXTENSIONS = (".ot", ".tflite", ".mlmodel", ".pb")
"""Those of other frameworks' models, which ckptio does not read."""
UNREAD_WEIGHTS = re.compile(
    rf".+({'|'.join(map(re.escape, UNREAD_EXTENSIONS))}|\.onnx(_data|\.data)?|\.distcp)(\.index\.json)?", re.I
)
"""Matches the names of the copies of the weights that no file opens as, which a converted repo leaves out."""


class NoCheckpoint(FormatError):
    """The file shows no sign of damage, and is something else."""


def is_html(head: bytes) -> bool:
    return _HTML.match(head) is not None


def folder_hint(files: Collection[str], folders: Collection[str]) -> str:
    """A sentence to add to the error for a folder with no weights, or nothing."""
    if "data.pkl" in files and "data" in folders:
        return ". It is a PyTorch file that was unzipped: zip the folder again, and open the zip"
    if any(MEGATRON_RANK.fullmatch(name) for name in folders):
        return ". Those are Megatron's ranks, which ckptio does not join: export the model with its own tools"
    if "latest_checkpointed_iteration.txt" in files:
        return ". It is a run of Megatron's, whose mp_rank folders ckptio does not join"
    return ""


def explain(source: Source, expected: str | None = None) -> Error:
    """Why no format, or not the `expected` one, accepts this file."""
    head = source.head()[:1024]
    if not head:
        return FormatError("the file is empty (0 bytes). Download or copy it again")
    if not any(head):
        return FormatError(
            "the file starts with nothing but zeros, as one does whose download set space aside and did not "
            "finish. Download or copy it again"
        )
    if pointer := _LFS_POINTER.match(head):
        size = int(pointer[1])
        return FormatError(
            f"this is a Git LFS pointer, not the file itself, which has {size:,} bytes "
            f"({format_size(size)}). Run 'git lfs pull' in the repository, or open it as hf://owner/repo"
        )
    if is_html(head):
        return FormatError(
            "this is an HTML page, not a checkpoint: perhaps a login or error page, or a page about the "
            "file. Use the direct download link"
        )
    for pattern, kind in _UNREAD.items():
        if re.match(pattern, head, re.DOTALL):
            return UnsupportedError(
                f"this is {kind}, which ckptio does not read. Use the model's safetensors"
            )
    for magic, codec in _COMPRESSED.items():
        if head.startswith(magic):
            return UnsupportedError(f"the file is compressed with {codec}. Decompress it first")
    if expected:
        return FormatError(f"this is not a {expected} file. Leave out the format to have it detected")
    return NoCheckpoint(f"not a checkpoint in any format that ckptio reads; it starts with {head[:16]!r}")
