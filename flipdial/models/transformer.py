"""One causal language model over image tokens, the caption, questions and answers.

It trains on whole dialogues in one pass. To rank, it reads a dialogue once, and then each round's candidates as one
tree of their prefixes, which gives their exact likelihoods. It can also write a caption, and ask without the image.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from flipdial.data.batches import ANSWER, QUESTION, Batch, Corpus
from flipdial.data.dialogues import Sentences
from flipdial.data.shape import Shape
from flipdial.data.vectors import WordVectors
from flipdial.data.vocabulary import PAD, Vocabulary
from flipdial.models.base import OTHER_NOISE, DialogueModel, Loss, Sampling, Transcript, Written
from flipdial.models.calibration import Calibration
from flipdial.models.language import Language, NewLanguage, PretrainedLanguage
from flipdial.models.packing import CAPTION_ROLE, sentence_number
from flipdial.models.reader import Reader, Reading, WholeReading
from flipdial.models.words import log_frequencies, up_to_first_pad
from flipdial.settings import TransformerSettings

# Options whose trees are read at once: what stays in a CPU's cache, and what keeps a GPU busy.
CPU_OPTIONS, GPU_OPTIONS = 400, 12_800
FEWEST_OPTIONS = 8  # that a round counts as, since each also takes a copy of its history


class TransformerModel(DialogueModel):
    protocols = ("likelihood", "calibrated", "w2v-true-history", "w2v-own-history", "two-way-iterative")
    writes_captions = asks_blind = True
    settings: TransformerSettings

    def __init__(
        self,
        settings: TransformerSettings,
        shape: Shape,
        vocabulary: Vocabulary,
        vectors: WordVectors,
        saved: Path | None = None,
    ) -> None:
        super().__init__(settings, shape, vocabulary, vectors)
        self.language: Language = (
            PretrainedLanguage(settings.base, saved) if settings.base else NewLanguage(settings, vocabulary, vectors)
        )
        self.reader = Reader(settings, self.language, shape.features)
        self.calibration = Calibration(len(self.language.rows))

    @classmethod
    def from_folder(
        cls, settings: TransformerSettings, shape: Shape, vocabulary: Vocabulary, vectors: WordVectors, folder: Path
    ) -> "TransformerModel":
        return cls(settings, shape, vocabulary, vectors, folder)

    def save_extras(self, folder: Path) -> None:
        self.language.save(folder)

    def encode(self, sentences: Sentences, length: int) -> np.ndarray:
        return self.language.encode(sentences, length)

    def text(self, ids: list[int]) -> str:
        return self.language.decode(ids)

    def pretrained_parameters(self) -> list[nn.Parameter]:
        return list(self.reader.network.parameters()) if self.settings.base else []

    def hidden_matrices(self) -> list[nn.Parameter]:
        parts = [] if self.settings.base else [self.reader.network.base_model.layers, self.reader.sight]
        return [matrix for part in parts if part for matrix in part.parameters() if matrix.ndim == 2]

    def compilable(self) -> list[nn.Module]:
        return [part for part in self.reader.network.modules() if type(part).__name__.endswith(("MLP", "RMSNorm"))]

    @torch.no_grad()
    def fit_statistics(self, train: Corpus) -> None:
        super().fit_statistics(train)
        self.calibration.count(train.spoken(ANSWER).long())
        if not self.settings.base:
            spoken = train.spoken()
            self.reader.softmax.start_at(log_frequencies(spoken[up_to_first_pad(spoken)], len(self.language.rows)))

    def forward(self, batch: Batch, progress: float) -> Loss:
        whole = self._read(batch)
        packed = whole.packed
        no_caption = (packed.roles == CAPTION_ROLE) & (self.visible_caption(batch)[:, :1] == PAD)
        scored = (packed.spoken & ~no_caption).flatten().nonzero()[:, 0]
        logs, roles = self.reader.log_probabilities(whole, scored), packed.roles.flatten()[scored]
        weights = logs.new_tensor([self.settings.caption_weight, self.settings.question_weight, 1.0])
        ce = -(logs.detach() * (roles != CAPTION_ROLE)).sum()
        return Loss(-(logs * weights[roles]).sum(), ce, torch.zeros_like(ce))

    def score(self, batch: Batch, places: Tensor, options: Tensor, protocol: str, sampling: Sampling) -> Tensor:
        whole, scores = self._read(batch), []
        size = max(1, (CPU_OPTIONS if options.is_cpu else GPU_OPTIONS) // max(options.shape[1], FEWEST_OPTIONS))
        order = places[:, 1].argsort(stable=True)  # so that histories of like length are padded together
        for rows in order.split(size):
            reading = whole.at(places[rows, 0], sentence_number(places[rows, 1], ANSWER))
            scores.append(self.reader.likelihood(reading, options[rows]))
        return torch.cat(scores)[order.argsort()]

    def write(self, batch: Batch, slot: int, sampling: Sampling) -> Written:
        reading, words = self.read_up_to(batch, sentence_number(batch.rounds - 1, slot)), batch.words[:, -1:].clone()
        words[:, 0, slot] = self._sample(reading, batch, slot, self.shape.length, sampling)

        def cross_entropy(truth: Tensor) -> Tensor:
            return pad(-self.reader.likelihood(reading, truth[:, :, slot]), (slot, 1 - slot))[:, None]

        return Written(words, cross_entropy)

    def converse(self, batch: Batch, slots: tuple[int, ...], own_history: bool, sampling: Sampling) -> Transcript:
        """As the base's, but each sentence is read once instead of once for every later round."""
        reading = self.read_up_to(batch.before(0, QUESTION), sentence_number(0, QUESTION))
        words, cross_entropy = batch.words.clone(), torch.zeros(batch.words.shape[:3], device=self.device)
        for round_ in range(batch.rounds):
            going, so_far = batch.present[:, round_], batch.between(0, round_ + 1)
            for slot in (QUESTION, ANSWER):
                true = batch.words[:, round_, slot]
                if slot in slots:
                    cross_entropy[:, round_, slot] = -self.reader.likelihood(reading, true[:, None])[:, 0] * going
                    words[going, round_, slot] = self._sample(reading, so_far, slot, self.shape.length, sampling)[going]
                self.reader.hear(reading, words[:, round_, slot] if own_history else true, 1 - slot)
        return Transcript(replace(batch, words=words), words, cross_entropy)

    def describe(self, batch: Batch, sampling: Sampling) -> Tensor:
        return self._sample(self.read_up_to(batch, 0), batch, OTHER_NOISE, self.shape.caption_length, sampling)

    def read_up_to(self, batch: Batch, sentence: int) -> Reading:
        """The dialogues up to the start of that sentence, where the caption is sentence 0."""
        return self._read(batch.between(0, (sentence + 1) // 2)).at(
            torch.arange(len(batch), device=self.device), sentence
        )

    def _read(self, batch: Batch) -> WholeReading:
        return self.reader.read(replace(batch, caption=self.visible_caption(batch)))

    def _sample(self, reading: Reading, batch: Batch, slot: int, length: int, sampling: Sampling) -> Tensor:
        temperature = 0 if sampling.greedy else self.settings.temperature
        return self.reader.sample(reading, sampling.for_writing(batch, slot, length), temperature)
