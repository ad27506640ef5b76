import gzip
import json
from dataclasses import replace
from random import Random

import numpy as np
import pytest
import torch
from samples import HOSTILE, TINY, setting_flags
from watching import flipdial, results, stages

from flipdial import load
from flipdial.aqm import guesswhat, guesswhich, mnist, oracle, prior
from flipdial.aqm.relabel import relabel
from flipdial.aqm.report import write_report
from flipdial.data.dialogues import Dialogues
from flipdial.data.features import load_features
from flipdial.data.guesswhat import convert, read_games
from flipdial.errors import UserError
from flipdial.settings import GuessWhatSettings, GuessWhichSettings, MnistSettings


def quiet(done, total):
    pass


def rows_of(folder):
    rows = json.loads((folder / "games.json").read_text())["rows"]
    return {(row["questioner"], row["answer_model"], row["questions"]): row for row in rows}


def page_of(game, folder, images=None):
    write_report(game, folder, images, folder / "report.html")
    page = (folder / "report.html").read_text()
    assert "<script" not in page and "Belief in the target" in page and "data:image/svg" in page
    return page


def test_the_mnist_answerer_errs_as_its_accuracy_says():
    images, random = torch.zeros(20_000, 4, 16, dtype=torch.long), torch.Generator().manual_seed(0)
    assert len(mnist.QUESTIONS) == 22
    for question, expected in (
        ("how many are red", 16 * 0.8),
        ("how many are blue", 16 * 0.2 / 4),
        ("how many show a 7", 16 * 0.2 / 9),
    ):
        answers = mnist.answer(images, torch.full((20_000,), mnist.QUESTIONS.index(question)), 0.8, random)
        assert answers.float().mean().item() == pytest.approx(expected, abs=0.04)


@pytest.mark.parametrize("accuracy", [1, 0.9])
def test_aqm_is_ahead_of_random_questions_at_mnist(tmp_path, accuracy):
    mnist.fit(tmp_path, quiet, 5000, accuracy, 0)
    mnist.play(
        tmp_path, quiet, MnistSettings(games=600, turns=4, candidates=300, accuracy=accuracy, lookahead=2), tmp_path
    )
    aqm, ahead, chance = rows_of(tmp_path).values()
    assert all(ours > theirs for ours, theirs in zip(aqm["accuracy"][1:], chance["accuracy"][1:], strict=True))
    assert aqm["gain_interval"][0] > 0 and ahead["gain_interval"][0] > 0
    assert "how many" in page_of("mnist", tmp_path)


def ruled_games(first, count):
    """Games whose answers follow from the target's category and place."""
    random, kinds, games = Random(first), ["cat", "dog", "cup", HOSTILE], []
    for number in range(first, first + count):
        spots = random.sample([(kind, x) for kind in kinds for x in (10, 150)], 4)
        objects = [
            {"id": 7 + i, "category": kind, "category_id": 1, "bbox": [x, 20, 40, 30]}
            for i, (kind, x) in enumerate(spots)
        ]
        (kind, x), guesses = spots[0], random.sample(kinds, 3)
        asked = [(f"Is it a {each}?", each == kind) for each in guesses] + [
            ("On the left?", x < 100),
            ("is it at left", x < 100),
        ]
        random.shuffle(objects)
        qas = [{"question": question, "answer": "Yes" if truth else "No"} for question, truth in asked]
        image = {"id": number, "width": 200, "height": 100}
        games.append(
            {"id": number, "status": "success", "object_id": 7, "image": image, "qas": qas, "objects": objects}
        )
    return games


def save_games(file, games):
    text = "".join(json.dumps(game) + "\n" for game in games).encode()
    file.write_bytes(gzip.compress(text) if file.suffix == ".gz" else text)
    return file


@pytest.fixture(scope="module")
def game_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guesswhat")
    splits = {"train": ruled_games(0, 800), "test": ruled_games(1000, 200)}
    return {split: save_games(folder / f"guesswhat.{split}.jsonl.gz", games) for split, games in splits.items()}


@pytest.fixture(scope="module")
def oracles(game_files, tmp_path_factory):
    games, answerer, learnt = (tmp_path_factory.mktemp(name) for name in ("games", "answerer", "depA"))
    convert(games, game_files)
    oracle.fit(answerer, quiet, games, 6, 0)
    oracle.fit(learnt, quiet, games, 6, 1, answerer)
    return {"games": games, "trueA": answerer, "indA": answerer, "depA": learnt}


