"""One causal language model over image tokens, the caption, questions and answers.

It trains on whole dialogues in one pass. To rank, it reads a dialogue once, and then each round's candidates as one
tree of their prefixes, which gives their exact likelihoods. It can also write a caption, and ask without the image.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, pad

from flipdial.data.batches import ANSWER, QUESTION, Batch, Corpus, Shape
from flipdial.data.dialogues import Sentences
from flipdial.data.vectors import WordVectors
from flipdial.data.vocabulary import PAD, Vocabulary
from flipdial.models.base import OTHER_NOISE, DialogueModel, Loss, Sampling, Transcript, Written
from flipdial.models.calibration import Calibration
from flipdial.models.context import Context, attach
from flipdial.models.heads import Pointer, TwoLevelSoftmax
from flipdial.models.language import Language, NewLanguage, PretrainedLanguage
from flipdial.models.packing import (
    CAPTION_ROLE,
    QUESTION_ROLE,
    Packed,
    gist_at_markers,
    pack,
    prefix_tree,
    sentence_number,
)
from flipdial.models.sight import Sight
from flipdial.models.words import log_frequencies, up_to_first_pad
from flipdial.settings import TransformerSettings

# Options whose trees are read at once: what stays in a CPU's cache, and what keeps a GPU busy.
CPU_OPTIONS, GPU_OPTIONS = 400, 12_800


@dataclass
class Reading:
    """Dialogues that have been read up to the start of a sentence.

    state: (dialogues, width), which predicts its first word. lead: (dialogues, width), its marker as it was read.
    view: what `Sight` made of each image.
    """

    context: Context
    state: Tensor
    lead: Tensor
    view: Tensor

    def at(self, dialogues: Tensor, markers: Tensor) -> "Reading":
        """From a reading of whole dialogues, copies of some as they stood at these markers."""
        context = self.context.branch(dialogues, markers + 1)
        return Reading(context, self.state[dialogues, markers], self.lead[dialogues, markers], self.view[dialogues])


class TransformerModel(DialogueModel):
    protocols = ("likelihood", "calibrated", "w2v-true-history", "w2v-own-history", "two-way-iterative")
    writes_captions = asks_blind = True
    settings: TransformerSettings
    rows: Tensor
    speakable: Tensor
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
            PretrainedLanguage(settings.base, saved) if settings.base else NewLanguage(settings, vocabulary, vectors)
        )
        self.network = self.language.network
        attach(self.network)
        self.register_buffer("rows", self.language.rows, persistent=False)
        self.register_buffer("speakable", self.language.speakable, persistent=False)
        words = self.network.get_input_embeddings().weight.detach()
        (size, width), starts = words.shape, self.language.markers
        self.register_buffer("scale", words.std())
        self.markers = nn.Parameter(words[self.rows[starts]] if starts else torch.randn(3, width) * self.scale)
        self.gist = nn.Parameter(torch.tensor(0.0 if settings.base else 1.0))
        self.softmax = TwoLevelSoftmax(size, width, size if settings.base else settings.frequent_words)
        self.pointer = Pointer(width) if settings.copy and not settings.base else None
        self.sight = Sight(settings, shape.features, width) if settings.image else None
        self.calibration = Calibration(len(self.rows))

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

    def _lower_precision(self) -> AbstractContextManager[None]:
        """bfloat16, where the hardware has it. On a CPU it pays only for a network as large as a base."""
        if self.device.type == "cuda":
            fast = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            fast = bool(self.settings.base) and torch.cpu._is_avx512_bf16_supported()
        return torch.autocast(self.device.type, torch.bfloat16, enabled=fast and self.training)

    def pretrained_parameters(self) -> list[nn.Parameter]:
        return list(self.network.parameters()) if self.settings.base else []

    def hidden_matrices(self) -> list[nn.Parameter]:
        parts = [] if self.settings.base else [self.network.base_model.layers, self.sight]
        return [matrix for part in parts if part for matrix in part.parameters() if matrix.ndim == 2]

    @torch.no_grad()
    def fit_statistics(self, train: Corpus) -> None:
        super().fit_statistics(train)
        self.calibration.count(train.spoken(ANSWER).long())
        if not self.settings.base:
            spoken = train.spoken()
            self.softmax.start_at(log_frequencies(spoken[up_to_first_pad(spoken)], len(self.rows)))

    # Reading

    def _embed(self, words: Tensor, roles: Tensor | None = None) -> Tensor:
        """Given roles, a PAD among the words is the marker that starts a sentence of that role.

        A marker also carries the gist of the sentence before, so that an answer starts out knowing its question.
        """
        embedded = self.network.get_input_embeddings()(self.rows[words])
        if roles is not None:
            embedded = torch.where((words == PAD)[..., None], embedding(roles, self.markers), embedded)
            embedded = embedded + self.gist * gist_at_markers(embedded, words)
        return embedded

    def _seen(self, states: Tensor, embedded: Tensor, leads: Tensor, view: Tensor) -> Tensor:
        """The states that predict words: the network's, after a look at the image."""
        return self.sight.fuse(states, embedded / self.scale, leads / self.scale, view) if self.sight else states

    def _extend(self, context: Context, embedded: Tensor, words: Tensor, real: Tensor) -> Tensor:
        states = context.read(embedded, real)
        if self.pointer:
            context.keep("pointed", self.pointer.key(states))
            context.keep("words", words)
        context.advance()
        return states

    def _follow(
        self, reading: Reading, words: Tensor, real: Tensor, tree: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """The states after words of the sentence at hand."""
        embedded = self._embed(words)
        states = reading.context.read(embedded, real, tree)
        return self._seen(states, embedded, reading.lead[:, None].expand_as(embedded), reading.view)

    def _read_whole(self, batch: Batch) -> tuple[Packed, Reading]:
        """The dialogues in one pass. This reading has a state and a lead for every token."""
        packed = pack(
            replace(batch, caption=self.visible_caption(batch)), self.settings.image_tokens * bool(self.sight)
        )
        embedded, view = self._embed(packed.words, packed.roles), batch.image
        if self.sight:
            tokens, view = self.sight(batch.image)
            embedded = torch.cat([self.scale * tokens, embedded[:, self.settings.image_tokens :]], dim=1)
        context = Context(self.network, torch.zeros_like(batch.seeds))
        states = self._extend(context, embedded, packed.words, packed.real)
        leads = embedded.gather(1, packed.starts[..., None].expand_as(embedded))
        return packed, Reading(context, self._seen(states, embedded, leads, view), leads, view)

    def read(self, batch: Batch, sentence: int) -> Reading:
        """The dialogues up to the start of that sentence, where the caption is sentence 0."""
        packed, whole = self._read_whole(batch.between(0, (sentence + 1) // 2))
        return whole.at(torch.arange(len(batch), device=self.device), packed.markers[:, sentence])

    def hear(self, reading: Reading, words: Tensor, next_slot: int) -> None:
        """Carry the reading through the sentence at hand, words: (dialogues, length), to the start of the next."""
        count = (words != PAD).sum(dim=1, keepdim=True)
        words = pad(words[:, : int(count.max())], (0, 1), value=PAD)
        embedded = self._embed(words, torch.full_like(words, QUESTION_ROLE + next_slot))
        states = self._extend(
            reading.context, embedded, words, torch.arange(words.shape[1], device=self.device) <= count
        )
        marker = torch.arange(len(words), device=self.device)[:, None], count
        reading.lead = embedded[marker][:, 0]
        reading.state = self._seen(states[marker], embedded[marker], embedded[marker], reading.view)[:, 0]

    # The next word

    def _shares(self, context: Context, states: Tensor, start: Tensor) -> tuple[Tensor, Tensor]:
        """The pointer's shares among the words before each state's `start`, and those words."""
        assert self.pointer
        slots = int(start.max())
        words = context.kept["words"][:, :slots]
        allowed = (torch.arange(slots, device=self.device) < start[..., None]) & self.speakable[words][:, None]
        return self.pointer(states, context.kept["pointed"][:, :slots], allowed & (words != PAD)[:, None]), words

    def _log_probability(self, context: Context, states: Tensor, start: Tensor, after: Tensor, words: Tensor) -> Tensor:
        """log p of each word. after: which of states, (dialogues, tokens, width) counted row by row, it follows."""
        weight = self.network.get_output_embeddings().weight
        logs: Tensor = self.softmax(states.flatten(0, 1), weight, after, self.rows[words])
        if not self.pointer:
            return logs
        shares, earlier = self._shares(context, states, start)
        shares = shares.flatten(0, 1).index_select(0, after)
        copied = (shares[:, :-1] * (earlier[after // states.shape[1]] == words[:, None])).sum(dim=1)
        return torch.logaddexp(logs + shares[:, -1].clamp(min=1e-30).log(), copied.clamp(min=1e-30).log())

    def _distribution(self, reading: Reading, start: Tensor, states: Tensor, rows: Tensor) -> Tensor:
        """p of every word after these rows of states, (dialogues, width)."""
        chances = self.softmax.distribution(states[rows], self.network.get_output_embeddings().weight)[:, self.rows]
        if not self.pointer:
            return chances
        shares, earlier = self._shares(reading.context, states[:, None], start[:, None])
        return (chances * shares[rows, 0, -1:]).scatter_add(1, earlier[rows], shares[rows, 0, :-1])

    def forward(self, batch: Batch, progress: float) -> Loss:
        with self._lower_precision():
            return self._loss(batch)

    def _loss(self, batch: Batch) -> Loss:
        packed, whole = self._read_whole(batch)
        no_caption = (packed.roles == CAPTION_ROLE) & (self.visible_caption(batch)[:, :1] == PAD)
        scored = (packed.spoken & ~no_caption).flatten().nonzero()[:, 0]
        logs = self._log_probability(
            whole.context, whole.state, packed.starts, scored, packed.targets.flatten()[scored]
        )
        roles = packed.roles.flatten()[scored]
        weights = logs.new_tensor([self.settings.caption_weight, self.settings.question_weight, 1.0])
        ce = -(logs.detach() * (roles != CAPTION_ROLE)).sum()
        return Loss(-(logs * weights[roles]).sum(), ce, torch.zeros_like(ce))

    # Ranking

    def score(self, batch: Batch, places: Tensor, options: Tensor, protocol: str, sampling: Sampling) -> Tensor:
        packed, whole = self._read_whole(batch)
        scores = []
        for rows in _groups(options):
            dialogues = places[rows, 0]
            markers = packed.markers[dialogues, sentence_number(places[rows, 1], ANSWER)]
            scores.append(self.likelihood(whole.at(dialogues, markers), options[rows]))
        return torch.cat(scores)

    def likelihood(self, reading: Reading, options: Tensor) -> Tensor:
        """log p of options, (dialogues, options, length), as the sentence at hand."""
        used = options[:, :, : max(1, int((options != PAD).sum(dim=2).max()))]
        tree, context = prefix_tree(used), reading.context
        states = self._follow(reading, tree.words, tree.real, (tree.depths, tree.sees))
        states = torch.cat([reading.state[:, None], states], dim=1)
        targets = pad(used, (0, 1), value=PAD)
        # A sentence that was cut to fit has no end to score.
        scored = up_to_first_pad(targets) & (torch.arange(targets.shape[2], device=self.device) < options.shape[2])
        after = scored.nonzero()[:, 0] * states.shape[1] + tree.parents[scored] + 1
        logs = self._log_probability(context, states, context.length[:, None], after, targets[scored])
        return logs.new_zeros(scored.shape).masked_scatter(scored, logs).sum(dim=2)

    # Writing

    def write(self, batch: Batch, slot: int, sampling: Sampling) -> Written:
        reading, words = self.read(batch, sentence_number(batch.rounds - 1, slot)), batch.words[:, -1:].clone()
        words[:, 0, slot] = self.sample(reading, sampling.for_writing(batch, slot, self.shape.length), sampling.greedy)
        return Written(
            words, lambda truth: pad(-self.likelihood(reading, truth[:, :, slot]), (slot, 1 - slot))[:, None]
        )

    def converse(self, batch: Batch, slots: tuple[int, ...], own_history: bool, sampling: Sampling) -> Transcript:
        """As the base's, but each sentence is read once instead of once for every later round."""
        reading = self.read(batch.before(0, QUESTION), sentence_number(0, QUESTION))
        words, cross_entropy = batch.words.clone(), torch.zeros(batch.words.shape[:3], device=self.device)
        for round_ in range(batch.rounds):
            going = batch.present[:, round_]
            for slot in (QUESTION, ANSWER):
                true = batch.words[:, round_, slot]
                if slot in slots:
                    cross_entropy[:, round_, slot] = -self.likelihood(reading, true[:, None])[:, 0] * going
                    noise = sampling.for_writing(batch.between(0, round_ + 1), slot, self.shape.length)
                    words[:, round_, slot] = self.sample(reading, noise, sampling.greedy) * going[:, None]
                self.hear(reading, words[:, round_, slot] if own_history else true, 1 - slot)
        return Transcript(replace(batch, words=words), words, cross_entropy)

    def describe(self, batch: Batch, sampling: Sampling) -> Tensor:
        noise = sampling.for_writing(batch, OTHER_NOISE, self.shape.caption_length)
        return self.sample(self.read(batch, 0), noise, sampling.greedy)

    def sample(self, reading: Reading, noise: Tensor, greedy: bool) -> Tensor:
        """The sentence at hand, with at most as many words as a row has noise. The reading stays where it is."""
        words, context, states = torch.full_like(noise, PAD, dtype=torch.long), reading.context, reading.state
        start, going = context.length, torch.ones_like(words[:, 0], dtype=torch.bool)
        for position, luck in enumerate(torch.special.ndtr(noise).T):
            logits = self._distribution(reading, start, states, going).clamp(min=1e-30).log()
            logits.masked_fill_(~self.speakable, -torch.inf)
            if position == 0:
                logits[:, PAD] = -torch.inf
            if greedy or not self.settings.temperature:
                words[going, position] = logits.argmax(dim=1)
            else:
                cumulative = (logits / self.settings.temperature).softmax(dim=1).cumsum(dim=1)
                words[going, position] = (cumulative < luck[going, None].clamp(min=1e-9) * cumulative[:, -1:]).sum(
                    dim=1
                )
            going = words[:, position] != PAD
            if not going.any():
                break
            states = self._follow(reading, words[:, position, None], going[:, None])[:, 0]
            context.advance()
        context.length = start
        return words


def _groups(options: Tensor) -> tuple[Tensor, ...]:
    """The rows of options, (rows, options, length), in groups whose trees are read together."""
    size = max(1, (CPU_OPTIONS if options.is_cpu else GPU_OPTIONS) // max(options.shape[1], 8))
    return torch.arange(len(options), device=options.device).split(size)
