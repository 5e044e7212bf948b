"""Computation on bytes in memory: casts, dequantising and decoders."""
