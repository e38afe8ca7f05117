"""Helpers that pass CPU tensors to the numba kernels and run them on torch's number of threads."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

MIN_VALUES_PER_THREAD = 2**21  # for fewer output values, starting a thread takes longer than it saves


def to_channels_last_array(tensor: Tensor) -> np.ndarray:
    """Convert (B, C, H, W) to a contiguous (B, H, W, C) array. A channels-last tensor is not copied."""
    return tensor.detach().permute(0, 2, 3, 1).contiguous().numpy()


def run_in_threads(function: Callable[[int, int], None], value_count: int) -> None:
    """Call `function(shard_index, shard_count)` for every shard of a job with `value_count` output values."""
    shard_count = max(min(torch.get_num_threads(), value_count // MIN_VALUES_PER_THREAD), 1)
    with ThreadPoolExecutor(shard_count) as executor:
        futures = [executor.submit(function, index, shard_count) for index in range(1, shard_count)]
        function(0, shard_count)
        for future in futures:
            future.result()


def get_shard_range(count: int, index: int, shard_count: int) -> tuple[int, int]:
    """Return the half-open range of shard `index` when `count` items are split into `shard_count` shards."""
    return count * index // shard_count, count * (index + 1) // shard_count
