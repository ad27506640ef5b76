"""Features that the user brings, as Parquet or as HDF5, read and checked a little at a time."""

import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from flipdial.data.features import write_features
from flipdial.data.folder import DataFolder
from flipdial.data.own import image_number
from flipdial.errors import UserError
from flipdial.storage import Location

COLUMNS = ["image_id", "features"]
ROWS_AT_ONCE = 256


def adopt_precomputed(folder: DataFolder, image_ids: dict[Location, list[int]], out: Path) -> None:
    """Keep the features of the images that each dialogue file names."""
    files, wanted = folder.features(), {image_id for ids in image_ids.values() for image_id in ids}
    checksums: dict[int, int] = {}

    def kept() -> Iterator[tuple[int, np.ndarray]]:
        for place, image_id, features in _checked_rows(files):
            if image_id in wanted and image_id not in checksums:
                checksums[image_id] = zlib.crc32(features.tobytes())
                yield image_id, features
            elif image_id in wanted and checksums[image_id] != zlib.crc32(features.tobytes()):
                raise UserError(f"{place}: an earlier row has other features for this image")

    write_features(kept(), len(wanted), out)
    for dialogues, ids in image_ids.items():
        if absent := [image_id for image_id in ids if image_id not in checksums]:
            raise UserError(
                f"{', '.join(map(str, files))}: no features for {len(absent)} of the {len(ids)} dialogues in "
                f"{dialogues} (first: image {', '.join(map(folder.image_name, absent[:3]))}). "
                "Add them, or pass --no-image."
            )


def _checked_rows(files: list[Location]) -> Iterator[tuple[str, int, np.ndarray]]:
    """Each row's place, image and features."""
    size = 0
    for file in files:
        try:
            with file.open("rb") as content:
                read = _parquet_rows if file.suffix.lower() == ".parquet" else _hdf5_rows
                for row, (name, features) in enumerate(read(file, content)):
                    place, size = f"{file}: row {row} (image {name})", size or len(features)
                    if problem := _problem(name, features, size):
                        raise UserError(f"{place}: {problem}")
                    yield place, image_number(str(name).removesuffix(".0")), features
        except (pa.ArrowException, OSError, ValueError, TypeError) as error:
            raise UserError(f"{file}: expected image ids and lists of numbers: {error}") from None


def _problem(name: Any, features: np.ndarray, size: int) -> str | None:
    if name is None or not len(features):
        return f"{COLUMNS[name is not None]} is empty"
    if len(features) != size:
        return f"features has {len(features)} numbers, but other rows have {size}"
    return None if np.isfinite(features).all() else "features holds a value that is not a finite number"


def _parquet_rows(file: Location, content: IO[bytes]) -> Iterator[tuple[Any, np.ndarray]]:
    table = pq.ParquetFile(content, buffer_size=2**20, pre_buffer=False)
    _require_columns(file, table.schema_arrow.names)
    for batch in table.iter_batches(ROWS_AT_ONCE, columns=COLUMNS):
        lists = batch["features"].cast(pa.large_list(pa.float32())).fill_null([])
        yield from zip(batch["image_id"].to_pylist(), lists.to_numpy(zero_copy_only=False), strict=True)


def _hdf5_rows(file: Location, content: IO[bytes]) -> Iterator[tuple[Any, np.ndarray]]:
    import h5py

    with h5py.File(content, "r") as datasets:
        _require_columns(file, list(datasets))
        names, stored = np.ravel(datasets["image_id"]).tolist(), datasets["features"]
        if stored.ndim < 2 or len(stored) != len(names):
            raise UserError(f"{file}: there are {len(names)} image ids, but features has the shape {stored.shape}")
        # Regions, or the cells of a square map, are averaged.
        channels = 1 if stored.ndim == 4 and stored.shape[2] == stored.shape[3] else stored.ndim - 1
        places = tuple(axis for axis in range(1, stored.ndim) if axis != channels)
        for start in range(0, len(names), ROWS_AT_ONCE):
            rows = slice(start, start + ROWS_AT_ONCE)
            for name, features in zip(names[rows], stored[rows].astype(np.float32).mean(axis=places), strict=True):
                yield name.decode() if isinstance(name, bytes) else name, features


def _require_columns(file: Location, names: list[str]) -> None:
    if missing := [name for name in COLUMNS if name not in names]:
        raise UserError(f"{file}: {missing[0]!r} is missing. It has {names}.")
