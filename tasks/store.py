"""The stage store: each result is a folder named by its key, and counts once its marker is there."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from flipdial.errors import UserError
from flipdial.files import read_json, write_json
from tasks.stage import KINDS, Stage

KEY = re.compile("[0-9a-f]{16}(-[0-9a-f]{16})?")
MARKER = ".finished.json"
# Where unfinished work waits for the next attempt, and the one thing that is kept from an interrupted one.
SCRATCH = ".scratch"


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root

    def folder(self, stage: Stage, inputs: dict[str, Path]) -> Path:
        return self.root / stage.kind / stage.key(inputs)

    def shards(self, name: str) -> Path:
        return self.root / "shards" / name

    def newest_by_any_code(self, stage: Stage) -> Path | None:
        """A finished result for this stage's settings and data, whichever code made it."""
        finished = filter(is_finished, (self.root / stage.kind).glob(f"{stage.intent}-*"))
        return max(finished, key=lambda folder: (folder / MARKER).stat().st_mtime_ns, default=None)

    def everything(self) -> list[Path]:
        """Only folders with the store's own kind of name, in case a workspace is also used for other things."""
        found = (folder for kind in (*KINDS, "shards") for folder in self.root.glob(f"{kind}/*"))
        return sorted(folder for folder in found if KEY.fullmatch(folder.name))

    def create(self) -> None:
        self.root.mkdir(parents=True, exist_ok=True)
        # The standard mark of a cache. It keeps the drawn scenes out of a search for the user's images.
        (self.root / "CACHEDIR.TAG").write_text("Signature: 8a477f597d28d172789f06886806bc55\n")


def is_finished(folder: Path) -> bool:
    """Whether the marker is there, and every file that it lists still has its size."""
    try:
        return all((folder / name).stat().st_size == size for name, size in read_json(folder / MARKER).items())
    except (UserError, OSError):
        return False


def lock(folder: Path) -> FileLock:
    """Held by whoever writes or removes the folder, so that two runs can share a store."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(folder.with_name(f"{folder.name}.lock"))


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Empty the folder of an earlier attempt's output, and mark it finished if the block ends without an error."""
    (folder / SCRATCH).mkdir(parents=True, exist_ok=True)
    for leftover in folder.iterdir():
        if leftover.name != SCRATCH:
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
    yield
    files = [file.relative_to(folder) for file in folder.rglob("*") if file.is_file()]
    write_json(
        folder / MARKER, {str(file): (folder / file).stat().st_size for file in files if file.parts[0] != SCRATCH}
    )
    shutil.rmtree(folder / SCRATCH)


def discard(folder: Path, wait: bool = True) -> None:
    with lock(folder).acquire(blocking=wait):
        if folder.exists():
            (folder / MARKER).unlink(missing_ok=True)
            shutil.rmtree(folder)


def result_files(folder: Path) -> list[Path]:
    """A stage's own output, without the store's hidden bookkeeping."""
    return sorted(file for file in folder.iterdir() if not file.name.startswith("."))
