"""COCO annotations whose shape is not a plain x, y, width, height."""

import math

import numpy as np
import pytest
from data.label_builders import build_coco, count_problem_kinds, write_file
from pycocotools import mask as mask_utils

from rcnn.data import read_dataset

CORNERS = [[10, 10, 30, 25], [35, 20, 75, 65], [60, 30, 94, 78], [50, 45, 70, 60]]
POLYGON = [[40, 20, 60, 20, 60, 60, 40, 60]]
MASK = {"size": [80, 100], "counts": [1620, 40, 40, 40, 6260]}


@pytest.fixture
def read_annotations(tmp_path):
    def write_and_read(*annotations):
        content = build_coco({1: "a.jpg"}, {1: "cat"}, [])
        content["annotations"] = [{"image_id": 1, "category_id": 1} | fields for fields in annotations]
        return read_dataset(write_file(tmp_path / "a.json", content))

    return write_and_read


def build_outline(x1, y1, x2, y2):
    return [[x1, y1, x2, y1, x2, y2]]


@pytest.mark.parametrize(
    "build_fields",
    [
        lambda x1, y1, x2, y2: {"area": (x2 - x1) * (y2 - y1)},
        lambda x1, y1, x2, y2: {"area": x2 * y2},
        lambda *box: {"area": 7, "segmentation": build_outline(*box)},
        lambda *box: {},
    ],
    ids=["area", "area of the misread box", "segmentation", "image bounds"],
)
def test_corner_boxes_are_detected(read_annotations, build_fields):
    data = read_annotations(*({"bbox": box} | build_fields(*box) for box in CORNERS))
    assert (data.boxes.tolist(), count_problem_kinds(data)) == (CORNERS, {"LABELS_REINTERPRETED": 1})


def test_centred_boxes_are_detected_by_their_segmentation(read_annotations):
    data = read_annotations({"bbox": [50, 40, 20, 40], "segmentation": POLYGON})
    assert data.boxes.tolist() == [[40, 20, 60, 60]]


@pytest.mark.parametrize("fields", [{}, {"area": 1200}, {"area": 900}, {"segmentation": build_outline(10, 20, 40, 60)}])
def test_standard_boxes_that_could_be_corners_are_unchanged(read_annotations, fields):
    data = read_annotations(*[{"bbox": [10, 20, 30, 40]} | fields] * 5)
    assert (data.boxes.tolist(), data.problems) == ([[10, 20, 40, 60]] * 5, ())


@pytest.mark.parametrize("fields", [{}, {"bbox": None}, {"bbox": []}, {"bbox": [0, 0, 0, 0]}])
@pytest.mark.parametrize("is_compressed", [False, True])
def test_run_length_masks_give_the_boxes_of_their_pixels(read_annotations, fields, is_compressed):
    rng = np.random.default_rng(0)
    annotations, expected = [], []
    for _ in range(10):
        mask = np.zeros((80, 100), np.uint8, order="F")
        ys, xs = rng.integers(80, size=5), rng.integers(100, size=5)
        mask[ys, xs] = 1
        counts = mask_utils.encode(mask)["counts"].decode()
        if not is_compressed:
            run_starts = np.flatnonzero(np.diff(mask.ravel("F"), prepend=0))
            counts = np.diff(run_starts, prepend=0, append=mask.size).tolist()
        annotations.append(fields | {"segmentation": {"size": [80, 100], "counts": counts}})
        expected.append([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1])
    assert read_annotations(*annotations).boxes.tolist() == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"bbox": [50, 40, 40, 20, 90]},
        {"bbox": [50, 40, 40, 20, -math.pi / 2]},
        {"bbox": [30, 30, 40, 20, math.pi / 2], "segmentation": POLYGON},  # ODTK gives the top-left corner
        {"bbox": POLYGON[0]},
        {"segmentation": POLYGON[0]},
        {"segmentation": [[40, 20, 45, 20, 45, 25], [], [55, 55, 60, 55, 60, 60]]},
        {"keypoints": [40, 20, 2, 0, 0, 0, 60, 60, 1]},
    ],
)
def test_rotated_boxes_polygons_and_keypoints_give_their_bounds(read_annotations, fields):
    np.testing.assert_allclose(read_annotations(fields).boxes, [[40, 20, 60, 60]], atol=1e-4)


def test_angle_unit_is_inferred_for_the_whole_file(read_annotations):
    data = read_annotations({"bbox": [50, 40, 40, 20, 1.5]}, {"bbox": [50, 40, 40, 20, 90]})
    np.testing.assert_allclose(data.boxes, [[30, 30, 70, 50], [40, 20, 60, 60]], atol=0.6)
    assert "degrees" in data.problems[0].detail


def test_fifth_number_is_a_score_if_centred_boxes_would_exceed_the_image(read_annotations):
    assert read_annotations({"bbox": [5, 5, 40, 20, 0.9]}).boxes.tolist() == [[5, 5, 45, 25]]


CROWD_MASK = {"segmentation": MASK, "iscrowd": 1}
CVAT_MASK = CROWD_MASK | {"attributes": {"occluded": False}}
PLAIN_BOX = {"bbox": [1, 1, 5, 5], "iscrowd": 0}


@pytest.mark.parametrize(
    ("annotations", "expected"),
    [
        ([CROWD_MASK, CROWD_MASK], [False, False]),
        ([CVAT_MASK, PLAIN_BOX], [False, False]),
        ([CROWD_MASK, PLAIN_BOX], [True, False]),
        ([CVAT_MASK, CVAT_MASK | {"iscrowd": 0}], [True, False]),
        ([CVAT_MASK, CROWD_MASK | {"attributes": {"occluded": False, "is_crowd": True}}], [False, True]),
    ],
)
def test_iscrowd_is_ignored_only_where_it_marks_every_mask(read_annotations, annotations, expected):
    data = read_annotations(*annotations)
    assert data.is_crowd.tolist() == expected
    assert count_problem_kinds(data) == ({} if expected[0] else {"LABELS_REINTERPRETED": 1})
