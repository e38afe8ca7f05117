import pytest
from data.label_builders import build_voc, get_boxes_by_image, write_file, write_image
from pycocotools.coco import COCO

from rcnn.data import read_dataset
from rcnn.errors import RcnnError
from rcnn.workflows.convert import convert


@pytest.fixture
def directory(tmp_path):
    for stem, objects in {"train/a": [("猫", 10, 20, 40, 60, "<difficult>1</difficult>")], "val/b": []}.items():
        write_image(tmp_path / f"data/{stem}.jpg")
        write_file(tmp_path / f"data/{stem}.xml", build_voc(objects))
    return tmp_path / "data"


def test_boxes_survive_all_three_formats(directory, tmp_path, capsys):
    for to in ("coco", "voc", "yolo"):
        directory = convert(directory, tmp_path / to, to)
    assert get_boxes_by_image(read_dataset(directory)) == {"train/a.jpg": [("猫", 10, 20, 40, 60)], "val/b.jpg": []}
    assert (directory / "labels/train/a.txt").read_text() == "0 0.25000000 0.50000000 0.30000000 0.50000000\n"
    assert "YOLO has no crowd or difficult flag" in capsys.readouterr().err


def test_one_coco_file_opens_in_pycocotools(directory, tmp_path):
    coco = COCO(convert(directory, tmp_path / "all.json", "coco"))
    assert [image["file_name"] for image in coco.imgs.values()] == ["train/a.jpg", "val/b.jpg"]
    assert (coco.anns[1]["bbox"], coco.cats[coco.anns[1]["category_id"]]["name"]) == ([10, 20, 30, 40], "猫")


def test_nothing_is_replaced_or_left_behind(directory, tmp_path):
    write_file(tmp_path / "old.json", "mine")
    paths_before = sorted(tmp_path.rglob("*"))
    for out, to, message in [
        ("data", "voc", "already exists"),
        ("old.json", "coco", "already exists"),
        ("new.json", "yolo", "only COCO"),
        ("new", "kitti", "coco, voc, yolo"),
    ]:
        with pytest.raises(RcnnError, match=message):
            convert(directory, tmp_path / out, to)
    assert (sorted(tmp_path.rglob("*")), (tmp_path / "old.json").read_text()) == (paths_before, "mine")
