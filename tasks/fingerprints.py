"""Short hashes of settings, files and library code, which stage keys are made of."""

import ast
import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import flipdial
from flipdial.data.folder import image_ids_in
from flipdial.files import read_own_json, write_json
from flipdial.storage import Location, absolute, explaining_failures

LIBRARY = Path(flipdial.__file__).parent
# These hold defaults, of which a stage's key has the values, or only carry files about.
NOT_CODE = {"flipdial.settings", "flipdial.models.registry", "flipdial.storage"}


def fingerprint(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=asdict).encode()).hexdigest()[:16]


def code_fingerprint(modules: Iterable[str]) -> str:
    """Covers these library modules and all that they import from the library, without comments or docstrings."""
    found: dict[str, str] = {}
    waiting = list(modules)
    while waiting:
        if (module := waiting.pop()) not in found and module not in NOT_CODE:
            found[module], imported = _read_module(module)
            waiting += imported
    return fingerprint(found)


def _source(module: str) -> Path:
    return LIBRARY.joinpath(*module.split(".")[1:]).with_suffix(".py")


@cache
def _read_module(module: str) -> tuple[str, list[str]]:
    tree, imported = ast.parse(_source(module).read_bytes()), []
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
        elif isinstance(node, ast.ImportFrom):
            imported += [str(node.module), *(f"{node.module}.{alias.name}" for alias in node.names)]
        elif isinstance(node, ast.Import):
            imported += [alias.name for alias in node.names]
    templates = [
        file.read_text("utf-8") for file in sorted(_source(module).parent.glob(f"{_source(module).stem}.*.j2"))
    ]
    modules = [name for name in imported if name.startswith("flipdial.") and _source(name).is_file()]
    return fingerprint(ast.dump(tree), templates), modules


class FileFacts:
    """Files' content hashes, and the images that they name, remembered so that a large file is read only once."""

    def __init__(self, memory: Path) -> None:
        self._memory, self._changed = memory, False
        self._facts: dict[str, dict[str, Any]] = read_own_json(memory) or {}

    def digest(self, file: Location) -> str:
        return str(self._of(file)["digest"])

    def image_ids(self, dialogue_file: Location) -> list[int]:
        facts = self._of(dialogue_file)
        if "image_ids" not in facts:
            facts["image_ids"], self._changed = image_ids_in(dialogue_file), True
        return list(facts["image_ids"])

    def save(self) -> None:
        if self._changed:
            write_json(self._memory, self._facts, indent=None)

    def _of(self, file: Location) -> dict[str, Any]:
        with explaining_failures(file):
            name, stamp = str(absolute(file)), _stamp(file)
            if self._facts.get(name, {}).get("stamp") != stamp:
                with file.open("rb") as content:
                    digest = hashlib.file_digest(content, "sha256")  # type: ignore[call-overload]
                self._facts[name], self._changed = {"stamp": stamp, "digest": digest.hexdigest()}, True
        return self._facts[name]


def _stamp(file: Location) -> list[Any]:
    if not isinstance(file, Path):
        return [file.fs.info(file.path)["ETag"]]
    status = file.stat()
    # The change time cannot be set back, so an edit that keeps the size and modification time still shows.
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
