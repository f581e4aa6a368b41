"""Numba kernels on explicit vectors and threads."""
