import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rcnn.kernels.grouping import group_regions
from rcnn.kernels.histograms import measure_segments


def compute_bounding_box(mask):
    ys, xs = np.nonzero(mask)
    return [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]


def group_naively(labels, histograms, pairs, use_size, use_fill):
    """Algorithm 1 on masks, which recomputes every similarity for every merge."""
    masks, histograms = [labels == label for label in range(len(histograms))], list(histograms)
    pairs, parents = set(map(frozenset, pairs.tolist())), {}

    def compute_similarity(pair):
        a, b = pair
        union = masks[a] | masks[b]
        x1, y1, x2, y2 = compute_bounding_box(union)
        size, fill = 1 - union.mean(), 1 - ((x2 - x1) * (y2 - y1) - union.sum()) / union.size
        return np.minimum(histograms[a], histograms[b]).sum() + use_size * size + use_fill * fill

    while pairs:
        a, b = max(pairs, key=compute_similarity)
        parents[a] = parents[b] = len(masks)
        histograms.append(np.average([histograms[a], histograms[b]], 0, [masks[a].sum(), masks[b].sum()]))
        masks.append(masks[a] | masks[b])
        pairs = {frozenset(parents.get(region, region) for region in pair) for pair in pairs - {frozenset((a, b))}}
    boxes = [compute_bounding_box(mask) for mask in masks]
    return boxes, [parents.get(region, len(masks)) for region in range(len(masks))]


@given(segment_count=st.integers(1, 16), use_size=st.booleans(), use_fill=st.booleans(), seed=st.integers(0, 999))
def test_grouping_matches_naive_implementation(segment_count, use_size, use_fill, seed):
    rng = np.random.default_rng(seed)
    coordinates = np.stack(np.indices((12, 14)), axis=-1)
    centres = rng.choice(coordinates.reshape(-1, 2), segment_count, replace=False)
    labels = np.linalg.norm(coordinates[:, :, None] - centres, axis=-1).argmin(axis=-1).astype(np.uint32)
    histograms = rng.dirichlet(np.ones(60), segment_count).astype(np.float32)
    sizes, segment_boxes, pairs = measure_segments(labels, segment_count)
    boxes, parents = group_regions(sizes, segment_boxes, pairs, histograms, use_size, use_fill)
    assert (boxes.tolist(), parents.tolist()) == group_naively(labels, histograms, pairs, use_size, use_fill)
