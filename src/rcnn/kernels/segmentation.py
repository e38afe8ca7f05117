"""Graph-based segmentation (Felzenszwalb and Huttenlocher, 2004) on the 4-connected pixel grid.

Edge 2p connects pixel p to its right neighbour, and edge 2p + 1 connects it to the pixel below.
"""

import numpy as np
from numpy import float32, uint16, uint32

from rcnn.kernels.jit import compile_kernel

WEIGHT_SCALE = 8  # integer weight units for each grey level; integer weights allow a counting sort
WEIGHT_COUNT = 442 * WEIGHT_SCALE  # the largest distance between two colours is 255 * sqrt(3)


@compile_kernel()
def sort_edges(planes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the edges of (C, H, W) planes in [0, 255] by ascending weight, and `offsets` (WEIGHT_COUNT + 1,).

    The edges of weight w are `edges[offsets[w] : offsets[w + 1]]`.
    """
    weights = _compute_edge_weights(planes)
    counts = np.zeros(WEIGHT_COUNT + 2, uint32)
    for weight in weights:
        counts[weight + 1] += 1
    offsets = counts.cumsum().astype(uint32)
    edges = np.empty(len(weights), uint32)
    write_offsets = offsets.copy()
    for edge in range(len(weights)):
        edges[write_offsets[weights[edge]]] = edge
        write_offsets[weights[edge]] += 1
    return edges[: offsets[WEIGHT_COUNT]], offsets[:-1]


@compile_kernel(fastmath=True)
def _compute_edge_weights(planes: np.ndarray) -> np.ndarray:
    """Return colour distances, or WEIGHT_COUNT for an edge that leaves the image. One plane is scaled like three."""
    channels, height, width = planes.shape
    weights = np.empty((height, 2 * width), uint16)
    squared_dx, squared_dy = np.empty(width, float32), np.empty(width, float32)
    scale = float32(WEIGHT_SCALE * (3 / channels) ** 0.5)
    for y in range(height):
        squared_dx[:], squared_dy[:] = 0, 0
        for c in range(channels):
            row, next_row = planes[c, y], planes[c, min(y + 1, height - 1)]
            for x in range(width - 1):
                squared_dx[x] += (row[x + 1] - row[x]) ** 2
            for x in range(width):
                squared_dy[x] += (next_row[x] - row[x]) ** 2
        row_weights = weights[y]
        for x in range(width):
            row_weights[2 * x] = uint16(np.sqrt(squared_dx[x]) * scale + float32(0.5))
            row_weights[2 * x + 1] = uint16(np.sqrt(squared_dy[x]) * scale + float32(0.5))
        row_weights[-2] = WEIGHT_COUNT
    weights[-1, 1::2] = WEIGHT_COUNT
    return weights.ravel()


@compile_kernel(error_model="numpy")
def segment_graph(edges: np.ndarray, offsets: np.ndarray, height: int, width: int, k: int) -> tuple[np.ndarray, int]:
    """Return (H, W) uint32 segment labels from 0, and their count, for the result of `sort_edges`.

    `k` is the paper's scale parameter, and also the minimum size of a segment in pixels.
    """
    parents = np.arange(height * width, dtype=uint32)
    sizes = np.ones(height * width, uint32)
    scaled_k = float32(k * WEIGHT_SCALE)
    thresholds = np.full(height * width, scaled_k, float32)  # Int(C) + k / |C|, the paper's equation 4

    # Rejected edges that touch an undersized segment. A second pass merges those that remain undersized.
    deferred_pairs, deferred_count = np.empty((len(edges), 2), uint32), 0
    for weight_index in range(WEIGHT_COUNT):
        weight = float32(weight_index)
        for edge in edges[offsets[weight_index] : offsets[weight_index + 1]]:
            pixel = uint32(edge >> 1)
            neighbour = uint32(pixel + (width if edge & 1 else 1))
            a, b = find_root(parents, pixel), find_root(parents, neighbour)
            if a == b:
                continue
            if weight <= min(thresholds[a], thresholds[b]):
                root = _merge_sets(parents, sizes, a, b)
                thresholds[root] = weight + scaled_k / float32(sizes[root])
            elif min(sizes[a], sizes[b]) < k:
                deferred_pairs[deferred_count, 0], deferred_pairs[deferred_count, 1] = a, b
                deferred_count += 1

    for i in range(deferred_count):
        a, b = find_root(parents, deferred_pairs[i, 0]), find_root(parents, deferred_pairs[i, 1])
        if a != b and min(sizes[a], sizes[b]) < k:
            _merge_sets(parents, sizes, a, b)
    labels, segment_count = _label_sets(parents)
    return labels.reshape(height, width), segment_count


@compile_kernel(inline="always")
def find_root(parents: np.ndarray, node: int | uint32) -> int:
    """Return the root of `node` in a disjoint-set forest, with path compression."""
    root = parents[parents[parents[node]]]  # almost always the root, so the loop's branch is predictable
    while parents[root] != root:
        parents[root] = parents[parents[root]]
        root = parents[root]
    parents[node] = root
    return root


@compile_kernel(inline="always")
def _merge_sets(parents: np.ndarray, sizes: np.ndarray, a: int, b: int) -> int:
    """Merge the sets with the roots `a` and `b` by size, and return the new root."""
    root, child = (a, b) if sizes[a] >= sizes[b] else (b, a)
    parents[child] = root
    sizes[root] += sizes[child]
    return root


@compile_kernel()
def _label_sets(parents: np.ndarray) -> tuple[np.ndarray, int]:
    """Return each pixel's set index, in the order of the roots, and the number of sets."""
    labels = np.empty_like(parents)
    set_count = 0
    for pixel in range(len(parents)):
        labels[pixel] = set_count
        set_count += parents[pixel] == pixel
    for pixel in range(len(parents)):
        labels[pixel] = labels[find_root(parents, uint32(pixel))]
    return labels, set_count
