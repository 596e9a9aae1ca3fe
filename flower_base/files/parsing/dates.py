"""Parses strings as dates, once for each order of day and month. `type_inference` chooses among the results.

Each distinct date and each distinct time of day is parsed once, by pandas.
"""

from collections.abc import Iterable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from flower_base.files.parsing.date_words import ENGLISH_MONTHS, translate_dates

_YEAR = r"(?:19|20)\d\d"  # Where the rest of a date is weak evidence, other years are more likely to be codes.
_MONTH = f"(?:{'|'.join(ENGLISH_MONTHS)})"
_ISO_DATE = r"\d{4}[-/.]\d\d?[-/.]\d\d?(?:[ T]\d\d?:\d\d.*)?|\d{4}-\d\d|" + _YEAR + r"\d{4}(?:T\d{6}Z?)?"
_POSSIBLE_DATE = rf"\d\d?[-/. ]?(?:\d\d?|[^ -@]{{3,}}\.?)[-/. ]\d\d|\d\d[A-Za-z]{{3}}\d\d|\d[a-z]*,? \d\d|{_YEAR}"
_MAX_LENGTH = 70
_DATE_AND_TIME = r"^(?P<date>.*?)(?:[ T,:_]+(?P<time>\d\d?:\d\d.*?)(?P<year> \d{4})?)?$"
_TIME_FORMATS = ("ISO8601", "%Y-%m-%d %I:%M:%S %p", "%Y-%m-%d %I:%M %p", "mixed")
_EPOCH = "1970-01-01"

# Each pair is a pattern and its replacement.
_CJK_TIME_REWRITES = (
    (r"(\d\d?) ?[时時시点點] ?(\d\d?) ?[分분] ?(\d\d?) ?[秒초]", r"\1:0\2:0\3"),
    (r"(\d\d?) ?[时時시点點] ?(\d\d?) ?[分분]", r"\1:0\2:00"),
    (r":0(\d\d)", r":\1"),
    (r"(?:上午|午前|오전) ?([\d:]+)", r" \1 AM"),
    (r"(?:下午|午後|오후) ?([\d:]+)", r" \1 PM"),
    (r"([日일])(\d)", r"\1 \2"),
)
_DOTTED_TIME_REWRITE = (r"(\d\d \d\d?)\.(\d\d)\.(\d\d\b)", r"\1:\2:\3")  # As Oracle writes times.
_NUMERIC_DATE_REWRITES = (
    (r"^(\d{4})(?:[-/]|\. ?)(\d\d?)(?:[-/]|\. ?)(\d\d?)\.?$", r"\1 \2 \3"),
    (r"^(\d\d?)\. ?(\d\d?)\. ?(\d{4})\.?(?: ?\pL\.?)?$", r"\3 \2 \1"),  # No locale writes month.day.year.
    (rf"^({_YEAR})[-/.](\d\d)$", r"\1 \2"),
    (rf"^(\d\d)[-/.]({_YEAR})$", r"\2 \1"),
    (r"^(\d\d?)[-/](\d\d?)[-/](\d\d|\d{4})$", r"\1/\2/\3"),
)
# Each pair is a pattern and the format with which pandas parses its matches.
_UNAMBIGUOUS_FORMATS = (
    (r"\d{4} \d\d? \d\d?", "%Y %m %d"),
    (rf"{_YEAR} \d\d?", "%Y %m"),
    (r"\d\d\.\d\d\.\d\d", "%d.%m.%y"),
    (rf"\d{{4}} {_MONTH} \d\d?", "%Y %b %d"),
    (rf"(?:\d\d? {_MONTH}|{_MONTH} \d\d?) (?:\d\d|\d{{4}})|{_MONTH} {_YEAR}|{_YEAR} {_MONTH}", "mixed"),
)


