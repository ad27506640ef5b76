"""GuessWhat?! games: reading both published layouts with every record checked, and keeping them as Parquet."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from flipdial.data.records import field, identifier, json_lines, located, numbers
from flipdial.data.text import normalise
from flipdial.errors import RecordError, UserError
from flipdial.storage import Location

ANSWERS = ("yes", "no", "n/a")


@dataclass(frozen=True)
class PlayedGame:
    """One game. boxes: each object's left, top, right and bottom, as shares of the image. answers: into ANSWERS."""

    image_id: int
    successful: bool
    categories: list[str]
    boxes: list[list[float]]
    target: int
    questions: list[str]
    answers: list[int]


def read_games(file: Location) -> list[PlayedGame]:
    games = []
    for place, record in json_lines(file):
        with located(place):
            games.append(_game(record))
    if not games:
        raise UserError(f"{file}: there are no games")
    return games


def convert(out: Path, files: dict[str, Location]) -> None:
    """The games stage: each split's file, checked."""
    splits = {split: read_games(file) for split, file in files.items()}
    if not any(game.successful and game.questions for game in splits["train"]):
        raise UserError(f"{files['train']}: no successful game has a question, so there is nothing to learn from")
    trained_on = {game.image_id for game in splits["train"]}
    if leaked := [game.image_id for game in splits["test"] if game.image_id in trained_on]:
        raise UserError(
            f"{files['test']}: {len(leaked)} games are on images of {files['train']} (first: image {leaked[0]})"
        )
    for split, games in splits.items():
        pq.write_table(pa.Table.from_pylist([vars(game) for game in games]), out / f"{split}.parquet")


def load_games(folder: Path, split: str) -> list[PlayedGame]:
    return [PlayedGame(**row) for row in pq.read_table(folder / f"{split}.parquet").to_pylist()]


def _game(record: Any) -> PlayedGame:
    image = field(record, _either(record, "image", "picture"), dict)
    width, height = (identifier(image, side) for side in ("width", "height"))
    if not width * height:
        raise RecordError("the image has no width or no height")
    objects = record.get("objects")
    if isinstance(objects, dict):  # the older release has them by id
        objects = [{"id": key, **field(objects, key, dict)} for key in objects]
    else:
        objects = field(record, "objects", list)
    ids, target = [identifier(each, "id") for each in objects], identifier(record, "object_id")
    if target not in ids:
        raise RecordError(f"object_id is {target}, which is not among its objects")
    boxes = [numbers(each, "bbox", 4).tolist() for each in objects]
    exchanges = [
        (field(qa, _either(qa, "question", "q"), str), field(qa, _either(qa, "answer", "a"), str))
        for qa in field(record, "qas", list)
    ]
    if odd := [answer for _, answer in exchanges if answer.strip().lower() not in ANSWERS]:
        raise RecordError(f"an answer is {odd[0]!r}, which is not Yes, No or N/A")
    return PlayedGame(
        identifier(image, "id") if "id" in image else identifier(record, "picture_id"),
        field(record, "status", str).strip().lower() == "success",
        [normalise(field(each, "category", str)) for each in objects],
        [[x / width, y / height, (x + across) / width, (y + down) / height] for x, y, across, down in boxes],
        ids.index(target),
        [normalise(question) for question, _ in exchanges],
        [ANSWERS.index(answer.strip().lower()) for _, answer in exchanges],
    )


def _either(record: Any, key: str, older: str) -> str:
    return older if isinstance(record, dict) and older in record and key not in record else key
