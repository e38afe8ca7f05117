"""The automatic validation split, which keeps linked images on one side."""

import itertools
from typing import NamedTuple

import numpy as np

from rcnn.data.dataset import Dataset
from rcnn.data.grouping import Link, LinkKind, compute_group_ids, get_frame_keys

MAX_VALIDATION_IMAGES = 500  # more would cost time and barely reduce the variance of AP
_MAX_OVERSHOOT = 1.5  # held-out images over the requested number, if the groups allow it
_MAX_IMAGES_COUNTED_PER_GROUP = 50  # so that a large data set is not validated on a single video
_MAX_GAP_FRAMES = 10


class Holdout(NamedTuple):
    validation_indices: np.ndarray  # sorted
    excluded_indices: np.ndarray  # linked to validation images, and used by neither side
    cut_group_size: int = 0  # of the largest group that had to be divided; 0 if none was


def select_random_holdout(image_count: int, share: float, seed: int) -> Holdout:
    """Hold out `share` of the images, ignoring links. Checkpoints of formats 1 to 3 depend on this exact choice."""
    count = min(max(round(share * image_count), 1), MAX_VALIDATION_IMAGES)
    return Holdout(np.sort(np.random.default_rng(seed).permutation(image_count)[:count]), np.zeros(0, np.int64))


def select_grouped_holdout(dataset: Dataset, links: list[Link], share: float, seed: int) -> Holdout:
    """Hold out whole groups that total about `share` of two or more images, or else the end of a large group."""
    image_count = len(dataset)
    target_count = max(round(share * image_count), 1)
    group_ids = compute_group_ids(image_count, links)
    shuffled_group_ids = list(dict.fromkeys(group_ids[np.random.default_rng(seed).permutation(image_count)].tolist()))
    sizes = np.bincount(group_ids)
    object_counts = np.bincount(group_ids[dataset.image_indices[~dataset.is_crowd]], minlength=len(sizes))
    # With two or three videos, a larger validation set is preferable to dividing one.
    for max_count in (round(_MAX_OVERSHOOT * target_count), image_count // 2):
        selected = _select_groups(shuffled_group_ids, sizes, object_counts, target_count, max_count)
        indices = np.flatnonzero(np.isin(group_ids, selected))
        if 2 * len(indices) >= min(target_count, MAX_VALIDATION_IMAGES):
            return _limit_validation_images(indices, np.zeros(0, np.int64))
    return _cut_sequence(dataset, links, group_ids, min(target_count, MAX_VALIDATION_IMAGES, image_count - 1))


def _select_groups(
    group_ids: list[int], sizes: np.ndarray, object_counts: np.ndarray, target_count: int, max_count: int
) -> list[int]:
    """Take groups in order up to `target_count` images, never exceeding `max_count`. Both sides get objects."""
    selected: list[int] = []
    image_count = counted_image_count = 0
    remaining_object_count = object_counts.sum()
    for group_id in group_ids:
        if image_count >= target_count or counted_image_count >= MAX_VALIDATION_IMAGES:
            break
        leaves_a_side_empty = object_counts[group_id] == remaining_object_count or not (
            selected or object_counts[group_id]
        )
        if image_count + sizes[group_id] <= max_count and not leaves_a_side_empty:
            selected.append(group_id)
            image_count += sizes[group_id]
            counted_image_count += min(sizes[group_id], _MAX_IMAGES_COUNTED_PER_GROUP)
            remaining_object_count -= object_counts[group_id]
    return selected


def _cut_sequence(dataset: Dataset, links: list[Link], group_ids: np.ndarray, target_count: int) -> Holdout:
    """Hold out the last images in frame order, each with its closest copies, and exclude the frames just before."""
    image_count = len(dataset)
    video_ids = compute_group_ids(image_count, (link for link in links if link.kind is LinkKind.ADJACENT_FRAME))
    # Near-duplicates within one video would break up the contiguous run.
    copy_links = (
        link
        for link in links
        if link.kind in (LinkKind.IDENTICAL, LinkKind.SAME_SOURCE) or video_ids[link.first] != video_ids[link.second]
    )
    copy_ids = compute_group_ids(image_count, copy_links, max_group_size=max(target_count, image_count // 4))
    order = sorted(range(image_count), key=get_frame_keys(dataset.names).__getitem__, reverse=True)
    has_objects = np.bincount(dataset.image_indices[~dataset.is_crowd], minlength=image_count) > 0
    if has_objects.sum() > 2 * target_count:  # empty frames at the end would give no AP
        order = list(itertools.dropwhile(lambda index: not has_objects[index], order))
    ordered_copy_ids = np.array(list(dict.fromkeys(copy_ids[order].tolist())))
    cumulative_sizes = np.cumsum(np.bincount(copy_ids)[ordered_copy_ids])
    selected_count = min(int(np.searchsorted(cumulative_sizes, target_count)) + 1, len(ordered_copy_ids) - 1)
    is_validation = np.isin(copy_ids, ordered_copy_ids[:selected_count])

    is_in_cut_video = np.isin(video_ids, video_ids[is_validation]) & ~is_validation
    gap_indices = [index for index in order if is_in_cut_video[index]][: min(target_count // 2, _MAX_GAP_FRAMES)]
    is_excluded = np.isin(copy_ids, copy_ids[gap_indices])
    cut_group_ids = np.intersect1d(group_ids[is_validation], group_ids[~is_validation])
    holdout = _limit_validation_images(np.flatnonzero(is_validation), np.flatnonzero(is_excluded))
    return holdout._replace(cut_group_size=int(np.bincount(group_ids)[cut_group_ids].max(initial=0)))


def _limit_validation_images(indices: np.ndarray, excluded_indices: np.ndarray) -> Holdout:
    """Validate on at most `MAX_VALIDATION_IMAGES` evenly spaced `indices`, and exclude the others."""
    positions = np.linspace(0, len(indices) - 1, min(len(indices), MAX_VALIDATION_IMAGES)).round().astype(np.int64)
    return Holdout(indices[positions], np.union1d(excluded_indices, np.delete(indices, positions)))
