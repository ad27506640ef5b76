"""Drawn sample data: scenes of coloured shapes with captions and dialogues, in VisDial's format."""

import math
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from random import Random
from typing import Any

from PIL import Image, ImageDraw

from flipdial.files import write_json

SIDE, ROUNDS, OPTIONS = 224, 10, 100
BACKGROUNDS = {"white": "#f4f4f4", "gray": "#8c8c8c", "black": "#141414"}
COLOURS = {
    "red": "#e61919",
    "green": "#19b32b",
    "blue": "#1f47f0",
    "yellow": "#f7d908",
    "purple": "#c21fd6",
}
SHAPES = ("circle", "square", "triangle", "star")
RADII = {"small": 36, "large": 56}
PLACES = {"top left": (1, 1), "top right": (3, 1), "bottom left": (1, 3), "bottom right": (3, 3)}
COUNTS = ("one", "two", "three")

# Each kind of answer, and what can fill it. A round's hardest candidates are those of its own kind.
ANSWERS: dict[str, list[tuple[str, ...]]] = {
    "{0}": [("yes", "no")],
    "the background is {0}": [tuple(BACKGROUNDS)],
    "i count {0}": [COUNTS],
    "it is {0}": [(*COLOURS, *RADII)],
    "in the {0}": [tuple(PLACES)],
    "a {0}": [SHAPES],
    "the {0} is {1}": [SHAPES, tuple(COLOURS)],
    "the {0} is in the {1}": [SHAPES, tuple(PLACES)],
    "the {0} one is in the {1}": [tuple(COLOURS), tuple(PLACES)],
    "the {0} one is a {1}": [tuple(COLOURS), SHAPES],
    "the {0} one is {1}": [tuple(COLOURS), tuple(RADII)],
}


@dataclass(frozen=True)
class Figure:
    shape: str
    colour: str
    size: str
    place: str


@dataclass(frozen=True)
class Scene:
    """No two figures share a shape, a colour or a place, so any of these names one."""

    background: str
    figures: list[Figure]

    @classmethod
    def random(cls, random: Random) -> "Scene":
        count = random.choice((1, 2, 2, 2, 2, 3))
        shapes, colours, places = (random.sample(list(names), count) for names in (SHAPES, COLOURS, PLACES))
        sizes = random.choices(list(RADII), k=count)
        return cls(random.choice(list(BACKGROUNDS)), list(map(Figure, shapes, colours, sizes, places)))

    def draw(self) -> Image.Image:
        image = Image.new("RGB", (SIDE, SIDE), BACKGROUNDS[self.background])
        pen = ImageDraw.Draw(image)
        for figure in self.figures:
            x, y = (quarter * SIDE / 4 for quarter in PLACES[figure.place])
            radius = RADII[figure.size]
            pen.polygon(
                [(x + radius * dx, y + radius * dy) for dx, dy in _outline(figure.shape)], COLOURS[figure.colour]
            )
        return image


def _outline(shape: str) -> list[tuple[float, float]]:
    if shape == "square":
        return [(-0.85, -0.85), (0.85, -0.85), (0.85, 0.85), (-0.85, 0.85)]
    if shape == "triangle":
        return [(0, -0.95), (0.95, 0.85), (-0.95, 0.85)]
    reaches = [1.0, 0.45] * 5 if shape == "star" else [0.95] * 60
    step = math.tau / len(reaches)
    return [(reach * math.sin(i * step), -reach * math.cos(i * step)) for i, reach in enumerate(reaches)]


Exchange = tuple[str, str]


