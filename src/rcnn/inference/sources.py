"""Expanding the paths that a user gives into image files, their pages and videos."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from rcnn.console import log_message
from rcnn.data.directories import get_absolute_path, get_suffix, list_files
from rcnn.data.images import count_image_pages, is_image, is_video
from rcnn.errors import RcnnError, capture_error
from rcnn.storage.files import PathLike

TIFF_SUFFIXES = (".tif", ".tiff", ".btf")


class SourceFile(NamedTuple):
    path: str  # as given, or below the directory as given
    page: int | None = None  # index in a multi-page image file


def list_sources(paths: Iterable[PathLike], skip_duplicates: bool = False) -> tuple[list[SourceFile], list[str]]:
    """Return the sources in order, and an error message for each directory without any. Skipped entries are logged."""
    skipped_paths: dict[str, list[str]] = defaultdict(list)  # by reason
    file_paths, error_messages = [], []
    for path in map(Path, paths):
        listed_paths = list(_list_directory(path, skipped_paths)) if path.is_dir() else [os.fspath(path)]
        if not listed_paths:
            error_messages.append(f"{path}: contains no images or videos")
        file_paths += listed_paths
    if skip_duplicates:
        distinct_paths: dict[str, str] = {}
        for file_path in file_paths:
            if (absolute_path := get_absolute_path(file_path)) in distinct_paths:
                skipped_paths["given more than once"].append(file_path)
            distinct_paths.setdefault(absolute_path, file_path)
        file_paths = list(distinct_paths.values())
    for reason, examples in skipped_paths.items():
        entries = examples[0] if len(examples) == 1 else f"such as {examples[0]}"
        log_message(f"Skipped {len(examples):,} {'entry' if len(examples) == 1 else 'entries'} ({entries}): {reason}.")
    return [source for file_path in file_paths for source in list_pages(file_path)], error_messages


def _list_directory(directory: Path, skipped_paths: dict[str, list[str]]) -> Iterator[str]:
    root_length = len(get_absolute_path(directory).rstrip("/")) + 1

    def get_given_path(absolute_path: str) -> str:
        return os.fspath(directory / absolute_path[root_length:])

    def record_skipped(absolute_path: str, reason: str) -> None:
        skipped_paths[reason].append(get_given_path(absolute_path))

    for absolute_path in list_files(directory, on_skip=record_skipped):
        if is_image(absolute_path) or is_video(absolute_path):
            yield get_given_path(absolute_path)
        elif suffix := get_suffix(absolute_path):
            record_skipped(absolute_path, f"{suffix} is not a supported image or video extension")
        else:
            record_skipped(absolute_path, "no file extension")


def list_pages(path: str) -> list[SourceFile]:
    """Return one source for each page of the file. Only a TIFF can have several, so others are not opened."""
    may_be_tiff = get_suffix(path) in TIFF_SUFFIXES or not (is_image(path) or is_video(path))
    page_count = capture_error(count_image_pages, path) if may_be_tiff else 1
    if isinstance(page_count, RcnnError) or page_count == 1:  # decoding reports the error
        return [SourceFile(path)]
    return [SourceFile(path, page) for page in range(page_count)]
