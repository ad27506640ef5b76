"""Places that are either on this machine or in S3. The rest of the library works on local folders.

S3 goes through fsspec, which is imported only once an s3:// URI is given.
"""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, TypeAlias

from flipdial.errors import UserError

if TYPE_CHECKING:
    from upath import UPath

    Location: TypeAlias = Path | UPath
else:
    Location = Path

S3_OPTIONS: dict[str, Any] = {
    "use_listings_cache": False,  # other machines write there too
    "config_kwargs": {"connect_timeout": 3, "read_timeout": 60, "retries": {"max_attempts": 1}},  # s3fs retries itself
}


def keep_off_metadata() -> None:
    """With no keys, S3's client would ask a cloud's metadata address for some. A user can still choose that."""
    os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")


def locate(text: str | os.PathLike[str]) -> Location:
    scheme, is_uri, rest = str(text).strip().partition("://")
    if not is_uri:
        return Path(text)
    if scheme.lower() != "s3" or not rest.strip("/"):
        raise UserError(f"{text}: expected a local path or s3://BUCKET/FOLDER")
    from upath import UPath

    keep_off_metadata()
    return UPath(f"s3://{rest.strip('/')}", **S3_OPTIONS)


def absolute(location: Location) -> Location:
    return location.resolve() if isinstance(location, Path) else location


def make_folder(folder: Location) -> None:
    if isinstance(folder, Path):  # S3 has no folders, and s3fs would make a bucket
        folder.mkdir(parents=True, exist_ok=True)


def matching(folder: Location, pattern: str) -> list[Location]:
    found: Iterable[Location] = folder.glob(pattern)
    return sorted(found, key=str)


def sizes(folder: Location) -> dict[str, int]:
    """The size of every file under the folder, by its path from there."""
    if isinstance(folder, Path):
        return {str(file.relative_to(folder)): file.stat().st_size for file in folder.rglob("*") if file.is_file()}
    return {name: details["size"] for name, details in listing(folder).items()}


def listing(folder: "UPath") -> dict[str, dict[str, Any]]:
    """What S3 says of every object under the folder, by its path from there."""
    prefix = folder.path.rstrip("/") + "/"
    found = folder.fs.find(prefix, detail=True)
    return {
        name.removeprefix(prefix): details
        for name, details in found.items()
        if name.startswith(prefix) and not name.endswith("/")
    }


@contextmanager
def replacing(file: Location) -> Iterator[Path]:
    """A local path that takes the place of `file`, all at once, if the block ends without an error."""
    if isinstance(file, Path):
        draft = file.with_name(f".{file.name}.{os.urandom(4).hex()}.partial")
        try:
            yield draft
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)
    else:
        with TemporaryDirectory() as folder:
            yield (draft := Path(folder, file.name))
            file.fs.put_file(str(draft), file.path)


def copy_file(source: Location, target: Location) -> None:
    make_folder(target.parent)
    if isinstance(source, Path) and not isinstance(target, Path):
        target.fs.put_file(str(source), target.path)
        return
    with replacing(target) as draft:
        shutil.copy2(source, draft) if isinstance(source, Path) else source.fs.get_file(source.path, str(draft))


def copy_folder(source: Location, target: Location) -> None:
    """Hidden files, which are bookkeeping or unfinished, stay behind."""
    for name in sizes(source):
        if not any(part.startswith(".") for part in Path(name).parts):
            copy_file(source / name, target / name)


@contextmanager
def local_copy(folder: Location) -> Iterator[Path]:
    if isinstance(folder, Path):
        yield folder
        return
    with TemporaryDirectory() as parent:
        copy_folder(folder, copy := Path(parent, folder.name))
        if not copy.exists():
            raise UserError(f"{folder}: there is nothing here")
        yield copy


def remove(location: Location) -> None:
    """A file or a whole folder, if it is there."""
    with suppress(FileNotFoundError):
        if not isinstance(location, Path):
            location.fs.rm([location.path, *(f"{location.path}/{name}" for name in listing(location))])
        elif location.is_dir():
            shutil.rmtree(location)
        else:
            location.unlink()


@contextmanager
def explaining_failures(where: object) -> Iterator[None]:
    """Turn a full disk, a refused key or an S3 that is gone into a message that says where it was."""
    try:
        yield
    except Exception as error:
        # Told by their package, which a local run need not import.
        if not isinstance(error, OSError) and type(error).__module__.split(".")[0] not in ("botocore", "safetensors"):
            raise
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"{getattr(error, 'filename', None) or where}: {cause}") from None