def _threads(scene: Scene, named: Figure, random: Random) -> list[list[Exchange]]:
    """Runs of exchanges that belong together. "It" is the figure that the round before spoke of."""
    guess = random.choice(list(BACKGROUNDS))
    threads = [
        [("what color is the background", f"the background is {scene.background}")],
        [("how many shapes are there", f"i count {COUNTS[len(scene.figures) - 1]}")],
        [(f"is the background {guess}", _yes(guess == scene.background))],
        [(f"where is the {named.shape}", f"the {named.shape} is in the {named.place}")],
    ]
    by_shape = {figure.shape: figure for figure in scene.figures}
    by_colour = {figure.colour: figure for figure in scene.figures}
    by_place = {figure.place: figure for figure in scene.figures}
    for shape in SHAPES:
        if shape != named.shape:
            threads.append([(f"is there a {shape}", _yes(shape in by_shape))])
            if figure := by_shape.get(shape):
                threads[-1].append(("what color is it", f"it is {figure.colour}"))
    for colour in COLOURS:
        if colour != named.colour:
            threads.append([(f"is anything {colour}", _yes(colour in by_colour))])
            if figure := by_colour.get(colour):
                threads[-1].append(random.choice(_about_it(figure)))
    for place in random.sample(list(PLACES), 2):
        threads.append([(f"is something in the {place}", _yes(place in by_place))])
    figure = random.choice(scene.figures)
    threads.append([random.choice(_about(figure))])
    return threads


def _about_it(figure: Figure) -> list[Exchange]:
    return [
        ("what shape is it", f"a {figure.shape}"),
        ("where is it", f"in the {figure.place}"),
        ("how big is it", f"it is {figure.size}"),
    ]


def _about(figure: Figure) -> list[Exchange]:
    one = f"the {figure.colour} one"
    return [
        (f"what color is the {figure.shape}", f"the {figure.shape} is {figure.colour}"),
        (f"where is {one}", f"{one} is in the {figure.place}"),
        (f"what shape is {one}", f"{one} is a {figure.shape}"),
        (f"how big is {one}", f"{one} is {figure.size}"),
    ]


def _yes(truth: bool) -> str:
    return "yes" if truth else "no"


def converse(scene: Scene, random: Random) -> tuple[str, list[Exchange]]:
    """A caption that names one figure, and a dialogue about the scene with no question asked twice."""
    named = random.choice(scene.figures)
    threads = _threads(scene, named, random)
    random.shuffle(threads)
    exchanges: dict[str, str] = {}
    for thread in threads:
        for question, answer in thread:
            exchanges.setdefault(question, answer)
    return f"a picture with a {named.colour} {named.shape}", list(exchanges.items())[:ROUNDS]


def write_scenes(folder: Path, train: int, val: int, seed: int) -> None:
    kinds = [[form.format(*words) for words in product(*fillers)] for form, fillers in ANSWERS.items()]
    answers = {answer: index for index, answer in enumerate(answer for kind in kinds for answer in kind)}
    same_kind = {answer: kind for kind in kinds for answer in kind}

    for split, image_ids in (("train", range(1, train + 1)), ("val", range(train + 1, train + val + 1))):
        (folder / split).mkdir(parents=True, exist_ok=True)
        questions: dict[str, int] = {}
        dialogs = []
        for image_id in image_ids:
            random = Random(f"{seed}/{image_id}")
            scene = Scene.random(random)
            scene.draw().save(folder / split / f"scene_{image_id:012d}.png", compress_level=1)
            caption, exchanges = converse(scene, random)
            rounds: list[dict[str, Any]] = []
            for question, answer in exchanges:
                rounds.append({"question": questions.setdefault(question, len(questions)), "answer": answers[answer]})
                if split == "val":
                    options = list(dict.fromkeys(same_kind[answer] + random.sample(list(answers), OPTIONS)))[:OPTIONS]
                    random.shuffle(options)
                    rounds[-1] |= {"answer_options": [answers[o] for o in options], "gt_index": options.index(answer)}
            dialogs.append({"image_id": image_id, "caption": caption, "dialog": rounds})
        data = {"questions": list(questions), "answers": list(answers), "dialogs": dialogs}
        write_json(folder / f"visdial_1.0_{split}.json", {"version": "1.0", "split": split, "data": data}, indent=None)
