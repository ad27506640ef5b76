"""Finding the dialogue files, annotations and images in a data folder."""

import os
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cache, cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from flipdial.data import own
from flipdial.errors import UserError
from flipdial.storage import Location, explaining_failures, listing, matching

CACHE = "CACHEDIR.TAG"
OWN_FILES = {
    "train": ["train.jsonl"],
    "val": ["val.jsonl", "valid.jsonl", "validation.jsonl"],
    "test": ["test.jsonl"],
}
PRECOMPUTED = ("features.parquet", "*.h5", "*.hdf5")
IMAGE_NAME = re.compile(r"(?!\.).*?(\d+)\.(?:jpe?g|png|webp)", re.IGNORECASE)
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
        return self._only(f"visdial_*_{split}.json", *OWN_FILES[split])

    def dialogues(self, split: str) -> Location:
        if found := self.find_dialogues(split):
            return found
        raise UserError(f"{self.path}: there is no {split}.jsonl or visdial_1.0_{split}.json here.")

    def own_files(self) -> dict[str, Location]:
        """The splits that are in JSON Lines."""
        return {split: file for split, names in OWN_FILES.items() if (file := self._only(*names))}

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

    def find_features(self) -> list[Location]:
        """Precomputed features, which other code bases keep in one file for each split."""
        return self._matching(*PRECOMPUTED)

    def features(self) -> list[Location]:
        if found := self.find_features():
            return found
        raise UserError(f"{self.path}: there is no features.parquet or .h5 file, and the model takes such features.")

    def image_ids(self, *splits: str) -> dict[Location, list[int]]:
        return {file: image_ids_in(file) for file in map(self.dialogues, splits)}

    def image_name(self, image_id: int) -> str:
        """What the user calls it."""
        return self._paths.get(image_id, str(image_id)) or "(none named)"

    def images(self, wanted: set[int]) -> dict[int, Location]:
        """Those of the wanted images that are there: at the path that a dialogue gives, or else by their id."""
        paths, files = self._paths, cache(self._files_in)
        found = self._numbered({each for each in wanted if each not in paths or paths[each].isdecimal()})
        for image_id in wanted & paths.keys():
            parent, name = os.path.split(paths[image_id])
            if match := files(parent).get(name) or files(parent).get(_folded(name)):
                found[image_id] = self.path / parent / match
        return found

    def images_for(self, image_ids: dict[Location, list[int]]) -> dict[int, Location]:
        """The image of every dialogue, given the ids that each dialogue file names."""
        found = self.images({image_id for ids in image_ids.values() for image_id in ids})
        for file, ids in image_ids.items():
            if missing := [image_id for image_id in ids if image_id not in found]:
                raise UserError(
                    f"{file}: no image found for {len(missing)} of {len(ids)} dialogues under {self.path} "
                    f"(first: {', '.join(map(self.image_name, missing[:3]))}). Add them, or pass --no-image."
                )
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

    @cached_property
    def _paths(self) -> dict[int, str]:
        return dict(named for file in self.own_files().values() for named in own.images_named(file))

    def _files_in(self, parent: str) -> dict[str, str]:
        """Their names, also as Windows and macOS match them: whatever the case, and however accents are composed."""
        if isinstance(self.path, Path):
            names = sorted(next(os.walk(self.path / parent), ("", [], []))[2])
        else:
            names = self._by_folder.get(PurePosixPath(parent), [])
        return {_folded(name): name for name in names} | {name: name for name in names}

    def _numbered(self, wanted: set[int]) -> dict[int, Location]:
        """Images anywhere under the folder. A name's trailing digits are its id."""
        found: dict[int, Location] = {}
        for parent, names in self._walk() if wanted else ():
            for name in sorted(names):
                if (match := IMAGE_NAME.fullmatch(name)) and (image_id := int(match[1])) in wanted:
                    first = found.setdefault(image_id, path := parent / name)
                    if first is not path and first.read_bytes() != path.read_bytes():
                        raise UserError(f"{first} and {path} differ, but both have the id {image_id}. Keep one.")
        return found

    def _walk(self) -> Iterator[tuple[Location, list[str]]]:
        """Each folder with its files' names, but for hidden folders and caches."""
        if not isinstance(self.path, Path):
            for folder, names in self._by_folder.items():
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

    @cached_property
    def _by_folder(self) -> dict[PurePosixPath, list[str]]:
        names: dict[PurePosixPath, list[str]] = {}
        for file in map(PurePosixPath, sorted(self._objects)):
            names.setdefault(file.parent, []).append(file.name)
        return names

    @cached_property
    def _entries(self) -> list[Location]:
        return [entry for entry in matching(self.path, "*") if not entry.name.startswith(".")]

    def _matching(self, *patterns: str) -> list[Location]:
        return [entry for entry in self._entries if any(fnmatch(entry.name.lower(), each) for each in patterns)]

    def _only(self, *patterns: str) -> Location | None:
        matches = self._matching(*patterns)
        if len(matches) > 1:
            raise UserError(f"{self.path} holds both {matches[0].name} and {matches[1].name}. Keep one of them here.")
        return matches[0] if matches else None


def image_ids_in(dialogues: Location) -> list[int]:
    """The image of each dialogue in a file. VisDial's are found without the cost of parsing it."""
    if own.is_own(dialogues):
        return [image_id for image_id, _ in own.images_named(dialogues)]
    return [int(digits) for digits in IMAGE_ID.findall(dialogues.read_bytes())]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
