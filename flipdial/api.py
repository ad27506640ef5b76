"""Talking to a saved model of any variant. No Prefect, Ray or MLflow is involved."""

import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from flipdial.data.batches import ANSWER, QUESTION, Corpus, split_evenly
from flipdial.data.dialogues import ABSENT, Candidates, Dialogues, Sentences
from flipdial.data.encoders import ImageEncoder
from flipdial.data.images import Photo
from flipdial.data.vocabulary import PAD
from flipdial.errors import UserError
from flipdial.evaluation.generation import DIALOGUES_AT_ONCE
from flipdial.evaluation.protocols import PROTOCOLS
from flipdial.evaluation.ranking import likelihood_scores
from flipdial.evaluation.writing import WRITERS
from flipdial.limits import check_rounds, checked_text
from flipdial.models.base import Sampling
from flipdial.models.card import ModelCard
from flipdial.models.registry import VARIANTS
from flipdial.models.saved import best_device, load_model
from flipdial.settings import EvaluateSettings

ASKING = "two-way-iterative"

# A photo, or its features, or None for no image.
Picture = Photo | np.ndarray | None


class Round(NamedTuple):
    question: str
    answer: str


@dataclass(frozen=True)
class Dialogue:
    """A conversation so far."""

    image: Picture
    caption: str = ""
    history: Sequence[tuple[str, str]] = ()


