"""Files that are named like an image or a list, and must not be taken for it."""

import shutil

import pytest
from data.label_builders import (
    build_coco,
    build_voc,
    count_problem_kinds,
    get_boxes_by_image,
    get_names_by_split,
    write_file,
    write_image,
)

from rcnn.data import find_images, read_dataset

CAT = ("cat", 10, 20, 40, 60)
YOLO_LINE = "0 0.25 0.5 0.3 0.5\n"


def write_images(directory, *names):
    for name in names:
        write_image(directory / name)


@pytest.mark.parametrize(
    ("output_directory", "marker_files"),
    [
        ("drawn", ["detections.jsonl", "results.json"]),
        ("runs/first", ["model.safetensors", "metrics.jsonl"]),
        ("scores", ["evaluation.json", "results.json"]),
        ("runs/demo", []),
        ("runs/predict-2", []),
        ("runs/detect/predict", []),
    ],
)
def test_output_directories_are_never_read_as_data(tmp_path, output_directory, marker_files):
    write_file(
        tmp_path / "labels.json", build_coco({1: "a.jpg", 2: "lost.jpg"}, {1: "cat"}, [(1, 1, [10, 20, 30, 40])])
    )
    write_images(tmp_path, "pics/a.jpg", f"{output_directory}/images/a.jpg", f"{output_directory}/images/lost.jpg")
    for name in marker_files:
        write_file(tmp_path / output_directory / name, "[]")
    for source in (tmp_path, tmp_path / "labels.json"):
        dataset = read_dataset(source)
        assert {sample.path for sample in dataset} == {tmp_path / "pics/a.jpg", tmp_path / "lost.jpg"}
    assert find_images(tmp_path) == [tmp_path / "pics/a.jpg"]
    assert len(find_images(tmp_path / output_directory)) == 2


def test_a_directory_named_runs_may_hold_data(tmp_path):
    write_file(tmp_path / "runs/monday/a.xml", build_voc([CAT]))
    write_images(tmp_path, "runs/monday/a.jpg")
    assert get_boxes_by_image(read_dataset(tmp_path)) == {"a.jpg": [CAT]}


def test_a_mask_is_never_matched_for_a_missing_image(tmp_path):
    write_file(tmp_path / "Annotations/a.xml", build_voc([CAT], "a.jpg"))
    write_images(tmp_path, "SegmentationClass/a.png")
    assert not read_dataset(tmp_path)[0].path.exists()


def test_labels_never_take_an_image_from_another_split(tmp_path):
    write_images(tmp_path, "train/images/a.jpg", "train/images/b.jpg", "valid/images/c.jpg")
    for name in ("valid/labels/a.txt", "train/labels/b.txt", "valid/labels/c.txt"):
        write_file(tmp_path / name, YOLO_LINE)
    dataset = read_dataset(tmp_path)
    assert get_names_by_split(dataset)["val"] == ["valid/images/c.jpg"]
    assert (get_boxes_by_image(dataset)["train/images/a.jpg"], count_problem_kinds(dataset)["IMAGE_MISSING"]) == ([], 1)


def test_split_lists_of_one_name_and_a_declared_directory_without_labels(tmp_path):
    write_file(tmp_path / "data.yaml", "names: [cat]\ntrain: [x/list.txt, extra]\nval: y/list.txt")
    for directory, stem in ("xa", "yb"):
        write_file(tmp_path / directory / "list.txt", f"./{stem}.jpg")
        write_file(tmp_path / directory / f"{stem}.txt", YOLO_LINE)
    write_images(tmp_path, "x/a.jpg", "y/b.jpg", "extra/c.jpg")
    dataset = read_dataset(tmp_path)
    assert (get_names_by_split(dataset), count_problem_kinds(dataset)) == (
        {"train": ["x/a.jpg"], "val": ["y/b.jpg"]},
        {"IMAGE_UNLABELLED": 1},
    )


def test_an_upload_prefix_is_stripped_only_when_nothing_matches(tmp_path):
    write_file(tmp_path / "labels/20240101-a.txt", YOLO_LINE)
    write_images(tmp_path, "images/a.jpg")
    assert get_boxes_by_image(read_dataset(tmp_path)) == {"a.jpg": [("0", *CAT[1:])]}
    write_file(tmp_path / "labels/b.txt", YOLO_LINE)
    write_images(tmp_path, "images/b.jpg")
    assert get_boxes_by_image(read_dataset(tmp_path))["a.jpg"] == []


@pytest.mark.parametrize("column", ["split", "folder"])
def test_a_column_distinguishes_equal_names(tmp_path, column):
    rows = "train,a.jpg,cat,10,20,40,60\nvalid,a.jpg,dog,1,2,3,4\n"
    write_file(tmp_path / "boxes.csv", f"{column},filename,class,xmin,ymin,xmax,ymax\n{rows}")
    write_images(tmp_path, "train/a.jpg", "valid/a.jpg")
    assert get_boxes_by_image(read_dataset(tmp_path)) == {"train/a.jpg": [CAT], "valid/a.jpg": [("dog", 1, 2, 3, 4)]}


def test_the_rows_of_one_image_stay_together_whatever_their_slashes_and_splits(tmp_path):
    rows = "train,./x/a.jpg,cat,10,20,40,60\nval,x\\a.jpg,dog,1,2,3,4\n"
    write_file(tmp_path / "boxes.csv", f"split,filename,class,xmin,ymin,xmax,ymax\n{rows}")
    write_images(tmp_path, "x/a.jpg")
    dataset = read_dataset(tmp_path)
    assert get_boxes_by_image(dataset) == {"a.jpg": [CAT, ("dog", 1, 2, 3, 4)]}
    assert get_names_by_split(dataset) == {"train": ["a.jpg"], "val": ["a.jpg"]}


def test_the_name_of_a_zipped_directory_is_no_split(tmp_path, monkeypatch):
    monkeypatch.setenv("RCNN_CACHE", str(tmp_path / "cache"))
    write_file(tmp_path / "test shots/a.xml", build_voc([CAT]))
    write_images(tmp_path, "test shots/a.jpg")
    dataset = read_dataset(shutil.make_archive(tmp_path / "shots", "zip", tmp_path, "test shots"))
    assert (get_boxes_by_image(dataset), dataset.splits) == ({"a.jpg": [CAT]}, {})
