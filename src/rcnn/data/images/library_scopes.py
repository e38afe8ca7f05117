"""Temporary changes to the process-wide settings of the decoding libraries, safe to enter from several threads."""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from PIL import Image

from rcnn.data.limits import MAX_IMAGE_PIXELS

_is_decoding = ContextVar("is_decoding", default=False)
_pixel_limit_lock = threading.RLock()
_DECODER_LOGGERS = [logging.getLogger(name) for name in ("PIL.TiffImagePlugin", "tifffile", "imagecodecs")]


class _DecoderWarningType(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return _is_decoding.get() and issubclass(category, UserWarning | RuntimeWarning)


class _DecoderWarning(Warning, metaclass=_DecoderWarningType):
    """A filter category that matches only the warnings of a thread that is inside `suppress_decoder_messages`."""


_WARNING_FILTER = ("ignore", None, _DecoderWarning, None, 0)


@contextmanager
def suppress_decoder_messages() -> Iterator[None]:
    """Drop this thread's warnings and log records about damaged metadata and large sizes, which name no file.

    `warnings.catch_warnings` is not thread-safe: it swaps the whole filter list. Here each call adds one
    filter and removes it again, and the filters have no effect on other threads.
    """

    def is_record_kept(record: logging.LogRecord) -> bool:
        return not _is_decoding.get()

    token = _is_decoding.set(True)
    warning_filters: Any = warnings.filters
    warning_filters.insert(0, _WARNING_FILTER)
    for logger in _DECODER_LOGGERS:
        logger.addFilter(is_record_kept)
    try:
        yield
    finally:
        for logger in _DECODER_LOGGERS:
            logger.removeFilter(is_record_kept)
        with suppress(ValueError):  # the host may have called `warnings.resetwarnings`
            warning_filters.remove(_WARNING_FILTER)
        _is_decoding.reset(token)


@contextmanager
def override_pillow_pixel_limit() -> Iterator[None]:
    """Replace Pillow's pixel limit by ours. All threads see it, so enter only for an image that Pillow refused."""
    with _pixel_limit_lock:
        host_limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = MAX_IMAGE_PIXELS
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = host_limit
