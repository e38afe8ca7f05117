from contextlib import nullcontext

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import SEEDS, create_random_boxes, pad_instances

from rcnn.ops.backend import force_static_shapes
from rcnn.structures import Instances


@st.composite
def draw_batch(draw):
    """Return one `Instances` per image, and the same rows with up to 5 rows of extra padding."""
    counts, rng = draw(st.lists(st.integers(0, 6), min_size=1, max_size=4)), np.random.default_rng(draw(SEEDS))
    images = [
        Instances(create_random_boxes(count, index).numpy(), rng.integers(3, size=count), rng.random(count, np.float32))
        for index, count in enumerate(counts)
    ]
    return images, pad_instances(images, max(*counts, 1) + draw(st.integers(0, 5)))


def assert_holds_rows(padded, expected):
    np.testing.assert_equal(
        [rows.get_fields() for rows in padded.to_instances()], [rows.get_fields() for rows in expected]
    )
    assert not padded.boxes[~padded.is_valid].any()


@given(draw_batch())
def test_padding_round_trips(batch):
    images, padded = batch
    assert_holds_rows(padded, images)


@given(draw_batch(), st.integers(0, 3), st.booleans())
def test_filter_equals_boolean_indexing(batch, max_label, is_static):
    images, padded = batch
    with force_static_shapes() if is_static else nullcontext():
        filtered = padded.filter(padded.labels < max_label)
    expected = [rows[rows.labels < max_label] for rows in images]
    assert_holds_rows(filtered, expected)
    assert filtered.is_valid.shape[1] == (padded.is_valid.shape[1] if is_static else max(*map(len, expected), 1))


@given(draw_batch())
def test_gather_equals_integer_indexing(batch):
    images, padded = batch
    indices = torch.arange(padded.is_valid.shape[1]).flip(0).expand_as(padded.is_valid)
    assert_holds_rows(padded.gather(indices, padded.is_valid.flip(1)), [rows[::-1] for rows in images])


@given(draw_batch())
def test_appended_boxes_and_rois_stay_with_their_image(batch):
    images, padded = batch
    doubled = padded.append_boxes(padded)
    assert_holds_rows(doubled, [Instances(np.tile(rows.boxes, (2, 1))) for rows in images])
    expected_rois = [[index, *box] for index, rows in enumerate(images) for box in rows.boxes.tolist()]
    assert padded.to_rois()[padded.is_valid.flatten()].tolist() == expected_rois
