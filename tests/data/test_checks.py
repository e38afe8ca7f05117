import shutil

import pytest
from data.label_builders import build_voc, count_problem_kinds, write_file, write_image
from data.scene_builders import create_photo, generate_frames, write_labelled_image, write_photos
from PIL import Image, ImageOps

from rcnn.data import ProblemKind, check_dataset, filter_usable_images, read_dataset
from rcnn.errors import RcnnError

CAT = ("cat", 1, 1, 9, 9)


def write_sample(directory, stem, objects=(CAT,)):
    write_file(directory / f"{stem}.xml", build_voc(objects, f"{stem}.jpg"))
    return write_image(directory / f"{stem}.jpg")


def find_leaks(directory):
    problems = check_dataset(read_dataset(directory)).problems
    return {problem.image: problem.detail for problem in problems if problem.kind is ProblemKind.SPLIT_LEAK}


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_missing_and_truncated_images_are_skipped_and_counted(tmp_path, capsys, format):
    paths = [write_sample(tmp_path, stem) for stem in "abcde"]
    paths[1].unlink()
    Image.effect_noise((100, 80), 50).save(paths[3], format)
    write_file(paths[3], paths[3].read_bytes()[:-500])
    dataset = read_dataset(tmp_path)
    assert filter_usable_images(dataset).names == ["a.jpg", "c.jpg", "e.jpg"]
    assert check_dataset(dataset, compare_pixels=True).select_readable_images().names == ["a.jpg", "c.jpg", "e.jpg"]
    log = capsys.readouterr().err
    assert "1 x image not found" in log
    assert "1 x image that cannot be read" in log


def test_unused_pages_are_reported(tmp_path):
    path = write_labelled_image(tmp_path / "a.tif", create_photo(0))
    create_photo(0).save(path, save_all=True, append_images=[create_photo(1)])
    for compare_pixels in (False, True):
        assert count_problem_kinds(check_dataset(read_dataset(tmp_path), compare_pixels)) == {"IMAGE_PARTLY_USED": 1}


def test_identical_images_repeated_boxes_and_class_case(tmp_path):
    original = write_sample(tmp_path / "train", "a", [CAT, CAT, ("Cat", 1, 1, 9, 9)])
    shutil.copy(original, write_sample(tmp_path / "train", "b"))
    shutil.copy(original, write_sample(tmp_path / "val", "c"))
    report = check_dataset(read_dataset(tmp_path))
    expected_kinds = ["IDENTICAL", "IDENTICAL_ACROSS_SPLITS", "BOX_REPEATED", "CLASS_CASE"]
    assert count_problem_kinds(report) == dict.fromkeys(expected_kinds, 1)
    assert "c.jpg: in val, is the same as train/a.jpg in train" in str(report)


def test_leaks_are_reported_on_the_held_out_image(tmp_path):
    write_photos(tmp_path / "train", 10)
    write_photos(tmp_path / "val", 5, first_seed=10)
    assert find_leaks(tmp_path) == {}
    write_labelled_image(tmp_path / "test/mirror.jpg", ImageOps.mirror(create_photo(3)))
    for seed, name in enumerate(["test/elm.rf.a", "test/elm.rf.b", "train/elm.rf.c"], 100):
        write_labelled_image(tmp_path / f"{name}.jpg", create_photo(seed))
    assert find_leaks(tmp_path) == {
        "test/mirror.jpg": "in test, is a near-duplicate of train/IMG_0003.jpg in train",
        "test/elm.rf.a.jpg": "in test, is named as a copy of train/elm.rf.c.jpg in train",
        "test/elm.rf.b.jpg": "in test, is named as a copy of train/elm.rf.c.jpg in train",
    }


def test_frames_interleaved_between_splits_are_leaks(tmp_path):
    for index, frame in enumerate(generate_frames(0, 12, "plain")):
        write_labelled_image(tmp_path / ("val" if index % 4 == 2 else "train") / f"{index}.jpg", *frame)
    assert set(find_leaks(tmp_path)) == {"val/2.jpg", "val/6.jpg", "val/10.jpg"}


def test_mostly_unusable_labels_stop_only_their_own_split(tmp_path):
    write_sample(tmp_path / "train", "a", [CAT, ("cat", 500, 500, 600, 600), ("cat", 90, 70, 600, 600)])
    write_sample(tmp_path / "val", "b")
    write_sample(tmp_path / "test", "c").unlink()
    write_sample(tmp_path / "trainval", "d", [])
    dataset = read_dataset(tmp_path)
    assert len(filter_usable_images(dataset.split("val"))) == 1
    for split, cause in {"train": "2 of 3 boxes", "test": "1 of 1 images.*--images", "trainval": "no boxes"}.items():
        with pytest.raises(RcnnError, match=cause):
            filter_usable_images(dataset.split(split))


def test_a_training_split_without_objects_is_fatal_for_the_whole_data_set(tmp_path):
    write_sample(tmp_path / "train", "a", [])
    write_sample(tmp_path / "val", "b")
    assert check_dataset(read_dataset(tmp_path)).fatal_error == "its split 'train' has no boxes"
