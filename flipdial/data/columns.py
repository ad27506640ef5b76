"""Matrices as Arrow list columns, and back."""

import numpy as np
import pyarrow as pa


def to_lists(matrix: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(pa.array(matrix.ravel()), matrix.shape[1])


def from_lists(column: pa.ChunkedArray) -> np.ndarray:
    """The rows of a column whose lists all have one length."""
    values = column.combine_chunks().flatten().to_numpy(zero_copy_only=False, writable=True)
    return np.asarray(values.reshape(len(column), -1))
