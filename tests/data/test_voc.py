import pytest
from data.label_builders import (
    build_voc,
    count_problem_kinds,
    get_boxes_by_image,
    get_names_by_split,
    write_file,
    write_image,
)

from rcnn.data import read_dataset
from rcnn.errors import RcnnError

CAT = ("cat", 10, 20, 40, 60)


def test_parts_floats_flags_and_a_byte_order_mark(tmp_path):
    part = "<part><name>head</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax></bndbox></part>"
    objects = [(" Möwe\r\n", "10.5", " 20 ", "40,25", "6e1", part, "<difficult>true</difficult>"), CAT]
    write_file(tmp_path / "鳥.xml", "\ufeff" + build_voc(objects, "鳥.jpg", ("100.0", 80)))
    data = read_dataset(tmp_path)
    assert get_boxes_by_image(data) == {"鳥.jpg": [("Möwe", 10.5, 20, 40.25, 60), CAT]}
    assert data.is_difficult.tolist() == [True, False]


def test_polygons_and_rotated_boxes(tmp_path):
    rotated_box = "<robndbox><cx>50</cx><cy>40</cy><w>40</w><h>10</h><angle>1.5707963</angle></robndbox>"
    polygon = "<polygon><x1>1</x1><y1>2</y1><x2>9</x2><y2>3</y2><x3>5</x3><y3>8</y3></polygon>"
    objects = "".join(f"<object><name>a</name>{shape}</object>" for shape in (rotated_box, polygon))
    write_file(tmp_path / "a.xml", build_voc([], "a.jpg").replace("</size>", "</size>" + objects))
    assert get_boxes_by_image(read_dataset(tmp_path)) == {"a.jpg": [("a", 1, 2, 9, 8), ("a", 45, 20, 55, 60)]}


def test_invalid_boxes_are_corrected_or_dropped_and_reported(tmp_path):
    corners = [(40, 60, 10, 20), (-2, 5, 103, 30), (5, 5, 5, 9), (200, 5, 300, 9), (90, 0, 300, 9), ("x", 1, 2, 3)]
    corners += [("inf", 1, 2, 3), (0.1, 0.1, 0.5, 0.5)]
    data = read_dataset(write_file(tmp_path / "a.xml", build_voc([("a", *box) for box in corners], "a.jpg")))
    assert data.boxes.tolist() == [[10, 20, 40, 60], [0, 5, 100, 30], [90, 0, 100, 9]]
    expected = ["SWAPPED", "CLIPPED", "EMPTY", "OUTSIDE", "MOSTLY_OUTSIDE", *["UNREADABLE"] * 3]
    assert {problem.location: problem.kind.name for problem in data.problems} == {
        f"object {position}": f"BOX_{kind}" for position, kind in enumerate(expected, 1)
    }


def test_stale_names_and_sizes(tmp_path):
    for stem, stated_name, size in [("a", "b.jpg", (100, 80)), ("b", "b.png", (640, 480)), ("notes", "c.jpg", (0, 0))]:
        write_file(tmp_path / f"{stem}.xml", build_voc([(stem, 10, 20, 40, 60)], stated_name, size))
    for name in ("a.JPG", "b.jpg", "c.jpg"):
        write_image(tmp_path / name)
    data = read_dataset(tmp_path)
    assert {name: boxes[0] for name, boxes in get_boxes_by_image(data).items()} == {
        name: (label, 10, 20, 40, 60) for name, label in [("a.JPG", "a"), ("b.jpg", "b"), ("c.jpg", "notes")]
    }
    assert data.sizes.tolist() == [[100, 80]] * 3
    assert count_problem_kinds(data) == {"NAME_STALE": 2, "SIZE_STALE": 1}


