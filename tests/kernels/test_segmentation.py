import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rcnn.kernels.segmentation import WEIGHT_SCALE, segment_graph, sort_edges


def segment_naively(planes, k):
    """The paper's algorithm 1 on sets of pixels, followed by its authors' merging of undersized segments."""
    _, height, width = planes.shape
    edges = [((y, x), (y + dy, x + dx)) for y, x in np.ndindex(height, width) for dy, dx in ((0, 1), (1, 0))]
    edges = [(p, q) for p, q in edges if q[0] < height and q[1] < width]
    distances = {(p, q): np.linalg.norm(planes[:, *p] - planes[:, *q]) for p, q in edges}
    weights = {edge: round(WEIGHT_SCALE * distance) / WEIGHT_SCALE for edge, distance in distances.items()}
    edges.sort(key=weights.get)
    segments = {pixel: frozenset([pixel]) for pixel in np.ndindex(height, width)}
    internal_differences = dict.fromkeys(segments.values(), 0)

    def is_similar(weight, pair):
        return all(weight <= internal_differences[segment] + k / len(segment) for segment in pair)

    def is_undersized(_, pair):
        return any(len(segment) < k for segment in pair)

    for should_merge in (is_similar, is_undersized):
        for p, q in edges:
            if segments[p] != segments[q] and should_merge(weights[p, q], (segments[p], segments[q])):
                union = segments[p] | segments[q]
                internal_differences[union] = weights[p, q]
                segments.update(dict.fromkeys(union, union))
    return set(segments.values())


@given(height=st.integers(1, 14), width=st.integers(1, 14), k=st.integers(1, 20), seed=st.integers(0, 999))
def test_segmentation_matches_naive_implementation(height, width, k, seed):
    planes = np.random.default_rng(seed).integers(0, 12, (3, height, width)).astype(np.float32)
    labels, segment_count = segment_graph(*sort_edges(planes), height, width, k)
    actual = {frozenset(map(tuple, np.argwhere(labels == label).tolist())) for label in range(segment_count)}
    assert actual == segment_naively(planes, k)


def test_edge_of_maximum_weight_is_kept():
    for channels in (1, 3):
        edges, offsets = sort_edges(np.tile(np.float32([0, 255]), (channels, 1, 1)))
        assert segment_graph(edges, offsets, 1, 2, 1)[1] == 2
        assert segment_graph(edges, offsets, 1, 2, 2)[1] == 1
