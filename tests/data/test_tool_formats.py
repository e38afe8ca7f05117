"""CVAT, LabelMe, Label Studio and VIA."""

import base64

import numpy as np
import pytest
from data.label_builders import (
    count_problem_kinds,
    encode_png,
    get_boxes_by_image,
    get_names_by_split,
    write_file,
    write_image,
)

from rcnn.data import read_dataset, read_image
from rcnn.errors import RcnnError


def test_cvat_shapes_flags_and_subsets(tmp_path):
    write_file(
        tmp_path / "annotations.xml",
        """<annotations><meta><task><labels><label><name>z</name></label><label><name>a</name></label></labels></task>
        </meta><image name="a.jpg" subset="Validation" width="100" height="80">
        <box label="a" xtl="30" ytl="35" xbr="70" ybr="45" rotation="90"><attribute name="difficult">true</attribute>
        </box><polygon label="a" points="1,2;9,3;5,8"/><ellipse label="z" cx="50" cy="40" rx="20" ry="5"/>
        <mask label="z" left="3" top="4" width="5" height="6"/><points label="a" points="1,1"/></image>
        <image name="a.jpg" subset="Train" width="100" height="80"/></annotations>""",
    )
    for subset in ("Train", "Validation"):
        write_image(tmp_path / "images" / subset / "a.jpg")
    data = read_dataset(tmp_path)
    assert data.boxes.round(3).tolist() == [[45, 20, 55, 60], [1, 2, 9, 8], [30, 35, 70, 45], [3, 4, 8, 10]]
    assert (data.classes, data.is_difficult.tolist()) == (("z", "a"), [True, False, False, False])
    assert get_names_by_split(data) == {"train": ["Train/a.jpg"], "val": ["Validation/a.jpg"]}
    assert count_problem_kinds(data) == {"NOT_A_BOX": 1}


def test_cvat_video_is_refused(tmp_path):
    with pytest.raises(RcnnError, match="CVAT for images"):
        read_dataset(write_file(tmp_path / "a.xml", '<annotations><track id="0"/></annotations>'))


def test_labelme_shapes_and_embedded_image(tmp_path):
    shapes = [
        {"label": "r", "shape_type": "rectangle", "points": [[40, 60], [10, 20]]},
        {"label": "c", "shape_type": "circle", "points": [[50, 40], [53, 44]]},
        {"label": "p", "group_id": 0, "points": [[1, 2], [9, 3], [5, 8]]},
        {"label": "p", "group_id": 0, "points": [[20, 20], [30, 20], [25, 30]]},
        {"label": "x", "shape_type": "point", "points": [[1, 1]]},
    ]
    image_data = base64.b64encode(write_image(tmp_path / "elsewhere/x.png").read_bytes()).decode()
    content = {"imagePath": "..\\img\\a.png", "imageData": image_data, "shapes": shapes}
    data = read_dataset(write_file(tmp_path / "labels/a.json", content))
    assert get_boxes_by_image(data) == {"a.png": [("c", 45, 35, 55, 45), ("p", 1, 2, 30, 30), ("r", 10, 20, 40, 60)]}
    assert (read_image(data[0].path).size, count_problem_kinds(data)) == ((100, 80), {"NOT_A_BOX": 1})


def test_label_studio_shapes_urls_and_annotation_priority(tmp_path):
    def build_annotation(value, **fields):
        return {"result": [{"id": "r", "original_width": 100, "original_height": 80, "value": value}], **fields}

    rotated_box = {"x": 50, "y": 25, "width": 40, "height": 12.5, "rotation": 90, "rectanglelabels": ["cat"]}
    polygon = {"points": [[10, 25], [40, 30], [20, 75]], "polygonlabels": ["dog"]}
    versions = [build_annotation(polygon, updated_at="2023"), build_annotation(rotated_box, updated_at="2024")]
    tasks = [
        {"data": {"image": "/data/upload/1/0a1b2c3d-a%20b.jpg"}, "annotations": [*versions, {"was_cancelled": True}]},
        {"data": {"img": "/data/local-files/?d=pets/c.jpg"}, "annotations": [build_annotation(polygon)]},
        {"data": {"image": "d.jpg"}, "annotations": [{"result": []}]},
        {"data": {"image": "e.jpg"}, "annotations": []},
    ]
    for name in ("a b.jpg", "c.jpg", "d.jpg"):
        write_image(tmp_path / name)
    data = read_dataset(write_file(tmp_path / "export.json", tasks))
    assert get_boxes_by_image(data) == {
        "a b.jpg": [("cat", 40, 20, 50, 60)],
        "c.jpg": [("dog", 10, 20, 40, 60)],
        "d.jpg": [],
    }
    assert count_problem_kinds(data) == {"LABELLED_TWICE": 1, "IMAGE_UNLABELLED": 1}
    minimal = [{"image": "c.jpg", "label": [polygon | {"original_width": 100, "original_height": 80}]}]
    assert get_boxes_by_image(read_dataset(write_file(tmp_path / "min.json", minimal))) == {
        "c.jpg": [("dog", 10, 20, 40, 60)]
    }


