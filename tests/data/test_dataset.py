import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from data.label_builders import get_boxes_by_image

from rcnn.data import Dataset, Sample, build_ground_truth
from rcnn.errors import RcnnError


@pytest.fixture
def dataset():
    def build_sample(name, labels):
        boxes = np.array([[0, 0, 5 + row, 5] for row in range(len(labels))]).reshape(-1, 4)
        return Sample(Path(name), name, name, 9, 9, build_ground_truth(boxes, labels))

    return Dataset.from_samples(
        [build_sample("a", [0, 1]), build_sample("b", []), build_sample("c", [1])], ["cat", "dog"], [7, 0]
    )


def test_subset_keeps_boxes_with_their_images(dataset):
    assert (
        list(get_boxes_by_image(dataset.subset([2, 1, 0])).items()) == list(get_boxes_by_image(dataset).items())[::-1]
    )
    assert dataset.subset(np.array([True, False, True])).names == dataset[::2].names == ["a", "c"]
    assert (len(dataset.subset([])), dataset[-1].name) == (0, "c")


def test_samples_have_the_documented_types_and_are_copies(dataset):
    assert (dataset[1].boxes.shape, dataset[1].boxes.dtype, dataset[1].labels.dtype) == ((0, 4), np.float32, np.int64)
    dataset[0].boxes[:] = 0
    assert dataset[0].boxes.any()


def test_with_classes_joins_by_name(dataset):
    relabelled = dataset.with_classes(["bird", "dog"])
    assert (relabelled.classes, relabelled.class_ids) == (("bird", "dog", "cat"), (8, 0, 7))
    assert get_boxes_by_image(relabelled) == get_boxes_by_image(dataset)


def test_an_unknown_split_is_refused(dataset):
    with pytest.raises(RcnnError, match="no split named 'val'. It has no splits"):  # noqa: RUF043
        dataset.split("val")


def test_no_torch_is_imported():
    code = "import sys, rcnn.workflows.check, rcnn.workflows.convert; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
