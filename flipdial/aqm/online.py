"""Online learning (AQM, appendix E): the model of the answerer adapts to a new answerer, from its answers alone."""

from collections import deque

import torch
from torch import Tensor

from flipdial.aqm.belief import AnswerTable

REMEMBERED_BATCHES, ITERATIONS = 10, 15
# Before any game, as if each answer had been heard this often as expected, and this often as each of the others.
AS_EXPECTED, OTHERWISE = 3.0, 0.05


class Adaptation:
    """Learns `confusion`, (answers, answers): how often the answerer gives each answer where the model expects another.

    It is fitted by expectation maximisation to the latest games, with the target of each unknown.
    """

    def __init__(self, answers: int, device: torch.device | None = None) -> None:
        self._pseudo = torch.eye(answers, device=device) * AS_EXPECTED + OTHERWISE
        self.confusion = torch.eye(answers, device=device)
        self._games: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=REMEMBERED_BATCHES)

    def adapted(self, table: AnswerTable) -> AnswerTable:
        return AnswerTable((table.logs.mT.exp() @ self.confusion).log())

    def learn(self, table: AnswerTable, prior: Tensor, history: list[tuple[Tensor, Tensor]]) -> None:
        """table: the model before adapting. history: each turn's questions and answers, from a `TableGame`."""
        if not history:
            return
        expected = torch.stack(
            [
                torch.stack([table.evidence(asked, torch.full_like(asked, each)) for each in range(table.answers)], 2)
                for asked, _ in history
            ],
            dim=1,
        ).exp()
        self._games.append((prior.log_softmax(dim=1), expected, torch.stack([heard for _, heard in history], dim=1)))
        # From the present fit alone, it would explain a contrary answerer away with the wrong candidates.
        starts = _rows_to_one(self._pseudo * 0.01 + self.confusion), _rows_to_one(torch.ones_like(self.confusion))
        self.confusion = max(map(self._fit, starts), key=lambda fitted: fitted[1])[0]

    def _fit(self, confusion: Tensor) -> tuple[Tensor, float]:
        """The fit from this start, and its log-posterior."""
        for _ in range(ITERATIONS):
            counts, score = self._pseudo.clone(), (self._pseudo * confusion.log()).sum()
            for prior, expected, heard in self._games:
                joint = expected * confusion.T[heard][:, :, None]  # (games, turns, candidates, expected answers)
                likelihood = joint.sum(dim=3).clamp(min=1e-30)
                posterior = prior + likelihood.log().sum(dim=1)
                score += posterior.logsumexp(dim=1).sum()
                shares = (joint * (posterior.softmax(dim=1)[:, None] / likelihood)[..., None]).sum(dim=2)
                counts.index_add_(1, heard.flatten(), shares.flatten(0, 1).T)
            confusion = _rows_to_one(counts)
        return confusion, float(score)


def _rows_to_one(counts: Tensor) -> Tensor:
    return counts / counts.sum(dim=1, keepdim=True)
