"""Behaviour that is common to all metrics."""

import json

import pytest

from rcnn.detections import read_coco_results
from rcnn.errors import RcnnError
from rcnn.evaluation import METRICS, score

BOX, SECOND_BOX = (10, 10, 50, 50), (200, 200, 240, 240)
pytestmark = pytest.mark.parametrize("metric", METRICS)


def test_no_detections_gives_zero(build_dataset, build_detections, metric):
    result = score(build_dataset([[("cat", BOX)], []]), build_detections([[], []]), metric)
    assert (result.ap, result.ap50, result.per_class["cat"].ap) == (0, 0, 0)
    assert (result.images, result.boxes, result.detections) == (2, 1, 0)


def test_a_class_without_ground_truth_has_no_ap(build_dataset, build_detections, metric):
    detections = build_detections([[("dog", BOX, 0.9), ("emu", BOX, 0.8), ("cat", BOX, 0.001)]])
    result = score(build_dataset([[("cat", BOX)]]), detections, metric)
    assert result.per_class["dog"].ap is None
    assert result.ap == pytest.approx(1)


def test_no_ground_truth_gives_zero(build_dataset, build_detections, metric):
    result = score(build_dataset([[]]), build_detections([[("cat", BOX, 0.9)]]), metric)
    assert (result.ap, result.boxes, result.per_class["cat"].ap) == (0, 0, None)


@pytest.mark.parametrize(("ids", "class_ids"), [([0, 1], [0, 1]), ([9000, 2**70], [90, -3]), (["b", 0], ["x", "y"])])
def test_matching_is_independent_of_id_values(build_dataset, tmp_path, metric, ids, class_ids):
    dataset = build_dataset([[("cat", BOX)], [("dog", BOX)]], ids=ids, class_ids=class_ids)
    rows = [
        {"image_id": image_id, "category_id": class_id, "bbox": [10, 10, 40, 40], "score": 0.5}
        for image_id, class_id in zip(ids, class_ids, strict=True)
    ]
    (tmp_path / "results.json").write_text(json.dumps(rows))
    assert score(dataset, read_coco_results(tmp_path / "results.json", dataset), metric).ap == pytest.approx(1)


@pytest.mark.parametrize(("ids", "expected"), [([2, 10], 1.0), ([10, 2], 0.5), (["10", "2"], 1.0)])
def test_tied_scores_break_by_image_id(build_dataset, build_detections, metric, ids, expected):
    detections = build_detections([[("cat", BOX, 0.5)], [("cat", SECOND_BOX, 0.5)]])
    assert score(build_dataset([[("cat", BOX)], []], ids=ids), detections, metric).ap == pytest.approx(expected)


def test_invalid_arguments_raise_specific_errors(build_dataset, build_detections, metric):
    dataset = build_dataset([[("cat", BOX)]])
    with pytest.raises(RcnnError, match="1 images, but there are detections for 2"):
        score(dataset, build_detections([[], []]), metric)
    with pytest.raises(RcnnError, match="Choose from coco"):
        score(dataset, build_detections([[]]), metric + "x")
    with pytest.raises(RcnnError, match="1 or more"):
        score(dataset, build_detections([[]]), metric, max_detections=0)
