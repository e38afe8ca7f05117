"""Links between images that must stay in one split, and the groups that they form.

Two images are linked if they are copies of one photo, by their bytes, names or pixels, or consecutive video frames.
"""

import itertools
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from typing import NamedTuple

import numpy as np

from rcnn.data.dataset import Dataset
from rcnn.data.image_index import normalize_case, strip_image_suffix
from rcnn.data.similarity import (
    MIN_ALIGNMENT_GAIN,
    THUMBNAIL_SIZE,
    THUMBNAILS_SHAPE,
    compare_frames,
    compare_unaligned,
    find_near_duplicates,
)
from rcnn.data.splits import parse_split_name

_ROBOFLOW_SUFFIX_PATTERN = re.compile(r"\.rf\.[0-9a-z]+$")
_AUGMENTATION_SUFFIX_PATTERN = re.compile(
    r"([ _.-]+(aug(mented)?|[hv]?flip(ped)?(_?(h|v|lr|ud))?|mirror(ed)?|rot(ated?)?|crop(ped)?|zoom(ed)?|copy)"
    r"[_-]?\d*)+$"
)
_VIDEO_FRAME_PATTERN = re.compile(r"[._](mp4|m4v|mov|avi|mkv|webm)[ _#-]+\D*\d", re.IGNORECASE)  # clip_mp4-12
_NUMBER_PATTERN = re.compile(r"[0-9]+")
_MAX_COPIES_COMPARED = 3  # per frame
_MIN_VIDEO_FRAMES = 3  # two similar images can have consecutive numbers by chance
_EXACT_SIMILARITY = 0.995  # such a pair is one photo even if it is labelled differently
_MIN_DUPLICATE_LABEL_IOU, _MIN_FRAME_LABEL_IOU = 0.5, 0.2


class LinkKind(Enum):
    """The evidence for a link, strongest first. A value completes the sentence "A ... B"."""

    IDENTICAL = "is the same as"
    SAME_SOURCE = "is named as a copy of"
    NEAR_DUPLICATE = "is a near-duplicate of"
    ADJACENT_FRAME = "is a frame next to"


class Link(NamedTuple):
    first: int  # image indices
    second: int
    kind: LinkKind


class ImageFingerprint(NamedTuple):
    content_hash: str
    thumbnails: np.ndarray | None  # see `create_thumbnails`; None if the pixels are not compared


class FrameKey(NamedTuple):
    """An image's name without augmentation suffixes, split so that keys sort in frame order."""

    template: str  # the name with "#" for each number
    numbers: tuple[int, ...]


def find_links(dataset: Dataset, fingerprints: Mapping[str, ImageFingerprint]) -> list[Link]:
    """Return the links between the images of `dataset`, strongest first. `fingerprints` is keyed by path."""
    blank = np.zeros(THUMBNAILS_SHAPE, np.uint8)
    optional_thumbnails = (fingerprints[path].thumbnails for path in dataset.paths)
    thumbnails = np.stack([blank if pixels is None else pixels for pixels in optional_thumbnails])
    pairs, similarities = find_near_duplicates(thumbnails)
    is_consistent = _check_label_consistency(dataset, thumbnails, pairs, similarities, _MIN_DUPLICATE_LABEL_IOU)
    duplicate_pairs = pairs[is_consistent][np.argsort(-similarities[is_consistent], kind="stable")].tolist()
    source_names = _get_source_names(dataset.names)
    return [
        *_link_equal_keys([fingerprints[path].content_hash for path in dataset.paths], LinkKind.IDENTICAL),
        *_link_equal_keys(_get_copy_keys(dataset.names, source_names), LinkKind.SAME_SOURCE),
        *(Link(first, second, LinkKind.NEAR_DUPLICATE) for first, second in duplicate_pairs),
        *_link_frames(dataset, thumbnails),
    ]


def compute_group_ids(image_count: int, links: Iterable[Link], max_group_size: int | None = None) -> np.ndarray:
    """Return the (I,) connected component of each image. A link that would exceed `max_group_size` is ignored."""
    parents, sizes = list(range(image_count)), [1] * image_count

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]  # path halving
            index = parents[index]
        return index

    for link in links:
        first, second = find_root(link.first), find_root(link.second)
        if first != second and sizes[first] + sizes[second] <= (max_group_size or image_count):
            parents[second] = first
            sizes[first] += sizes[second]
    return np.array([find_root(index) for index in range(image_count)], np.int64)


def get_frame_keys(names: Sequence[str]) -> list[FrameKey]:
    """Return a key for each image name. Copies of one frame have equal keys."""
    return [
        FrameKey(_NUMBER_PATTERN.sub("#", name), tuple(map(int, _NUMBER_PATTERN.findall(name))))
        for name in _get_source_names(names)
    ]


def _get_source_names(names: Sequence[str]) -> list[str]:
    """Return each name without its split directories, extension and augmentation suffixes."""
    stems = [_get_stem(name) for name in names]
    existing_stems = set(stems)
    source_names = []
    for stem in stems:
        base = _AUGMENTATION_SUFFIX_PATTERN.sub("", _ROBOFLOW_SUFFIX_PATTERN.sub("", stem))
        # In "image_aug_7" the number may be all that identifies the photo.
        is_specific = base in existing_stems or _NUMBER_PATTERN.search(posixpath.basename(base))
        source_names.append(base if is_specific else _ROBOFLOW_SUFFIX_PATTERN.sub("", stem))
    return source_names


