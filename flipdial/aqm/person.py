"""GuessWhich with a person answering, for a saved model of any variant that can ask, over a small pool."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from flipdial.api import Dialogue, Model
from flipdial.aqm.belief import AnswerTable, update
from flipdial.aqm.guesswhich import ImageGame
from flipdial.aqm.questioners import Aqm, Offer
from flipdial.data.text import normalise

History = tuple[tuple[str, str], ...]

# Questions that are sampled, distinct ones that are weighed, and pictures that they are weighed on.
PROPOSED, WEIGHED, LEADING = 16, 6, 10


class PersonGame:
    """It keeps no player's state: the belief and the next question follow from what has been said."""

    def __init__(self, model: Model, features: np.ndarray) -> None:
        self.model, self.features = model, features
        self.belief = lru_cache(maxsize=1024)(self._belief)

    def question(self, history: History) -> str:
        """Of the questions that the model would ask, the one whose answer should tell it most."""
        belief = self.belief(history)
        leading, pictures = belief.topk(min(LEADING, belief.shape[1]), dim=1)
        dialogues = [Dialogue(self.features[picture], "", history) for picture in pictures[0].tolist()]
        about = [Dialogue(None, "", history)] if self.model.network.asks_blind else dialogues
        proposed = self.model.ask_batch((about * PROPOSED)[:PROPOSED], seed=len(history))
        asked = {normalise(question) for question, _ in history} | {""}
        questions = [each for each in dict.fromkeys(proposed) if normalise(each) not in asked][:WEIGHED] or proposed[:1]
        table = self._foresee(dialogues, questions)
        offer = Offer(torch.ones(1, len(questions), dtype=torch.bool), lambda: (table, leading.log_softmax(dim=1)))
        return questions[int(Aqm()(offer, 1))]

    def _belief(self, history: History) -> Tensor:
        """(1, pictures)"""
        if not history:
            return torch.zeros(1, len(self.features)).log_softmax(dim=1)
        earlier, (question, answer) = history[:-1], history[-1]
        dialogues = [Dialogue(features, "", earlier) for features in self.features]
        evidence = self._likelihoods(dialogues, [question] * len(dialogues), [[answer]] * len(dialogues))
        return update(self.belief(earlier), torch.tensor(evidence).T, ImageGame.most_evidence)

    def _foresee(self, dialogues: list[Dialogue], questions: list[str]) -> AnswerTable:
        """Over the answers that the model itself would give for these pictures, and one more for any other."""
        each = [question for question in questions for _ in dialogues]
        said = np.reshape(self.model.answer_batch(dialogues * len(questions), each, seed=0), (len(questions), -1))
        answers = [sorted(set(own)) for own in said.tolist() for _ in dialogues]
        logs = torch.full((len(each), max(map(len, answers))), -torch.inf)
        for row, own in zip(logs, self._likelihoods(dialogues * len(questions), each, answers), strict=True):
            row[: len(own)] = torch.tensor(own)
        return AnswerTable.with_any_other(logs.view(len(questions), len(dialogues), -1))

    def _likelihoods(
        self, dialogues: Sequence[Dialogue], questions: list[str], answers: list[list[str]]
    ) -> list[list[float]]:
        ranked = map(dict, self.model.rank_batch(dialogues, questions, answers))
        return [[scores[answer] for answer in own] for scores, own in zip(ranked, answers, strict=True)]
