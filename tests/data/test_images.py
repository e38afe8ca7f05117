import hashlib
import io
import logging
import os
import struct
import subprocess
import sys
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from data.label_builders import build_voc, count_problem_kinds, get_boxes_by_image, write_file, write_image
from PIL import Image, ImageOps

from rcnn.data import read_dataset
from rcnn.data.images import (
    compute_content_hash,
    crop_image,
    find_images,
    pillow_decoder,
    read_image,
    read_image_array,
    read_image_size,
    read_reduced_image,
    verify_image,
)
from rcnn.data.images.library_scopes import suppress_decoder_messages
from rcnn.errors import RcnnError
from rcnn.structures.intensity import IntensityMapping

TRUNCATED_EXIF = b"Exif\0\0II*\0\x08\0\0\0\x05\0\x12\x01"  # declares five tags; Pillow warns about it


def create_marked_image():
    pixels = np.zeros((40, 64, 3), np.uint8)
    pixels[8:16, 16:40] = 255
    return Image.fromarray(pixels)


def create_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def find_white_box(image):
    return image.convert("L").point(lambda value: 255 if value > 127 else 0).getbbox()


def encode_noise(image_format, mode="RGB", **options):
    pixels = np.random.default_rng(0).integers(0, 256, (75, 101, 3), np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(pixels).convert(mode).save(buffer, image_format, **options)
    return buffer.getvalue()


def encode_heic(image):
    """Wrap one HEVC frame in a minimal HEIF container (ISO 23008-12), since pi-heif has no encoder."""
    av = pytest.importorskip("av")

    def build_box(kind, *parts):
        return struct.pack(">I", 8 + sum(map(len, parts))) + kind + b"".join(parts)

    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp4") as container:
        options = {"x265-params": "log-level=none"}
        stream = container.add_stream("libx265", 1, options, width=image.width, height=image.height)
        container.mux(stream.encode(av.VideoFrame.from_image(image)) + stream.encode())
    with av.open(io.BytesIO(buffer.getvalue())) as container:
        configuration = container.streams.video[0].codec_context.extradata
        payload = bytes(next(container.demux()))
    version = bytes(4)
    properties = build_box(
        b"ipco", build_box(b"hvcC", configuration), build_box(b"ispe", version, struct.pack(">II", *image.size))
    )
    file_type = build_box(b"ftyp", b"heic", version, b"mif1heic")
    metadata = build_box(
        b"meta",
        version,
        build_box(b"hdlr", version, bytes(4), b"pict", bytes(13)),
        build_box(b"pitm", version, struct.pack(">H", 1)),
        build_box(b"iinf", version, struct.pack(">H", 1), build_box(b"infe", b"\2\0\0\0\0\1\0\0hvc1\0")),
        build_box(b"iloc", b"\1\0\0\0", struct.pack(">6H2I", 0x4400, 1, 1, 1, 0, 1, 0, len(payload))),
        build_box(b"iprp", properties, build_box(b"ipma", version, struct.pack(">IH3B", 1, 1, 2, 0x81, 2))),
        build_box(b"idat", payload),
    )
    return file_type + metadata


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(10))
def test_size_and_pixels_are_upright(tmp_path, suffix, orientation):
    path = tmp_path / f"a.{suffix}"
    create_marked_image().save(path, exif=create_exif(orientation))
    reference = create_marked_image()
    reference.info["exif"] = create_exif(orientation).tobytes()
    expected = ImageOps.exif_transpose(reference)
    with Image.open(path) as opened_image:
        for source in (path, opened_image, read_image(path), read_image_array(path)):
            image = read_image(source)
            assert (image.size, find_white_box(image)) == (expected.size, find_white_box(expected))
    assert read_image_size(path) == expected.size


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("exif", [b"Exif\0\0nonsense", TRUNCATED_EXIF])
def test_damaged_exif_is_ignored(tmp_path, exif):
    create_marked_image().save(tmp_path / "a.jpg", exif=exif)
    assert read_image_size(tmp_path / "a.jpg") == read_image(tmp_path / "a.jpg").size == (64, 40)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_labels_in_upright_coordinates_are_unchanged(tmp_path, orientation):
    create_marked_image().save(tmp_path / "a.png", exif=create_exif(orientation))
    upright_image = read_image(tmp_path / "a.png")
    write_file(tmp_path / "a.xml", build_voc([("mark", *find_white_box(upright_image))], size=upright_image.size))
    dataset = read_dataset(tmp_path)
    assert get_boxes_by_image(dataset) == {"a.png": [("mark", *find_white_box(upright_image))]}
    assert not dataset.problems


