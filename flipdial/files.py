"""Reading users' JSON, and writing JSON that is never seen half-written."""

import json
from collections.abc import Callable
from typing import Any

from flipdial.errors import UserError
from flipdial.storage import Location, explaining_failures, replacing


def read_json(path: Location, parse: Callable[[bytes], Any] = json.loads) -> Any:
    try:
        with explaining_failures(path):
            return parse(path.read_bytes())
    except UnicodeDecodeError:
        raise UserError(f"{path}: it is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: not valid JSON: {error}") from None


def read_own_json(path: Location) -> Any:
    """None if it is missing or cut short. A store that cannot be reached is an error, and not an empty store."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def write_json(path: Location, value: Any, indent: int | None = 1) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(value, indent=indent, allow_nan=False) + "\n", encoding="utf-8")
