"""The folder that all runs share, and what keeps their stages from being cleaned away."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from filelock import Timeout

from flipdial.files import read_json, write_json
from tasks.fingerprints import fingerprint
from tasks.store import Store, discard


@dataclass(frozen=True)
class Workspace:
    path: Path

    @property
    def store(self) -> Store:
        return Store(self.path / "stages")

    @property
    def file_facts(self) -> Path:
        return self.path / "stages" / "files.json"

    @property
    def mlflow(self) -> Path:
        return self.path / "mlflow"

    @property
    def prefect(self) -> Path:
        return self.path / "prefect"

    def claim(self, out: Path, folders: Iterable[Path], only: bool) -> None:
        """Note that a run's folder uses these folders of the store, and no others if `only`."""
        record = self.store.root / "claims.d" / f"{fingerprint(str(out))}.json"
        record.parent.mkdir(parents=True, exist_ok=True)
        used = {str(folder.relative_to(self.store.root)) for folder in folders}
        if record.exists() and not only:
            used.update(read_json(record)["uses"])
        # Relative where it can be, so that the workspace can be moved.
        name = out.relative_to(self.path) if out.is_relative_to(self.path) else out
        write_json(record, {"out": str(name), "uses": sorted(used)})

    def unused(self) -> list[Path]:
        claims = [read_json(record) for record in self.store.root.glob("claims.d/*.json")]
        used = {
            self.store.root / name for claim in claims if (self.path / claim["out"]).is_dir() for name in claim["uses"]
        }
        return [folder for folder in self.store.everything() if folder not in used]

    def clean(self, dry_run: bool) -> dict[Path, int]:
        """Remove the stages that no run's folder uses. Returns their sizes in bytes."""
        freed = {}
        for folder in self.unused():
            size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
            try:
                if not dry_run:
                    discard(folder, wait=False)
                freed[folder] = size
            except Timeout:  # a run is writing it
                continue
        return freed
