import gzip

import numpy as np
import pytest
from PIL import Image

from flower_base.errors import UserError
from flower_base.files.samples import read_samples

PIXELS = np.arange(24, dtype=np.uint8).reshape(4, 6)
NIFTI_HEADER = bytes(344) + b"n+1\0"


@pytest.mark.parametrize(
    ("name", "content", "format_name"),
    [
        ("a.nii.gz", gzip.compress(NIFTI_HEADER), "NIfTI"),
        ("scan", NIFTI_HEADER, "NIfTI"),
        ("a.NRRD", b"NRRD0004", "NRRD"),
        ("a.svs", b"II*\0", "whole-slide"),
        ("a.dcm.gz", gzip.compress(b""), "gzip"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_format_is_refused_by_name(tmp_path, name, content, format_name):
    Image.fromarray(PIXELS).save(tmp_path / "b.png")
    (tmp_path / name).write_bytes(content)
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(UserError, match=f"{name}.*{format_name}"):
            read_samples(path)


@pytest.mark.parametrize("format_name", ["PNG", "TIFF", "BMP"])
def test_image_without_extension_is_read(tmp_path, format_name):
    Image.fromarray(PIXELS).save(tmp_path / "IM0001", format_name)
    np.testing.assert_array_equal(read_samples(tmp_path).x, [PIXELS])


def test_files_of_unknown_formats_are_named(tmp_path, caplog):
    for name in ("a.xyz", "b.xyz"):
        (tmp_path / name).write_text("content")
    with pytest.raises(UserError, match=r"only 2 files \(a.xyz and 1 of its type\)"):
        read_samples(tmp_path)
    Image.fromarray(PIXELS).save(tmp_path / "c.png")
    read_samples(tmp_path)
    records = [record for record in caplog.records if record.name != "flwr"]  # After any strategy, it gets a copy.
    assert [(record.levelname, "a.xyz" in record.message) for record in records] == [("WARNING", True)]
