"""Finding the dialogue files, annotations and images in a data folder."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from flipdial.errors import UserError
from flipdial.storage import Location, explaining_failures, listing, matching

CACHE = "CACHEDIR.TAG"
PRECOMPUTED = "features.parquet"
IMAGE_NAME = re.compile(r"(?!\.).*?(\d+)\.(?:jpe?g|png)", re.IGNORECASE)
IMAGE_ID = re.compile(rb'"image_id"\s*:\s*"?(\d+)[\s",.}]')


@dataclass(frozen=True)
class DataFolder:
    path: Location

    def __post_init__(self) -> None:
        with explaining_failures(self.path):
            there = self.path.is_dir()
        if not there:
            raise UserError(f"{self.path}: no such folder. --data takes the folder that holds the dialogue files.")

    def find_dialogues(self, split: str) -> Location | None:
        return self._only(f"visdial_*_{split}.json")

    def dialogues(self, split: str) -> Location:
        if found := self.find_dialogues(split):
            return found
        raise UserError(f"{self.path}: there is no visdial_1.0_{split}.json (or visdial_0.9_{split}.json) here.")

    def games(self) -> dict[str, Location]:
        """GuessWhat?!'s file for each split, packed or not. `valid` may be missing."""
        files: dict[str, Location] = {}
        for split in ("train", "valid", "test"):
            if file := self._only(f"guesswhat.{split}.jsonl.gz") or self._only(f"guesswhat.{split}.jsonl"):
                files[split] = file
            elif split != "valid":
                raise UserError(f"{self.path}: there is no guesswhat.{split}.jsonl.gz (or .jsonl) here.")
        return files

    def dense_annotations(self, split: str) -> Location | None:
        return self._only(f"visdial_*_{split}_dense_annotations.json")

    def has_precomputed_features(self) -> bool:
        return (self.path / PRECOMPUTED).exists()

    def precomputed_features(self) -> Location:
        if not self.has_precomputed_features():
            raise UserError(f"{self.path}: there is no {PRECOMPUTED} here, and the model was trained on such features.")
        return self.path / PRECOMPUTED

    def images(self, wanted: set[int]) -> dict[int, Location]:
        """Those of the wanted images that lie anywhere under the folder. A name's trailing digits are its id."""
        found: dict[int, Location] = {}
        for parent, names in self._walk():
            for name in sorted(names):
                if (match := IMAGE_NAME.fullmatch(name)) and (image_id := int(match[1])) in wanted:
                    first = found.setdefault(image_id, path := parent / name)
                    if first is not path and first.read_bytes() != path.read_bytes():
                        raise UserError(f"{first} and {path} differ, but both have the id {image_id}. Keep one.")
        return found

    def stamp(self, image: Location) -> str:
        """What stands for an image's content: reading every image on every run would be too slow."""
        if not isinstance(image, Path):
            details = self._objects[str(image).removeprefix(str(self.path)).lstrip("/")]
            return f"{image}:{details['size']}:{details['ETag']}"
        try:
            status = image.stat()
        except OSError as error:
            raise UserError(f"{image}: cannot be read as an image: {error.strerror}") from None
        return f"{os.path.abspath(image)}:{status.st_size}:{status.st_mtime_ns}"

    def images_for(self, image_ids: dict[Location, list[int]]) -> dict[int, Location]:
        """The image of every dialogue, given the ids that each dialogue file names."""
        found = self.images({image_id for ids in image_ids.values() for image_id in ids})
        for file, ids in image_ids.items():
            if missing := [image_id for image_id in ids if image_id not in found]:
                raise UserError(
                    f"{file}: no image found for {len(missing)} of {len(ids)} dialogues under {self.path} "
                    f"(first: {', '.join(map(str, missing[:3]))}). Add them, or pass --no-image."
                )
        return found

    def _walk(self) -> Iterator[tuple[Location, list[str]]]:
        """Each folder with its files' names, but for hidden folders and caches."""
        if not isinstance(self.path, Path):
            by_folder: dict[PurePosixPath, list[str]] = {}
            for file in map(PurePosixPath, sorted(self._objects)):
                by_folder.setdefault(file.parent, []).append(file.name)
            for folder, names in by_folder.items():
                ancestors = (folder, *folder.parents)
                if not any(each.name.startswith(".") or str(each / CACHE) in self._objects for each in ancestors):
                    yield self.path.joinpath(*folder.parts), names
            return
        visited: set[str] = set()
        for parent, folders, names in os.walk(self.path, followlinks=True):
            if (real := os.path.realpath(parent)) in visited or CACHE in names:
                folders.clear()
                continue
            visited.add(real)
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            yield Path(parent), names

    @cached_property
    def _objects(self) -> dict[str, dict[str, Any]]:
        """One listing, in place of a request to S3 for each image."""
        assert not isinstance(self.path, Path)
        return listing(self.path)

    def _only(self, pattern: str) -> Location | None:
        matches = matching(self.path, pattern)
        if len(matches) > 1:
            raise UserError(f"{self.path} holds both {matches[0].name} and {matches[1].name}. Keep one version here.")
        return matches[0] if matches else None


def image_ids_in(dialogue_file: bytes) -> list[int]:
    """The images that a dialogue file names, found without the cost of parsing it."""
    return [int(digits) for digits in IMAGE_ID.findall(dialogue_file)]
