"""Label Studio's control tags, export variants and multi-image tasks."""

import itertools

import numpy as np
import pytest
from data.label_builders import count_problem_kinds, encode_png, get_boxes_by_image, write_file, write_image

from rcnn.data import read_dataset
from rcnn.errors import RcnnError

SIZE = {"original_width": 100, "original_height": 80}
FIRST, FIRST_BOX = {"x": 20, "y": 25, "width": 40, "height": 50}, (20, 20, 60, 60)
SECOND, SECOND_BOX = {"x": 70, "y": 10, "width": 20, "height": 30}, (70, 8, 90, 32)
CAT = {"rectanglelabels": ["cat"]}


@pytest.fixture
def read_export(tmp_path):
    for name in ("a.jpg", "b.jpg"):
        write_image(tmp_path / name)
    return lambda content: read_dataset(write_file(tmp_path / "export.json", content))


def build_result(value, **fields):
    return SIZE | {"from_name": "tag", "to_name": "image", "value": value} | fields


def build_task(*results, data=None):
    return {"data": data or {"image": "a.jpg"}, "annotations": [{"result": list(results)}]}


def encode_brush(alpha):
    """Pack the RGBA bytes of a (H, W) alpha channel: long runs as repeats, and short ones as literals."""
    rgba = np.dstack([np.full_like(alpha, 200), alpha, alpha, alpha]) * (alpha[..., None] > 0)
    bits = f"{rgba.size:032b}{7:05b}" + "".join(f"{size - 1:04b}" for size in (3, 4, 8, 16))
    for value, run in itertools.groupby(rgba.ravel().tolist()):
        length = len(list(run))
        if length > 3:
            bits += f"111{length - 1:016b}{value:08b}"
        else:
            bits += f"000{length - 1:03b}" + f"{value:08b}" * length
    return np.packbits(list(map(int, bits))).tolist()


@pytest.mark.parametrize("seed", range(3))
def test_brush_and_bitmask_give_the_box_of_their_pixels(read_export, seed):
    rng = np.random.default_rng(seed)
    alpha = np.zeros((80, 100), np.uint8)
    ys, xs = rng.integers(80, size=4), rng.integers(100, size=4)
    alpha[ys, xs] = rng.integers(1, 256, 4)
    url = "data:image/png;base64," + encode_png(np.dstack([np.zeros_like(alpha), alpha]))
    values = [{"rle": encode_brush(alpha), "brushlabels": ["cat"]}, {"imageDataURL": url, "bitmasklabels": ["cat"]}]
    data = read_export([build_task(*map(build_result, values))])
    expected = ("cat", xs.min(), ys.min(), xs.max() + 1, ys.max() + 1)
    assert get_boxes_by_image(data) == {"a.jpg": [expected, expected]}


@pytest.mark.parametrize(("height", "byte_count", "message"), [(80, 20, "truncated"), (40, None, "4,000 pixels")])
def test_invalid_brush_is_reported(read_export, height, byte_count, message):
    value = {"rle": encode_brush(np.ones((height, 100), np.uint8))[:byte_count], "brushlabels": ["cat"]}
    (problem,) = read_export([build_task(build_result(value), build_result(FIRST | CAT))]).problems
    assert message in problem.detail


def test_tag_without_labels_names_the_class(read_export):
    full = [build_task(build_result(FIRST, from_name="hen"), build_result(SECOND, from_name="egg"))]
    minimal = [{"image": "a.jpg", "id": 1, "hen": [FIRST | SIZE], "egg": [SECOND | SIZE]}]
    for content in (full, minimal):
        data = read_export(content)
        assert get_boxes_by_image(data) == {"a.jpg": [("egg", *SECOND_BOX), ("hen", *FIRST_BOX)]}
        assert count_problem_kinds(data) == {"CLASS_NAMING": 2}


def test_missing_label_of_a_labelled_tag_is_not_a_new_class(read_export):
    data = read_export([build_task(build_result(FIRST | CAT), build_result(SECOND))])
    assert (data.classes, count_problem_kinds(data)) == (("cat",), {"BOX_UNREADABLE": 1})


