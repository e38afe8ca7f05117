"""Finding and identifying image and video files without decoding them."""

import functools
import hashlib
import os
from pathlib import Path

from rcnn.data.directories import get_absolute_path, get_suffix, list_files
from rcnn.data.images.sources import report_read_errors
from rcnn.storage.files import PathLike

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif", ".heic", ".heif", ".hif"}
    | {".tif", ".tiff", ".btf", ".jp2", ".j2k", ".ppm", ".pgm", ".pnm"}
)
VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".wmv", ".asf", ".flv", ".ogv", ".mxf"}
    | {".ts", ".mts", ".m2t", ".m2ts", ".mpg", ".mpeg", ".vob"}  # MPEG transport and program streams
    | {".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg", ".y4m"}  # streams without a container
)
MIN_MEMOIZED_BYTES = 2**24  # training needs a file's hash twice, and a gigabyte takes about a second


def is_image(path: PathLike) -> bool:
    return get_suffix(os.fspath(path)) in IMAGE_SUFFIXES


def is_video(path: PathLike) -> bool:
    return get_suffix(os.fspath(path)) in VIDEO_SUFFIXES


def find_images(directory: PathLike) -> list[Path]:
    """Return the sorted paths of the images in `directory` and its subdirectories."""
    prefix_length = len(get_absolute_path(directory).rstrip("/")) + 1
    return [Path(directory, path[prefix_length:]) for path in list_files(directory) if is_image(path)]


def compute_content_hash(path: PathLike) -> str:
    """Return the SHA-256 digest of the file's bytes, in hexadecimal."""
    with report_read_errors(path):
        status = Path(path).stat()
        version = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        hash_file = _hash_file if status.st_size >= MIN_MEMOIZED_BYTES else _hash_file.__wrapped__
        return hash_file(Path(path), version)


@functools.lru_cache(maxsize=4096)
def _hash_file(path: Path, version: tuple[int, ...]) -> str:
    """`version` is only a part of the cache key."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
