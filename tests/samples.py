"""Small data sets that the tests make for themselves."""

import json
from pathlib import Path
from random import Random

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from flipdial.data.candidates import provide_candidates
from flipdial.data.dialogues import Dialogues
from flipdial.data.folder import DataFolder
from flipdial.data.precomputed import adopt_precomputed
from flipdial.data.splits import tokenize_held_out, tokenize_train
from flipdial.data.vocabulary import Vocabulary
from flipdial.data.word2vec import provide_vectors
from flipdial.settings import SplitSettings, Word2VecSettings

SAVED = Path(__file__).parent / "fixtures" / "format-1"
TINY = [
    "model.embedding=16",
    "model.channels=32",
    "model.latent=8",
    "model.masked_width=8",
    "transformer.width=32",
    "transformer.image_matches=64",
    "transformer.frequent_words=12",
    "train.epochs=2",
]
PUBLISHED_LAYOUT = [
    *("model.layout=maps", "model.channels=4", "model.share_rounds=false", "model.masked_width=0"),
    "train.epochs=1",
]
COLOURS = ["red", "green", "blue", "yellow"]
ANIMALS = ["cat", "dog", "bird"]
ANSWERS = ["yes", "no", *COLOURS, *(f"it is a {animal}" for animal in ANIMALS), "1", "maybe", "Yes!", "I can't tell"]
HOSTILE = '<script>alert("x")</script> & {{ 7*7 }} [bold]'


def visdial(dialogues, answers=ANSWERS, options=False):
    """dialogues: (image id, caption, [(question, answer), ...])"""
    questions = sorted({question for _, _, rounds in dialogues for question, _ in rounds})
    dialogs = []
    for image_id, caption, rounds in dialogues:
        turns = [{"question": questions.index(q), "answer": answers.index(a)} for q, a in rounds]
        for turn in turns if options else []:
            turn["answer_options"] = Random(f"{image_id} {turn}").sample(range(len(answers)), len(answers))
            turn["gt_index"] = turn["answer_options"].index(turn["answer"])
        dialogs.append({"image_id": image_id, "caption": caption, "dialog": turns})
    return {"version": "1.0", "data": {"questions": questions, "answers": list(answers), "dialogs": dialogs}}


def save(path, document):
    path.write_text(json.dumps(document))
    return path


def write_colour_data(folder, train=130, val=20):
    """Animals whose colour is in the features alone, in dialogues of 2 to 4 rounds."""
    folder.mkdir(exist_ok=True)
    random, dialogues, features = Random(0), [], []
    for image_id in range(1, train + val + 1):
        colour, animal = random.choice(COLOURS), random.choice(ANIMALS)
        rest = [
            ("which animal is this?", f"it is a {animal}"),
            ("is it alive?", "yes"),
            ("can it talk?", "no"),
            ("how many are there?", random.choice(["1", "maybe", "I can't tell"])),
        ]
        rounds = [("What color is it?", colour), *random.sample(rest, random.randint(1, 3))]
        dialogues.append((image_id, HOSTILE if image_id == train + 1 else f"a photo of a {animal}", rounds))
        features.append([float(colour == other) + random.gauss(0, 0.05) for other in COLOURS])
    save(folder / "visdial_1.0_train.json", visdial(dialogues[:train]))
    save(folder / "visdial_1.0_val.json", visdial(dialogues[train:], options=True))
    relevance = [1.0, 0.5] + [0.0] * (len(ANSWERS) - 2)
    dense = [{"image_id": image_id, "round_id": 2, "gt_relevance": relevance} for image_id, *_ in dialogues[train::2]]
    save(folder / "visdial_1.0_val_dense_annotations.json", dense)
    pq.write_table(
        pa.table({"image_id": range(1, len(features) + 1), "features": features}), folder / "features.parquet"
    )
    return folder


def prepare(data, out):
    folder = DataFolder(data)
    (out / "train").mkdir()
    tokenize_train(folder, SplitSettings(), out / "train")
    tokenize_held_out(folder, SplitSettings(), "val", out / "train", out)
    Vocabulary.build(Dialogues.load(out, "train"), 5).save(out)
    provide_vectors(out, Word2VecSettings(size=300)).save(out)
    provide_candidates(out, "val", 0, out)
    adopt_precomputed(folder, folder.image_ids("train", "val"), out)
    return out


def save_lines(path, records):
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), "utf-8")
    return path


def own_dialogue(image, *rounds, **more):
    return {"image": image, "dialog": [{"question": q, "answer": a} for q, a in rounds], **more}


def write_photo_data(folder, count=40):
    """Photos of one colour each, with German dialogues and no val file."""
    (folder / "meine Fotos").mkdir(parents=True)
    records = []
    for number in range(count):
        colour, word = [("red", "Rot"), ("green", "Grün"), ("blue", "Blau")][number % 3]
        Image.new("RGB", (40 + number, 40), colour).save(folder / (name := f"meine Fotos/Küche {number}.JPG"), "JPEG")
        rounds = [("Welche Farbe?", word), ("Wie groß?", "2,5 Meter")][: 1 + number % 2]
        records.append(own_dialogue(name, *rounds, **({"caption": "eine Wand"} if number % 4 else {})))
    return save_lines(folder / "train.jsonl", records).parent


def setting_flags(assignments):
    return [part for assignment in assignments for part in ("--set", assignment)]