@pytest.mark.parametrize("orientation", range(5, 9))
@pytest.mark.parametrize("box", ["16,8,40,16", "0.25,0.2,0.625,0.4"])
def test_labels_in_stored_coordinates_are_rotated(tmp_path, orientation, box):
    create_marked_image().save(tmp_path / "a.png", exif=create_exif(orientation))
    write_file(tmp_path / "a.csv", f"filename,width,height,class,xmin,ymin,xmax,ymax\na.png,64,40,mark,{box}")
    dataset = read_dataset(tmp_path)
    assert get_boxes_by_image(dataset) == {"a.png": [("mark", *find_white_box(read_image(tmp_path / "a.png")))]}
    assert count_problem_kinds(dataset) == {"EXIF_ROTATED": 1}


@pytest.mark.parametrize("mapping", [None, IntensityMapping(), IntensityMapping(1000, 2000)])
@pytest.mark.parametrize(
    "name", ["L.jpg", "P.png", "RGBA.png", "LA.png", "1.png", "P.tif", "1.tif", "CMYK.tif", "LA.tif", "RGB.jp2"]
)
def test_every_mode_becomes_rgb(tmp_path, name, mapping):
    path = tmp_path / name
    create_marked_image().convert(path.stem).save(path)
    image = read_image(path, mapping)
    assert (image.mode, find_white_box(image)) == ("RGB", (16, 8, 40, 16))


def test_cmyk_keeps_its_color_and_transparency_becomes_white(tmp_path):
    Image.new("CMYK", (8, 8), (0, 255, 255, 0)).save(tmp_path / "red.jpg")
    assert np.allclose(read_image(tmp_path / "red.jpg").getpixel((4, 4)), (255, 0, 0), atol=3)
    assert read_image(Image.new("RGBA", (2, 2), (9, 9, 9, 0))).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("mapping", [None, IntensityMapping()])
def test_arrays_are_scaled_and_validated(mapping):
    assert read_image(np.full((2, 3, 3), 0.2), mapping).getpixel((0, 0)) == (51, 51, 51)
    assert read_image(np.full((2, 3, 1), 7), mapping).getpixel((0, 0)) == (7, 7, 7)
    assert read_image(np.ones((2, 3), bool), mapping).getpixel((0, 0)) == (255, 255, 255)
    for invalid_array in (np.zeros((3, 20, 20)), np.zeros((0, 4, 3), np.uint8), np.zeros(5)):
        with pytest.raises(RcnnError, match="height, width, 3"):
            read_image_array(invalid_array, mapping)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF"])
def test_bytes_and_file_objects_equal_the_path(tmp_path, image_format):
    data = encode_noise(image_format)
    path = write_file(tmp_path / "image", data)
    read_descriptor, write_descriptor = os.pipe()
    with path.open("rb") as file, os.fdopen(read_descriptor, "rb") as pipe, ThreadPoolExecutor(1) as pool:
        pool.submit(os.write, write_descriptor, data).add_done_callback(lambda _: os.close(write_descriptor))
        for source in (pipe, data, bytearray(data), memoryview(data), io.BytesIO(data), file, file):
            assert read_image(source).tobytes() == read_image(path).tobytes()


@pytest.mark.parametrize("source", [io.StringIO("text"), 5, b""])
def test_invalid_source_raises_rcnn_error(source):
    with pytest.raises(RcnnError, match=type(source).__name__):
        read_image(source)


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize(
    "options", [{}, {"subsampling": 0}, {"subsampling": 1}, {"progressive": True}, {"keep_rgb": True}]
)
def test_jpeg_array_equals_pillow(mode, options):
    data = encode_noise("JPEG", mode, **options)
    pixels = read_image_array(data)
    np.testing.assert_array_equal(pixels, np.asarray(Image.open(io.BytesIO(data)).convert("RGB")), strict=True)
    assert pixels.flags.writeable
    np.testing.assert_array_equal(read_image_array(data, scale=0.3), np.asarray(read_reduced_image(data, 0.3)))


def test_heic_is_read_without_registering_a_plugin(tmp_path):
    pytest.importorskip("pi_heif")
    path = write_file(tmp_path / "a.HEIC", encode_heic(create_marked_image()))
    assert find_images(tmp_path) == [path]
    assert read_image_size(path) == (64, 40)
    assert find_white_box(read_image(path)) == (16, 8, 40, 16)
    assert "HEIF" not in Image.OPEN


def test_heic_without_the_extra_names_the_file_and_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    with pytest.raises(RcnnError, match=r"a\.heic: .*extra 'heic'"):
        read_image(write_file(tmp_path / "a.heic", b"\0\0\0\x18ftypheic\0\0\0\0mif1heic"))


