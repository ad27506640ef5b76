"""How the transformer sees an image."""

import torch
from torch import Tensor, nn

from flipdial.models.whiten import Whiten
from flipdial.settings import TransformerSettings

DAMPING, POWER = 2.0, 1 / 3


class Sight(nn.Module):
    """Turns features into image tokens, and into a view that the network's output is multiplied with.

    The product tells whether the image shows what the words name, which attention alone is slow to learn.
    """

    def __init__(self, settings: TransformerSettings, features: int, width: int) -> None:
        super().__init__()
        matches = settings.image_matches
        self.whiten = Whiten(features, settings.image_components, DAMPING, POWER)
        self.dropout = nn.Dropout(settings.image_dropout)
        self.tokens = nn.Linear(self.whiten.size, settings.image_tokens * width) if settings.image_tokens else None
        self.view = nn.Sequential(nn.Linear(self.whiten.size, matches), nn.GELU(), nn.Linear(matches, matches))
        self.query = nn.Sequential(nn.Linear(3 * width, matches // 2), nn.GELU(), nn.Linear(matches // 2, matches))
        self.match = nn.Linear(matches, width, bias=False)
        self.width, self.blind = width, settings.blind
        # The image starts out changing nothing. Its tokens cannot be zero too: in a deep base, the gradient of
        # each layer's norm would multiply up until it overflowed.
        nn.init.zeros_(self.match.weight)
        if self.tokens:
            nn.init.zeros_(self.tokens.weight)
            nn.init.normal_(self.tokens.bias)

    def forward(self, features: Tensor) -> tuple[Tensor | None, Tensor]:
        """The tokens, (dialogues, tokens, width), and the view, (dialogues, 1, size).

        NaN features mean that the image is not to be seen.
        """
        unseen = features.isnan().any(dim=1, keepdim=True)
        if self.training:
            unseen = unseen | (torch.rand(unseen.shape, device=unseen.device) < self.blind)
        seen = self.dropout(self.whiten(features).masked_fill(unseen, 0))
        return self.tokens(seen).unflatten(1, (-1, self.width)) if self.tokens else None, self.view(seen)[:, None]

    def fuse(self, states: Tensor, words: Tensor, leads: Tensor, views: Tensor) -> Tensor:
        """The network's output, its input, and its input at the sentence's start, each (dialogues, tokens, width).

        views: (dialogues, views, size). Returns (dialogues, views, tokens, width).
        """
        query = self.query(torch.cat([states, words, leads], dim=2))
        return states[:, None] + self.match(query[:, None] * views[:, :, None])
