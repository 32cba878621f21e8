"""Kernels in plain JAX, which run on any device and are the reference for the fused ones."""
