"""Extracted features, kept in shards so that only new or changed images are ever encoded."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from flipdial.data.columns import from_lists, to_lists
from flipdial.data.features import write_features
from flipdial.storage import Location, make_folder, matching, remove, replacing

# Enough shards to share out, each a whole number of batches and quick to do again.
SHARDS, SMALLEST, LARGEST = 32, 64, 1024


def cut_into_shards(missing: dict[str, Location], images: int) -> list[dict[str, Location]]:
    """The size goes by all the images, so that a resumed extraction makes the batches that it would have made."""
    size, named = min(LARGEST, SMALLEST * max(1, images // (SHARDS * SMALLEST))), list(missing.items())
    return [dict(named[start : start + size]) for start in range(0, len(named), size)]


class Shards:
    """A folder of Parquet files whose rows are named by an image's stamp: its path, size and modification time."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        make_folder(folder)

    def stamps(self) -> set[str]:
        stamps = set()
        for shard in self._files():
            try:
                stamps.update(_read(shard, ["stamp"])["stamp"].to_pylist())
            except pa.ArrowInvalid:  # truncated: its images count as missing
                remove(shard)
        return stamps

    def file_for(self, stamps: Iterable[str]) -> Location:
        return self.folder / f"{hashlib.sha256(repr(list(stamps)).encode()).hexdigest()[:32]}.parquet"

    def add(self, stamps: list[str], features: np.ndarray) -> None:
        with replacing(self.file_for(stamps)) as draft:
            table = pa.table({"stamp": stamps, "features": to_lists(features.astype(np.float32, copy=False))})
            pq.write_table(table, draft, use_dictionary=False)

    def gather(self, stamps: dict[int, str], out: Path) -> None:
        """Write the features stage's result for the images with these ids and stamps."""
        waiting: dict[str, list[int]] = {}
        for image_id, stamp in stamps.items():
            waiting.setdefault(stamp, []).append(image_id)

        def rows() -> Iterator[tuple[int, np.ndarray]]:
            for table in map(_read, self._files()):
                for stamp, features in zip(table["stamp"].to_pylist(), from_lists(table["features"]), strict=True):
                    yield from ((image_id, features) for image_id in waiting.pop(stamp, []))

        write_features(rows(), len(stamps), out)
        if waiting:
            raise FileNotFoundError(f"the features of {len(waiting)} images were removed meanwhile. Run this again.")

    def _files(self) -> list[Location]:
        return matching(self.folder, "*.parquet")


def _read(shard: Location, columns: list[str] | None = None) -> pa.Table:
    with shard.open("rb") as content:
        return pq.ParquetFile(content).read(columns)
