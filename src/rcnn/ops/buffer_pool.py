"""A pool of buffers for large CPU outputs.

The C allocator unmaps a block of this size as soon as it is freed. The page faults of a new block then take longer than
the convolution that fills it.
"""

import math
import weakref
from collections import deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

MIN_POOLED_BYTES = 8 * 2**20
BUFFER_BYTES = 96 * 2**20  # virtual size of every buffer; only the pages that were written are resident
ALIGNMENT_BYTES = 64
_free_buffers: deque[np.ndarray] = deque(maxlen=6)


def allocate_array(shape: Sequence[int], dtype: DTypeLike = np.float32) -> np.ndarray:
    """Return an uninitialised array. A large one returns its buffer to the pool when its last view is released."""
    value_count = math.prod(shape)
    if not MIN_POOLED_BYTES <= value_count * np.dtype(dtype).itemsize <= BUFFER_BYTES:
        return np.empty(shape, dtype)
    try:
        buffer = _free_buffers.pop()
    except IndexError:
        buffer = np.empty(BUFFER_BYTES + ALIGNMENT_BYTES, np.uint8)
    aligned_offset = -buffer.ctypes.data % ALIGNMENT_BYTES
    # The memoryview makes `array` the base of all later views. Otherwise NumPy would make `buffer` their base.
    array = np.frombuffer(buffer.data, dtype, value_count, aligned_offset)
    weakref.finalize(array, _free_buffers.append, buffer)
    return array.reshape(shape)
