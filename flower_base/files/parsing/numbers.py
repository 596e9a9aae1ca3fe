"""Parses strings as numbers, once for each decimal mark. `type_inference` chooses between the results."""

import re
from collections import Counter

import numpy as np
import pandas as pd

from flower_base.files.currencies import is_currency

_AFFIX = re.compile(r"(?![eE][-+]?\d)[^\d\s().,+'’-]+(?:(?<=[^\W\d])\.)?")  # Such as $, kg or Rs.
_CURRENCY_SIGN = re.compile("[€$£¥₹]")
_NON_LATIN_LETTER = "[\u0400-\u052f\u3040-\u9fff\uac00-\ud7a3]"  # Cyrillic and CJK units need no space, as in 3件.
_UNIT_SUFFIX = rf"(?:\s?(?:%|°[CF]?|[kcm]?[gml]|lbs?|ms|{_NON_LATIN_LETTER}+\.?)|\s\pL+(?:/\pL+)?[23]?)$"
_MAX_UNIT_LENGTH = 30
_SAMPLE_SIZE = 200


def parse_numbers(values: pd.Series) -> tuple[dict[str, np.ndarray], str]:
    """Return `values` as floats for each decimal mark, with NaN where invalid, and their common unit.

    Thousands separators, and negative numbers in parentheses or with a trailing minus sign, are accepted.
    """
    if not values.str.isascii().all():
        values = values.str.normalize("NFKC").str.replace("[−–]", "-", regex=True)
    if not values.str.contains("[0-9]").any():
        return dict.fromkeys(".,", np.full(len(values), np.nan)), ""
    values, currency = _strip_currency(values)
    values, unit = _strip_unit(values)
    values = values.str.replace(r"^\((.*)\)$", r"-\1", regex=True)
    values = values.str.replace(r"^(.*\d)-$", r"-\1", regex=True)
    values = values.str.replace(r"([.,])--?$", r"\1", regex=True)  # 12,- is a whole amount.
    numbers_by_mark = {".": _parse_floats(values, ".", ","), ",": _parse_floats(values, ",", ".")}
    return numbers_by_mark, f"{currency} {unit}".strip()


def are_prefixed_codes(values: pd.Series) -> bool:
    """Test whether `values` are codes such as PEN001 or CAD1042, although their letters may spell a currency."""
    if values.empty or not values.str.fullmatch("[A-Za-z]+ ?[0-9]+").all():
        return False
    has_fixed_width = values.str.len().nunique() == 1 and not values.str.contains(" ").any()
    return bool(has_fixed_width or values.str.contains(r"\D0\d").any())


def _strip_currency(values: pd.Series) -> tuple[pd.Series, str]:
    """Strip the most common currency. A cell in any other currency remains invalid."""
    has_affix = values.str.contains("[^-+().,'’%0-9 ]")
    matches = filter(None, map(_AFFIX.search, values[has_affix][:_SAMPLE_SIZE]))
    affix, _ = max(Counter(match[0] for match in matches).items(), key=lambda item: item[1], default=("", 0))
    if is_currency(affix):
        currency = name = affix
    elif sign := _CURRENCY_SIGN.search(affix):  # The k of k€ is a unit. Stored schemas name both by that letter.
        currency, name = sign[0], affix[0]
    else:
        return values, ""
    if currency.rstrip(".").isalpha() and has_affix.mean() < 0.5:  # Like DM1046 among 1044 and 1045.
        return values, ""
    pattern = f" ?{re.escape(currency)} ?"
    is_between_digits = values.str.contains(f"[0-9]{pattern}[0-9]")
    return values.where(is_between_digits, values.str.replace(pattern, "", regex=True)), name


def _strip_unit(values: pd.Series) -> tuple[pd.Series, str]:
    """Strip a unit if all `values` share it: 5 kg and 500 g are not comparable without theirs."""
    units = values.str.replace(r"^[-+().,'’\d\s]*(?:[eE][-+]?\d+)?", "", regex=True)
    if units.nunique() > 1 or not 0 < len(units.iloc[0]) <= _MAX_UNIT_LENGTH:
        return values, ""
    stripped = values.str.replace(_UNIT_SUFFIX, "", regex=True)
    return (stripped, units.iloc[0]) if (stripped != values).all() else (values, "")


def _parse_floats(values: pd.Series, decimal_mark: str, thousands_separator: str) -> np.ndarray:
    separator = f"[{thousands_separator} '’]"
    integer = rf"(?:\d+|[1-9]\d{{0,2}}(?:{separator}\d{{2,3}})*{separator}\d{{3}})"
    number = rf"[-+]?(?:{integer}(?:[{decimal_mark}]\d*)?|[{decimal_mark}]\d+)(?:[eE][-+]?\d+)?"
    valid = values.where(values.str.fullmatch(number))
    return np.asarray(valid.str.replace(separator, "", regex=True).str.replace(decimal_mark, ".").astype("float64"))
