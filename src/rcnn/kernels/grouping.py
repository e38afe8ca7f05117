"""Hierarchical grouping (Uijlings et al., 2013, algorithm 1).

The N segments are regions 0 to N - 1, and each merge creates the region with the next index. A region's neighbours are
a linked list of edges, and a merge concatenates two lists. The similarity of two regions is stored once, on the edge
from the higher index, and the heap holds only each region's best pair. So memory is linear in N, with no re-sorting.
"""

import heapq
from typing import NamedTuple

import numpy as np
from numpy import float32

from rcnn.kernels.jit import compile_kernel
from rcnn.kernels.segmentation import find_root

NO_INDEX = -1


class Regions(NamedTuple):
    """Arrays with 2N - 1 rows, except `histograms` with N: a merged region reuses the histogram row of one child."""

    sizes: np.ndarray
    boxes: np.ndarray
    histogram_rows: np.ndarray
    histograms: np.ndarray
    parents: np.ndarray  # a disjoint-set forest, whose roots are the unmerged regions
    first_edges: np.ndarray
    last_visitors: np.ndarray  # the region whose edge list last contained this one, to detect duplicate edges


class Edges(NamedTuple):
    """The nodes of all adjacency lists. Edges 2p and 2p + 1 start as the two directions of adjacent pair p."""

    targets: np.ndarray
    next_edges: np.ndarray
    similarities: np.ndarray


