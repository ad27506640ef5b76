"""The stage store: each result is a folder named by its key, and counts once its marker is there."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from flipdial.files import read_own_json, write_json
from flipdial.storage import Location, copy_file, make_folder, remove, sizes
from tasks.locks import locked
from tasks.stage import GAME_KINDS, KINDS, Stage

KEY = re.compile("[0-9a-f]{16}(-[0-9a-f]{16})?")
MARKER = ".finished.json"
# Where unfinished work waits for the next attempt, and the one thing that is kept from an interrupted one.
SCRATCH = ".scratch"


class Store:
    """copies: the local folder where stages read and write. For a store in S3 it mirrors what this machine has used."""

    def __init__(self, root: Location, copies: Path) -> None:
        self.root, self.copies = root, root if isinstance(root, Path) else copies

    def folder(self, stage: Stage, inputs: dict[str, Location]) -> Location:
        return self.root / stage.kind / stage.key(inputs)

    def shards(self, name: str) -> Location:
        return self.root / "shards" / name

    def newest_by_any_code(self, stage: Stage) -> Location | None:
        """A finished result for this stage's settings and data, whichever code made it."""
        found = (folder for folder in (self.root / stage.kind).glob(f"{stage.intent}-*") if KEY.fullmatch(folder.name))
        return max(filter(is_finished, found), key=lambda folder: read_own_json(folder / MARKER)["time"], default=None)

    def everything(self) -> list[Location]:
        """Only folders with the store's own kind of name, in case a workspace is also used for other things."""
        roots = dict.fromkeys([self.root, self.copies])
        found = (
            folder for root in roots for kind in (*KINDS, *GAME_KINDS, "shards") for folder in root.glob(f"{kind}/*")
        )
        return sorted((folder for folder in found if KEY.fullmatch(folder.name)), key=str)

    def create(self) -> None:
        for root in dict.fromkeys([self.root, self.copies]):
            make_folder(root)
            # The standard mark of a cache. It keeps the drawn scenes out of a search for the user's images.
            (root / "CACHEDIR.TAG").write_text("Signature: 8a477f597d28d172789f06886806bc55\n")

    def local(self, folder: Location) -> Path:
        """A finished result, on this machine."""
        copy = self._copy_of(folder)
        if copy != folder:
            with locked(copy):
                marker = read_own_json(folder / MARKER)
                if not (is_finished(copy) and read_own_json(copy / MARKER) == marker):
                    remove(copy)
                    for name in [*(marker["sizes"] if marker else []), MARKER]:
                        copy_file(folder / name, copy / name)
                    if not is_finished(copy):
                        raise OSError(f"{folder} changed while it was being fetched. Run this again.")
        return copy

    def original(self, path: Location) -> Location | None:
        """Where a local path of the store is for every machine."""
        if isinstance(path, Path) and path.is_relative_to(self.copies):
            return self.root / str(path.relative_to(self.copies))
        return None

    @contextmanager
    def writing(self, folder: Location, confirm: Callable[[], None] = lambda: None) -> Iterator[Path]:
        """An empty local folder, which becomes the result if the block ends without an error and `confirm` agrees."""
        out = self._copy_of(folder)
        make_folder(folder / SCRATCH)
        out.mkdir(parents=True, exist_ok=True)
        remove(folder / MARKER)
        for leftover in out.iterdir():
            if leftover.name != SCRATCH:
                remove(leftover)
        yield out
        files = {name: size for name, size in sizes(out).items() if not name.startswith(SCRATCH)}
        confirm()
        if out != folder:
            for name in files:
                copy_file(out / name, folder / name)
        marker = {"time": time.time(), "sizes": files}
        for each in dict.fromkeys([out, folder]):
            write_json(each / MARKER, marker)
        remove(folder / SCRATCH)

    def _copy_of(self, folder: Location) -> Path:
        return self.copies / folder.parent.name / folder.name


def is_finished(folder: Location) -> bool:
    """Whether the marker is there, and every file that it lists still has its size."""
    marker = read_own_json(folder / MARKER)
    if not marker or "sizes" not in marker:
        return False
    try:
        return bool(marker["sizes"].items() <= sizes(folder).items())
    except FileNotFoundError:  # another run is tidying it at this moment
        return is_finished(folder)


def discard(folder: Location, wait: bool = True) -> None:
    with locked(folder, (lambda: None) if wait else None):
        remove(folder / MARKER)
        remove(folder)


def result_files(folder: Path) -> list[Path]:
    """A stage's own output, without the store's hidden bookkeeping."""
    return sorted(file for file in folder.iterdir() if not file.name.startswith("."))
