"""Finding each label's image, splits from directories, and zips."""

import shutil
import zipfile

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

from rcnn.data import check_dataset, limits, read_dataset
from rcnn.errors import RcnnError

HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax\n"


def write_csv(directory, *names):
    rows = "".join(f"{name},100,80,c{index},1,1,9,9\n" for index, name in enumerate(names))
    return write_file(directory / "labels.csv", HEADER + rows)


def get_class_by_path(dataset, root):
    return {
        sample.path.relative_to(root).as_posix(): dataset.classes[sample.labels[0]]
        for sample in dataset
        if sample.path.exists()
    }


@pytest.mark.parametrize("prefix", ["", "./", "C:\\Users\\someone\\", "/home/someone/photos/", "..\\"])
def test_equal_names_in_different_directories(tmp_path, prefix):
    for site in range(12):
        write_image(tmp_path / f"images/site{site}/a.jpg")
    dataset = read_dataset(write_csv(tmp_path, *(f"{prefix}site{site}\\A.JPG" for site in range(12))))
    assert get_class_by_path(dataset, tmp_path) == {f"images/site{site}/a.jpg": f"c{site}" for site in range(12)}


def test_label_directories_that_mirror_image_directories(tmp_path):
    for video in range(12):
        write_image(tmp_path / f"images/v{video}/1.jpg")
        write_file(tmp_path / f"labels/v{video}/1.xml", build_voc([(f"c{video}", 1, 1, 9, 9)], "1.jpg"))
    assert get_class_by_path(read_dataset(tmp_path), tmp_path) == {f"images/v{v}/1.jpg": f"c{v}" for v in range(12)}


def test_a_bare_name_that_fits_two_images_is_not_guessed(tmp_path):
    for name in ("left/a.jpg", "right/deeper/a.jpg", "left/b.jpg"):
        write_image(tmp_path / name)
    dataset = read_dataset(write_csv(tmp_path, "a.jpg", "b.jpg"))
    assert (get_class_by_path(dataset, tmp_path), count_problem_kinds(dataset)) == (
        {"left/b.jpg": "c1"},
        {"IMAGE_AMBIGUOUS": 1},
    )


@pytest.mark.parametrize("other_images", [[], ["right/b.jpg"]])
def test_a_missing_image_is_not_replaced_by_one_of_the_same_name(tmp_path, other_images):
    for name in ("left/a.jpg", *other_images):
        write_image(tmp_path / name)
    dataset = read_dataset(write_csv(tmp_path, "right/a.jpg", "left/a.jpg"))
    assert get_class_by_path(dataset, tmp_path) == {"left/a.jpg": "c1"}
    assert count_problem_kinds(check_dataset(dataset))["IMAGE_MISSING"] == 1


def test_a_missing_image_is_not_taken_from_another_split(tmp_path):
    write_image(tmp_path / "train/a.jpg")
    for split in ("train", "val"):
        write_file(tmp_path / split / "a.xml", build_voc([(split, 1, 1, 9, 9)], "a.jpg"))
    assert get_class_by_path(read_dataset(tmp_path, split="train"), tmp_path) == {"train/a.jpg": "train"}
    assert not read_dataset(tmp_path, split="val")[0].path.exists()
    assert not read_dataset(tmp_path / "val")[0].path.exists()


def test_images_elsewhere_and_through_symbolic_links(tmp_path):
    write_image(tmp_path / "store/a.jpg")
    write_image(tmp_path / "test_photos/a.jpg")
    labels = write_csv(tmp_path / "labels", "a.jpg")
    assert not read_dataset(labels)[0].path.exists()
    assert read_dataset(labels, images=tmp_path / "store")[0].path == tmp_path / "store/a.jpg"
    (tmp_path / "labels/pictures").symlink_to(tmp_path / "store")
    assert read_dataset(labels)[0].path == tmp_path / "labels/pictures/a.jpg"


def test_splits_from_the_images_directories(tmp_path):
    for name in ("Training/a.jpg", "valid/a.jpg"):
        write_image(tmp_path / name)
    dataset = read_dataset(write_csv(tmp_path, "Training/a.jpg", "valid/a.jpg"))
    assert get_names_by_split(dataset) == {"train": ["Training/a.jpg"], "val": ["valid/a.jpg"]}


def test_a_directory_of_trains_is_no_split(tmp_path):
    for name in ("car", "train"):
        write_file(tmp_path / name / "a.xml", build_voc([(name, 1, 1, 9, 9)]))
    assert read_dataset(tmp_path).splits == {}


