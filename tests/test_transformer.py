import shutil
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from samples import COLOURS

from flipdial.data.batches import ANSWER, QUESTION
from flipdial.data.dialogues import Sentences
from flipdial.models import heads
from flipdial.models.base import DialogueModel, Sampling
from flipdial.models.calibration import Calibration
from flipdial.models.context import Context
from flipdial.models.heads import TwoLevelSoftmax
from flipdial.models.packing import gist_at_markers, pack, prefix_tree
from flipdial.models.saved import load_model
from flipdial.training.optimiser import Muon

OPTIONS = ["it is a cat", "it is a dog", "it is", "red", "", "red", "a cat it is"]


@pytest.fixture(scope="module")
def tiny_base(tmp_path_factory):
    from tokenizers import ByteLevelBPETokenizer
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    folder, pieces = tmp_path_factory.mktemp("base"), ByteLevelBPETokenizer()
    pieces.train_from_iterator([f" {text}" for text in OPTIONS + COLOURS] * 2, vocab_size=300, special_tokens=["<s>"])
    PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer, bos_token="<s>").save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=320, num_hidden_layers=2, initializer_range=0.3, **sizes)).save_pretrained(
        folder
    )
    return folder


@pytest.fixture(params=["from scratch", "from a base"])
def trainer(request, trained, tiny_base):
    base = [f"transformer.base={tiny_base}", "train.epochs=1"]
    with torch.no_grad():
        yield trained("transformer", *(base if request.param == "from a base" else []))


def encoded(model, texts):
    return torch.tensor(model.encode(Sentences(texts, texts), model.shape.length)).long()


def test_a_prefix_tree_holds_each_prefix_once():
    tree = prefix_tree(torch.tensor([[[5, 6, 0], [5, 6, 7], [5, 8, 0], [9, 0, 0]]]))
    assert (tree.words.tolist(), tree.depths.tolist()) == ([[5, 6, 7, 8, 9]], [[0, 1, 2, 1, 0]])
    assert [path[: depth + 1].tolist() for path, depth in zip(tree.paths[0], tree.depths[0], strict=True)] == [
        [0],
        [0, 1],
        [0, 1, 2],
        [0, 3],
        [4],
    ]


def test_the_tree_gives_each_option_the_likelihood_of_a_plain_pass(trainer):
    model, batch = trainer.model, trainer.train_set.batch(np.flatnonzero(trainer.train_set.rounds == 4)[:2])
    places, options = torch.tensor([[0, 0], [1, 3], [0, 2]]), encoded(model, OPTIONS)
    answers_only = replace(model.settings, question_weight=0, caption_weight=0)

    def plain(dialogue, round_, option):
        """The training loss with this answer, less that of the rounds before."""
        own = batch[dialogue : dialogue + 1].before(round_, ANSWER)
        own.words[0, -1, ANSWER] = option
        return (model(own.between(0, round_), 1).objective if round_ else 0) - model(own, 1).objective

    fast = model.score(batch, places, options.expand(3, -1, -1), "likelihood", Sampling())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model, "settings", answers_only)
        expected = torch.tensor([[plain(*place, option) for option in options] for place in places.tolist()])
    torch.testing.assert_close(fast, expected, atol=2e-3, rtol=1e-4)


