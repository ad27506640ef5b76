"""One causal language model over image tokens, the caption, questions and answers.

It trains on whole dialogues in one pass. To rank, it reads a dialogue once, and then each round's candidates as one
tree of their prefixes, which gives their exact likelihoods. It can also write a caption, and ask without the image.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, linear, pad

from flipdial.data.batches import ANSWER, Batch, Corpus, Shape
from flipdial.data.candidates import build_candidates
from flipdial.data.dialogues import ABSENT, Sentences
from flipdial.data.vectors import WordVectors
from flipdial.data.vocabulary import PAD, Vocabulary
from flipdial.models.base import DialogueModel, Loss, Sampling, Written
from flipdial.models.bigram import Bigram
from flipdial.models.language import Language, NewLanguage, PretrainedLanguage
from flipdial.models.packing import CAPTION_ROLE, Packed, pack, prefix_tree, sentence_number
from flipdial.models.softmax import log_normaliser, total_cross_entropy
from flipdial.models.whiten import Whiten
from flipdial.models.words import log_frequencies, up_to_first_pad
from flipdial.settings import TransformerSettings

CPU_TREES, GPU_TREES = 4, 128
CALIBRATION_DIALOGUES = 100
CALIBRATION_WEIGHTS = torch.linspace(0, 0.6, 7)
CAPTION_NOISE = 2  # names a stream of noise, beside those of QUESTION and ANSWER


class Memory(NamedTuple):
    """Dialogues that have been read. layers: each one's keys and values. states: (dialogues, positions, width).
    shown: (dialogues, width), what the image shows. markers: (dialogues, sentences), positions.
    """

    layers: list[tuple[Tensor, Tensor]]
    states: Tensor
    shown: Tensor
    markers: Tensor


class Sight(nn.Module):
    """Turns features into image tokens, and into a vector that every word is multiplied with.

    The product tells whether the image shows what a word names, which attention alone is slow to learn.
    """

    def __init__(self, settings: TransformerSettings, features: int, width: int) -> None:
        super().__init__()
        self.whiten, self.dropout = Whiten(features, settings.image_components), nn.Dropout(settings.image_dropout)
        self.project = nn.Linear(self.whiten.size, (settings.image_tokens + 2) * width)
        self.match = nn.Linear(width, width, bias=False)
        self.width, self.blind = width, settings.blind
        if settings.base:
            # The image starts out leaving the words alone. Its tokens cannot be zero too: the gradient of
            # each layer's norm would multiply up until it overflowed.
            nn.init.zeros_(self.project.weight)
            nn.init.zeros_(self.project.bias[: 2 * width])
            nn.init.normal_(self.project.bias[2 * width :])

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Features that are NaN mean that the image is not to be seen."""
        unseen = features.isnan().any(dim=1, keepdim=True)
        if self.training:
            unseen = unseen | (torch.rand(unseen.shape, device=unseen.device) < self.blind)
        vectors = self.project(self.dropout(self.whiten(features).masked_fill(unseen, 0))).unflatten(
            1, (-1, self.width)
        )
        return vectors[:, 2:], vectors[:, :2]


