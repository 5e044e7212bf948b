"""Which files are Flax's. They have no magic number, and no one extension."""

from ckptio._core.blobs import Source
from ckptio._core.limits import Limits
from ckptio._formats.base import Contents
from ckptio._formats.flax.sniffing import has_arrays
from ckptio._formats.foreign import ForeignFormat


class FlaxFormat(ForeignFormat):
    name = "flax"
    extensions = (".msgpack", ".mpk", ".mpack")
    usual_names = ("flax_model.msgpack", "diffusion_flax_model.msgpack")
    checkpoint_pattern = r"(checkpoint_\d+)"

    def sniff(self, source: Source) -> bool:
        return has_arrays(source.head())

    def read(self, source: Source, limits: Limits) -> Contents:
        from ckptio._formats.flax.msgpack import parse
        from ckptio._formats.flax.tree import contents_of

        return contents_of(parse(source, limits), self.name, limits)

    def indexed_names(self, listed: set[str], contents: Contents) -> set[str]:
        return {name if name in contents.tensors else name.replace("/", ".") for name in listed}


FORMAT = FlaxFormat()
