"""The `paper` preset against what the paper's section 4.1 and appendix D state."""

import math

import pytest
import torch
from torch import nn

from flipdial.config import load_settings
from flipdial.data.batches import Batch
from flipdial.data.shape import Shape
from flipdial.data.vectors import WordVectors
from flipdial.data.vocabulary import Vocabulary
from flipdial.models.registry import VARIANTS

V, E, L, T = 9710, 256, 64, 10
MAPS = (64, 8, 8)


@pytest.mark.parametrize(
    ("variant", "entries", "masked"), [("a", 1, 0), ("b", 20, 0), ("bar8", 20, 8), ("bar10", 20, 10)]
)
def test_every_published_shape(variant, entries, masked):
    vocabulary = Vocabulary([f"w{n}" for n in range(V - 2)])
    vectors = WordVectors(vocabulary.words[2:9], torch.randn(7, 300).numpy(), "random")
    recipe = load_settings("paper").recipes[variant]
    model = VARIANTS[variant].model_class()(recipe.model, Shape(L, L, T, 4096), vocabulary, vectors)
    given, taken = {}, {}
    for name, module in model.named_modules():

        def record(_, inputs, output, name=name):
            if isinstance(output, torch.Tensor):
                taken[name], given[name] = tuple(inputs[0].shape[1:]), tuple(output.shape[1:])

        module.register_forward_hook(record)
    words = torch.randint(V, (1, T, 2, L))
    with torch.no_grad():
        model(Batch(torch.randn(1, 4096), words[:, 0, 0], words, torch.ones(1, T, dtype=bool), torch.zeros(1)), 0.5)

    assert taken["caption.words"] == (300, L)
    assert given["caption"] == given["image"] == given["image_and_caption"] == MAPS
    assert not list(model.image.parameters())  # the 4096 features are only reshaped
    if variant == "a":
        assert (model.history.read.words[0].in_channels, taken["history.read.words.1"][1]) == ((2 * T - 1) * E, L)
        assert given["history"] == given["with_history"] == MAPS
    else:
        assert model.history is None
    assert taken["encoder.words"] == (entries * E, L)
    assert given["encoder"] == given["decoder.expand"] == given["decoder.merge"] == MAPS
    for network in ("prior_network", "posterior_network"):
        assert given[f"{network}.block"] == (256, 4, 4)
        assert given[f"{network}.mean"] == given[f"{network}.log_variance"] == (512, 1, 1)
    assert given["decoder"] == (entries, L, E)
    assert [given[name] for name in given if name.startswith("masked.layers.") and name.count(".") == 2] == [
        (E, L * entries)
    ] * masked

    # One matrix embeds words and projects to them, and the caption's vectors are not learnt.
    assert [tuple(p.shape) for p in model.parameters() if p.ndim > 1 and V in p.shape] == [(V, E)]
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d)]
    assert {(norm.momentum, norm.affine) for norm in norms} == {(0.001, True)}


def test_the_published_training_settings(make_trainer):
    recipes = load_settings("paper").recipes
    assert (recipes["a"].train.batch_size * T, recipes["b"].train.batch_size) == (200, 40)
    assert recipes["b"].train.epochs == 150
    trainer = make_trainer("b", preset="paper")
    adam = torch.optim.Adam(trainer.model.parameters()).defaults
    for group in trainer.optimisers[0].param_groups:
        assert all(group[name] == adam[name] for name in ("lr", "betas", "eps", "weight_decay"))

    for epoch, weight in [(0, 0), (50, 0.5), (100, 1), (149, 1)]:
        with torch.no_grad():
            loss = trainer.model(trainer.train_set.batch([0, 1]), epoch / 150)
        assert ((loss.objective - loss.ce) / loss.kl).item() == pytest.approx(weight, abs=1e-3)


@pytest.mark.parametrize("variant", ["a", "bar8"])
def test_the_paper_preset_trains(make_trainer, variant):
    trainer = make_trainer(variant, "train.max_steps=4", "train.batch_size=3", preset="paper")
    with torch.no_grad():
        before = trainer.model(trainer.train_set.batch([0, 1]), 1).ce
    trainer.run()
    assert trainer.model.train()(trainer.train_set.batch([0, 1]), 1).ce < before
    assert math.isfinite(trainer.state.curves[0]["dev/loss"])