@pytest.mark.parametrize("gradients", [False, True])
def test_the_context_gives_the_states_of_the_networks_own_attention(trainer, gradients):
    network, lengths = trainer.model.reader.network, torch.tensor([5, 2, 7])
    embedded, real = torch.randn(3, 7, network.config.hidden_size) * 0.1, torch.arange(7) < lengths[:, None]
    with torch.set_grad_enabled(gradients):
        states = Context(network, torch.zeros_like(lengths)).read(embedded, real)
    plain = deepcopy(network)
    plain.set_attn_implementation("eager")
    expected = plain.base_model(inputs_embeds=embedded).last_hidden_state
    torch.testing.assert_close(states[real], expected[real], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("slot", [QUESTION, ANSWER])
def test_each_word_written_with_the_cache_is_the_likeliest_by_the_tree(trainer, slot):
    model, batch = trainer.model, trainer.dev_set.batch([0, 1, 2]).before(1, slot)
    written = model.write(batch, slot, Sampling(greedy=True)).words[:, 0, slot]
    every_word = model.reader.speakable.nonzero()[:, 0]
    for row, words in enumerate(written):
        for position in range(min(3, 1 + int((words != 0).sum()))):
            choices = every_word[position == 0 :]
            # Options that fill their room have no end to score, so these differ in their last word alone.
            options = torch.column_stack([words[:position].expand(len(choices), -1), choices])
            scores = model.reader.likelihood(model.read_up_to(batch[row : row + 1], 3 + slot), options[None])[0]
            assert scores[choices == words[position]].item() == pytest.approx(scores.max().item(), abs=1e-3)


def test_one_pass_under_many_views_equals_a_pass_for_each_image(trained):
    trainer = trained("transformer", "transformer.image_tokens=0", "train.epochs=5")
    model, batch, images = trainer.model, trainer.dev_set.batch([0, 1]), trainer.train_set.features[:3]
    options, places = encoded(model, OPTIONS).expand(2, -1, -1), torch.tensor([[0, 1], [1, 1]])
    with torch.no_grad():
        views = model.reader.sight(images)[1][:, 0].expand(2, -1, -1)
        fast = model.reader.likelihood_by_view(model.read_up_to(batch, 4), options, views)
        plain = [
            model.score(replace(batch, image=image.expand(2, -1)), places, options, "likelihood", Sampling())
            for image in images
        ]
    torch.testing.assert_close(fast, torch.stack(plain, dim=1), atol=1e-3, rtol=1e-4)
    assert fast.std(dim=1).max() > 0.1


def test_the_next_words_probabilities_sum_to_one(trainer):
    model = trainer.model
    reading, words = model.read_up_to(trainer.dev_set.batch([0]), 2), torch.arange(len(model.reader.rows))
    total = model.reader.likelihood(reading, words[None, :, None]).exp().sum().item()
    assert total == pytest.approx(1, abs=0.3 if model.settings.base else 1e-4)  # a base has rows that no id names


@pytest.mark.parametrize(("slots", "own_history"), [((ANSWER,), False), ((ANSWER,), True), ((QUESTION, ANSWER), True)])
def test_reading_each_sentence_once_equals_rereading_the_dialogue(trainer, slots, own_history):
    model, batch = trainer.model, trainer.train_set.batch(np.arange(6))
    assert not batch.present.all()
    fast, plain = (
        kind.converse(model, batch, slots, own_history, Sampling(3)) for kind in (type(model), DialogueModel)
    )
    assert torch.equal(fast.output, plain.output) and torch.equal(fast.dialogue.words, plain.dialogue.words)
    torch.testing.assert_close(fast.cross_entropy, plain.cross_entropy, atol=2e-3, rtol=1e-4)


@pytest.mark.parametrize("held", [0, 10**9])
def test_the_two_level_softmax_and_its_gradient_equal_the_whole_distributions(monkeypatch, held):
    monkeypatch.setattr(heads, "HELD_LOGITS", held)
    softmax, states, weight = TwoLevelSoftmax(9000, 4, 7), torch.randn(700, 4), torch.randn(9000, 4, requires_grad=True)
    after, words = torch.randint(700, (2000,)), torch.randint(20, (2000,))
    fast, chances = softmax(states, weight, after, words), softmax.distribution(states, weight)
    torch.testing.assert_close(chances.sum(dim=1), torch.ones(700))
    torch.testing.assert_close(fast, plain := chances[after, words].log())
    torch.testing.assert_close(*(torch.autograd.grad(logs.mean(), weight) for logs in (fast, plain)))


def test_a_marker_carries_the_sentence_before_it_and_no_other():
    words = torch.tensor([[0, 1, 2, 3, 4, 0, 0, 5], [0, 9, 0, 0, 0, 0, 0, 0]])
    assert gist_at_markers(words[..., None].float(), words)[..., 0].tolist() == [
        [0, 0, 0, 0, 0, 10 / 2, 0, 0],
        [0, 0, 9, 0, 0, 0, 0, 0],
    ]


def test_a_dialogue_is_packed_without_padding(trainer):
    batch = trainer.dev_set.batch([0, 1, 2])
    sentences = 1 + 2 * batch.present.sum(dim=1)
    words = (batch.caption != 0).sum(dim=1) + (batch.words != 0).sum(dim=(1, 2, 3))
    assert torch.equal(pack(batch).real.sum(dim=1), sentences + words)


def test_a_model_from_a_base_loads_without_the_base(trained, tiny_base, tmp_path):
    base = shutil.copytree(tiny_base, tmp_path / "base")
    trainer = trained("transformer", f"transformer.base={base}", "train.epochs=1")
    shutil.rmtree(base)
    loaded, batch = load_model(trainer.job.out, torch.device("cpu")), trainer.dev_set.batch([0, 1])
    with torch.no_grad():
        assert torch.equal(loaded(batch, 1).ce, trainer.model(batch, 1).ce)
    assert loaded.decode(encoded(loaded, ["Is it  <s> 2 Cafés?"])) == ["is it <s> 2 cafés"]


def test_a_bases_first_gradient_does_not_explode(make_trainer, tiny_base):
    trainer = make_trainer("transformer", f"transformer.base={tiny_base}", "train.clip=0")
    trainer.step(np.arange(4))
    assert max(parameter.grad.abs().max() for parameter in trainer.model.parameters()) < 1000


def test_the_bigram_model_matches_a_worked_example():
    bigram = Calibration(4)
    bigram.count(torch.tensor([[2, 0, 0], [2, 3, 0]]))  # counts: end 2, word 2 twice, word 3 once
    expected = (2 + 10 * 3 / 9) / (2 + 10) * (1 + 10 * 3 / 9) / (2 + 10)
    assert bigram(torch.tensor([2, 0, 0])).exp().item() == pytest.approx(expected)


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_muon_matches_torchs(shape):
    ours, theirs = (torch.nn.Parameter(torch.ones(shape)) for _ in range(2))
    optimisers = Muon([ours], 0.1, 0.05), torch.optim.Muon([theirs], 0.1, 0.05, Muon.MOMENTUM)
    for seed in range(3):
        for parameter, optimiser in zip((ours, theirs), optimisers, strict=True):
            parameter.grad = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
            optimiser.step()
    torch.testing.assert_close(ours, theirs, atol=0.01, rtol=0)  # torch's rounds to bfloat16
