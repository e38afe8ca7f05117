import os
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from rcnn.data import read_image
from rcnn.errors import RcnnError
from rcnn.proposals import cache
from rcnn.proposals.cache import cached_selective_search
from rcnn.proposals.selective_search import selective_search
from rcnn.structures.intensity import IntensityMapping


def write_block_image(path, seed):
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
    Image.fromarray(blocks).resize((80, 60)).save(path)
    return path


@pytest.fixture
def image_path(tmp_path, monkeypatch):
    monkeypatch.setenv("RCNN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "selective_search", Mock(wraps=selective_search))
    return write_block_image(tmp_path / "image.png", 0)


def is_cache_hit(path, mode="fast", seed=0, intensity_mapping=None):
    """Query the cache, and assert that its result equals the uncached one."""
    cache.selective_search.reset_mock()
    boxes = cached_selective_search(path, mode, seed, intensity_mapping)
    expected = selective_search(np.asarray(read_image(path, intensity_mapping)), mode, seed)
    np.testing.assert_array_equal(boxes, expected, strict=True)
    return not cache.selective_search.called


def test_key_is_content_and_settings(image_path, tmp_path):
    assert not is_cache_hit(image_path)
    assert is_cache_hit(image_path)
    assert is_cache_hit(shutil.copy(image_path, tmp_path / "copy.png"))
    assert not is_cache_hit(image_path, mode="single")
    assert not is_cache_hit(image_path, seed=1)
    assert not is_cache_hit(write_block_image(image_path, 1))


def test_key_includes_intensity_mapping(image_path):
    Image.fromarray(np.asarray(read_image(image_path))[..., 0] + np.uint16(29_000)).save(image_path)
    assert not is_cache_hit(image_path)
    assert not is_cache_hit(image_path, intensity_mapping=IntensityMapping(29_000, 29_255))
    assert is_cache_hit(image_path, intensity_mapping=IntensityMapping(29_000, 29_255))


@pytest.mark.parametrize("truncated_size", [0, 20, 140])
def test_damaged_entry_is_replaced(image_path, tmp_path, truncated_size):
    assert not is_cache_hit(image_path)
    (entry_path,) = (tmp_path / "cache").rglob("*.npy")
    os.truncate(entry_path, truncated_size)
    assert not is_cache_hit(image_path)
    assert is_cache_hit(image_path)


def test_unwritable_cache_gives_uncached_results(image_path, tmp_path):
    (tmp_path / "cache").touch()
    assert not is_cache_hit(image_path)
    assert not is_cache_hit(image_path)


def test_least_recently_used_entry_is_evicted(image_path, tmp_path, monkeypatch):
    assert not is_cache_hit(image_path)
    (entry_path,) = (tmp_path / "cache").rglob("*.npy")
    monkeypatch.setattr(cache, "MAX_SHARD_BYTES", entry_path.stat().st_size)
    os.utime(entry_path.rename(entry_path.with_name("old.npy")), (0, 0))
    assert not is_cache_hit(image_path)
    assert list(entry_path.parent.iterdir()) == [entry_path]


def test_error_names_missing_image(image_path):
    with pytest.raises(RcnnError, match=r"missing\.png"):
        cached_selective_search(image_path.with_name("missing.png"))
