"""ckptio beside its peers and the physical limit. `python -m benchmarks` runs them all."""
