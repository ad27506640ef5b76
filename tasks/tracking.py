"""The connection to MLflow. Runs are named by id, never by MLflow's active run, which is per thread.

Tracking never fails a stage. What MLflow could not take waits in the workspace, and goes with a later command.
"""

import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from filelock import FileLock

from flipdial.errors import UserError
from flipdial.evaluation.results import Row
from flipdial.files import read_own_json, write_json
from tasks import registry
from tasks.fingerprints import fingerprint
from tasks.workspace import Workspace

if TYPE_CHECKING:
    from mlflow import MlflowClient

EXPERIMENT = "flipdial"
KEY_TAG = "flipdial.key"
RETRY_SECONDS = 30


def tracking_uri(workspace: Workspace) -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{workspace.mlflow / 'mlflow.db'}"


@dataclass
class Record:
    """What one run has yet to tell MLflow. `key` names the run even before MLflow has given it an id.

    model: the name in the registry of the saved model among its files.
    """

    key: str
    name: str
    tags: dict[str, str]
    status: str = "RUNNING"
    settings: dict[str, str] = field(default_factory=dict)
    curves: list[dict[str, float]] = field(default_factory=list)
    scores: dict[str, float] = field(default_factory=dict)
    files: list[tuple[str, str | None]] = field(default_factory=list)
    model: str = ""


class TrackedRun:
    def __init__(self, tracker: "Tracker", record: Record) -> None:
        self.tracker, self.record = tracker, record
        self.id: str | None = None
        self._logged_epochs: set[int] = set()
        self._retry_at = 0.0

    def log_settings(self, settings: dict[str, Any]) -> None:
        self.record.settings = {key: str(value) for key, value in _flattened(settings)}
        self.try_to_send()

    def log_curves(self, curves: list[dict[str, float]]) -> None:
        self.record.curves = curves
        if any(point["epoch"] not in self._logged_epochs for point in curves) and time.monotonic() > self._retry_at:
            self.try_to_send()

    def log_scores(self, row: Row) -> None:
        self.log_values({f"{row['split']}/{row['protocol']}/{name}": value for name, value in row["metrics"].items()})

    def log_values(self, values: dict[str, float]) -> None:
        self.record.scores |= values

    def log_files(self, files: list[Path], under: str | None = None) -> None:
        self.record.files += [(str(file), under) for file in files]

    def log_model(self, files: list[Path]) -> None:
        self.log_files(files, registry.ARTIFACTS)
        self.record.model = f"{EXPERIMENT}-{self.record.name}"

    def try_to_send(self) -> bool:
        try:
            self._send()
        except Exception as error:  # of the network, the server or its database
            self._retry_at = time.monotonic() + RETRY_SECONDS
            self.tracker.complain(error)
            return False
        return True

    def _send(self) -> None:
        from mlflow.entities import Metric, Param

        (client, experiment), record, now = self.tracker.connect(), self.record, int(time.time() * 1000)
        if not self.id:
            tags = record.tags | {KEY_TAG: record.key}
            found = client.search_runs([experiment], f"tags.`{KEY_TAG}` = '{record.key}'")
            run_id = (found[0] if found else client.create_run(experiment, run_name=record.name, tags=tags)).info.run_id
            client.update_run(run_id, "RUNNING")
            # A resumed run must not store a step twice.
            self._logged_epochs = {metric.step for metric in client.get_metric_history(run_id, "dev/loss")}
            self.id = run_id
        points = [point for point in record.curves if point["epoch"] not in self._logged_epochs]
        metrics = [
            Metric(name, x, now, int(point["epoch"])) for point in points for name, x in point.items() if "/" in name
        ]
        metrics += [Metric(name, value, now, 0) for name, value in record.scores.items()]
        if metrics or record.settings:
            client.log_batch(self.id, metrics, [Param(*setting) for setting in record.settings.items()])
        self._logged_epochs.update(int(point["epoch"]) for point in points)
        record.settings, record.scores = {}, {}
        while record.files:
            if os.path.exists(record.files[-1][0]):
                client.log_artifact(self.id, *record.files[-1])
            record.files.pop()
        if record.model and client.list_artifacts(self.id, registry.ARTIFACTS):  # or `clean` has taken its files
            with self.tracker.registering:
                registry.register(client, self.id, record.model)
            record.model = ""
        if record.status != "RUNNING":
            client.set_terminated(self.id, record.status)


