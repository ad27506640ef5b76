import numpy as np
import pytest
from samples import save, visdial

from flipdial.data.text import normalise
from flipdial.data.visdial import read_dialogues
from flipdial.data.vocabulary import PAD, UNKNOWN, Vocabulary
from flipdial.data.word2vec import load_vectors
from flipdial.errors import UserError


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("I can't tell", "i cant tell"),
        ("I can\u2019t tell", "i cant tell"),
        ("  Yes, it IS!? ", "yes it is"),
        ("2 men, 21 dogs", "two men twenty one dogs"),
        ("18-27", "eighteen twenty seven"),
        ("in her 20's", "in her twenties"),
        ("the 3rd", "the third"),
        ("1,000 or 1,2", "one thousand or one two"),
        ("2.5 inches", "two point five inches"),
        ("cafe\u0301 CAFÉ", "café café"),
        ("बिल्ली है", "बिल्ली है"),
        ("有2只猫。ねこ", "有 two 只 猫 ね こ"),
        ("9" * 400, " ".join(["nine"] * 400)),
        ("<pad> ...", "pad"),
    ],
)
def test_sentences_are_tokenised_as_appendix_e_says(text, words):
    assert normalise(text) == words


@pytest.mark.parametrize("text", ["größe 2,5 m", "有 2 只猫", "นี่คือแมว", "кошка дома", "고양이 있어요", "هل هناك قطة"])
def test_any_language_comes_back_as_it_was_written(text):
    vocabulary = Vocabulary.of_texts([words := normalise(text, spell_numbers=False)], 0, spells_numbers=False)
    assert vocabulary.decode(vocabulary.encode([words], 20)[0].tolist()) == text


def test_a_small_text_keeps_its_rare_words_and_a_large_one_does_not():
    assert Vocabulary.of_texts(["a a a a a b"], 0).words[2:] == ["a", "b"]
    assert Vocabulary.of_texts(["a " * 99 + "b"], 0).words[2:] == ["a"]


def test_rare_words_are_unknown_and_sentences_are_padded_or_cut(tmp_path):
    dialogues = [(n, "", [("is it big" if n else "is it huge", "yes")]) for n in range(6)]
    vocabulary = Vocabulary.build(read_dialogues(save(tmp_path / "d.json", visdial(dialogues)))[0], min_count=5)
    assert vocabulary.words[2:] == ["is", "it", "yes", "big"]  # "no" is listed in the file, but nobody says it
    assert vocabulary.encode(["is huge", "is it big yes"], 3).tolist() == [[2, UNKNOWN, PAD], [2, 3, 5]]
    assert vocabulary.decode([2, UNKNOWN, 5, PAD]) == "is big"


@pytest.mark.parametrize("name", ["vectors.txt", "vectors.bin", "vectors.bin.gz"])
def test_word_vectors_load_from_either_format(tmp_path, name):
    from gensim.models import KeyedVectors

    stored = KeyedVectors(2)
    stored.add_vectors(["Cat", "cat", "don't", "zebra"], np.array([[9, 9], [1, 0], [0, 2], [5, 5]], dtype=np.float32))
    stored.save_word2vec_format(str(tmp_path / name), binary=".bin" in name)
    vectors = load_vectors(tmp_path / name, ["cat dont", "dog"])
    assert vectors.of_sentences(["cat dont dog", "dog"]).tolist() == [[0.5, 1], [0, 0]]
    assert name in vectors.source


def test_a_file_that_holds_no_word_vectors_is_named(tmp_path):
    (tmp_path / "glove.txt").write_text("cat 0.1 0.2\n")
    with pytest.raises(UserError, match=r"glove\.txt: not in word2vec's text format"):
        load_vectors(tmp_path / "glove.txt", ["cat"])