REGIONS = [
    {
        "shape_attributes": {"name": "rect", "x": 10, "y": 20, "width": 30, "height": 40},
        "region_attributes": {"k": "a"},
    },
    {"shape_attributes": {"name": "circle", "cx": 50, "cy": 40, "r": 5}, "region_attributes": {"k": {"b": True}}},
]
VIA_CSV = """filename,file_size,file_attributes,region_count,region_id,region_shape_attributes,region_attributes
a.jpg,9,"{}",2,0,"{""name"":""rect"",""x"":10,""y"":20,""width"":30,""height"":40}","{""k"":""a""}"
a.jpg,9,"{}",2,1,"{""name"":""polygon"",""all_points_x"":[45,55,50],""all_points_y"":[35,35,45]}","{""k"":""b""}"
"""


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("export.json", {"a.jpg9": {"filename": "a.jpg", "regions": REGIONS}}),
        ("old.json", {"a.jpg9": {"filename": "a.jpg", "regions": dict(enumerate(REGIONS))}}),
        ("project.json", {"_via_settings": {}, "_via_img_metadata": {"1": {"filename": "a.jpg", "regions": REGIONS}}}),
        ("export.csv", VIA_CSV),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_via_file_variants_give_the_same_boxes(tmp_path, name, content):
    write_image(tmp_path / "a.jpg")
    write_file(tmp_path / name, content)
    data = read_dataset(tmp_path)
    assert (data.format, get_boxes_by_image(data)) == ("via", {"a.jpg": [("a", 10, 20, 40, 60), ("b", 45, 35, 55, 45)]})


def test_via_csv_as_a_spreadsheet_saves_it(tmp_path):
    write_image(tmp_path / "a.jpg")
    header, _, rows = VIA_CSV.partition("\n")
    write_file(
        tmp_path / "export.csv", f"My labels,,\r\n\r\n{header.replace('_', ' ').title()}\r\n{rows}".replace("9", "", 1)
    )
    assert len(read_dataset(tmp_path).boxes) == 2
    with pytest.raises(RcnnError, match=r"line 3: .* is not JSON"):
        read_dataset(write_file(tmp_path / "export.csv", VIA_CSV.replace('""b""', "b")))


def test_via_images_of_one_name_do_not_merge_their_boxes(tmp_path):
    write_image(tmp_path / "a.jpg")
    images = {f"a.jpg{n}": {"filename": "a.jpg", "size": n, "regions": [region]} for n, region in enumerate(REGIONS)}
    data = read_dataset(write_file(tmp_path / "export.json", images))
    assert (len(data.boxes), count_problem_kinds(data)) == (1, {"LABELLED_TWICE": 1})


def test_label_studio_class_from_choices(tmp_path):
    values = [{"x": 10, "y": 25, "width": 30, "height": 50}, {"choices": ["cat"]}]
    result = [{"id": "r", "original_width": 100, "original_height": 80, "value": value} for value in values]
    export = write_file(tmp_path / "export.json", [{"data": {"image": "a.jpg"}, "annotations": [{"result": result}]}])
    assert get_boxes_by_image(read_dataset(export)) == {"a.jpg": [("cat", 10, 20, 40, 60)]}


def test_cvat_labels_that_cannot_have_boxes_are_not_classes(tmp_path):
    meta = "<meta><job><labels><label><name>body</name><type>skeleton</type></label></labels></job></meta>"
    image = '<image name="a.jpg" width="9" height="9"><box label="a" xtl="1" ytl="1" xbr="5" ybr="5"/></image>'
    assert read_dataset(write_file(tmp_path / "a.xml", f"<annotations>{meta}{image}</annotations>")).classes == ("a",)


LEFT_POLYGON = '<polygon label="a" points="10,20;40,20;40,50" group_id="{}"/>'
RIGHT_POLYGON = '<polygon label="a" points="55,25;90,25;90,55" group_id="{}"/>'
LEFT_BOX = '<box label="a" xtl="10" ytl="20" xbr="40" ybr="50" group_id="{}"/>'
RIGHT_BOX = '<box label="a" xtl="55" ytl="25" xbr="90" ybr="55" group_id="{}"/>'
RIGHT_MASK = '<mask label="a" left="55" top="25" width="35" height="30" rle="0, 1, 1048, 1" group_id="{}"/>'
MERGED, SEPARATE = [[10, 20, 90, 55]], [[10, 20, 40, 50], [55, 25, 90, 55]]


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        (LEFT_POLYGON.format(10) + RIGHT_POLYGON.format(10), MERGED),
        (LEFT_POLYGON.format(1) + RIGHT_MASK.format(1), MERGED),
        (LEFT_BOX.format(1) + LEFT_POLYGON.format(1), SEPARATE[:1]),
        (LEFT_BOX.format(1) + RIGHT_BOX.format(1), SEPARATE),
        (LEFT_POLYGON.format(1) + RIGHT_POLYGON.format(2), SEPARATE),
        (LEFT_POLYGON.format(0) + RIGHT_POLYGON.format(0), SEPARATE),
        (LEFT_POLYGON.format(1) + RIGHT_POLYGON.format(1).replace('"a"', '"b"'), SEPARATE),
    ],
)
def test_cvat_group_of_one_class_is_one_object(tmp_path, shapes, expected):
    images = "".join(f'<image name="{name}.jpg" width="100" height="80">{shapes}</image>' for name in "ab")
    data = read_dataset(write_file(tmp_path / "a.xml", f"<annotations>{images}</annotations>"))
    assert [sample.boxes.tolist() for sample in data] == [expected, expected]


