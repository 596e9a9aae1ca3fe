"""Identifies the format of an image file by its extension or its first bytes, including the unsupported formats."""

import re
from pathlib import Path
from typing import Literal

from flower_base.files.dicom import DICOM_EXTENSIONS, has_dicom_signature
from flower_base.files.input_files import get_format_extension, translate_read_errors

SUPPORTED_FORMATS = "PNG, JPEG, TIFF, BMP, GIF, WebP, Netpbm or DICOM"
PREFIX_BYTES = 348  # Includes the magic number of NIfTI-1, which has the largest offset.

_PILLOW_EXTENSIONS = {
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".tif", ".tiff", ".bmp", ".gif", ".webp"),
    *(".pbm", ".pgm", ".ppm", ".pnm"),
}
_PILLOW_SIGNATURE = re.compile(rb"\x89PNG|\xff\xd8\xff|II\*\0|MM\0\*|GIF8[79]a|RIFF....WEBP|BM....\0{4}", re.DOTALL)
_EXTENSIONS_BY_UNSUPPORTED_FORMAT = {
    "NIfTI": ".nii",
    "Analyze, NIfTI or Radiance": ".hdr .img",
    "NRRD": ".nrrd .nhdr",
    "MetaImage": ".mha .mhd",
    "MINC": ".mnc",
    "FreeSurfer MGH": ".mgh .mgz",
    "Philips PAR/REC": ".par .rec",
    "AFNI": ".brik",
    "GIPL": ".gipl",
    "MRC": ".mrc",
    "FITS": ".fits .fit .fts",
    "whole-slide imaging": ".svs .ndpi .mrxs .scn .bif .vsi .isyntax",
    "proprietary microscopy": ".czi .nd2 .lif .lsm .oib .ims .dm3 .dm4",
    "camera raw": ".raw .dng .cr2 .cr3 .nef .arw .orf .raf .rw2",
    "HEIC": ".heic .heif .hif",
    "AVIF": ".avif",
    "JPEG 2000": ".jp2 .j2k .j2c .jpf .jpx",
    "JPEG XL": ".jxl",
    "JPEG XR": ".jxr .wdp",
    "JPEG-LS": ".jls",
    "OpenEXR": ".exr",
    "Photoshop": ".psd",
    "TGA": ".tga",
    "PCX": ".pcx",
    "QOI": ".qoi",
    "DDS": ".dds",
    "SVG": ".svg",
    "EPS": ".eps",
}
_UNSUPPORTED_FORMAT_BY_EXTENSION = {
    extension: name
    for name, extensions in _EXTENSIONS_BY_UNSUPPORTED_FORMAT.items()
    for extension in extensions.split()
}
# For content without a file name, such as that of an HTTP request: the offset, the magic number and the format.
_UNSUPPORTED_SIGNATURES = (
    (344, b"n+1\0", "NIfTI"),
    (4, b"n+2\0", "NIfTI"),
    (0, b"NRRD000", "NRRD"),
    (4, b"ftyphei", "HEIC"),
    (4, b"ftypavif", "AVIF"),
    (4, b"jP  \r\n", "JPEG 2000"),
)


def read_prefix(path: Path) -> bytes:
    """Return the first `PREFIX_BYTES` of `path`, or nothing if its extension suffices or it is no regular file."""
    if path.suffix.lower() in _PILLOW_EXTENSIONS or not path.is_file():  # Reading from a pipe would consume its data.
        return b""
    with translate_read_errors(path, "a file"), path.open("rb") as file:
        return file.read(PREFIX_BYTES)


def detect_decoder(path: Path, prefix: bytes) -> Literal["pillow", "pydicom"] | None:
    """Select the decoder by extension, or else by `prefix`, since scanners write names such as `IM0001`."""
    extension = path.suffix.lower()
    if extension in _PILLOW_EXTENSIONS:
        return "pillow"
    if extension in DICOM_EXTENSIONS or has_dicom_signature(prefix):
        return "pydicom"
    return "pillow" if _PILLOW_SIGNATURE.match(prefix) else None


def get_unsupported_format(path: Path, prefix: bytes) -> str | None:
    """Return the name of the format, if `path` and its `prefix` are those of an image that cannot be decoded."""
    if detect_decoder(path, prefix) == "pydicom":  # Some scanners give DICOM files the extension `.img`.
        return None
    extension = get_format_extension(path)
    if path.suffix.lower() == ".gz" and extension in _PILLOW_EXTENSIONS | DICOM_EXTENSIONS:
        return "gzip"
    names = (name for offset, magic, name in _UNSUPPORTED_SIGNATURES if prefix.startswith(magic, offset))
    return _UNSUPPORTED_FORMAT_BY_EXTENSION.get(extension) or next(names, None)
