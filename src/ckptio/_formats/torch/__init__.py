"""PyTorch checkpoints: the zip, legacy and tar containers, and the pickle inside each."""