def test_cvat_mask_runs_are_row_major(tmp_path):
    mask = '<mask label="a" left="10" top="20" width="4" height="3" rle="5, 2, 5"/>'
    text = f'<annotations><image name="a.jpg" width="100" height="80">{mask}</image></annotations>'
    assert read_dataset(write_file(tmp_path / "a.xml", text)).boxes.tolist() == [[11, 21, 13, 22]]


def test_labelme_ignore_region_is_a_crowd_of_every_class(tmp_path):
    for stem, names in {"a": ["__ignore__", "_background_"], "b": ["crab", "eel"]}.items():
        write_image(tmp_path / f"{stem}.jpg")
        shapes = [{"label": name, "points": [[70, 8], [90, 8], [90, 32]]} for name in names]
        write_file(tmp_path / f"{stem}.json", {"shapes": shapes})
    data = read_dataset(tmp_path)
    assert data.classes == ("crab", "eel")
    assert get_boxes_by_image(data)["a.jpg"] == [("crab", 70, 8, 90, 32), ("eel", 70, 8, 90, 32)]
    assert data.is_crowd.tolist() == [True, True, False, False]


def test_labelme_mask_includes_its_last_row_and_column(tmp_path):
    mask = encode_png(np.ones((40, 30), np.uint8))
    shape = {"label": "a", "shape_type": "mask", "points": [[10, 20], [39, 59]], "mask": mask}
    path = write_file(tmp_path / "a.json", {"shapes": [shape], "imageWidth": 100, "imageHeight": 80})
    assert read_dataset(path).boxes.tolist() == [[10, 20, 40, 60]]


def build_via_images(attributes):
    region = {"shape_attributes": REGIONS[0]["shape_attributes"], "region_attributes": attributes}
    return {"a.jpg9": {"filename": "a.jpg", "regions": [region]}}


TOOLS = {"1": "spanner", "2": "mallet"}
YES_OR_NO = {"type": "dropdown", "options": {"0": "No", "1": "Yes"}}


@pytest.mark.parametrize(
    ("attributes", "definitions"),
    [
        ({"tool": "2"}, {"tool": {"type": "dropdown", "options": TOOLS}}),
        ({"tool": 2}, {"tool": {"type": "radio", "options": TOOLS}}),
        ({"tool": {"1": False, "2": True}}, {"tool": {"type": "checkbox", "options": TOOLS}}),
        ({"tool": "mallet"}, {"tool": {"type": "image", "options": {"mallet": "icons/1.png"}}}),
        ({"tool": "mallet", "name": "left"}, {"tool": {"type": "dropdown", "options": {"mallet": ""}}}),
        ({"name": "mallet", "occluded": "1"}, {"occluded": YES_OR_NO}),
        ({"class": "mallet", "other": "1"}, {"other": {"type": "dropdown", "options": TOOLS}}),
    ],
)
def test_via_class_follows_the_attribute_definitions(tmp_path, attributes, definitions):
    write_image(tmp_path / "a.jpg")
    project = {"_via_img_metadata": build_via_images(attributes), "_via_attributes": {"region": definitions}}
    assert read_dataset(write_file(tmp_path / "project.json", project)).classes == ("mallet",)
    assert read_dataset(write_file(tmp_path / "export.json", build_via_images(attributes))).classes == ("mallet",)


def test_via_with_two_possible_class_dropdowns_raises(tmp_path):
    definitions = {name: {"type": "dropdown", "options": TOOLS} for name in ("tool", "other")}
    images = build_via_images({"tool": "1", "other": "2", "name": "left"})
    path = write_file(tmp_path / "a.json", {"_via_img_metadata": images, "_via_attributes": {"region": definitions}})
    with pytest.raises(RcnnError, match="which of the attributes"):
        read_dataset(path)


def test_via_unknown_shape_is_unreadable_rather_than_background(tmp_path):
    write_image(tmp_path / "a.jpg")
    shapes = [REGIONS[0]["shape_attributes"] | {"name": name} for name in (" Rect ", "point", "rec")]
    regions = [REGIONS[0] | {"shape_attributes": shape} for shape in shapes]
    data = read_dataset(write_file(tmp_path / "a.json", {"1": {"filename": "a.jpg", "regions": regions}}))
    assert (len(data.boxes), count_problem_kinds(data)) == (1, {"NOT_A_BOX": 1, "BOX_UNREADABLE": 1})
