import numpy as np
import pytest
from PIL import Image, JpegImagePlugin

from flower_base.errors import UserError
from flower_base.files.image_decoding import read_image

MEASUREMENTS = np.array([[-32_768, -2000, -1024, 0], [1024, 3072, 30_000, 32_767]])
SIGNED_TIFF = {"tiffinfo": {339: 2}}


@pytest.fixture
def save_and_read(tmp_path):
    def save_and_read_image(pixels, name="a.tif", **options):
        Image.fromarray(pixels).save(tmp_path / name, **options)
        return read_image(tmp_path / name, 512)

    return save_and_read_image


def test_signed_16_bit_tiff_uses_scanner_scale_without_clipping(save_and_read):
    image = save_and_read(MEASUREMENTS.astype(np.int16).view(np.uint16), **SIGNED_TIFF)
    assert image.dtype == np.float32
    np.testing.assert_allclose(image.flat[2:6], [0.05, 0.25, 0.45, 0.85])
    assert (np.diff(image.flat) > 0).all()


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_32_bit_tiff_equals_signed_16_bit_tiff(save_and_read, dtype):
    expected = save_and_read(MEASUREMENTS.astype(np.int16).view(np.uint16), **SIGNED_TIFF)
    np.testing.assert_array_equal(save_and_read(MEASUREMENTS.astype(dtype)), expected)


def test_signed_8_bit_tiff_uses_scanner_scale(save_and_read):
    image = save_and_read(np.array([[-128, 0]], np.int8).view(np.uint8), **SIGNED_TIFF)
    np.testing.assert_allclose(image, [[0.225, 0.25]])


def test_scanner_scale_is_independent_of_image_range(save_and_read):
    np.testing.assert_allclose(save_and_read(np.full((2, 2), -1024, np.float32)), 0.05)


@pytest.mark.parametrize("name", ["a.tif", "a.png", "a.pgm"])
def test_unsigned_16_bit_image_is_normalized_by_its_dtype(save_and_read, name):
    np.testing.assert_allclose(save_and_read(np.array([[0, 13_107, 65_535]], np.uint16), name), [[0, 0.2, 1]])


def test_floats_from_0_to_1_are_unchanged(save_and_read):
    assert save_and_read(np.array([[0, 0.5, 1]], np.float32)).tolist() == [[0, 0.5, 1]]


@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (-2.5, "from -2.5 to 1")])
def test_floats_that_fit_neither_scale_are_rejected(save_and_read, value, message):
    with pytest.raises(UserError, match=message):
        save_and_read(np.array([[value, 1]], np.float32))


def test_large_jpeg_is_decoded_at_reduced_size_with_same_pixels(tmp_path, monkeypatch):
    path = tmp_path / "a.jpg"
    pixels = np.random.default_rng(0).integers(0, 256, (12, 16, 3), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6  # Orientation: rotate by 90 degrees.
    Image.fromarray(pixels).resize((3200, 2400), Image.Resampling.BICUBIC).save(path, exif=exif)
    expected = Image.fromarray(read_image(path, np.inf)).resize((384, 512), Image.Resampling.BILINEAR)
    decoded_sizes = []
    monkeypatch.setattr(JpegImagePlugin.JpegImageFile, "load_end", lambda image: decoded_sizes.append(image.size))
    np.testing.assert_allclose(read_image(path, 512), expected, atol=4)
    assert decoded_sizes == [(800, 600)]
