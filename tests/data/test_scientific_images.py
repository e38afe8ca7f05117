import imagecodecs
import msgspec
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from rcnn.data.images import (
    count_image_pages,
    fit_intensity_mapping,
    fitting,
    read_image,
    read_image_array,
    read_image_size,
    read_reduced_image,
    tiff_decoder,
    verify_image,
)
from rcnn.errors import RcnnError
from rcnn.structures.intensity import IntensityMapping

NO_RANGE = IntensityMapping()
TIFF_LAYOUTS = [
    {},
    {"byteorder": ">", "bigtiff": True},
    {"compression": "lzw", "rowsperstrip": 5},
    {"compression": "zstd", "tile": (32, 32)},
    {"planarconfig": "separate"},
    {"planarconfig": "separate", "compression": "zlib", "tile": (32, 32)},
]


def create_samples(background, foreground, dtype=np.uint16):
    """Return (48, 64) or (48, 64, C) samples with a rectangle of `foreground`."""
    samples = np.full((48, 64, *np.shape(background)), background, dtype)
    samples[12:36, 16:48] = foreground
    return samples


def write_samples(path, samples, **options):
    match path.suffix:
        case ".png":
            path.write_bytes(imagecodecs.png_encode(samples))
        case ".jp2":
            path.write_bytes(imagecodecs.jpeg2k_encode(samples, reversible=True))
        case ".ppm":
            magic = "P6" if samples.ndim == 3 else "P5"
            header = f"{magic} {samples.shape[1]} {samples.shape[0]} 65535\n"
            path.write_bytes(header.encode() + samples.astype(">u2").tobytes())
        case _:
            if samples.ndim == 3:
                options = {"photometric": "rgb", "planarconfig": "contig"} | options
            if options.get("planarconfig") == "separate":
                samples = np.moveaxis(samples, -1, 0)
            tifffile.imwrite(path, samples, **options)
    return path


def read_colors(source, mapping=NO_RANGE):
    """Return the RGB values of the background and the foreground of `create_samples`."""
    image = read_image(source, mapping)
    return [image.getpixel((8, 5)), image.getpixel((32, 24))]


def read_levels(source, mapping=NO_RANGE):
    return [red for red, _, _ in read_colors(source, mapping)]


@pytest.mark.parametrize("mapping", [None, NO_RANGE])
@pytest.mark.parametrize("bit_count", [10, 12, 16])
@pytest.mark.parametrize("suffix", ["png", "tif", "ppm"])
def test_deep_gray_keeps_its_levels_from_every_source(tmp_path, bit_count, suffix, mapping):
    ramp = np.linspace(0, 2**bit_count - 1, 256).round().astype(np.uint16)[None]
    path = write_samples(tmp_path / f"a.{suffix}", ramp)
    with Image.open(path) as opened_image:
        for source in (path, path.read_bytes(), opened_image, ramp):
            assert read_image_array(source, mapping)[0, :, 1].tolist() == list(range(256))


@pytest.mark.parametrize("suffix", ["png", "tif", "jp2", "ppm"])
def test_16_bit_color_is_scaled_like_gray(tmp_path, suffix):
    samples = create_samples((400, 800, 1200), (4000, 3000, 2000))
    path = write_samples(tmp_path / f"a.{suffix}", samples)
    assert read_colors(path) == read_colors(samples) == [(25, 50, 75), (249, 187, 125)]
    assert fit_intensity_mapping([path]) == IntensityMapping(400, 4000)


def test_models_without_a_mapping_keep_their_pixels(tmp_path):
    color = create_samples((400, 800, 1200), (4000, 3000, 2000))
    for name in ("a.png", "a.tif"):
        assert read_colors(write_samples(tmp_path / name, color), None) == [(1, 3, 4), (15, 11, 7)]
    gray = create_samples(3800, 4050)
    gray[0, 0] = 4100
    assert read_levels(write_samples(tmp_path / "b.png", gray), None) == [59, 63]
    infrared = create_samples((40, 90, 50, 30), (0, 0, 0, 30), np.uint8)
    assert read_colors(write_samples(tmp_path / "b.tif", infrared, extrasamples=[2]), None)[0] == (230, 236, 231)


@pytest.mark.parametrize(
    ("dtype", "values", "outlier", "expected"),
    [
        (np.uint16, (3800, 4050), 4100, [237, 252]),
        (np.uint16, (3800, 4050), 65535, [237, 252]),
        (np.float32, (0.2, 0.8), 1.02, [51, 204]),
        (np.float16, (0.2, 0.8), np.inf, [51, 204]),
        (np.float64, (-0.01, 1.02), np.nan, [0, 255]),
        (np.float32, (1, 5), 0, [51, 255]),
        (np.float32, (20, 200), -1000, [20, 200]),
        (np.int16, (-1000, 3000), 0, [0, 255]),
        (np.int32, (-5, -5), -5, [0, 0]),
        (np.uint32, (200_000, 1_000_000), 0, [51, 255]),
    ],
)
def test_without_a_range_the_scale_follows_the_bulk_of_the_values(tmp_path, dtype, values, outlier, expected):
    samples = create_samples(*values, dtype)
    samples[0, 0] = outlier
    assert read_levels(write_samples(tmp_path / "a.tif", samples)) == expected


