"""Converts the bytes of a text file to UTF-8."""

import codecs
import io
from itertools import filterfalse, islice
from pathlib import Path

import chardet

from flower_base.errors import UserError

# Unrestricted detection misidentifies the encoding of short files.
_ENCODING_NAMES = {
    "utf-8": "UTF-8",
    "utf-8-sig": "UTF-8",
    "utf-16": "UTF-16",
    "cp1250": "Windows-1250",
    "cp1251": "Windows-1251",
    "cp1252": "Windows-1252",
    "gb18030": "GB18030",
    "big5hkscs": "Big5",
    "cp932": "Shift_JIS",
    "cp949": "EUC-KR",
}
# Windows-1252 wins near ties, as between Peña and Peńa, and where there is no evidence, as in £5.
_WESTERN_WEIGHT = 1.3
_WESTERN_BIAS = 0.005
_MAX_SAMPLE_LINES = 5000
_ASCII_BYTES = bytes(range(128))


def convert_to_utf8(path: Path, content: bytes, encoding: str | None) -> tuple[bytes, str]:
    """Return `content` in UTF-8, and the name of its encoding, which is detected if `encoding` is None."""
    if content.startswith(codecs.BOM_UTF8):  # A command's one `encoding` also applies to files that we wrote.
        encoding = "utf-8"
    encoding = encoding or _detect_encoding(content)
    name = _ENCODING_NAMES.get(encoding, encoding)
    try:
        text = content.decode(encoding)
    except LookupError:
        raise UserError(f"{encoding!r} is not a text encoding. Specify one such as utf-8, gbk or cp1252.") from None
    except UnicodeDecodeError as error:
        row_number = content.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{path}, row {row_number} is not text in {name}. Specify the encoding with --encoding (encoding= in "
            "Python), or save the file as UTF-8 (in Excel: CSV UTF-8)."
        ) from None
    return content if name == "UTF-8" else text.encode(), name


def _detect_encoding(content: bytes) -> str:
    """Detect from one line for each distinct non-ASCII text: a table is mostly digits and repeated values."""
    lines = islice(filterfalse(bytes.isascii, io.BytesIO(content)), _MAX_SAMPLE_LINES)
    sample = b"".join({line.translate(None, _ASCII_BYTES): line for line in lines}.values())
    results = chardet.detect_all(sample, ignore_threshold=True, include_encodings=_ENCODING_NAMES, compat_names=False)
    confidences = {result["encoding"] or "utf-8": result["confidence"] for result in results}
    confidences["cp1252"] = confidences.get("cp1252", 0) * _WESTERN_WEIGHT + _WESTERN_BIAS
    return max(confidences, key=confidences.__getitem__)
