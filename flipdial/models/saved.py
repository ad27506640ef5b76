"""The saved-model folder. It holds no pickle, and needs nothing else from the run that made it."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_model as load_weights
from safetensors.torch import save_model as save_weights

from flipdial.data.shape import Shape
from flipdial.data.vectors import WordVectors
from flipdial.data.vocabulary import Vocabulary
from flipdial.errors import UserError
from flipdial.models.base import DialogueModel
from flipdial.models.card import ModelCard
from flipdial.models.registry import VARIANTS

WEIGHTS = "weights.safetensors"


def save_model(model: DialogueModel, card: ModelCard, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    save_weights(model, str(folder / WEIGHTS))
    model.vocabulary.save(folder)
    model.vectors.save(folder)
    model.save_extras(folder)
    card.save(folder)


def load_model(folder: Path, device: torch.device) -> DialogueModel:
    card = ModelCard.load(folder)
    card.require_whole(folder)
    try:
        model: DialogueModel = (
            VARIANTS[card.variant]
            .model_class()
            .from_folder(
                card.recipe.model, Shape(**card.shape), Vocabulary.load(folder), WordVectors.load(folder), folder
            )
        )
        load_weights(model, folder / WEIGHTS)
    except (OSError, ValueError, TypeError, KeyError, RuntimeError, SafetensorError) as error:
        raise UserError(f"{folder}: the saved model is damaged: {error}") from None
    return model.to(device).eval()


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
