"""The tokenize stage: dialogue files in, checked and tokenised splits out."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np

from flipdial.data.dialogues import ABSENT, Candidates, Dialogues
from flipdial.data.folder import DataFolder
from flipdial.data.visdial import read_dialogues, read_relevance
from flipdial.errors import UserError
from flipdial.settings import DevSettings
from flipdial.storage import Location


def read_annotated(file: Location, dense: Location | None) -> tuple[Dialogues, Candidates | None]:
    dialogues, candidates = read_dialogues(file)
    if dense and candidates:
        candidates = replace(candidates, relevance=read_relevance(dense, dialogues, candidates))
    return dialogues, candidates


def tokenize_train(file: Location, dev: DevSettings, out: Path) -> None:
    """Write the train file as the train and dev splits, which share no image."""
    train, _ = read_dialogues(file, with_candidates=False)
    _require_answers(file, train)
    images = np.unique(train.image_ids)
    if len(images) < 2:
        raise UserError(f"{file}: it has only one image. Training needs a second, to set aside for dev.")
    size = int(np.clip(round(dev.share * len(images)), 1, min(dev.most, len(images) - 1)))
    in_dev = np.isin(train.image_ids, np.random.default_rng(dev.seed).choice(images, size, replace=False))
    train.select(~in_dev).save(out, "train")
    train.select(in_dev).save(out, "dev")


def tokenize_val(folder: DataFolder, train: Path | None, out: Path) -> None:
    """Write the val split with its own candidates, if any, beside a copy of the splits in `train`.

    It is a stage of its own, so that new val dialogues or annotations retrain nothing.
    """
    file = folder.dialogues("val")
    val, candidates = read_annotated(file, folder.dense_annotations("val"))
    _require_answers(file, val)
    if train:
        seen = np.concatenate([Dialogues.load(train, split).image_ids for split in ("train", "dev")])
        if len(leaked := np.flatnonzero(np.isin(val.image_ids, seen))):
            raise UserError(
                f"{file}: dialog {leaked[0]} (image {val.image_ids[leaked[0]]}): the image is also in "
                f"{folder.dialogues('train')}. {len(leaked)} of {len(val)} val dialogues overlap with train; "
                "remove them from one of the files."
            )
        for table in train.glob("*.parquet"):
            shutil.copyfile(table, out / table.name)
    val.save(out, "val")
    if candidates:
        candidates.save(out, "val")


def _require_answers(file: Location, dialogues: Dialogues) -> None:
    if len(unanswered := np.argwhere((dialogues.questions != ABSENT) & (dialogues.answers == ABSENT))):
        dialogue, round_ = unanswered[0]
        raise UserError(
            f"{file}: dialog {dialogue} (image {dialogues.image_ids[dialogue]}), round {round_ + 1}: "
            "'answer' is missing. Only the test split may withhold answers."
        )
