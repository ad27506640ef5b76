"""GuessWhat?!'s answerer: from a question and an object's category and box to yes, no or n/a.

The same network is the questioner's model of it: trained on the same labels (indA), or on its answers (depA).
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from flipdial.aqm.fitting import fit_network
from flipdial.aqm.results import SCORES, Progress
from flipdial.data.guesswhat import ANSWERS, PlayedGame, load_games
from flipdial.data.vocabulary import PAD, Vocabulary
from flipdial.files import read_json, write_json
from flipdial.models.saved import WEIGHTS, best_device
from flipdial.settings import TrainSettings

WORD, WIDTH, HIDDEN = 64, 128, 64
LONGEST, MIN_COUNT = 24, 2
CATEGORIES = "categories.json"
PAIRS_AT_ONCE = 4096


class Labelled(NamedTuple):
    """Questions about the targets of successful games. words: of each distinct question. The rest: (examples, ...)."""

    words: Tensor
    question: Tensor
    category: Tensor
    box: Tensor
    answer: Tensor


class Oracle(nn.Module):
    def __init__(self, vocabulary: Vocabulary, categories: list[str]) -> None:
        super().__init__()
        self.vocabulary, self.categories = vocabulary, categories
        self.words, self.phrases = nn.Embedding(len(vocabulary), WORD), nn.Conv1d(WORD, WIDTH, 3, padding=1)
        self.question = nn.Linear(WIDTH, 2 * WIDTH)
        self.category = nn.Embedding(len(categories) + 1, WIDTH, padding_idx=0)  # 0: one that training never saw
        self.box = nn.Sequential(nn.Linear(8, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
        self.answer = nn.Sequential(nn.ReLU(), nn.Linear(WIDTH, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, len(ANSWERS)))

    @classmethod
    def load(cls, folder: Path) -> "Oracle":
        oracle = cls(Vocabulary.load(folder), read_json(folder / CATEGORIES))
        oracle.load_state_dict(load_file(folder / WEIGHTS))
        return oracle.to(best_device()).eval()

    def save(self, folder: Path) -> None:
        save_file(self.state_dict(), folder / WEIGHTS)
        self.vocabulary.save(folder)
        write_json(folder / CATEGORIES, self.categories)

    def encode_questions(self, questions: list[str]) -> Tensor:
        return self._tensor(self.vocabulary.encode(questions, LONGEST)).long()

    def encode_objects(self, categories: list[str], boxes: list[list[float]]) -> tuple[Tensor, Tensor]:
        """Category numbers, and the 8 numbers of a box: its edges, centre and size, with the image from -1 to 1."""
        numbers, edges = (
            {name: index for index, name in enumerate(self.categories, 1)},
            2 * np.array(boxes).reshape(-1, 4) - 1,
        )
        box = np.hstack([edges, (edges[:, :2] + edges[:, 2:]) / 2, edges[:, 2:] - edges[:, :2]])
        return self._tensor([numbers.get(name, 0) for name in categories]).long(), self._tensor(box).float()

    def labelled(self, games: list[PlayedGame]) -> Labelled:
        asked = [
            (game, *each)
            for game in games
            if game.successful
            for each in zip(game.questions, game.answers, strict=True)
        ]
        distinct, question = np.unique([question for _, question, _ in asked], return_inverse=True)
        objects = [game.categories[game.target] for game, *_ in asked], [game.boxes[game.target] for game, *_ in asked]
        answers = self._tensor([answer for *_, answer in asked]).long()
        return Labelled(
            self.encode_questions(distinct.tolist()), self._tensor(question), *self.encode_objects(*objects), answers
        )

    def read(self, words: Tensor) -> Tensor:
        words = words[:, : 1 + int((words != PAD).sum(dim=1).max())]
        real = (words != PAD)[..., None]
        return self.question((self.phrases((self.words(words) * real).mT).mT.relu() * real).amax(dim=1))

    def look(self, category: Tensor, box: Tensor) -> Tensor:
        return self.category(category) + self.box(4 * box)

    def forward(self, questions: Tensor, objects: Tensor) -> Tensor:
        """Log-probabilities of the answers, from `read` and `look`, which broadcast against each other."""
        gain, shift = questions.chunk(2, dim=-1)
        return self.answer(torch.addcmul(shift, gain, objects)).log_softmax(dim=-1)

    def about(self, data: Labelled, questions: Tensor, objects: Tensor) -> Tensor:
        """For the questions of some examples, asked of the objects of as many."""
        distinct, place = data.question[questions].unique(return_inverse=True)
        read = self.read(data.words[distinct]).index_select(0, place)
        return self(read, self.look(data.category[objects], data.box[objects]))

    @torch.no_grad()
    def table(self, questions: list[str], categories: list[str], boxes: list[list[float]]) -> Tensor:
        """(objects, questions, answers)"""
        read, seen = self.read(self.encode_questions(questions)), self.look(*self.encode_objects(categories, boxes))
        return torch.cat([self(read, part[:, None]) for part in seen.split(max(1, PAIRS_AT_ONCE // len(questions)))])

    def _tensor(self, values: object) -> Tensor:
        return torch.as_tensor(values, device=self.category.weight.device)


def fit(out: Path, progress: Progress, games: Path, epochs: int, seed: int, answerer: Path | None = None) -> None:
    """Train on the games' answers or, given an answerer, on its answers to their questions."""
    train, teacher = load_games(games, "train"), answerer and Oracle.load(answerer)
    torch.manual_seed(seed)
    vocabulary = Vocabulary.of_texts((question for game in train for question in game.questions), MIN_COUNT)
    oracle = Oracle(vocabulary, sorted({name for game in train for name in game.categories})).to(best_device())
    data = oracle.labelled(train)

    def loss(examples: np.ndarray) -> Tensor:
        rows = torch.as_tensor(examples, device=data.answer.device)
        if not teacher:
            return cross_entropy(oracle.about(data, rows, rows), data.answer[rows])
        # The answerer can be asked anything, so each question is also put about another game's object.
        questions, objects = rows.repeat(2), torch.cat([rows, rows.roll(1)])
        with torch.no_grad():
            answers = teacher.about(data, questions, objects).argmax(dim=1)
        return cross_entropy(oracle.about(data, questions, objects), answers)

    fit_network(
        oracle, loss, len(data.answer), TrainSettings(seed, epochs, batch_size=256, learning_rate=0.005), progress
    )
    oracle.save(out)
    splits = [split for split in ("valid", "test") if (games / f"{split}.parquet").exists()]
    errors = {f"{split}/error": _error(oracle, load_games(games, split)) for split in splits}
    write_json(out / SCORES, {name: error for name, error in errors.items() if error is not None})


@torch.no_grad()
def _error(oracle: Oracle, games: list[PlayedGame]) -> float | None:
    if not any(game.successful and game.questions for game in games):
        return None
    data = oracle.labelled(games)
    parts = torch.arange(len(data.answer), device=data.answer.device).split(PAIRS_AT_ONCE)
    return float(
        torch.cat([oracle.about(data, rows, rows).argmax(dim=1) != data.answer[rows] for rows in parts]).float().mean()
    )
