"""How a cluster's CPUs and GPUs are shared out among models and their workers."""

from dataclasses import dataclass
from typing import Literal

from flipdial.errors import UserError

Device = Literal["auto", "cpu", "gpu"]
# Each kind of node's resources, and how many there are, or -1 for no limit.
Nodes = list[tuple[dict[str, float], int]]

MOST_THREADS = 32  # these networks gain nothing from more
NO_LIMIT = 10_000


def places(nodes: Nodes, cpus: int, gpus: int) -> int:
    """How many workers of that size fit. A worker cannot span nodes."""
    return sum(
        (NO_LIMIT if count < 0 else count)
        * int(min(has.get("CPU", 0) // cpus, has.get("GPU", 0) if gpus else NO_LIMIT))
        for has, count in nodes
    )


@dataclass(frozen=True)
class Shares:
    """`slots` models run side by side, each on workers that have `cpus` CPUs and `gpus` GPUs apiece."""

    slots: int
    cpus: int
    gpus: int

    @classmethod
    def of(cls, nodes: Nodes, models: int, workers: int, device: Device = "auto") -> "Shares":
        gpus = int(device == "gpu" or (device == "auto" and places(nodes, 1, 1) > 0))
        if workers > (most := places(nodes, 1, gpus)):
            kind = ("GPU" if gpus else "CPU") + "s" * (workers > 1)
            advice = "Lower --workers, or add nodes." if most else "Add nodes." if not gpus else "Pass --device cpu."
            raise UserError(f"--workers {workers} needs {workers} {kind}, but Ray can have at most {most}. {advice}")
        slots = max(1, min(models, most // workers))
        wanted = most if gpus else slots * workers  # no GPU is left without CPUs
        return cls(slots, max(n for n in range(1, MOST_THREADS + 1) if places(nodes, n, gpus) >= wanted), gpus)

    @property
    def resources(self) -> dict[str, int]:
        return {"CPU": self.cpus} | ({"GPU": 1} if self.gpus else {})

    def workers_left(self, nodes: Nodes, wanted: int) -> int:
        """The most workers that fit and can take equally many of the `wanted` workers' shares, or 0."""
        fit = places(nodes, self.cpus, self.gpus)
        return max((count for count in range(1, min(wanted, fit) + 1) if wanted % count == 0), default=0)
