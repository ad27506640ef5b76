import json

import numpy as np
import pytest
from samples import ANIMALS, COLOURS
from watching import flipdial as command

import flipdial
from flipdial.api import Dialogue
from flipdial.aqm.person import PersonGame
from flipdial.data.dialogues import Candidates, Dialogues
from flipdial.data.features import load_features
from flipdial.errors import UserError
from flipdial.evaluation.ranking import likelihood_scores
from flipdial.models.base import Sampling
from flipdial.settings import EvaluateSettings

RED, GREEN, BLUE, YELLOW = np.eye(4, dtype=np.float32)


@pytest.fixture
def load(trained):
    return lambda variant: flipdial.load(trained(variant).job.out)


@pytest.mark.parametrize("variant", ["a", "transformer"])
def test_answers_follow_the_image_singly_and_in_batches(load, variant):
    model = load(variant)
    assert model.answer(BLUE, "What COLOR is it?", "a photo of a cat") == "blue"
    dialogues = [Dialogue(RED), Dialogue(GREEN, "a photo of a dog", [("what color is it", "green")]), Dialogue(YELLOW)]
    questions = ["what color is it", "which animal is this", "what color is it"]
    assert model.answer_batch(dialogues, questions) == ["red", "it is a dog", "yellow"]


@pytest.mark.parametrize("variant", ["a", "bar8", "transformer"])
def test_the_api_gives_the_evaluation_stages_scores(load, prepared, variant):
    model, split, candidates = load(variant), Dialogues.load(prepared, "val"), Candidates.load(prepared, "val")
    features, texts = load_features(prepared, split.image_ids)[:], split.sentences.texts
    corpus, protocol = model.network.corpus(split, features), model.network.protocols[0]
    evaluated = likelihood_scores(model.network, corpus, candidates, protocol, Sampling.of(EvaluateSettings()))
    for row in (0, 1, len(candidates) - 1):
        dialogue, round_ = candidates.dialogue[row], candidates.round[row]
        rounds = [(texts[q], texts[a]) for q, a in zip(split.questions[dialogue], split.answers[dialogue], strict=True)]
        options = [candidates.sentences.texts[option] for option in candidates.options[row]]
        ranked = model.rank(
            features[dialogue], rounds[round_][0], options, texts[split.captions[dialogue]], rounds[:round_]
        )
        assert dict(ranked) == pytest.approx(dict(zip(options, evaluated[row], strict=True)), abs=1e-3)
        assert ranked[0][1] == max(score for _, score in ranked)


def test_the_transformer_writes_a_caption_and_asks_without_the_image(load):
    model = load("transformer")
    imagined = model.imagine(GREEN, rounds=2)
    assert imagined.caption in [f"a photo of a {animal}" for animal in ANIMALS]
    assert imagined.history[0] == ("what color is it", "green")
    assert model.imagine(GREEN, "My cat!", rounds=1).caption == "My cat!"
    assert model.ask(None, "a photo of a cat") == "what color is it"
    assert len({model.answer(None, "what color is it", seed=seed) for seed in range(12)} & set(COLOURS)) > 1


@pytest.mark.parametrize("variant", ["bar8", "transformer"])
def test_a_persons_answer_narrows_the_games_belief(load, variant):
    game = PersonGame(load(variant), np.eye(4, dtype=np.float32))
    assert game.question(()) == "what color is it"
    assert game.belief((("what color is it", "Blue!"),)).argmax() == 2
    assert game.question((("What color is it?", "blue"),)) != "what color is it"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(("why " * 3000,), "limit is 10,000"), ((None,), "not text"), (("why", "", ["is it", "no"]), "holds pairs")],
)
def test_what_is_not_a_dialogue_is_refused(load, arguments, message):
    with pytest.raises(UserError, match=message):
        load("a").answer(RED, *arguments)


def test_a_block_model_asks_and_imagines(load):
    model = load("bar8")
    assert len(model.imagine(RED, rounds=12).history) == 12
    assert model.imagine(RED, seed=1).history == model.imagine(RED, seed=1).history
    assert model.ask(RED).split()[0] == "what"


def test_a_model_that_cannot_do_something_says_which_can(load):
    model = load("a")
    with pytest.raises(UserError, match=r"a cannot ask questions\. These can: b, bar8, bar10, transformer"):
        model.ask(RED)
    with pytest.raises(UserError, match="transformer can do without"):
        model.answer(None, "what color is it")
    with pytest.raises(UserError, match="precomputed features"):
        model.answer("photo.jpg", "what color is it")


def test_ask_and_imagine_on_the_command_line(trained, tmp_path):
    from PIL import Image

    Image.new("L", (9, 9)).save(tmp_path / "my photo.png")
    model = trained("bar8", "model.image=false").job.out
    asked = command("ask", model, "my photo.png", "Is it alive?", "zzz", "--samples", 3, "--json", cwd=tmp_path)
    first, second = json.loads(asked.stdout)["dialog"]
    assert (first["question"], len(first["samples"])) == ("Is it alive?", 3)
    assert second["answer"] and "<" not in asked.stdout
    assert command("imagine", model, "my photo.png", "--samples", 2, cwd=tmp_path).stdout.count("Q: ") == 20
    assert "gone.jpg: cannot be read" in command("ask", model, "gone.jpg", "why", cwd=tmp_path, status=2).stderr
