import pytest
from data.label_builders import count_problem_kinds, get_boxes_by_image, get_names_by_split, write_file, write_image

from rcnn.data import read_dataset

CORNERS = "40 20 60 40 40 60 20 40"


@pytest.mark.parametrize(
    ("text", "class_name", "is_difficult"),
    [
        (f"{CORNERS} small-vehicle 0", "small-vehicle", False),
        (f"\ufeffimagesource:GoogleEarth\r\ngsd:null\r\n{CORNERS} plane 1\r\n", "plane", True),
        (f"{CORNERS} storage tank", "storage tank", False),
        (f"{CORNERS} 飞机 2", "飞机", True),
        (CORNERS.replace(" ", ".000000000000000\t") + " F16 0", "F16", False),
    ],
)
def test_line_dialects_give_the_same_box(tmp_path, text, class_name, is_difficult):
    write_image(tmp_path / "images/a.png")
    write_file(tmp_path / "labelTxt/a.txt", text)
    data = read_dataset(tmp_path)
    assert (data.format, get_boxes_by_image(data)) == ("dota", {"a.png": [(class_name, 20, 20, 60, 60)]})
    assert (data.is_difficult.tolist(), data.problems) == ([is_difficult], ())


def test_splits_empty_files_and_invalid_lines(tmp_path):
    texts = {"train/a": f"{CORNERS} plane 0\n1 2 3 plane 0", "train/b": "", "val/c": "imagesource:GF\ngsd:0.8\n"}
    for name, text in texts.items():
        write_image(tmp_path / f"{name.replace('/', '/images/')}.png")
        write_file(tmp_path / f"{name.replace('/', '/labelTxt/')}.txt", text)
    data = read_dataset(tmp_path)
    assert [len(names) for names in get_names_by_split(data).values()] == [2, 1]
    assert (len(data.boxes), count_problem_kinds(data)) == (1, {"BOX_UNREADABLE": 1})


def test_original_labels_beside_converted_yolo_labels_are_skipped(tmp_path):
    write_image(tmp_path / "images/train/a.png")
    write_file(tmp_path / "labels/train/a.txt", "0 0.4 0.25 0.6 0.5 0.4 0.75 0.2 0.5")
    write_file(tmp_path / "labels/train_original/a.txt", f"{CORNERS} plane 0")
    write_file(tmp_path / "classes.txt", "plane")
    data = read_dataset(tmp_path)
    assert (data.format, get_boxes_by_image(data)) == ("yolo", {"a.png": [("plane", 20, 20, 60, 60)]})
    assert count_problem_kinds(data) == {"LABELS_UNUSED": 1}
