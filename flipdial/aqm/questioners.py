"""Choosing the next question. A questioner is shown the belief and the questions on offer, and never the target."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from flipdial.aqm.belief import AnswerTable, update

UNLIKELY = 1e-3  # answers below this are not followed up
DISCOUNT = 0.999  # of two equal plans, prefer the one that learns sooner
BELIEFS_AT_ONCE = 256


@dataclass(frozen=True)
class Offer:
    """One turn's questions. allowed: (games, questions).

    foresee: gives the table of their answers, and the belief over that table's candidates. It may be costly.
    fluency: gives (games, questions), their probabilities under a language model, if the game has one.
    """

    allowed: Tensor
    foresee: Callable[[], tuple[AnswerTable, Tensor]]
    fluency: Callable[[], Tensor] | None = None


class Questioner(Protocol):
    def __call__(self, offer: Offer, turns_left: int) -> Tensor:
        """Which question each game asks."""


@dataclass(frozen=True)
class Aqm:
    """lookahead: the turns that it plans for. width: the best questions that it follows up at each of them.

    fluency: λ in Eq. 10, the weight of a question's probability under the language model.
    """

    lookahead: int = 1
    width: int = 3
    fluency: float = 0.0

    def __call__(self, offer: Offer, turns_left: int) -> Tensor:
        values = self.values(*offer.foresee(), offer.allowed, min(self.lookahead, turns_left))
        if self.fluency and offer.fluency:
            values = values + self.fluency * offer.fluency()
        return values.argmax(dim=1)

    def values(self, table: AnswerTable, belief: Tensor, allowed: Tensor, turns: int) -> Tensor:
        """The information expected from each question and the best ones after it, over `turns` turns (appendix D)."""
        answers, gain = table.predict(belief)
        gain = gain.masked_fill(~allowed, -torch.inf)
        if turns == 1:
            return gain
        values, questions = gain.topk(min(self.width, table.questions), dim=1)
        chances = answers.gather(1, questions[..., None].expand(-1, -1, table.answers))
        for branches in ((chances > UNLIKELY) & values.isfinite()[..., None]).nonzero().split(BELIEFS_AT_ONCE):
            game, tried, answer = branches.T
            own, question = table.of_games(game), questions[game, tried]
            after = update(belief[game], own.evidence(question, answer))
            later = self.values(own, after, allowed[game].scatter(1, question[:, None], False), turns - 1)
            expected = DISCOUNT * chances[game, tried, answer] * later.amax(dim=1).clamp(min=0)
            values.index_put_((game, tried), expected, accumulate=True)
        return torch.full_like(gain, -torch.inf).scatter(1, questions, values)


@dataclass(frozen=True)
class AtRandom:
    seed: int = 0

    @cached_property
    def _random(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.seed)

    def __call__(self, offer: Offer, turns_left: int) -> Tensor:
        luck = torch.rand(offer.allowed.shape, generator=self._random).to(offer.allowed.device)
        return (luck + offer.allowed).argmax(dim=1)


def in_order(offer: Offer, turns_left: int) -> Tensor:
    return offer.allowed.byte().argmax(dim=1)
