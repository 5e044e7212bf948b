"""Finding and opening checkpoints; Checkpoint and Tensor."""