@pytest.mark.parametrize("mapping", [None, NO_RANGE])
def test_float_color_is_read(tmp_path, mapping):
    path = write_samples(tmp_path / "a.tif", create_samples((0.2, 0.4, 0.6), (1, 0.8, 0.4), np.float32))
    assert read_colors(path, mapping) == [(51, 102, 153), (255, 204, 102)]


@pytest.mark.parametrize(
    ("dtype", "no_data_value", "is_declared"),
    [
        (np.float32, -999.9, True),
        (np.uint16, 65535, True),
        (np.float32, np.nan, True),
        (np.float32, -3.4028235e38, False),
        (np.int16, -9999, False),
    ],
)
def test_no_data_is_black_and_does_not_affect_the_scale(tmp_path, dtype, no_data_value, is_declared):
    samples = create_samples(20, 200, dtype)
    samples[:, :4] = no_data_value
    tags = [(42113, "s", 0, str(no_data_value))] if is_declared else []
    path = write_samples(tmp_path / "a.tif", samples, extratags=tags)
    assert read_levels(path) == [20, 200]
    assert read_image(path, NO_RANGE).getpixel((0, 0)) == (0, 0, 0)
    assert fit_intensity_mapping([path]) == IntensityMapping(20, 200)


@pytest.mark.parametrize("options", [{"photometric": "minisblack"}, {"extrasamples": [0]}, {"extrasamples": [2]}])
def test_infrared_band_is_not_transparency(tmp_path, options):
    samples = create_samples((40, 90, 50, 30), (200, 60, 60, 220), np.uint8)
    samples[:2, :, 3] = 255  # saturated
    path = write_samples(tmp_path / "a.tif", samples, **options)
    assert read_colors(path) == [(40, 90, 50), (200, 60, 60)]
    assert len(verify_image(path)) == 1


@pytest.mark.parametrize(("suffix", "dtype"), [("tif", np.uint8), ("tif", np.uint16), ("png", np.uint16)])
def test_real_alpha_is_composited_over_white(tmp_path, suffix, dtype):
    samples = create_samples((0, 0, 0, 0), (10, 20, 30, np.iinfo(dtype).max), dtype)
    path = write_samples(tmp_path / f"a.{suffix}", samples, extrasamples=[2])
    assert read_colors(path) == [(255, 255, 255), (10, 20, 30)]
    assert verify_image(path) == ()


@pytest.mark.parametrize("mapping", [None, NO_RANGE])
@pytest.mark.parametrize("layout", TIFF_LAYOUTS)
def test_first_three_of_many_bands_are_used(tmp_path, layout, mapping, caplog):
    samples = create_samples(range(10, 90, 10), range(110, 190, 10))
    path = write_samples(tmp_path / "a.tif", samples, photometric="minisblack", **layout)
    assert read_image_size(path) == (64, 48)
    assert read_colors(path, NO_RANGE) == read_colors(samples, mapping) == [(10, 20, 30), (110, 120, 130)]
    assert read_image(path, mapping).size == (64, 48)
    assert verify_image(path) == ("has 8 bands; bands 1, 2 and 3 are used as red, green and blue",)
    assert not caplog.records


@pytest.mark.parametrize("orientation", range(1, 9))
def test_deep_tiff_is_upright(tmp_path, orientation):
    samples = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint16)
    path = write_samples(tmp_path / "a.tif", samples, extratags=[(274, "H", 1, orientation)])
    reference = Image.fromarray(samples.astype(np.uint8))
    reference.getexif()[274] = orientation
    expected = ImageOps.exif_transpose(reference)
    assert read_image_size(path) == expected.size
    assert read_image(path, NO_RANGE).tobytes() == expected.tobytes()


@pytest.mark.parametrize("mapping", [None, NO_RANGE])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("has_thumbnails", [False, True])
def test_every_page_is_readable(tmp_path, dtype, has_thumbnails, mapping):
    path = tmp_path / "stack.tif"
    with tifffile.TiffWriter(path) as writer:
        for level in (10, 20, 30):
            writer.write(np.full((8, 12), level, dtype))
            if has_thumbnails:
                writer.write(np.zeros((4, 6), dtype), subfiletype=1)
    assert count_image_pages(path) == 3
    assert [read_image_array(path, mapping, page_index=index)[0, 0, 0] for index in range(3)] == [10, 20, 30]
    assert verify_image(path) == ("has 3 pages; only the first is used",)
    with pytest.raises(RcnnError, match=r"stack\.tif: .*index 3"):
        read_image(path, mapping, page_index=3)


