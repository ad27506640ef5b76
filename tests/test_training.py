import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from flipdial.errors import UserError
from flipdial.models.card import ModelCard
from flipdial.training.loop import Observer, Trainer


class StopAtCheckpoint(Observer):
    def __init__(self, number, folder):
        self.left, self.folder = number, folder

    def checkpoint(self, write):
        write(self.folder)
        self.left -= 1
        if not self.left:
            raise KeyboardInterrupt


@pytest.mark.parametrize("variant", ["bar8", "transformer"])
@pytest.mark.parametrize("checkpoints", [2, 3], ids=["between epochs", "within an epoch"])
def test_a_resumed_training_ends_with_the_same_weights(make_trainer, tmp_path, checkpoints, variant):
    whole, stopped, resumed = (
        make_trainer(variant, "train.batch_size=8", "train.checkpoint_seconds=0") for _ in range(3)
    )
    whole.run(Observer())
    with pytest.raises(KeyboardInterrupt):
        stopped.run(StopAtCheckpoint(checkpoints, tmp_path))
    resumed.resume(tmp_path)
    assert 0 < resumed.state.step < resumed.steps
    resumed.run(Observer())
    torch.testing.assert_close(
        *(load_file(t.job.out / "weights.safetensors") for t in (whole, resumed)), rtol=0, atol=0
    )
    assert resumed.state.curves == whole.state.curves


def test_the_epoch_that_did_best_on_dev_is_kept(make_trainer):
    trainer, after_two = make_trainer("a", "train.epochs=3", "train.schedule=constant"), {}

    class Spoil(Observer):
        def checkpoint(self, write):
            if len(trainer.state.curves) == 2:
                after_two["bias"] = trainer.model.words.bias.detach().clone()
                trainer.model.words.bias.data[0] -= 100

    trainer.run(Spoil())
    assert ModelCard.load(trainer.job.out).best_epoch == 2
    assert torch.equal(load_file(trainer.job.out / "weights.safetensors")["words.bias"], after_two["bias"])


def test_batch_norm_statistics_are_recomputed_before_saving(make_trainer):
    trainer = make_trainer("a", "model.layout=maps", "model.channels=4", "train.epochs=1")
    trainer.run(Observer())
    with torch.no_grad():
        batch = trainer.train_set.batch(np.arange(len(trainer.train_set)))
        by_running, by_batch = (trainer.model.train(mode).all_units(batch).y for mode in (False, True))
    assert (by_running - by_batch).abs().mean() < 0.15 * by_batch.abs().mean()


def test_a_loss_that_is_not_a_number_stops_training(make_trainer):
    trainer = make_trainer("a")
    trainer.model.words.bias.data[0] = torch.nan
    with pytest.raises(UserError, match="the loss is not a number"):
        trainer.run(Observer())
    assert not list(trainer.job.out.iterdir())


def without_noise(trainer):
    torch.randn_like = torch.zeros_like
    return trainer


def one_of_two_workers(rank, job, folder):
    dist.init_process_group("gloo", (folder / "rendezvous").as_uri(), rank=rank, world_size=2)
    trainer, used = without_noise(Trainer(job, torch.device("cpu"))), []
    trainer.model.register_forward_pre_hook(lambda model, given: used.extend(given[0].seeds.tolist() * model.training))
    trainer.run(Observer())
    torch.save((used, trainer.state.curves), folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_two_workers_use_each_example_once_an_epoch_and_learn_what_one_does(make_job, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(torch, "randn_like", torch.randn_like)
    job = make_job("a", "train.caption_dropout=0", "model.image_dropout=0", "model.dropout=0", "train.batch_size=15")
    torch.multiprocessing.spawn(one_of_two_workers, (job, tmp_path), nprocs=2)
    (first, curves), (second, _) = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))

    alone = without_noise(Trainer(job, torch.device("cpu")))
    assert len(alone.train_set) % 2 == 1
    assert sorted(first + second) == sorted(alone.train_set.seeds.tolist() * 2)
    assert not set(first[: len(first) // 2]) & set(second[: len(second) // 2])
    alone.run(Observer())
    assert curves[-1] == pytest.approx(alone.state.curves[-1], rel=1e-3)
