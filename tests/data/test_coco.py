import pytest
from data.label_builders import (
    build_coco,
    count_problem_kinds,
    get_boxes_by_image,
    get_names_by_split,
    write_file,
    write_image,
)

from rcnn.data import read_dataset
from rcnn.errors import RcnnError

BOX = [10, 20, 30, 40]
CORNERS = (10, 20, 40, 60)


def test_ids_may_be_strings_zero_or_non_contiguous(tmp_path):
    annotations = [(0, 0, BOX), ("x", "k", BOX), ("900", 17.0, BOX), (7, "17", ["10", "20", "30", "40"])]
    content = build_coco(
        {0: "a.jpg", "x": "b.jpg", 900: "c.jpg", "007": "d.jpg"}, {0: "p", "k": "q", 17: "r"}, annotations
    )
    for annotation in content["annotations"]:
        annotation["id"] = 0
    data = read_dataset(write_file(tmp_path / "a.json", content))
    assert (list(data.ids), data.class_ids) == ([0, "x", 900, "007"], (0, "k", 17))
    assert list(get_boxes_by_image(data).values()) == [[(name, *CORNERS)] for name in "pqrr"]
    assert not data.problems


def test_size_area_iscrowd_and_bbox_are_optional(tmp_path):
    content = build_coco({1: "a.jpg"}, {1: "cat"}, [(1, 1, BOX), (1, 1, BOX), (1, 1, None)])
    del content["images"][0]["width"], content["images"][0]["height"]
    content["annotations"][1] |= {"area": 12.5, "iscrowd": True}
    content["annotations"][2] |= {"segmentation": [[1, 2, 9, 3, 5, 8]], "iscrowd": "0"}
    write_image(tmp_path / "a.jpg")
    (sample,) = read_dataset(write_file(tmp_path / "a.json", content))
    assert (sample.width, sample.height) == (100, 80)
    assert (sample.areas.tolist(), sample.is_crowd.tolist()) == ([1200, 12.5, 48], [False, True, False])


def test_invalid_annotations_do_not_affect_valid_ones(tmp_path):
    invalid = [(2, 1, BOX), (1, 5, BOX), (1, 1, [1, 2, 3]), (1, 1, [float("nan"), 1, 2, 3]), (1, 1, None)]
    data = read_dataset(write_file(tmp_path / "a.json", build_coco({1: "a.jpg"}, {1: "cat"}, [(1, 1, BOX), *invalid])))
    assert get_boxes_by_image(data) == {"a.jpg": [("cat", *CORNERS)]}
    assert sorted(problem.location for problem in data.problems) == [f"annotation {n}" for n in range(2, 7)]


def test_categories_without_names_are_named_by_id(tmp_path):
    data = read_dataset(write_file(tmp_path / "a.json", build_coco({1: "a.jpg"}, {}, [(1, 3, BOX), (1, 5, BOX)])))
    assert (data.classes, data.class_ids) == (("3", "5"), (3, 5))


def test_duplicate_ids_are_reported(tmp_path):
    content = build_coco({1: "a.jpg", 2: "b.jpg"}, {1: "cat"}, [(1, 1, BOX), (2, 1, BOX)])
    content["images"] += [content["images"][0], content["images"][1] | {"file_name": "c.jpg"}]
    data = read_dataset(write_file(tmp_path / "a.json", content))
    assert get_boxes_by_image(data) == {"a.jpg": [("cat", *CORNERS)]}
    assert count_problem_kinds(data) == {"LABELS_UNREADABLE": 2}
    content["categories"].append({"id": 1, "name": "dog"})
    with pytest.raises(RcnnError, match="'cat' and 'dog' share the id 1"):
        read_dataset(write_file(tmp_path / "a.json", content))


def test_an_image_listed_once_for_each_box_keeps_them_all(tmp_path):
    write_image(tmp_path / "a.jpg")
    write_file(
        tmp_path / "a.json", build_coco({1: "a.jpg", 2: "a.jpg"}, {1: "cat", 2: "dog"}, [(1, 1, BOX), (2, 2, BOX)])
    )
    assert get_boxes_by_image(read_dataset(tmp_path)) == {"a.jpg": [("cat", *CORNERS), ("dog", *CORNERS)]}


@pytest.mark.parametrize(("category_id", "classes"), [(1, {"cat"}), (0, {"cat", "pets"})])
def test_roboflow_parent_category_is_a_class_only_when_used(tmp_path, category_id, classes):
    content = build_coco({0: "a.jpg"}, {0: "pets", 1: "cat"}, [(0, category_id, BOX)])
    for category, parent in zip(content["categories"], ["none", "pets"], strict=True):
        category["supercategory"] = parent
    assert set(read_dataset(write_file(tmp_path / "a.json", content)).classes) == classes


@pytest.mark.parametrize("with_images", [False, True])
def test_splits_with_their_own_class_orders_and_the_same_names(tmp_path, with_images):
    for split, categories in {"train": {1: "cat", 2: "dog"}, "valid": {1: "dog", 2: "cat"}}.items():
        write_file(
            tmp_path / "annotations" / f"instances_{split}2017.json",
            build_coco({1: "a.jpg"}, categories, [(1, 1, BOX)]),
        )
        write_file(tmp_path / "annotations" / f"captions_{split}2017.json", build_coco({1: "a.jpg"}, {}, []))
        if with_images:
            write_image(tmp_path / f"{split}2017" / "a.jpg")
    train, val = read_dataset(tmp_path, split="train"), read_dataset(tmp_path).split("validation")
    assert train.classes == val.classes == ("cat", "dog")
    assert (train.labels.tolist(), val.labels.tolist()) == ([0], [1])
    assert (train.class_ids, val.class_ids) == ((1, 2), (2, 1))
    if with_images:
        assert get_names_by_split(read_dataset(tmp_path)) == {"train": ["train2017/a.jpg"], "val": ["valid2017/a.jpg"]}
        assert read_dataset(tmp_path / "annotations/instances_valid2017.json")[0].path.parent.name == "valid2017"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"images": [{"id": 1,\n "file_name": "a.jpg",}]}', "line 2"),
        ('{"images": 3, "annotations": []}', "not valid COCO"),
        ('{"images": [], "annotations": []}', "name no images"),
        ('{"images": [], "annotations": [], "info": ' + "[" * 100_000, "nested too deeply"),
        ('[{"image_id": 1, "category_id": 1, "bbox": [1, 1, 2, 2], "score": 1}]', "no labels in a known format"),
    ],
    ids=lambda value: value[:20],
)
def test_error_names_the_invalid_file(tmp_path, text, message):
    with pytest.raises(RcnnError, match=f"a.json.*{message}"):
        read_dataset(write_file(tmp_path / "a.json", text))
