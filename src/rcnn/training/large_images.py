"""Replacement of very large images by windows on disk, so that training decodes each of those images only once.

A window is one tile of `input.tile`, or the whole image without tiles, downscaled to the resolution that training uses.
The model resizes a window to the same input as its region of the original, so no other code distinguishes the two.
"""

import math
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from rcnn.config import Config
from rcnn.console import create_progress_bar, log_message
from rcnn.data import Dataset, Sample
from rcnn.data.images.reader import open_decoder
from rcnn.detections.pixels import Pixels, convert_to_pixels, extract_region
from rcnn.errors import RcnnError, capture_error
from rcnn.inference.tiles import compute_tile_boxes
from rcnn.process_group import ProcessGroup, get_local_rank
from rcnn.storage.files import report_write_errors
from rcnn.structures import Instances
from rcnn.structures.affine import build_affine
from rcnn.structures.intensity import IntensityMapping
from rcnn.training.augmentation import MIN_BOX_SIDE, MIN_VISIBLE_FRACTION
from rcnn.training.budget import TimeBudget
from rcnn.training.run_directory import WINDOW_DIRECTORY

MAX_ORDINARY_PIXELS = 2**25  # 5,792 x 5,792: 100 MB decoded
BYTES_PER_SECOND = 1e7  # of a timed run: more windows than this are not trained on in that time
DECODED_PIXELS_PER_SECOND = 8e7  # a typical rate, used only to divide the disk quota among the images


@dataclass(frozen=True)
class WindowLimits:
    name: str
    time_share: float  # of the remaining time
    max_bytes: float
    quota_share: float  # of `BYTES_PER_SECOND`
    max_empty_fraction: float  # of an image's windows, since objects may be sparse


TRAINING_LIMITS = WindowLimits("training", time_share=0.3, max_bytes=8e9, quota_share=1, max_empty_fraction=0.25)
VALIDATION_LIMITS = WindowLimits("validation", time_share=0.08, max_bytes=1e9, quota_share=0.25, max_empty_fraction=0.5)


@dataclass(frozen=True)
class Window:
    box: np.ndarray  # (4,) int, in the original image
    sample: Sample


