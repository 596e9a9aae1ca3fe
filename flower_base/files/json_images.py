"""Decodes the images in the JSON rows of an HTTP request."""

import base64
import io
from pathlib import Path

import numpy as np

from flower_base.files import limits
from flower_base.files.dicom import DicomScale
from flower_base.files.image_decoding import decode_image
from flower_base.files.input_files import translate_read_errors
from flower_base.files.json_rows import REQUEST_SOURCE, JsonRows, collect_cells, format_cell

IMAGE_KEY = "image"

_MAX_PIXEL_BYTES = 2**28  # Per request: a small compressed image can decode to a large one.


def read_images(rows: JsonRows, longest_side: float, dicom_scale: DicomScale = "relative") -> list[np.ndarray]:
    """Decode each row's `image`, which is a base64-encoded file in any supported image format."""
    images = []
    byte_count = 0
    for row_number, cell in enumerate(collect_cells(rows, [IMAGE_KEY])[IMAGE_KEY], 1):
        source = Path(f"The image of row {row_number}")
        with translate_read_errors(source, "an image in base64"):
            file = io.BytesIO(base64.b64decode(format_cell(cell)))
            images.append(decode_image(file, source, longest_side, dicom_scale))
        byte_count += images[-1].nbytes
        limits.check_limit(REQUEST_SOURCE, "bytes of pixels", byte_count, _MAX_PIXEL_BYTES)
    return images
