import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from samples import COLOURS

from flipdial.data.batches import ANSWER, QUESTION
from flipdial.data.dialogues import Sentences
from flipdial.models.base import Sampling
from flipdial.models.bigram import Bigram
from flipdial.models.packing import pack, prefix_tree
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
    tree = prefix_tree(torch.tensor([[[5, 6, 7], [5, 8, 0], [9, 0, 0], [5, 6, 0]]]))
    assert (tree.words.tolist(), tree.depths.tolist()) == ([[5, 6, 7, 8, 9]], [[0, 1, 2, 1, 0]])
    assert [row.nonzero().flatten().tolist() for row in tree.sees[0]] == [[0], [0, 1], [0, 1, 2], [0, 3], [4]]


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


@pytest.mark.parametrize("slot", [QUESTION, ANSWER])
def test_writing_with_the_cache_equals_rereading_the_dialogue_for_each_word(trainer, slot):
    model, batch = trainer.model, trainer.dev_set.batch([0, 1, 2]).before(1, slot)
    fast = model.write(batch, slot, Sampling(greedy=True)).words[:, 0, slot]
    for row, words in enumerate(fast):
        own = batch[row : row + 1].before(1, slot)
        for position, word in enumerate(words[:4].tolist()):
            memory = model._read(own)
            state = memory.states[0, memory.markers[0, 3 + slot] + position]
            logits = torch.nn.functional.linear(state, *model._head())[model.rows]
            logits[model.language.unspoken + [0] * (position == 0)] = -torch.inf
            assert logits[word] == pytest.approx(logits.max().item(), abs=1e-3)
            own.words[0, 1, slot, position] = word
            if word == 0:
                break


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
    bigram = Bigram(4)
    bigram.fit(torch.tensor([[2, 0, 0], [2, 3, 0]]))  # counts: end 2, word 2 twice, word 3 once
    expected = (2 + 10 * 3 / 9) / (2 + 10) * (1 + 10 * 3 / 9) / (2 + 10)
    assert bigram(torch.tensor([2, 0, 0])).exp().item() == pytest.approx(expected)


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_muon_matches_torchs(shape):
    ours, theirs = (torch.nn.Parameter(torch.ones(shape)) for _ in range(2))
    optimisers = Muon([ours], 0.1, 0.05), torch.optim.Muon([theirs], 0.1, 0.05)
    for seed in range(3):
        for parameter, optimiser in zip((ours, theirs), optimisers, strict=True):
            parameter.grad = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
            optimiser.step()
    torch.testing.assert_close(ours, theirs, atol=0.01, rtol=0)  # torch's rounds to bfloat16
