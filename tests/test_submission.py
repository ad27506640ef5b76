import json
import shutil

import pytest
from samples import ANSWERS, save

from flipdial.data.folder import DataFolder
from flipdial.errors import UserError
from flipdial.evaluation.challenge import rank_split
from flipdial.evaluation.submission import score_submission

VAL = "visdial_1.0_val.json"


def rank(model, folder, split="val", protocol=None):
    return rank_split(model, DataFolder(folder), split, protocol, lambda *progress: None)


def perfect(data):
    entries = []
    for dialog in json.loads((data / VAL).read_text())["data"]["dialogs"]:
        for number, turn in enumerate(dialog["dialog"], 1):
            ranks = [(option - turn["gt_index"]) % len(ANSWERS) + 1 for option in range(len(ANSWERS))]
            entries.append({"image_id": dialog["image_id"], "round_id": number, "ranks": ranks})
    return entries


@pytest.mark.parametrize(
    ("variant", "protocol"), [("a", None), ("a", "elbo"), ("a", "w2v"), ("bar8", None), ("transformer", "calibrated")]
)
def test_the_test_split_ranks_as_val_does_without_the_answer_or_the_options_order(
    trained, data, tmp_path, variant, protocol
):
    model, document = trained(variant).job.out, json.loads((data / VAL).read_text())
    for dialog in document["data"]["dialogs"]:
        *earlier, last = dialog["dialog"]
        dialog["dialog"] = [{"question": turn["question"], "answer": turn["answer"]} for turn in earlier]
        dialog["dialog"].append({"question": last["question"], "answer_options": last["answer_options"][::-1]})
    save(tmp_path / "visdial_1.0_test.json", document)
    shutil.copy(data / "features.parquet", tmp_path)

    last_rounds = {entry["image_id"]: entry for entry in rank(model, data, protocol=protocol)}
    submitted = rank(model, tmp_path, "test", protocol)
    assert [entry | {"ranks": entry["ranks"][::-1]} for entry in submitted] == list(last_rounds.values())
    assert all(sorted(entry["ranks"]) == list(range(1, len(ANSWERS) + 1)) for entry in submitted)


def test_ranking_by_the_oracle_is_refused(trained, data):
    with pytest.raises(UserError, match="It can by lw, elbo, w2v"):
        rank(trained("a").job.out, data, protocol="w2v-recon")


def test_a_perfect_submission_in_any_order_scores_one(data, tmp_path):
    row = score_submission(save(tmp_path / "mine.json", perfect(data)[::-1]), DataFolder(data))
    assert (row["model"], row["metrics"]["mr"], row["metrics"]["mrr"]) == ("mine", 1, 1)
    assert 0 <= row["metrics"]["ndcg"] < 1


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda entries: entries[1:], r"1 of \d+ rounds are missing \(first: image 131, round 1\)"),
        (lambda entries: [entries[0], *entries], "entry 1 .*ranked twice"),
        (lambda entries: [entries[0] | {"round_id": 0}], "no such round"),
        (lambda entries: [entries[0] | {"ranks": [1] * 13}], r"entry 0 \(image 131, round 1\): .*each of 1 to 13 once"),
        (lambda entries: {"ranks": entries}, "expected a list"),
    ],
)
def test_an_invalid_submission_is_refused_with_the_reason(data, tmp_path, spoil, message):
    with pytest.raises(UserError, match=message):
        score_submission(save(tmp_path / "ranks.json", spoil(perfect(data))), DataFolder(data))