def test_both_layouts_and_files_as_people_save_them_read_the_same(tmp_path):
    games = ruled_games(0, 3)
    older = [
        {
            **{key: game[key] for key in ("status", "object_id")},
            "picture": game["image"],
            "qas": [{"q": qa["question"], "a": qa["answer"].upper()} for qa in game["qas"]],
            "objects": {str(each["id"]): {key: each[key] for key in ("category", "bbox")} for each in game["objects"]},
        }
        for game in games
    ]
    windows = save_games(tmp_path / "windows.jsonl", older)
    windows.write_bytes(b"\xef\xbb\xbf" + windows.read_bytes().replace(b"\n", b"\r\n\r\n"))
    read = read_games(save_games(tmp_path / "new.jsonl.gz", games))
    assert read == read_games(windows)
    assert read[0].boxes[read[0].target] in ([0.05, 0.2, 0.25, 0.5], [0.75, 0.2, 0.95, 0.5])


def test_real_games_are_read(shared_data):
    games = read_games(shared_data / "formats" / "guesswhat.real.jsonl")
    assert len(games) == 10
    assert (games[0].questions[0], games[0].answers[0], games[0].categories[games[0].target]) == (
        "is it an bear",
        0,
        "bear",
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"object_id": 99}, "line 2: object_id is 99, which is not among its objects"),
        ({"qas": [{"question": "big?", "answer": "Maybe"}]}, "line 2: an answer is 'Maybe'"),
        ({"objects": [{"id": 7, "category": "cat", "bbox": [1, 2]}]}, "line 2: bbox has 2 entries"),
        ({"image": {"id": 1, "width": 0, "height": 5}}, "line 2: the image has no width"),
    ],
)
def test_a_faulty_game_is_named(tmp_path, change, message):
    first, second = ruled_games(0, 2)
    with pytest.raises(UserError, match=message):
        read_games(save_games(tmp_path / "games.jsonl", [first, second | change]))


def test_a_cut_off_archive_and_a_leak_are_refused(game_files, tmp_path):
    (cut := tmp_path / "cut.jsonl.gz").write_bytes(game_files["test"].read_bytes()[:-50])
    with pytest.raises(UserError, match="cannot be unpacked"):
        read_games(cut)
    with pytest.raises(UserError, match="200 games are on images of"):
        convert(tmp_path, {"train": game_files["test"], "test": game_files["test"]})


def test_location_questions_are_the_centres_digits_in_base_three():
    _, thirds = guesswhat.location_questions(torch.tensor([[0.2, 0.9, 0.3, 1.0], [0.5, 0.5, 1.5, 1.5]]), 4)
    assert thirds.tolist() == [[0, 2, 2, 2], [2, 2, 2, 2]]


def test_aqm_finds_objects_by_rules_that_the_answerer_has_learnt(oracles, tmp_path):
    guesswhat.play(tmp_path, quiet, GuessWhatSettings(turns=3), **oracles)
    rows = rows_of(tmp_path)
    assert json.loads((oracles["trueA"] / "scores.json").read_text())["test/error"] < 0.01
    assert len(rows) == 9 and ("fixed", "trueA", "location") in rows
    for questions in ("countQ", "randQ"):
        assert rows["aqm", "depA", questions]["accuracy"][-1] > 0.95 > rows["random", "depA", questions]["accuracy"][-1]
    assert "countQ has 5 questions, and randQ 6" in page_of("guesswhat", tmp_path)  # two ask for the left


def test_online_learning_wins_back_most_of_what_a_swap_costs(oracles, tmp_path):
    guesswhat.play(tmp_path, quiet, GuessWhatSettings(turns=4, swap=True, learn=True), **oracles)
    rows = rows_of(tmp_path)
    assert rows["aqm", "depA", "countQ"]["accuracy"][-1] < 0.1
    assert rows["aqm-online", "depA", "countQ"]["accuracy"][-1] > 0.8


