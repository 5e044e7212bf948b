"""PyTorch's files. The reader of each container is imported when a file needs it."""

from collections.abc import Sequence
from importlib import import_module

from ckptio._core.blobs import Source
from ckptio._core.limits import Limits
from ckptio._core.nodes import Deferred, Node
from ckptio._formats.base import Contents, Format
from ckptio._formats.torch.sniffing import container as container, is_exported as is_exported
from ckptio._formats.torch.writer import TorchWriter


class TorchFormat(Format):
    name = "torch"
    extensions = (".bin", ".pt", ".pth", ".ckpt", ".tar")
    precedence = 1
    usual_names = ("pytorch_model.bin", "diffusion_pytorch_model.bin", "adapter_model.bin")
    data_extensions = (".tar",)
    checkpoint_pattern = r"(.+)\.(?:pth?|ckpt)\.tar"
    is_pickled = True
    writer = TorchWriter()

    def sniff(self, source: Source) -> bool:
        return container(source.head()) is not None

    def read(self, source: Source, limits: Limits) -> Contents:
        from ckptio._formats.torch.walk import contents_of

        return contents_of(import_module(f"{__package__}.{container(source.head())}").load(source, limits))

    def locate(self, nodes: Sequence[Deferred], limits: Limits) -> list[Node]:
        from ckptio._formats.torch.archive import locate

        return locate(nodes)


FORMAT = TorchFormat()
