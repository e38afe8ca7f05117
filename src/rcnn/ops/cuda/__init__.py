"""Triton kernels. They are imported only on CUDA, and tested against the numba kernels."""
