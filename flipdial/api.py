"""Talking to a saved model of any variant. No Prefect, Ray or MLflow is involved."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from flipdial.data.batches import ANSWER, QUESTION, Corpus, split_evenly
from flipdial.data.dialogues import ABSENT, Candidates, Dialogues, Sentences
from flipdial.data.encoders import ImageEncoder
from flipdial.data.text import normalise
from flipdial.data.vocabulary import PAD
from flipdial.errors import UserError
from flipdial.evaluation.generation import DIALOGUES_AT_ONCE
from flipdial.evaluation.protocols import PROTOCOLS
from flipdial.evaluation.ranking import likelihood_scores
from flipdial.evaluation.writing import WRITERS
from flipdial.models.base import Sampling
from flipdial.models.card import ModelCard
from flipdial.models.registry import VARIANTS
from flipdial.models.saved import best_device, load_model
from flipdial.settings import EvaluateSettings

# A photo, or its features, or None for no image.
Picture = str | Path | Image.Image | np.ndarray | None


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
        self.card = ModelCard.load(Path(folder))
        self.network = load_model(Path(folder), torch.device(device) if device else best_device())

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

    def ask_batch(self, dialogues: Sequence[Dialogue], seed: int | None = None) -> list[str]:
        self._require("two-way-iterative", "ask questions")
        return self._write(dialogues, [""] * len(dialogues), QUESTION, seed)

    @torch.no_grad()
    def imagine_batch(self, dialogues: Sequence[Dialogue], rounds: int = 10, seed: int = 0) -> list[Dialogue]:
        self._require("two-way-iterative", "imagine dialogues")
        if rounds < 1 or any(dialogue.history for dialogue in dialogues):
            raise UserError("imagining takes no history, and at least 1 round. To continue a dialogue, ask and answer.")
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
        corpus, texts, most = self._corpus(dialogues, questions), _Texts(), max(map(len, candidates))
        options = np.array([[texts.add(own[min(index, len(own) - 1)]) for index in range(most)] for own in candidates])
        rows = np.arange(len(dialogues))
        offered = Candidates(
            texts.sentences(), rows, corpus.rounds - 1, options, np.full_like(rows, ABSENT), options * 0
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

    def _require(self, protocol: str, action: str) -> None:
        if protocol not in self.network.protocols:
            able = _able(lambda model: protocol in model.protocols)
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
        texts = _Texts()
        table = np.full((len(dialogues), 1 + max(len(each.history) for each in dialogues), 2), ABSENT)
        for row, dialogue, question in zip(table, dialogues, questions, strict=True):
            for round_, sentences in zip(row, [*dialogue.history, (question,)], strict=False):
                round_[: len(sentences)] = [texts.add(text) for text in sentences]
        captions = np.array([texts.add(dialogue.caption or "") for dialogue in dialogues])
        split = Dialogues(
            texts.sentences(), np.arange(len(dialogues)), captions, table[..., QUESTION], table[..., ANSWER]
        )
        return self.network.corpus(split, self.features([dialogue.image for dialogue in dialogues]))


class _Texts:
    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def add(self, text: str) -> int:
        return self._numbers.setdefault(text, len(self._numbers))

    def sentences(self) -> Sentences:
        return Sentences(list(self._numbers), [normalise(text) for text in self._numbers])


def _able(test: Callable[[Any], bool]) -> str:
    return ", ".join(name for name, variant in VARIANTS.items() if test(variant.model_class()))
