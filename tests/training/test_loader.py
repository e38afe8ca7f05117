import itertools
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from PIL import Image
from support import assert_identical, build_tiny_config, create_random_boxes

import rcnn
from rcnn.data import Dataset, Sample, build_ground_truth
from rcnn.ops.backend import force_static_shapes
from rcnn.process_group import ProcessGroup
from rcnn.training.image_cache import ImageCache
from rcnn.training.loader import BatchLoader

CPU = torch.device("cpu")


def iterate_steps(dataset, config, first_step=0):
    cache = ImageCache(dataset, config.input, config.train, None, CPU)
    loader = BatchLoader(cache, config.input, config.train, None, torch.zeros(3, 1, 1), (0,), ProcessGroup())
    return loader.iterate_steps(first_step, lambda step: 0.0)


@pytest.mark.parametrize("is_static", [False, True])
def test_ground_truth_is_never_truncated(tmp_path, is_static):
    Image.new("RGB", (128, 96)).save(path := tmp_path / "a.png")
    object_counts, samples = [0, 1, 3, 16, 17, 100, 3000], []
    for index, count in enumerate(object_counts):
        boxes = create_random_boxes(count, extent=60, max_side=20).numpy() + np.array([0, 0, 2, 2])
        samples.append(Sample(path, str(index), index, 128, 96, build_ground_truth(boxes, np.zeros(count, int))))
    dataset, capacities = Dataset.from_samples(samples, ["dot"]), set()
    steps = iterate_steps(dataset, build_tiny_config(**{"train.crop": 0, "train.batch_size": 1}))
    with force_static_shapes() if is_static else nullcontext():
        for step in itertools.islice(steps, 2 * len(dataset)):
            (index,), is_valid = step.image_indices, step.micro_batches[0].ground_truth.is_valid
            assert is_valid.sum() == object_counts[index]
            capacities.add(is_valid.shape[1])
    if is_static:
        assert all(capacity.bit_count() == 1 for capacity in capacities)
    else:
        assert capacities == {max(count, 1) for count in object_counts}


def test_step_does_not_depend_on_the_earlier_steps(squares_directory):
    dataset, config = rcnn.read_dataset(squares_directory), build_tiny_config(**{"train.mixup": 0.5})
    (expected,) = next(itertools.islice(iterate_steps(dataset, config), 11, None)).micro_batches
    (actual,) = next(iterate_steps(dataset, config, first_step=11)).micro_batches
    assert_identical((actual.images.pixels, actual.seeds), (expected.images.pixels, expected.seeds))
    assert_identical(vars(actual.ground_truth), vars(expected.ground_truth))


def test_image_cache_is_bounded(squares_directory):
    dataset, config = rcnn.read_dataset(squares_directory), build_tiny_config()
    cache = ImageCache(dataset, config.input, config.train, None, CPU)
    cache.free_bytes = 100_000
    assert all(cache.get_image(index).shape == (96, 128, 3) for index in range(len(dataset)))
    assert len(cache.images) == 2
