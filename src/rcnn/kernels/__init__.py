"""CPU kernels on NumPy arrays, compiled by numba.

Inner loops use unsigned indices: numba checks a signed index for wraparound, which prevents vectorisation.
"""
