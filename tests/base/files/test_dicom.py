import base64
import io
import sys
import tempfile

import numpy as np
import pytest
from PIL import Image

from flower_base.errors import UserError
from flower_base.files import limits
from flower_base.files.json_images import read_images
from flower_base.files.samples import read_samples

pydicom = pytest.importorskip("pydicom")
uid = pydicom.uid

HOUNSFIELD = np.array([[-1024, -1000, -100], [0, 40, 3071]], np.int16)
CT_PIXELS = 0.05 + 0.8 * (HOUNSFIELD + 1024) / 4096
UNSIGNED = (HOUNSFIELD + 1024).astype(np.uint16)
RESCALE_TAGS = {"RescaleSlope": 1, "RescaleIntercept": -1024}
RGB = np.random.default_rng(0).integers(0, 256, (4, 6, 3), dtype=np.uint8)


def create_dataset(**tags):
    dataset = pydicom.Dataset()
    dataset.update(tags)
    return dataset


def create_scan(pixels=None, photometric="MONOCHROME2", bit_depth=None, **tags):
    scan = create_dataset(**{"SOPClassUID": uid.CTImageStorage, "SOPInstanceUID": "1.2.3"} | tags)
    scan.file_meta = pydicom.FileMetaDataset()
    scan.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    if pixels is not None:
        scan.set_pixel_data(pixels, photometric, bit_depth or 8 * pixels.itemsize, generate_instance_uid=False)
    return scan


def create_encapsulated_scan(transfer_syntax, frame):
    scan = create_scan(UNSIGNED, **RESCALE_TAGS)
    scan.file_meta.TransferSyntaxUID = transfer_syntax
    scan.PixelData = pydicom.encaps.encapsulate([frame])
    return scan


def save_scan(path, scan):
    path.parent.mkdir(parents=True, exist_ok=True)
    scan.save_as(path, enforce_file_format=True)
    return path


def read_single_image(path, **options):
    (image,) = read_samples(path, **options).x
    return image


@pytest.fixture
def save_and_read(tmp_path):
    return lambda scan, name="a.dcm", **options: read_single_image(save_scan(tmp_path / name, scan), **options)


@pytest.mark.parametrize(
    "scan",
    [
        create_scan(HOUNSFIELD),
        create_scan(UNSIGNED, bit_depth=12, **RESCALE_TAGS),
        create_scan(UNSIGNED * 2, RescaleSlope=0.5, RescaleIntercept=-1024),
        create_scan(
            np.stack([UNSIGNED, UNSIGNED * 0]),
            SharedFunctionalGroupsSequence=[
                create_dataset(PixelValueTransformationSequence=[create_dataset(**RESCALE_TAGS)])
            ],
        ),
    ],
    ids=["signed", "intercept", "slope", "multi-frame"],
)
def test_ct_pixels_are_independent_of_storage_format(tmp_path, save_and_read, scan):
    image = save_and_read(scan)
    np.testing.assert_allclose(image, CT_PIXELS, atol=1e-6)
    for dtype in (np.int32, np.float32):
        Image.fromarray(HOUNSFIELD.astype(dtype)).save(tmp_path / "a.tif")
        np.testing.assert_array_equal(read_single_image(tmp_path / "a.tif"), image)


def test_mr_pixels_are_independent_of_bit_depth(save_and_read):
    scans = [create_scan(UNSIGNED, bit_depth=bit_depth, Modality="MR") for bit_depth in (12, 16)]
    np.testing.assert_array_equal(*(save_and_read(scan, "no-extension") for scan in scans))


@pytest.mark.parametrize(("photometric", "pixels"), [("MONOCHROME2", UNSIGNED), ("MONOCHROME1", 4095 - UNSIGNED)])
def test_radiograph_is_normalized_by_bit_depth_with_white_bone(save_and_read, photometric, pixels):
    scan = create_scan(pixels, photometric, 12, Modality="DX", RescaleSlope=1, RescaleIntercept=0)
    np.testing.assert_allclose(save_and_read(scan), UNSIGNED / 4095, atol=1e-6)


