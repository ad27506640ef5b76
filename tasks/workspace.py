"""The folder that all runs share, and what keeps their stages from being cleaned away."""

import socket
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flipdial.files import read_json, read_own_json, write_json
from flipdial.storage import Location, locate, make_folder, sizes
from tasks.fingerprints import fingerprint
from tasks.locks import Busy
from tasks.store import Store, discard


@dataclass(frozen=True)
class Workspace:
    """elsewhere: the stage store, if it is not in the workspace."""

    path: Path
    elsewhere: Location | None = None

    @property
    def store(self) -> Store:
        return Store(self.elsewhere or self.path / "stages", self.path / "copies")

    @property
    def file_facts(self) -> Path:
        return self.store.copies / "files.json"

    @property
    def mlflow(self) -> Path:
        return self.path / "mlflow"

    @property
    def prefect(self) -> Path:
        return self.path / "prefect"

    def claim(self, out: Location, folders: Iterable[Location], only: bool) -> None:
        """Note that a run's folder uses these folders of the store, and no others if `only`."""
        claim: dict[str, Any] = {"out": str(out)}
        if isinstance(out, Path) and self.elsewhere:
            claim["host"] = socket.gethostname()
        elif isinstance(out, Path) and out.is_relative_to(self.path):  # so that the workspace can be moved
            claim["out"] = str(out.relative_to(self.path))
        record = self.store.root / "claims.d" / f"{fingerprint(claim)}.json"
        earlier = None if only else read_own_json(record)
        make_folder(record.parent)
        write_json(record, claim | {"uses": sorted({*map(_name, folders), *(earlier["uses"] if earlier else [])})})

    def unused(self) -> list[Location]:
        claims = [read_json(record) for record in self.store.root.glob("claims.d/*.json")]
        used = {name for claim in claims if self._stands(claim) for name in claim["uses"]}
        return [folder for folder in self.store.everything() if _name(folder) not in used]

    def clean(self, dry_run: bool) -> dict[Location, int]:
        """Remove the stages that no run's folder uses. Returns their sizes in bytes."""
        freed = {}
        for folder in self.unused():
            size = sum(sizes(folder).values())
            try:
                if not dry_run:
                    discard(folder, wait=False)
                freed[folder] = size
            except Busy:  # a run is writing it
                continue
        return freed

    def _stands(self, claim: dict[str, Any]) -> bool:
        """A folder on another machine cannot be seen from here, so its claim is taken to stand."""
        if claim.get("host", socket.gethostname()) != socket.gethostname():
            return True
        out = locate(claim["out"])
        return (self.path / out).is_dir() if isinstance(out, Path) else out.is_dir()


def _name(folder: Location) -> str:
    return f"{folder.parent.name}/{folder.name}"