class WindowStore:
    """The windows' temporary files. One process on each machine writes them, and `close` deletes them."""

    def __init__(
        self,
        run_directory: Path,
        config: Config,
        intensity_mapping: IntensityMapping | None,
        budget: TimeBudget,
        process_group: ProcessGroup,
    ) -> None:
        self.run_directory, self.config, self.intensity_mapping = run_directory, config, intensity_mapping
        self.budget, self.process_group = budget, process_group
        self.is_writer = get_local_rank() == 0
        self.directory: Path | None = None

    def replace_large_images(self, dataset: Dataset, limits: WindowLimits) -> Dataset:
        """Return the ordinary images of `dataset`, followed by windows of the large ones.

        A timed run may omit large images. The order does not depend on the clock, so a resumed run keeps the indices.
        """
        is_large = dataset.sizes.prod(1) > MAX_ORDINARY_PIXELS
        if not is_large.any():
            return dataset
        large_images, directory = _shuffle_images(dataset.subset(is_large)), self._create_directory()
        deadline = self.budget.get_deadline(limits.time_share)
        free_bytes = min(limits.max_bytes, limits.quota_share * BYTES_PER_SECOND * self.budget.limit)
        mean_area = large_images.sizes.prod(1).mean()
        decodable_count = limits.time_share * self.budget.limit * DECODED_PIXELS_PER_SECOND / mean_area
        bytes_per_image = free_bytes / np.clip(decodable_count, 1, len(large_images))

        windows: list[Sample] = []
        image_count, start_time = 0, self.budget.elapsed
        with create_progress_bar() as progress_bar:
            for index, sample in enumerate(progress_bar.track(large_images, description="large images")):
                path_prefix = directory / f"{limits.name}-{index}"
                image_windows = plan_windows(sample, self.config, bytes_per_image, limits, path_prefix)
                if not self._write_windows(sample, image_windows):
                    continue
                image_count += 1
                windows += [window.sample for window in image_windows]
                free_bytes -= sum(3 * window.sample.width * window.sample.height for window in image_windows)
                next_end_time = self.budget.elapsed + (self.budget.elapsed - start_time) / image_count
                if self.budget.is_timed and self.process_group.reduce_any(next_end_time > deadline or free_bytes <= 0):
                    break
        samples = [*dataset.subset(~is_large), *windows]
        if not samples:
            raise RcnnError(f"{dataset.source}: the {limits.name} images can no longer be read")
        _log_windows(large_images, image_count, len(windows), self.config.input.tile, limits.name)
        return replace(Dataset.from_samples(samples, dataset.classes, dataset.class_ids), source=dataset.source)

    def close(self) -> None:
        if self.directory is not None and self.is_writer:
            shutil.rmtree(self.directory, ignore_errors=True)

    def _create_directory(self) -> Path:
        """Only rank 0's machine has the run directory, so the other machines use their temporary directory."""
        if self.directory is None:
            group, directory = self.process_group, self.run_directory / WINDOW_DIRECTORY
            if self.is_writer and not group.is_main:
                directory = Path(tempfile.mkdtemp(prefix="rcnn-windows-"))
            self.directory = group.all_gather(directory, Path)[group.rank - get_local_rank()]
        return self.directory

    def _write_windows(self, sample: Sample, windows: Sequence[Window]) -> bool:
        """Return whether every machine could decode the image. A write error is raised on all ranks."""
        read_error = write_error = None
        if self.is_writer:
            scale = windows[0].sample.width / (windows[0].box[2] - windows[0].box[0])
            pixels = capture_error(_decode_pixels, sample.path, scale, self.intensity_mapping)
            if isinstance(pixels, RcnnError):
                read_error = pixels
            else:
                write_error = capture_error(_save_windows, pixels, sample, windows)
        for error in filter(None, self.process_group.all_gather(write_error, None)):
            raise error
        for error in filter(None, self.process_group.all_gather(read_error, None)):
            log_message(f"Skipping {error}")
            return False
        return True


