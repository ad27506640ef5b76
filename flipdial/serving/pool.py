"""The pictures that a visitor chooses from in the guessing game."""

from dataclasses import dataclass
from pathlib import Path
from random import Random

from PIL import Image

from flipdial.data.images import open_image
from flipdial.data.scenes import Scene
from flipdial.errors import UserError

SIZE = 24
SUFFIXES = (".jpg", ".jpeg", ".png", ".webp")
KEPT = (1024, 1024)


@dataclass(frozen=True)
class Pool:
    pictures: list[Image.Image]

    @classmethod
    def drawn(cls) -> "Pool":
        """Scenes with a seed of their own, so that no model has trained on these."""
        return cls([Scene.random(Random(f"pool/{number}")).draw() for number in range(SIZE)])

    @classmethod
    def of_folder(cls, folder: Path) -> "Pool":
        """Its first pictures by name, subfolders included."""
        found = (file.relative_to(folder) for file in folder.rglob("*") if file.suffix.lower() in SUFFIXES)
        files = sorted(file for file in found if not any(part.startswith(".") for part in file.parts))
        if len(files) < 2:
            raise UserError(f"--pool {folder}: a game needs at least 2 pictures, and there are {len(files)}")
        pictures = []
        for file in files[:SIZE]:
            pictures.append(open_image(folder / file))
            pictures[-1].thumbnail(KEPT)
        return cls(pictures)
