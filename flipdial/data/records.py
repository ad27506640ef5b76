"""Checked access to the fields of JSON records, with errors that say where the record is."""

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from flipdial.errors import UserError

KINDS = {dict: "an object", list: "a list", str: "text", int: "a whole number"}


class RecordError(Exception):
    def __init__(self, problem: str, within: str = "") -> None:
        super().__init__(problem)
        self.within = within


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
    if (isinstance(value, str) and value.isdecimal()) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    return int(field(record, key, int))


def identifier(record: Any, key: str) -> int:
    value = whole_number(record, key)
    if not 0 <= value < 2**63:
        raise RecordError(f"{key} is {value}, which is not between 0 and 2^63")
    return value


def numbers(record: Any, key: str, length: int | None) -> np.ndarray:
    """A non-empty list of finite numbers, of the given length if there is one."""
    try:
        values = np.array(field(record, key, list), dtype=np.float64)
    except (TypeError, ValueError):
        values = np.empty(0)
    if values.ndim != 1 or not len(values) or not np.isfinite(values).all():
        raise RecordError(f"{key} is {reprlib.repr(record[key])}, which is not a list of numbers")
    if length is not None and len(values) != length:
        raise RecordError(f"{key} has {len(values)} entries, but {length} are expected")
    return values
