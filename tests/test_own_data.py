import json
import unicodedata
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from samples import SAVED, TINY, own_dialogue, save, save_lines, setting_flags, visdial, write_photo_data
from watching import flipdial as command
from watching import results, stages

import flipdial
from flipdial.config import load_settings
from flipdial.data.candidates import provide_candidates
from flipdial.data.dialogues import Candidates, Dialogues
from flipdial.data.features import load_features
from flipdial.data.folder import DataFolder
from flipdial.data.own import read_own
from flipdial.data.precomputed import adopt_precomputed
from flipdial.data.splits import tokenize_held_out, tokenize_train
from flipdial.data.summary import summarise_data
from flipdial.data.vocabulary import Vocabulary
from flipdial.data.word2vec import provide_vectors
from flipdial.errors import UserError
from flipdial.evaluation.evaluator import Evaluator
from flipdial.evaluation.job import EvaluationJob
from flipdial.evaluation.parts import combine
from flipdial.models.card import ModelCard
from flipdial.settings import AnswerSettings, EvaluateSettings, SplitSettings, Word2VecSettings
from flipdial.training.job import TrainingJob
from flipdial.training.loop import Trainer

CLEAN = [own_dialogue("photos/café.jpg", ("How many?", "2")), own_dialogue("b.png", ("Why?", ""), caption="a dog")]


def text_stages(folder, split="val", **settings):
    (train := folder / "train").mkdir(), (out := folder / "out").mkdir()
    tokenize_train(DataFolder(folder), SplitSettings(**settings), train)
    tokenize_held_out(DataFolder(folder), SplitSettings(**settings), split, train, out)
    Vocabulary.build(Dialogues.load(out, "train"), 0, spells_numbers=False).save(out)
    provide_vectors(out, Word2VecSettings(size=8)).save(out)
    provide_candidates(out, split, 0, out)
    return out


def images_of(out, split):
    return set(Dialogues.load(out, split).image_ids.tolist())


