"""The loop that all games share, and the game that a table of answers makes."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from flipdial.aqm.belief import MOST_EVIDENCE, AnswerTable, update
from flipdial.aqm.questioners import Offer, Questioner

# Given each game's question, its answer. It alone knows the targets.
Answerer = Callable[[Tensor], Tensor]


class Game(Protocol):
    """A batch of games, as the questioner sees them. prior: (games, candidates), -inf where a game has fewer."""

    prior: Tensor
    most_evidence: float

    def offer(self, belief: Tensor) -> Offer: ...

    def ask(self, questions: Tensor) -> Tensor:
        """Put one of the offered questions to each game's answerer. Returns its answer's log-likelihoods."""

    def exchange(self, game: int, turn: int) -> tuple[str, str]:
        """What was asked and answered, in words."""


class Turn(NamedTuple):
    """belief: (games, candidates), after the turn. asked: (games,), false for those that had stopped before it."""

    belief: Tensor
    asked: Tensor


@torch.no_grad()
def play(game: Game, questioner: Questioner, turns: int, confidence: float = 1.0) -> Iterator[Turn]:
    """A game stops once one candidate has more than `confidence` of the belief, or it has no question left."""
    belief = game.prior.log_softmax(dim=1)
    going = torch.ones(len(belief), dtype=torch.bool, device=belief.device)
    for turn in range(turns):
        if confidence < 1:
            going = going & (belief.amax(dim=1).exp() <= confidence)
        if not going.any():
            return
        offer = game.offer(belief)
        if not (going := going & offer.allowed.any(dim=1)).any():
            return
        after = update(belief, game.ask(questioner(offer, turns - turn)), game.most_evidence)
        belief = after if going.all() else torch.where(going[:, None], after, belief)
        yield Turn(belief, going)


class TableGame:
    """Games with fixed questions, none asked twice, whose answers do not depend on what was said before.

    fluency: (questions,), their probabilities under a language model. questions, answers: their words.
    """

    most_evidence = MOST_EVIDENCE

    def __init__(
        self,
        table: AnswerTable,
        prior: Tensor,
        answerer: Answerer,
        questions: Sequence[str] = (),
        answers: Sequence[str] = (),
        fluency: Tensor | None = None,
    ) -> None:
        self.table, self.prior, self._answerer, self._fluency = table, prior, answerer, fluency
        self._questions, self._answers = questions or range(table.questions), answers or range(table.answers)
        self._allowed = torch.ones(len(prior), table.questions, dtype=torch.bool, device=prior.device)
        self.history: list[tuple[Tensor, Tensor]] = []

    def offer(self, belief: Tensor) -> Offer:
        fluency = self._fluency
        return Offer(self._allowed, lambda: (self.table, belief), None if fluency is None else lambda: fluency)

    def ask(self, questions: Tensor) -> Tensor:
        self._allowed = self._allowed.scatter(1, questions[:, None], False)
        self.history.append((questions, self._answerer(questions)))
        return self.table.evidence(*self.history[-1])

    def exchange(self, game: int, turn: int) -> tuple[str, str]:
        question, answer = (int(part[game]) for part in self.history[turn])
        return str(self._questions[question]), str(self._answers[answer])
