import json

import numpy as np
import pytest
from data.label_builders import count_problem_kinds, get_boxes_by_image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from rcnn.data import check_dataset, read_dataset, write_dataset
from rcnn.data.grouping import compute_group_ids, find_links


@pytest.mark.parametrize(
    ("name", "format", "images", "boxes", "classes", "splits"),
    [
        ("bccd", "voc", 364, 4886, 3, {"train": 205, "val": 87, "trainval": 292, "test": 72}),
        ("raccoon", "voc", 200, 217, 1, {}),
        ("raccoon/data", "csv", 200, 217, 1, {"train": 160, "test": 40}),
        ("aquarium", "yolo", 638, 4815, 7, {"train": 448, "val": 127, "test": 63}),
        ("voc2007-part", "voc", 1300, 4072, 20, {"train": 1000, "val": 300}),
        ("exports/roboflow-coco", "coco", 29, 376, 13, {"test": 29}),
        ("exports/boostcamp-trash", "coco", 990, 4829, 10, {"val": 990}),
        ("exports/roboflow-yolo", "yolo", 73, 73, 1, {"train": 63, "val": 6, "test": 4}),
        ("exports/labelimg-voc", "voc", 20, 26, 6, {}),
        ("exports/labelimg-yolo", "yolo", 23, 23, 3, {"train": 23, "test": 16}),
        ("exports/label-studio/data.json", "label-studio", 2, 4, 2, {}),
        ("exports/label-studio/data_obb.json", "label-studio", 3, 25, 2, {}),
        ("exports/label-studio/data_polygons.json", "label-studio", 1, 1, 1, {}),
    ],
)
def test_public_data_reads_as_it_is(real_data, name, format, images, boxes, classes, splits):
    dataset = read_dataset(real_data / name)
    assert (dataset.format, len(dataset), len(dataset.boxes), len(dataset.classes)) == (format, images, boxes, classes)
    assert {split: len(indices) for split, indices in dataset.splits.items()} == splits


@pytest.mark.parametrize("directory", ["coco", "cvat", "labelme", "open-images", "voc", "yolo"])
def test_six_formats_give_the_boxes_that_pycocotools_reads(real_data, directory):
    ground_truth = COCO(real_data / "same-labels/coco/instances_default.json")
    expected = {image["file_name"]: [] for image in ground_truth.imgs.values()}
    for annotation in ground_truth.anns.values():
        x, y, width, height = annotation["bbox"]
        row = ground_truth.cats[annotation["category_id"]]["name"], x, y, x + width, y + height
        expected[ground_truth.imgs[annotation["image_id"]]["file_name"]].append(row)
    dataset = read_dataset(real_data / "same-labels" / directory)
    assert (len(dataset.boxes), dataset.problems) == (273, ())
    assert get_boxes_by_image(dataset) == {name: sorted(rows) for name, rows in expected.items()}


def test_bccd_csv_repeats_its_xml(real_data):
    from_xml, from_csv = read_dataset(real_data / "bccd"), read_dataset(real_data / "bccd/test.csv")
    assert get_boxes_by_image(from_xml) == get_boxes_by_image(from_csv)
    assert count_problem_kinds(from_xml)["BOX_EMPTY"] == count_problem_kinds(from_csv)["BOX_EMPTY"] == 2


def test_raccoon_has_four_duplicates(real_data):
    assert count_problem_kinds(check_dataset(read_dataset(real_data / "raccoon")))["IDENTICAL"] == 4


def test_coco_keeps_its_known_ap_through_reading_and_writing(real_data, tmp_path):
    directory = real_data / "metrics/coco-100"
    write_dataset(read_dataset(directory / "instances_val2014_100.json"), tmp_path / "again.json", "coco")
    ground_truth = COCO(tmp_path / "again.json")
    results = ground_truth.loadRes(json.loads((directory / "instances_val2014_fakebbox100_results.json").read_text()))
    evaluation = COCOeval(ground_truth, results, "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    expected = [0.5045806987, 0.6969727247, 0.5729816670, 0.5953529829]
    np.testing.assert_allclose(evaluation.stats[[0, 1, 2, 8]], expected, atol=1e-9)


@pytest.mark.parametrize(("name", "max_group_size"), [("bccd", 3), ("aquarium", 12), ("nuclei", 3), ("glue-tubes", 3)])
def test_ordinary_data_sets_form_only_small_groups(real_data, name, max_group_size):
    dataset = read_dataset(real_data / name)
    links = find_links(dataset, check_dataset(dataset, compare_pixels=True).fingerprints)
    assert np.bincount(compute_group_ids(len(dataset), links)).max() <= max_group_size
