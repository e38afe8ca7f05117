"""Listing a user's directory, and creating a directory atomically.

Paths are absolute strings with forward slashes here and in the readers: millions of `Path` objects are too slow.
"""

import os
import re
import shutil
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rcnn.data import limits
from rcnn.errors import RcnnError
from rcnn.storage.files import PathLike, report_write_errors

_SYSTEM_NAMES = frozenset(
    {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found", "__pycache__"}
)
# Output directories hold copies of the images with boxes drawn, which must never be matched in place of the originals.
_OUTPUT_MARKER_FILES = (
    {"detections.jsonl", "results.json"},
    {"evaluation.json", "results.json"},
    {"model.safetensors", "metrics.jsonl"},
)
# Recognised by name only: the demo's scenes, an interrupted prediction, and Ultralytics' outputs.
_OUTPUT_DIRECTORY_PATTERN = re.compile(r"/runs/(demo|predict|detect|segment|pose|obb)[-\d]*$")


def is_system_file(name: str) -> bool:
    """Return whether a file or directory name is hidden, or belongs to the operating system."""
    return name.startswith(".") or name in _SYSTEM_NAMES


def get_absolute_path(path: PathLike) -> str:
    """Symbolic links are not resolved, since a link's name may identify a split."""
    return Path(os.path.abspath(path)).as_posix()  # noqa: PTH100


def get_suffix(path: str) -> str:
    """Return the extension in lower case, with its dot."""
    _, dot, extension = path.rpartition(".")
    return "" if "/" in extension or not dot else dot + extension.lower()


def list_files(
    directory: PathLike, depth: int | None = None, on_skip: Callable[[str, str], None] = lambda path, reason: None
) -> list[str]:
    """Return the sorted files under `directory`, at most `depth` levels down if it is given, without system files.

    Symbolic links are followed. Output directories, ancestors of `directory` and repeat visits are skipped.
    `on_skip` receives the path of each skipped entry, and the reason.
    """
    root = get_absolute_path(directory)
    visited = set(Path(root).resolve().parents)
    files = []
    queue = deque([(root, 0)])
    while queue:
        current, level = queue.popleft()
        if level > limits.MAX_NESTING_DEPTH:
            raise RcnnError(f"{directory}: its directories nest more than {limits.MAX_NESTING_DEPTH} deep")
        if (resolved := Path(current).resolve()) in visited:
            on_skip(current, "a link to a parent directory, or to one that is already listed")
            continue
        visited.add(resolved)
        try:
            entries = sorted(os.scandir(current), key=lambda entry: entry.name)
        except OSError as error:
            if depth is not None:  # a search near the labels, which may reach unrelated directories
                continue
            raise RcnnError(f"{current}: cannot be listed: {error.strerror}") from error
        if level and _is_output_directory(current, {entry.name for entry in entries}):
            on_skip(current, "the output directory of a run")
            continue
        for entry in entries:
            path = f"{current.rstrip('/')}/{entry.name}"
            if is_system_file(entry.name):
                on_skip(path, "a hidden or system name")
                continue
            # For a dangling or cyclic link, `Path` returns False where `DirEntry` raises.
            target = Path(path) if entry.is_symlink() else entry
            if target.is_file():
                files.append(path)
            elif not target.is_dir():
                on_skip(path, "a broken link, or not a regular file")
            elif level != depth:
                # Links are visited last, so that a directory is listed under its real name where possible.
                enqueue = queue.append if entry.is_symlink() else queue.appendleft
                enqueue((path, level + 1))
    return sorted(files)


def _is_output_directory(directory: str, names: set[str]) -> bool:
    has_markers = any(markers <= names for markers in _OUTPUT_MARKER_FILES)
    return has_markers or bool(_OUTPUT_DIRECTORY_PATTERN.search(directory))


@contextmanager
def create_directory_atomically(directory: Path) -> Iterator[Path]:
    """Yield a temporary directory, which becomes `directory` (absent or empty) only if the block succeeds."""
    target = directory.resolve()
    temporary_directory = target.with_name(f".{uuid.uuid4().hex}")
    try:
        with report_write_errors(directory):
            temporary_directory.mkdir(parents=True)
            yield temporary_directory
            if target.exists():
                target.rmdir()
            temporary_directory.rename(target)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)
