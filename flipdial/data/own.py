"""A user's own dialogues: JSON Lines, one dialogue a line, with the path of its image."""

import hashlib
import posixpath
import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple

from flipdial.data.records import field, json_lines, located
from flipdial.errors import RecordError, UserError
from flipdial.limits import check_rounds, checked_text
from flipdial.storage import Location


class OwnDialogue(NamedTuple):
    image_id: int
    caption: str
    rounds: list[tuple[str, str]]


def is_own(file: Location) -> bool:
    return file.suffix.lower() == ".jsonl"


def read_own(file: Location) -> list[OwnDialogue]:
    dialogues = []
    for place, record in json_lines(file):
        with located(place):
            rounds = [_round(turn, number) for number, turn in enumerate(field(record, "dialog", list), 1)]
            check_rounds(len(rounds))
            caption = record.get("caption")
            absent = caption is None or caption != caption  # a data frame's empty cell is NaN
            dialogues.append(OwnDialogue(_image_of(record)[0], "" if absent else _sentence(record, "caption"), rounds))
    if not dialogues:
        raise UserError(f"{file}: there are no dialogues")
    return dialogues


def images_named(file: Location) -> Iterator[tuple[int, str]]:
    """The id and the path of each dialogue's image. The path is empty where a dialogue names none."""
    for place, record in json_lines(file):
        with located(place):
            yield _image_of(record)


def image_number(name: str) -> int:
    """The id that stands for an image's name: the name itself if it is a number, and else a hash of the path."""
    if name.strip().isdecimal() and len(name) < 19:
        return int(name)
    path = unicodedata.normalize("NFC", _tidy(name))
    return int.from_bytes(hashlib.sha256(path.encode()).digest()[:8]) >> 1


def _image_of(record: Any) -> tuple[int, str]:
    turns = field(record, "dialog", list)
    if record.get("image") in (None, ""):
        return image_number(repr(turns)), ""
    name = _sentence(record, "image")
    return image_number(name), _tidy(name)


def _tidy(path: str) -> str:
    return posixpath.normpath(path.strip().replace("\\", "/"))


def _round(turn: Any, number: int) -> tuple[str, str]:
    try:
        return _sentence(turn, "question"), _sentence(turn, "answer")
    except RecordError as error:
        raise RecordError(str(error), within=f"round {number}") from None


def _sentence(record: Any, key: str) -> str:
    """A spreadsheet exports the answer "2" as a number."""
    if isinstance(record, dict) and type(value := record.get(key)) in (int, float) and value == value:
        return str(value).removesuffix(".0")
    return checked_text(field(record, key, str), key)
