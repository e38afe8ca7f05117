from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support import SEEDS, build_tiny_config

from rcnn.data import Dataset, Sample, build_ground_truth
from rcnn.process_group import ProcessGroup
from rcnn.training.augmentation import CropSampler, schedule_augmentation
from rcnn.training.image_cache import ImageCache
from rcnn.training.loader import BatchLoader

# Image k has size `IMAGE_SIZES[k]` and one box of class k, which is 255 in channel k on black.
IMAGE_SIZES = [(300, 200), (150, 260)]
BOXES = np.array([[60, 40, 120, 120], [85, 150, 140, 245]])
GEOMETRY_SETTINGS = st.fixed_dictionaries(
    {
        "crop": st.sampled_from([0, 64, 96, 500]),
        "flip": st.booleans(),
        "turn": st.sampled_from([0, 0.75]),
        "zoom": st.sampled_from([1, 1.3]),
        "stretch": st.sampled_from([1, 1.3]),
    }
)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    directory, samples = tmp_path_factory.mktemp("boxes"), []
    for index, ((width, height), (x1, y1, x2, y2)) in enumerate(zip(IMAGE_SIZES, BOXES, strict=True)):
        pixels = np.zeros((height, width, 3), np.uint8)
        pixels[y1:y2, x1:x2, index] = 255
        Image.fromarray(pixels).save(path := directory / f"{index}.png")
        samples.append(Sample(path, path.name, index, width, height, build_ground_truth(BOXES[[index]], [index])))
    return Dataset.from_samples(samples, ["red", "green"])


def load_batch(dataset, train_settings, seed=0, progress=0.0, proposals=None):
    config = build_tiny_config().with_settings({"train": train_settings})
    cache = ImageCache(dataset, config.input, config.train, None, torch.device("cpu"))
    loader = BatchLoader(cache, config.input, config.train, proposals, torch.zeros(3, 1, 1), (seed,), ProcessGroup())
    return next(loader.iterate_steps(0, lambda step: progress)).micro_batches[0]


@given(SEEDS, GEOMETRY_SETTINGS)
def test_boxes_and_proposals_follow_the_pixels(dataset, seed, geometry):
    batch = load_batch(dataset, geometry, seed, proposals={0: BOXES[:1].astype(np.float32)})
    crops = zip(
        batch.images.pixels, batch.ground_truth.to_instances(), batch.images.proposals.to_instances(), strict=True
    )
    for pixels, ground_truth, proposals in crops:
        rows, columns = np.nonzero(pixels[0].numpy() > 0.5 * max(pixels[0].max().item(), 160))
        if len(rows):
            expected = [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]
            np.testing.assert_allclose(ground_truth.boxes, expected, atol=1)
            np.testing.assert_allclose(proposals.boxes, expected, atol=1)
        if geometry["crop"] in (0, 500):
            assert len(rows) > 0
            assert (ground_truth.labels.tolist(), ground_truth.is_crowd.tolist()) == ([0], [False])


@settings(max_examples=150)
@given(SEEDS, GEOMETRY_SETTINGS, st.sampled_from([0, 1]), st.sampled_from([0.4, 1]), st.sampled_from([0, 1]))
def test_every_object_has_a_box_of_its_class_and_nothing_else_does(dataset, seed, geometry, mosaic, mosaic_zoom, mixup):
    batch = load_batch(
        dataset, geometry | {"mosaic": mosaic, "mosaic_zoom": mosaic_zoom, "mixup": mixup, "colour": 0}, seed
    )
    for pixels, ground_truth in zip(batch.images.pixels.numpy(), batch.ground_truth.to_instances(), strict=True):
        is_object = pixels > (50 if mixup else 128)  # a mixup layer's weight is above 0.2
        is_unlabelled = is_object.copy()
        for label, (x1, y1, x2, y2) in zip(ground_truth.labels, ground_truth.boxes.round().astype(int), strict=True):
            assert is_object[label, y1 + 1 : y2 - 1, x1 + 1 : x2 - 1].all()
            is_unlabelled[label, max(y1 - 1, 0) : y2 + 1, max(x1 - 1, 0) : x2 + 1] = False
        assert not (is_unlabelled[:, 1:, 1:] & is_unlabelled[:, :-1, :-1]).any()  # a part under 1 px wide has no box