def test_devkit_layout_gives_the_splits(tmp_path):
    for stem in ("a b", "c", "d"):
        write_file(tmp_path / "Annotations" / f"{stem}.xml", build_voc([CAT]))
        write_image(tmp_path / "JPEGImages" / f"{stem}.jpg")
        write_image(tmp_path / "SegmentationClass" / f"{stem}.png")
    lists = {"Main/train": "\ufeffa b\r\n\r\n", "Main/val": "c\nz", "Main/trainval": "a b\nc", "Layout/val": "d"}
    for name, text in (lists | {"Main/cat_train": "c -1\nd  1"}).items():
        write_file(tmp_path / "ImageSets" / f"{name}.txt", text)
    data = read_dataset(tmp_path)
    assert get_names_by_split(data) == {"train": ["a b.jpg"], "val": ["c.jpg"], "trainval": ["a b.jpg", "c.jpg"]}
    assert count_problem_kinds(data) == {"LIST_UNMATCHED": 1, "NO_SPLIT": 1}
    assert read_dataset(tmp_path, split="valid").ids == [2]
    with pytest.raises(RcnnError, match="It has: train, trainval, val"):
        read_dataset(tmp_path, split="test")


def test_corrupt_file_excludes_only_its_image(tmp_path):
    for stem, text in {"a": build_voc([CAT]), "b": build_voc([CAT])[:60], "c": ""}.items():
        write_file(tmp_path / f"{stem}.xml", text)
        write_image(tmp_path / f"{stem}.jpg")
    data = read_dataset(tmp_path)
    assert data.names == ["a.jpg"]
    assert count_problem_kinds(data) == {"LABELS_UNREADABLE": 1, "LABELS_UNUSED": 1, "IMAGE_UNLABELLED": 1}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('<!DOCTYPE a [<!ENTITY x "cat">]>' + build_voc([("&x;", 1, 1, 5, 5)]), "entities"),
        ("<annotation>" + "<a>" * 200, "nest more than 100"),
    ],
    ids=["entities", "nesting"],
)
def test_xml_limits(tmp_path, text, message):
    with pytest.raises(RcnnError, match=f"a.xml.*{message}"):
        read_dataset(write_file(tmp_path / "a.xml", text))


def test_an_image_with_no_readable_box_is_not_background(tmp_path):
    write_file(tmp_path / "a.xml", build_voc([("cat", "?", 20, 40, 60)]))
    write_file(tmp_path / "b.xml", build_voc([("cat", 10, 20, 40, 60)]))
    data = read_dataset(tmp_path)
    assert (len(data), count_problem_kinds(data)) == (1, {"BOX_UNREADABLE": 1, "LABELS_UNREADABLE": 1})


@pytest.mark.parametrize(
    ("declared", "encoding", "class_name"),
    [
        ("GBK", "gbk", "螺丝"),
        ("Shift_JIS", "shift_jis", "ねじ"),
        ("windows-1251", "cp1251", "винт"),
        ("UTF-16", "utf-16", "螺丝"),
        ("utf-16", "utf-8", "螺丝"),  # as .NET's StringWriter declares it
        ("GBK", "utf-8-sig", "螺丝"),  # saved again by Notepad
    ],
)
def test_xml_is_read_in_its_declared_encoding(tmp_path, declared, encoding, class_name):
    text = f"<?xml version='1.0' encoding='{declared}'?>\n" + build_voc([(class_name, 10, 20, 40, 60)], "a.jpg")
    write_file(tmp_path / "a.xml", text.encode(encoding))
    assert get_boxes_by_image(read_dataset(tmp_path)) == {"a.jpg": [(class_name, 10, 20, 40, 60)]}


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        ("", "Save it again as UTF-8"),
        ('<?xml version="1.0" encoding="UTF-8"?>', "Save it again as UTF-8"),
        ('<?xml version="1.0" encoding="ascii"?>', "decoded as 'ascii'"),
        ('<?xml version="1.0" encoding="ANSI-9"?>', "decoded as 'ANSI-9'"),
    ],
)
def test_undeclared_encoding_is_not_detected(tmp_path, declaration, message):
    path = write_file(tmp_path / "a.xml", (declaration + build_voc([("螺丝", 10, 20, 40, 60)])).encode("gbk"))
    with pytest.raises(RcnnError, match=f"a.xml.*{message}"):
        read_dataset(path)


def test_default_namespace_is_ignored(tmp_path):
    text = build_voc([CAT], "a.jpg").replace("<annotation>", '<annotation xmlns="urn:example">')
    assert get_boxes_by_image(read_dataset(write_file(tmp_path / "a.xml", text))) == {"a.jpg": [CAT]}
