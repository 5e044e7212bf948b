"""Which files make up a distributed checkpoint. Each reader is imported when a folder needs it."""

import re
from collections.abc import Sequence

from ckptio._core.blobs import Folder, Source
from ckptio._core.limits import Limits
from ckptio._core.nodes import Deferred, Node
from ckptio._formats.base import Contents, Format
from ckptio._formats.torch.sniffing import DCP_MODULE

_RANK_METADATA = re.compile(r"__\d+\.metadata")
_RANK_SAFETENSORS = re.compile(r"(sharded/)?shard-\d+-model-\d+-of-\d+\.safetensors")


class DcpFormat(Format):
    name = "dcp"
    folder_pattern = rf"\.metadata|{_RANK_METADATA.pattern}|.+\.distcp|{_RANK_SAFETENSORS.pattern}"
    subfolders = ("sharded",)

    def sniff(self, source: Source) -> bool:
        head = source.head()
        return head.startswith(b"\x80") and DCP_MODULE in head[:64]

    def read(self, source: Source, limits: Limits) -> Contents:
        from ckptio._formats.dcp.metadata import read

        return read([source], limits)

    def read_folder(self, folder: Folder, limits: Limits) -> Contents | None:
        def matching(pattern: re.Pattern[str]) -> list[Source]:
            found = (folder.find(name) for name in folder.names or () if pattern.fullmatch(name))
            return [source for source in found if source is not None]

        whole = folder.find(".metadata")
        if sources := [whole] if whole is not None else matching(_RANK_METADATA):
            from ckptio._formats.dcp.metadata import read

            folder.map(lambda source: source.head(), sources)
            return read(sources, limits)
        if sources := matching(_RANK_SAFETENSORS):
            from ckptio._formats.dcp.safetensors import read_ranks

            return read_ranks(folder, sources, limits)
        return None

    def locate(self, nodes: Sequence[Deferred], limits: Limits) -> list[Node]:
        from ckptio._formats.dcp.chunks import locate

        return [found.node for found in locate(nodes, limits)]


FORMAT = DcpFormat()
