"""Content digests by which a model recognises its training images, under any file name."""

from collections.abc import Iterable

from rcnn.data import compute_content_hash
from rcnn.storage.files import PathLike

# 64 bits: with a million training and a million evaluated images, the chance of any false match is 5e-8.
DIGEST_LENGTH = 16  # hexadecimal digits


def compute_image_digest(path: PathLike) -> str:
    return compute_content_hash(path)[:DIGEST_LENGTH]


def compute_image_digests(paths: Iterable[PathLike]) -> tuple[str, ...]:
    """Return the distinct digests in sorted order, as `ModelMetadata.training_image_digests` stores them."""
    return tuple(sorted({compute_image_digest(path) for path in paths}))
