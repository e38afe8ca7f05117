import subprocess
import sys

import numpy as np
import pytest

from rcnn.data import read_dataset, read_image
from rcnn.errors import RcnnError
from rcnn.evaluation import compute_proposal_quality
from rcnn.evaluation.overlap import compute_iou
from rcnn.proposals.selective_search import MODES, selective_search
from rcnn.proposals.sliding_window import sliding_window

GT_BOXES = np.array([(20, 10, 70, 50), (90, 40, 150, 110)])


def create_test_image(scale=1):
    image = np.full((120, 160, 3), 120, np.uint8)
    for (x1, y1, x2, y2), colour in zip(GT_BOXES, [(220, 30, 30), (20, 40, 200)], strict=True):
        image[y1:y2, x1:x2] = colour
    image += np.random.default_rng(0).integers(0, 20, image.shape, np.uint8)
    return image.repeat(scale, axis=0).repeat(scale, axis=1)


@pytest.mark.parametrize("mode", MODES)
def test_boxes_are_distinct_at_least_20_px_and_cover_uniform_objects(mode):
    boxes = selective_search(create_test_image(), mode)
    assert boxes.dtype == np.float32
    assert compute_iou(GT_BOXES, boxes).max(axis=1).min() > 0.85
    assert len(np.unique(boxes, axis=0)) == len(boxes)
    assert (boxes[:, 2:] - boxes[:, :2]).min() >= 20


def test_boxes_of_large_image_are_in_original_coordinates():
    assert compute_iou(12 * GT_BOXES, selective_search(create_test_image(12), "single")).max(axis=1).min() > 0.9


@pytest.mark.parametrize("shape", [(1, 1), (1, 2000), (2000, 1), (2, 3), (19, 21), (1, 300_000)])
def test_boxes_are_within_bounds_and_include_the_whole_image(shape):
    image = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    boxes = selective_search(image, "quality" if image.size < 10**4 else "single")
    assert [0, 0, shape[1], shape[0]] in boxes.tolist()
    assert ((boxes[:, :2] >= 0) & (boxes[:, :2] < boxes[:, 2:]) & (boxes[:, 2:] <= shape[::-1])).all()


def test_seed_changes_only_the_order():
    first, second = selective_search(create_test_image()), selective_search(create_test_image(), seed=1)
    assert first.tolist() != second.tolist()
    assert sorted(first.tolist()) == sorted(second.tolist())


@pytest.mark.parametrize("thread_count", [1, 7])
def test_result_is_independent_of_thread_count_and_memory_layout(monkeypatch, thread_count):
    expected = selective_search(create_test_image(), "quality")
    monkeypatch.setattr("os.cpu_count", lambda: thread_count)
    np.testing.assert_array_equal(selective_search(np.asfortranarray(create_test_image()), "quality"), expected)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((np.zeros((4, 4), np.uint8),), "RGB array"),
        ((np.zeros((4, 4, 3)),), "uint8"),
        ((np.zeros((0, 4, 3), np.uint8),), "RGB array"),
        ((create_test_image(), "best"), "Choose from single, fast, quality"),
        ((create_test_image(), "fast", -1), "seed"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, cause):
    with pytest.raises(RcnnError, match=cause):
        selective_search(*arguments)


def test_import_does_not_load_torch():
    code = "import sys, rcnn.proposals.cache; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_recall_and_mabo_exceed_opencv_and_sliding_window(real_data):
    """OpenCV's fast mode has recall 0.857 and MABO 0.774 on these images."""
    samples = read_dataset(real_data / "voc2007-part", split="val")[:60]
    search_quality = compute_proposal_quality(
        samples, [selective_search(np.asarray(read_image(sample.path))) for sample in samples], 2000
    )
    window_quality = compute_proposal_quality(
        samples, [sliding_window(sample.width, sample.height) for sample in samples], 2000
    )
    assert search_quality.recall >= max(0.857, window_quality.recall)
    assert search_quality.mabo >= max(0.774, window_quality.mabo)


def test_observer_receives_the_first_hierarchy():
    events = []
    selective_search(create_test_image(), "single", observer=lambda stage, hierarchy: events.append((stage, hierarchy)))
    ((stage, (labels, parents, hierarchy_count, box_count)),) = events
    assert (stage, labels.shape, hierarchy_count) == ("proposals", (120, 160), 1)
    assert len(parents) == box_count == 2 * len(np.unique(labels)) - 1
