"""One writer for each folder of the store, so that two runs can share it. A lock ends with its holder."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from filelock import FileLock, Timeout

from flipdial.errors import UserError
from flipdial.storage import Location, make_folder

if TYPE_CHECKING:
    from upath import UPath

LEASE_SECONDS = 30


class Busy(Exception):
    """Another run holds the lock."""


@contextmanager
def locked(folder: Location, on_wait: Callable[[], None] | None = lambda: None) -> Iterator[Callable[[], None]]:
    """Calls `on_wait` if it has to wait, or without one raises Busy. Gives a check that the lock is still held."""
    make_folder(folder.parent)
    file = folder.with_name(f"{folder.name}.lock")
    lock = LocalLock(file) if isinstance(file, Path) else Lease(file)
    if not lock.take():
        if not on_wait:
            raise Busy(folder)
        on_wait()
        while not lock.take():
            time.sleep(0.5)
    try:
        yield lock.confirm
    finally:
        lock.release()


class LocalLock:
    def __init__(self, file: Path) -> None:
        self._lock = FileLock(file)

    def take(self) -> bool:
        with suppress(Timeout):
            self._lock.acquire(blocking=False)
        return self._lock.is_locked

    def confirm(self) -> None:
        """The system holds it for as long as this process lives."""

    def release(self) -> None:
        self._lock.release()


class Lease:
    """An S3 object that its holder keeps rewriting. Each write is conditional, so of two takers only one succeeds."""

    def __init__(self, file: "UPath") -> None:
        self._file, self._tag = file, ""
        bucket, key = file.path.split("/", 1)
        self._object = {"Bucket": bucket, "Key": key}
        self._writing, self._released = threading.Lock(), threading.Event()

    def take(self) -> bool:
        try:
            found = self._call("head_object")
        except FileNotFoundError:
            taken = self._write(IfNoneMatch="*")
        else:
            # By the server's clock alone: the machines' clocks may disagree.
            age = parsedate_to_datetime(found["ResponseMetadata"]["HTTPHeaders"]["date"]) - found["LastModified"]
            taken = age.total_seconds() > LEASE_SECONDS and self._write(IfMatch=found["ETag"])
        if taken:
            threading.Thread(target=self._keep, daemon=True).start()
        return taken

    def confirm(self) -> None:
        if not self._renew():
            raise UserError(f"{self._file}: another run took this stage over while this one was stalled. Run it again.")

    def release(self) -> None:
        self._released.set()
        with suppress(Exception):  # then it runs out instead
            if self._renew():
                self._call("delete_object")

    def _keep(self) -> None:
        while not self._released.wait(LEASE_SECONDS / 6):
            with suppress(Exception):  # S3 may be back before the lease runs out
                self._renew()

    def _renew(self) -> bool:
        with self._writing:
            return self._write(IfMatch=self._tag)

    def _write(self, **condition: str) -> bool:
        try:
            self._tag = self._call("put_object", Body=uuid4().bytes, **condition)["ETag"]
        except OSError as error:
            status = getattr(error.__cause__, "response", {}).get("ResponseMetadata", {}).get("HTTPStatusCode")
            if status in (409, 412) or (status == 404 and "IfMatch" in condition):
                return False
            raise
        return True

    def _call(self, method: str, **arguments: Any) -> Any:
        return self._file.fs.call_s3(method, **self._object, **arguments)
