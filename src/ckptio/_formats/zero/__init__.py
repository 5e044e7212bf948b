"""Folders that DeepSpeed's ZeRO wrote, in which each rank saved a slice of the flattened float32 weights."""

from ckptio._formats.zero.format import FORMAT

__all__ = ["FORMAT"]
