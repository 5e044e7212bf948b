"""Every other fsspec filesystem, and chains of them."""
