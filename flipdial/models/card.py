"""`model.json`: what a saved model is and how it was trained. Reading it does not load torch."""

import zlib
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

from flipdial.errors import UserError
from flipdial.files import read_json, write_json
from flipdial.models.registry import VARIANTS
from flipdial.settings import FeatureSettings, Recipe, SplitSettings, TrainSettings

FORMAT = 1
FILE = "model.json"


@dataclass(frozen=True)
class ModelCard:
    """precomputed_features: it was trained on the user's own features, and not on the recipe's encoder's.
    curves: one entry an epoch. best_epoch: the one, counted from 1, whose weights were kept.
    checksums: the CRC-32 of each of the model's other files.
    """

    variant: str
    recipe: Recipe
    split: SplitSettings
    precomputed_features: bool
    shape: dict[str, int]
    curves: list[dict[str, float]]
    best_epoch: int
    checksums: dict[str, int] = field(default_factory=dict)

    def save(self, folder: Path) -> None:
        """Last, after the model's other files."""
        files = sorted(file for file in folder.iterdir() if file.name != FILE and not file.name.startswith("."))
        checksums = {file.name: _checksum(file) for file in files if file.is_file()}
        write_json(folder / FILE, {"format": FORMAT, **asdict(self), "checksums": checksums})

    def require_whole(self, folder: Path) -> None:
        for name, checksum in self.checksums.items():
            if not (file := folder / Path(name).name).is_file() or _checksum(file) != checksum:
                state = "has changed since it was saved" if file.exists() else "is missing"
                raise UserError(f"{folder}: the saved model is damaged: {name} {state}.")

    @classmethod
    def load(cls, folder: Path) -> "ModelCard":
        if not (folder / FILE).is_file():
            raise UserError(f"{folder}: not a saved model, as it has no {FILE}. A run keeps its models in models/NAME.")
        stored = read_json(folder / FILE)
        try:
            if (version := stored.pop("format")) > FORMAT:
                raise UserError(f"{folder}: saved in format {version}, but this release reads {FORMAT}. Upgrade it.")
            recipe = Recipe(
                type(VARIANTS[stored["variant"]].defaults)(**stored["recipe"]["model"]),
                TrainSettings(**stored["recipe"]["train"]),
                FeatureSettings(**stored["recipe"]["features"]),
            )
            split, checksums = SplitSettings(**stored["split"]), dict(stored["checksums"])
            return cls(**stored | {"recipe": recipe, "split": split, "checksums": checksums})
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise UserError(f"{folder / FILE}: the saved model is damaged: {error!r}") from None


def _checksum(file: Path) -> int:
    """Line ends do not count, since Git on Windows changes them in text files."""
    if file.suffix in (".json", ".txt", ".jinja"):
        return zlib.crc32(file.read_bytes().replace(b"\r\n", b"\n"))
    checksum = 0
    with file.open("rb") as content:
        for block in iter(partial(content.read, 2**20), b""):
            checksum = zlib.crc32(block, checksum)
    return checksum
