import pytest

from flipdial.errors import UserError
from tasks.capacity import Shares

HEAD = ({}, 1)


def nodes(cpus, gpus=0, count=1):
    return {"CPU": cpus, "GPU": gpus}, count


@pytest.mark.parametrize(
    ("cluster", "models", "workers", "device", "expected"),
    [
        ([nodes(2)], 4, 1, "auto", Shares(slots=2, cpus=1, gpus=0)),
        ([nodes(2)], 1, 1, "auto", Shares(slots=1, cpus=2, gpus=0)),
        ([nodes(32, 4)], 4, 2, "auto", Shares(slots=2, cpus=8, gpus=1)),
        ([nodes(32, 4)], 4, 2, "cpu", Shares(slots=4, cpus=4, gpus=0)),
        ([HEAD, nodes(4, count=3)], 1, 1, "auto", Shares(slots=1, cpus=4, gpus=0)),  # a worker cannot span nodes
        ([HEAD, nodes(4, count=3)], 1, 4, "auto", Shares(slots=1, cpus=2, gpus=0)),
        ([nodes(64), nodes(8, 1, count=-1)], 5, 64, "auto", Shares(slots=5, cpus=8, gpus=1)),
    ],
)
def test_models_run_side_by_side_on_what_fits(cluster, models, workers, device, expected):
    assert Shares.of(cluster, models, workers, device) == expected


@pytest.mark.parametrize(
    ("cluster", "workers", "device", "message"),
    [
        ([nodes(2)], 3, "auto", "needs 3 CPUs, but Ray can have at most 2"),
        ([nodes(8, 1, count=4)], 5, "auto", "needs 5 GPUs, but Ray can have at most 4"),
        ([nodes(8)], 1, "gpu", "needs 1 GPU, but Ray can have at most 0"),
    ],
)
def test_more_than_a_cluster_can_ever_have_is_refused(cluster, workers, device, message):
    with pytest.raises(UserError, match=message):
        Shares.of(cluster, 1, workers, device)


def test_the_workers_that_are_left_take_equal_shares():
    shares = Shares(slots=1, cpus=2, gpus=0)
    assert [shares.workers_left([nodes(2, count=count)], 6) for count in range(8)] == [0, 1, 2, 3, 3, 3, 6, 6]