def test_format_is_detected_from_content(tmp_path):
    create_marked_image().save(tmp_path / "a.jpg", format="PNG")
    assert read_reduced_image(tmp_path / "a.jpg", 0.1).tobytes() == create_marked_image().tobytes()


@pytest.mark.parametrize(("scale", "size"), [(1, (641, 480)), (0.5, (641, 480)), (0.49, (321, 240)), (0.01, (81, 60))])
def test_reduced_image_is_never_smaller_than_requested(tmp_path, scale, size):
    assert read_reduced_image(write_image(tmp_path / "a.jpg", (641, 480)), scale).size == size


@pytest.mark.parametrize("function", [read_image, read_image_array, verify_image])
def test_errors_name_the_file(tmp_path, function):
    for image_format in ("JPEG", "PNG", "TIFF"):
        write_file(tmp_path / f"truncated.{image_format}", encode_noise(image_format)[:3000])
    write_file(tmp_path / "page.jpg", "<html>")
    for path in (*tmp_path.iterdir(), tmp_path / "missing.jpg"):
        with pytest.raises(RcnnError, match=path.name):
            function(path)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_large_image_is_verified_without_decoding(monkeypatch, image_format):
    data = encode_noise(image_format)
    monkeypatch.setattr(pillow_decoder, "LARGE_IMAGE_PIXELS", 100)
    with pytest.raises(RcnnError):
        verify_image(data[:3000])
    monkeypatch.delattr(pillow_decoder.PillowDecoder, "_load_pixels")
    assert verify_image(data) == ()


def test_large_png_is_resized_before_conversion(tmp_path, monkeypatch):
    monkeypatch.setattr(pillow_decoder, "LARGE_IMAGE_PIXELS", 100)
    create_marked_image().convert("L").save(tmp_path / "a.png", exif=create_exif(5))
    image = read_reduced_image(tmp_path / "a.png", 0.25, IntensityMapping())
    assert (image.mode, image.size, find_white_box(image)) == ("RGB", (10, 16), (2, 4, 4, 10))


@pytest.mark.parametrize("side", [24_000, 100_000])
def test_pixel_limit_is_enforced_from_the_header(tmp_path, side):
    png = write_image(tmp_path / "a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    write_file(tmp_path / "a.png", png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    with pytest.raises(RcnnError, match="more pixels than the limit"):
        read_image(tmp_path / "a.png")


def test_import_leaves_host_settings_unchanged():
    script = """
import warnings, numpy
from PIL import Image
before = Image.MAX_IMAGE_PIXELS, list(warnings.filters)
import rcnn.data.images
assert before == (Image.MAX_IMAGE_PIXELS, warnings.filters)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("host_limit", [100, 5000])  # for 7,575 pixels, Pillow raises and warns respectively
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP", "GIF", "AVIF"])
def test_images_above_the_host_limit_are_read_and_cropped_in_threads(monkeypatch, host_limit, image_format):
    data = encode_noise(image_format)
    box = (1, 2, 100, 75)
    expected = Image.open(io.BytesIO(data)).convert("RGB").crop(box).tobytes()
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", host_limit)
    host_filters = list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda data: crop_image(read_image(data), box).tobytes(), [data] * 40)) == {expected}
    assert (Image.MAX_IMAGE_PIXELS, warnings.filters) == (host_limit, host_filters)


@pytest.mark.filterwarnings("error")
def test_other_threads_keep_their_warnings_and_log_records(caplog):
    logger = logging.getLogger("tifffile")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()  # start the thread outside the scope
        with suppress_decoder_messages():
            warnings.warn("decoder", stacklevel=1)
            logger.warning("decoder")
            pool.submit(logger.warning, "host").result()
            assert isinstance(pool.submit(warnings.warn, "host").exception(), UserWarning)
    assert caplog.messages == ["host"]
    assert not logger.filters


def test_find_images_skips_system_files_and_symlink_cycles(tmp_path):
    root = tmp_path / "data"
    for name in ("data/b.JPG", "data/sub/a.png", "data/._b.JPG", "data/__MACOSX/c.jpg", "far/d.jpg", "sibling.jpg"):
        write_image(tmp_path / name)
    symlinks = {"linked": tmp_path / "far", "duplicate": root / "sub", "parent": tmp_path, "self": root / "self"}
    for name, target in symlinks.items():
        (root / name).symlink_to(target)
    assert find_images(root) == [root / "b.JPG", root / "linked/d.jpg", root / "sub/a.png"]


def test_content_hash_is_sha256(tmp_path):
    assert compute_content_hash(write_file(tmp_path / "a", b"content")) == hashlib.sha256(b"content").hexdigest()
