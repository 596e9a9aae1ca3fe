"""Reads DICOM images with the optional dependency pydicom, and maps scanner measurements to pixels."""

import re
import struct
import warnings
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np

from flower_base.errors import UserError, import_optional_dependency
from flower_base.files import limits
from flower_base.files.input_files import translate_read_errors

DicomScale = Literal["relative", "absolute", "mixed"]
"""How measurements without a fixed unit become pixels: by the image's range, or by `normalize_measurements`.

Probes must have the scale of the models, which is `absolute` in store formats 1 to 3, and `mixed` if they differ.
"""

DICOM_EXTENSIONS = {".dcm", ".dicom"}

_RELATIVE_MODALITIES = {"MR", "PT", "NM"}  # Their magnitudes depend on the scanner, the dose and the unit.
_QUANTITATIVE_MODALITIES = {"CT", *_RELATIVE_MODALITIES}
_MIN_ABSOLUTE_SLOPE = 0.05  # A smaller rescale slope implies a unit that the absolute scale does not resolve.
_AIR_HOUNSFIELD = -1000
# Without a preamble, a file starts with a tag of group 2 or 8, and then a value representation or a short length.
_FIRST_ELEMENT = re.compile(rb"[\x02\x08]\0.\0([A-Z]{2}|.\0\0\0)|\0\x08\0.[A-Z]{2}", re.DOTALL)
_IMAGE_SOP_CLASS = re.compile("Image|USVolume|ParametricMap")
_DEFLATED_TRANSFER_SYNTAX = "1.2.840.10008.1.2.1.99"
_PREAMBLE_BYTES = 128
_FILE_META_GROUP = 2
_MAX_BYTES_PER_PIXEL = 8
_MALFORMED_FILE_ERRORS = (AttributeError, LookupError, TypeError, RuntimeError, StopIteration, struct.error)

# The knots of a piecewise linear scale. CT Hounsfield units get most of it, and other 16-bit values keep their order.
# Stored models hold pixels on this scale, so it must not change.
_MEASUREMENT_KNOTS = (-32_768, -1024, 3072, 65_535)
_PIXEL_KNOTS = (0.0, 0.05, 0.85, 1.0)


def normalize_measurements(values: np.ndarray) -> np.ndarray:
    """Map scanner measurements to float32 pixels from 0 to 1, on the same scale for every image and node.

    Normalizing each image by its own range would give the same tissue different pixels in different slices.
    """
    _require_finite(values)
    return np.interp(values, _MEASUREMENT_KNOTS, _PIXEL_KNOTS).astype(np.float32)


def merge_dicom_scales(scales: Iterable[DicomScale]) -> DicomScale:
    """Return the scale that all of `scales` have, or `mixed`."""
    distinct_scales = set(scales) or {"relative"}
    return distinct_scales.pop() if len(distinct_scales) == 1 else "mixed"


def has_dicom_signature(prefix: bytes) -> bool:
    """Test whether `prefix`, the first bytes of a file, are those of DICOM, with or without a preamble."""
    return prefix.startswith(b"DICM", _PREAMBLE_BYTES) or bool(_FIRST_ELEMENT.match(prefix))


def contains_image(path: Path) -> bool:
    """Return False for a DICOMDIR, a report or a mask. A damaged file gives True, so that reading reports it."""
    if path.name.upper() == "DICOMDIR":
        return False
    with _use_pydicom(path) as pydicom, path.open("rb") as file:
        header = _read_header(pydicom, file, path)
        sop_class = header.file_meta.get("MediaStorageSOPClassUID") or header.get("SOPClassUID")
        if not (sop_class and len(header)):
            return True
        # A vendor's private SOP class has no keyword.
        return bool(_IMAGE_SOP_CLASS.search(sop_class.keyword)) if sop_class.keyword else "Rows" in header


def read_dicom(file: IO[bytes], path: Path, scale: DicomScale) -> np.ndarray:
    """Read the first frame: as uint8 if it has 8 bits and no physical unit, and otherwise as float32 from 0 to 1.

    `path` names `file` in errors.
    """
    with _use_pydicom(path) as pydicom:
        header = _read_header(pydicom, file, path)
        if not (header.get("Rows") and header.get("Columns")):
            raise ValueError("it holds no image")
        limits.check_limit(path, "pixels", header.Rows * header.Columns, limits.MAX_IMAGE_PIXELS)
        frame = _read_first_frame(pydicom, file, path, header)
        if header.PhotometricInterpretation == "PALETTE COLOR":
            colors = pydicom.pixels.apply_color_lut(frame, header)[..., :3]
            return _normalize_by_bit_depth(colors, 8 * colors.itemsize)
        if frame.ndim == 3:  # pydicom has converted it to RGB.
            return _normalize_by_bit_depth(frame, header.BitsStored)
        image = _normalize_grayscale(pydicom, frame, header, path, scale)
        if header.PhotometricInterpretation == "MONOCHROME1":
            return (255 if image.dtype == np.uint8 else 1) - image
        return image


@contextmanager
def _use_pydicom(path: Path) -> Iterator[Any]:
    """Yield the pydicom module, and convert its errors about `path` into `UserError`."""
    pydicom = import_optional_dependency("pydicom", "dicom")
    pydicom_errors = pydicom.errors.InvalidDicomError, pydicom.errors.BytesLengthException
    with translate_read_errors(path, "a DICOM image"), warnings.catch_warnings():
        # Few scanners conform to the standard, and a warning may quote patient data.
        warnings.filterwarnings("ignore", module="pydicom")
        try:
            yield pydicom
        except _MALFORMED_FILE_ERRORS + pydicom_errors as error:
            raise ValueError(error) from error


