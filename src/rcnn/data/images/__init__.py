"""The image reader that checking, training and prediction share: every source becomes upright 8-bit RGB."""

from rcnn.data.images.files import (
    IMAGE_SUFFIXES,
    VIDEO_SUFFIXES,
    compute_content_hash,
    find_images,
    is_image,
    is_video,
)
from rcnn.data.images.fitting import fit_intensity_mapping
from rcnn.data.images.pillow_decoder import LARGE_IMAGE_PIXELS
from rcnn.data.images.reader import (
    count_image_pages,
    crop_image,
    read_image,
    read_image_array,
    read_image_header,
    read_image_size,
    read_reduced_image,
    verify_image,
)
from rcnn.data.images.sources import ImageSource, is_image_source

__all__ = [
    "IMAGE_SUFFIXES",
    "LARGE_IMAGE_PIXELS",
    "VIDEO_SUFFIXES",
    "ImageSource",
    "compute_content_hash",
    "count_image_pages",
    "crop_image",
    "find_images",
    "fit_intensity_mapping",
    "is_image",
    "is_image_source",
    "is_video",
    "read_image",
    "read_image_array",
    "read_image_header",
    "read_image_size",
    "read_reduced_image",
    "verify_image",
]
