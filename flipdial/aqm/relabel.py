"""The training dialogues with an answerer's own answers in place of people's, for depA to learn from."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from flipdial.aqm.results import Progress
from flipdial.data.batches import ANSWER
from flipdial.data.dialogues import ABSENT, Dialogues, Sentences
from flipdial.data.features import load_features
from flipdial.data.text import normalise
from flipdial.evaluation.writing import with_own_history
from flipdial.models.base import Sampling
from flipdial.models.saved import best_device, load_model

DIALOGUES_AT_ONCE = 128


@torch.no_grad()
def relabel(out: Path, progress: Progress, tokens: Path, answerer: Path, features: Path) -> None:
    model, splits = (
        load_model(answerer, best_device()),
        {name: Dialogues.load(tokens, name) for name in ("train", "dev")},
    )
    done, total = 0, sum(map(len, splits.values()))
    for name, split in splits.items():
        corpus, said = model.corpus(split, load_features(features, split.image_ids)), []
        for rows in corpus.in_order(DIALOGUES_AT_ONCE):
            batch = corpus.batch(rows)
            written = with_own_history(model, batch, Sampling(greedy=True)).dialogue
            said += model.decode(written.words[batch.present][:, ANSWER])
            progress(done := done + len(rows), total)
        distinct, numbers = np.unique(said, return_inverse=True)
        answers, old = split.answers.copy(), split.sentences
        answers[split.questions != ABSENT] = len(old.texts) + numbers
        sentences = Sentences([*old.texts, *distinct.tolist()], [*old.words, *map(normalise, distinct.tolist())])
        replace(split, sentences=sentences, answers=answers).select(np.arange(len(split))).save(out, name)