def test_modality_lut_replaces_slope_and_intercept(save_and_read):
    lut = pydicom.Dataset()
    lut.add_new("LUTDescriptor", "US", [3, 0, 16])
    lut.add_new("LUTData", "US", [0, 13_107, 65_535])
    scan = create_scan(np.array([[0, 1, 2]], np.uint16), ModalityLUTSequence=[lut])
    np.testing.assert_allclose(save_and_read(scan), [[0, 0.2, 1]])


def test_rgb_is_unchanged(save_and_read):
    np.testing.assert_array_equal(save_and_read(create_scan(RGB, "RGB")), RGB)


def test_ybr_is_converted_to_rgb(save_and_read):
    ybr = np.asarray(Image.fromarray(RGB).convert("YCbCr"))
    np.testing.assert_allclose(save_and_read(create_scan(ybr, "YBR_FULL")), RGB, atol=3)


def test_16_bit_rgb_is_normalized_and_downscaled(save_and_read):
    scan = create_scan(np.full((4, 6, 3), [0, 13_107, 65_535], np.uint16), "RGB")
    np.testing.assert_allclose(save_and_read(scan, longest_side=3), np.full((2, 3, 3), [0, 0.2, 1]))


def test_palette_is_converted_to_rgb(save_and_read):
    scan = create_scan(np.array([[0, 1]], np.uint8), "PALETTE COLOR")
    for color, entries in {"Red": [65_535, 0], "Green": [0, 0], "Blue": [0, 65_535]}.items():
        scan.add_new(f"{color}PaletteColorLookupTableDescriptor", "US", [2, 0, 16])
        scan.add_new(f"{color}PaletteColorLookupTableData", "OW", np.array(entries, "<u2").tobytes())
    assert save_and_read(scan).tolist() == [[[1, 0, 0], [0, 0, 1]]]


def test_rle_file_is_decoded(save_and_read):
    scan = create_scan(HOUNSFIELD)
    scan.compress(uid.RLELossless, generate_instance_uid=False)
    np.testing.assert_allclose(save_and_read(scan), CT_PIXELS, atol=1e-6)


def test_deflated_file_is_decoded(save_and_read):
    scan = create_scan(HOUNSFIELD)
    scan.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    np.testing.assert_allclose(save_and_read(scan), CT_PIXELS, atol=1e-6)


def test_jpeg_2000_file_is_decoded(save_and_read):
    frame = io.BytesIO()
    Image.fromarray(UNSIGNED).save(frame, "JPEG2000", no_jp2=True)
    scan = create_encapsulated_scan(uid.JPEG2000Lossless, frame.getvalue())
    np.testing.assert_allclose(save_and_read(scan), CT_PIXELS, atol=1e-6)


@pytest.mark.parametrize("is_implicit", [True, False])
@pytest.mark.parametrize("name", ["legacy.dcm", "IM0001"])
def test_file_without_preamble_is_decoded(tmp_path, name, is_implicit):
    scan = create_scan(HOUNSFIELD)
    del scan.file_meta
    scan.save_as(tmp_path / name, implicit_vr=is_implicit)
    np.testing.assert_allclose(read_single_image(tmp_path), CT_PIXELS, atol=1e-6)


def test_file_with_meta_information_but_no_preamble_is_decoded(tmp_path):
    path = save_scan(tmp_path / "IM0001", create_scan(HOUNSFIELD))
    path.write_bytes(path.read_bytes()[132:])
    np.testing.assert_allclose(read_single_image(tmp_path), CT_PIXELS, atol=1e-6)


@pytest.mark.parametrize(("modality", "slope"), [("PT", 1e-8), ("PT", 7.5), ("MR", 1), ("NM", 1), ("OT", 1e-4)])
def test_image_without_fixed_unit_has_the_pixels_of_a_radiograph(save_and_read, modality, slope):
    scan = create_scan(UNSIGNED, Modality=modality, RescaleSlope=slope, RescaleIntercept=0)
    np.testing.assert_allclose(save_and_read(scan), UNSIGNED / 4095, atol=1e-6)


