import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from samples import HOSTILE, PUBLISHED_LAYOUT, save, visdial

from flipdial.data.dialogues import Candidates
from flipdial.data.vectors import WordVectors
from flipdial.data.visdial import read_dialogues
from flipdial.evaluation.baselines import AnswerCounts, evaluate_baselines
from flipdial.evaluation.evaluator import Evaluator
from flipdial.evaluation.job import EvaluationJob
from flipdial.evaluation.parts import combine, cut_into_parts
from flipdial.evaluation.report import ReportSources, write_report
from flipdial.evaluation.similarity import Similarity
from flipdial.models.card import ModelCard
from flipdial.models.saved import load_model, save_model
from flipdial.settings import EvaluateSettings


@pytest.fixture(scope="module")
def evaluate(prepared, tmp_path_factory):
    def run(model, candidates=prepared, parts=(range(20),), **settings):
        job = EvaluationJob(
            EvaluateSettings(**settings), prepared, candidates, prepared, tmp_path_factory.mktemp("evaluation")
        )
        combine(job, list(map(Evaluator(job, model, prepared).measure, parts))) if model else evaluate_baselines(job)
        return job.out

    return run


def stored(folder):
    return json.loads((folder / "evaluation.json").read_text())


def report(data, prepared, models, evaluations, folder):
    write_report(
        ReportSources("<i>", "val", data, prepared, prepared, prepared, models, evaluations), folder / "r.html"
    )
    return (folder / "r.html").read_text()


def test_baselines_count_training_answers(tmp_path):
    said = [("is it red", "yes")] * 3 + [("is it big", "no"), ("what color", "red"), ("what color is it", "red")]
    counts = AnswerCounts(read_dialogues(save(tmp_path / "t.json", visdial([(1, "", said)])))[0])
    asked = visdial([(2, "", [("Is it?", "no"), ("what color now", "no"), ("why", "no")])], options=True)
    val, candidates = read_dialogues(save(tmp_path / "v.json", asked))

    def best(scores):
        ranked = np.take_along_axis(candidates.options, np.argsort(-scores), axis=1)
        return [list(dict.fromkeys(candidates.sentences.words[option] for option in row))[:3] for row in ranked]

    assert best(counts.frequency_scores(candidates)) == [["yes", "red", "no"]] * 3
    assert best(counts.question_type_scores(val, candidates)) == [
        ["yes", "no", "red"],
        ["red", "yes", "no"],
        ["yes", "red", "no"],
    ]


def test_s_w2v_is_the_cosine_of_mean_word_vectors(tmp_path):
    answers = ["up", "up right", "right up", "nothing known"]
    _, candidates = read_dialogues(save(tmp_path / "v.json", visdial([(1, "", [("q", "up")])], answers, options=True)))
    similarity = Similarity(candidates, WordVectors(["up", "right"], np.array([[0, 3], [4, 0]]), ""))
    by_text = dict(
        zip(np.array(candidates.sentences.texts)[candidates.options[0]], similarity.scores(["up"])[0], strict=True)
    )
    assert by_text == pytest.approx({"up": 1, "up right": 0.6, "right up": 0.6, "nothing known": 0})
    assert np.array_equal(similarity.scores(["up"]), similarity.constant_scores("up"))


@pytest.mark.parametrize("variant", ["a", "bar8", "transformer", None])
def test_shuffling_the_candidates_changes_no_score(evaluate, trained, prepared, tmp_path, variant):
    candidates = Candidates.load(prepared, "val")
    order = np.random.default_rng(0).random(candidates.options.shape).argsort(axis=1)
    replace(
        candidates,
        options=np.take_along_axis(candidates.options, order, axis=1),
        relevance=np.take_along_axis(candidates.relevance, order, axis=1),
        truth=(order == candidates.truth[:, None]).argmax(axis=1),
    ).save(tmp_path, "val")
    Candidates.load(prepared, "dev").save(tmp_path, "dev")
    model = variant and trained(variant).job.out
    assert stored(evaluate(model, tmp_path)) == stored(evaluate(model))


