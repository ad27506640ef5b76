"""The model that a training starts from: a new one, or a saved one with room for the new data's words."""

from pathlib import Path

import torch

from flipdial.data.dialogues import Dialogues
from flipdial.data.shape import Shape, measure_shape
from flipdial.data.vectors import WordVectors
from flipdial.data.vocabulary import Vocabulary
from flipdial.errors import UserError
from flipdial.models.base import DialogueModel
from flipdial.models.card import ModelCard
from flipdial.models.registry import VARIANTS
from flipdial.models.saved import load_model
from flipdial.training.job import TrainingJob


def untrained_model(job: TrainingJob, train: Dialogues, features: int) -> DialogueModel:
    vocabulary, vectors = Vocabulary.of_folders(job.init, job.vocabulary), WordVectors.load(job.vectors)
    saved = Shape(**ModelCard.load(job.init).shape) if job.init else None
    shape = measure_shape(train, vocabulary.count(train.sentences)[0], job.recipe.model, features, saved)
    kind: type[DialogueModel] = VARIANTS[job.variant].model_class()
    if job.init:
        return kind.from_folder(
            job.recipe.model, shape, vocabulary, WordVectors.load(job.init).extended(vectors), job.init
        )
    return kind(job.recipe.model, shape, vocabulary, vectors)


@torch.no_grad()
def take_weights(model: DialogueModel, folder: Path) -> None:
    """What belongs to new words stays as it was made, and so do the counts of the new data's answers."""
    saved, own = load_model(folder, torch.device("cpu")), model.state_dict()
    for name, weights in saved.state_dict().items():
        if name.startswith("calibration."):
            continue
        target = own.get(name)
        if (
            target is not None
            and weights.ndim
            and (len(weights), len(target)) == (len(saved.vocabulary), len(model.vocabulary))
        ):
            target = target[: len(weights)]
        if target is None or target.shape != weights.shape:
            raise UserError(
                f"train.init: the saved model's {name} does not fit these settings. Leave its sizes as they are."
            )
        target.copy_(weights)
