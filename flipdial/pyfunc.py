"""A saved model in the form that `mlflow.pyfunc` loads and serves. MLflow calls this; it is not imported here."""

from typing import Any

import numpy as np

from flipdial.api import Dialogue, Model


class Answerer:
    def __init__(self, folder: str) -> None:
        self.model = Model(folder)

    def predict(self, rows: Any, params: dict[str, Any] | None = None) -> list[str]:
        """rows: a data frame with `question`, and any of `image` or `features`, `caption` and `history`."""
        given = [{name: value for name, value in row.items() if _is_given(value)} for row in rows.to_dict("records")]
        return self.model.answer_batch(list(map(_dialogue, given)), [row.get("question", "") for row in given])


def _load_pyfunc(folder: str) -> Answerer:
    return Answerer(folder)


def _dialogue(row: dict[str, Any]) -> Dialogue:
    # An image is a file's content and never a path, so that a server's callers cannot have it open its own files.
    image = bytes(row["image"]) if "image" in row else np.asarray(row["features"]) if "features" in row else None
    history = [(exchange["question"], exchange["answer"]) for exchange in row.get("history", [])]
    return Dialogue(image, row.get("caption", ""), history)


def _is_given(cell: Any) -> bool:
    return isinstance(cell, str | bytes | bytearray | list | np.ndarray)
