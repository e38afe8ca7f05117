import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rcnn.kernels.histograms import compute_bin_indices, compute_histograms, measure_segments


def iterate_orientation_responses(plane):
    dy, dx = (np.pad(2 * gradient[1:-1, 1:-1], 1) for gradient in np.gradient(plane))
    for angle in np.radians([0, 180, 45, 225, 90, 270, 135, 315]):
        derivative = np.cos(angle) * dx + np.sin(angle) * dy
        yield derivative.clip(min=0) / (int(abs(derivative).max()) + 1.01)


def test_histograms_match_numpy():
    rng = np.random.default_rng(0)
    planes = rng.uniform(0, 255, (3, 12, 15)).astype(np.float32)
    labels = rng.integers(0, 4, (12, 15), np.uint32)
    colour, texture = compute_histograms(labels, 4, compute_bin_indices(planes, planes))
    responses = [response for plane in planes for response in iterate_orientation_responses(plane)]
    for label in range(4):
        mask = labels == label
        colour_counts = np.concatenate([np.histogram(plane[mask], 25, (0, 256))[0] for plane in planes])
        texture_counts = np.concatenate([np.histogram(response[mask], 10, (0, 1))[0] for response in responses])
        np.testing.assert_allclose(colour[label], colour_counts / colour_counts.sum(), atol=1e-6)
        np.testing.assert_allclose(texture[label], texture_counts / texture_counts.sum(), atol=1e-6)


@given(height=st.integers(1, 6), width=st.integers(1, 6), seed=st.integers(0, 999))
def test_segment_sizes_boxes_and_adjacent_pairs_match_numpy(height, width, seed):
    runs = np.random.default_rng(seed).integers(0, 4, height * width).repeat(3)[: height * width]
    labels = np.unique(runs, return_inverse=True)[1].reshape(height, width).astype(np.uint32)
    sizes, boxes, pairs = measure_segments(labels, int(labels.max()) + 1)
    assert sizes.tolist() == np.bincount(labels.ravel()).tolist()
    for label, box in enumerate(boxes):
        ys, xs = np.nonzero(labels == label)
        assert box.tolist() == [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]
    neighbours = [pair for grid in (labels, labels.T) for pair in zip(grid[:-1].flat, grid[1:].flat, strict=True)]
    assert set(map(frozenset, pairs)) == {frozenset((a, b)) for a, b in neighbours if a != b}
