"""Image features as Parquet: the user's own file, extracted shards, and the stage's result."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from flipdial.data.columns import from_lists, to_lists
from flipdial.errors import UserError
from flipdial.storage import Location

FILE = "features.parquet"


def features_table(key: str, names: Sequence[int] | Sequence[str] | np.ndarray, features: np.ndarray) -> pa.Table:
    return pa.table({key: names, "features": to_lists(features.astype(np.float32, copy=False))})


def write_table(table: pa.Table, path: Path) -> None:
    pq.write_table(table, path, use_dictionary=False)


def load_features(folder: Path | None, image_ids: np.ndarray) -> np.ndarray:
    """The features of each image, (images, size), from a features stage. Without one, the size is 0."""
    if folder is None:
        return np.zeros((len(image_ids), 0), dtype=np.float32)
    table = pq.read_table(folder / FILE)
    rows = pc.index_in(pa.array(image_ids), table["image_id"])
    return from_lists(table["features"].take(rows))


def adopt_precomputed(file: Location, image_ids: dict[Location, list[int]], out: Path) -> None:
    """Check the user's features against the ids that each dialogue file names, and keep those."""
    try:
        with file.open("rb") as content:
            table = pq.ParquetFile(content).read()
        if missing := {"image_id", "features"} - set(table.column_names):
            raise UserError(f"{file}: the column {min(missing)!r} is missing. It has {table.column_names}.")
        ids, lists = table["image_id"].cast(pa.int64()), table["features"].cast(pa.large_list(pa.float32()))
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{file}: expected Parquet with whole image ids and lists of numbers: {error}") from None

    def refuse(faulty: np.ndarray, problem: str) -> None:
        if faulty.any():
            row = int(faulty.argmax())
            raise UserError(f"{file}: row {row} (image {ids[row]}): {problem}")

    refuse(ids.is_null().to_numpy(), "image_id is empty")
    known = ids.to_numpy()
    for dialogue_file, wanted in image_ids.items():
        if len(absent := np.array(wanted)[~np.isin(wanted, known)]):
            raise UserError(
                f"{file}: no features for {len(absent)} of the {len(wanted)} dialogues in {dialogue_file} "
                f"(first: image {', '.join(map(str, absent[:3]))}). Add them, or pass --no-image."
            )
    sizes = pc.list_value_length(lists).fill_null(0).to_numpy()
    refuse(sizes == 0, "features is empty")
    usual = np.bincount(sizes).argmax()
    refuse(sizes != usual, f"features has {sizes[(sizes != usual).argmax()]} numbers, but other rows have {usual}")
    features = from_lists(lists)
    refuse(~np.isfinite(features).all(axis=1), "features holds a value that is not a finite number")
    distinct, first, inverse = np.unique(known, return_index=True, return_inverse=True)
    if len(distinct) < len(known):
        refuse((features != features[first[inverse]]).any(axis=1), "an earlier row has other features for this image")
    kept = np.isin(distinct, np.concatenate(list(image_ids.values())))
    write_table(features_table("image_id", distinct[kept], features[first[kept]]), out / FILE)
