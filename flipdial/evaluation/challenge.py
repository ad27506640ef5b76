"""`flipdial rank`: a saved model's ranks for a split, in this process."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from flipdial.data.features import load_features
from flipdial.data.folder import DataFolder
from flipdial.data.precomputed import adopt_precomputed
from flipdial.errors import UserError
from flipdial.evaluation.generation import generate
from flipdial.evaluation.protocols import PROTOCOLS
from flipdial.evaluation.ranking import likelihood_scores
from flipdial.evaluation.similarity import Similarity
from flipdial.evaluation.submission import as_submission, read_ranked_split
from flipdial.models.base import Sampling
from flipdial.models.card import ModelCard
from flipdial.models.saved import best_device, load_model
from flipdial.settings import EvaluateSettings
from flipdial.storage import Location

Progress = Callable[[str, int, int], None]


def rank_split(
    model_folder: Path, folder: DataFolder, split: str, protocol: str | None, progress: Progress
) -> list[dict[str, Any]]:
    model = load_model(model_folder, best_device())
    usable = [name for name in model.protocols if PROTOCOLS[name].family != "two-way" and not PROTOCOLS[name].oracle]
    protocol = protocol or usable[0]
    if protocol not in usable:
        raise UserError(f"{model_folder} cannot rank by {protocol!r}. It can by {', '.join(usable)}.")

    dialogues, candidates = read_ranked_split(folder, split, annotated=False)
    corpus = model.corpus(
        dialogues, _features(ModelCard.load(model_folder), folder, split, dialogues.image_ids, progress)
    )
    sampling, done = Sampling.of(EvaluateSettings()), 0

    def advance(count: int) -> None:
        nonlocal done
        progress("rank", done := done + count, len(dialogues))

    if PROTOCOLS[protocol].family == "likelihood":
        scores = likelihood_scores(model, corpus, candidates, protocol, sampling, advance)
    else:
        answers = generate(model, corpus, protocol, sampling, advance).answers_for(candidates)
        scores = Similarity(candidates, model.vectors).scores(answers)
    return as_submission(scores, dialogues, candidates)


def _features(card: ModelCard, folder: DataFolder, split: str, image_ids: np.ndarray, progress: Progress) -> np.ndarray:
    wanted: dict[Location, list[int]] = {folder.dialogues(split): image_ids.tolist()}
    if not card.recipe.model.image:
        return load_features(None, image_ids)[:]
    if card.precomputed_features:
        with TemporaryDirectory() as checked:
            adopt_precomputed(folder, wanted, Path(checked))
            return load_features(Path(checked), image_ids)[:]

    from flipdial.data.encoders import ImageEncoder

    paths, encoder = folder.images_for(wanted), ImageEncoder(card.recipe.features, best_device())
    features = []
    for batch in encoder.batches([paths[image_id] for image_id in image_ids.tolist()]):
        features += list(batch)
        progress("features", len(features), len(image_ids))
    return np.stack(features)
