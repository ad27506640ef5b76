"""Keeping score. The targets are known here, and to the answerers, and nowhere else."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from flipdial.aqm.game import Game, play
from flipdial.aqm.questioners import Aqm, Questioner
from flipdial.aqm.results import GAMES
from flipdial.evaluation.metrics import mean_and_interval, ranking_metrics
from flipdial.files import write_json
from flipdial.settings import GameSettings, TableGameSettings

SAMPLE_GAMES, SHOWN_CANDIDATES = 3, 5

# What the report shows for a game's candidate: a "label", and a "picture" or an "image_id" if there is one.
Card = Callable[[int, int], dict[str, Any]]


@dataclass
class Entry:
    """One row of the results. wins, percentiles: for each batch, (turns + 1, games)."""

    wins: list[np.ndarray] = field(default_factory=list)
    percentiles: list[np.ndarray] = field(default_factory=list)
    questions_asked: int = 0
    seconds: float = 0.0


def planners(settings: TableGameSettings) -> dict[str, Questioner]:
    """The greedy questioner, and one that looks ahead if the settings ask for it."""
    ahead = {"aqm-lookahead": Aqm(settings.lookahead, settings.lookahead_width)} if settings.lookahead > 1 else {}
    return {"aqm": Aqm(), **ahead}


class Scoreboard:
    """Every row must be given the same games, in the same order, so that rows can be compared in pairs."""

    def __init__(self, settings: GameSettings, card: Card) -> None:
        self.settings, self._card = settings, card
        self._entries: dict[tuple[str, str, str], Entry] = {}
        self._samples: list[dict[str, Any]] = []

    def play(self, row: tuple[str, str, str], game: Game, questioner: Questioner, targets: Tensor) -> None:
        """row: the questioner, the model of the answerer and the question set. The very first games are the samples."""
        entry, truth = self._entries.setdefault(row, Entry()), targets.cpu().numpy()
        sampled, candidates = not self._samples, game.prior.isfinite().sum(dim=1).cpu().numpy()
        scores, shown = [], []

        def score(belief: Tensor) -> None:
            scores.append(ranking_metrics(belief.cpu().numpy(), truth, np.zeros((len(truth), 1))))
            shown.append(belief[:SAMPLE_GAMES].cpu())

        score(game.prior.log_softmax(dim=1))
        asked, started = np.zeros(len(truth), dtype=int), time.perf_counter()
        for turn in play(game, questioner, self.settings.turns, self.settings.confidence):
            asked += turn.asked.cpu().numpy()
            entry.seconds += time.perf_counter() - started
            score(turn.belief)
            started = time.perf_counter()
        scores += scores[-1:] * (self.settings.turns + 1 - len(scores))
        entry.wins.append(np.stack([each["r1"] for each in scores]))
        entry.percentiles.append(np.stack([100 * (1 - each["mr"] / candidates) for each in scores]))
        entry.questions_asked += int(asked.sum())
        if sampled:
            self._samples = [
                self._sample(row, game, number, int(truth[number]), [each[number] for each in shown[: turns + 1]])
                for number, turns in enumerate(asked[:SAMPLE_GAMES])
            ]

    def write(self, out: Path, facts: list[str], by_percentile: bool = False) -> None:
        """facts: sentences for the report."""
        rows = []
        for (questioner, answer_model, questions), entry in self._entries.items():
            wins = np.hstack(entry.wins)
            row = {
                "questioner": questioner,
                "answer_model": answer_model,
                "questions": questions,
                "games": wins.shape[1],
            }
            row |= _by_turn("accuracy", wins[1:])
            row |= _by_turn("percentile", np.hstack(entry.percentiles)) if by_percentile else {}
            if chance := self._chance(questioner, questions):
                ours, theirs = (
                    np.hstack(each.percentiles if by_percentile else each.wins)[-1] for each in (entry, chance)
                )
                row["gain"], row["gain_interval"] = mean_and_interval(ours - theirs, np.arange(len(ours)))
            row["turns_taken"] = entry.questions_asked / wins.shape[1]
            rows.append(row | {"seconds_a_game": entry.seconds / wins.shape[1], "seed": self.settings.seed})
        write_json(out / GAMES, {"rows": rows, "samples": self._samples, "facts": facts})

    def _chance(self, questioner: str, questions: str) -> Entry | None:
        found = (entry for row, entry in self._entries.items() if (row[0], row[2]) == ("random", questions))
        return None if questioner == "random" else next(found, None)

    def _sample(
        self, row: tuple[str, ...], game: Game, number: int, target: int, beliefs: list[Tensor]
    ) -> dict[str, Any]:
        turns, cards = [], {target}
        for turn, belief in enumerate(beliefs):
            logs, best = belief.topk(min(SHOWN_CANDIDATES, int(belief.isfinite().sum())))
            cards.update(best.tolist())
            turns.append(
                {
                    "exchange": game.exchange(number, turn - 1) if turn else None,
                    "likeliest": list(zip(map(str, best.tolist()), logs.exp().tolist(), strict=True)),
                    "target": float(belief[target].exp()),
                }
            )
        return {
            "row": row,
            "target": str(target),
            "turns": turns,
            "cards": {each: self._card(number, each) for each in cards},
        }


def _by_turn(name: str, values: np.ndarray) -> dict[str, Any]:
    means, intervals = zip(*(mean_and_interval(turn, np.arange(len(turn))) for turn in values), strict=True)
    return {name: means, f"{name}_intervals": intervals}
