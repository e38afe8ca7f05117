"""Textured images with labels, for the tests that compare pixels."""

import numpy as np
from data.label_builders import build_voc, write_file
from PIL import Image, ImageDraw

DEFAULT_BOX = (40, 30, 70, 60)


def create_photo(seed, size=(128, 96)):
    """Return smooth random texture that is unrelated to that of other seeds."""
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1] // 8, size[0] // 8, 3), np.uint8)
    return Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)


def write_labelled_image(path, image, boxes=(DEFAULT_BOX,)):
    write_file(path.with_suffix(".xml"), build_voc([("cat", *box) for box in boxes], path.name, image.size))
    image.save(path)
    return path


def write_photos(directory, count, first_seed=0):
    for seed in range(first_seed, first_seed + count):
        write_labelled_image(directory / f"IMG_{seed:04}.jpg", create_photo(seed))


def generate_frames(seed, count, camera="fixed"):
    """Yield (image, boxes) of a square that moves 2 pixels per frame. `camera` is "fixed", "plain" or "panning"."""
    background = Image.new("RGB", (128, 96), "navy") if camera == "plain" else create_photo(seed, (512, 96))
    for index in range(count):
        left = 8 * index if camera == "panning" else 0
        image = background.crop((left, 0, left + 128, 96))
        box = (4 + 2 * index, 30, 34 + 2 * index, 60)
        ImageDraw.Draw(image).rectangle(box, "yellow")
        yield image, [box]