def test_pet_keeps_the_absolute_scale_for_older_models(save_and_read):
    scan = create_scan(UNSIGNED, Modality="PT", **RESCALE_TAGS)
    np.testing.assert_allclose(save_and_read(scan, dicom_scale="absolute"), CT_PIXELS, atol=1e-6)


def test_models_of_mixed_scales_accept_ct_but_not_pet(save_and_read):
    np.testing.assert_allclose(save_and_read(create_scan(HOUNSFIELD), dicom_scale="mixed"), CT_PIXELS, atol=1e-6)
    with pytest.raises(UserError, match="fit --overwrite"):
        save_and_read(create_scan(UNSIGNED, Modality="PT"), dicom_scale="mixed")


def test_request_image_needs_no_temporary_directory(tmp_path, monkeypatch):
    content = save_scan(tmp_path / "a.dcm", create_scan(np.stack([HOUNSFIELD] * 2))).read_bytes()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    np.testing.assert_allclose(
        read_images([{"image": base64.b64encode(content).decode()}], 512), [CT_PIXELS], atol=1e-6
    )


@pytest.mark.parametrize(
    ("transfer_syntax", "remedy"), [(uid.JPEGLosslessSV1, "pylibjpeg"), (uid.MPEG2MPML, "without compression")]
)
def test_unsupported_compression_is_reported(save_and_read, transfer_syntax, remedy):
    with pytest.raises(UserError, match=f"{transfer_syntax.name[:5]}.*{remedy}"):
        save_and_read(create_encapsulated_scan(transfer_syntax, b"none"))


def test_scanner_export_skips_index_reports_and_masks(tmp_path):
    names = ["ill/1.2.840.7", "ill/SE1/IM0001", "well/a.IMA"]
    for name in names:
        save_scan(tmp_path / name, create_scan(HOUNSFIELD))
    save_scan(tmp_path / "DICOMDIR", create_scan(SOPClassUID=uid.MediaStorageDirectoryStorage))
    save_scan(tmp_path / "ill" / "SR0001", create_scan(SOPClassUID=uid.BasicTextSRStorage))
    save_scan(tmp_path / "ill" / "mask.dcm", create_scan(UNSIGNED, SOPClassUID=uid.SegmentationStorage))
    (tmp_path / "README").write_text("not an image")
    samples = read_samples(tmp_path)
    assert samples.ids == names
    assert samples.y.tolist() == ["ill", "ill", "well"]


def test_file_truncated_at_any_offset_is_reported(tmp_path):
    content = save_scan(tmp_path / "a.dcm", create_scan(HOUNSFIELD)).read_bytes()
    for length in range(0, len(content), 3):
        (tmp_path / "truncated.dcm").write_bytes(content[:length])
        with pytest.raises(UserError, match=r"truncated\.dcm"):
            read_samples(tmp_path)


def test_pixel_limit_is_checked_before_decoding(save_and_read):
    scan = create_scan(HOUNSFIELD)
    scan.Rows = scan.Columns = 60_000
    with pytest.raises(UserError, match="more than 64,000,000 pixels"):
        save_and_read(scan)


def test_inflated_size_is_checked_before_decoding(save_and_read, monkeypatch):
    scan = create_scan(np.zeros((100, 100), np.uint16))
    scan.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    monkeypatch.setattr(limits, "MAX_IMAGE_PIXELS", 1000)
    with pytest.raises(UserError, match="more than 8,000 bytes"):
        save_and_read(scan)


def test_missing_pydicom_error_names_the_extra(tmp_path, monkeypatch):
    save_scan(tmp_path / "IM0001", create_scan(HOUNSFIELD))
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(UserError, match=r"pip install .*\[dicom\]"):
        read_samples(tmp_path)
