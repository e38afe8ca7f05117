"""Which images are linked as copies or video frames, and which are not."""

import tracemalloc

import numpy as np
import pytest
from data.scene_builders import create_photo, generate_frames, write_labelled_image, write_photos
from PIL import Image, ImageDraw, ImageEnhance, ImageOps
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from rcnn.data import check_dataset, read_dataset
from rcnn.data.grouping import Link, LinkKind, compute_group_ids, find_links
from rcnn.data.neighbours import find_nearest_neighbours

TRANSFORMS = {
    "recompressed": lambda image: image,
    "resized": lambda image: image.resize((90, 90)),
    "mirrored": ImageOps.mirror,
    "transposed": lambda image: image.transpose(Image.Transpose.TRANSPOSE),
    "rotated-90": lambda image: image.rotate(90, expand=True),
    "rotated-17": lambda image: image.rotate(17, Image.Resampling.BILINEAR),
    "darkened": lambda image: ImageEnhance.Brightness(image).enhance(0.5),
    "gray": lambda image: image.convert("L"),
    "channels-swapped": lambda image: Image.merge("RGB", image.split()[::-1]),
    "zoomed": lambda image: image.crop((8, 6, 120, 90)),
}


def find_groups(directory):
    """Return the sorted names in each group of two or more images."""
    dataset = read_dataset(directory)
    links = find_links(dataset, check_dataset(dataset, compare_pixels=True).fingerprints)
    group_ids = compute_group_ids(len(dataset), links)
    groups = [np.array(dataset.names)[group_ids == group_id].tolist() for group_id in set(group_ids)]
    return sorted(group for group in groups if len(group) > 1)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_copy_under_an_unrelated_name_is_linked_to_its_source_only(tmp_path, transform):
    write_photos(tmp_path, 30)
    write_labelled_image(tmp_path / "other.png", TRANSFORMS[transform](create_photo(7)))
    assert find_groups(tmp_path) == [["IMG_0007.jpg", "other.png"]]


@pytest.mark.parametrize(
    ("names", "is_linked"),
    [
        (["elm_jpg.rf.0a1b.jpg", "elm_jpg.rf.ffe3.jpg"], True),
        (["train/elm_jpg.rf.0a1b.jpg", "valid/elm_jpg.rf.ffe3.jpg"], True),
        (["elm.jpg", "elm_aug_2.jpg", "elm_crop1.jpg"], True),
        (["clip_mp4-0.jpg", "clip_mp4-1.jpg", "clip_mp4-10.jpg"], True),
        (["elm_jpg.rf.0a1b.jpg", "oak_jpg.rf.0a1b.jpg"], False),
        (["image_aug_1.jpg", "image_aug_2.jpg"], False),
        (["train/1.jpg", "val/1.jpg"], False),
        (["frame_1.jpg", "frame_2.jpg", "frame_3.jpg"], False),
    ],
)
def test_names_link_images_whose_pixels_differ(tmp_path, names, is_linked):
    for seed, name in enumerate(names):
        write_labelled_image(tmp_path / name, create_photo(seed))
    assert find_groups(tmp_path) == ([names] if is_linked else [])


@pytest.mark.parametrize("camera", ["fixed", "panning"])
def test_videos_with_continuous_numbering_form_one_group_each(tmp_path, camera):
    expected = [[f"{12 * video + index}.jpg" for index in range(12)] for video in range(3)]
    for video, names in enumerate(expected):
        for name, frame in zip(names, generate_frames(video, 12, camera), strict=True):
            write_labelled_image(tmp_path / name, *frame)
    assert find_groups(tmp_path) == sorted(map(sorted, expected))


def test_a_video_stays_one_group_when_its_object_disappears(tmp_path):
    for index, (image, boxes) in enumerate(generate_frames(0, 16)):
        write_labelled_image(tmp_path / f"{index}.jpg", image, [] if 6 <= index < 9 else boxes)
    assert [len(group) for group in find_groups(tmp_path)] == [16]


def test_a_shared_background_with_objects_elsewhere_is_no_link(tmp_path):
    for index, cell in enumerate(np.random.default_rng(0).permutation(12).tolist()):
        left, top = 32 * (cell % 4), 32 * (cell // 4)
        image, box = create_photo(0), (left + 4, top + 4, left + 28, top + 28)
        ImageDraw.Draw(image).ellipse(box, "white")
        write_labelled_image(tmp_path / f"{index}.jpg", image, [box])
    assert find_groups(tmp_path) == []


def test_a_shared_border_is_no_link(tmp_path):
    for seed in range(10):
        faint_photo = ImageEnhance.Contrast(create_photo(seed)).enhance(0.2)
        letterboxed = ImageOps.expand(faint_photo, (0, 16), "black").rotate(90 * seed)
        write_labelled_image(tmp_path / f"{seed}.jpg", letterboxed)
    assert find_groups(tmp_path) == []


def test_group_ids_agree_with_scipy_and_respect_a_size_limit():
    pairs = np.random.default_rng(0).integers(0, 200, (130, 2))
    links = [Link(first, second, LinkKind.NEAR_DUPLICATE) for first, second in pairs.tolist()]
    _, expected = connected_components(coo_array((np.ones(len(pairs)), pairs.T), (200, 200)), directed=False)
    group_ids = compute_group_ids(200, links)
    np.testing.assert_array_equal(group_ids[:, None] == group_ids, expected[:, None] == expected)
    assert np.bincount(compute_group_ids(200, links, max_group_size=5)).max() == 5


def test_neighbour_search_finds_planted_pairs_in_linear_memory():
    rng = np.random.default_rng(0)
    descriptors = rng.standard_normal((12_000, 64), np.float32)
    descriptors[-200:] = descriptors[:200] + 0.1 * rng.standard_normal((200, 64), np.float32)
    tracemalloc.start()
    pairs, similarities = find_nearest_neighbours(descriptors)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    pairs = pairs[similarities > 0.8]
    assert (pairs[:, 1] - pairs[:, 0] == 11_800).all()
    assert len(pairs) >= 195
    assert peak_bytes < 10 * descriptors.nbytes  # the matrix of all pairs would take 187 times as much
