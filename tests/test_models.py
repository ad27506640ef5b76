import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from samples import COLOURS, PUBLISHED_LAYOUT

from flipdial.data.batches import ANSWER, QUESTION
from flipdial.evaluation.writing import as_a_block, iteratively, with_own_history, with_true_history
from flipdial.models.base import Sampling
from flipdial.models.layout import newest_first
from flipdial.models.maps import FromPoint, ToPoint
from flipdial.models.saved import load_model

SAMPLING = Sampling(0, 3, 3)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(
    params=[("a",), ("bar8",), ("transformer",), ("a", *PUBLISHED_LAYOUT), ("bar8", *PUBLISHED_LAYOUT)], ids=str
)
def model_and_batch(request, trained):
    trainer = trained(*request.param)
    return trainer.model, trainer.train_set.batch(np.flatnonzero(trainer.train_set.rounds == 4)[:3])


def test_as_answer_follows_the_image(trained):
    trainer = trained("a")
    batch = trainer.dev_set.batch([0] * 4).before(0, ANSWER)
    written = trainer.model.write(replace(batch, image=torch.eye(4)), ANSWER, SAMPLING)
    assert trainer.model.decode(written.words[:, 0, ANSWER]) == COLOURS


@pytest.mark.parametrize("variant", ["a", "bar8", "transformer"])
def test_the_answer_follows_the_question(trained, variant):
    model, batch = trained(variant).model, trained(variant).dev_set.batch([0, 0]).before(1, ANSWER)
    batch.words[:, 1, QUESTION] = torch.tensor(
        model.vocabulary.encode(["is it alive", "can it talk"], model.shape.length)
    )
    assert model.decode(model.write(batch, ANSWER, SAMPLING).words[:, 0, ANSWER]) == ["yes", "no"]


def test_scoring_reads_the_history_but_not_the_answer_or_later_rounds(model_and_batch):
    model, batch = model_and_batch
    places, options = torch.tensor([[0, 1], [2, 1]]), batch.words[[0, 2], :, ANSWER]
    later, earlier = (replace(batch, words=batch.words.clone()) for _ in range(2))
    later.words[:, 1, ANSWER] = later.words[:, 2:] = earlier.words[:, 0] = 3
    scores = [model.score(each, places, options, model.protocols[0], SAMPLING) for each in (batch, later, earlier)]
    assert torch.equal(scores[0], scores[1])
    assert not torch.equal(scores[0], scores[2])


def test_training_in_bfloat16_gives_nearly_the_same_loss_and_gradient(model_and_batch):
    (model, batch), results = model_and_batch, []
    for lowered in (False, True):
        torch.manual_seed(0)
        with torch.enable_grad():
            with torch.autocast("cpu", torch.bfloat16, lowered):
                loss = model(batch, 1).objective
            gradients = torch.autograd.grad(loss, list(model.parameters()))
        results.append((loss.item(), torch.cat([gradient.flatten() for gradient in gradients])))
    assert results[1][0] == pytest.approx(results[0][0], rel=0.05)
    assert torch.cosine_similarity(results[0][1], results[1][1], dim=0) > 0.9


