"""Recognizes missing values and sparse formats among strings, and merges the spellings of a text."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from flower_base.errors import UserError
from flower_base.files.missing_values import MISSING_TOKENS

# These are missing values among numbers or dates, but ordinary categories in text.
_NUMERIC_MISSING_TOKEN = r"(?i)[-–—.]+|none|nil|nat|n\.a\.?|unknown|missing|0000-00-00.*|#[a-z/0]+[!?]"

# Letter case is significant in words of one or two letters, such as unit symbols, except in these.
_CASE_INSENSITIVE_SHORT_WORDS = ["y", "n", "no", "t", "f", "m"]

_SPARSE_PAIR = r"[^\s:;]+:[-+]?\.?\d[\d.eE+-]*"
_SPARSE_FORMATS = {
    "svmlight (LIBSVM)": re.compile(r"[-+]?[\d.,]+( qid:\d+)? +\d+:[-+]?\.?\d[\d.eE+-]*(\s|$)"),
    "tag:value": re.compile(rf"(?!\d\d?:\d\d\b){_SPARSE_PAIR}[; ]{_SPARSE_PAIR}([;\s]|$)"),
}


def get_non_missing_mask(values: pd.Series) -> np.ndarray:
    """Return which `values` would not be missing values in a column of numbers or dates."""
    return np.asarray(~(values.str.lower().isin(MISSING_TOKENS) | values.str.fullmatch(_NUMERIC_MISSING_TOKEN)))


def normalize_text(values: pd.Series, counts: ArrayLike | None = None) -> pd.Series:
    """Normalize `values`. Given the `counts` of distinct ones, replace each with its most frequent spelling variant."""
    texts = values.str.normalize("NFC").str.replace(r"[\s\pZ]+", " ", regex=True)
    texts = texts.str.replace("[‘’]", "'", regex=True).str.replace("[“”]", '"', regex=True)
    lowercase = texts.str.lower()
    texts = texts.mask(lowercase.isin(["true", "false"]), lowercase)
    keys = lowercase.str.normalize("NFKC").str.rstrip(".")
    keys = keys.where((keys.str.len() > 2) | keys.isin(_CASE_INSENSITIVE_SHORT_WORDS), texts)
    if counts is not None and not keys.is_unique:
        variants = pd.DataFrame({"text": texts, "count": counts}).sort_values(["count", "text"], ascending=False)
        texts = variants.groupby(keys)["text"].transform("first").sort_index()
    return texts.mask(lowercase.isin(MISSING_TOKENS))


def is_normalized_text(text: str) -> bool:
    """Test whether `normalize_text` would change at most the letter case of `text`."""
    return (
        text.isprintable()
        and text == " ".join(text.split()).rstrip(".")
        and unicodedata.is_normalized("NFKC", text)
        and not set(text) & set("‘’“”")
        and text.lower() not in MISSING_TOKENS
    )


def check_not_sparse(texts: Sequence[str], source: str, *, remedy: str = "") -> None:
    """Raise a `UserError` about `source` if most `texts` are in a sparse format, which would pass for plain text."""
    for format_name, pattern in _SPARSE_FORMATS.items():
        if sum(bool(pattern.match(text[:200])) for text in texts) > len(texts) / 2:
            raise UserError(
                f"{source} is in the sparse {format_name} format, which is not supported. Save it as a table with a "
                f"header and a column for each feature. {remedy}".rstrip()
            )
