"""Translates the words in dates to English, with the locale data of Babel (Unicode CLDR)."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import product

ENGLISH_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")

# No abbreviation names different months in two of these languages, except in the last, where `mar` is November.
_LANGUAGES = "en zh ja ko de fr es pt it nl ru uk pl cs sk hu ro bg el tr sv da nb ca id ms vi hi ar he fi"
_EXTRA_WORDS = {
    "en": dict.fromkeys(["st", "nd", "rd", "th", "of", "at"], ""),
    "zh": {"号": ""},
    "de": {"mrz": "Mar"},
    "fr": {"er": ""},
    "ru": {"года": ""},
    "pl": {"r": ""},
}
_TOKEN = re.compile(r"[0-9]+|日|[^0-9日\s.,/()'’_-]+")
_MIN_ABBREVIATION_LENGTH = 3


def translate_dates(texts: Sequence[str], *, is_multilingual: bool) -> list[str]:
    """Return the numbers and English month of each text, such as `3 Mar 2020`, or "" if it has an unknown word.

    All `texts` are in one language: English or, if `is_multilingual`, the one that has most of their words.
    """
    token_lists = [_TOKEN.findall(text.lower()) for text in texts]
    words = {token for tokens in token_lists for token in tokens if not token.isdigit()}
    translations: dict[str, str] = {}
    for language in _LANGUAGES.split()[: None if is_multilingual else 1]:
        if len(translations) == len(words):
            break
        vocabulary = _load_vocabulary(language)
        translations = max(translations, {word: vocabulary[word] for word in words & vocabulary.keys()}, key=len)
    unknown_words = words - translations.keys()
    return [
        " ".join(filter(None, (translations.get(token, token) for token in tokens)))
        if unknown_words.isdisjoint(tokens)
        else ""
        for tokens in token_lists
    ]


@cache
def _load_vocabulary(language: str) -> dict[str, str]:
    """Map month names and their abbreviations to English, and weekdays and words such as `de` or `年` to ""."""
    from babel import Locale

    locale = Locale(language)
    contexts = list(product(("format", "stand-alone"), ("wide", "abbreviated")))
    texts = [name for context, width in contexts for name in locale.days[context][width].values()]
    patterns = map(str, [*locale.date_formats.values(), *locale.datetime_formats.values()])
    texts += [re.sub(r"'([^']*)'|[A-Za-z{}\d]", r" \1 ", pattern) for pattern in patterns]
    months_by_word: dict[str, set[str]] = {}
    for context, width in contexts:
        for number, name in locale.months[context][width].items():
            texts.append(name)
            for abbreviation in _iter_abbreviations(name):
                months_by_word.setdefault(abbreviation, set()).add(ENGLISH_MONTHS[number - 1])
    ignored_words = dict.fromkeys(_TOKEN.findall(" ".join(texts).lower()), "")
    months = {word: month for word, (month, *other_months) in months_by_word.items() if not other_months}
    return ignored_words | months | _EXTRA_WORDS.get(language, {})


def _iter_abbreviations(month_name: str) -> Iterator[str]:
    word = max(_TOKEN.findall(month_name.lower()), key=len)
    return (word[:length] for length in range(_MIN_ABBREVIATION_LENGTH, len(word) + 1))
