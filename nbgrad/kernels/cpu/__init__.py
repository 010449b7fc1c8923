"""Kernels for the host: explicit vector loops, compiled by `numba.njit` and run on one pool."""
