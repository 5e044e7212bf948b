"""One module a format: bytes to nodes, and nodes to a file layout."""
