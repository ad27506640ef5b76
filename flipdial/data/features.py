"""The features stage's result: one matrix on disk, of which only the rows in use are read."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

MATRIX, IDS = "features.npy", "image_ids.npy"

Rows = np.ndarray | slice


@dataclass(frozen=True)
class Features:
    """Indexed like an array of (images, size). rows: where each image is in the matrix."""

    matrix: np.ndarray
    rows: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.matrix.shape[1]

    def __getitem__(self, images: Rows) -> np.ndarray:
        return np.asarray(self.matrix[self.rows[images]])


def load_features(folder: Path | None, image_ids: np.ndarray) -> Features:
    """The features of each of these images. Without a folder, the size is 0."""
    if folder is None:
        return Features(np.zeros((1, 0), dtype=np.float32), np.zeros(len(image_ids), dtype=int))
    rows = {image_id: row for row, image_id in enumerate(np.load(folder / IDS).tolist())}
    return Features(np.load(folder / MATRIX, mmap_mode="r"), np.array([rows[each] for each in image_ids.tolist()]))


def write_features(rows: Iterable[tuple[int, np.ndarray]], images: int, out: Path) -> None:
    """rows: the id and the features of each of that many images, one at a time."""
    image_ids: list[int] = []
    with (out / MATRIX).open("wb") as matrix:
        for image_id, features in rows:
            if not image_ids:
                header = {"descr": "<f4", "fortran_order": False, "shape": (images, len(features))}
                np.lib.format.write_array_header_1_0(matrix, header)
            image_ids.append(image_id)
            matrix.write(features.astype("<f4").tobytes())
    np.save(out / IDS, np.array(image_ids, dtype=np.int64))
