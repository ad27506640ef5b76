"""What a stage's task works with, besides its inputs and settings."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from flipdial.storage import Location, copy_folder
from tasks.store import SCRATCH, Store, result_files
from tasks.terminal import Terminal
from tasks.tracking import Tracker

if TYPE_CHECKING:
    from tasks.cluster import Cluster


@dataclass(frozen=True)
class Services:
    """cluster: None if no stage needs Ray."""

    store: Store
    cluster: "Cluster | None"
    tracker: Tracker
    terminal: Terminal


@dataclass(frozen=True)
class Step:
    """folder: the stage's place in the store. out: the local folder that its result is written to."""

    name: str
    label: str
    folder: Location
    out: Path
    services: Services

    @property
    def scratch(self) -> Location:
        """Workers can reach it, and it outlasts an interruption."""
        return self.folder / SCRATCH

    @property
    def cluster(self) -> "Cluster":
        assert self.services.cluster
        return self.services.cluster

    def for_workers(self, **folders: Path | None) -> dict[str, Location]:
        """Where workers find these local folders. One from outside the store, such as a saved model, is sent there."""
        shared: dict[str, Location] = {}
        for name, folder in folders.items():
            if folder:
                original = self.services.store.original(folder)
                if not original and self.cluster.joined:
                    copy_folder(folder, original := self.scratch / name)
                shared[name] = original or folder
        return shared

    def announce(self, table: str, key: str) -> None:
        """Put a report's files in MLflow, and its table of results, in Markdown, in Prefect."""
        from prefect.artifacts import create_markdown_artifact

        with self.services.tracker.run(self.name) as run:
            run.log_files(result_files(self.out))
        create_markdown_artifact(table, key=key, description="Results")

    def say(self, status: str, style: str = "") -> None:
        self.services.terminal.status(self.name, status, style)

    def progress(self, done: float, total: int, note: str = "") -> None:
        self.services.terminal.progress(self.name, done, total, note)
