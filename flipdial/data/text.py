"""Sentences to words, as FlipDial's appendix E describes."""

import re
import unicodedata
from functools import lru_cache

APOSTROPHES = re.compile("['\u2018\u2019\u02bc`\u00b4]")
NUMBER = re.compile(r"([0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(\.[0-9]+)?(?:(st|nd|rd|th|s)\b)?")
LONGEST_SPELLED_NUMBER = 12


class _Separators(dict[int, int]):
    """For `str.translate`: keeps letters, their marks and digits in any script, and blanks the rest."""

    def __missing__(self, code: int) -> int:
        self[code] = code if unicodedata.category(chr(code))[0] in "LMN" else ord(" ")
        return self[code]


_SEPARATORS = _Separators()


def normalise(text: str) -> str:
    """Lower-case words joined by single spaces, with numbers spelled out and no punctuation."""
    text = unicodedata.normalize("NFKC", APOSTROPHES.sub("", text)).lower()
    text = NUMBER.sub(lambda number: f" {_spell(*number.groups())} ", text)
    return " ".join(text.translate(_SEPARATORS).split())


@lru_cache(maxsize=4096)
def _spell(whole: str, fraction: str | None, suffix: str | None) -> str:
    from num2words import num2words

    digits = whole.replace(",", "")
    if fraction:
        return " ".join([_spell(whole, None, None), "point", *map(num2words, fraction[1:])])
    if len(digits) > LONGEST_SPELLED_NUMBER:
        return " ".join(map(num2words, digits))
    if suffix == "s":  # "in her 20s"
        return re.sub("y$", "ie", num2words(digits)) + "s"
    return str(num2words(digits, to="ordinal" if suffix else "cardinal"))
