"""What must hold for any input. The examples are seeded, so every run tries the same ones."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from samples import own_dialogue, save, save_lines, visdial

from flipdial.aqm.belief import MOST_EVIDENCE, AnswerTable, update
from flipdial.data.guesswhat import read_games
from flipdial.data.splits import read_split
from flipdial.data.text import normalise
from flipdial.errors import UserError
from flipdial.evaluation.metrics import ranking_metrics
from tasks.stage import Stage

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)
texts = st.text(st.characters(exclude_categories=["Cs"]), max_size=20)
dialogues = st.lists(
    st.tuples(texts, st.lists(st.tuples(texts, texts), min_size=1, max_size=3)), min_size=1, max_size=3
)
leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)
values = st.recursive(
    leaves,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=4,
)
GAME = {
    "status": "success",
    "object_id": 1,
    "image": {"id": 1, "width": 9, "height": 9},
    "qas": [{"question": "big?", "answer": "No"}],
    "objects": [{"id": 1, "category": "cat", "bbox": [1, 2, 3, 4]}],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


@seeded
@given(dialogues)
def test_both_formats_give_back_the_text_that_they_were_given(folder, said):
    answers = sorted({answer for _, rounds in said for _, answer in rounds})
    for file in (
        save(folder / "d.json", visdial([(number, *each) for number, each in enumerate(said)], answers)),
        save_lines(folder / "d.jsonl", [own_dialogue("a.jpg", *rounds, caption=caption) for caption, rounds in said]),
    ):
        read, _ = read_split(file)
        assert read.texts_of(read.captions) == [caption for caption, _ in said]
        assert list(zip(read.texts_of(read.questions), read.texts_of(read.answers), strict=True)) == [
            exchange for _, rounds in said for exchange in rounds
        ]


def cells(holder):
    for key in range(len(holder)) if isinstance(holder, list) else holder if isinstance(holder, dict) else ():
        yield holder, key
        yield from cells(holder[key])


@pytest.mark.parametrize(
    ("name", "clean", "read"),
    [
        ("d.json", visdial([(1, "a cat", [("why", "no")])], ["yes", "no"], options=True), read_split),
        ("d.jsonl", own_dialogue("a.jpg", ("why", "no"), caption="a cat"), read_split),
        ("g.jsonl", GAME, read_games),
    ],
    ids=["visdial", "own", "guesswhat"],
)
@settings(seeded, max_examples=300)
@given(data=st.data())
def test_a_reader_reads_or_names_the_file_whatever_a_field_holds(folder, name, clean, read, data):
    places = list(cells(record := json.loads(json.dumps(clean))))
    holder, key = places[data.draw(st.integers(0, len(places) - 1))]
    holder[key] = data.draw(values)
    try:
        assert read(save(folder / name, record))
    except UserError as error:
        assert name in str(error)


@seeded
@given(texts, st.booleans())
def test_tokenised_text_is_words_between_single_spaces_whatever_surrounds_it(text, spell):
    words = normalise(text, spell)
    assert words == " ".join(words.split()) == normalise(f"  {text} ?\r\n", spell)
    assert normalise(f"{text} can\u2019t", spell) == normalise(f"{text} CAN'T", spell)
    assert not spell or not set(words) & set("0123456789?.,'<>")


@seeded
@given(arrays(float, 12, elements=st.sampled_from([-np.inf, 0, 1, 2])), st.permutations(range(12)), st.integers(0, 11))
def test_metrics_ignore_the_options_order_and_ties_share_their_ranks(scores, order, truth):
    relevance = np.arange(12) % 3 / 2
    plain = ranking_metrics(scores[None], np.array([truth]), relevance[None])
    shuffled = ranking_metrics(scores[None, order], np.array([order.index(truth)]), relevance[None, order])
    assert np.allclose(list(shuffled.values()), list(plain.values()))
    every = ranking_metrics(np.tile(scores, (12, 1)), np.arange(12), np.tile(relevance, (12, 1)))
    assert (every["mr"].sum(), every["r5"].sum()) == pytest.approx((78, 5))
    assert 0 <= plain["ndcg"] <= 1 + 1e-9


@seeded
@given(
    st.lists(
        st.dictionaries(st.sampled_from("ab"), st.integers(0, 2) | st.sampled_from(["1", "", "a b"])),
        min_size=2,
        max_size=2,
    )
)
def test_stages_share_a_key_exactly_if_they_and_their_inputs_share_their_settings(pair):
    def keys(own, label):
        first = Stage("vocab", "stages:vocab", (), label, own, context={"path": label})
        return first.key({}), Stage("train", "stages:train", (), inputs={"vocabulary": first}).key({})

    one, other = keys(pair[0], "one"), keys(dict(reversed(pair[1].items())), "other")
    assert (one[0] == other[0]) == (one[1] == other[1]) == (pair[0] == pair[1])


@seeded
@given(arrays(np.float32, (3, 1, 5), elements=st.floats(-30, 0, width=32) | st.just(-np.inf)))
def test_a_belief_stays_a_distribution_in_any_order_of_answers_and_rules_nothing_out(evidence):
    prior, (first, second, _) = torch.zeros(1, 5).log_softmax(dim=1), torch.tensor(evidence)
    belief = update(update(prior, first), second)
    torch.testing.assert_close(belief, update(update(prior, second), first), atol=1e-4, rtol=0)
    assert belief.exp().sum().item() == pytest.approx(1) and belief.max() - belief.min() <= 2 * MOST_EVIDENCE + 1e-3
    if first.max() - first.min() < MOST_EVIDENCE:
        torch.testing.assert_close(update(prior, first), first.log_softmax(dim=1), atol=1e-4, rtol=0)
    gain = AnswerTable(torch.tensor(evidence).clamp(min=-99).permute(1, 2, 0).log_softmax(dim=2)).predict(belief)[1]
    assert -1e-4 <= gain <= torch.special.entr(belief.exp()).sum() + 1e-4
