import json
from collections import Counter

import numpy as np
import pytest
from samples import save, visdial

from flipdial.data.candidates import build_candidates
from flipdial.data.dialogues import ABSENT, Dialogues
from flipdial.data.folder import DataFolder, image_ids_in
from flipdial.data.splits import read_annotated, tokenize_held_out, tokenize_train
from flipdial.data.visdial import read_dialogues
from flipdial.errors import UserError
from flipdial.settings import SplitSettings

TWO = [(7, "A café", [("Is it red?", "Yes!"), ("How many?", "1")]), (9, "a dog", [("Is it red?", "no")])]


def test_dialogues_keep_their_text_and_rounds_through_parquet(tmp_path):
    read_dialogues(save(tmp_path / "d.json", visdial(TWO)))[0].save(tmp_path, "val")
    dialogues = Dialogues.load(tmp_path, "val")
    assert dialogues.rounds.tolist() == [2, 1]
    assert dialogues.words_of(dialogues.answers) == ["yes", "one", "no"]
    assert dialogues.sentences.texts[dialogues.captions[0]] == "A café"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-8"])
def test_a_file_saved_on_windows_with_ids_as_text_reads_like_a_clean_one(tmp_path, encoding):
    document = visdial(TWO)
    document["data"]["dialogs"][0] |= {"image_id": "7", "extra": None}
    document["data"]["dialogs"][1] |= {"image_id": 9.0}
    (tmp_path / "d.json").write_text(json.dumps(document, indent=2, ensure_ascii=False), encoding, newline="\r\n")
    dialogues, _ = read_dialogues(tmp_path / "d.json")
    assert dialogues.image_ids.tolist() == image_ids_in(tmp_path / "d.json") == [7, 9]
    assert dialogues.words_of(dialogues.captions) == ["a café", "a dog"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gt_index": 104}, "gt_index is 104, but there are 13 options"),
        ({"question": -1}, "question is -1, but there are 2 questions"),
        ({"answer": "no"}, "answer is 'no', which is not a whole number"),
        ({"answer": True}, "answer is True, which is not a whole number"),
        ({"answer": 0}, "gt_index points to '1', but the answer is 'yes'"),
        ({"answer_options": [1, 2]}, "answer_options has 2 entries, but 13 are expected"),
        ({"answer_options": [99] * 13}, "answer_options holds 99, but there are 13 answers"),
        ({"answer_options": [None] * 13}, "not a list of numbers"),
    ],
)
def test_a_faulty_round_is_named_with_its_file_and_dialogue(tmp_path, change, message):
    document = visdial(TWO, options=True)
    document["data"]["dialogs"][0]["dialog"][1] |= change
    with pytest.raises(UserError) as error:
        read_dialogues(save(tmp_path / "val.json", document))
    assert "val.json: dialog 0 (image 7), round 2: " in str(error.value)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"data": ', "not valid JSON.*line 1"), ("[]", "expected an object with 'data'"), ('{"data": {}}', "missing")],
)
def test_a_malformed_file_is_named(tmp_path, content, message):
    (tmp_path / "val.json").write_text(content)
    with pytest.raises(UserError, match=rf"val\.json: .*{message}"):
        read_dialogues(tmp_path / "val.json")


def test_an_image_in_both_train_and_val_is_refused(tmp_path):
    for split in ("train", "val"):
        save(tmp_path / f"visdial_1.0_{split}.json", visdial(TWO))
    tokenize_train(DataFolder(tmp_path), SplitSettings(), tmp_path)
    with pytest.raises(UserError, match=r"val\.json: dialog 0 \(image 7\): the image is also in .*train\.json. 2 of 2"):
        tokenize_held_out(DataFolder(tmp_path), SplitSettings(), "val", tmp_path, tmp_path)


def test_the_dev_slice_shares_no_image_with_train(tmp_path):
    save(tmp_path / "visdial_1.0_train.json", visdial([(100 + n // 2, "", TWO[0][2]) for n in range(40)]))
    save(tmp_path / "visdial_1.0_val.json", visdial(TWO))
    tokenize_train(DataFolder(tmp_path), SplitSettings(dev=0.25), tmp_path)
    kept, dev = Dialogues.load(tmp_path, "train"), Dialogues.load(tmp_path, "dev")
    assert (len(kept), len(dev)) == (30, 10)
    assert not set(kept.image_ids) & set(dev.image_ids)


def test_dense_annotations_count_rounds_from_one(tmp_path):
    dense = save(tmp_path / "dense.json", [{"image_id": 7, "round_id": 2, "relevance": [0.5] * 13}])
    _, candidates = read_annotated(save(tmp_path / "val.json", visdial(TWO, options=True)), dense)
    assert candidates.relevance[:, 0].tolist() == [0, 0.5, 0]


def test_the_real_test_split_ranks_only_each_last_round(shared_data):
    dialogues, candidates = read_dialogues(shared_data / "formats" / "visdial_1.0_test.json")
    assert candidates.round.tolist() == (dialogues.rounds - 1).tolist()
    assert candidates.options.shape == (12, 100)
    assert (candidates.truth == ABSENT).all()


def test_built_candidates_are_distinct_seeded_and_from_training_answers(tmp_path):
    def spelled(kind, count):
        return [f"{kind} {chr(97 + n // 26)}{chr(97 + n % 26)}" for n in range(count)]

    colours, popular, others = spelled("colour", 20), spelled("popular", 30), spelled("other", 400)
    answers = [*colours, *popular, *others, "unseen", "secret"]
    pairs = [("what colour is the car", a) for a in colours] + [("is it", a) for a in popular * 2]
    pairs += [("where is it", a) for a in others]
    train, _ = read_dialogues(save(tmp_path / "t.json", visdial([(n, "", [p]) for n, p in enumerate(pairs)], answers)))
    rounds = [("what colour is the bus", "unseen"), ("is it", "secret")]
    val, _ = read_dialogues(save(tmp_path / "v.json", visdial([(n, "", rounds) for n in range(30)], answers)))

    built = build_candidates(val, train, seed=0)
    first = [built.sentences.words[option] for option in built.options[0]]
    assert len(set(first)) == 100
    assert first[built.truth[0]] == "unseen"
    assert set(first) >= {*colours, *popular}
    assert "secret" not in first
    assert max(Counter(built.truth.tolist()).values()) < 6
    assert np.array_equal(built.options, build_candidates(val, train, seed=0).options)
    assert not np.array_equal(built.truth, build_candidates(val, train, seed=1).truth)
