"""The tokenize stage: dialogue files in, checked and tokenised splits out."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from flipdial.data.dialogues import ABSENT, Candidates, Dialogues
from flipdial.data.visdial import read_dialogues, read_relevance
from flipdial.errors import UserError
from flipdial.settings import DevSettings


def read_annotated(file: Path, dense: Path | None) -> tuple[Dialogues, Candidates | None]:
    dialogues, candidates = read_dialogues(file)
    if dense and candidates:
        candidates = replace(candidates, relevance=read_relevance(dense, dialogues, candidates))
    return dialogues, candidates


def tokenize(train_file: Path | None, val_file: Path, dense: Path | None, dev: DevSettings, out: Path) -> None:
    """Write the val split with its own candidates, if any, and the train file as the train and dev splits."""
    val, candidates = read_annotated(val_file, dense)
    _require_answers(val_file, val)
    val.save(out, "val")
    if candidates:
        candidates.save(out, "val")
    if train_file is None:
        return

    train, _ = read_dialogues(train_file, with_candidates=False)
    _require_answers(train_file, train)
    if len(leaked := np.flatnonzero(np.isin(val.image_ids, train.image_ids))):
        raise UserError(
            f"{val_file}: dialog {leaked[0]} (image {val.image_ids[leaked[0]]}): the image is also in {train_file}. "
            f"{len(leaked)} of {len(val)} val dialogues overlap with train; remove them from one of the files."
        )
    images = np.unique(train.image_ids)
    if len(images) < 2:
        raise UserError(f"{train_file}: it has only one image. Training needs a second, to set aside for dev.")
    size = int(np.clip(round(dev.share * len(images)), 1, min(dev.most, len(images) - 1)))
    in_dev = np.isin(train.image_ids, np.random.default_rng(dev.seed).choice(images, size, replace=False))
    train.select(~in_dev).save(out, "train")
    train.select(in_dev).save(out, "dev")


def _require_answers(file: Path, dialogues: Dialogues) -> None:
    if len(unanswered := np.argwhere((dialogues.questions != ABSENT) & (dialogues.answers == ABSENT))):
        dialogue, round_ = unanswered[0]
        raise UserError(
            f"{file}: dialog {dialogue} (image {dialogues.image_ids[dialogue]}), round {round_ + 1}: "
            "'answer' is missing. Only the test split may withhold answers."
        )
