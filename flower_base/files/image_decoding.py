"""Decodes one image file into the pixels that an image viewer would show."""

import warnings
from math import ceil
from pathlib import Path
from typing import IO

import numpy as np

from flower_base.errors import UserError
from flower_base.files import limits
from flower_base.files.dicom import DicomScale, normalize_measurements, read_dicom
from flower_base.files.image_formats import PREFIX_BYTES, SUPPORTED_FORMATS, detect_decoder, get_unsupported_format
from flower_base.files.input_files import translate_read_errors

# An allowlist, so that a file's content cannot select a decoder that runs another program, as that of EPS does.
_PILLOW_FORMATS = ["PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM"]
_TIFF_SAMPLE_FORMAT_TAG = 339
_TIFF_SIGNED_INTEGER = 2
# A JPEG is decoded at no less than this multiple of its final size. Closer to that size, the result is sharper than
# that of a full decode, which changes the fine detail in the feature vector.
_JPEG_DRAFT_MARGIN = 1.5
_MIN_MEASUREMENT_MAGNITUDE = 16  # Smaller measurements would be a blank image on the scanner scale.


def read_image(path: Path, longest_side: float, dicom_scale: DicomScale = "relative") -> np.ndarray:
    """Read an image (H, W) or (H, W, 3), downscaled to `longest_side`, as uint8 or as float32 from 0 to 1."""
    with translate_read_errors(path, "an image"), path.open("rb") as file:
        return decode_image(file, path, longest_side, dicom_scale)


def decode_image(file: IO[bytes], path: Path, longest_side: float, dicom_scale: DicomScale) -> np.ndarray:
    """Implement `read_image` for a seekable `file`. `path` names it, and is not opened."""
    prefix = file.read(PREFIX_BYTES)
    file.seek(0)
    if format_name := get_unsupported_format(path, prefix):
        raise UserError(f"{path} is in an unsupported format, {format_name}. Convert it to {SUPPORTED_FORMATS}.")
    if detect_decoder(path, prefix) == "pydicom":
        image = read_dicom(file, path, dicom_scale)
    else:
        image = _read_with_pillow(file, path, longest_side)
    image = _downscale_image(image, longest_side)
    # Programs often save grayscale images with three equal channels.
    is_grayscale = image.ndim == 3 and all(np.array_equal(image[..., 0], image[..., channel]) for channel in (1, 2))
    return image[..., 0].copy() if is_grayscale else image


def _downscale_image(image: np.ndarray, longest_side: float) -> np.ndarray:
    from PIL import Image

    if max(image.shape[:2]) <= longest_side:
        return image
    if image.ndim == 3 and image.dtype != np.uint8:  # Pillow's float images have only one channel.
        return np.dstack([_downscale_image(image[..., channel], longest_side) for channel in range(3)])
    thumbnail = Image.fromarray(image)
    thumbnail.thumbnail((longest_side, longest_side), Image.Resampling.BILINEAR)
    return np.asarray(thumbnail).clip(0, 255 if image.dtype == np.uint8 else 1)


def _read_with_pillow(file: IO[bytes], path: Path, longest_side: float) -> np.ndarray:
    from PIL import Image, ImageOps, UnidentifiedImageError

    # Given a path and not a file object, Pillow memory-maps a TIFF file, and then corrupts the image when rotating it.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_IMAGE_PIXELS is stricter.
        try:
            image: Image.Image = Image.open(file, formats=_PILLOW_FORMATS)
        except Image.DecompressionBombError as error:
            raise limits.create_limit_error(path, "pixels", limits.MAX_IMAGE_PIXELS) from error
        except UnidentifiedImageError:
            raise ValueError(f"it has no valid header of {SUPPORTED_FORMATS}") from None
        with image:
            limits.check_limit(path, "pixels", image.width * image.height, limits.MAX_IMAGE_PIXELS)
            draft_scale = _JPEG_DRAFT_MARGIN * longest_side / max(image.size)
            if draft_scale < 1:  # Only the JPEG decoder supports `draft`.
                image.draft(None, (ceil(image.width * draft_scale), ceil(image.height * draft_scale)))
            is_signed = _TIFF_SIGNED_INTEGER in getattr(image, "tag_v2", {}).get(_TIFF_SAMPLE_FORMAT_TAG, ())
            ImageOps.exif_transpose(image, in_place=True)
            if is_signed:
                values = np.asarray(image)  # Pillow reads signed 8-bit samples as unsigned.
                return normalize_measurements(values.view(np.int8) if image.mode == "L" else values)
            if image.mode == "F":
                return _normalize_floats(path, np.asarray(image))
            if image.mode.startswith("I"):  # Pillow's `convert` would clip 16-bit values at 255.
                return np.clip(np.asarray(image, dtype=np.float32) / 65535, 0, 1)
            mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return np.asarray(image if image.mode == mode else image.convert(mode))


def _normalize_floats(path: Path, values: np.ndarray) -> np.ndarray:
    """Treat `values` as pixels if they are from 0 to 1, and otherwise as measurements. A blank CT slice is -1000."""
    min_value = values.min()
    max_value = values.max()
    if min_value >= 0 and max_value <= 1:
        return values
    if min_value > -_MIN_MEASUREMENT_MAGNITUDE and max_value < _MIN_MEASUREMENT_MAGNITUDE:
        raise UserError(
            f"{path} holds floats from {min_value:.3g} to {max_value:.3g}, which would be a blank image on a scanner's "
            "scale. Save all the images with values from 0 to 1."
        )
    return normalize_measurements(values)
