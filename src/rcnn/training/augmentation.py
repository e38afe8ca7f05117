"""The random geometry and colour of training crops: zoom, crop, flip, rot90, mosaic, mixup and colour gains.

A crop has up to 8 tiles: 4 mosaic quadrants in each of 2 mixup layers. Every tile is one affine matrix and one colour
transform, drawn here for a whole batch at once. `ops.render_crops` applies them to the pixels.
"""

from dataclasses import dataclass, fields, replace

import numpy as np

from rcnn.data import Dataset
from rcnn.settings.backbone import InputSettings
from rcnn.settings.training import TrainSettings
from rcnn.structures import Instances

LAYER_COUNT, QUADRANT_COUNT = 2, 4
TILE_COUNT = LAYER_COUNT * QUADRANT_COUNT
OBJECT_CENTERED_PROBABILITY = 0.75  # that a tile's window contains the center of a sampled object
MIN_VISIBLE_FRACTION = 0.4  # an object with less of its area in the tile is ignored
MIN_BOX_SIDE = 1.0  # pixels
MID_GREY = 116  # the fixed point of the contrast change
# An augmentation can change a label: K17 may be K23's mirror image, a 6 a rotated 9, and two classes may differ only
# in shade or size. So each is disabled from this progress on, which leaves time to learn such classes.
UNFLIPPED_FROM = 2 / 3
UNDISTORTED_FROM = 0.85

_ROT90 = np.array([[0, 1], [-1, 0]])  # counterclockwise, with y pointing down
_ROTATIONS = np.stack([np.linalg.matrix_power(_ROT90, count) for count in range(4)])


def schedule_augmentation(settings: TrainSettings, progress: float) -> TrainSettings:
    """Return the augmentation that applies at `progress`, from 0 to 1."""
    if progress >= UNFLIPPED_FROM:
        settings = replace(settings, flip=False, turn=0.0)
    if progress >= UNDISTORTED_FROM:
        mosaic = settings.mosaic if settings.mosaic_zoom == 1 else 0.0  # the objects fit a quadrant only when reduced
        settings = replace(settings, colour=0.0, mixup=0.0, zoom=1.0, stretch=1.0, mosaic=mosaic)
    return settings


@dataclass(frozen=True)
class CropPlan:
    """B crops of T tiles each."""

    image_indices: np.ndarray  # (B, T) into the data set; -1 for an unused tile
    matrices: np.ndarray  # (B, T, 3, 3) from the original image's pixels to the crop's
    bounds: np.ndarray  # (B, T, 4) the pixels of the crop that each tile covers
    colours: np.ndarray  # (B, T, 3) gain of the channel, gain of the luma, offset
    weights: np.ndarray  # (B, T) mixup weights
    sizes: np.ndarray  # (B, 2) height and width
    scales: np.ndarray  # (B,) the first tile's zoom
    seeds: np.ndarray  # (B,) for the sampling of anchors and regions

    def __getitem__(self, rows: np.ndarray) -> "CropPlan":
        return CropPlan(*(getattr(self, field.name)[rows] for field in fields(self)))