@given(SEEDS)
def test_mixup_weights_sum_to_one_and_both_layers_keep_their_objects(dataset, seed):
    train_settings = {"crop": 0, "mixup": 1, "colour": 0, "batch_size": 1}
    batch = load_batch(dataset, train_settings, seed)
    assert batch.ground_truth.is_valid.sum() == 2
    assert (batch.ground_truth.boxes[0, :, 2:] <= batch.images.sizes.flip(1)).all()
    config = build_tiny_config().with_settings({"train": train_settings})
    plan = CropSampler(dataset, config.input, 0).plan_crops(np.array([0]), config.train, np.random.default_rng(seed))
    weights = plan.weights[plan.image_indices >= 0]
    assert weights.sum() == pytest.approx(1)
    assert 0 < weights.min() <= weights.max() < 1


def test_crowds_and_mostly_cropped_objects_are_ignored(dataset):
    crowd = replace(dataset[0], instances=build_ground_truth(BOXES[:1], [0], [True]))
    ground_truth = load_batch(Dataset.from_samples([crowd], ["red"]), {"crop": 0}).ground_truth
    assert ground_truth.is_crowd.tolist() == ground_truth.is_valid.tolist() == [[True]] * 4

    ground_truth = load_batch(dataset[:1], {"crop": 64, "zoom": 1, "mosaic": 1, "batch_size": 32}).ground_truth
    visible_fractions = (ground_truth.boxes[..., 2:] - ground_truth.boxes[..., :2]).prod(2) / (
        60 * 80 * (128 / 300) ** 2
    )
    assert visible_fractions[ground_truth.is_crowd].max() < 0.41
    assert visible_fractions[ground_truth.is_valid & ~ground_truth.is_crowd].min() > 0.39


@pytest.mark.parametrize(("flip", "expected"), [(True, {True, False}), (False, {True})])
def test_flips_can_be_disabled(dataset, flip, expected):
    batch = load_batch(dataset[:1], {"crop": 0, "flip": flip, "batch_size": 12})
    is_on_the_left = batch.ground_truth.boxes[:, 0, 2] < batch.images.sizes[:, 1] / 2
    assert set(is_on_the_left.tolist()) == expected


@pytest.mark.parametrize("mosaic", [0, 1])
def test_rotations_occur_early_in_a_run_and_not_at_its_end(dataset, mosaic):
    wide = replace(dataset[0], instances=build_ground_truth([[120, 94, 176, 108]], [0]))

    def measure_tall_fraction(progress):
        train_settings = {"turn": 0.6, "mosaic": mosaic, "batch_size": 256}
        padded = load_batch(Dataset.from_samples([wide], ["bar"]), train_settings, progress=progress).ground_truth
        x1, y1, x2, y2 = padded.boxes[padded.is_valid & ~padded.is_crowd].T
        return (y2 - y1 > x2 - x1).float().mean()

    assert 0.3 < measure_tall_fraction(0.1) < 0.5  # two of the three rotations transpose the box
    assert measure_tall_fraction(0.9) == 0


@given(SEEDS, st.floats(0.85, 1), st.sampled_from([0.4, 1]))
def test_end_of_a_run_has_no_augmentation_that_can_change_a_label(dataset, seed, progress, mosaic_zoom):
    """Each tile is its image at the input scale: not mirrored, rotated, zoomed, stretched, recoloured or blended."""
    strong = {"turn": 1, "zoom": 2, "stretch": 2, "colour": 1, "mixup": 1, "mosaic": 0.7, "mosaic_zoom": mosaic_zoom}
    config = build_tiny_config().with_settings({"train": strong})
    sampler, rng = CropSampler(dataset, config.input, 0.5), np.random.default_rng(seed)
    plan = sampler.plan_crops(np.arange(8) % 2, schedule_augmentation(config.train, progress), rng)
    is_used = plan.image_indices >= 0
    scales = config.input.compute_scale(dataset.sizes)[plan.image_indices[is_used]]
    np.testing.assert_allclose(plan.matrices[is_used][:, :2, :2], scales[:, None, None] * np.eye(2), rtol=0.01)
    assert (plan.colours[is_used] == [1, 0, 0]).all()
    assert (plan.weights[is_used] == 1).all()
    assert schedule_augmentation(config.train, 0.5) == config.train