@pytest.mark.parametrize("variant", ["a", "transformer"])
def test_guesswhich_narrows_the_pool_by_asking_a_saved_model(trained, make_job, prepared, data, tmp_path, variant):
    """The caption names the animal, and only a question can tell its colour."""
    answerer, model = trained(variant).job.out, trained("transformer", "transformer.image_tokens=0").job.out
    (relabelled := tmp_path / "relabelled").mkdir()
    relabel(relabelled, quiet, prepared, answerer, prepared)
    before, after = (Dialogues.load(folder, "train") for folder in (prepared, relabelled))
    assert after.words_of(after.questions) == before.words_of(before.questions)
    assert after.words_of(after.answers[:, 0]) == before.words_of(before.answers[:, 0])
    speaker = guesswhich.SavedAnswerer(
        load(answerer), load_features(prepared, before.image_ids)[:], before.words_of(before.captions)
    )
    for round_ in range(2):  # what it says in a game is what depA is taught
        assert speaker(before.words_of(before.questions[:, round_])) == after.words_of(after.answers[:, round_])

    prior.fit(tmp_path, quiet, prepared, prepared, prepared, 2, 0)
    settings = GuessWhichSettings(games=40, turns=2, top=8, fluency=0.01)
    guesswhich.play(tmp_path, quiet, settings, prepared, prepared, tmp_path, model, relabelled, answerer, prepared)
    aqm, chance = rows_of(tmp_path).values()
    assert aqm["percentile"][0] == chance["percentile"][0] < 60
    assert aqm["percentile"][1] > 78  # within its colour's quarter of the pool
    assert "what color is it" in page_of("guesswhich", tmp_path, data)


def test_the_caption_prior_puts_the_images_that_fit_first(prepared, tmp_path):
    for name in ("train", "dev"):
        split = Dialogues.load(prepared, name)
        replace(split, captions=split.answers[:, 0]).save(tmp_path, name)  # the colour, which the features hold
    prior.fit(tmp_path, quiet, tmp_path, prepared, prepared, 40, 0)
    fitted = prior.CaptionPrior.load(tmp_path)
    logits = fitted(fitted.encode(["red", "green", "blue", "yellow"]), torch.eye(4))
    assert np.array_equal(logits.argmax(dim=1), range(4))


def test_play_runs_as_a_flow_and_then_from_the_cache(tmp_path):
    from mlflow import MlflowClient

    command = ["play", "mnist", "--turns", 3, "--json", *setting_flags(["mnist.games=50", "mnist.candidates=200"])]
    first, again = (flipdial(*command, cwd=tmp_path) for _ in range(2))
    rows = json.loads(first.stdout)
    assert [(row["questioner"], row["games"], len(row["accuracy"])) for row in rows] == [
        ("aqm", 50, 3),
        ("random", 50, 3),
    ]
    assert json.loads(again.stdout) == rows == results(tmp_path / "runs" / "latest")
    assert stages(again.stderr, "cached") == stages(first.stderr, "done") == {"fit depA", "play mnist", "report"}
    history = MlflowClient(f"sqlite:///{tmp_path}/runs/mlflow/mlflow.db").get_metric_history(
        rows[0]["run_id"], "play/accuracy"
    )
    assert [(metric.step, metric.value) for metric in history] == list(enumerate(rows[0]["accuracy"], 1))


def test_guesswhich_runs_from_dialogues_to_a_report_with_a_saved_answerer(trained, data, tmp_path):
    settings = [*TINY, "guesswhich.games=4", f"guesswhich.answerer={trained('a').job.out}"]
    done = flipdial(
        "play", "guesswhich", "--data", data, "--turns", 2, "--json", *setting_flags(settings), cwd=tmp_path
    )
    assert [len(row["percentile"]) for row in json.loads(done.stdout)] == [3, 3]
    assert {"relabel", "train depA", "fit prior", "play guesswhich"} <= stages(done.stderr, "done")
    assert "Belief in the target" in (tmp_path / "runs" / "latest" / "report.html").read_text()


def test_guesswhat_plans_its_three_models(game_files, tmp_path):
    done = flipdial("play", "guesswhat", "--data", game_files["test"].parent, "--dry-run", cwd=tmp_path)
    assert stages(done.stderr, "would run") == {
        "games",
        "fit answerer",
        "fit indA",
        "fit depA",
        "play guesswhat",
        "report",
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["guesswhat"], "needs --data"),
        (["guesswhat", "--data", "."], "there is no guesswhat.train.jsonl.gz"),
        (["mnist", "--set", "train.epochs=3"], "does not read it"),
        (["mnist", "--set", "mnist.acuracy=1"], "Did you mean 'mnist.accuracy'"),
        (["guesswhich", "--set", "model.image=false"], "look at the image"),
    ],
)
def test_a_mistake_in_a_game_is_named(tmp_path, arguments, message):
    assert message in flipdial("play", *arguments, cwd=tmp_path, status=2).stderr
