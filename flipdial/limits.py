"""The most that one input may hold. Each limit is far above real data, and keeps a mistake from using up the memory."""

import reprlib

from flipdial.errors import RecordError

CHARACTERS = 10_000  # of a caption, a question or an answer
ROUNDS = 100
# A JPEG is decoded at a fraction of its size, so it may be the larger.
JPEG_PIXELS, OTHER_PIXELS = 250_000_000, 100_000_000
UPLOAD_BYTES = 50_000_000


def checked_text(text: object, name: str) -> str:
    if not isinstance(text, str):
        raise RecordError(f"{name} is {reprlib.repr(text)}, which is not text")
    if len(text) > CHARACTERS:
        raise RecordError(f"{name} has {len(text):,} characters, and the limit is {CHARACTERS:,}")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RecordError(f"{name} is {reprlib.repr(text)}, which holds a broken character") from None
    return text


def check_rounds(rounds: int) -> None:
    if not 1 <= rounds <= ROUNDS:
        raise RecordError(f"a dialogue must have 1 to {ROUNDS} rounds, but this one has {rounds or 'no rounds'}")
