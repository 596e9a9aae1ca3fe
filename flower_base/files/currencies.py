"""Recognizes the signs, codes and names of currencies."""

import unicodedata
from functools import lru_cache

_MAX_LENGTH = 8
_EXTRA_NAMES = ("元", "圆", "圓", "人民币", "RMB", "S/", "Rs")  # price-parser lacks these.


@lru_cache(maxsize=1024)
def is_currency(text: str) -> bool:
    """Test whether `text` is a currency, such as `€`, `R$`, `USD`, `円` or `руб.`."""
    if len(text) == 1 and unicodedata.category(text) == "Sc":
        return True
    if not text or len(text) > _MAX_LENGTH or (len(text) == 1 and text.isascii()):
        return False
    from price_parser import Price

    name = text.rstrip(".")
    return name in _EXTRA_NAMES or Price.fromstring(f"1 {text}").currency in (text, name)