def parse_dates(values: pd.Series) -> tuple[dict[str, np.ndarray], None]:
    """Return `values` as dates for each date order, with NaT where invalid, and None, since dates have no unit."""
    if not values.str.contains("[0-9]{2}").any():
        return dict.fromkeys(["day", "month"], np.full(len(values), np.datetime64("NaT", "us"))), None
    iso_dates = _parse_formats(values, [(_ISO_DATE, "ISO8601")])
    dates_by_order = {"day": iso_dates, "month": iso_dates.copy()}
    is_pending = np.isnat(iso_dates) & (values.str.len() <= _MAX_LENGTH).to_numpy()
    is_pending[is_pending] = pc.match_substring_regex(pa.array(values[is_pending]), _POSSIBLE_DATE)
    if not is_pending.any():
        return dates_by_order, None
    date_texts, time_texts = _split_date_and_time(values[is_pending])
    date_indices, distinct_dates = pd.factorize(date_texts)
    times = _parse_times(time_texts)
    # Loading every language is too slow for a text column in which only a few cells contain a year.
    for order, days in _parse_days(pd.Series(distinct_dates), is_multilingual=is_pending.mean() > 0.5).items():
        dates_by_order[order][is_pending] = days[date_indices] + times
    if values.str.fullmatch(r"\d\d-\d\d-\d\d").any():
        dates_by_order["year"] = _parse_formats(values, [(".*", "%y-%m-%d")])
    return dates_by_order, None


def _split_date_and_time(values: pd.Series) -> tuple[pd.Series, pd.Series]:
    if not values.str.isascii().all():
        values = _rewrite(values.str.normalize("NFKC"), _CJK_TIME_REWRITES)
    parts = pc.extract_regex(pa.array(_rewrite(values, [_DOTTED_TIME_REWRITE])), f"(?s){_DATE_AND_TIME}")
    date, time, year = (pd.Series(pc.struct_field(parts, name), dtype="str") for name in ("date", "time", "year"))
    return date + year, time


def _parse_times(texts: pd.Series) -> np.ndarray:
    """Return the time from midnight in UTC for each of `texts`. An empty text is midnight."""
    indices, distinct_texts = pd.factorize(texts.replace("", "00:00"))
    times = _parse_formats(f"{_EPOCH} " + pd.Series(distinct_texts), [(".*", name) for name in _TIME_FORMATS])
    return np.asarray(times - np.datetime64(_EPOCH))[indices]


def _parse_days(texts: pd.Series, *, is_multilingual: bool) -> dict[str, np.ndarray]:
    """Parse dates that have no time of day, with the day first and with the month first."""
    # Digits that only spaces separate, or letters joined to a year, are codes.
    texts = _rewrite(texts.mask(texts.str.fullmatch(r"[\d ]+|\pL+\d+|\d+[A-Za-z]+"), ""), _NUMERIC_DATE_REWRITES)
    has_words = texts.str.contains(r"\pL")
    if has_words.any():
        texts[has_words] = translate_dates(texts[has_words].tolist(), is_multilingual=is_multilingual)
        texts = texts.str.replace(rf"^Mar (\d\d? {_MONTH} \d{{4}})$", r"\1", regex=True)  # Tuesday in French.
        texts = texts.str.replace(r"^(\d\d?) (\d\d?) (\d{4})$", r"\1/\2/\3", regex=True)
    days_by_order = {}
    for order, day_month in (("day", "%d/%m"), ("month", "%m/%d")):
        formats = [(r"\d+/\d+/\d\d", f"{day_month}/%y"), (r"\d+/\d+/\d{4}", f"{day_month}/%Y")]
        days_by_order[order] = _parse_formats(texts, formats)
    days = _parse_formats(texts, _UNAMBIGUOUS_FORMATS)
    return {order: np.where(np.isnat(days), ordered_days, days) for order, ordered_days in days_by_order.items()}


def _rewrite(texts: pd.Series, rewrites: Iterable[tuple[str, str]]) -> pd.Series:
    cells = pa.array(texts)  # For non-ASCII text, pandas would use `re`, which is ten times slower.
    for pattern, replacement in rewrites:
        cells = pc.replace_substring_regex(cells, pattern, replacement)
    return pd.Series(cells, dtype="str")


def _parse_formats(texts: pd.Series, formats: Iterable[tuple[str, str]]) -> np.ndarray:
    """Parse each text with the first of `formats` that fits. A format applies only to the matches of its pattern."""
    dates = np.full(len(texts), np.datetime64("NaT", "us"))
    for pattern, date_format in formats:
        is_pending = np.isnat(dates)
        is_pending[is_pending] = pc.match_substring_regex(pa.array(texts[is_pending]), f"^(?:{pattern})$")
        if is_pending.any():
            parsed = pd.to_datetime(texts[is_pending], format=date_format, errors="coerce", utc=True)
            dates[is_pending] = parsed.dt.tz_localize(None)
    return dates