class TransformerModel(DialogueModel):
    protocols = ("likelihood", "calibrated", "w2v-true-history", "w2v-own-history", "two-way-iterative")
    writes_captions = asks_blind = True
    settings: TransformerSettings
    rows: Tensor
    calibration: Tensor
    scale: Tensor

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
            PretrainedLanguage(settings.base, saved) if settings.base else NewLanguage(settings, vocabulary)
        )
        self.network = self.language.network
        self.register_buffer("rows", self.language.rows, persistent=False)
        words = self.network.get_input_embeddings().weight.detach()
        self.register_buffer("scale", words.std())
        starts = (
            words[self.rows[self.language.markers]]
            if self.language.markers
            else torch.randn_like(words[:3]) * self.scale
        )
        self.markers = nn.Parameter(starts)
        self.bias = nn.Parameter(torch.zeros(len(words)))
        self.sight = Sight(settings, shape.features, words.shape[1]) if settings.image else None
        self.bigram = Bigram(len(self.rows))
        self.register_buffer("calibration", torch.zeros(()))

    @classmethod
    def from_folder(
        cls, settings: TransformerSettings, shape: Shape, vocabulary: Vocabulary, vectors: WordVectors, folder: Path
    ) -> "TransformerModel":
        return cls(settings, shape, vocabulary, vectors, folder)

    def save_extras(self, folder: Path) -> None:
        self.language.save(folder)

    def encode(self, sentences: Sentences, length: int) -> np.ndarray:
        return self.language.encode(sentences, length)

    def decode(self, ids: Tensor) -> list[str]:
        return [self.language.decode(row) for row in ids.reshape(-1, ids.shape[-1]).tolist()]

    def pretrained_parameters(self) -> list[nn.Parameter]:
        return list(self.network.parameters()) if self.settings.base else []

    def hidden_matrices(self) -> list[nn.Parameter]:
        return [] if self.settings.base else [p for p in self.network.base_model.layers.parameters() if p.ndim == 2]

    @torch.no_grad()
    def fit_statistics(self, train: Corpus) -> None:
        super().fit_statistics(train)
        self.bigram.fit(train.sentences[train.entries[..., ANSWER][train.entries[..., ANSWER] != ABSENT]].long())
        if not self.settings.base:
            spoken = train.sentences[train.entries[train.entries != ABSENT]]
            self.bias.copy_(log_frequencies(spoken[up_to_first_pad(spoken)], len(self.bias)))

    @torch.no_grad()
    def fit_to_dev(self, dev: Corpus) -> None:
        """Choose the calibration weight with the best MRR.

        The candidates are dev's own answers: among training answers, the bigram model would give the true one away.
        """
        candidates = build_candidates(dev.dialogues, dev.dialogues, seed=0)
        ids = torch.as_tensor(self.encode(candidates.sentences, self.shape.length), device=self.device).long()
        weights, total = CALIBRATION_WEIGHTS.to(self.device), 0
        for dialogue in range(min(len(dev), CALIBRATION_DIALOGUES)):
            own = candidates.select(candidates.dialogue == dialogue)
            places, options = ids.new_tensor([[0, round_] for round_ in own.round]), ids[own.options]
            scores = self.score(dev.batch(np.array([dialogue])), places, options, "likelihood", Sampling())
            scores = scores - weights[:, None, None] * self.bigram(options)
            total += (1 / (scores >= scores[:, np.arange(len(own)), own.truth, None]).sum(dim=2)).sum(dim=1)
        self.calibration.copy_(weights[torch.as_tensor(total).argmax()])

    # Reading

    def _embed(self, words: Tensor, shown: Tensor, roles: Tensor | None = None) -> Tensor:
        embedded = self.network.get_input_embeddings()(self.rows[words])
        if roles is not None:
            embedded = torch.where((words == PAD)[..., None], embedding(roles, self.markers), embedded)
        if self.sight:
            embedded = embedded + self.sight.match(embedded * shown[:, :1] + self.scale * shown[:, 1:])
        return embedded

    def _inputs(self, batch: Batch) -> tuple[Packed, Tensor, Tensor]:
        packed = pack(replace(batch, caption=self.visible_caption(batch)))
        tokens, shown = self.sight(batch.image) if self.sight else (None, batch.image)
        embedded = self._embed(packed.words, shown, packed.roles)
        return packed, embedded if tokens is None else torch.cat([self.scale * tokens, embedded], dim=1), shown

    def _states(
        self, embedded: Tensor, mask: Tensor | None = None, positions: Tensor | None = None, cache: Any = None
    ) -> Tensor:
        # By position, since releases of transformers differ in what they call the cache.
        output = self.network.base_model(None, mask, positions, cache, embedded, use_cache=cache is not None)
        return output.last_hidden_state

    def _head(self) -> tuple[Tensor, Tensor]:
        return self.network.get_output_embeddings().weight, self.bias

    def forward(self, batch: Batch, progress: float) -> Loss:
        packed, embedded, _ = self._inputs(batch)
        # Padding comes last, so the causal mask alone keeps it unseen.
        states = self._states(embedded)[:, -packed.words.shape[1] :]
        no_caption = (packed.roles == CAPTION_ROLE) & (packed.targets[:, :1] == PAD)
        weights = (self.settings.caption_weight, self.settings.question_weight, 1.0)
        objective = ce = states.new_zeros(())
        for role, weight in enumerate(weights):
            scored = (packed.real & ~no_caption & (packed.roles == role)).flatten().nonzero()[:, 0]
            targets = self.rows[packed.targets.flatten()[scored]]
            total = total_cross_entropy(states.flatten(0, 1).index_select(0, scored), *self._head(), targets)
            objective, ce = objective + weight * total, ce + total.detach() * (role != CAPTION_ROLE)
        return Loss(objective, ce, torch.zeros_like(ce))

    def _read(self, batch: Batch) -> Memory:
        packed, embedded, shown = self._inputs(batch)
        cache = _new_cache()
        states = self._states(embedded, cache=cache)
        markers = packed.markers + embedded.shape[1] - packed.words.shape[1]
        return Memory([(layer.keys, layer.values) for layer in cache.layers], states, shown, markers)

    def _continuation(self, memory: Memory, dialogues: Tensor, sentences: Tensor | int) -> "Continuation":
        return Continuation(self, memory, dialogues, memory.markers[dialogues, sentences])

    # Ranking

    def score(self, batch: Batch, places: Tensor, options: Tensor, protocol: str, sampling: Sampling) -> Tensor:
        scores = self._likelihood(self._read(batch), places[:, 0], sentence_number(places[:, 1], ANSWER), options)
        return scores - self.calibration * self.bigram(options) if protocol == "calibrated" else scores

    def _likelihood(self, memory: Memory, dialogues: Tensor, sentences: Tensor, options: Tensor) -> Tensor:
        """log p of options, (rows, options, length), each row's as that sentence of that dialogue."""
        weight, bias = self._head()
        size, scores = (CPU_TREES if options.is_cpu else GPU_TREES) * max(1, 100 // options.shape[1]), []
        for rows in torch.arange(len(options), device=options.device).split(size):
            used = options[rows, :, : max(1, int((options[rows] != PAD).sum(dim=2).max()))]
            tree, after = prefix_tree(used), self._continuation(memory, dialogues[rows], sentences[rows])
            states = torch.cat([after.state[:, None], after.read(tree.words, tree.depths, tree.sees)], dim=1)
            targets = pad(used, (0, 1), value=PAD)
            # A sentence that was cut to fit has no end to score.
            scored = up_to_first_pad(targets) & (torch.arange(targets.shape[2], device=used.device) < options.shape[2])
            row, parent, word = scored.nonzero()[:, 0], tree.parents[scored] + 1, self.rows[targets[scored]]
            logs = (states[row, parent] * weight[word]).sum(dim=1) + bias[word]
            logs = logs - log_normaliser(states.flatten(0, 1), weight, bias).view(states.shape[:2])[row, parent]
            scores.append(logs.new_zeros(scored.shape).masked_scatter(scored, logs).sum(dim=2))
        return torch.cat(scores)

    # Writing

    def write(self, batch: Batch, slot: int, sampling: Sampling) -> Written:
        memory, everyone = self._read(batch), torch.arange(len(batch), device=self.device)
        sentence = torch.full_like(everyone, sentence_number(batch.rounds - 1, slot))
        words = batch.words[:, -1:].clone()
        noise = sampling.for_writing(batch, slot, self.shape.length)
        words[:, 0, slot] = self._sample(self._continuation(memory, everyone, sentence), noise, sampling.greedy)

        def cross_entropy(truth: Tensor) -> Tensor:
            return pad(-self._likelihood(memory, everyone, sentence, truth[:, :, slot]), (slot, 1 - slot))[:, None]

        return Written(words, cross_entropy)

    def describe(self, batch: Batch, sampling: Sampling) -> Tensor:
        start = self._continuation(self._read(batch), torch.arange(len(batch), device=self.device), 0)
        return self._sample(
            start, sampling.for_writing(batch, CAPTION_NOISE, self.shape.caption_length), sampling.greedy
        )

    def _sample(self, after: "Continuation", noise: Tensor, greedy: bool) -> Tensor:
        """A sentence for each row, with at most as many words as the row has noise."""
        words, state = torch.full_like(noise, PAD, dtype=torch.long), after.state
        going = torch.ones_like(words[:, 0], dtype=torch.bool)
        for position, chance in enumerate(torch.special.ndtr(noise).T):
            logits = linear(state, *self._head())[:, self.rows]
            logits[:, (self.rows == self.rows[PAD]).nonzero()[1:, 0]] = -torch.inf  # the end has one id
            logits[:, self.language.unspoken + [PAD] * (position == 0)] = -torch.inf
            if greedy or not self.settings.temperature:
                word = logits.argmax(dim=1)
            else:
                cumulative = (logits / self.settings.temperature).softmax(dim=1).cumsum(dim=1)
                word = (cumulative < chance.clamp(min=1e-9)[:, None] * cumulative[:, -1:]).sum(dim=1)
            going &= word != PAD
            if not going.any():
                break
            words[:, position] = word * going
            sees = going.new_ones(len(words), 1, position + 1)
            state = after.read(word[:, None], torch.full_like(word[:, None], position), sees)[:, 0]
        return words


class Continuation:
    """Words that follow a sentence's marker. They see the dialogue up to there through the key-value cache."""

    def __init__(self, model: TransformerModel, memory: Memory, dialogues: Tensor, markers: Tensor) -> None:
        self.model, self.markers, self.shown = model, markers, memory.shown[dialogues]
        self.state = memory.states[dialogues, markers]
        self.past = torch.arange(int(markers.max()) + 1, device=markers.device) <= markers[:, None]
        self.cache = _new_cache()
        for layer, parts in enumerate(memory.layers):
            self.cache.update(*(part[dialogues, :, : self.past.shape[1]] for part in parts), layer)

    def read(self, words: Tensor, depths: Tensor, sees: Tensor) -> Tensor:
        """words, depths: (rows, words). sees: (rows, words, all the words read so far). Returns their states."""
        visible = torch.cat([self.past[:, None].expand(-1, words.shape[1], -1), sees], dim=2)
        mask, positions = torch.where(visible[:, None], 0.0, -torch.inf), self.markers[:, None] + 1 + depths
        return self.model._states(self.model._embed(words, self.shown), mask, positions, self.cache)


def _new_cache() -> Any:
    from transformers import DynamicCache

    return DynamicCache()
