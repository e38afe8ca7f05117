import pytest
from data.label_builders import count_problem_kinds, get_boxes_by_image, get_names_by_split, write_file, write_image

from rcnn.data import read_dataset
from rcnn.errors import RcnnError

HEADER = "filename,class,xmin,ymin,xmax,ymax\n"


@pytest.fixture
def read_table(tmp_path):
    write_image(tmp_path / "é.jpg")
    write_image(tmp_path / "b.jpg")
    return lambda text: read_dataset(write_file(tmp_path / "labels.csv", text))


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "é.jpg,cat,10.5,20,40,60",
        "\ufeff" + HEADER.replace("\n", "\r\n") + '\r\n,,,,,\r\n"é.jpg", cat ,10.5,20.0,40,60\r\n',
        "sep=;\nMy cats;;\n\nYMax;File Name;X_MIN (px);Label;xmax;ymin\n60;é.jpg;10,5;cat;40;20",
        "image\tx\ty\twidth\theight\tspecies\ne\u0301\t10.5\t20\t29.5\t40\tcat",
        ",path,label,x_center,y_center,w,h\n0,C:\\cats\\É.JPG,cat,25.25,40,29.5,40",
        'ImageID,LabelName,XMin,XMax,YMin,YMax\né,cat,"0,105","0,4","0,25","0,75"',
        HEADER.replace(",", ";") + "é.jpg;cat\u200b;10,500;20,000;40,000;60,000",
        HEADER + "é.jpg,cat,10\uff0e\uff15,20,40,60",
        HEADER + HEADER + "é.jpg,cat,10.5,20,40,60",
    ],
)
def test_dialects_and_column_orders_give_the_same_box(read_table, text):
    assert get_boxes_by_image(read_table(text)) == {"é.jpg": [("cat", 10.5, 20, 40, 60)]}


def test_splits_empty_images_and_invalid_rows(read_table):
    data = read_table(
        "split," + HEADER + "Train,é.jpg,cat,1,1,5,5\nvalid,b.jpg,,,,,\ntrain,é.jpg,cat,1,n/a,5,5\n,,cat,1,1,5,5"
    )
    assert get_boxes_by_image(data) == {"b.jpg": [], "é.jpg": [("cat", 1, 1, 5, 5)]}
    assert get_names_by_split(data) == {"train": ["é.jpg"], "val": ["b.jpg"]}
    assert [problem.location for problem in data.problems] == ["line 4", "line 5"]


def test_open_images_names_and_groups(read_table, tmp_path):
    write_file(tmp_path / "class-descriptions-boxable.csv", "/m/01yrx,Cat\n")
    data = read_table("ImageID,LabelName,XMin,XMax,YMin,YMax,IsGroupOf\nb,/m/01yrx,0,1,0,1,1")
    assert (get_boxes_by_image(data), data.is_crowd.tolist()) == ({"b.jpg": [("Cat", 0, 0, 100, 80)]}, [True])


def test_one_class_needs_no_column(read_table):
    data = read_table("image,xmin,ymin,xmax,ymax\nb.jpg,1,1,5,5")
    assert (data.classes, count_problem_kinds(data)) == (("object",), {"CLASS_NAMING": 1})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + 'b.jpg,cat,1,1,"1,234",5', "line 2: '1,234' could be 1.234 or 1234"),
        (HEADER.replace(",", ";") + "b.jpg;cat;1,5;1;1.234;5", "line 2: '1.234' could be"),
        (HEADER.replace(",", ";") + "b.jpg;cat;1;1;1.234;5", "line 2: '1.234' could be"),
        (HEADER + 'b.jpg,"cat,1,1,5,5\nb.jpg,cat,1,1,5,5', "never closed"),
        ("b.jpg,20,60,10,50,cat", "no row names the columns"),
        ("b.jpg,0.5,0.5,0.2,0.1,cat", "no row names the columns"),
        ("photo,r0,c0,r1,c1,kind\nb.jpg,1,1,5,5,cat", "no row names the columns"),
        ("image,xmin,ymin,xmax,ymax,colour,shape\nb.jpg,1,1,5,5,red,round", "which of the columns"),
        ((HEADER + "é.jpg,cat,1,1,5,5").encode("cp1252"), "Save it again as UTF-8"),
        (HEADER + "gone.jpg,cat,1,1,5,5", "give --images DIR"),
    ],
)
def test_ambiguous_or_invalid_table_raises(read_table, text, message):
    with pytest.raises(RcnnError, match=f"labels.csv.*{message}"):
        read_table(text)


def test_spreadsheet_error_says_to_save_as_csv(tmp_path):
    with pytest.raises(RcnnError, match="Save it as CSV"):
        read_dataset(write_file(tmp_path / "boxes.xlsx", b"PK"))


@pytest.mark.parametrize(
    ("text", "class_name"),
    [
        ("b.jpg,10,20,40,60,cat\né.jpg,,,,,", "cat"),
        ("é.jpg,,,,,\nb.jpg,10,20,40,60,train", "train"),
        ("\ufeffMy cats\r\n\r\nb.jpg;cat;10,0;20;40;60\r\né.jpg", "cat"),
        ("b.jpg,100,80,cat,10,20,40,60\né.jpg", "cat"),
        ("b.jpg\t10\t20\t40\t60\tcat\t100\t80\né.jpg", "cat"),
        ("b.jpg,10,20,40,60,cat,0.9\né.jpg", "cat"),
        ("b.jpg,10,20,40,60,3\né.jpg", "3"),
        ("b.jpg,3,10,20,40,60\né.jpg", "3"),
        ("TRAIN,b.jpg,cat,0.1,0.25,,,0.4,0.75,,\nTRAIN,é.jpg", "cat"),
    ],
)
def test_column_order_is_inferred_without_a_header(read_table, text, class_name):
    data = read_table(text)
    assert get_boxes_by_image(data) == {"b.jpg": [(class_name, 10, 20, 40, 60)], "é.jpg": []}
    assert count_problem_kinds(data) == {"LABELS_REINTERPRETED": 1}


@pytest.mark.parametrize(
    ("row", "columns"), [("70,8,20,24", "x, y, width, height"), ("70,90,8,32", "xmin, xmax, ymin, ymax")]
)
def test_numbers_that_are_not_ordered_corners_without_a_header(read_table, row, columns):
    data = read_table(f"b.jpg,{row},cat\n" * 10)
    assert data.boxes.tolist() == [[70, 8, 90, 32]] * 10
    assert columns in data.problems[0].detail