class Model:
    """Each method takes one dialogue, and has a `_batch` twin that takes many.

    With no `seed`, `answer` and `ask` give the model's likeliest sentence, and with one they sample.
    """

    def __init__(self, folder: str | Path, device: str | None = None) -> None:
        self.card = ModelCard.load(folder := Path(folder).expanduser())
        self.network = load_model(folder, torch.device(device) if device else best_device())

    @property
    def can_ask(self) -> bool:
        return ASKING in self.network.protocols

    def answer(
        self,
        image: Picture,
        question: str,
        caption: str = "",
        history: Sequence[tuple[str, str]] = (),
        seed: int | None = None,
    ) -> str:
        return self.answer_batch([Dialogue(image, caption, history)], [question], seed)[0]

    def ask(
        self, image: Picture, caption: str = "", history: Sequence[tuple[str, str]] = (), seed: int | None = None
    ) -> str:
        """The model's next question."""
        return self.ask_batch([Dialogue(image, caption, history)], seed)[0]

    def imagine(self, image: Picture, caption: str = "", rounds: int = 10, seed: int = 0) -> Dialogue:
        """A whole dialogue, with a caption too if there is none and the model can write one."""
        return self.imagine_batch([Dialogue(image, caption)], rounds, seed)[0]

    def rank(
        self,
        image: Picture,
        question: str,
        candidates: Sequence[str],
        caption: str = "",
        history: Sequence[tuple[str, str]] = (),
        protocol: str | None = None,
    ) -> list[tuple[str, float]]:
        """The candidates with their scores, best first."""
        return self.rank_batch([Dialogue(image, caption, history)], [question], [candidates], protocol)[0]

    def answer_batch(
        self, dialogues: Sequence[Dialogue], questions: Sequence[str], seed: int | None = None
    ) -> list[str]:
        return self._write(dialogues, questions, ANSWER, seed)

    def sample_answers(self, dialogue: Dialogue, question: str, count: int, seed: int = 0) -> list[str]:
        features = self.features([dialogue.image])[0] if dialogue.image is not None else None
        return self.answer_batch([replace(dialogue, image=features)] * count, [question] * count, seed) if count else []

    def ask_batch(self, dialogues: Sequence[Dialogue], seed: int | None = None) -> list[str]:
        self._require_asking("ask questions")
        return self._write(dialogues, [""] * len(dialogues), QUESTION, seed)

    @torch.no_grad()
    def imagine_batch(self, dialogues: Sequence[Dialogue], rounds: int = 10, seed: int = 0) -> list[Dialogue]:
        self._require_asking("imagine dialogues")
        check_rounds(rounds)
        if any(dialogue.history for dialogue in dialogues):
            raise UserError("imagining takes no history. To continue a dialogue, ask and answer.")
        network, sampling, imagined = self.network, Sampling(seed), []
        protocol = next(name for name in network.protocols if PROTOCOLS[name].family == "two-way")
        corpus = self._corpus(dialogues, [""] * len(dialogues))
        for rows in corpus.in_order(DIALOGUES_AT_ONCE):
            batch = corpus.batch(rows).blank(rounds)
            uncaptioned = (batch.caption == PAD).all(dim=1, keepdim=True)
            if network.writes_captions and network.settings.caption and uncaptioned.any():
                batch = replace(
                    batch, caption=torch.where(uncaptioned, network.describe(batch, sampling), batch.caption)
                )
            written = WRITERS[protocol](network, batch, sampling).dialogue.words
            for row, caption, words in zip(rows, network.decode(batch.caption), written, strict=True):
                history = [Round(*network.decode(round_)) for round_ in words]
                imagined.append(Dialogue(dialogues[row].image, dialogues[row].caption or caption, history))
        return imagined

    def rank_batch(
        self,
        dialogues: Sequence[Dialogue],
        questions: Sequence[str],
        candidates: Sequence[Sequence[str]],
        protocol: str | None = None,
    ) -> list[list[tuple[str, float]]]:
        usable = [name for name in self.network.protocols if PROTOCOLS[name].family == "likelihood"]
        if protocol not in (None, *usable):
            raise UserError(f"this model cannot rank by {protocol!r}. It can by {', '.join(usable)}.")
        if len(candidates) != len(dialogues) or any(isinstance(own, str) or not own for own in candidates):
            raise UserError("each dialogue needs a list of at least one candidate")
        corpus, most = self._corpus(dialogues, questions), max(map(len, candidates))
        numbers: dict[str, int] = {}
        numbered = [
            [numbers.setdefault(checked_text(text, "a candidate"), len(numbers)) for text in own] for own in candidates
        ]
        options, rows = np.array([own + own[-1:] * (most - len(own)) for own in numbered]), np.arange(len(dialogues))
        offered = Candidates(
            Sentences.of(list(numbers)), rows, corpus.rounds - 1, options, np.full_like(rows, ABSENT), options * 0
        )
        scores = likelihood_scores(
            self.network, corpus, offered, protocol or usable[0], Sampling.of(EvaluateSettings())
        )
        return [
            sorted(zip(own, row.tolist(), strict=False), key=lambda scored: -scored[1])
            for own, row in zip(candidates, scores, strict=True)
        ]

    def features(self, images: Sequence[Picture]) -> np.ndarray:
        """(images, size). A row can be passed in place of its image, which saves encoding it for every question."""
        size = self.network.shape.features
        features = np.full((len(images), size), np.nan, dtype=np.float32)
        if not size:
            return features
        photos: dict[int, Any] = {}
        for row, image in enumerate(images):
            if isinstance(image, np.ndarray):
                if image.shape != (size,) or not np.isfinite(image).all():
                    raise UserError(f"features must be {size} finite numbers, but have the shape {image.shape}")
                features[row] = image
            elif image is not None:
                photos[row] = image
            elif not self.network.asks_blind:
                raise UserError(
                    f"{self.card.variant} needs an image. {_able(lambda model: model.asks_blind)} can do without."
                )
        if photos:
            features[list(photos)] = self._encoder(list(photos.values()))
        return features

    @cached_property
    def _encoder(self) -> ImageEncoder:
        if self.card.precomputed_features:
            raise UserError(
                "this model was trained on precomputed features, so it cannot look at a photo. "
                "In Python, pass the image's features as a NumPy array."
            )
        return ImageEncoder(self.card.recipe.features, self.network.device)

    def _require_asking(self, action: str) -> None:
        if not self.can_ask:
            able = _able(lambda model: ASKING in model.protocols)
            raise UserError(f"the variant {self.card.variant} cannot {action}. These can: {able}.")

    @torch.no_grad()
    def _write(self, dialogues: Sequence[Dialogue], questions: Sequence[str], slot: int, seed: int | None) -> list[str]:
        corpus, sampling = self._corpus(dialogues, questions), Sampling(seed or 0, greedy=seed is None)
        written = np.empty(len(dialogues), dtype=object)
        for rounds in np.unique(corpus.rounds):  # a model writes the last round of equally long dialogues
            for rows in split_evenly(np.flatnonzero(corpus.rounds == rounds), DIALOGUES_AT_ONCE):
                written[rows] = self.network.decode(
                    self.network.write(corpus.batch(rows), slot, sampling).words[:, 0, slot]
                )
        return written.tolist()

    def _corpus(self, dialogues: Sequence[Dialogue], questions: Sequence[str]) -> Corpus:
        """The dialogues, each with one more question, prepared by the same code as in training."""
        if not dialogues or len(questions) != len(dialogues):
            raise UserError(
                f"expected one question for each of at least one dialogue, not {len(questions)} for {len(dialogues)}"
            )
        captions = [checked_text(dialogue.caption or "", "the caption") for dialogue in dialogues]
        rounds = [
            [*map(_checked_round, dialogue.history), (checked_text(question, "the question"), None)]
            for dialogue, question in zip(dialogues, questions, strict=True)
        ]
        check_rounds(max(map(len, rounds)))
        split = Dialogues.of(range(len(dialogues)), captions, rounds)
        return self.network.corpus(split, self.features([dialogue.image for dialogue in dialogues]))


def _checked_round(exchange: Any) -> tuple[str, str]:
    if not isinstance(exchange, tuple | list) or len(exchange) != 2:
        raise UserError(
            f"a history holds pairs of a question and its answer, but this one holds {reprlib.repr(exchange)}"
        )
    return checked_text(exchange[0], "a question"), checked_text(exchange[1], "an answer")


def _able(test: Callable[[Any], bool]) -> str:
    return ", ".join(name for name, variant in VARIANTS.items() if test(variant.model_class()))
