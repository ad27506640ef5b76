"""The belief about which candidate is the target, as log-probabilities, and what a question should do to it."""

import torch
from torch import Tensor
from torch.nn.functional import threshold

# The most, in nats, that one answer can count against a candidate, however sure the model of the answerer is.
MOST_EVIDENCE = 14.0
# Candidates below this log-probability cannot change a sum, and would slow it with denormal numbers.
NEGLIGIBLE = -40.0


def update(belief: Tensor, evidence: Tensor, most: float = MOST_EVIDENCE) -> Tensor:
    """The posterior (Eq. 6). evidence: (games, candidates), the log-likelihood of the answer that was given.

    An answer that the model thought impossible leaves the belief whole, and rules no candidate out for good.
    """
    best = evidence.amax(dim=1, keepdim=True).nan_to_num(neginf=0.0)
    return (evidence - best).clamp_(min=-most).add_(belief).log_softmax(dim=1)


def guess(belief: Tensor) -> Tensor:
    return belief.argmax(dim=1)


class AnswerTable:
    """A model of the answerer: log p(answer | candidate, question).

    logs: (questions, candidates, answers) for all games, or (games, questions, candidates, answers).
    """

    def __init__(self, logs: Tensor) -> None:
        self.shared, (self.questions, _, self.answers) = logs.ndim == 3, logs.shape[-3:]
        self.logs = logs.mT.contiguous()
        chances = threshold(logs, NEGLIGIBLE, -torch.inf).exp()
        entropy = torch.special.entr(chances).sum(dim=-1, keepdim=True)
        # Side by side, so that one product with the belief gives both sums over the candidates.
        self._columns = torch.cat([chances, entropy], dim=-1).transpose(-3, -2).flatten(-2).contiguous()

    @classmethod
    def with_any_other(cls, logs: Tensor) -> "AnswerTable":
        """For answers that are only the likeliest of many: one more stands for all the rest."""
        return cls(torch.cat([logs, (1 - logs.exp().sum(dim=-1, keepdim=True)).clamp(min=0).log()], dim=-1))

    def of_games(self, games: Tensor) -> "AnswerTable":
        return self if self.shared else AnswerTable(self.logs[games].mT)

    def evidence(self, questions: Tensor, answers: Tensor) -> Tensor:
        """(games, candidates), given each game's question and answer."""
        games = () if self.shared else (torch.arange(len(questions), device=questions.device),)
        return self.logs[(*games, questions, answers)]

    def predict(self, belief: Tensor) -> tuple[Tensor, Tensor]:
        """Each answer's probability (Eq. 7), (games, questions, answers), and each question's information gain.

        The gain (Eq. 5), in nats, is the entropy of the answer less its mean entropy given the candidate.
        """
        weights = threshold(belief, NEGLIGIBLE, -torch.inf).exp_()
        sums = weights @ self._columns if self.shared else (weights[:, None] @ self._columns)[:, 0]
        answers, entropy = sums.view(len(belief), self.questions, -1).split([self.answers, 1], dim=2)
        return answers, torch.special.entr(answers).sum(dim=2) - entropy[..., 0]
