"""Proposal algorithms that learn nothing, on NumPy arrays: the sliding window, selective search and its cache."""
