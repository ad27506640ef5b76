"""The challenge's submission format: writing it from scores, and scoring anyone's."""

import zlib
from pathlib import Path
from typing import Any

import numpy as np

from flipdial.data.dialogues import ABSENT, Candidates, Dialogues
from flipdial.data.folder import DataFolder
from flipdial.data.records import identifier, located, numbers
from flipdial.data.splits import read_annotated
from flipdial.data.visdial import rows_by_round
from flipdial.errors import RecordError, UserError
from flipdial.evaluation.metrics import ranked, require_numbers, summarise
from flipdial.evaluation.results import Row
from flipdial.files import read_json


def read_ranked_split(folder: DataFolder, split: str, annotated: bool) -> tuple[Dialogues, Candidates]:
    file = folder.dialogues(split)
    dialogues, candidates = read_annotated(file, folder.dense_annotations(split) if annotated else None)
    if not candidates:
        raise UserError(f"{file}: no round has answer_options, and a submission ranks a split's own options.")
    for (image_id, _), rows in rows_by_round(dialogues, candidates).items():
        if len(rows) > 1:
            raise UserError(f"{file}: image {image_id} has several dialogues, which a submission cannot tell apart.")
    return dialogues, candidates


def as_submission(scores: np.ndarray, dialogues: Dialogues, candidates: Candidates) -> list[dict[str, Any]]:
    """The format has no ties, so a hash of the text breaks them: position hints at the truth in the published val."""
    require_numbers(scores)
    hashes = np.array([zlib.crc32(text.encode()) for text in candidates.sentences.texts])[candidates.options]
    same_text = np.random.default_rng(0).random(scores.shape)
    ranks = np.lexsort((same_text, hashes, -scores)).argsort(axis=1) + 1
    return [
        {"image_id": image_id, "round_id": round_id, "ranks": ranks[row].tolist()}
        for (image_id, round_id), (row,) in rows_by_round(dialogues, candidates).items()
    ]


def score_submission(file: Path, folder: DataFolder) -> Row:
    dialogues, candidates = read_ranked_split(folder, "val", annotated=True)
    if (candidates.truth == ABSENT).any():
        raise UserError(f"{folder.dialogues('val')}: some ranked rounds have no answer, so they cannot be scored.")
    ranks = _read_ranks(file, rows_by_round(dialogues, candidates), candidates.options.shape[1])
    row: Row = {"model": file.stem, "protocol": "submission", "split": "val", "count": len(ranks)}
    return row | summarise(ranked(-ranks, candidates)) | {"seed": None, "run_id": None}


def _read_ranks(file: Path, rows: dict[tuple[int, int], list[int]], options: int) -> np.ndarray:
    entries = read_json(file)
    if not isinstance(entries, list):
        raise UserError(f"{file}: expected a list of entries with image_id, round_id and ranks")
    ranks = np.zeros((len(rows), options))
    for number, entry in enumerate(entries):
        with located(f"{file}: entry {number}"):
            name = identifier(entry, "image_id"), identifier(entry, "round_id")
        with located(f"{file}: entry {number} (image {name[0]}, round {name[1]})"):
            if name not in rows:
                raise RecordError("the val split has no such round. Rounds count from 1, and only val can be scored.")
            if ranks[rows[name]].any():
                raise RecordError("this round is ranked twice")
            ranks[rows[name]] = given = numbers(entry, "ranks", options)
            if (np.sort(given) != np.arange(1, options + 1)).any():
                raise RecordError(f"ranks must hold each of 1 to {options} once")
    if missing := [name for name, row in rows.items() if not ranks[row].any()]:
        image_id, round_id = missing[0]
        raise UserError(
            f"{file}: {len(missing)} of {len(rows)} rounds are missing (first: image {image_id}, round {round_id})"
        )
    return ranks
