"""Decoders for compressed ranges of a file."""