class Tracker:
    def __init__(self, workspace: Workspace, tags: dict[str, str], warn: Callable[[str], None]) -> None:
        self._workspace, self._tags, self._warn = workspace, tags, warn
        self._outbox = workspace.mlflow / "unsent" / fingerprint(os.environ.get("MLFLOW_TRACKING_URI", ""))
        self._lock, self._warned = threading.Lock(), False
        self.registering = threading.Lock()
        self._connection: tuple[MlflowClient, str] | None = None
        self._open: set[TrackedRun] = set()

    def connect(self) -> tuple["MlflowClient", str]:
        """The client and the experiment's id."""
        with self._lock:
            if self._connection is None:
                from mlflow import MlflowClient

                folder, uri = self._workspace.mlflow, tracking_uri(self._workspace)
                folder.mkdir(parents=True, exist_ok=True)
                with FileLock(folder / "setup.lock"):
                    client, name = MlflowClient(uri, uri), os.environ.get("MLFLOW_EXPERIMENT_NAME", EXPERIMENT)
                    # A server keeps artifacts where it likes; a bare database would use the working directory.
                    artifacts = None if uri.startswith("http") else (folder / "artifacts").as_uri()
                    self._connection = client, _experiment_id(client, name, artifacts)
            return self._connection

    def require_server(self) -> None:
        """A wrong address or password should show now, and not after the training."""
        try:
            if os.environ.get("MLFLOW_TRACKING_URI"):
                self.connect()
        except Exception as error:
            raise UserError(f"cannot use the MLflow server that MLFLOW_TRACKING_URI names: {_brief(error)}") from None

    @contextmanager
    def run(self, name: str, key: str | None = None) -> Iterator[TrackedRun]:
        """The run with that key if MLflow has it, and otherwise a new one."""
        self._open.add(run := TrackedRun(self, Record(key or uuid4().hex, name, self._tags)))
        status = "FAILED"
        try:
            yield run
            status = "FINISHED"
        finally:
            self._close(run, status)

    def mark_interrupted(self) -> None:
        for run in list(self._open):
            self._close(run, "KILLED")

    def has_unsent(self) -> bool:
        return any(self._outbox.glob("*.json"))

    def send_unsent(self) -> None:
        with FileLock(self._outbox / "sending.lock"):
            for file in sorted(self._outbox.glob("*.json")):
                if (record := read_own_json(file)) and not TrackedRun(self, Record(**record)).try_to_send():
                    return
                file.unlink()

    def complain(self, error: Exception) -> None:
        if not self._warned:
            self._warned = True
            self._warn(
                f"MLflow failed: {_brief(error)}\nWork goes on. The next command sends MLflow what it has missed."
            )

    def _close(self, run: TrackedRun, status: str) -> None:
        if run in self._open:
            self._open.discard(run)
            run.record.status = status
            if not run.try_to_send():
                with suppress(OSError):  # the disk may be full, which the stage reports itself
                    self._outbox.mkdir(parents=True, exist_ok=True)
                    write_json(self._outbox / f"{time.time_ns()}.json", asdict(run.record))


def _experiment_id(client: "MlflowClient", name: str, artifacts: str | None) -> str:
    from mlflow import MlflowException

    if not (found := client.get_experiment_by_name(name)):
        try:
            return str(client.create_experiment(name, artifacts))
        except MlflowException:
            if not (found := client.get_experiment_by_name(name)):  # another machine's run may just have made it
                raise
    if found.lifecycle_stage == "deleted":
        client.restore_experiment(found.experiment_id)
    return str(found.experiment_id)


def _brief(error: Exception) -> str:
    """Without the user name and password that a URI may hold."""
    return re.sub(r"(?<=://)[^/@\s]+@", "", " ".join(str(error).split()))[:400]


def _flattened(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
