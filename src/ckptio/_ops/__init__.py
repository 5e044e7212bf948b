"""The table of operations, their kernels, and lazy edits of nodes. No formats and no I/O."""