@pytest.mark.parametrize("subifd_count", [0, 2])
def test_reduced_read_uses_the_smallest_sufficient_overview(tmp_path, subifd_count):
    path = tmp_path / "pyramid.tif"
    samples = create_samples(20, 200)
    with tifffile.TiffWriter(path) as writer:
        writer.write(samples, subifds=subifd_count or None)
        for step in (2, 4):
            writer.write(samples[::step, ::step], subfiletype=1)
    assert count_image_pages(path) == 1
    assert [read_reduced_image(path, scale, NO_RANGE).width for scale in (0.6, 0.3, 0.1)] == [64, 32, 16]


@pytest.mark.parametrize("layout", TIFF_LAYOUTS)
def test_large_tiff_is_sampled(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(tiff_decoder, "LARGE_IMAGE_PIXELS", 100)
    monkeypatch.setattr(tiff_decoder, "SAMPLED_PIXELS", 2000)
    path = write_samples(tmp_path / "a.tif", create_samples((20, 30, 40), (200, 190, 180)), **layout)
    assert fit_intensity_mapping([path]) == IntensityMapping(20, 200)
    assert read_colors(path) == [(20, 30, 40), (200, 190, 180)]
    np.testing.assert_array_equal(read_image_array(path, NO_RANGE, 1 / 8), read_image_array(path, NO_RANGE)[1::2, 1::2])
    assert verify_image(path) == ()
    with pytest.raises(RcnnError, match="truncated"):
        verify_image(path.read_bytes()[:-10])


def test_one_range_serves_a_thermal_data_set(tmp_path):
    first_samples = create_samples(29_300, 29_600)
    first_samples[0, :2] = 0, 65_535  # a dead and a hot pixel
    paths = [
        write_samples(tmp_path / "a.png", first_samples),
        write_samples(tmp_path / "b.tif", create_samples(29_250, 29_550)),
    ]
    mapping = fit_intensity_mapping([*paths, tmp_path / "missing.png"])
    assert [read_levels(path, mapping) for path in paths] == [[36, 255], [0, 219]]
    assert read_levels(first_samples.astype(np.float32), mapping) == [36, 255]
    assert msgspec.json.decode(msgspec.json.encode(mapping), type=IntensityMapping) == mapping


def test_range_keeps_small_objects_and_ignores_a_blank_frame(tmp_path):
    images = [create_samples(29_000, 29_100) for _ in range(20)]
    images[0][:] = 0
    images[1][:3, :3] = 29_250
    paths = [write_samples(tmp_path / f"{index}.png", samples) for index, samples in enumerate(images)]
    assert fit_intensity_mapping(paths) == IntensityMapping(29_000, 29_250)


def test_constant_images_give_a_valid_range(tmp_path):
    path = write_samples(tmp_path / "a.png", create_samples(900, 900))
    assert fit_intensity_mapping([path]) == IntensityMapping(0, 1023)


def test_fitting_reads_a_bounded_number_of_8_bit_headers(tmp_path, monkeypatch):
    data = imagecodecs.png_encode(create_samples(20, 200, np.uint8))
    opened_paths = []
    open_decoder = fitting.open_decoder
    monkeypatch.setattr(fitting, "open_decoder", lambda path: opened_paths.append(path) or open_decoder(data))
    monkeypatch.delattr(fitting, "extract_valid_values")
    assert fit_intensity_mapping([f"{index}.png" for index in range(10_000)]) == NO_RANGE
    assert len(opened_paths) == fitting.MAX_SAMPLED_IMAGES


@pytest.mark.parametrize("bounds", [(1, None), (2, 1), (1, 1), (0, np.inf), (np.nan, 1)])
def test_invalid_range_is_rejected(bounds):
    with pytest.raises(ValueError, match="low < high"):
        IntensityMapping(*bounds)


@pytest.mark.parametrize("layout", TIFF_LAYOUTS)
def test_mutated_tiff_gives_an_image_or_rcnn_error(tmp_path, layout, caplog):
    data = write_samples(tmp_path / "a.tif", create_samples((1, 2, 3), (400, 500, 600)), **layout).read_bytes()
    rng = np.random.default_rng(0)
    for _ in range(40):
        mutated_data = bytearray(data)
        mutated_data[rng.integers(250)] ^= 1 << rng.integers(8)
        try:
            if np.prod(read_image_size(mutated_data)) < 10**6:
                assert read_image(mutated_data, NO_RANGE).size == read_image_size(mutated_data)
        except RcnnError:
            continue
    assert not caplog.records