def _get_stem(name: str) -> str:
    *directories, file_name = normalize_case(name).split("/")
    return "/".join([*(part for part in directories if not parse_split_name(part)), strip_image_suffix(file_name)])


def _get_copy_keys(names: Sequence[str], source_names: list[str]) -> list[Hashable]:
    """Equal source names imply copies only if one had a suffix: train/1.jpg and val/1.jpg are unrelated."""
    augmented = {source for name, source in zip(names, source_names, strict=True) if source != _get_stem(name)}
    return [source if source in augmented else index for index, source in enumerate(source_names)]


def _link_equal_keys(keys: Iterable[Hashable], kind: LinkKind) -> Iterator[Link]:
    first_indices: dict[Hashable, int] = {}
    for index, key in enumerate(keys):
        if (first := first_indices.setdefault(key, index)) != index:
            yield Link(first, index, kind)


def _link_frames(dataset: Dataset, thumbnails: np.ndarray) -> list[Link]:
    """Link consecutively numbered images that look alike, or whose names contain that of one video file."""
    keys = get_frame_keys(dataset.names)
    copies = defaultdict(list)
    for index, key in enumerate(keys):
        copies[key].append(index)
    pairs: list[tuple[int, int]] = []
    candidates: list[tuple[int, int]] = []
    for key, next_key in itertools.pairwise(sorted(copies)):
        if key.template != next_key.template:
            continue
        has_video_name = _VIDEO_FRAME_PATTERN.search(dataset.names[copies[key][0]])
        if has_video_name and key.numbers[:-1] == next_key.numbers[:-1]:
            pairs.append((copies[key][0], copies[next_key][0]))
        else:
            candidates += itertools.product(copies[key][:_MAX_COPIES_COMPARED], copies[next_key][:_MAX_COPIES_COMPARED])
    pairs += _filter_frame_pairs(dataset, thumbnails, np.array(candidates, np.int64).reshape(-1, 2), keys)
    links = [Link(first, second, LinkKind.ADJACENT_FRAME) for first, second in pairs]
    video_ids = compute_group_ids(len(dataset), links).tolist()
    frame_counts = Counter(video_id for video_id, _ in set(zip(video_ids, keys, strict=True)))
    return [link for link in links if frame_counts[video_ids[link.first]] >= _MIN_VIDEO_FRAMES]


def _filter_frame_pairs(
    dataset: Dataset, thumbnails: np.ndarray, pairs: np.ndarray, keys: list[FrameKey]
) -> list[tuple[int, int]]:
    """Return those of the consecutively numbered (P, 2) `pairs` that look alike and belong to a video."""
    similarities = compare_frames(thumbnails, pairs)
    pairs, similarities = pairs[similarities > 0], similarities[similarities > 0]
    is_consistent = _check_label_consistency(dataset, thumbnails, pairs, similarities, _MIN_FRAME_LABEL_IOU)
    # A sequence in which objects mostly stay in position is a video, also at the frames where one enters or leaves.
    templates = [keys[first].template for first, _ in pairs.tolist()]
    pair_counts, consistent_counts = Counter(templates), Counter(itertools.compress(templates, is_consistent))
    return [
        (first, second)
        for (first, second), template, consistent in zip(pairs.tolist(), templates, is_consistent, strict=True)
        if consistent or "frame" in template or 2 * consistent_counts[template] > pair_counts[template]
    ]


def _check_label_consistency(
    dataset: Dataset, thumbnails: np.ndarray, pairs: np.ndarray, similarities: np.ndarray, min_iou: float
) -> np.ndarray:
    """Return (P,) bool: False for the `pairs` with the same framing but objects elsewhere, as from a fixed camera."""
    has_other_framing = similarities > compare_unaligned(thumbnails, pairs) + MIN_ALIGNMENT_GAIN
    is_consistent = has_other_framing | (similarities >= _EXACT_SIMILARITY)
    for row in np.flatnonzero(~is_consistent):
        is_consistent[row] = _compute_label_iou(dataset, *pairs[row]) >= min_iou
    return is_consistent


def _compute_label_iou(dataset: Dataset, first: int, second: int) -> float:
    """Return the IoU of the regions that two images' boxes cover, at thumbnail resolution; 1 if both are empty."""
    first_mask, second_mask = _rasterize_boxes(dataset, first), _rasterize_boxes(dataset, second)
    union = np.count_nonzero(first_mask | second_mask)
    return np.count_nonzero(first_mask & second_mask) / union if union else 1.0


def _rasterize_boxes(dataset: Dataset, index: int) -> np.ndarray:
    """Return the (S, S) mask of the thumbnail pixels that touch a box."""
    boxes = dataset.boxes[dataset.row_offsets[index] : dataset.row_offsets[index + 1]]
    corners = boxes.reshape(-1, 2, 2, 1) * (THUMBNAIL_SIZE / dataset.sizes[index, :, None])
    positions = np.arange(THUMBNAIL_SIZE)
    is_covered = (corners[:, 0] < positions + 1) & (corners[:, 1] > positions)  # (N, 2, S): columns, rows
    return is_covered[:, 1].T @ is_covered[:, 0]