@pytest.mark.parametrize("variant", ["a", "bar8", "transformer"])
def test_every_protocol_gets_a_row_and_every_score_an_interval(evaluate, trained, variant):
    rows = {row["protocol"]: row for row in stored(evaluate(trained(variant).job.out))["rows"]}
    assert tuple(rows) == trained(variant).model.protocols
    for protocol, row in rows.items():
        two_way = {"ce", "question_relevance", "distinct_answers", "repeated_questions", "copied_questions"}
        two_way |= {"kld", "dispersion"} if trained(variant).model.has_latent else set()
        assert set(row["metrics"]) >= (two_way if "two-way" in protocol else {"mr", "mrr", "r1", "r5", "r10", "ndcg"})
        assert row.get("oracle", False) == (protocol == "w2v-recon")
        for name, value in row["metrics"].items():
            assert row["intervals"][name][0] - 1e-9 <= value <= row["intervals"][name][1] + 1e-9
    assert rows[trained(variant).model.protocols[0]]["metrics"]["mrr"] > 0.7


@pytest.mark.parametrize("dialogues", [1, 40, 41, 145, 2064, 40504])
def test_parts_hold_every_dialogue_once(dialogues):
    parts = cut_into_parts(dialogues)
    assert [dialogue for part in parts for dialogue in part] == list(range(dialogues))
    assert max(map(len, parts)) <= min(512, min(map(len, parts)) + 1)


@pytest.mark.parametrize("variant", ["a", "bar8", "transformer"])
def test_uneven_parts_give_the_scores_of_the_whole(evaluate, trained, variant):
    model, parts = trained(variant).job.out, [range(7), range(7, 8), range(8, 20)]
    whole, sharded = stored(evaluate(model)), stored(evaluate(model, parts=parts))
    assert sharded["examples"] == whole["examples"]
    assert sharded["latent"] == (whole["latent"] and pytest.approx(whole["latent"], rel=1e-4))
    for row, expected in zip(sharded["rows"], whole["rows"], strict=True):
        assert (row["count"], row["metrics"].keys()) == (expected["count"], expected["metrics"].keys())
        for name in row["metrics"].keys() - {"distinct_answers"}:  # which is measured on the first part alone
            assert row["metrics"][name] == pytest.approx(expected["metrics"][name], rel=1e-4), name
            assert row["intervals"][name] == pytest.approx(expected["intervals"][name], rel=1e-4, abs=1e-6), name


def test_without_writing_a_model_is_only_ranked(evaluate, trained, data, prepared, tmp_path):
    model = trained("transformer").job.out
    evaluation = evaluate(model, writing=False)
    assert stored(evaluation)["rows"] == stored(evaluate(model))["rows"][:2]
    page = report(data, prepared, {"t": model}, {"t": evaluation, "baselines": evaluate(None)}, tmp_path)
    assert "calibrated likelihood" in page and "Sampled answers" not in page


def test_the_published_layout_is_evaluated_under_every_protocol_too(evaluate, trained):
    trainer = trained("bar8", *PUBLISHED_LAYOUT)
    rounds = len(Candidates.load(trainer.job.tokens, "val"))
    assert [row["count"] for row in stored(evaluate(trainer.job.out))["rows"]] == [rounds] * 5


def test_the_report_is_self_contained_and_users_text_stays_text(evaluate, trained, data, prepared, tmp_path):
    models = {name: trained(name).job.out for name in ("a", "bar8")}
    page = report(data, prepared, models, {n: evaluate(m) for n, m in (models | {"baselines": None}).items()}, tmp_path)
    assert "&lt;script&gt;alert(" in page and "{{ 7*7 }}" in page
    assert HOSTILE not in page and "<script" not in page and "<i>" not in page
    assert "http" not in page.replace("http-equiv", "").split("base64,")[0]
    for expected in (
        "Published, on other data",
        "<mark>oracle",
        "baseline-constant",
        "Imagined dialogues",
        "trained on",
    ):
        assert expected in page
    assert "a: shuffling" not in page


def test_the_report_says_when_a_model_ignores_its_inputs_and_its_latent(evaluate, trained, data, prepared, tmp_path):
    folder = shutil.copytree(trained("a").job.out, tmp_path / "dead")
    model = load_model(folder, torch.device("cpu"))
    for part in (model.decoder.words, model.copy, model.posterior_network):
        for parameter in part.parameters():
            parameter.data.zero_()
    save_model(model, ModelCard.load(folder), folder)
    page = report(data, prepared, {"a": folder}, {"a": evaluate(folder), "baselines": evaluate(None)}, tmp_path)
    for expected in ("latent has collapsed", "shuffling the images does not", "shuffling the questions does not"):
        assert expected in page
    assert "not clearly better than counting" in page
