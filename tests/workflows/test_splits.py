import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from data.label_builders import build_voc, write_file
from data.scene_builders import create_photo, generate_frames, write_labelled_image, write_photos
from PIL import ImageOps

from rcnn.data import Dataset, Sample, build_ground_truth, read_dataset
from rcnn.data.grouping import Link, LinkKind
from rcnn.data.holdout import select_grouped_holdout
from rcnn.errors import RcnnError
from rcnn.workflows.splits import select_evaluation_split, select_training_and_validation


def select_names(dataset, split=None, val=None, seed=0, share=0.25, **options):
    """Return the training names and the validation names, or None for the latter."""
    subsets = select_training_and_validation(dataset, split, val, None, share, seed, **options)
    return [subset and list(subset.names) for subset in subsets]


@pytest.fixture
def split_dataset(tmp_path):
    for index, (split, count) in enumerate({"train": 5, "val": 4, "test": 3}.items()):
        write_photos(tmp_path / split, count, first_seed=10 * index)
    return read_dataset(tmp_path)


def test_declared_splits_are_used(split_dataset):
    names = {name: split_dataset.split(name).names for name in split_dataset.splits}
    assert select_names(split_dataset) == [names["train"], names["val"]]
    assert select_names(split_dataset, val="test") == [names["train"], names["test"]]
    assert select_names(split_dataset, val="none") == [names["train"], None]
    assert select_evaluation_split(split_dataset, None).names == names["test"]
    training, validation = select_names(split_dataset, split="val")
    assert sorted(training + validation) == names["val"]


def test_without_splits_a_seeded_subset_is_held_out(tmp_path):
    write_photos(tmp_path, 16)
    dataset = read_dataset(tmp_path)
    training, validation = select_names(dataset)
    assert (len(training), len(validation), set(training) & set(validation)) == (12, 4, set())
    assert select_names(dataset) == [training, validation] != select_names(dataset, seed=1)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("template", ["{photo}_jpg.rf.{copy}abc.jpg", "{copy}{photo}.jpg"])
def test_copies_of_a_photo_stay_on_one_side(tmp_path, template, seed):
    photo_by_name = {}
    for photo in range(8):
        image = create_photo(photo)
        for copy, transformed in zip(
            "abc", [image, ImageOps.mirror(image), image.rotate(180).convert("L")], strict=True
        ):
            photo_by_name[name := template.format(photo=photo, copy=copy)] = photo
            write_labelled_image(tmp_path / name, transformed)
    training, validation = select_names(read_dataset(tmp_path), seed=seed)
    assert (len(training), len(validation)) == (18, 6)
    assert not {photo_by_name[name] for name in training} & {photo_by_name[name] for name in validation}


@pytest.mark.parametrize("video_count", [2, 3, 7])
def test_whole_videos_are_held_out(tmp_path, video_count):
    for video in range(video_count):
        for index, frame in enumerate(generate_frames(video, 8)):
            write_labelled_image(tmp_path / f"{video}/{index}.jpg", *frame)
    training, validation = select_names(read_dataset(tmp_path), share=0.15)
    assert (len(training), len(validation)) == (8 * video_count - 8, 8)
    assert len({Path(name).parent for name in validation}) == 1


@pytest.mark.parametrize("camera", ["fixed", "plain", "panning"])
def test_a_single_video_is_cut_once_with_a_gap(tmp_path, capsys, camera):
    for index, frame in enumerate(generate_frames(0, 40, camera)):
        write_labelled_image(tmp_path / f"{index}.png", *frame)
    training, validation = select_names(read_dataset(tmp_path), share=0.15)
    assert set(validation) == {f"{index}.png" for index in range(34, 40)}
    assert set(training) == {f"{index}.png" for index in range(31)}
    log = capsys.readouterr().err
    assert "validation AP may be too high" in log
    assert "3 more images are withheld" in log


def test_a_video_that_ends_with_empty_frames_is_validated_on_objects(tmp_path):
    for index, (image, boxes) in enumerate(generate_frames(0, 30)):
        write_labelled_image(tmp_path / f"{index}.png", image, boxes if index < 24 else [])
    assert select_names(read_dataset(tmp_path), share=0.1)[1] == ["21.png", "22.png", "23.png"]


