from pathlib import Path

import pytest

from rcnn.data import Dataset, Sample, build_ground_truth
from rcnn.detections import Detections

IMAGE_SIDE = 400


@pytest.fixture(scope="session")
def build_dataset():
    """Each image is a list of (class name, box, *flags), where a flag is "crowd" or "difficult"."""

    def build_sample(image_id, objects, classes):
        ground_truth = build_ground_truth(
            [box for _, box, *_ in objects],
            labels=[classes.index(name) for name, *_ in objects],
            is_crowd=["crowd" in flags for _, _, *flags in objects],
            is_difficult=["difficult" in flags for _, _, *flags in objects],
        )
        return Sample(Path(f"{image_id}.jpg"), f"{image_id}.jpg", image_id, IMAGE_SIDE, IMAGE_SIDE, ground_truth)

    def build_dataset(images, classes=("cat", "dog"), ids=None, class_ids=None):
        ids = ids or range(len(images))
        samples = [build_sample(image_id, objects, classes) for image_id, objects in zip(ids, images, strict=True)]
        return Dataset.from_samples(samples, classes, class_ids)

    return build_dataset


@pytest.fixture(scope="session")
def build_detections():
    """Each image is a list of (class name, box, score)."""

    def build_image_detections(rows):
        names, boxes, scores = zip(*rows, strict=True) if rows else ((), (), ())
        return Detections(boxes, scores, names, IMAGE_SIDE, IMAGE_SIDE)

    return lambda images: [build_image_detections(rows) for rows in images]
