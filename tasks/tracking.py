"""The connection to MLflow. Runs are named by id, never by MLflow's active run, which is per thread."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from flipdial.evaluation.results import Row
from tasks.workspace import Workspace

if TYPE_CHECKING:
    from mlflow import MlflowClient

EXPERIMENT = "flipdial"


def tracking_uri(workspace: Workspace) -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{workspace.mlflow / 'mlflow.db'}"


class TrackedRun:
    def __init__(self, client: "MlflowClient", run_id: str) -> None:
        self.client, self.id = client, run_id
        # A resumed run must not store a step twice.
        self._logged_epochs = {metric.step for metric in client.get_metric_history(run_id, "dev/loss")}

    def log_settings(self, settings: dict[str, Any]) -> None:
        from mlflow.entities import Param

        self.client.log_batch(self.id, params=[Param(key, str(value)) for key, value in _flattened(settings)])

    def log_curves(self, curves: list[dict[str, float]]) -> None:
        for point in curves:
            if (epoch := int(point["epoch"])) not in self._logged_epochs:
                self._log({name: value for name, value in point.items() if "/" in name}, epoch)
                self._logged_epochs.add(epoch)

    def log_scores(self, row: Row) -> None:
        self._log({f"{row['split']}/{row['protocol']}/{name}": value for name, value in row["metrics"].items()}, 0)

    def log_files(self, files: list[Path], under: str | None = None) -> None:
        for file in files:
            self.client.log_artifact(self.id, str(file), under)

    def _log(self, values: dict[str, float], step: int) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        self.client.log_batch(self.id, metrics=[Metric(name, value, now, step) for name, value in values.items()])


class Tracker:
    def __init__(self, workspace: Workspace, tags: dict[str, str]) -> None:
        self._workspace, self._tags = workspace, tags
        self._lock = threading.Lock()
        self._connection: tuple[MlflowClient, str] | None = None
        self._open: set[str] = set()

    def connect(self) -> tuple["MlflowClient", str]:
        """The client and the experiment's id."""
        with self._lock:
            if self._connection is None:
                from mlflow import MlflowClient

                folder, uri = self._workspace.mlflow, tracking_uri(self._workspace)
                folder.mkdir(parents=True, exist_ok=True)
                with FileLock(folder / "setup.lock"):
                    client, name = MlflowClient(uri), os.environ.get("MLFLOW_EXPERIMENT_NAME", EXPERIMENT)
                    # A server keeps artifacts where it likes; a bare database would use the working directory.
                    artifacts = None if uri.startswith("http") else (folder / "artifacts").as_uri()
                    found = client.get_experiment_by_name(name)
                    if found and found.lifecycle_stage == "deleted":
                        client.restore_experiment(found.experiment_id)
                    self._connection = (
                        client,
                        found.experiment_id if found else client.create_experiment(name, artifacts),
                    )
            return self._connection

    @contextmanager
    def run(self, name: str, resume: str | None = None) -> Iterator[TrackedRun]:
        """The run with the id `resume` if MLflow still has it, and otherwise a new one."""
        client, experiment = self.connect()
        if resume and client.search_runs([experiment], f"attributes.run_id = '{resume}'"):
            run_id = resume
            client.update_run(run_id, "RUNNING")
        else:
            run_id = client.create_run(experiment, run_name=name, tags=self._tags).info.run_id
        self._open.add(run_id)
        status = "FAILED"
        try:
            yield TrackedRun(client, run_id)
            status = "FINISHED"
        finally:
            self._close(run_id, status)

    def mark_interrupted(self) -> None:
        for run_id in list(self._open):
            self._close(run_id, "KILLED")

    def _close(self, run_id: str, status: str) -> None:
        if run_id in self._open:
            self._open.discard(run_id)
            self.connect()[0].set_terminated(run_id, status)


def _flattened(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
