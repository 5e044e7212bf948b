"""Archives from torch.export.save: as written, and deflated."""

import zipfile
from pathlib import Path

import torch


class Holder(torch.nn.Module):
    """Has the given tensors as buffers. Those named in `constants` are left out of its state dict."""

    def __init__(self, tensors: dict, constants: tuple = ()) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor, persistent=name not in constants)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + 1


def save(path: Path, module: torch.nn.Module) -> Path:
    torch.export.save(torch.export.export(module, (torch.ones(2),)), path)
    return path


def rezip(path: Path, to: Path, method: int = zipfile.ZIP_STORED, edit=lambda name, data: data) -> Path:
    """A copy by another program. `edit` gives each member's new content, or None to leave it out."""
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(to, "w", method) as new:
        for name in old.namelist():
            if (data := edit(name, old.read(name))) is not None:
                new.writestr(name, data)
    return to


def write(folder: Path) -> list[Path]:
    w = torch.arange(6.0).reshape(2, 3)
    whole = save(folder / "whole.pt2", Holder({"w": w, "t": w.T, "c": torch.arange(2)}, ("c",)))

    # The graph and the sample inputs are never parsed, and would draw most of the mutations.
    def only_weights(name, data):
        return None if "/models/" in name or "/sample_inputs/" in name else data

    stored = rezip(whole, folder / "stored.pt2", edit=only_weights)
    return [whole, stored, rezip(stored, folder / "deflated.pt2", zipfile.ZIP_DEFLATED)]
