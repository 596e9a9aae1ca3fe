"""How ids are compared between parties, and the tests for ids that are spelled otherwise than in training."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

# In other ids, such as those in base 62, the letter case may be all that distinguishes two of them.
_CASE_INSENSITIVE_ID = re.compile(
    r"[^\s@]+@[^\s@]+\.[^\s@]+|\{?[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\}?|[0-9a-f]{32,}", re.IGNORECASE
)
_MIN_DIGEST_LENGTH = 32
_ID_COLUMN_SEPARATOR = re.compile(r"(?<!\\)\|")  # As `join_ids` writes it.
_DIGITS = re.compile(r"\d+")
_MIN_SPELLING_FRACTION = 0.02
_MIN_SPELLING_COUNT = 5


def normalize_id(id_: str) -> str:
    """Return the form in which `id_` is matched: lower case for an e-mail address, a UUID or a hexadecimal digest."""
    if (len(id_) < _MIN_DIGEST_LENGTH and "@" not in id_) or id_ == id_.lower():  # A fast path.
        return id_
    return "|".join(part.lower() if _CASE_INSENSITIVE_ID.fullmatch(part) else part for part in split_id(id_))


def normalize_ids(ids: Iterable[str]) -> list[str]:
    """Apply `normalize_id` to each of `ids`."""
    return list(map(normalize_id, ids))


class IdIndex:
    """Finds the rows of an id in `rows_by_id`: by its exact spelling, or else by its normalized one."""

    def __init__(self, rows_by_id: dict[str, list[int]]) -> None:
        self.rows_by_id = rows_by_id
        self._spellings = {normalized: id_ for id_ in rows_by_id if (normalized := normalize_id(id_)) != id_}

    def get_rows(self, id_: str) -> list[int]:
        """Return the row indices of `id_`, which are none if it is absent."""
        if id_ in self.rows_by_id:
            return self.rows_by_id[id_]
        normalized = normalize_id(id_)
        return self.rows_by_id.get(self._spellings.get(normalized, normalized), [])


def split_id(id_: str) -> list[str]:
    """Return the part of `id_` that came from each id column."""
    return _ID_COLUMN_SEPARATOR.split(id_) if "|" in id_ else [id_]


def find_case_variants(ids: Sequence[str]) -> list[str]:
    """Return common patterns of `ids` that differ only in letter case, such as `C#` and `c#`. `#` stands for digits."""
    counts = Counter(_DIGITS.sub("#", id_) for id_ in normalize_ids(ids))
    min_count = max(_MIN_SPELLING_COUNT, _MIN_SPELLING_FRACTION * len(ids))
    patterns = sorted(pattern for pattern, count in counts.items() if count >= min_count)
    variant_counts = Counter(pattern.lower() for pattern in patterns)
    return [pattern for pattern in patterns if variant_counts[pattern.lower()] > 1]


def measure_padded_widths(ids: Sequence[str]) -> dict[int, int]:
    """Return, by the index of each id column that has numbers with leading zeros, the fewest digits of its numbers."""
    numbers = _collect_numbers(ids)
    return {index: min(map(len, column)) for index, column in numbers.items() if any(map(_has_leading_zero, column))}


def find_unpadded_id(ids: Sequence[str], padded_widths: dict[int, int]) -> str | None:
    """Return a number among `ids` that has lost leading zeros, given `measure_padded_widths` of the training ids."""
    numbers = _collect_numbers(ids) if padded_widths else {}
    for index, width in padded_widths.items():
        column = numbers.get(index, [])
        unpadded = [number for number in column if is_unpadded(number, width)]
        # A few short ids are plausible, as long as others still have their zeros.
        is_common = len(unpadded) >= _MIN_SPELLING_FRACTION * len(column)
        if unpadded and (is_common or not any(map(_has_leading_zero, column))):
            return unpadded[0]
    return None


def is_unpadded(id_part: str, width: int) -> bool:
    """Test whether `id_part` is a number without leading zeros that has fewer than `width` digits."""
    return id_part.isdecimal() and len(id_part) < width and not _has_leading_zero(id_part)


def _collect_numbers(ids: Sequence[str]) -> dict[int, list[str]]:
    numbers: dict[int, list[str]] = {}
    for id_ in ids:
        for index, part in enumerate(split_id(id_)):
            if part.isdecimal():
                numbers.setdefault(index, []).append(part)
    return numbers


def _has_leading_zero(number: str) -> bool:
    return len(number) > 1 and number[0] == "0"
