"""The tokenize stage: dialogue files in, checked and tokenised splits out."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np

from flipdial.data import own
from flipdial.data.dialogues import ABSENT, Candidates, Dialogues
from flipdial.data.folder import DataFolder, image_ids_in
from flipdial.data.holdout import val_images, val_is_in_train
from flipdial.data.visdial import read_dialogues, read_relevance
from flipdial.errors import UserError
from flipdial.settings import SplitSettings
from flipdial.storage import Location


def read_split(file: Location, images: set[int] | None = None) -> tuple[Dialogues, Candidates | None]:
    """A file of either format with its candidates, or only its dialogues about these images."""
    if not own.is_own(file):
        return read_dialogues(file, images=images)
    kept = [dialogue for dialogue in own.read_own(file) if images is None or dialogue.image_id in images]
    return Dialogues.of(*zip(*kept, strict=True)), None


def read_annotated(file: Location, dense: Location | None) -> tuple[Dialogues, Candidates | None]:
    dialogues, candidates = read_split(file)
    if dense and candidates:
        candidates = replace(candidates, relevance=read_relevance(dense, dialogues, candidates))
    return dialogues, candidates


def tokenize_train(folder: DataFolder, settings: SplitSettings, out: Path) -> None:
    """Write the train and dev splits, which share no image with each other or with val."""
    file = folder.dialogues("train")
    train, _ = read_split(file) if own.is_own(file) else read_dialogues(file, with_candidates=False)
    _require_answers(file, train)
    val = val_images(folder, settings, train.image_ids.tolist()) if val_is_in_train(folder, settings) else set()
    images = np.setdiff1d(train.image_ids, np.fromiter(val, np.int64))
    if len(images) < 2:
        raise UserError(
            f"{file}: it has {len(images)} {'image' if len(images) == 1 else 'images'}{' besides val' * bool(val)}. "
            "Training needs at least 2, since one is set aside for dev."
        )
    size = int(np.clip(round(settings.dev * len(images)), 1, min(settings.most, len(images) - 1)))
    in_dev = np.isin(train.image_ids, np.random.default_rng(settings.seed).choice(images, size, replace=False))
    train.select(np.isin(train.image_ids, images) & ~in_dev).save(out, "train")
    train.select(in_dev).save(out, "dev")


def tokenize_held_out(folder: DataFolder, settings: SplitSettings, split: str, train: Path | None, out: Path) -> None:
    """Write the val or test split with its own candidates, if any, beside a copy of the splits in `train`.

    It is a stage of its own, so that new val dialogues or annotations retrain nothing.
    """
    if split == "val" and val_is_in_train(folder, settings):
        file = folder.dialogues("train")
        dialogues, candidates = read_split(file, val_images(folder, settings, image_ids_in(file)))
    else:
        dialogues, candidates = read_annotated(file := folder.dialogues(split), folder.dense_annotations(split))
    _require_answers(file, dialogues)
    if train:
        seen = np.concatenate([Dialogues.load(train, name).image_ids for name in ("train", "dev")])
        if len(leaked := np.flatnonzero(np.isin(dialogues.image_ids, seen))):
            raise UserError(
                f"{file}: dialog {leaked[0]} (image {folder.image_name(int(dialogues.image_ids[leaked[0]]))}): the "
                f"image is also in {folder.dialogues('train')}. {len(leaked)} of {len(dialogues)} {split} dialogues "
                "overlap with train; remove them from one of the files."
            )
        for table in train.glob("*.parquet"):
            shutil.copyfile(table, out / table.name)
    dialogues.save(out, split)
    if candidates:
        candidates.save(out, split)


def _require_answers(file: Location, dialogues: Dialogues) -> None:
    if len(unanswered := np.argwhere((dialogues.questions != ABSENT) & (dialogues.answers == ABSENT))):
        dialogue, round_ = unanswered[0]
        raise UserError(
            f"{file}: dialog {dialogue} (image {dialogues.image_ids[dialogue]}), round {round_ + 1}: "
            "'answer' is missing. Only `flipdial rank` takes a split that withholds answers."
        )
