"""Sentences to words, as FlipDial's appendix E describes, in any script."""

import re
import unicodedata
from functools import cache, lru_cache
from itertools import pairwise

APOSTROPHES = re.compile("['\u2018\u2019\u02bc`\u00b4\uff07]")
NUMBER = re.compile(r"([0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(\.[0-9]+)?(?:(st|nd|rd|th|s)\b)?")
PUNCTUATED_NUMBER = re.compile(r"([0-9]+(?:[.,:][0-9]+)+)")
PLAIN = re.compile("[a-z ]*")
LONGEST_SPELLED_NUMBER = 12
# Scripts that put no spaces between words. Each of their characters counts as a word.
UNSPACED = ("CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")


@cache
def _is_unspaced(character: str) -> bool:
    return unicodedata.name(character, "").startswith(UNSPACED)


class _Separators(dict[int, str]):
    """For `str.translate`: keeps letters, their marks and digits in any script, and blanks the rest."""

    def __missing__(self, code: int) -> str:
        kept = chr(code) if unicodedata.category(chr(code))[0] in "LMN" else " "
        self[code] = f" {kept} " if _is_unspaced(kept) else kept
        return self[code]


_SEPARATORS = _Separators()


def normalise(text: str, spell_numbers: bool = True) -> str:
    """Lower-case words joined by single spaces, with no punctuation. Numbers are spelled out in English, or kept."""
    if not PLAIN.fullmatch(text):  # most of VisDial is
        text = unicodedata.normalize("NFKC", APOSTROPHES.sub("", text)).lower()
        if spell_numbers:
            text = NUMBER.sub(lambda number: f" {_spell(*number.groups())} ", text).translate(_SEPARATORS)
        else:
            parts = enumerate(PUNCTUATED_NUMBER.split(text))
            text = " ".join(part if place % 2 else part.translate(_SEPARATORS) for place, part in parts)
    return " ".join(text.split())


def written(words: list[str]) -> str:
    """Words as a sentence, with spaces where their script has them."""
    later = (" " * (not (_is_unspaced(a[-1]) and _is_unspaced(b[0]))) + b for a, b in pairwise(words))
    return "".join([*words[:1], *later])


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
