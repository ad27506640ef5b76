import gc
import os
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from samples import PUBLISHED_LAYOUT

from flipdial.data import batches
from flipdial.errors import UserError
from flipdial.models.card import ModelCard
from flipdial.training.loop import Trainer

CPU = torch.device("cpu")


def stop_at(last):
    def progress(step, steps, curves):
        if step >= last:
            raise KeyboardInterrupt

    return progress


def assert_same_weights(*trainers):
    torch.testing.assert_close(*(load_file(t.job.out / "weights.safetensors") for t in trainers), rtol=0, atol=0)


@pytest.mark.parametrize("variant", ["bar8", "transformer"])
@pytest.mark.parametrize(
    ("stop", "truncated", "resumed_at"),
    [(16, 0, 16), (26, 0, 26), (26, 1, 16), (26, 2, 0)],
    ids=["between epochs", "within an epoch", "last checkpoint truncated", "both truncated"],
)
def test_a_resumed_training_ends_with_the_same_weights(trained, make_trainer, variant, stop, truncated, resumed_at):
    settings = "train.batch_size=8", "train.checkpoint_seconds=0", "train.epochs=2", "train.learning_rate=0.005"
    whole, stopped = trained(variant, *settings), make_trainer(variant, *settings)
    with pytest.raises(KeyboardInterrupt):
        stopped.run(stop_at(stop))
    for file in sorted(stopped.job.checkpoints.iterdir(), reverse=True)[:truncated]:
        os.truncate(file, file.stat().st_size - 100)
    resumed = Trainer(stopped.job, CPU)
    assert resumed.state.step == resumed_at
    resumed.run()
    assert_same_weights(whole, resumed)
    assert resumed.state.curves == whole.state.curves


def test_the_epoch_that_did_best_on_dev_is_kept(make_trainer):
    trainer, after_two = make_trainer("a", "train.epochs=3", "train.schedule=constant"), {}

    def spoil(step, steps, curves):
        if len(curves) == 2:
            after_two["bias"] = trainer.model.words.bias.detach().clone()
            trainer.model.words.bias.data[0] -= 100

    trainer.run(spoil)
    assert ModelCard.load(trainer.job.out).best_epoch == 2
    assert torch.equal(load_file(trainer.job.out / "weights.safetensors")["words.bias"], after_two["bias"])


@pytest.mark.parametrize("variant", ["a", "transformer"])
def test_neither_memory_nor_checkpoints_grow_with_the_epochs(make_trainer, variant):
    trainer, held = make_trainer(variant, "train.epochs=6", "train.batch_size=64"), {}

    def count(step, steps, curves):
        if len(curves) in (2, 6):
            gc.collect()
            tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
            held[len(curves)] = len(tensors), sum(map(torch.numel, tensors)), len(os.listdir(trainer.job.checkpoints))

    trainer.run(count)
    assert held[6] == held[2]


def test_batch_norm_statistics_are_recomputed_before_saving(make_trainer):
    trainer = make_trainer("a", "model.layout=maps", "model.channels=4", "train.epochs=1")
    trainer.run()
    with torch.no_grad():
        batch = trainer.train_set.batch(np.arange(len(trainer.train_set)))
        by_running, by_batch = (trainer.model.train(mode).all_units(batch).y for mode in (False, True))
    assert (by_running - by_batch).abs().mean() < 0.15 * by_batch.abs().mean()


def test_a_loss_that_is_not_a_number_stops_training_and_keeps_the_last_good_checkpoint(make_trainer):
    trainer = make_trainer("a", "train.epochs=3", "train.batch_size=32")

    def spoil(step, steps, curves):
        if curves:
            trainer.model.words.bias.data[0] = torch.nan

    with pytest.raises(UserError, match=r"the loss is not a number by step 8.*checkpoint is .*step-000000004"):
        trainer.run(spoil)
    assert not (trainer.job.out / "weights.safetensors").exists()
    again = Trainer(trainer.job, CPU)
    assert again.state.step == 4 and all(weights.isfinite().all() for weights in again.model.parameters())


