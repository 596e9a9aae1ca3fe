import base64
import io

import numpy as np
import pytest
from PIL import Image

from flower_base.errors import UserError
from flower_base.files.json_images import read_images

PIXELS = np.arange(24, dtype=np.uint8).reshape(4, 6)


@pytest.fixture
def image_row():
    file = io.BytesIO()
    Image.fromarray(PIXELS).save(file, "TIFF")
    return {"image": base64.b64encode(file.getvalue()).decode()}


def test_read_images_decodes_base64(image_row):
    assert read_images([image_row], 512)[0].tolist() == PIXELS.tolist()


@pytest.mark.parametrize("invalid_image", ["abc", "abcd", None])
def test_invalid_image_error_names_the_row_and_no_path(image_row, invalid_image):
    with pytest.raises(UserError, match=r"^The image of row 2 cannot be read[^/]*$"):
        read_images([image_row, {"image": invalid_image}], 512)
