import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import SEEDS

from rcnn.structures import Instances, concatenate_instances
from rcnn.structures.affine import build_affine

OPTIONAL_FIELDS = ["labels", "scores", "is_crowd", "is_difficult", "areas"]


@st.composite
def draw_instances(draw):
    count, rng = draw(st.integers(0, 8)), np.random.default_rng(draw(SEEDS))
    corners, sizes = rng.uniform(0, 100, (count, 2)), rng.uniform(1, 50, (count, 2))
    columns = {
        "labels": rng.integers(5, size=count),
        "scores": rng.random(count, np.float32),
        "is_crowd": rng.random(count) < 0.5,
        "is_difficult": rng.random(count) < 0.5,
        "areas": sizes.prod(1),
    }
    names = draw(st.sets(st.sampled_from(OPTIONAL_FIELDS)))
    return Instances(
        np.hstack([corners, corners + sizes]).astype(np.float32), **{name: columns[name] for name in names}
    )


@st.composite
def draw_axis_aligned_affine(draw):
    """Any combination of scaling, flips, transposition and translation."""
    scales = st.floats(0.1, 10) | st.floats(-10, -0.1)
    matrix = build_affine(draw(st.tuples(scales, scales)), draw(st.tuples(st.floats(-99, 99), st.floats(-99, 99))))
    return matrix[[1, 0, 2]] if draw(st.booleans()) else matrix


def assert_equal_instances(actual, expected, tolerance=0):
    assert actual.get_fields().keys() == expected.get_fields().keys()
    for name, column in expected.get_fields().items():
        np.testing.assert_allclose(getattr(actual, name), column, atol=tolerance, rtol=0, strict=True)


@given(draw_instances(), st.integers(0, 8))
def test_concatenation_inverts_slicing(instances, index):
    assert_equal_instances(concatenate_instances([instances[:index], instances[index:]]), instances)


@given(draw_instances(), st.data())
def test_masks_index_arrays_and_integers_select_the_same_rows(instances, data):
    mask = np.array(data.draw(st.lists(st.booleans(), min_size=len(instances), max_size=len(instances))), bool)
    rows = np.flatnonzero(mask)
    expected = concatenate_instances([instances[:0], *(instances[row] for row in rows)])
    assert len(expected) == mask.sum()
    for index in (mask, rows, rows.tolist()):
        assert_equal_instances(instances[index], expected)


@given(draw_instances(), SEEDS)
def test_any_affine_gives_the_bounds_of_the_four_corners(instances, seed):
    matrix = np.vstack([np.random.default_rng(seed).normal(size=(2, 3)), [0, 0, 1]])
    for (x1, y1, x2, y2), actual in zip(instances.boxes, instances.apply_affine(matrix).boxes, strict=True):
        corners = (matrix @ [[x1, x1, x2, x2], [y1, y2, y1, y2], [1, 1, 1, 1]])[:2]
        np.testing.assert_allclose(actual, [*corners.min(1), *corners.max(1)], atol=1e-3)


@given(draw_instances(), draw_axis_aligned_affine())
def test_inverse_affine_restores_every_field(instances, matrix):
    transformed = instances.apply_affine(matrix)
    assert_equal_instances(transformed.apply_affine(np.linalg.inv(matrix)), instances, tolerance=1e-3)
    if instances.areas is not None:
        box_areas = (transformed.boxes[:, 2:] - transformed.boxes[:, :2]).prod(1)
        np.testing.assert_allclose(transformed.areas, box_areas, rtol=1e-3)


@given(draw_instances(), st.data())
def test_per_row_matrices_and_clip_boxes_equal_one_call_per_row(instances, data):
    matrices = np.array([data.draw(draw_axis_aligned_affine()) for _ in range(len(instances))]).reshape(-1, 3, 3)
    clip_boxes = np.array([0, 5, 60, 40]) + np.arange(len(instances))[:, None]
    actual = instances.apply_affine(matrices, clip_boxes)
    rows = [instances[row].apply_affine(matrices[row], clip_boxes[row]) for row in range(len(instances))]
    assert_equal_instances(actual, concatenate_instances([instances[:0], *rows]), tolerance=1e-6)
    assert (actual.boxes[:, :2] >= clip_boxes[:, :2]).all()
    assert (actual.boxes[:, 2:] <= clip_boxes[:, 2:]).all()


def test_inconsistent_fields_are_rejected():
    boxes = np.zeros((2, 4), np.float32)
    with pytest.raises(ValueError, match="one row per object"):
        Instances(boxes, labels=np.zeros(3, int))
    with pytest.raises(ValueError, match="different fields"):
        concatenate_instances([Instances(boxes), Instances(boxes, labels=np.zeros(2, int))])
