"""MNIST Counting Dialog (AQM, appendix B): find one image of 16 digits by asking how many have some property.

Only the digits' properties matter, so images are drawn at random and nothing is downloaded.
"""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from flipdial.aqm.belief import AnswerTable
from flipdial.aqm.drawing import element, picture
from flipdial.aqm.game import TableGame
from flipdial.aqm.questioners import AtRandom
from flipdial.aqm.results import Progress
from flipdial.aqm.scoreboard import Scoreboard, planners
from flipdial.models.saved import best_device
from flipdial.settings import MnistSettings

DIGITS, SIDE = 16, 4
COLOURS = ("red", "blue", "green", "purple", "brown")
BACKGROUNDS = ("cyan", "yellow", "white", "silver", "salmon")
STYLES = ("flat", "stroked")
PROPERTIES = {
    "how many are {}": COLOURS,
    "how many are on {}": BACKGROUNDS,
    "how many show a {}": tuple("0123456789"),
    "how many are in the {} style": STYLES,
}
QUESTIONS = [form.format(value) for form, values in PROPERTIES.items() for value in values]
SIZES = torch.tensor([len(values) for values in PROPERTIES.values()])
# Each question's property and value.
ASKED = torch.tensor([(kind, value) for kind, size in enumerate(SIZES.tolist()) for value in range(size)])
EPSILON = 0.01  # Eq. 8
FILE, GAMES_AT_ONCE = "likelihood.safetensors", 100


def draw_images(count: int, random: torch.Generator) -> Tensor:
    """(images, properties, digits)"""
    return (torch.rand(count, len(SIZES), DIGITS, generator=random) * SIZES[:, None]).long()


def true_answers(images: Tensor) -> Tensor:
    """(questions, images)"""
    return (images[:, ASKED[:, 0]] == ASKED[:, 1, None]).sum(dim=2).T


def answer(images: Tensor, questions: Tensor, accuracy: float, random: torch.Generator) -> Tensor:
    """The answerer reads each digit rightly with that probability, and otherwise as any other value."""
    kind, value = ASKED[questions].T
    digits, size = images[torch.arange(len(images)), kind], SIZES[kind, None]
    wrong, other = torch.rand(2, *digits.shape, generator=random)
    read = torch.where(wrong < accuracy, digits, (digits + 1 + (other * (size - 1)).long()) % size)
    return (read == value[:, None]).sum(dim=1)


def fit(out: Path, progress: Progress, images: int, accuracy: float, seed: int) -> None:
    """The likelihood of Eq. 8, (questions, true answers, given answers), counted on training images."""
    random = torch.Generator().manual_seed(2 * seed)
    train, counts = draw_images(images, random), torch.zeros(len(QUESTIONS), DIGITS + 1, DIGITS + 1)
    for question, true in enumerate(true_answers(train)):
        given = answer(train, torch.full((images,), question), accuracy, random)
        counts[question].index_put_((true, given), torch.ones(images), accumulate=True)
    counts += EPSILON
    save_file({"logs": (counts / counts.sum(dim=2, keepdim=True)).log()}, out / FILE)


def play(out: Path, progress: Progress, settings: MnistSettings, likelihood: Path) -> None:
    random, device = torch.Generator().manual_seed(2 * settings.seed + 1), best_device()
    candidates = draw_images(settings.candidates, random)
    targets = torch.randint(settings.candidates, (settings.games,), generator=random)
    logs = load_file(likelihood / FILE)["logs"]
    table = AnswerTable(logs[torch.arange(len(QUESTIONS))[:, None], true_answers(candidates)].to(device))
    board = Scoreboard(settings, lambda game, candidate: _card(candidates[candidate]))
    questioners, done = planners(settings) | {"random": AtRandom(settings.seed)}, 0
    for name, questioner in questioners.items():
        noise = torch.Generator().manual_seed(settings.seed)
        for own in targets.split(GAMES_AT_ONCE):

            def answerer(questions: Tensor, own: Tensor = own, noise: torch.Generator = noise) -> Tensor:
                return answer(candidates[own], questions.cpu(), settings.accuracy, noise).to(device)

            game = TableGame(table, torch.zeros(len(own), len(candidates), device=device), answerer, QUESTIONS)
            board.play((name, "depA", "counts"), game, questioner, own)
            progress(done := done + len(own), len(targets) * len(questioners))
    reading = f"The answerer reads {settings.accuracy:.0%} of the digits rightly."
    board.write(out, [f"The target is one of {len(candidates):,} images.", reading])


def _card(image: Tensor) -> dict[str, Any]:
    parts = []
    for place, (colour, background, number, style) in enumerate(image.T.tolist()):
        x, y = 20 * (place % SIDE), 20 * (place // SIDE)
        paint = {"fill": "none", "stroke": COLOURS[colour], "stroke_width": 0.7} if style else {"fill": COLOURS[colour]}
        parts += [
            element("rect", x=x, y=y, width=20, height=20, fill=BACKGROUNDS[background]),
            element(
                "text", str(number), x=x + 10, y=y + 16, font_size=17, font_weight="bold", text_anchor="middle", **paint
            ),
        ]
    return {"label": "", "picture": picture(20 * SIDE, parts)}
