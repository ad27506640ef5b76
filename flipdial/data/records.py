"""Checked access to the fields of JSON records, with errors that say where the record is."""

import gzip
import io
import json
import reprlib
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from flipdial.errors import RecordError, UserError
from flipdial.storage import Location

if TYPE_CHECKING:
    import numpy as np

KINDS = {dict: "an object", list: "a list", str: "text", int: "a whole number"}


def json_lines(file: Location) -> Iterator[tuple[str, Any]]:
    """Each record of a file that has one a line, packed or not, and where it is."""
    try:
        with file.open("rb") as content:
            unpacked: Any = gzip.GzipFile(fileobj=content) if file.suffix.lower() == ".gz" else content
            for number, line in enumerate(io.TextIOWrapper(unpacked, "utf-8-sig"), 1):
                if line.strip():
                    yield f"{file}: line {number}", json.loads(line)
    except UnicodeDecodeError:
        raise UserError(f"{file}: it is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise UserError(f"{file}: line {number}: not valid JSON: {cause}. Each line holds one record.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{file}: cannot be unpacked: {error}") from None


@contextmanager
def located(place: str) -> Iterator[None]:
    try:
        yield
    except RecordError as error:
        raise UserError(f"{place}{', ' * bool(error.within)}{error.within}: {error}") from None


def field(record: Any, key: str, kind: type) -> Any:
    if not isinstance(record, dict):
        raise RecordError(f"expected an object with {key!r}, but found {reprlib.repr(record)}")
    if key not in record:
        raise RecordError(f"{key!r} is missing")
    if type(record[key]) is not kind:
        raise RecordError(f"{key} is {reprlib.repr(record[key])}, which is not {KINDS[kind]}")
    return record[key]


def whole_number(record: Any, key: str) -> int:
    """Also takes 7.0 and "7", as data frames and spreadsheets export them."""
    value = record.get(key) if isinstance(record, dict) else None
    if type(value) is int:
        return value
    if (isinstance(value, str) and value.strip().isdecimal() and len(value) < 99) or (
        isinstance(value, float) and value.is_integer()
    ):
        return int(value)
    return int(field(record, key, int))


def identifier(record: Any, key: str) -> int:
    value = whole_number(record, key)
    if not 0 <= value < 2**63:
        raise RecordError(f"{key} is {value}, which is not between 0 and 2^63")
    return value


def numbers(record: Any, key: str, length: int | None) -> "np.ndarray":
    """A non-empty list of finite numbers, of the given length if there is one."""
    import numpy as np  # a cached run reads records too, and should not wait for it

    try:
        values = np.array(field(record, key, list), dtype=np.float64)
    except (TypeError, ValueError, OverflowError):
        values = np.empty(0)
    if values.ndim != 1 or not len(values) or not np.isfinite(values).all():
        raise RecordError(f"{key} is {reprlib.repr(record[key])}, which is not a list of numbers")
    if length is not None and len(values) != length:
        raise RecordError(f"{key} has {len(values)} entries, but {length} are expected")
    return values
