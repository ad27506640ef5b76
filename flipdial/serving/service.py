"""What a visitor can have a model do. Each call is given the conversation so far, so none is kept here."""

import threading
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from flipdial.api import Dialogue, Model
from flipdial.aqm.person import PersonGame
from flipdial.errors import UserError
from flipdial.limits import check_rounds, checked_text
from flipdial.serving.pool import Pool

MOST_SAMPLES = 10

# [{"question": ..., "answer": ...}, ...], as in the dialogue files.
Said = list[dict[str, Any]]


class Service:
    """A photo is the path of an upload, which is named after its content."""

    def __init__(self, model: Model, pool: Pool) -> None:
        self.model, self.pool = model, pool
        self.sees = bool(model.network.shape.features)
        if self.sees and model.card.precomputed_features:
            raise UserError("this model was trained on precomputed features, so it cannot look at visitors' photos.")
        self._features = lru_cache(maxsize=256)(lambda photo: model.features([photo])[0])
        self._one_at_a_time = threading.Lock()  # which bounds the memory that visitors can take

    def warm_up(self) -> None:
        """Load the image encoder, and check the pool, before anyone waits for it."""
        if self.plays:
            self.guess([])
        self.model.answer(self.pool.pictures[0], "")

    @property
    def plays(self) -> bool:
        return self.sees and self.model.can_ask

    def answer(
        self, photo: str | None, question: str, caption: str, history: Said | None, samples: int
    ) -> dict[str, Any]:
        if not checked_text(question, "the question").strip():
            raise UserError("type a question first")
        if samples not in range(MOST_SAMPLES + 1):
            raise UserError(f"samples must be a whole number from 0 to {MOST_SAMPLES}")
        with self._one_at_a_time:
            dialogue = self._dialogue(photo, caption, history)
            (answer,) = self.model.answer_batch([dialogue], [question])
            sampled = self.model.sample_answers(dialogue, question, int(samples))
        return {"question": question, "answer": answer, "samples": sampled}

    def ask(self, photo: str | None, caption: str, history: Said | None, seed: int) -> str:
        with self._one_at_a_time:
            return self.model.ask_batch([self._dialogue(photo, caption, history)], _seed(seed))[0]

    def imagine(self, photo: str | None, caption: str, seed: int) -> dict[str, Any]:
        with self._one_at_a_time:
            (imagined,) = self.model.imagine_batch([self._dialogue(photo, caption, None)], seed=_seed(seed))
        return {"caption": imagined.caption, "dialog": [{"question": q, "answer": a} for q, a in imagined.history]}

    def guess(self, history: Said | None) -> dict[str, Any]:
        """The belief in each picture of the pool, the likeliest one, and the next question."""
        if not self.plays:
            raise UserError("the game needs a model that asks questions and looks at images")
        said = _exchanges(history)
        with self._one_at_a_time:
            belief, question = self._game.belief(said)[0].exp(), self._game.question(said)
        return {"belief": belief.tolist(), "guess": int(belief.argmax()), "question": question}

    @cached_property
    def _game(self) -> PersonGame:
        return PersonGame(self.model, self.model.features(self.pool.pictures))

    def _dialogue(self, photo: str | None, caption: str, history: Said | None) -> Dialogue:
        features: np.ndarray | None = self._features(photo) if photo and self.sees else None
        if self.sees and not photo and not self.model.network.asks_blind:
            raise UserError("add a photo first")
        return Dialogue(features, caption or "", _exchanges(history))


def _exchanges(history: Any) -> tuple[tuple[str, str], ...]:
    history = history or []
    if not isinstance(history, list) or not all(isinstance(each, dict) for each in history):
        raise UserError('a history is a list of {"question": ..., "answer": ...}')
    check_rounds(len(history) + 1)
    return tuple(
        (checked_text(each.get("question"), "a question"), checked_text(each.get("answer"), "an answer"))
        for each in history
    )


def _seed(seed: float | None) -> int:
    return abs(int(seed or 0))
