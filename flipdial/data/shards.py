"""Extracted features, kept in shards so that only new or changed images are ever encoded."""

from pathlib import Path
from uuid import uuid4

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from flipdial.data.features import FILE, features_table, write_table
from flipdial.files import replacing


class Shards:
    """A folder of Parquet files whose rows are named by an image's stamp: its path, size and modification time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def stamps(self) -> set[str]:
        stamps = set()
        for shard in self._files():
            try:
                stamps.update(pq.read_table(shard, columns=["stamp"])["stamp"].to_pylist())
            except pa.ArrowInvalid:  # truncated: its images count as missing
                shard.unlink()
        return stamps

    def add(self, stamps: list[str], features: np.ndarray) -> None:
        with replacing(self.folder / f"{uuid4().hex}.parquet") as draft:
            write_table(features_table("stamp", stamps, features), draft)

    def gather(self, stamps: dict[int, str], out: Path) -> None:
        """Write the features stage's result for the images with these ids and stamps."""
        table = pa.concat_tables(pq.read_table(shard) for shard in self._files())
        rows = pc.index_in(pa.array(list(stamps.values())), table["stamp"])
        write_table(pa.table({"image_id": list(stamps), "features": table["features"].take(rows)}), out / FILE)

    def _files(self) -> list[Path]:
        return sorted(self.folder.glob("*.parquet"))
