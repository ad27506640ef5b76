"""The training loop as one of Ray Train's workers: how it finds its peers and its device."""

import socket
from collections.abc import Callable
from datetime import timedelta

import ray
import ray.train
import torch
import torch.distributed as dist
from ray.train.collective import broadcast_from_rank_zero

from flipdial.training.job import TrainingJob
from flipdial.training.loop import Trainer

MEETING_TIME = timedelta(minutes=5)


def train_in_worker(job: TrainingJob, post: Callable[..., None]) -> None:
    # Ray shows a worker only the GPU that it reserved.
    device = torch.device("cuda", 0) if ray.get_gpu_ids() and torch.cuda.is_available() else torch.device("cpu")
    _join_peers(device)
    trainer = Trainer(job, device)
    if leads := trainer.rank == 0:
        post(resumed=trainer.state.step)
    trainer.run(lambda step, steps, curves: post(step=step, steps=steps, curves=curves) if leads else None)
    if dist.is_initialized():
        dist.destroy_process_group()


def _join_peers(device: torch.device) -> None:
    context = ray.train.get_context()
    rank, workers = context.get_world_rank(), context.get_world_size()
    if workers == 1:
        return
    # A socket of our own, since torch's would listen on every interface.
    listener = socket.create_server((ray.util.get_node_ip_address(), 0)) if rank == 0 else None
    host, port = broadcast_from_rank_zero(listener and listener.getsockname())
    own = listener.detach() if listener else None
    store = dist.TCPStore(host, port, workers, rank == 0, MEETING_TIME, master_listen_fd=own)  # type: ignore[attr-defined]
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=store, rank=rank, world_size=workers)
