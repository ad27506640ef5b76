"""Lets an answer repeat words of its question or the caption: "day or night?" suggests "day"."""

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from flipdial.data.vocabulary import PAD
from flipdial.models.words import TiedWords, up_to_first_pad


class Copy(nn.Module):
    """Each position attends to those words and adds their embeddings, which are tied, so their probability rises."""

    WIDTH = 32

    def __init__(self, embedding: int) -> None:
        super().__init__()
        self.query = nn.Linear(embedding, self.WIDTH + 1)
        self.keys = nn.ModuleList(nn.Conv1d(embedding, self.WIDTH, 3, padding=1) for _ in ("question", "caption"))

    def forward(
        self, states: Tensor, questions: Tensor, captions: Tensor, dialogue: Tensor, words: TiedWords
    ) -> Tensor:
        """states: (answers, ..., embedding). questions: (answers, length). dialogue: (answers,), rows of captions."""

        def joined(of_question: Tensor, of_caption: Tensor) -> Tensor:
            return torch.cat([of_question, of_caption.index_select(0, dialogue)], dim=1)

        embedded = words(questions), words(captions)
        keys = joined(*(read(source.mT).mT for read, source in zip(self.keys, embedded, strict=True)))
        real = joined(up_to_first_pad(questions), captions != PAD)
        query, gate = self.query(states.flatten(1, -2)).split([self.WIDTH, 1], dim=-1)
        copied = gate * scaled_dot_product_attention(query, keys, joined(*embedded), real[:, None])
        return states + copied.view_as(states)
