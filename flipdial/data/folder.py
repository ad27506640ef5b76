"""Finding the dialogue files, annotations and images in a data folder."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from flipdial.errors import UserError

PRECOMPUTED = "features.parquet"
IMAGE_NAME = re.compile(r"(?!\.).*?(\d+)\.(?:jpe?g|png)", re.IGNORECASE)
IMAGE_ID = re.compile(rb'"image_id"\s*:\s*"?(\d+)[\s",.}]')


@dataclass(frozen=True)
class DataFolder:
    path: Path

    def __post_init__(self) -> None:
        if not self.path.is_dir():
            raise UserError(f"{self.path}: no such folder. --data takes the folder that holds the dialogue files.")

    def find_dialogues(self, split: str) -> Path | None:
        return self._only(f"visdial_*_{split}.json")

    def dialogues(self, split: str) -> Path:
        if found := self.find_dialogues(split):
            return found
        raise UserError(f"{self.path}: there is no visdial_1.0_{split}.json (or visdial_0.9_{split}.json) here.")

    def dense_annotations(self, split: str) -> Path | None:
        return self._only(f"visdial_*_{split}_dense_annotations.json")

    def has_precomputed_features(self) -> bool:
        return (self.path / PRECOMPUTED).exists()

    def precomputed_features(self) -> Path:
        if not self.has_precomputed_features():
            raise UserError(f"{self.path}: there is no {PRECOMPUTED} here, and the model was trained on such features.")
        return self.path / PRECOMPUTED

    def images(self, wanted: set[int]) -> dict[int, Path]:
        """Those of the wanted images that lie anywhere under the folder. A name's trailing digits are its id."""
        found: dict[int, Path] = {}
        visited: set[str] = set()
        for parent, folders, names in os.walk(self.path, followlinks=True):
            if (real := os.path.realpath(parent)) in visited or "CACHEDIR.TAG" in names:
                folders.clear()
                continue
            visited.add(real)
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            for name in sorted(names):
                if (match := IMAGE_NAME.fullmatch(name)) and (image_id := int(match[1])) in wanted:
                    path = Path(parent, name)
                    first = found.setdefault(image_id, path)
                    if first != path and first.read_bytes() != path.read_bytes():
                        raise UserError(f"{first} and {path} differ, but both have the id {image_id}. Keep one.")
        return found

    def images_for(self, image_ids: dict[Path, list[int]]) -> dict[int, Path]:
        """The image of every dialogue, given the ids that each dialogue file names."""
        found = self.images({image_id for ids in image_ids.values() for image_id in ids})
        for file, ids in image_ids.items():
            if missing := [image_id for image_id in ids if image_id not in found]:
                raise UserError(
                    f"{file}: no image found for {len(missing)} of {len(ids)} dialogues under {self.path} "
                    f"(first: {', '.join(map(str, missing[:3]))}). Add them, or pass --no-image."
                )
        return found

    def _only(self, pattern: str) -> Path | None:
        matches = sorted(self.path.glob(pattern))
        if len(matches) > 1:
            raise UserError(f"{self.path} holds both {matches[0].name} and {matches[1].name}. Keep one version here.")
        return matches[0] if matches else None


def image_ids_in(dialogue_file: bytes) -> list[int]:
    """The images that a dialogue file names, found without the cost of parsing it."""
    return [int(digits) for digits in IMAGE_ID.findall(dialogue_file)]


def image_stamp(path: Path) -> str:
    """What stands for an image's content: reading every image on every run would be too slow."""
    try:
        status = path.stat()
    except OSError as error:
        raise UserError(f"{path}: cannot be read as an image: {error.strerror}") from None
    return f"{os.path.abspath(path)}:{status.st_size}:{status.st_mtime_ns}"
