"""A disk cache of selective search results, keyed by image content and settings."""

import contextlib
import hashlib
import os
from pathlib import Path

import numpy as np

from rcnn.data import compute_content_hash, read_image_array
from rcnn.errors import RcnnError
from rcnn.proposals.selective_search import REVISION, selective_search
from rcnn.storage.files import PathLike, get_cache_directory, write_atomically
from rcnn.structures.intensity import IntensityMapping

MAX_CACHE_BYTES = 2**30
# Each of the 256 subdirectories has its own limit, so that a write never lists the whole cache.
MAX_SHARD_BYTES = MAX_CACHE_BYTES // 256


def cached_selective_search(
    path: PathLike, mode: str = "fast", seed: int = 0, intensity_mapping: IntensityMapping | None = None
) -> np.ndarray:
    """Return the (N, 4) float32 boxes of `selective_search` on the image file at `path`."""
    key_fields = (compute_content_hash(path), mode, int(seed), intensity_mapping, REVISION)
    key = hashlib.sha256(repr(key_fields).encode()).hexdigest()
    entry_path = get_cache_directory("proposals") / key[:2] / f"{key[2:]}.npy"
    # A missing or damaged entry is a cache miss.
    with contextlib.suppress(OSError, ValueError, EOFError):
        boxes = np.load(entry_path, allow_pickle=False)
        with contextlib.suppress(OSError):  # a read-only cache still serves hits
            os.utime(entry_path)
        return boxes
    boxes = selective_search(read_image_array(path, intensity_mapping), mode, seed)
    # The cache may be read-only, or another process may be evicting from the same shard.
    with contextlib.suppress(OSError, RcnnError):
        with write_atomically(entry_path) as temporary_path:
            np.save(temporary_path, boxes)
        _evict_least_recently_used(entry_path.parent)
    return boxes


def _evict_least_recently_used(shard_directory: Path) -> None:
    stats = {entry_path: entry_path.stat() for entry_path in shard_directory.iterdir()}
    total_bytes = 0
    for entry_path in sorted(stats, key=lambda entry_path: stats[entry_path].st_mtime_ns, reverse=True):
        total_bytes += stats[entry_path].st_size
        if total_bytes > MAX_SHARD_BYTES:
            entry_path.unlink()
