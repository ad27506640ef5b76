"""Reading VisDial's dialogue files and dense annotations, with every record checked."""

import json
import re
from functools import partial
from typing import Any

import numpy as np

from flipdial.data.dialogues import ABSENT, Candidates, Dialogues, Sentences, by_round
from flipdial.data.records import field, identifier, located, numbers, whole_number
from flipdial.errors import RecordError, UserError
from flipdial.files import read_json
from flipdial.limits import check_rounds, checked_text
from flipdial.storage import Location

OPTIONS = re.compile(rb'"answer_options"\s*:\s*\[[^\]]*\]')


def read_dialogues(
    path: Location, with_candidates: bool = True, images: set[int] | None = None
) -> tuple[Dialogues, Candidates | None]:
    """A split's dialogues, or those about `images`, and their candidates if they have any and those are wanted."""
    parse = partial(json.loads, object_hook=partial(_without_options_unless, images) if images else None)
    document = read_json(path, parse if with_candidates else _parse_without_options)
    with located(str(path)):
        data = field(document, "data", dict)
        questions, answers, records = _texts(data, "questions"), _texts(data, "answers"), field(data, "dialogs", list)
        if not records:
            raise RecordError("there are no dialogs")

    reader = _Reader(questions, answers)
    for number, record in enumerate(records):
        with located(f"{path}: dialog {number}"):
            image_id = identifier(record, "image_id")
        if images is None or image_id in images:
            with located(f"{path}: dialog {number} (image {image_id})"):
                reader.add(image_id, record)
    return reader.finish()


def read_relevance(path: Location, dialogues: Dialogues, candidates: Candidates) -> np.ndarray:
    """Each option's relevance, (rows of `candidates`, options), from a file of dense annotations."""
    records = read_json(path)
    if not isinstance(records, list):
        raise UserError(f"{path}: expected a list of annotations")
    rows = rows_by_round(dialogues, candidates)
    images = set(dialogues.image_ids.tolist())
    relevance, options = np.zeros(candidates.options.shape, dtype=np.float32), candidates.options.shape[1]
    for number, record in enumerate(records):
        with located(f"{path}: annotation {number}"):
            image_id, round_id = identifier(record, "image_id"), identifier(record, "round_id")
            if image_id not in images:  # the dialogues may be a subset of those annotated
                continue
            if (image_id, round_id) not in rows:
                raise RecordError(f"image {image_id} has no round {round_id} with options (rounds count from 1)")
            values = numbers(record, "relevance" if "relevance" in record else "gt_relevance", options)
            if (values < 0).any():
                raise RecordError("a relevance is negative")
            matching, *others = rows[image_id, round_id]
            if others:
                raise RecordError(f"image {image_id} has several dialogues, so it is unclear which one this is for")
            relevance[matching] = values
    return relevance


def rows_by_round(dialogues: Dialogues, candidates: Candidates) -> dict[tuple[int, int], list[int]]:
    """The rows of `candidates` for each (image_id, round_id), which is how VisDial's other files name a round."""
    rows: dict[tuple[int, int], list[int]] = {}
    names = zip(dialogues.image_ids[candidates.dialogue].tolist(), (candidates.round + 1).tolist(), strict=True)
    for row, name in enumerate(names):
        rows.setdefault(name, []).append(row)
    return rows


def _parse_without_options(content: bytes) -> Any:
    """The options are nine tenths of the train file, and training never reads them."""
    try:
        return json.loads(OPTIONS.sub(b'"answer_options":null', content))
    except json.JSONDecodeError:
        return json.loads(content)  # fails too, but at the place that it has in the file


def _without_options_unless(images: set[int], record: dict[str, Any]) -> dict[str, Any]:
    """Frees the other dialogues while the file is being parsed."""
    unwanted = type(record.get("image_id")) is int and record["image_id"] not in images
    return {"image_id": record["image_id"]} if unwanted else record


def _texts(data: dict[str, Any], key: str) -> list[str]:
    return [checked_text(text, f"{key}[{index}]") for index, text in enumerate(field(data, key, list))]


class _Reader:
    """Collects dialogues as indices into one list: the file's answers, its questions, then the captions."""

    def __init__(self, questions: list[str], answers: list[str]) -> None:
        self.texts = answers + questions
        self.answer_count, self.question_count = len(answers), len(questions)
        self.image_ids: list[int] = []
        self.captions: list[int] = []
        self.rounds: list[list[tuple[int, int]]] = []
        self.ranked: list[tuple[int, int, int]] = []
        self.options: list[np.ndarray] = []

    def add(self, image_id: int, record: dict[str, Any]) -> None:
        turns = field(record, "dialog", list)
        check_rounds(len(turns))
        rounds = []
        for index, turn in enumerate(turns):
            try:
                rounds.append(self._round(turn, index, last=index == len(turns) - 1))
            except RecordError as error:
                raise RecordError(str(error), within=f"round {index + 1}") from None
        self.image_ids.append(image_id)
        self.captions.append(len(self.texts))
        self.texts.append("" if record.get("caption") is None else checked_text(record["caption"], "caption"))
        self.rounds.append(rounds)

    def _round(self, turn: Any, index: int, last: bool) -> tuple[int, int]:
        question = self.answer_count + _index(turn, "question", self.question_count, "questions")
        # The test split withholds each dialogue's last answer.
        answer = ABSENT if last and "answer" not in turn else _index(turn, "answer", self.answer_count, "answers")
        if turn.get("answer_options") is not None:
            options = self._options(turn)
            self.ranked.append((len(self.rounds), index, _truth(turn, options, answer, self.texts)))
            self.options.append(options)
        return question, answer

    def _options(self, turn: dict[str, Any]) -> np.ndarray:
        options = numbers(turn, "answer_options", len(self.options[0]) if self.options else None)
        invalid = (options < 0) | (options >= self.answer_count) | (options % 1 != 0)
        if invalid.any():
            raise RecordError(
                f"answer_options holds {options[invalid][0]:.15g}, but there are {self.answer_count} answers"
            )
        return options.astype(np.int32)

    def finish(self) -> tuple[Dialogues, Candidates | None]:
        sentences = Sentences.of(self.texts)
        table = by_round(self.rounds)
        spoken, indices = sentences.used_by(np.array(self.captions), table[..., 0], table[..., 1])
        dialogues = Dialogues(spoken, np.array(self.image_ids), *indices)
        if not self.options:
            return dialogues, None
        offered, (options,) = sentences.used_by(np.stack(self.options))
        dialogue, round_, truth = np.array(self.ranked).T
        return dialogues, Candidates(offered, dialogue, round_, options, truth, np.zeros(options.shape, np.float32))


def _index(turn: Any, key: str, count: int, of: str) -> int:
    index = whole_number(turn, key)
    if not 0 <= index < count:
        raise RecordError(f"{key} is {index}, but there are {count} {of}")
    return index


def _truth(turn: dict[str, Any], options: np.ndarray, answer: int, texts: list[str]) -> int:
    if "gt_index" in turn:
        truth = _index(turn, "gt_index", len(options), "options")
        if answer != ABSENT and texts[options[truth]] != texts[answer]:
            raise RecordError(f"gt_index points to {texts[options[truth]]!r}, but the answer is {texts[answer]!r}")
        return truth
    if answer == ABSENT:
        return ABSENT
    if answer not in options:
        raise RecordError(f"the answer {texts[answer]!r} is not among answer_options")
    return int(np.argmax(options == answer))