def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path):
    first = own_dialogue(unicodedata.normalize("NFD", ".\\photos\\café.jpg"), ("How many?", 2.0), caption=float("nan"))
    lines = [json.dumps(first | {"id": 7}), "", json.dumps(CLEAN[1]), "  "]
    (tmp_path / "messy.jsonl").write_text("\n".join(lines), "utf-8-sig", newline="\r\n")
    assert read_own(tmp_path / "messy.jsonl") == read_own(save_lines(tmp_path / "clean.jsonl", CLEAN))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"image": "a.jpg", "dialog": [', "line 3: not valid JSON"),
        (b'{"image": "a.jpg"}', "line 3: 'dialog' is missing"),
        (b'{"dialog": []}', "line 3: .*no rounds"),
        (b'{"dialog": [{"question": "why"}]}', "line 3, round 1: 'answer' is missing"),
        (b'{"dialog": [{"question": "why", "answer": null}]}', "line 3, round 1: answer is None"),
        (rb'{"dialog": [{"question": "\ud83d", "answer": ""}]}', "line 3, round 1: .*broken character"),
        ('{"caption": "café"}'.encode("cp1252"), "it is not UTF-8"),
        (json.dumps(own_dialogue("a", *[("why", "so")] * 101)).encode(), "line 3: .*1 to 100 rounds"),
        (json.dumps(own_dialogue("a", ("why", "so " * 4000))).encode(), "line 3, round 1: .*limit is 10,000"),
        (b"[" * 100_000, "line 3: not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_line_is_named(tmp_path, line, message):
    file = save_lines(tmp_path / "train.jsonl", CLEAN)
    file.write_bytes(file.read_bytes() + line)
    with pytest.raises(UserError, match=rf"train\.jsonl: {message}"):
        read_own(file)


def test_images_are_found_by_their_paths_as_other_systems_spell_them(tmp_path):
    (tmp_path / "photos").mkdir()
    (photo := tmp_path / "photos" / unicodedata.normalize("NFD", "Café.JPG")).touch()
    folder = DataFolder(save_lines(tmp_path / "train.jsonl", CLEAN).parent)
    with pytest.raises(UserError, match=r"no image found for 1 of 2 dialogues .*first: b\.png"):
        folder.images_for(folder.image_ids("train"))
    (tmp_path / "b.png").touch()
    assert set(DataFolder(tmp_path).images_for(folder.image_ids("train")).values()) == {photo, tmp_path / "b.png"}


def test_precomputed_features_are_matched_by_path(tmp_path):
    folder = DataFolder(save_lines(tmp_path / "train.jsonl", CLEAN).parent)
    table = pa.table({"image_id": ["b.png", "./photos/café.jpg"], "features": [[2.0], [1.0]]})
    pq.write_table(table, tmp_path / "features.parquet")
    adopt_precomputed(folder, wanted := folder.image_ids("train"), tmp_path)
    assert load_features(tmp_path, np.array(*wanted.values()))[:].tolist() == [[1], [2]]


def test_without_a_val_file_a_seeded_share_of_the_images_is_set_aside(tmp_path):
    def split(name, images, seed=0):
        (tmp_path / name).mkdir()
        records = [own_dialogue(f"{number // 2}.jpg", ("why", "so")) for number in range(2 * images)]
        out = text_stages(save_lines(tmp_path / name / "train.jsonl", records[:: 1 - 2 * seed]).parent, seed=seed)
        return [images_of(out, name) for name in ("train", "dev", "val")], len(Dialogues.load(out, "val"))

    (train, dev, val), dialogues = split("first", 100)
    assert (len(train | dev | val), len(train), len(dev), len(val), dialogues) == (100, 86, 4, 10, 20)
    assert split("another seed", 100, seed=1)[0][2] != val
    assert len(split("grown", 110)[0][2] & val) >= 8


def test_an_image_in_both_files_is_named_by_its_path(tmp_path):
    save_lines(tmp_path / "train.jsonl", CLEAN), save_lines(tmp_path / "test.jsonl", CLEAN[1:])
    save_lines(tmp_path / "val.jsonl", [own_dialogue("c.png", ("why", "so"))])
    with pytest.raises(UserError, match=r"test\.jsonl: dialog 0 \(image b\.png\): the image is also in"):
        text_stages(tmp_path, "test")


def test_the_papers_split_is_cut_from_the_train_file_by_cocos_folders(tmp_path):
    save(tmp_path / "visdial_1.0_train.json", visdial([(n, "", [("why", "no")]) for n in range(9)], options=True))
    save(tmp_path / "visdial_1.0_val.json", visdial([(99, "", [("why", "no")])]))
    with pytest.raises(UserError, match="has 0 of its 9 images"):
        tokenize_train(DataFolder(tmp_path), SplitSettings(version="0.9"), tmp_path)
    for number, name in enumerate(["train2014", "train2014", "val2014"] * 3):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / f"COCO_{name}_{number:012}.jpg").touch()
    out = text_stages(tmp_path, version="0.9")
    assert (images_of(out, "val"), images_of(out, "train") | images_of(out, "dev")) == ({2, 5, 8}, {0, 1, 3, 4, 6, 7})
    assert not Candidates.load(out, "val").built


def test_the_summary_counts_unknown_words_and_cut_sentences(tmp_path):
    save_lines(tmp_path / "train.jsonl", [own_dialogue(f"{n}.jpg", ("is it big", "yes")) for n in range(3)])
    save_lines(
        tmp_path / "Validation.JSONL", [own_dialogue("v.jpg", ("is it", "yes"), ("is it big or small", "yes yes"))]
    )
    out = text_stages(tmp_path)
    lines = summarise_data(out, out, {"a": AnswerSettings(), "b": AnswerSettings(length=2)}, {})
    assert "val: 1 dialogues, 2 rounds, 1 images, 0 captions" in lines
    assert "a, b: unknown words, beside 4 known: 0.0% (0) in train, 20.0% (2) in val" in lines
    assert [line.rpartition(": ")[2] for line in lines if "cut" in line] == [
        "0.0% (0) in train, 25.0% (1) in val, 0.0% (0) of its candidates",
        "50.0% (2) in train, 25.0% (1) in val, 0.0% (0) of its candidates",
    ]


@pytest.mark.parametrize("variant", ["a", "bar8", "transformer"])
def test_odd_dialogues_in_less_than_a_batch_train_and_are_scored(tmp_path, variant):
    odd = [[("why", "")], [("???", "no")], [(f"question {n}", "yes") for n in range(30)]]
    save_lines(tmp_path / "train.jsonl", [own_dialogue(f"{n // 2}.jpg", *odd[n % 3]) for n in range(6)])
    save_lines(tmp_path / "val.jsonl", [own_dialogue("v.jpg", *rounds) for rounds in [*odd, [("zz yy", "xx")] * 31]])
    settings = [*TINY, "model.image=false", "transformer.length=4"]  # an untrained one writes up to its limit
    out, recipe = text_stages(tmp_path), load_settings("quick", None, settings).recipes[variant]
    job = TrainingJob(
        variant, recipe, SplitSettings(), out, out, out, None, False, tmp_path / "model", tmp_path / "kept"
    )
    Trainer(job, torch.device("cpu")).run()
    evaluation = EvaluationJob(EvaluateSettings(), out, out, out, out)
    combine(evaluation, [Evaluator(evaluation, job.out, None).measure(range(4))])
    assert {row["count"] for row in json.loads((out / "evaluation.json").read_text())["rows"]} == {63}


@pytest.mark.parametrize("variant", ["a", "bar8", "transformer"])
def test_fine_tuning_starts_from_what_the_model_knows_and_learns_new_words(trained, tmp_path, variant):
    saved = trained(variant, "model.image=false").job.out
    records = [own_dialogue(f"{n}.jpg", ("Lebt es?", "Natürlich"), caption="ein Foto") for n in range(30)]
    out = text_stages(save_lines(tmp_path / "train.jsonl", records).parent)
    recipe = load_settings(
        "small", None, ["train.epochs=40", "train.learning_rate=0.01"], [ModelCard.load(saved)]
    ).recipes[variant]

    def tuned(name, recipe):
        folders = tmp_path / name, tmp_path / f"{name} checkpoints"
        job = TrainingJob(variant, recipe, SplitSettings(), out, out, out, None, False, *folders, init=saved)
        Trainer(job, torch.device("cpu")).run()
        return flipdial.load(job.out)

    unchanged = tuned("still", replace(recipe, train=replace(recipe.train, epochs=1, learning_rate=0, muon_rate=0)))
    assert unchanged.rank(None, "can it talk", ["yes", "no"], history=[("what color is it", "red")])[0][0] == "no"
    assert tuned("tuned", recipe).answer(None, "lebt es") == "natürlich"
    with pytest.raises(UserError, match="does not fit these settings"):
        tuned(
            "wider",
            replace(recipe, model=replace(recipe.model, **{"width" if variant == "transformer" else "latent": 8 * 3})),
        )


def test_from_a_folder_of_photos_to_a_fine_tuned_model_that_answers(tmp_path):
    data = write_photo_data(tmp_path / "my data")
    settings = [f"train.init={SAVED / 'transformer'}", "train.epochs=40"]
    said = command("run", "--data", data, *setting_flags(settings), cwd=tmp_path).stderr
    assert stages(said, "done") >= {"train transformer", "report"} and "train a" not in said
    assert (
        said.index("val: 4 dialogues")
        < said.index("unknown words")
        < said.index("sentences cut")
        < said.index("train transformer")
    )
    out = tmp_path / "runs" / "latest"
    assert results(out)[0]["candidates"] == "built" and "meine Fotos/Küche" in (out / "report.html").read_text()

    Image.new("RGB", (50, 50), "green").save(tmp_path / "new.png")
    asked = command("ask", "models:/flipdial-transformer/1", "new.png", "Welche Farbe?", "--json", cwd=tmp_path)
    assert json.loads(asked.stdout)["dialog"][0]["answer"] == "grün"
    from_registry = ["--set", "train.init=models:/flipdial-transformer/latest", "--dry-run"]
    assert "train transformer" in stages(
        command("run", "--data", data, *from_registry, cwd=tmp_path).stderr, "would run"
    )
    assert (
        "which is a saved transformer"
        in command("run", "--data", data, "--models", "a", *setting_flags(settings), cwd=tmp_path, status=2).stderr
    )
