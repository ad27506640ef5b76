"""The training loop as one of Ray Train's workers: its peers, its checkpoints and its news."""

import socket
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import ray
import ray.train
import torch
import torch.distributed as dist
from ray.train.collective import broadcast_from_rank_zero

from flipdial.errors import UserError
from flipdial.training.job import TrainingJob
from flipdial.training.loop import Observer, Trainer


def train_in_worker(job: TrainingJob, post: Callable[..., None]) -> None:
    # Ray shows a worker only the GPU that it reserved.
    device = torch.device("cuda", 0) if ray.get_gpu_ids() and torch.cuda.is_available() else torch.device("cpu")
    with TemporaryDirectory() as scratch:
        _join_peers(device, Path(scratch))
        try:
            trainer = Trainer(job, device)
            if checkpoint := ray.train.get_checkpoint():
                with checkpoint.as_directory() as folder:
                    trainer.resume(Path(folder))
                post(resumed=trainer.state.step)
            trainer.run(_Reporter(post))
        except UserError as error:
            post(error=str(error))  # raising it would only have Ray Train try again
        if dist.is_initialized():
            dist.barrier()
            dist.destroy_process_group()


def _join_peers(device: torch.device, scratch: Path) -> None:
    context = ray.train.get_context()
    if context.get_world_size() == 1:
        return
    if context.get_local_world_size() == context.get_world_size():
        meeting_place = (scratch / "rendezvous").as_uri()  # torch's TCP store would listen on every interface
    else:
        with socket.create_server((ray.util.get_node_ip_address(), 0)) as free:
            meeting_place = "tcp://{}:{}".format(*free.getsockname())
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        broadcast_from_rank_zero(meeting_place),
        rank=context.get_world_rank(),
        world_size=context.get_world_size(),
    )


class _Reporter(Observer):
    def __init__(self, post: Callable[..., None]) -> None:
        self.post, self.leads = post, ray.train.get_context().get_world_rank() == 0

    def progress(self, step: int, steps: int, curves: list[dict[str, float]]) -> None:
        if self.leads:
            self.post(done=step, total=steps, curves=curves)

    def checkpoint(self, write: Callable[[Path], None]) -> None:
        with TemporaryDirectory() as folder:
            if self.leads:
                write(Path(folder))
            ray.train.report({}, ray.train.Checkpoint.from_directory(folder) if self.leads else None)