def test_many_long_videos_give_a_bounded_and_varied_validation_set():
    instances = build_ground_truth([[1, 1, 9, 9]], [0])
    dataset = Dataset.from_samples([Sample(Path(), str(i), i, 9, 9, instances) for i in range(20_000)], ["cat"])
    links = [Link(index - 1, index, LinkKind.ADJACENT_FRAME) for index in range(20_000) if index % 200]
    holdout = select_grouped_holdout(dataset, links, 0.15, seed=0)
    videos = np.unique(holdout.validation_indices // 200)
    assert (len(holdout.validation_indices), len(videos), len(holdout.excluded_indices)) == (500, 10, 1500)
    assert np.isin(holdout.excluded_indices // 200, videos).all()


@pytest.mark.parametrize("seed", range(4))
def test_both_sides_get_objects_when_most_images_are_empty(tmp_path, seed):
    write_photos(tmp_path, 2)
    for index in range(2, 12):
        write_labelled_image(tmp_path / f"empty{index}.jpg", create_photo(index), [])
    subsets = select_training_and_validation(read_dataset(tmp_path), None, None, None, 0.25, seed)
    assert [len(subset.instances) for subset in subsets] == [1, 1]


def test_the_ungrouped_split_of_older_checkpoints_is_unchanged(tmp_path):
    for index, frame in enumerate(generate_frames(0, 30, "plain")):
        write_labelled_image(tmp_path / f"{index:02}.png", *frame)
    shutil.copy(tmp_path / "02.png", tmp_path / "05.png")
    training, validation = select_names(read_dataset(tmp_path), share=0.15, split_by_group=False)
    assert validation == ["02.png", "11.png", "21.png", "26.png"]  # as recorded with format 3
    assert training == [f"{index:02}.png" for index in range(30) if index not in (2, 5, 11, 21, 26)]


def test_pixels_are_not_compared_without_an_automatic_split(split_dataset, monkeypatch):
    monkeypatch.setattr("rcnn.data.checks.create_thumbnails", None)
    assert select_names(split_dataset)[1]
    assert select_names(replace(split_dataset, splits={}), val="none") == [split_dataset.names, None]


def test_a_copy_of_a_validation_image_is_not_trained_on(split_dataset, capsys):
    training = split_dataset.split("train")
    shutil.copy(split_dataset.split("val").paths[0], training.paths[0])
    assert select_names(split_dataset)[0] == training.names[1:]
    assert "1 images are identical to validation images" in capsys.readouterr().err


@pytest.mark.parametrize("val", [None, "none"])
def test_unused_labelled_images_are_counted(tmp_path, capsys, val):
    write_photos(tmp_path, 7)
    for split, indices in {"train": [0, 1], "val": [2], "test": [3]}.items():
        write_file(tmp_path / f"ImageSets/Main/{split}.txt", "\n".join(f"IMG_{index:04}" for index in indices))
    dataset = read_dataset(tmp_path)
    assert len(select_names(dataset, val=val)[0]) == 2
    log = capsys.readouterr().err
    assert "3 labelled images are in no split and are not used" in log
    assert "1 labelled images are in the split 'test' and are not used" in log
    select_evaluation_split(dataset, None)
    assert "3 labelled images are in no split" in capsys.readouterr().err


def test_images_that_could_not_be_read_are_counted(tmp_path, capsys):
    write_photos(tmp_path, 4)
    write_file(tmp_path / "missing.xml", build_voc([("cat", 1, 1, 9, 9)], size=None))
    dataset = read_dataset(tmp_path)
    select_names(dataset)
    assert "1 x image not found: training skips the image" in capsys.readouterr().err
    select_evaluation_split(dataset, None)
    assert "1 x image not found: not scored" in capsys.readouterr().err


@pytest.mark.parametrize("val", [None, "none"])
def test_a_training_split_of_crowds_is_refused(split_dataset, val):
    is_crowd = np.isin(split_dataset.image_indices, split_dataset.splits["train"])
    dataset = replace(split_dataset, instances=replace(split_dataset.instances, is_crowd=is_crowd))
    with pytest.raises(RcnnError, match=r"every box \(5\) is marked as a crowd"):
        select_names(dataset, val=val)


def test_a_validation_set_that_takes_every_object_is_refused(split_dataset):
    with pytest.raises(RcnnError, match="the training set has no boxes.*--val none"):  # noqa: RUF043
        select_names(split_dataset, val=split_dataset.split("train"))


def test_overlapping_splits_are_separated(real_data):
    training, validation = select_names(read_dataset(real_data / "bccd"), split="trainval")
    assert (len(training), len(validation), set(training) & set(validation)) == (205, 87, set())


def test_an_unknown_validation_source_is_named(split_dataset):
    with pytest.raises(RcnnError, match="--val nope: no such file, and no such split"):
        select_names(split_dataset, val="nope")