@pytest.mark.parametrize(
    "kinds", [[SECOND | SIZE | {"labels": ["egg"]}, FIRST | SIZE | {"labels": ["hen"]}], ["hen", "egg"]]
)
def test_json_min_joins_shapes_with_separate_labels(read_export, kinds):
    data = read_export([{"image": "a.jpg", "id": 1, "kind": kinds, "box": [FIRST | SIZE, SECOND | SIZE]}])
    assert (get_boxes_by_image(data), data.problems) == ({"a.jpg": [("egg", *SECOND_BOX), ("hen", *FIRST_BOX)]}, ())


@pytest.mark.parametrize("step", [1, -1])
def test_json_min_uses_the_latest_annotation(read_export, step):
    rows = [
        {"image": "a.jpg", "id": 1, "tag": [FIRST | SIZE | CAT], "annotation_id": 1, "updated_at": "2025-03-09"},
        {"image": "b.jpg", "id": 2, "annotation_id": None},
        {"image": "a.jpg", "id": 1, "tag": [SECOND | SIZE | CAT], "annotation_id": 2, "updated_at": "2025-03-01"},
    ]
    data = read_export(rows[::step])
    assert get_boxes_by_image(data) == {"a.jpg": [("cat", *FIRST_BOX)]}
    assert count_problem_kinds(data) == {"LABELLED_TWICE": 1, "IMAGE_UNLABELLED": 1}


@pytest.mark.parametrize(
    ("data", "first_fields", "second_fields"),
    [
        ({"back": "b.jpg", "front": "a.jpg"}, {"to_name": "front"}, {"to_name": "back"}),
        ({"url_2": "b.jpg", "url_1": "a.jpg"}, {"to_name": "img1"}, {"to_name": "img2"}),
        ({"image": "a.jpg", "image_side": "b.jpg"}, {"to_name": "image"}, {"to_name": "sideView"}),
        ({"images": ["a.jpg", "b.jpg"]}, {"item_index": 0}, {"item_index": 1}),
        ({"pages": [{"url": "a.jpg"}, {"url": "b.jpg"}]}, {"to_name": "page_0"}, {"to_name": "page_1"}),
    ],
)
def test_regions_go_to_their_image_of_a_task(read_export, data, first_fields, second_fields):
    results = build_result(FIRST | CAT, **first_fields), build_result(SECOND | CAT, **second_fields)
    dataset = read_export([build_task(*results, data=data)])
    assert get_boxes_by_image(dataset) == {"a.jpg": [("cat", *FIRST_BOX)], "b.jpg": [("cat", *SECOND_BOX)]}


def test_image_that_no_region_targets_is_background_only_in_a_list(read_export):
    listed = build_task(build_result(FIRST | CAT, item_index=0), data={"images": ["a.jpg", "b.jpg"]})
    assert get_boxes_by_image(read_export([listed])) == {"a.jpg": [("cat", *FIRST_BOX)], "b.jpg": []}
    with_reference = build_task(build_result(FIRST | CAT), data={"reference": "b.jpg", "image": "a.jpg"})
    assert list(read_export([with_reference]).names) == ["a.jpg"]


def test_regions_of_an_unidentifiable_image_raise(read_export):
    results = build_result(FIRST | CAT, to_name="left"), build_result(SECOND | CAT, to_name="right")
    full = build_task(*results, data={"before": "a.jpg", "after": "b.jpg"})
    minimal = {"images": ["a.jpg", "b.jpg"], "tag": [FIRST | SIZE | CAT]}
    for task in (full, minimal):
        with pytest.raises(RcnnError, match=r"export\.json: a task has several images"):
            read_export([task])


def test_single_task_and_single_annotation_files(read_export):
    result = build_result(FIRST | CAT)
    for content in (build_task(result), {"result": [result], "task": {"data": {"image": "a.jpg"}}}):
        assert get_boxes_by_image(read_export(content)) == {"a.jpg": [("cat", *FIRST_BOX)]}
