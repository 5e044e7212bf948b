"""Folders that torch.distributed.checkpoint wrote, in which each rank saved its own chunks of a tensor."""
