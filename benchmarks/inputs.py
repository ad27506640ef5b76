"""Generated data with VisDial's sizes: its lengths of sentence and share of repeats, and words by Zipf's law."""

import json
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase

import numpy as np
from PIL import Image

from flipdial.data.candidates import provide_candidates
from flipdial.data.dialogues import Dialogues
from flipdial.data.features import write_features
from flipdial.data.folder import DataFolder
from flipdial.data.splits import tokenize_held_out, tokenize_train
from flipdial.data.vectors import WordVectors
from flipdial.data.vocabulary import Vocabulary
from flipdial.settings import SplitSettings

WORDS = [
    "".join(letters) for letters in islice(product(ascii_lowercase, repeat=4), 9708)
]  # with two marks, the paper's 9,710
ROUNDS, OPTIONS = 10, 100


def write_dialogues(folder: Path, train: int, val: int, train_options: bool = False) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for split, first, count in (("train", 0, train), ("val", train, val)):
        random = np.random.default_rng(first)
        questions, captions = _sentences(random, 3 * count, 5.2, 8), _sentences(random, count, 10.7, 30)
        answers = [*WORDS[:2], *_sentences(random, 3 * count + OPTIONS, 4.4, 1.5)]
        with (folder / f"visdial_1.0_{split}.json").open("w") as file:
            file.write(json.dumps({"data": {"questions": questions, "answers": answers, "dialogs": []}})[:-3])
            for number, caption in enumerate(captions):
                options = random.integers(len(answers), size=(ROUNDS, OPTIONS))
                options[:, :30] = np.arange(30)  # the popular answers, of which the first two are "yes" and "no"
                truths = np.where(random.random(ROUNDS) < 0.38, random.integers(2, size=ROUNDS), OPTIONS - 1).tolist()
                rounds = [
                    {"question": question, "answer": own[truth]}
                    | ({"answer_options": own, "gt_index": truth} if train_options or split == "val" else {})
                    for question, own, truth in zip(
                        random.integers(len(questions), size=ROUNDS).tolist(), options.tolist(), truths, strict=True
                    )
                ]
                file.write(
                    "," * bool(number) + json.dumps({"image_id": first + number, "caption": caption, "dialog": rounds})
                )
            file.write("]}}")
    return folder


def prepare(data: Path, out: Path, generated: bool) -> Path:
    """The results of the stages before training, with random word vectors and image features."""
    (out / "train").mkdir(parents=True)
    tokenize_train(DataFolder(data), SplitSettings(most=2), out / "train")
    tokenize_held_out(DataFolder(data), SplitSettings(), "val", out / "train", out)
    provide_candidates(out, "val", 0, out)
    splits, random = [Dialogues.load(out, split) for split in ("train", "dev", "val")], np.random.default_rng(0)
    (vocabulary := Vocabulary(WORDS) if generated else Vocabulary.build(splits[0], 0)).save(out)
    WordVectors(vocabulary.words[2:], random.normal(size=(len(vocabulary) - 2, 300)), "random").save(out)
    images = {image_id for split in splits for image_id in split.image_ids.tolist()}
    write_features(((image_id, random.random(4096, np.float32) / 37) for image_id in images), len(images), out)
    return out


def write_photos(folder: Path, count: int) -> list[Path]:
    """JPEG files of COCO's usual size and weight."""
    random = np.random.default_rng(0)
    for number in range(min(count, 64)):
        coarse = Image.fromarray(random.integers(256, size=(120, 160, 3), dtype=np.uint8))
        coarse.resize((640, 480), Image.Resampling.BICUBIC).save(folder / f"{number}.jpg", quality=90)
    return [folder / f"{number % 64}.jpg" for number in range(count)]


def _sentences(random: np.random.Generator, count: int, mean: float, evenness: float) -> list[str]:
    lengths = 1 + random.negative_binomial(evenness, evenness / (evenness + mean - 1), count)
    chances = 1 / (np.arange(len(WORDS)) + 3.0) ** 1.25
    words = (WORDS[index] for index in random.choice(len(WORDS), lengths.sum(), p=chances / chances.sum()).tolist())
    return [" ".join(islice(words, length)) for length in lengths.tolist()]
