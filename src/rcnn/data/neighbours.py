"""Approximate nearest neighbours in O(N log N) time and O(N) memory, by random projection trees."""

from collections.abc import Iterator

import numpy as np

_NEIGHBOUR_COUNT = 3  # per descriptor and tree
_LEAF_SIZE = 1024  # the search is exhaustive within a leaf
_TREE_COUNT = 3
_MAX_EXHAUSTIVE_COUNT = 12


def find_nearest_neighbours(descriptors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return unique (P, 2) pairs that join each of (N, D) `descriptors` to its nearest few, and (P,) similarities.

    Similarity is the cosine of the centred descriptors, and the pairs are in decreasing order of it.
    """
    if len(descriptors) <= _MAX_EXHAUSTIVE_COUNT:  # the mean of so few is not representative, so return every pair
        all_pairs = np.column_stack(np.triu_indices(len(descriptors), 1))
        return all_pairs, np.ones(len(all_pairs), np.float32)
    descriptors = descriptors - descriptors.mean(0)
    descriptors /= np.linalg.norm(descriptors, axis=1, keepdims=True).clip(1e-6)
    rng = np.random.default_rng(0)
    pairs, similarities = [], []
    for _ in range(1 if len(descriptors) <= _LEAF_SIZE else _TREE_COUNT):
        for leaf in _generate_leaves(descriptors, np.arange(len(descriptors)), rng):
            products = descriptors[leaf] @ descriptors[leaf].T
            np.fill_diagonal(products, -np.inf)
            rows = np.arange(len(leaf))
            for _ in range(_NEIGHBOUR_COUNT):  # faster than argpartition for so few
                nearest = products.argmax(1)
                pairs.append(np.column_stack([leaf, leaf[nearest]]))
                similarities.append(products[rows, nearest])
                products[rows, nearest] = -np.inf
    all_pairs, all_similarities = np.sort(np.concatenate(pairs)), np.concatenate(similarities)
    _, unique_rows = np.unique(all_pairs[:, 0] * len(descriptors) + all_pairs[:, 1], return_index=True)
    order = unique_rows[np.argsort(-all_similarities[unique_rows], kind="stable")]
    return all_pairs[order], all_similarities[order]


def _generate_leaves(descriptors: np.ndarray, indices: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield the leaves of a tree that halves `indices` along the direction between two random members."""
    if len(indices) <= _LEAF_SIZE:
        yield indices
        return
    first, second = descriptors[rng.choice(indices, 2, replace=False)]
    order = np.argsort(descriptors[indices] @ (first - second), kind="stable")
    for half in np.array_split(indices[order], 2):
        yield from _generate_leaves(descriptors, half, rng)
