import numpy as np
import pytest
from pycocotools import mask

from rcnn.evaluation.overlap import compute_iou, find_best_overlaps
from rcnn.structures import Instances


def generate_instances(count, seed):
    """Integer coordinates give tied IoUs, and some boxes have zero area."""
    rng = np.random.default_rng(seed)
    corners, sizes = rng.integers(0, 60, (count, 2)), rng.choice([0, 3, 5, 8, 50], (count, 2))
    return Instances(np.hstack([corners, corners + sizes]).astype(np.float32), rng.integers(0, 2, count))


def test_iou_matches_pycocotools():
    boxes, other_boxes = generate_instances(40, 0).boxes, generate_instances(50, 1).boxes
    xywh, other_xywh = (np.hstack([array[:, :2], array[:, 2:] - array[:, :2]]) for array in (boxes, other_boxes))
    np.testing.assert_allclose(compute_iou(boxes, other_boxes), mask.iou(xywh, other_xywh, [0] * 50))


@pytest.mark.parametrize("compare_labels", [None, np.equal, np.not_equal])
def test_best_overlaps_in_blocks_equal_those_of_the_full_matrix(monkeypatch, compare_labels):
    monkeypatch.setattr("rcnn.evaluation.overlap.MAX_BLOCK_ELEMENTS", 5000)
    instances, candidates = generate_instances(700, 0), generate_instances(300, 1)
    expected = compute_iou(instances.boxes, candidates.boxes)
    if compare_labels is not None:
        expected *= compare_labels(instances.labels[:, None], candidates.labels)
    ious, indices = find_best_overlaps(instances, candidates, compare_labels)
    np.testing.assert_array_equal(ious, expected.max(axis=1))
    np.testing.assert_array_equal(indices[ious > 0], expected.argmax(axis=1)[ious > 0])