class CropSampler:
    """Draws crops that favour rare classes. `balance` is `train.balance`."""

    def __init__(self, dataset: Dataset, input_settings: InputSettings, balance: float) -> None:
        self.dataset, self.input_scales = dataset, input_settings.compute_scale(dataset.sizes)
        class_counts = np.bincount(dataset.labels, ~dataset.is_crowd).clip(1)
        object_weights = class_counts[dataset.labels] ** -balance
        self.object_cdf = np.concatenate([[0], object_weights.cumsum()])  # not normalized
        # An image is as likely to join a mosaic as its rarest class demands.
        image_weights = np.full(len(dataset), object_weights.min(initial=1))
        np.maximum.at(image_weights, dataset.image_indices, object_weights)
        self.image_cdf = image_weights.cumsum() / image_weights.sum()
        self.replacements = np.arange(len(dataset))  # the image to use in place of each; differs for unreadable ones

    def plan_crops(self, first_indices: np.ndarray, settings: TrainSettings, rng: np.random.Generator) -> CropPlan:
        """Return one crop for each of `first_indices`, which is the image of its first tile."""
        shape = len(first_indices), LAYER_COUNT, QUADRANT_COUNT
        indices = self.image_cdf[:-1].searchsorted(rng.random(shape))
        indices[:, 0, 0], indices[:, 1, 0] = first_indices, rng.integers(len(self.dataset), size=shape[0])
        indices = self.replacements[indices]

        is_mixup = rng.random(shape[0]) < settings.mixup
        first_weights = np.where(is_mixup, rng.beta(16, 16, shape[0]), 1)  # near 0.5 (Zhang et al., 2018)
        weights = np.stack([first_weights, 1 - first_weights], 1)[..., None].repeat(QUADRANT_COUNT, 2)
        is_mosaic = rng.random((*shape[:2], 1)) < (settings.mosaic if settings.crop else 0)
        is_used = (weights > 0) & (is_mosaic | (np.arange(QUADRANT_COUNT) == 0))
        cell_origins, cell_sizes = _draw_cells(is_mosaic, settings.crop, rng)

        scales = self.input_scales[indices] * settings.zoom ** rng.uniform(-1, 1, shape)
        scales *= settings.mosaic_zoom ** (rng.random(shape) * is_mosaic)
        zooms = scales[..., None] * settings.stretch ** (rng.uniform(-1, 1, (*shape, 1)) * [0.5, -0.5])
        orientations = _draw_orientations(shape, settings, rng)

        # In the source's orientation: the size of the tile, and the window of the image that fills it.
        is_transposed = orientations[..., 0, :1] == 0
        image_sizes = self.dataset.sizes[indices]
        limits = np.where(is_transposed, cell_sizes[..., ::-1], cell_sizes)
        tile_sizes = np.minimum(image_sizes * zooms, limits).round().clip(min=1)
        window_sizes = np.minimum(tile_sizes / zooms, image_sizes)
        window_sizes = np.where(tile_sizes < limits, image_sizes, window_sizes)
        window_origins = self._draw_window_origins(indices, window_sizes, rng)

        matrices = np.zeros((*shape, 3, 3))
        matrices[..., :2, :2] = linear = orientations * (tile_sizes / window_sizes)[..., None, :]
        output_sizes = np.where(is_transposed, tile_sizes[..., ::-1], tile_sizes)
        is_reversed = orientations.sum(-1) < 0
        window_shifts = (linear * window_origins[..., None, :]).sum(-1)
        matrices[..., :2, 2] = cell_origins + is_reversed * output_sizes - window_shifts
        matrices[..., 2, 2] = 1
        bounds = np.concatenate([cell_origins, cell_origins + output_sizes], -1)

        extents = np.where(is_mosaic[..., None], settings.crop, bounds[..., 2:]) * is_used[..., None]
        flat_shape = shape[0], TILE_COUNT
        return CropPlan(
            image_indices=np.where(is_used, indices, -1).reshape(flat_shape),
            matrices=matrices.reshape(*flat_shape, 3, 3),
            bounds=bounds.reshape(*flat_shape, 4),
            colours=_draw_colours(flat_shape, settings.colour, rng),
            weights=weights.reshape(flat_shape),
            sizes=extents.max((1, 2))[:, ::-1],
            scales=scales[:, 0, 0],
            seeds=rng.integers(2**31, size=shape[0]),
        )

    def _draw_window_origins(
        self, indices: np.ndarray, window_sizes: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        max_origins = self.dataset.sizes[indices] - window_sizes
        origins = rng.random(window_sizes.shape) * max_origins
        first_rows, end_rows = self.dataset.row_offsets[indices], self.dataset.row_offsets[indices + 1]
        is_centered = (rng.random(indices.shape) < OBJECT_CENTERED_PROBABILITY) & (end_rows > first_rows)
        cdf_values = rng.uniform(self.object_cdf[first_rows], self.object_cdf[end_rows])
        rows = np.minimum(self.object_cdf.searchsorted(cdf_values, "right"), end_rows) - 1
        boxes = self.dataset.boxes[rows[is_centered]]
        margins = window_sizes * rng.uniform(0.15, 0.85, window_sizes.shape)
        origins[is_centered] = (boxes[:, :2] + boxes[:, 2:]) / 2 - margins[is_centered]
        return origins.clip(0, max_origins)


def transform_instances(instances: Instances, tile_indices: np.ndarray, plan: CropPlan) -> tuple[Instances, np.ndarray]:
    """Map each row into the crop of its tile, whose (N,) `tile_indices` count over the whole (B, T) plan.

    Returns the visible rows and their crop indices. Rows that are mostly cropped become crowds, if that field is set.
    """
    matrices, bounds = plan.matrices.reshape(-1, 3, 3)[tile_indices], plan.bounds.reshape(-1, 4)[tile_indices]
    visible = instances.apply_affine(matrices, bounds)
    sides = visible.boxes[:, 2:] - visible.boxes[:, :2]
    if instances.is_crowd is not None:
        full_areas = (instances.boxes[:, 2:] - instances.boxes[:, :2]).prod(1) * np.abs(np.linalg.det(matrices))
        visible = replace(visible, is_crowd=instances.is_crowd | (sides.prod(1) < MIN_VISIBLE_FRACTION * full_areas))
    is_visible = sides.min(1) >= MIN_BOX_SIDE
    return visible[is_visible], tile_indices[is_visible] // TILE_COUNT


def _draw_cells(is_mosaic: np.ndarray, crop_side: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the (B, 2, 4, 2) origins and size limits of the quadrants. Without mosaic, the first is the whole crop."""
    splits = np.floor(crop_side * rng.uniform(0.3, 0.7, (*is_mosaic.shape, 2)))
    is_far_side = np.array([[0, 0], [1, 0], [0, 1], [1, 1]], bool)
    origins = splits * is_far_side * is_mosaic[..., None]
    sizes = np.where(is_far_side, crop_side - splits, splits)
    return origins, np.where(is_mosaic[..., None], sizes, crop_side or np.inf)


def _draw_orientations(shape: tuple[int, ...], settings: TrainSettings, rng: np.random.Generator) -> np.ndarray:
    """Return (..., 2, 2) matrices: a horizontal flip, then a rotation by a multiple of 90 degrees."""
    orientations = _ROTATIONS[rng.integers(1, 4, shape) * (rng.random(shape) < settings.turn)]
    orientations[(rng.random(shape) < 0.5) & settings.flip, :, 0] *= -1
    return orientations


def _draw_colours(shape: tuple[int, ...], strength: float, rng: np.random.Generator) -> np.ndarray:
    """Brightness, contrast and saturation. The hue never changes."""
    brightness, contrast, saturation = np.exp(strength * rng.uniform(-1, 1, (3, *shape)))
    gain = brightness * contrast
    return np.stack([gain * saturation, gain * (1 - saturation), brightness * (1 - contrast) * MID_GREY], -1)
