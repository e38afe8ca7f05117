"""The types of image source: opening them, and naming them in errors."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, UnidentifiedImageError

from rcnn.data.limits import MAX_IMAGE_PIXELS
from rcnn.errors import RcnnError
from rcnn.storage.files import PathLike

EncodedSource = PathLike | bytes | bytearray | memoryview | BinaryIO
ImageSource = EncodedSource | Image.Image | np.ndarray


def is_image_source(value: object) -> bool:
    """Return whether `value` is one `ImageSource`, as opposed to a collection of them."""
    source_types = (str, os.PathLike, bytes, bytearray, memoryview, Image.Image, np.ndarray)
    return isinstance(value, source_types) or hasattr(value, "read")


def get_source_name(source: object) -> str:
    """Return the path of `source` if it has one, and otherwise its type."""
    if isinstance(source, str | os.PathLike):
        return str(os.fspath(source))
    name = getattr(source, "filename", None) or getattr(source, "name", None)
    return name if isinstance(name, str) else f"<{type(source).__name__}>"


@contextmanager
def report_read_errors(source: object) -> Iterator[None]:
    """Convert any error to an `RcnnError` that names `source`. Decoders raise arbitrary types on damaged data."""
    try:
        yield
    except Exception as error:
        match error:
            case RcnnError():
                cause = str(error)
            case UnidentifiedImageError():
                cause = "is not an image, or is damaged"
            case Image.DecompressionBombError():
                cause = f"has more pixels than the limit of {MAX_IMAGE_PIXELS:,}"
            case MemoryError():
                cause = "does not fit in memory"
            case _:
                cause = f"cannot be read: {getattr(error, 'strerror', None) or error}"
        raise RcnnError(f"{get_source_name(source)}: {cause}") from error


def open_source(source: EncodedSource) -> BinaryIO:
    """Return a new seekable file. A caller's file object is read from its start, as Pillow does, and stays open."""
    if isinstance(source, str | os.PathLike):
        file = Path(source).open("rb")  # noqa: SIM115
        if file.seekable():
            return file
        with file:
            return io.BytesIO(file.read())
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(source)
    if isinstance(source, io.TextIOBase) or not hasattr(source, "read"):
        raise RcnnError("an image must be a path, bytes, a file opened in binary mode, a PIL image or a NumPy array")
    if hasattr(source, "seekable") and source.seekable():
        source.seek(0)
    return io.BytesIO(source.read())