def test_small_data_gets_more_epochs(make_trainer):
    assert make_trainer("a", "train.batch_size=64", "train.min_steps=21").steps == 22


@pytest.mark.parametrize("variant", ["a", "transformer"])
def test_features_that_stay_on_disk_train_the_same_model(make_trainer, monkeypatch, variant):
    held = make_trainer(variant, "train.epochs=1")
    monkeypatch.setattr(batches, "HELD_BYTES", 0)
    read = make_trainer(variant, "train.epochs=1")
    assert isinstance(read.train_set.features.matrix, np.memmap)
    held.run(), read.run()
    assert_same_weights(held, read)


def test_compiled_parts_give_the_same_gradient(make_trainer):
    with torch.compiler.set_stance(force_backend="aot_eager"):  # which needs no C++ compiler
        plain, compiled = (gradients(make_trainer("transformer", f"train.compile={on}")) for on in (False, True))
    torch.testing.assert_close(compiled, plain)


def test_too_few_dialogues_for_each_worker_is_refused(make_job):
    with pytest.raises(UserError, match=r"fewer than 2 for each of 3 workers. Raise train.batch_size"):
        Trainer(replace(make_job("a", "train.batch_size=5"), shares=3), CPU)


def gradients(trainer):
    trainer.backward(np.arange(15))
    return {name: weights.grad for name, weights in trainer.model.named_parameters()}


def one_of_two_workers(rank, jobs, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (folder / "rendezvous").as_uri(), rank=rank, world_size=2)
    first, trainer, used = [gradients(Trainer(job, CPU)) for job in jobs], Trainer(jobs[0], CPU), []
    trainer.model.register_forward_pre_hook(lambda model, given: used.extend(given[0].seeds.tolist() * model.training))
    trainer.run()
    torch.save((first, used), folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def two_workers(make_job, tmp_path_factory):
    """Each job, and for each worker its first gradients and the dialogues that it used in training the first job."""
    kinds = [("a", "train.batch_size=15", "model.dropout=0.2"), ("bar8", *PUBLISHED_LAYOUT), ("transformer",)]
    jobs, folder = [replace(make_job(*kind), shares=2) for kind in kinds], tmp_path_factory.mktemp("workers")
    jobs.append(replace(make_job("transformer"), shares=4))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.multiprocessing.spawn(one_of_two_workers, (jobs, folder), nprocs=2)
    return jobs, [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("job", range(4), ids=["dropout", "batch norm", "transformer", "two shares each"])
def test_two_workers_gradients_equal_the_same_shares_accumulated_in_one_process(two_workers, tmp_path, job):
    jobs, workers = two_workers
    alone = gradients(Trainer(replace(jobs[job], checkpoints=tmp_path), CPU))
    for first, _ in workers:
        torch.testing.assert_close(first[job], alone)


def test_cutting_a_batch_into_shares_keeps_its_gradient(make_job):
    job = make_job("transformer", "train.caption_dropout=0", "model.image_dropout=0", "model.blind=0")
    whole, shared = (gradients(Trainer(replace(job, shares=shares), CPU)) for shares in (1, 2))
    torch.testing.assert_close(shared, whole, atol=1e-4, rtol=1e-3)


def test_two_workers_use_each_example_once_an_epoch_and_end_as_one_that_takes_both_shares(two_workers, tmp_path):
    jobs, ((_, first), (_, second)) = two_workers
    alone = Trainer(replace(jobs[0], out=tmp_path, checkpoints=tmp_path / "checkpoints"), CPU)
    assert len(alone.train_set) % 2 == 1
    assert sorted(first + second) == sorted(alone.train_set.seeds.tolist() * 2)
    assert not set(first[: len(first) // 2]) & set(second[: len(second) // 2])
    alone.run()
    assert_same_weights(alone, Trainer(jobs[0], CPU))
