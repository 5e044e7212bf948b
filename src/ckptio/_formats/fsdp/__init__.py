"""Folders in which each rank of an FSDP run saved its own state dict with `torch.save`, as verl does."""

from ckptio._formats.fsdp.format import FORMAT

__all__ = ["FORMAT"]
