import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import rcnn
from rcnn.evaluation.overlap import compute_iou
from rcnn.inference.tiles import compute_tile_boxes, merge_tile_detections
from rcnn.structures import Instances


def detect_in_tiles(boxes, tile_boxes, rng):
    """Simulate a perfect detector: each tile reports the part of each object that it contains."""
    tile_detections = []
    for tile_box in tile_boxes:
        clipped = np.asarray(boxes, np.float32).clip(np.tile(tile_box[:2], 2), np.tile(tile_box[2:], 2))
        clipped = clipped[(clipped[:, 2:] - clipped[:, :2]).min(1) > 0]
        tile_detections.append(Instances(clipped, np.zeros(len(clipped), int), rng.uniform(0.6, 1, len(clipped))))
    return tile_detections


@given(st.integers(1, 900), st.integers(1, 900), st.integers(32, 400))
def test_tiles_cover_the_image_and_overlap(width, height, tile_size):
    tile_boxes = compute_tile_boxes(width, height, tile_size)
    is_covered = np.zeros((height, width), bool)
    for x1, y1, x2, y2 in tile_boxes:
        assert is_covered[y1:y2, x1:x2].shape == (min(tile_size, height), min(tile_size, width))
        is_covered[y1:y2, x1:x2] = True
    assert is_covered.all()
    assert np.diff(np.unique(tile_boxes[:, 0])).max(initial=0) <= 0.75 * tile_size + 1


@given(st.integers(0, 2**31), st.sampled_from([20, 60, 150, 290]))
def test_objects_of_any_size_are_neither_duplicated_nor_merged(seed, spacing):
    rng = np.random.default_rng(seed)
    xs, ys = range(0, 601 - spacing, spacing), range(0, 301 - spacing, spacing)
    corners = np.array([(x, y) for x in xs for y in ys], float)
    boxes = np.hstack([corners, corners + spacing * rng.choice([0.6, 0.9, 1], corners.shape)])  # some touch
    tile_boxes = compute_tile_boxes(600, 300, int(rng.integers(100, 250)))
    merged = merge_tile_detections(detect_in_tiles(boxes, tile_boxes, rng), tile_boxes)
    assert len(merged) == len(boxes)
    assert compute_iou(boxes, merged.boxes).max(1).min() > 0.9
    assert (np.diff(merged.scores) <= 0).all()


def test_overlapping_objects_stay_separate():
    tile_boxes, boxes = compute_tile_boxes(175, 100, 100), [[70, 10, 110, 50], [76, 14, 116, 54]]
    merged = merge_tile_detections(detect_in_tiles(boxes, tile_boxes, np.random.default_rng(0)), tile_boxes)
    assert sorted(merged.boxes.tolist()) == boxes


@pytest.mark.parametrize(("size", "tile_size"), [((100, 100), 5), ((100, 100), -1), ((20_000, 20_000), 32)])
def test_invalid_tile_sizes_are_refused(size, tile_size):
    with pytest.raises(rcnn.RcnnError, match="tile"):
        compute_tile_boxes(*size, tile_size)


def test_a_trained_model_detects_the_objects_of_a_mosaic(trained_model, squares_directory):
    mosaic, gt_boxes = Image.new("RGB", (512, 192)), []
    for index, sample in enumerate(rcnn.read_dataset(squares_directory, split="test")):
        corner = (128 * (index % 4), 96 * (index // 4))
        mosaic.paste(Image.open(sample.path), corner)
        gt_boxes += list(sample.boxes + corner * 2)
    detections = trained_model.predict(mosaic, tile=128)
    assert (compute_iou(np.array(gt_boxes), detections.boxes).max(1) > 0.5).mean() > 0.85
    assert len(detections) <= len(gt_boxes) + 2
    assert trained_model.with_settings({"input.tile": 128}).predict(mosaic).to_dict() == detections.to_dict()
    assert len(trained_model.with_settings({"head.max_detections": 3}).predict(mosaic, tile=128)) > 3


def test_a_truncated_result_is_marked(trained_model, squares_directory):
    path = rcnn.read_dataset(squares_directory)[0].path
    assert "truncated" not in trained_model.predict(path).to_dict()
    for settings in ({"head.max_detections": 1}, {"rpn.test_proposals": 1}):
        assert trained_model.with_settings(settings).predict(path).to_dict()["truncated"]