def _read_header(pydicom: Any, file: IO[bytes], path: Path) -> Any:
    """Read all elements but the pixel data, and rewind `file`."""
    pydicom.filereader.read_preamble(file, force=True)
    file_meta = pydicom.filereader.read_dataset(
        file, is_implicit_VR=False, is_little_endian=True, stop_when=lambda tag, *_: tag.group != _FILE_META_GROUP
    )
    if file_meta.get("TransferSyntaxUID") == _DEFLATED_TRANSFER_SYNTAX:
        _check_inflated_size(file, path)
    file.seek(0)
    header = pydicom.dcmread(file, stop_before_pixels=True, force=True)
    file.seek(0)
    return header


def _check_inflated_size(file: IO[bytes], path: Path) -> None:
    """Check the size in advance, because pydicom inflates an entire file before it reads the image dimensions."""
    decompressor = zlib.decompressobj(-zlib.MAX_WBITS)
    size = 0
    for chunk in iter(lambda: file.read(2**14), b""):
        size += len(decompressor.decompress(chunk))
        limits.check_limit(path, "bytes", size, _MAX_BYTES_PER_PIXEL * limits.MAX_IMAGE_PIXELS)


def _read_first_frame(pydicom: Any, file: IO[bytes], path: Path, header: Any) -> np.ndarray:
    syntax = header.file_meta.get("TransferSyntaxUID")
    # Given a file, pydicom reads only one frame, but it validates the file more strictly.
    is_seekable = bool(syntax) and syntax != _DEFLATED_TRANSFER_SYNTAX
    source: Any = file
    if not is_seekable or int(header.get("NumberOfFrames") or 1) <= 1:
        source = pydicom.dcmread(file, force=True)
    if not syntax:  # A legacy file has no file meta information, and pydicom has inferred its encoding.
        is_implicit, is_little_endian = header.original_encoding
        explicit_syntax = pydicom.uid.ExplicitVRLittleEndian if is_little_endian else pydicom.uid.ExplicitVRBigEndian
        syntax = pydicom.uid.ImplicitVRLittleEndian if is_implicit else explicit_syntax
        source.file_meta.TransferSyntaxUID = syntax
    try:
        return pydicom.pixels.pixel_array(source, index=0)
    except NotImplementedError:
        raise UserError(
            f"{path} is encoded as {syntax.name}, which pydicom cannot decode. Export it without compression."
        ) from None
    except RuntimeError as error:
        raise UserError(
            f"{path} is compressed as {syntax.name}, and no installed plug-in of pydicom can decode it. "
            'Run pip install "pylibjpeg[all]", or export it without compression.'
        ) from error


def _normalize_grayscale(pydicom: Any, frame: np.ndarray, header: Any, path: Path, scale: DicomScale) -> np.ndarray:
    transform = _get_value_transform(header)
    slope = transform.get("RescaleSlope") or 1
    intercept = transform.get("RescaleIntercept") or 0
    if transform.get("ModalityLUTSequence"):
        bit_depth = transform.ModalityLUTSequence[0].LUTDescriptor[2]
        return _normalize_by_bit_depth(pydicom.pixels.apply_modality_lut(frame, transform), bit_depth)
    modality = header.get("Modality")
    if (slope, intercept) == (1, 0) and frame.dtype.kind == "u" and modality not in _QUANTITATIVE_MODALITIES:
        return _normalize_by_bit_depth(frame, header.BitsStored)
    values = frame * float(slope) + float(intercept)
    has_fine_unit = abs(slope) < _MIN_ABSOLUTE_SLOPE or frame.dtype.kind == "f"
    is_hounsfield = modality == "CT" and (intercept <= _AIR_HOUNSFIELD or frame.dtype.kind == "f")
    if scale == "absolute" or is_hounsfield or not (has_fine_unit or modality in _RELATIVE_MODALITIES):
        return normalize_measurements(values)
    if scale == "mixed":
        raise UserError(
            f"{path} has no fixed unit, and the nodes' models scale such images differently, since only some were "
            "fitted by an earlier release. Fit those again, with `flower-onoc fit --overwrite`."
        )
    return _normalize_by_range(values)


def _normalize_by_range(values: np.ndarray) -> np.ndarray:
    """Return a float32 image in which the lowest of `values` is black, and the highest is white."""
    _require_finite(values)
    return ((values - values.min()) / (np.ptp(values) or 1)).astype(np.float32)


def _require_finite(values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise ValueError("some of its pixels are NaN or infinite, and must be filled in")


def _get_value_transform(header: Any) -> Any:
    """Return the dataset with the rescale slope and intercept, which a multi-frame file has in a functional group."""
    for keyword in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for group in header.get(keyword, [])[:1]:
            if transforms := group.get("PixelValueTransformationSequence"):
                return transforms[0]
    return header


def _normalize_by_bit_depth(frame: np.ndarray, bit_depth: int) -> np.ndarray:
    """Return an image in which white is the largest value that `bit_depth` bits can hold."""
    if bit_depth == 8:
        return frame.astype(np.uint8)
    return np.clip(frame.astype(np.float32) / (2**bit_depth - 1), 0, 1)