def test_a_dialogues_results_do_not_depend_on_its_batch(model_and_batch):
    model, batch = model_and_batch
    together, alone = (with_true_history(model, each, SAMPLING) for each in (batch, batch[2:]))
    torch.testing.assert_close(together.cross_entropy[2:], alone.cross_entropy, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("variant", [("a",), ("bar8",), ("a", *PUBLISHED_LAYOUT)], ids=str)
def test_training_on_all_rounds_at_once_equals_one_round_at_a_time(trained, variant):
    model, batch = (
        trained(*variant).model,
        trained(*variant).train_set.batch(np.flatnonzero(trained("a").train_set.rounds == 4)),
    )
    units = model.all_units(batch)
    for round_ in units.round.unique().tolist():
        alone = model.last_units(batch.between(0, round_ + 1))
        torch.testing.assert_close(units.y[units.round == round_], alone.y, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("counts", [[1, 3, 5, 7], [0, 2, 4], [5]])
def test_sliding_over_the_history_equals_reading_each_window(trained, counts):
    trainer, counts = trained("a", *PUBLISHED_LAYOUT), torch.tensor(counts)
    history, embed, entries = (
        trainer.model.history,
        trainer.model.words,
        trainer.train_set.batch(np.arange(9)).words.flatten(1, 2),
    )
    plain = history.read(newest_first(entries, counts, history.window).flatten(0, 1), embed, None)
    torch.testing.assert_close(history(entries, counts, embed, None), plain, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("kind", "side"), [(ToPoint, 4), (FromPoint, 1)])
def test_a_product_equals_the_convolution_that_it_stands_for(kind, side):
    layer, maps = kind(3, 5, 4), torch.randn(2, 3, side, side)
    torch.testing.assert_close(layer(maps), super(kind, layer).forward(maps))


def test_the_elbo_of_all_options_at_once_equals_each_ones_own(trained):
    model, batch = trained("a").model, trained("a").dev_set.batch([0]).between(0, 2)
    options = torch.tensor(model.vocabulary.encode(["red", "it is a cat", ""], model.shape.length)).long()
    plain = []
    for option in options:
        batch.words[0, 1, ANSWER] = option
        units = model.last_units(batch)
        prior = model.prior(units.y)
        posterior = model.posterior(units.x, units.y, prior)
        z = posterior.sample(SAMPLING.normal(batch.words[:, 1, QUESTION], 1, model.settings.latent))
        plain.append(
            -model.words.total_cross_entropy(model.decode_states(z, units, batch), option) - posterior.kl(prior).sum()
        )
    fast = model.score(batch, torch.tensor([[0, 1]]), options[None], "elbo", SAMPLING)
    torch.testing.assert_close(fast[0], torch.stack(plain), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("protocol", [with_true_history, with_own_history, iteratively])
def test_a_block_is_padded_as_table_2_says(trained, monkeypatch, protocol):
    model, shown = trained("bar8").model, []
    true = trained("bar8").train_set.batch(np.flatnonzero(trained("bar8").train_set.rounds == 4)[:1])
    true.words[..., 0] = 1  # the unknown word, which no model writes
    write = model.write
    monkeypatch.setattr(model, "write", lambda batch, *rest: shown.append(batch.words[0]) or write(batch, *rest))
    own = protocol(model, true, SAMPLING).dialogue.words[0]

    questions = own if protocol is iteratively else true.words[0]
    answers = true.words[0] if protocol is with_true_history else own
    assert not (own[:, ANSWER] == 1).any()
    for block in shown:
        t = len(block) - 1
        assert torch.equal(block[:t, QUESTION], questions[:t, QUESTION])
        assert torch.equal(block[:t, ANSWER], answers[:t, ANSWER])
        assert not block[t, ANSWER].any()
    asked = [bool(block[-1, QUESTION].any()) for block in shown]
    assert asked == ([False, True] * 4 if protocol is iteratively else [True] * 4)


@pytest.mark.parametrize("protocol", [as_a_block, iteratively])
def test_imagined_dialogues_are_seeded_and_never_read_the_true_one(trained, protocol):
    model, batch = trained("bar8").model, trained("bar8").dev_set.batch(np.arange(5))
    imagined = protocol(model, batch, SAMPLING).dialogue.words
    assert torch.equal(imagined, protocol(model, replace(batch, words=batch.words * 0), SAMPLING).dialogue.words)
    assert not torch.equal(imagined, protocol(model, batch, Sampling(seed=1)).dialogue.words)


def test_a_model_without_the_caption_never_reads_it(make_trainer):
    trainer = make_trainer("a", "a.caption=false")
    model, batch = trainer.model.eval(), trainer.dev_set.batch([0, 1])
    results = [
        with_true_history(model, each, SAMPLING) for each in (batch, replace(batch, caption=batch.caption * 0 + 4))
    ]
    assert torch.equal(results[0].cross_entropy, results[1].cross_entropy)


@pytest.mark.parametrize("variant", ["a", "bar8", "transformer"])
def test_a_saved_model_can_be_moved_and_gives_the_same_results(trained, tmp_path, variant):
    trainer = trained(variant)
    moved = load_model(shutil.copytree(trainer.job.out, tmp_path / "moved"), torch.device("cpu"))
    results = [with_true_history(model, trainer.dev_set.batch([0, 1]), SAMPLING) for model in (trainer.model, moved)]
    assert torch.equal(results[0].cross_entropy, results[1].cross_entropy)
    assert {file.suffix for file in (tmp_path / "moved").iterdir()} == {".json", ".parquet", ".safetensors"}


def test_training_and_evaluation_import_on_a_host_with_only_torchs_stack():
    absent = ["ray", "prefect", "mlflow", "gensim", "num2words", "matplotlib", "yaml", "click", "rich", "upath", "h5py"]
    modules = (
        "training.loop evaluation.evaluator evaluation.challenge models.answer models.block models.transformer api"
        " aqm.mnist aqm.guesswhat aqm.guesswhich aqm.relabel"
    )
    code = f"import sys; sys.modules.update(dict.fromkeys({absent}))\n"
    code += "\n".join(f"import flipdial.{module}" for module in modules.split())
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
