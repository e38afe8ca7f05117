"""Visual similarity of images, invariant to flips, rotations, small shifts and crops, resizing and colour changes.

Similarity is the correlation of band-pass filtered thumbnails, so it is high only where edges coincide: a shared sky or
background colour does not suffice. Each image has three thumbnails:

- the whole image resized to a square, for flips, multiples of 90 degrees, stretching and shifts;
- a central crop of it, which is compared with other whole images, for zoomed copies;
- its central square, whose inscribed disc is compared in polar coordinates, where any rotation is a circular shift.

Shapes: I images, P pairs, thumbnails of side S.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
from PIL import Image

from rcnn.data.neighbours import find_nearest_neighbours

THUMBNAIL_SIZE = 32
THUMBNAILS_SHAPE = (3, THUMBNAIL_SIZE, THUMBNAIL_SIZE)
MIN_ALIGNMENT_GAIN = 0.03  # a pair whose similarity gains less from alignment has the same framing
_CROP_MARGIN = 0.07  # fraction of the width and height on each side
_FINE_SIGMA, _COARSE_SIGMA = 0.7, 2.0  # of the difference of Gaussians, in thumbnail pixels
_RING_COUNT, _ANGLE_COUNT = 12, 96
_CHUNK_SIZE = 128  # images or pairs; keeps the temporary arrays in the CPU cache

# Images with few edges correlate by chance, so the thresholds are interpolated between a plain and a detailed image.
_DETAIL_RANGE = (0.3, 0.5)  # see `_measure_detail`
_DUPLICATE_THRESHOLDS = (0.97, 0.62)
_ROTATION_THRESHOLDS = (0.98, 0.85)  # higher, since the disc has fewer pixels and more alignments are tried
_FRAME_THRESHOLDS = (0.7, 0.5)
_DUPLICATE_SHIFTS = (0, 8)  # thumbnail pixels
_FRAME_SHIFTS = (3, 8)
# Aligning a pair costs about 0.5 ms, and chance neighbours get closer as the data set grows. So besides the pairs with
# near-equal descriptors, only a bounded number of the next best are aligned.
_WEAK_CANDIDATE_RANGE = (0.4, 0.8)  # cosine similarity of descriptors
_MAX_WEAK_CANDIDATES = 1000


def create_thumbnails(image: Image.Image) -> np.ndarray:
    """Return the (3, S, S) uint8 thumbnails of an RGB image: whole, central crop and central square."""
    size = np.array(image.size)
    margins = [0 * size, _CROP_MARGIN * size, (size - size.min()) / 2]
    gray = image.convert("L", (1 / 3, 1 / 3, 1 / 3, 0))  # unlike luma, the mean is invariant to channel order
    boxes = [(*margin.tolist(), *(size - margin).tolist()) for margin in margins]
    views = [gray.resize(THUMBNAILS_SHAPE[1:], Image.Resampling.BILINEAR, box, reducing_gap=3) for box in boxes]
    return np.stack([np.asarray(view) for view in views])


def find_near_duplicates(thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return (P, 2) pairs of near-duplicates among (I, 3, S, S) `thumbnails`, and their (P,) similarities.

    Invariant descriptors propose a few candidates per image, and only those are aligned and compared.
    """
    views = thumbnails.reshape(-1, THUMBNAIL_SIZE, THUMBNAIL_SIZE)  # view v of image i is at 3 * i + v
    view_indices = np.arange(len(views)).reshape(-1, 3)
    square_pairs = _find_candidates(_describe_squares, views, view_indices[:, :2].ravel())
    has_whole_image = (square_pairs % 3 == 0).any(1)
    square_pairs = square_pairs[has_whole_image & (square_pairs[:, 0] // 3 != square_pairs[:, 1] // 3)]
    disc_pairs = _find_candidates(_describe_discs, views, view_indices[:, 2])
    square_pairs = np.unique(np.concatenate([square_pairs, disc_pairs - 2]), axis=0)  # their whole images too
    pairs = np.concatenate([square_pairs, disc_pairs]) // 3
    similarities = np.concatenate(
        [_map_pairs(_match_squares, views, square_pairs), _map_pairs(_match_discs, views, disc_pairs)]
    )
    return pairs[similarities > 0], similarities[similarities > 0]


def compare_frames(thumbnails: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return the (P,) similarities of (P, 2) `pairs` under a shift; 0 where they are too low for consecutive frames."""
    return _map_pairs(_match_frames, thumbnails[:, 0], pairs)


def compare_unaligned(thumbnails: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return the (P,) similarities of (P, 2) `pairs` without any transform."""
    return _map_pairs(_correlate_unaligned, thumbnails[:, 0], pairs)


def _find_candidates(describe: Callable[..., np.ndarray], views: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return (P, 2) pairs of `indices` into `views` whose descriptors are near each other."""
    chunks = np.array_split(indices, len(indices) // _CHUNK_SIZE + 1)
    descriptors = np.concatenate([describe(views[chunk]) for chunk in chunks])
    pairs, similarities = find_nearest_neighbours(descriptors)
    candidate_count, strong_count = (np.count_nonzero(similarities >= bound) for bound in _WEAK_CANDIDATE_RANGE)
    return indices[pairs[: min(candidate_count, strong_count + _MAX_WEAK_CANDIDATES)]]


def _map_pairs(compare: Callable[..., np.ndarray], views: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Apply `compare` to the first and the second of each pair of (I, S, S) `views`, a chunk at a time."""
    similarities = np.zeros(len(pairs), np.float32)
    for start in range(0, len(pairs), _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        similarities[chunk] = compare(views[pairs[chunk, 0]], views[pairs[chunk, 1]])
    return similarities


def _normalize(arrays: np.ndarray) -> np.ndarray:
    """Scale each (H, W) array of a batch to unit norm. A constant image stays zero, and is similar to nothing."""
    return arrays / np.sqrt(np.einsum("ihw,ihw->i", arrays, arrays)).clip(1e-2)[:, None, None]


@cache
def _build_blur_matrix(sigma: float) -> np.ndarray:
    """Return the (S, S) matrix of a one-dimensional Gaussian blur."""
    offsets = np.arange(THUMBNAIL_SIZE) - np.arange(THUMBNAIL_SIZE)[:, None]
    weights = np.exp(-0.5 * (offsets / sigma) ** 2)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def _extract_edges(views: np.ndarray, is_isotropic: bool = False) -> np.ndarray:
    """Return the (I, S, S) float32 band-pass responses of (I, S, S) thumbnails, with unit norm."""
    pixels = views.astype(np.float32)
    fine, coarse = _build_blur_matrix(_FINE_SIGMA), _build_blur_matrix(_COARSE_SIGMA)
    edges = fine @ pixels @ fine.T - coarse @ pixels @ coarse.T
    if not is_isotropic:
        # Unrelated images share lines that span the image: borders, letterboxing, the horizon.
        edges -= _compute_medians(edges, 1)
        edges -= _compute_medians(edges, 2)
    # tanh, of values with a root mean square of 1, keeps one strong edge from dominating.
    return _normalize(np.tanh(_normalize(edges) * THUMBNAIL_SIZE))


def _compute_medians(edges: np.ndarray, axis: int) -> np.ndarray:
    """Equal to `np.median(edges, axis, keepdims=True)`, and several times faster."""
    middle = [THUMBNAIL_SIZE // 2 - 1, THUMBNAIL_SIZE // 2]
    return np.sort(edges, axis).take(middle, axis).mean(axis, keepdims=True)


def _measure_detail(edges: np.ndarray) -> np.ndarray:
    """Return the (I,) fraction of pixels that carry the edge energy: the participation ratio."""
    return 1 / (np.einsum("ihw,ihw->i", edges**2, edges**2) * THUMBNAIL_SIZE**2).clip(1)


def _interpolate_by_detail(first: np.ndarray, second: np.ndarray, values: tuple[float, float]) -> np.ndarray:
    return np.interp(np.minimum(_measure_detail(first), _measure_detail(second)), _DETAIL_RANGE, values)


def _correlate_shifted(first: np.ndarray, variants: list[np.ndarray], max_shifts: np.ndarray) -> np.ndarray:
    """Return the (P,) highest absolute correlation of `first` with any of `variants`, under (P,) `max_shifts`."""
    distances = abs(np.fft.fftfreq(THUMBNAIL_SIZE, 1 / THUMBNAIL_SIZE))
    is_allowed = np.maximum(distances, distances[:, None]) <= max_shifts[:, None, None]
    spectra = np.fft.rfft2(first).conj()
    correlations = (np.fft.irfft2(spectra * np.fft.rfft2(variant)) for variant in variants)
    return np.max([(abs(correlation) * is_allowed).max((1, 2)) for correlation in correlations], 0)


def _correlate_unaligned(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (_extract_edges(first) * _extract_edges(second)).sum((1, 2))


def _match_frames(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    first, second = _extract_edges(first), _extract_edges(second)
    similarities = _correlate_shifted(first, [second], _interpolate_by_detail(first, second, _FRAME_SHIFTS))
    return np.where(similarities >= _interpolate_by_detail(first, second, _FRAME_THRESHOLDS), similarities, 0)


def _match_squares(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    first, second = _extract_edges(first), _extract_edges(second)
    variants = [np.rot90(edges, count, (1, 2)) for edges in (second, second[:, ::-1]) for count in range(4)]
    similarities = _correlate_shifted(first, variants, _interpolate_by_detail(first, second, _DUPLICATE_SHIFTS))
    return np.where(similarities >= _interpolate_by_detail(first, second, _DUPLICATE_THRESHOLDS), similarities, 0)


def _match_discs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    first, second = _extract_edges(first, is_isotropic=True), _extract_edges(second, is_isotropic=True)
    first_spectra, second_spectra = _compute_ring_spectra(first), _compute_ring_spectra(second)
    # A flip reverses each ring, which conjugates its spectrum.
    cross_spectra = [(first_spectra * spectra).sum(1) for spectra in (second_spectra.conj(), second_spectra)]
    correlations = abs(np.fft.irfft(cross_spectra))  # (2, P, angles)
    similarities = correlations.max((0, 2))
    # An unrotated pair is left to `_match_squares`, which also sees the differences outside the disc.
    is_rotated = similarities > correlations[0, :, 0] + MIN_ALIGNMENT_GAIN
    is_match = is_rotated & (similarities >= _interpolate_by_detail(first, second, _ROTATION_THRESHOLDS))
    return np.where(is_match, similarities, 0)


@cache
def _build_polar_matrix() -> np.ndarray:
    """Return the (S * S, rings * angles) bilinear sampling matrix, with each ring weighted by its area."""
    radii = np.linspace(1.5, THUMBNAIL_SIZE / 2 - 2, _RING_COUNT)[:, None]
    angles = np.linspace(0, 2 * np.pi, _ANGLE_COUNT, endpoint=False)
    offsets = (np.arange(THUMBNAIL_SIZE) - (THUMBNAIL_SIZE - 1) / 2)[:, None, None]
    row_weights = (1 - abs(offsets - radii * np.sin(angles))).clip(0)
    column_weights = (1 - abs(offsets - radii * np.cos(angles))).clip(0)
    weights = row_weights[:, None] * column_weights[None] * np.sqrt(radii)
    return weights.reshape(THUMBNAIL_SIZE**2, -1).astype(np.float32)


def _compute_ring_spectra(edges: np.ndarray) -> np.ndarray:
    """Return the (I, rings, angles // 2 + 1) Fourier transform of each ring of the inscribed disc."""
    polar = (edges.reshape(-1, THUMBNAIL_SIZE**2) @ _build_polar_matrix()).reshape(-1, _RING_COUNT, _ANGLE_COUNT)
    # Without its mean, a ring ignores what is circularly symmetric, such as vignetting or the rim of a Petri dish.
    polar -= polar.mean(2, keepdims=True)
    # Letterbox bars are symmetric under a half turn, so the symmetric part is limited to half of the correlation.
    opposite = np.roll(polar, _ANGLE_COUNT // 2, 2)
    return np.fft.rfft(_normalize(_normalize(polar + opposite) + _normalize(polar - opposite)))


def _describe_discs(views: np.ndarray) -> np.ndarray:
    """Return (I, D) magnitudes of the 10 lowest angular frequencies, which flips and rotations preserve."""
    spectra = _compute_ring_spectra(_extract_edges(views, is_isotropic=True))
    return np.sqrt(abs(spectra[:, :, 1:11])).reshape(len(views), -1)


def _describe_squares(views: np.ndarray) -> np.ndarray:
    """Return (I, D) spectral magnitudes, sorted over the frequencies that flips and right-angle rotations permute."""
    magnitudes = np.sqrt(abs(np.fft.rfft2(_extract_edges(views))))
    low, high = np.triu_indices(8)
    orbits = [magnitudes[:, low, high], magnitudes[:, -low, high], magnitudes[:, high, low], magnitudes[:, -high, low]]
    return np.sort(np.stack(orbits, 2)).reshape(len(views), -1)
