"""Dialogues as one sequence without padding, and candidate answers as a tree of their prefixes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from flipdial.data.batches import Batch
from flipdial.data.vocabulary import PAD

CAPTION_ROLE, QUESTION_ROLE, ANSWER_ROLE = range(3)


class Packed(NamedTuple):
    """Room for the image's tokens, then the sentences end to end. A marker starts each sentence.

    words: (dialogues, positions), PAD at a marker. targets: the next word, PAD after a sentence's last.
    roles: which kind of sentence each position is in. starts: where that sentence's marker is.
    real: false after a dialogue's end. spoken: also false for the image.
    markers: (dialogues, 1 + 2 × rounds), the position of each sentence's marker.
    """

    words: Tensor
    targets: Tensor
    roles: Tensor
    starts: Tensor
    real: Tensor
    spoken: Tensor
    markers: Tensor


def sentence_number(round_: Any, slot: int) -> Any:
    return 1 + 2 * round_ + slot


def pack(batch: Batch, image_tokens: int = 0) -> Packed:
    length = max(batch.caption.shape[-1], batch.words.shape[-1])
    parts = (batch.caption[:, None], batch.words.flatten(1, 2))
    sentences = torch.cat([pad(part, (0, length - part.shape[-1]), value=PAD) for part in parts], dim=1)
    present = pad(batch.present.repeat_interleave(2, dim=1), (1, 0), value=True)
    kept = pad(sentences != PAD, (1, 0), value=True) & present[..., None]
    sizes = kept.sum(dim=2)
    ends = image_tokens + sizes.cumsum(dim=1)
    positions, markers = torch.arange(int(ends.max()), device=kept.device), ends - sizes
    real = positions < ends[:, -1:]
    spoken = real & (positions >= image_tokens)
    roles = sentences.new_tensor([CAPTION_ROLE, *[QUESTION_ROLE, ANSWER_ROLE] * batch.rounds])[:, None].expand_as(kept)

    def packed(values: Tensor) -> Tensor:
        return values.new_zeros(real.shape).masked_scatter(spoken, values[kept])

    words, targets = (packed(pad(sentences, sides, value=PAD)) for sides in ((1, 0), (0, 1)))
    return Packed(words, targets, packed(roles), packed(markers[..., None].expand_as(kept)), real, spoken, markers)


def gist_at_markers(embedded: Tensor, words: Tensor) -> Tensor:
    """At each marker, the words of the sentence that it ends, summed and scaled to one word's size. Elsewhere zeros."""
    marker = words == PAD
    # Counted across the whole batch. A word belongs to the marker that follows it.
    sentence = (marker.flatten().cumsum(dim=0) - marker.flatten().long()).view_as(words)
    sentence = (sentence + torch.arange(len(words), device=words.device)[:, None]).flatten()
    counted = torch.cat([embedded, torch.ones_like(embedded[..., :1])], dim=2) * ~marker[..., None]
    sums = counted.new_zeros(len(sentence) + len(words), counted.shape[2]).index_add(0, sentence, counted.flatten(0, 1))
    sums = sums.index_select(0, sentence).view_as(counted) * marker[..., None]
    return sums[..., :-1] / sums[..., -1:].clamp(min=1).sqrt()


class PrefixTree(NamedTuple):
    """One node for each prefix of a row's options.

    words, depths: (rows, nodes), a node's last word and how many come before it. real: false after a row's last node.
    paths: (rows, nodes, length), a node's ancestors up to its depth, where it is itself.
    parents: (rows, options, length + 1), the node that predicts each word, or -1 for the empty prefix.
    """

    words: Tensor
    depths: Tensor
    real: Tensor
    paths: Tensor
    parents: Tensor


def prefix_tree(options: Tensor) -> PrefixTree:
    """options: (rows, options, length). Neighbours share nodes, so sorted options make the smallest tree."""
    length = options.shape[2]
    differs = pad(options[:, 1:] != options[:, :-1], (0, 0, 1, 0), value=True).cumsum(dim=2) > 0
    is_node = (differs & (options != PAD)).flatten(1)
    node = (is_node.cumsum(dim=1) * is_node).view_as(options).cummax(dim=1).values - 1

    size = max(1, int(is_node.sum(dim=1).max()))
    cells = (~is_node).byte().argsort(dim=1, stable=True)[:, :size]
    paths = node.gather(1, (cells // length)[..., None].expand(-1, -1, length)).clamp(min=0)
    # The network cannot be given nothing, so a row of blank options has one node, which nothing follows.
    real = torch.arange(size, device=options.device) < is_node.sum(dim=1, keepdim=True).clamp(min=1)
    return PrefixTree(options.flatten(1).gather(1, cells), cells % length, real, paths, pad(node, (1, 0), value=-1))
