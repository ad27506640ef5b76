"""From the transformer's states to the probability of the next word."""

from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from flipdial.models.softmax import chunks

# Past this many logits, the backward pass works them out again instead of holding them.
HELD_LOGITS = 2**26


class TwoLevelSoftmax(nn.Module):
    """The first `frequent` words and "a rare word" share one softmax, and the rare words have a second.

    Few words of a text are rare, so the large second softmax is seldom needed. With no rare words it is a plain one.
    """

    def __init__(self, vocabulary: int, width: int, frequent: int) -> None:
        super().__init__()
        self.frequent, self.has_rare = min(frequent, vocabulary), frequent < vocabulary
        self.bias = nn.Parameter(torch.zeros(vocabulary))
        if self.has_rare:
            self.rare = nn.Linear(width, 1)
            nn.init.zeros_(self.rare.weight)

    @torch.no_grad()
    def start_at(self, log_frequencies: Tensor) -> None:
        self.bias.copy_(log_frequencies)
        if self.has_rare:
            self.rare.bias.copy_(log_frequencies[self.frequent :].logsumexp(dim=0))

    def _first(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        if not self.has_rare:
            return weight, self.bias
        words = slice(self.frequent)
        return torch.cat([weight[words], self.rare.weight]), torch.cat([self.bias[words], self.rare.bias])

    def forward(self, states: Tensor, weight: Tensor, after: Tensor, words: Tensor) -> Tensor:
        """log p of each of words, which follows the row of states, (states, width), that `after` names."""
        logs = _log_softmax_at(states, *self._first(weight), after, words.clamp(max=self.frequent))
        if not self.has_rare:
            return logs
        rare, rest = (words >= self.frequent).nonzero()[:, 0], slice(self.frequent, None)
        within = _log_softmax_at(states, weight[rest], self.bias[rest], after[rare], words[rare] - self.frequent)
        return logs.index_add(0, rare, within)

    def distribution(self, states: Tensor, weight: Tensor) -> Tensor:
        """p of every word, (states, vocabulary)."""
        first = linear(states, *self._first(weight)).softmax(dim=1)
        if not self.has_rare:
            return first
        within = linear(states, weight[self.frequent :], self.bias[self.frequent :]).softmax(dim=1)
        return torch.cat([first[:, :-1], first[:, -1:] * within], dim=1)


def _log_softmax_at(states: Tensor, weight: Tensor, bias: Tensor, after: Tensor, words: Tensor) -> Tensor:
    """Each state that some word follows is projected once, a chunk of states at a time."""
    used, place = after.unique(return_inverse=True)
    order = place.argsort(stable=True)
    states, place, words = states.index_select(0, used), place[order], words[order]

    def logs(part: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        return linear(part, weight, bias).float().log_softmax(dim=1)[rows, columns]

    if torch.is_grad_enabled() and len(states) * len(weight) > HELD_LOGITS:
        logs = partial(checkpoint, logs, use_reentrant=False)
    parts = list(chunks(states, len(weight)))
    edges = torch.searchsorted(place, place.new_tensor([part.start for part in parts] + [len(states)])).tolist()
    found = [
        logs(states[part], place[first:stop] - part.start, words[first:stop])
        for part, (first, stop) in zip(parts, pairwise(edges), strict=True)
    ]
    return torch.cat(found)[order.argsort()]


class Pointer(nn.Module):
    """Chooses between writing from the vocabulary and copying an earlier word (Merity et al., 2017).

    A small model is slow to learn that "cat or dog?" suggests "cat", and never learns it for a rare word.
    """

    SIZE = 32

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key = nn.Linear(width, self.SIZE + 1), nn.Linear(width, self.SIZE, bias=False)
        with torch.no_grad():
            self.query.weight.mul_(0.1)
            self.query.bias[-1] = 7  # outweighs a dialogue's worth of slots, so that copying starts out seldom

    def forward(self, states: Tensor, keys: Tensor, allowed: Tensor) -> Tensor:
        """The share of each slot, and last that of the vocabulary: (dialogues, states, slots + 1)."""
        query, own = self.query(states).split([self.SIZE, 1], dim=2)
        scores = (query @ keys.mT * self.SIZE**-0.5).masked_fill(~allowed, -torch.inf)
        return torch.cat([scores, own], dim=2).float().softmax(dim=2)