def plan_windows(sample: Sample, config: Config, max_bytes: float, limits: WindowLimits, prefix: Path) -> list[Window]:
    """Return one or more windows of `sample` that fit in `max_bytes`. Their paths begin with `prefix`."""
    tile_boxes = compute_tile_boxes(sample.width, sample.height, config.input.tile)
    tile_size = tile_boxes[0, 2:] - tile_boxes[0, :2]
    scale = min(float(config.input.compute_scale(tile_size)) * config.train.zoom**0.5, 1)  # as in `ImageCache`
    window_size = np.ceil(tile_size * scale).astype(int)
    width, height = window_size.tolist()
    max_count = max(int(max_bytes // (3 * width * height)), 1)

    occupied: list[Window] = []
    empty: list[Window] = []
    for index in _order_tiles(sample, tile_boxes, max_count):
        box = tile_boxes[index]
        name = sample.name if len(tile_boxes) == 1 else f"{sample.name} at {box[0]}, {box[1]}"
        instances = _crop_instances(sample.instances, box, window_size)
        window_sample = Sample(Path(f"{prefix}-{index}.ppm"), name, name, width, height, instances)
        (empty if window_sample.is_crowd.all() else occupied).append(Window(box, window_sample))
        if len(occupied) == max_count:
            break
    total_count = min(len(occupied) / (1 - limits.max_empty_fraction), max_count)
    empty = empty[: int(total_count * limits.max_empty_fraction) if occupied else 1]
    return occupied[: max_count - len(empty)] + empty


def _order_tiles(sample: Sample, tile_boxes: np.ndarray, max_count: int) -> list[int]:
    """Return the tile indices in a seeded order, of which the first `max_count` / 2 cover all classes equally."""
    rng, centers = np.random.default_rng(0), (sample.boxes[:, :2] + sample.boxes[:, 2:]) / 2
    tile_centers = (tile_boxes[:, :2] + tile_boxes[:, 2:]) / 2
    labels, first_indices = np.unique(sample.labels[~sample.is_crowd]), []
    for label in labels:
        class_centers = rng.permutation(centers[(sample.labels == label) & ~sample.is_crowd])
        for center in class_centers[: math.ceil(max_count / 2 / len(labels))]:
            first_indices.append(int(np.abs(tile_centers - center).sum(1).argmin()))
    return list(dict.fromkeys([*first_indices, *rng.permutation(len(tile_boxes)).tolist()]))


def _crop_instances(instances: Instances, box: np.ndarray, window_size: np.ndarray) -> Instances:
    """Map the objects in `box` to a window of `window_size`. As in a training crop, mostly cut objects are crowds."""
    instances = instances[((instances.boxes[:, :2] < box[2:]) & (instances.boxes[:, 2:] > box[:2])).all(1)]
    scale = window_size / (box[2:] - box[:2])
    visible = instances.apply_affine(build_affine(tuple(scale), tuple(-box[:2] * scale)), [0, 0, *window_size])
    full_sides = (instances.boxes[:, 2:] - instances.boxes[:, :2]) * scale
    sides = visible.boxes[:, 2:] - visible.boxes[:, :2]
    is_mostly_cut = sides.prod(1) < MIN_VISIBLE_FRACTION * full_sides.prod(1)
    is_sliver = is_mostly_cut & (sides.min(1) < MIN_BOX_SIDE)
    return replace(visible, is_crowd=instances.is_crowd | is_mostly_cut)[~is_sliver]


def _shuffle_images(dataset: Dataset) -> Dataset:
    """Return `dataset` in a seeded order that starts with an image that has objects, since it may be the only one."""
    order = np.random.default_rng(0).permutation(len(dataset))
    has_objects = np.isin(order, dataset.image_indices[~dataset.is_crowd])
    return dataset.subset(np.roll(order, -has_objects.argmax()))


def _decode_pixels(path: Path, scale: float, intensity_mapping: IntensityMapping | None) -> Pixels:
    with open_decoder(path) as decoder:
        return convert_to_pixels(decoder.decode(scale, intensity_mapping, prefer_array=True))


def _save_windows(pixels: Pixels, sample: Sample, windows: Sequence[Window]) -> None:
    """`pixels` is the image of `sample` at any resolution. PPM is lossless, and costs no time to encode or decode."""
    decoded_size = np.array(pixels.shape[1::-1])
    for window in windows:
        path, size = window.sample.path, (window.sample.width, window.sample.height)
        corners = window.box.reshape(2, 2) * decoded_size / [sample.width, sample.height]  # in `pixels`, fractional
        start, end = np.floor(corners[0]).astype(int), np.ceil(corners[1]).astype(int)
        factor = max(int(((end - start) / size).min() / 2), 1)  # the resize does the last factor of 2, with a filter
        region = Image.fromarray(extract_region(pixels, (*start.tolist(), *end.tolist()), factor))
        source_box = tuple(((corners - start) / factor).ravel().tolist())
        with report_write_errors(path):
            path.parent.mkdir(exist_ok=True)
            region.resize(size, Image.Resampling.BILINEAR, source_box).save(path)


def _log_windows(large_images: Dataset, image_count: int, window_count: int, tile_size: int, name: str) -> None:
    if image_count < len(large_images):
        log_message(f"Only {image_count} of the {len(large_images)} large {name} images can be used in this run.")
    if tile_size:
        sizes = large_images.sizes[:image_count].tolist()
        tile_count = sum(len(compute_tile_boxes(width, height, tile_size)) for width, height in sizes)
        log_message(f"Using {window_count:,} of the {tile_count:,} tiles of {image_count} large {name} images.")
