"""Selective search (Uijlings et al., 2013): one ranking of the boxes of several region hierarchies."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from PIL import Image

from rcnn.errors import RcnnError
from rcnn.kernels.colour import (
    blur_planes,
    convert_to_hsv,
    convert_to_hue,
    convert_to_intensity,
    convert_to_lab,
    convert_to_rgi,
)
from rcnn.kernels.grouping import group_regions
from rcnn.kernels.histograms import compute_bin_indices, compute_histograms, measure_segments
from rcnn.kernels.nms import compute_nms
from rcnn.kernels.segmentation import segment_graph, sort_edges

MAX_PIXELS = 200_000  # the paper's constants are for VOC's 500 x 375; larger images are downscaled to this area
MIN_BOX_SIZE = 20  # pixels, after downscaling
APPEARANCE_WEIGHT = 0.5  # of the colour and texture similarities, relative to size and fill
DEDUPLICATED_BOX_COUNT = 2000  # the number of proposals that the detectors use
REVISION = 2  # part of the cache key: increment it with any change to the results

ColourConversion = Callable[[np.ndarray], np.ndarray]


class Hierarchy(NamedTuple):
    """The result of `group_regions`."""

    boxes: np.ndarray
    parents: np.ndarray


class Similarity(NamedTuple):
    """The terms of a similarity measure."""

    colour: bool = False
    texture: bool = False
    size: bool = False
    fill: bool = False


class Mode(NamedTuple):
    """A hierarchy is built for each combination of a colour space, a scale k and a similarity."""

    colour_spaces: tuple[ColourConversion, ...]
    scales: tuple[int, ...]
    similarities: tuple[Similarity, ...]
    duplicate_iou: float = 0.92


ALL_TERMS = Similarity(colour=True, texture=True, size=True, fill=True)
WITHOUT_COLOUR = ALL_TERMS._replace(colour=False)
MODES = {
    "single": Mode((convert_to_hsv,), (100,), (ALL_TERMS,)),
    # The paper's fast mode has no rgI. Without it, MABO only equals that of OpenCV's fast mode, which has more scales.
    "fast": Mode((convert_to_hsv, convert_to_lab, convert_to_rgi), (50, 100), (ALL_TERMS, WITHOUT_COLOUR)),
    "quality": Mode(
        (convert_to_hsv, convert_to_lab, convert_to_rgi, convert_to_hue, convert_to_intensity),
        (50, 100, 150, 300),
        (ALL_TERMS, WITHOUT_COLOUR, Similarity(fill=True), Similarity(size=True)),
        duplicate_iou=0.8,  # 80 hierarchies produce many more near-duplicates
    ),
}


def selective_search(
    rgb_array: np.ndarray, mode: str = "fast", seed: int = 0, observer: Callable[..., None] | None = None
) -> np.ndarray:
    """Return (N, 4) float32 boxes (x1, y1, x2, y2) in pixels, best first, for (H, W, 3) uint8 RGB. N is at least 1.

    mode: "single", "fast" or "quality".
    seed: changes the ranking, but not the set of boxes.
    observer: is called once as `observer("proposals", hierarchy=(labels, parents, hierarchy_count, box_count))`, with
        the segment label of each downscaled pixel and the parent of each region in the first hierarchy.
    """
    image = np.asarray(rgb_array)
    if image.dtype != np.uint8 or image.shape[2:] != (3,) or not image.size:
        raise RcnnError(f"rgb_array must be a non-empty (H, W, 3) uint8 RGB array, got {image.shape} {image.dtype}")
    if mode not in MODES:
        raise RcnnError(f"unknown selective search mode {mode!r}. Choose from {', '.join(MODES)}.")
    if seed < 0:
        raise RcnnError(f"seed must be 0 or more, got {seed}")
    downscaled = _downscale_image(image)
    labels, hierarchies = _build_hierarchies(downscaled, MODES[mode])
    if observer is not None:
        box_count = sum(len(hierarchy.boxes) for hierarchy in hierarchies)
        observer("proposals", hierarchy=(labels, hierarchies[0].parents, len(hierarchies), box_count))
    boxes = _rank_boxes(hierarchies, seed)
    boxes = _demote_duplicates(boxes, MODES[mode].duplicate_iou)
    (height, width), (downscaled_height, downscaled_width) = image.shape[:2], downscaled.shape[:2]
    return (boxes * np.tile([width, height], 2) / np.tile([downscaled_width, downscaled_height], 2)).astype(np.float32)


def _downscale_image(image: np.ndarray) -> np.ndarray:
    """Return a copy of at most MAX_PIXELS. It is writable and C-contiguous, so numba compiles each kernel only once."""
    scale = (MAX_PIXELS * 3 / image.size) ** 0.5
    if scale < 1:
        height, width = (min(max(int(length * scale), 1), MAX_PIXELS) for length in image.shape[:2])
        image = np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR, reducing_gap=2))
    return image.copy()


def _build_hierarchies(image: np.ndarray, mode: Mode) -> tuple[np.ndarray, list[Hierarchy]]:
    """Return the labels of the first segmentation, and all hierarchies in an order independent of the thread count."""
    with ThreadPoolExecutor(os.cpu_count()) as executor:
        # The queue is FIFO, so a task only waits for a future that is already running: there is no deadlock.
        feature_futures = [executor.submit(_compute_pixel_features, image, convert) for convert in mode.colour_spaces]
        futures = [
            executor.submit(_segment_and_group, feature_future, k, mode.similarities)
            for k in mode.scales
            for feature_future in feature_futures
        ]
        first_labels, _ = futures[0].result()
        return first_labels, [hierarchy for future in futures for hierarchy in future.result()[1]]


def _compute_pixel_features(image: np.ndarray, convert_colours: ColourConversion) -> tuple[np.ndarray, ...]:
    """Return the sorted edges, their offsets and the histogram bin indices, which are the same for every scale."""
    planes = convert_colours(image)
    blurred_planes = blur_planes(planes)
    return *sort_edges(blurred_planes), compute_bin_indices(planes, blurred_planes)


def _segment_and_group(
    feature_future: Future[tuple[np.ndarray, ...]], k: int, similarities: tuple[Similarity, ...]
) -> tuple[np.ndarray, list[Hierarchy]]:
    edges, offsets, bin_indices = feature_future.result()
    height, width = bin_indices.shape[2:]
    labels, segment_count = segment_graph(edges, offsets, height, width, k)
    colour_histograms, texture_histograms = compute_histograms(labels, segment_count, bin_indices)
    sizes, boxes, pairs = measure_segments(labels, segment_count)
    no_histograms = np.empty((segment_count, 0), np.float32)
    hierarchies = []
    for similarity in similarities:
        colour = colour_histograms if similarity.colour else no_histograms
        texture = texture_histograms if similarity.texture else no_histograms
        histograms = APPEARANCE_WEIGHT * np.hstack([colour, texture])
        hierarchies.append(Hierarchy(*group_regions(sizes, boxes, pairs, histograms, similarity.size, similarity.fill)))
    return labels, hierarchies


def _rank_boxes(hierarchies: list[Hierarchy], seed: int) -> np.ndarray:
    """Sort by position from the top of the hierarchy times a uniform random number, and deduplicate (section 3.3).

    A region takes the position of its parent, so a small region that is merged late has a high rank.
    """
    boxes = np.concatenate([hierarchy.boxes for hierarchy in hierarchies])
    positions = np.concatenate([len(hierarchy.parents) + 1 - hierarchy.parents for hierarchy in hierarchies])
    image_size = boxes[-1, 2:]
    # A narrower box would cover less than half of its expanded box.
    is_large_enough = (2 * (boxes[:, 2:] - boxes[:, :2]) >= np.minimum(MIN_BOX_SIZE, image_size)).all(axis=1)
    boxes, positions = boxes[is_large_enough], positions[is_large_enough]
    ranks = positions * np.random.default_rng(seed).random(len(positions))
    boxes = _expand_small_boxes(boxes[np.argsort(ranks)], image_size)
    keys = np.ravel_multi_index(tuple(boxes.T), (*image_size + 1, *image_size + 1))
    _, first_indices = np.unique(keys, return_index=True)
    return boxes[np.sort(first_indices)]


def _expand_small_boxes(boxes: np.ndarray, image_size: np.ndarray) -> np.ndarray:
    """Expand widths and heights to MIN_BOX_SIZE about the centre, within `image_size` (width, height)."""
    sizes = np.maximum(boxes[:, 2:] - boxes[:, :2], np.minimum(MIN_BOX_SIZE, image_size))
    top_left = ((boxes[:, :2] + boxes[:, 2:] - sizes) // 2).clip(0, image_size - sizes)
    return np.hstack([top_left, top_left + sizes])


def _demote_duplicates(boxes: np.ndarray, iou_threshold: float) -> np.ndarray:
    """Move the first DEDUPLICATED_BOX_COUNT boxes that pass NMS to the front.

    All hierarchies contain almost the same large regions, which would otherwise displace the small boxes.
    """
    order = np.arange(len(boxes))
    kept = compute_nms(boxes.astype(np.float32), np.zeros_like(order), order, iou_threshold, DEDUPLICATED_BOX_COUNT)
    return np.concatenate([boxes[kept], np.delete(boxes, kept, axis=0)])
