"""GuessWhat?!: find one object of a picture by asking questions that are answered yes, no or n/a."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot
from torch.nn.utils.rnn import pad_sequence

from flipdial.aqm.belief import AnswerTable
from flipdial.aqm.drawing import element, picture
from flipdial.aqm.game import TableGame
from flipdial.aqm.online import Adaptation
from flipdial.aqm.oracle import Oracle
from flipdial.aqm.questioners import Aqm, AtRandom, Questioner, in_order
from flipdial.aqm.results import SCORES, Progress
from flipdial.aqm.scoreboard import Scoreboard, planners
from flipdial.data.guesswhat import ANSWERS, PlayedGame, load_games
from flipdial.files import read_json
from flipdial.models.saved import best_device
from flipdial.settings import GuessWhatSettings

GAMES_AT_ONCE, GAMES_BETWEEN_LESSONS = 200, 20
AGREEMENT, COMPARED_ON, MOST_TRIED = 0.95, 3000, 20
SWAPPED = (1, 0, 2)


def random_questions(counts: Counter[str], number: int, seed: int) -> list[str]:
    """randQ: questions of the training set, drawn until that many differ."""
    chances = np.array(list(counts.values())) / counts.total()
    return np.random.default_rng(seed).choice(list(counts), min(number, len(counts)), replace=False, p=chances).tolist()


def counted_questions(counts: Counter[str], number: int, model: Oracle, train: list[PlayedGame]) -> list[str]:
    """countQ: the most frequent questions, but for those that are answered like an earlier one 95% of the time.

    Objects on which both give their usual answer are left out: else all questions about rare things would agree.
    """
    frequent = [question for question, _ in counts.most_common(MOST_TRIED * number)]
    categories, boxes = _objects(train)
    every = max(1, len(categories) // COMPARED_ON)
    answers = model.table(frequent, categories[::every], boxes[::every]).argmax(dim=2).T
    unusual = answers != answers.mode(dim=1, keepdim=True).values
    chosen: list[int] = []
    for question in range(len(frequent)):
        telling = (unusual[chosen] | unusual[question]).sum(dim=1)
        differing = (answers[chosen] != answers[question]).sum(dim=1)
        if (differing > (1 - AGREEMENT) * telling).all():
            chosen.append(question)
        if len(chosen) == number:
            break
    return [frequent[question] for question in chosen]


def location_questions(boxes: Tensor, turns: int) -> tuple[list[str], Tensor]:
    """Appendix C's fixed questions, and each object's answers: (objects, turns).

    Each cuts what is left of the picture in three, across and down in turn. Yes, no and n/a name the thirds.
    """
    centres, turn = ((boxes[:, :2] + boxes[:, 2:]) / 2).double().clamp(0, 1 - 1e-9), torch.arange(turns)
    thirds = (centres[:, turn % 2] * 3.0 ** (1 + turn // 2).double() % 3).long().clamp(0, 2)
    return [f"is it in the {'top' if each % 2 else 'left'} third of what is left" for each in range(turns)], thirds


def play(out: Path, progress: Progress, settings: GuessWhatSettings, games: Path, **models: Path) -> None:
    """models: the folders of trueA, which is the answerer, and of depA and indA."""
    train, test = load_games(games, "train"), load_games(games, "test")
    played, oracles = test[: settings.games], {name: Oracle.load(folder) for name, folder in models.items()}
    counts = Counter(question for game in train if game.successful for question in game.questions if question)
    question_sets = {
        "countQ": counted_questions(counts, settings.questions, oracles["depA"], train),
        "randQ": random_questions(counts, settings.questions, settings.seed),
    }
    board = Scoreboard(settings, lambda game, number: _card(played[game], number))
    questioners = {(title, "depA"): questioner for title, questioner in planners(settings).items()}
    questioners |= {("random", "depA"): AtRandom(settings.seed), ("aqm", "indA"): Aqm(), ("aqm", "trueA"): Aqm()}
    learners = {name: Adaptation(len(ANSWERS), best_device()) for name in question_sets if settings.learn}
    for start in range(0, len(played), GAMES_AT_ONCE):
        batch = _Batch(played[start : start + GAMES_AT_ONCE], settings.swap, board)
        for name, questions in question_sets.items():
            logs = {
                model: batch.by_game(oracles[model].table(questions, *_objects(batch.games)))
                for model in ("depA", "indA", "trueA")
            }
            truth = logs["trueA"].argmax(dim=3)
            tables = {model: AnswerTable(each) for model, each in logs.items()}
            for (title, model), questioner in questioners.items():
                batch.play((title, model, name), tables[model], truth, questions, questioner)
            for rows in batch.lessons() if name in learners else ():
                unadapted = AnswerTable(logs["depA"][rows])
                game = batch.play(
                    ("aqm-online", "depA", name), learners[name].adapted(unadapted), truth, questions, Aqm(), rows
                )
                learners[name].learn(unadapted, game.prior, game.history)
        questions, thirds = location_questions(torch.tensor(_objects(batch.games)[1]), settings.turns)
        exact = batch.by_game(one_hot(thirds, len(ANSWERS)).float().log().to(best_device()))
        batch.play(("fixed", "trueA", "location"), AnswerTable(exact), exact.argmax(dim=3), questions, in_order)
        progress(start + len(batch.games), len(played))

    error = read_json(models["trueA"] / SCORES).get("test/error")
    facts = [
        f"These are the first {len(played):,} of the {len(test):,} test games, with "
        f"{np.mean([len(game.boxes) for game in played]):.1f} objects each on average.",
        f"Of {len(train):,} training games, the {sum(game.successful for game in train):,} successful ones were used.",
        "" if error is None else f"The answerer errs on {error:.1%} of the answers in successful test games.",
        "Here it swaps yes and no." * settings.swap,
        f"countQ has {len(question_sets['countQ'])} questions, and randQ {len(question_sets['randQ'])}.",
    ]
    board.write(out, [fact for fact in facts if fact])


class _Batch:
    """Some games, padded to the same number of objects."""

    def __init__(self, games: list[PlayedGame], swap: bool, board: Scoreboard) -> None:
        self.games, self.board, device = games, board, best_device()
        self.sizes = [len(game.boxes) for game in games]
        self.prior = pad_sequence([torch.zeros(size, device=device) for size in self.sizes], True, -torch.inf)
        self.targets = torch.tensor([game.target for game in games], device=device)
        self.spoken = torch.tensor(SWAPPED if swap else range(len(ANSWERS)), device=device)

    def by_game(self, logs: Tensor) -> Tensor:
        """(objects, questions, answers) → (games, questions, objects, answers). Padding can give no answer."""
        return pad_sequence(list(logs.split(self.sizes)), True, -torch.inf).transpose(1, 2)

    def lessons(self) -> Iterator[slice]:
        return (
            slice(start, start + GAMES_BETWEEN_LESSONS) for start in range(0, len(self.games), GAMES_BETWEEN_LESSONS)
        )

    def play(
        self,
        row: tuple[str, str, str],
        table: AnswerTable,
        truth: Tensor,
        questions: list[str],
        questioner: Questioner,
        rows: slice = slice(None),
    ) -> TableGame:
        """truth: (games, questions, objects), what the answerer would say."""
        games = torch.arange(len(self.games), device=truth.device)[rows]

        def answerer(asked: Tensor) -> Tensor:
            return self.spoken[truth[games, asked, self.targets[games]]]

        game = TableGame(table, self.prior[rows], answerer, questions, ANSWERS)
        self.board.play(row, game, questioner, self.targets[rows])
        return game


def _objects(games: list[PlayedGame]) -> tuple[list[str], list[list[float]]]:
    return [name for game in games for name in game.categories], [box for game in games for box in game.boxes]


def _card(game: PlayedGame, number: int) -> dict[str, Any]:
    def box(edges: list[float], **paint: Any) -> Any:
        left, top, right, bottom = (round(100 * edge, 1) for edge in edges)
        return element("rect", x=left, y=top, width=round(right - left, 1), height=round(bottom - top, 1), **paint)

    others = [box(edges, fill="none", stroke="#9aa3ad", stroke_width=0.6) for edges in game.boxes]
    own = box(game.boxes[number], fill="#0072b2", fill_opacity=0.4, stroke="#0072b2", stroke_width=1.5)
    return {
        "label": game.categories[number],
        "picture": picture(100, [box([0, 0, 1, 1], fill="#f1f4f7"), *others, own]),
    }
