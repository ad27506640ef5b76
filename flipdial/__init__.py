"""Generative visual dialogue: models that answer questions about an image and ask their own."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from flipdial.api import Model


def load(folder: str | Path, device: str | None = None) -> "Model":
    """A saved model that answers, asks, imagines and ranks. It runs on a GPU if there is one."""
    from flipdial.api import Model

    return Model(folder, device)
