"""The word embedding, which is also the decoder's last layer (FlipDial, section 4.1)."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from flipdial.data.vocabulary import PAD, UNKNOWN
from flipdial.models.softmax import chunks, log_probabilities, total_cross_entropy


def up_to_first_pad(sentences: Tensor) -> Tensor:
    """True for a sentence's words and for the pad that ends it."""
    return pad(sentences[..., :-1] != PAD, (1, 0), value=True)


def log_frequencies(words: Tensor, vocabulary: int) -> Tensor:
    counts = torch.bincount(words, minlength=vocabulary) + 1
    return (counts / counts.sum()).log()


class TiedWords(nn.Module):
    """States are (..., length, embedding) and sentences (..., length).

    Unless padding is scored, a sentence ends at its first pad, which counts as its last word.
    """

    def __init__(self, vocabulary: int, embedding: int, score_padding: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(vocabulary, embedding) * embedding**-0.5)
        self.bias = nn.Parameter(torch.zeros(vocabulary))
        self.score_padding = score_padding

    def forward(self, sentences: Tensor) -> Tensor:
        # Rows start at unit length, which suits the output; as inputs, they need unit entries.
        return nn.functional.embedding(sentences, self.weight) * float(self.weight.shape[1] ** 0.5)

    def scored(self, sentences: Tensor) -> Tensor:
        return torch.ones_like(sentences, dtype=torch.bool) if self.score_padding else up_to_first_pad(sentences)

    @torch.no_grad()
    def start_at_frequencies(self, sentences: Tensor) -> None:
        self.bias.copy_(log_frequencies(sentences[self.scored(sentences)], len(self.bias)))

    def total_cross_entropy(self, states: Tensor, sentences: Tensor) -> Tensor:
        scored = self.scored(sentences).flatten().nonzero()[:, 0]
        states = states.flatten(end_dim=-2).index_select(0, scored)
        return total_cross_entropy(states, self.weight, self.bias, sentences.flatten()[scored])

    def cross_entropy(self, states: Tensor, sentences: Tensor) -> Tensor:
        """Each sentence's cross-entropy under its own states: (...)."""
        scored = self.scored(sentences)
        logs = log_probabilities(states[scored], self.weight, self.bias, sentences[scored][:, None])
        return -logs.new_zeros(sentences.shape).masked_scatter(scored, logs).sum(dim=-1)

    def log_likelihood(self, states: Tensor, options: Tensor) -> Tensor:
        """log of each option's mean likelihood over the samples, with one projection for all the options.

        states: (rows, samples, length, embedding). options: (rows, options, length). Returns (rows, options).
        """
        samples = states.shape[1]
        targets = options.mT[:, None].expand(-1, samples, -1, -1)
        logs = log_probabilities(states, self.weight, self.bias, targets)
        by_sample = (logs * self.scored(options).mT[:, None]).sum(dim=2)
        return by_sample.logsumexp(dim=1) - by_sample.new_tensor(samples).log()

    def most_likely(self, states: Tensor) -> Tensor:
        """The likeliest known word at each position."""
        bias, flat = self.bias.clone(), states.flatten(end_dim=-2)
        bias[UNKNOWN] = -torch.inf
        best = [linear(flat[rows], self.weight, bias).argmax(dim=-1) for rows in chunks(flat, len(bias))]
        words = torch.cat(best).view(states.shape[:-1])
        return words if self.score_padding else words.masked_fill((words == PAD).cumsum(dim=-1) > 0, PAD)