def test_one_of_two_label_sets_is_used(tmp_path):
    write_image(tmp_path / "a.jpg")
    write_file(tmp_path / "a.xml", build_voc([("from voc", 1, 1, 9, 9)]))
    csv_path = write_csv(tmp_path, "a.jpg")
    dataset = read_dataset(tmp_path)
    assert (dataset.classes, [problem.file for problem in dataset.problems]) == (("from voc",), [str(csv_path)])
    assert read_dataset(tmp_path, format="CSV").classes == ("c0",)
    write_file(tmp_path / "one.json", build_coco({1: "a.jpg"}, {1: "cat"}, [(1, 1, [1, 1, 5, 5])]))
    write_file(tmp_path / "two.json", build_coco({1: "a.jpg"}, {1: "cat"}, [(1, 1, [2, 2, 5, 5])]))
    dataset = read_dataset(tmp_path)
    assert (get_boxes_by_image(dataset), count_problem_kinds(dataset)["LABELLED_TWICE"]) == (
        {"a.jpg": [("cat", 1, 1, 6, 6)]},
        1,
    )


def test_a_zip_from_a_mac_reads_like_its_directory(tmp_path):
    directory = tmp_path / "source"
    write_image(directory / "pets/train/é.jpg")
    write_file(directory / "pets/train/é.xml", build_voc([("cat", 1, 1, 9, 9)]))
    for system_file in ("__MACOSX/pets/train/._é.xml", "pets/train/._é.xml", "pets/.DS_Store"):
        write_file(directory / system_file, b"\0\5\26\7")
    archive = shutil.make_archive(tmp_path / "pets", "zip", directory)
    for source in (directory, archive, archive):
        dataset = read_dataset(source, split="train")
        assert (get_boxes_by_image(dataset), check_dataset(dataset).problems) == ({"é.jpg": [("cat", 1, 1, 9, 9)]}, ())


@pytest.mark.parametrize("name", ["../out.xml", "a\\..\\..\\out.xml", "C:/out.xml"])
def test_zip_entries_stay_inside(tmp_path, name):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(name, build_voc([]))
    with pytest.raises(RcnnError, match="points outside the zip"):
        read_dataset(tmp_path / "a.zip")


def test_size_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ZIP_EXPANSION_EXEMPT_BYTES", 1000)
    monkeypatch.setattr(limits, "MAX_LABEL_FILE_BYTES", 10)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("zeros.json", bytes(2**20))
    with pytest.raises(RcnnError, match="limit of 200 times"):
        read_dataset(tmp_path / "a.zip")
    with pytest.raises(RcnnError, match="the limit is 10"):
        read_dataset(write_csv(tmp_path, "a.jpg"))


def test_invalid_arguments_are_refused(tmp_path):
    for source, options, message in [
        (tmp_path / "absent", {}, "no such file or directory"),
        (tmp_path, {}, "no labels in a known format"),
        (tmp_path, {"format": "kitti"}, "The formats are: coco"),
        (tmp_path, {"format": "voc"}, "holds no Pascal VOC labels"),
        (tmp_path, {"images": tmp_path / "absent"}, "not a directory of images"),
        (write_file(tmp_path / "a.zip", "<html>"), {}, "cannot be extracted"),
    ]:
        with pytest.raises(RcnnError, match=message):
            read_dataset(source, **options)


@pytest.mark.parametrize(
    ("label_name", "file_name"),
    [
        ("caf%C3%A9%201.jpg", "café 1.jpg"),
        ("café 1.jpg", "caf%C3%A9%201.jpg"),
        ("cafe%CC%81.jpg", "caf\u00e9.jpg"),
        ("day%201/a%20b.jpg", "day 1/a b.jpg"),
        ("day%201%2Fa%20b.jpg", "day 1/a b.jpg"),
        ("https://example.org/day%201/a%20b.jpg", "day 1/a b.jpg"),
        ("100%.jpg", "100%.jpg"),
    ],
)
def test_percent_encoded_names(tmp_path, label_name, file_name):
    for name in (file_name, "day 2/a b.jpg"):
        write_image(tmp_path / "images" / name)
    dataset = read_dataset(write_csv(tmp_path, label_name))
    assert get_class_by_path(dataset, tmp_path) == {f"images/{file_name}": "c0"}


def test_percent_encoded_label_files_and_split_lists(tmp_path):
    for label_stem, image_stem, label in [("a%20b", "a%20b", 0), ("a b", "a b", 1), ("%E7%8C%AB", "猫", 2)]:
        write_image(tmp_path / f"images/{image_stem}.jpg")
        write_file(tmp_path / f"labels/{label_stem}.txt", f"{label} 0.5 0.5 0.2 0.2")
    write_file(tmp_path / "val.txt", "images/%E7%8C%AB.jpg")
    dataset = read_dataset(tmp_path)
    expected = {"images/a%20b.jpg": "0", "images/a b.jpg": "1", "images/猫.jpg": "2"}
    assert get_class_by_path(dataset, tmp_path) == expected
    assert get_names_by_split(dataset) == {"val": ["猫.jpg"]}
