"""File system helpers that lose nothing: writes are atomic, and earlier results are never replaced."""

import itertools
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from rcnn.errors import RcnnError

PathLike = str | os.PathLike[str]
RUNS_DIRECTORY = Path("runs")  # parent of the default output directories
LOCK_FILE = ".lock"  # in an output directory that one run at a time may use
TEMPORARY_FILE_PATTERN = re.compile(r"\.[0-9a-f]{32}\.\w+")  # of `write_atomically`, left by a killed process


@contextmanager
def report_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError`, such as a full disk, to an `RcnnError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise RcnnError(f"{path}: cannot be written: {error.strerror or error}") from error


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which replaces `path` only if the block succeeds."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        with report_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield temporary_path
            temporary_path.replace(path)
    finally:
        if temporary_path.exists():
            temporary_path.unlink()


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def create_output_directory(path: PathLike) -> Path:
    """Create a directory for results. An existing one is accepted only if it is empty."""
    directory = Path(path)
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise RcnnError(f"{directory}: already exists and is not an empty directory. Remove it, or choose another.")
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RcnnError(f"{directory}: cannot be created: {error.strerror}") from error
    return directory


def find_unused_path(path: Path, suffix: str = "") -> Path:
    """Return the first of `path`, `path-2`, `path-3`, ..., each with `suffix`, that does not exist."""
    names = itertools.chain([path.name], (f"{path.name}-{number}" for number in itertools.count(2)))
    candidates = (path.with_name(name + suffix) for name in names)
    return next(candidate for candidate in candidates if not candidate.exists())


def get_cache_directory(name: str) -> Path:
    """Return the subdirectory `name` of `$RCNN_CACHE`, or of the user's cache directory."""
    return Path(os.environ.get("RCNN_CACHE") or platformdirs.user_cache_dir("rcnn")) / name


def check_new_file(path: Path) -> None:
    if path.exists():
        raise RcnnError(f"{path}: already exists. Choose another name, or remove it.")
