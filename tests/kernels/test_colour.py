import colorsys

import numpy as np
from scipy.ndimage import gaussian_filter

from rcnn.kernels.colour import CHROMA_GAIN, blur_planes, convert_to_hsv, convert_to_lab, convert_to_rgi

PIXELS = np.random.default_rng(0).integers(0, 256, (9, 11, 3), np.uint8)
PIXELS[0, :3] = [(0, 0, 0), (255, 255, 255), (200, 200, 10)]


def test_hsv_matches_colorsys():
    expected = np.array([[colorsys.rgb_to_hsv(*pixel / 255) for pixel in row] for row in PIXELS])
    np.testing.assert_allclose(convert_to_hsv(PIXELS), 255 * expected.transpose(2, 0, 1), atol=1e-3)


def test_lab_matches_reference_colours():
    """White, grey, CSS's tan and steel blue, and pure green, whose scaled chroma is clipped."""
    pixels = np.array([[(255, 255, 255), (119, 119, 119), (210, 180, 140), (70, 130, 180), (0, 255, 0)]], np.uint8)
    lab = np.array([(100, 0, 0), (50.03, 0, 0), (74.98, 5.02, 24.43), (52.47, -4.08, -32.19), (87.73, -86.18, 83.18)])
    expected = lab * (2.55, CHROMA_GAIN, CHROMA_GAIN) + (0, 128, 128)
    np.testing.assert_allclose(convert_to_lab(pixels)[:, 0].T, expected.clip(0, 255), atol=0.3)


def test_rgi_is_normalised_red_and_green_and_intensity():
    pixels = np.array([[(100, 50, 50), (0, 0, 0)]], np.uint8)
    np.testing.assert_allclose(convert_to_rgi(pixels)[:, 0].T, [(127.5, 63.75, 64.95), (0, 0, 0)], atol=1e-3)


def test_blur_matches_scipy():
    for planes in (convert_to_hsv(PIXELS), convert_to_hsv(PIXELS[:1, :2].copy())):
        expected = gaussian_filter(planes, (0, 0.8, 0.8), mode="nearest")
        np.testing.assert_allclose(blur_planes(planes), expected, atol=1e-3)