@compile_kernel()
def group_regions(
    sizes: np.ndarray, boxes: np.ndarray, pairs: np.ndarray, histograms: np.ndarray, use_size: bool, use_fill: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (2N - 1, 4) boxes of all regions in order of creation, and the (2N - 1,) index of each one's parent.

    The last region is the whole image, and its parent index is 2N - 1.

    sizes, boxes, pairs: the result of `measure_segments`.
    histograms: (N, B) float32. Their intersection is a term of the similarity. B may be 0.
    """
    segment_count = len(sizes)
    regions, edges = _build_graph(sizes, boxes, pairs, histograms)
    inverse_area = float32(1 / sizes.sum())
    heap = [(float32(0), 0, 0)][:0]  # numba infers the type of an empty list from an example
    for region in range(segment_count):
        _update_edges(regions, edges, region, use_size, use_fill, inverse_area)
        _push_best_pair(regions, edges, region, heap)
    merged = segment_count
    direct_parents = np.full(2 * segment_count - 1, 2 * segment_count - 1, np.int32)
    while heap:
        _, a, b = heapq.heappop(heap)
        if regions.parents[a] != a:
            continue
        if regions.parents[b] != b:
            _push_best_pair(regions, edges, a, heap)
            continue
        _merge_regions(regions, edges, a, b, merged)
        _update_edges(regions, edges, merged, use_size, use_fill, inverse_area)
        _push_best_pair(regions, edges, merged, heap)
        direct_parents[a] = direct_parents[b] = merged
        merged += 1
    return regions.boxes, direct_parents


@compile_kernel()
def _build_graph(
    sizes: np.ndarray, boxes: np.ndarray, pairs: np.ndarray, histograms: np.ndarray
) -> tuple[Regions, Edges]:
    segment_count, region_count = len(sizes), 2 * len(sizes) - 1
    first_edges = np.full(region_count, NO_INDEX, np.int32)
    targets = pairs.ravel().astype(np.int32)
    next_edges = np.empty_like(targets)
    for edge in range(len(targets)):
        source = targets[edge ^ 1]
        next_edges[edge], first_edges[source] = first_edges[source], edge
    regions = Regions(
        sizes=np.empty(region_count, np.int32),
        boxes=np.empty((region_count, 4), np.int32),
        histogram_rows=np.arange(region_count, dtype=np.int32),
        histograms=histograms.copy(),
        parents=np.arange(region_count, dtype=np.int32),
        first_edges=first_edges,
        last_visitors=np.full(region_count, NO_INDEX, np.int32),
    )
    regions.sizes[:segment_count], regions.boxes[:segment_count] = sizes, boxes
    return regions, Edges(targets, next_edges, np.empty(len(targets), float32))


@compile_kernel(fastmath=True, inline="always")
def _update_edges(
    regions: Regions, edges: Edges, region: int, use_size: bool, use_fill: bool, inverse_area: float32
) -> None:
    """Reduce the list of `region` to one edge for each unmerged neighbour, and score those with a lower index."""
    sizes, boxes, histogram_rows, histograms, parents, first_edges, last_visitors = regions
    targets, next_edges, similarities = edges
    edge = first_edges[region]
    first_edges[region], last_visitors[region] = NO_INDEX, region
    while edge != NO_INDEX:
        neighbour, next_edge = find_root(parents, targets[edge]), next_edges[edge]
        if last_visitors[neighbour] != region:
            last_visitors[neighbour] = region
            targets[edge] = neighbour
            next_edges[edge], first_edges[region] = first_edges[region], edge
            if neighbour < region:
                size = sizes[region] + sizes[neighbour]
                width = max(boxes[region, 2], boxes[neighbour, 2]) - min(boxes[region, 0], boxes[neighbour, 0])
                height = max(boxes[region, 3], boxes[neighbour, 3]) - min(boxes[region, 1], boxes[neighbour, 1])
                # Equations 4 and 5, without their constant 1, which does not change the order.
                size_term = size if use_size else 0
                fill_term = width * height - size if use_fill else 0
                penalty = float32(size_term + fill_term) * inverse_area
                intersection = _intersect_histograms(histograms, histogram_rows[region], histogram_rows[neighbour])
                similarities[edge] = intersection - penalty
        edge = next_edge


@compile_kernel(fastmath=True)
def _intersect_histograms(histograms: np.ndarray, row_a: int, row_b: int) -> float32:
    total = float32(0)
    for i in range(histograms.shape[1]):
        a, b = histograms[row_a, i], histograms[row_b, i]
        total += a if a < b else b
    return total


@compile_kernel(inline="always")
def _push_best_pair(regions: Regions, edges: Edges, region: int, heap: list[tuple[float32, int, int]]) -> None:
    """Push the most similar pair of `region` and an unmerged neighbour with a lower index, if there is one."""
    best_similarity, best_neighbour = float32(-np.inf), NO_INDEX
    edge = regions.first_edges[region]
    while edge != NO_INDEX:
        neighbour = edges.targets[edge]
        is_candidate = neighbour < region and regions.parents[neighbour] == neighbour
        if is_candidate and edges.similarities[edge] > best_similarity:
            best_similarity, best_neighbour = edges.similarities[edge], neighbour
        edge = edges.next_edges[edge]
    if best_neighbour != NO_INDEX:
        heapq.heappush(heap, (-best_similarity, region, best_neighbour))


@compile_kernel(fastmath=True, error_model="numpy", inline="always")
def _merge_regions(regions: Regions, edges: Edges, a: int, b: int, merged: int) -> None:
    sizes, boxes, histogram_rows, histograms, parents, first_edges, _ = regions
    parents[a] = parents[b] = merged
    sizes[merged] = sizes[a] + sizes[b]
    for axis in range(2):
        boxes[merged, axis] = min(boxes[a, axis], boxes[b, axis])
        boxes[merged, axis + 2] = max(boxes[a, axis + 2], boxes[b, axis + 2])

    histogram_rows[merged] = histogram_rows[a]
    histogram_a, histogram_b = histograms[histogram_rows[a]], histograms[histogram_rows[b]]
    weight_b = float32(sizes[b] / sizes[merged])
    for i in range(len(histogram_a)):
        histogram_a[i] += weight_b * (histogram_b[i] - histogram_a[i])  # equation 2

    last_edge = first_edges[b]
    while edges.next_edges[last_edge] != NO_INDEX:
        last_edge = edges.next_edges[last_edge]
    edges.next_edges[last_edge], first_edges[merged] = first_edges[a], first_edges[b]
