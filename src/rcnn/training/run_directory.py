"""The directory of a run, which one run at a time may use."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from rcnn.errors import RcnnError
from rcnn.storage.files import LOCK_FILE, TEMPORARY_FILE_PATTERN
from rcnn.training.checkpoint import CHECKPOINT_FILE

FEATURE_CACHE_DIRECTORY = ".features"
WINDOW_DIRECTORY = ".windows"
# What a killed run may leave: the temporary files of `write_atomically` and of safetensors, and those directories.
TEMPORARY_NAME = re.compile(TEMPORARY_FILE_PATTERN.pattern + r"|\.tmp\w{6}")


def has_checkpoint(directory: Path) -> bool:
    return (directory / CHECKPOINT_FILE).exists()


def check_run_directory(directory: Path, resume: bool) -> None:
    """Refuse a directory that holds anything but the run to resume."""
    if has_checkpoint(directory):
        if not resume:
            raise RcnnError(f"{directory}: holds an earlier run. Add --resume to continue it, or choose another --out.")
    elif directory.exists():
        is_empty = directory.is_dir() and all(
            path.name == LOCK_FILE or _is_temporary(path) for path in directory.iterdir()
        )
        if not is_empty:
            raise RcnnError(f"{directory}: already exists and is not an empty directory. Choose another --out.")


@contextmanager
def lock_run_directory(directory: Path, resume: bool) -> Iterator[bool]:
    """Yield whether the directory has a checkpoint. The operating system releases the lock however the process ends."""
    check_run_directory(directory, resume)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock = FileLock(directory / LOCK_FILE).acquire(blocking=False)
    except Timeout as error:
        raise RcnnError(f"{directory}: another run is using it. Choose another --out, or wait for that one.") from error
    except OSError as error:
        raise RcnnError(f"{directory}: cannot be written: {error.strerror}") from error
    with lock:
        check_run_directory(directory, resume)  # another run may have finished since the first check
        for path in list(filter(_is_temporary, directory.iterdir())):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        yield has_checkpoint(directory)


def _is_temporary(path: Path) -> bool:
    return path.name in (FEATURE_CACHE_DIRECTORY, WINDOW_DIRECTORY) or bool(TEMPORARY_NAME.fullmatch(path.name))
