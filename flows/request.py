"""The options that the commands which run stages have in common."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from flipdial.storage import Location, absolute
from tasks.capacity import Device
from tasks.workspace import Workspace


@dataclass(frozen=True)
class Request:
    data: Location | None
    workspace: Path
    store: Location | None
    out: Location | None
    assignments: Sequence[str]
    address: str | None
    device: Device = "auto"
    workers: int = 1
    only: str | None = None
    force: tuple[str, ...] = ()
    dry_run: bool = False

    @property
    def home(self) -> Workspace:
        return Workspace(self.workspace.resolve(), self.store and absolute(self.store))
