"""The transformer's network at work: it reads dialogues, scores sentences, and writes them word by word."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, pad

from flipdial.data.batches import Batch
from flipdial.data.vocabulary import PAD
from flipdial.models.context import Context, attach
from flipdial.models.heads import Pointer, TwoLevelSoftmax
from flipdial.models.language import Language
from flipdial.models.packing import QUESTION_ROLE, Packed, gist_at_markers, pack, prefix_tree
from flipdial.models.sight import Sight
from flipdial.models.words import up_to_first_pad
from flipdial.settings import TransformerSettings

TINY = 1e-30  # keeps the logarithm of a probability, and its gradient, finite


@dataclass
class Reading:
    """Dialogues that have been read up to a marker, which starts the sentence at hand.

    lead, state: (dialogues, width), the network's input and output there. view: (dialogues, 1, size), from `Sight`.
    """

    context: Context
    lead: Tensor
    state: Tensor
    view: Tensor

    def branch(self, dialogues: Tensor) -> "Reading":
        context = self.context.branch(dialogues, self.context.length[dialogues])
        return Reading(context, self.lead[dialogues], self.state[dialogues], self.view[dialogues])


@dataclass
class WholeReading:
    """inputs, states: (dialogues, positions, width)"""

    packed: Packed
    context: Context
    inputs: Tensor
    states: Tensor
    view: Tensor

    def at(self, dialogues: Tensor, sentences: Tensor | int) -> Reading:
        """Copies of some dialogues as they stood at the start of those sentences. The caption is sentence 0."""
        markers = self.packed.markers[dialogues, sentences]
        context = self.context.branch(dialogues, markers + 1)
        return Reading(context, self.inputs[dialogues, markers], self.states[dialogues, markers], self.view[dialogues])


class Reader(nn.Module):
    rows: Tensor
    speakable: Tensor
    scale: Tensor

    def __init__(self, settings: TransformerSettings, language: Language, features: int) -> None:
        super().__init__()
        self.network = language.network
        attach(self.network)
        self.register_buffer("rows", language.rows, persistent=False)
        self.register_buffer("speakable", language.speakable, persistent=False)
        words = self.network.get_input_embeddings().weight.detach()
        (size, width), starts = words.shape, language.markers
        self.register_buffer("scale", words.std())
        self.markers = nn.Parameter(words[self.rows[starts]] if starts else torch.randn(3, width) * self.scale)
        self.gist = nn.Parameter(torch.tensor(0.0 if settings.base else 1.0))
        self.softmax = TwoLevelSoftmax(size, width, size if settings.base else settings.frequent_words)
        self.pointer = Pointer(width) if settings.copy and not settings.base else None
        self.sight = Sight(settings, features, width) if settings.image else None

    def read(self, batch: Batch) -> WholeReading:
        tokens, view = self.sight(batch.image) if self.sight else (None, batch.image[:, None])
        packed = pack(batch, 0 if tokens is None else tokens.shape[1])
        inputs = self._embed(packed.words, packed.roles)
        if tokens is not None:
            inputs = torch.cat([self.scale * tokens, inputs[:, tokens.shape[1] :]], dim=1)
        context = Context(self.network, torch.zeros_like(batch.seeds))
        return WholeReading(packed, context, inputs, self._extend(context, inputs, packed.words, packed.real), view)

    def hear(self, reading: Reading, words: Tensor, next_slot: int) -> None:
        """Carry the reading through the sentence at hand, words: (dialogues, length), to the start of the next."""
        count = (words != PAD).sum(dim=1)
        words = pad(words[:, : int(count.max())], (0, 1), value=PAD)
        inputs = self._embed(words, torch.full_like(words, QUESTION_ROLE + next_slot))
        real = torch.arange(words.shape[1], device=words.device) <= count[:, None]
        states, marker = self._extend(reading.context, inputs, words, real), (torch.arange(len(words)).to(count), count)
        reading.lead, reading.state = inputs[marker], states[marker]

    def log_probabilities(self, whole: WholeReading, positions: Tensor) -> Tensor:
        """log p of the word that follows each of these positions, which are counted dialogue by dialogue."""
        packed = whole.packed
        leads = whole.inputs.gather(1, packed.starts[..., None].expand_as(whole.inputs))
        states = self._seen(whole.states, whole.inputs, leads, whole.view)
        return self._log_probability(
            whole.context, states, packed.starts, positions, packed.targets.flatten()[positions]
        )

    def likelihood(self, reading: Reading, options: Tensor) -> Tensor:
        """log p of options, (dialogues, options, length), as the sentence at hand."""
        return self.likelihood_by_view(reading, options, reading.view)[:, 0]

    def likelihood_by_view(self, reading: Reading, options: Tensor, views: Tensor) -> Tensor:
        """The same under each of views, (dialogues, views, size), in one pass: (dialogues, views, options)."""
        used = options[:, :, : max(1, int((options != PAD).sum(dim=2).max()))]
        tree, context, lead = prefix_tree(used), reading.context, reading.lead[:, None]
        inputs = self._embed(tree.words)
        states = torch.cat([reading.state[:, None], context.read(inputs, tree.real, tree)], dim=1)
        seen = self._seen(states, torch.cat([lead, inputs], dim=1), lead.expand_as(states), views)

        targets = pad(used, (0, 1), value=PAD)
        # A sentence that was cut to fit has no end to score.
        scored = up_to_first_pad(targets) & (torch.arange(targets.shape[2], device=used.device) < options.shape[2])
        scored, targets, parents = (
            each[:, None].expand(-1, views.shape[1], -1, -1) for each in (scored, targets, tree.parents)
        )
        after = scored.flatten(0, 1).nonzero()[:, 0] * states.shape[1] + parents[scored] + 1
        logs = self._log_probability(context, seen, context.length[:, None], after, targets[scored])
        return logs.new_zeros(scored.shape).masked_scatter(scored, logs).sum(dim=3)

    def sample(self, reading: Reading, noise: Tensor, temperature: float) -> Tensor:
        """The sentence at hand, with at most as many words as a row has normal noise. The reading stays where it is."""
        words, context, lead = torch.full_like(noise, PAD, dtype=torch.long), reading.context, reading.lead[:, None]
        start, going = context.length, torch.ones_like(words[:, 0], dtype=torch.bool)
        inputs, states = lead, reading.state[:, None]
        for position, luck in enumerate(torch.special.ndtr(noise).clamp(min=1e-9).T):
            chances = self._distribution(context, self._seen(states, inputs, lead, reading.view), start, going)
            logits = chances.clamp(min=TINY).log().masked_fill(~self.speakable, -torch.inf)
            if position == 0:
                logits[:, PAD] = -torch.inf
            if temperature:
                cumulative = (logits / temperature).softmax(dim=1).cumsum(dim=1)
                words[going, position] = (cumulative < luck[going, None] * cumulative[:, -1:]).sum(dim=1)
            else:
                words[going, position] = logits.argmax(dim=1)
            going = words[:, position] != PAD
            if not going.any():
                break
            states = context.read(inputs := self._embed(words[:, position, None]), going[:, None])
            context.advance()
        context.length = start
        return words

    def _embed(self, words: Tensor, roles: Tensor | None = None) -> Tensor:
        """Given roles, a PAD among the words is the marker that starts a sentence of that role.

        A marker also carries the gist of the sentence before, so that an answer starts out knowing its question.
        """
        embedded = self.network.get_input_embeddings()(self.rows[words])
        if roles is not None:
            embedded = torch.where((words == PAD)[..., None], embedding(roles, self.markers), embedded)
            embedded = embedded + self.gist * gist_at_markers(embedded, words)
        return embedded

    def _extend(self, context: Context, inputs: Tensor, words: Tensor, real: Tensor) -> Tensor:
        states = context.read(inputs, real)
        if self.pointer:
            context.keep("pointed", self.pointer.key(states))
            context.keep("words", words)
        context.advance()
        return states

    def _seen(self, states: Tensor, inputs: Tensor, leads: Tensor, views: Tensor) -> Tensor:
        """The states that predict words, after a look at each view: (dialogues, views × tokens, width)."""
        if not self.sight:
            return states
        return self.sight.fuse(states, inputs / self.scale, leads / self.scale, views).flatten(1, 2)

    def _shares(self, context: Context, states: Tensor, start: Tensor) -> tuple[Tensor, Tensor]:
        """The pointer's shares among the words before each state's `start`, and those words."""
        assert self.pointer
        slots = int(start.max())
        words = context.kept["words"][:, :slots]
        earlier = torch.arange(slots, device=words.device) < start[..., None]
        allowed = earlier & (self.speakable[words] & (words != PAD))[:, None]
        return self.pointer(states, context.kept["pointed"][:, :slots], allowed), words

    def _log_probability(self, context: Context, states: Tensor, start: Tensor, after: Tensor, words: Tensor) -> Tensor:
        """log p of each word. after: which of states, (dialogues, tokens, width) counted row by row, it follows."""
        weight = self.network.get_output_embeddings().weight
        logs: Tensor = self.softmax(states.flatten(0, 1), weight, after, self.rows[words])
        if not self.pointer:
            return logs
        shares, earlier = self._shares(context, states, start)
        shares = shares.flatten(0, 1).index_select(0, after)
        copied = (shares[:, :-1] * (earlier[after // states.shape[1]] == words[:, None])).sum(dim=1)
        return torch.logaddexp(logs + shares[:, -1].clamp(min=TINY).log(), copied.clamp(min=TINY).log())

    def _distribution(self, context: Context, states: Tensor, start: Tensor, rows: Tensor) -> Tensor:
        """p of every word after these rows of states, (dialogues, 1, width)."""
        chances = self.softmax.distribution(states[rows, 0], self.network.get_output_embeddings().weight)[:, self.rows]
        if not self.pointer:
            return chances
        shares, earlier = self._shares(context, states, start[:, None])
        return (chances * shares[rows, 0, -1:]).scatter_add(1, earlier[rows], shares[rows, 0, :-1])
