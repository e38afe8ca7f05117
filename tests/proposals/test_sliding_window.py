import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from rcnn.errors import RcnnError
from rcnn.evaluation.overlap import compute_iou
from rcnn.proposals.sliding_window import sliding_window


@given(width=st.integers(1, 5000), height=st.integers(1, 5000), limit=st.integers(1, 3000))
@example(width=2000, height=1, limit=2000)
def test_windows_are_distinct_within_bounds_and_sorted_by_area(width, height, limit):
    boxes = sliding_window(width, height, limit)
    assert boxes.dtype == np.float32
    assert boxes[0].tolist() == [0, 0, width, height]
    assert len(np.unique(boxes, axis=0)) == len(boxes) <= limit
    assert ((boxes[:, :2] >= 0) & (boxes[:, :2] < boxes[:, 2:]) & (boxes[:, 2:] <= (width, height))).all()
    assert (np.diff((boxes[:, 2:] - boxes[:, :2]).round().prod(axis=1)) <= 0).all()


@pytest.mark.parametrize("limit", [100, 500, 2000, 10_000])
def test_window_count_is_close_to_limit(limit):
    assert len(sliding_window(500, 375, limit)) > 0.85 * limit


def test_medium_objects_are_covered():
    rng = np.random.default_rng(0)
    sizes = rng.uniform(70, 200, (300, 2))
    top_left = rng.uniform(0, (500, 375) - sizes)
    assert (
        np.mean(compute_iou(np.hstack([top_left, top_left + sizes]), sliding_window(500, 375)).max(axis=1) >= 0.5)
        > 0.98
    )


def test_limit_below_one_is_rejected():
    with pytest.raises(RcnnError, match="1 or more"):
        sliding_window(500, 375, 0)
