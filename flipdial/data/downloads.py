"""Fetching the official data sets and the GoogleNews word vectors."""

import gzip
import json
import shutil
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import pooch

from flipdial.errors import UserError

DROPBOX, COCO = "https://www.dropbox.com/s", "http://images.cocodataset.org/zips"
GENSIM = "https://github.com/piskvorky/gensim-data/releases/download/word2vec-google-news-300"


@dataclass(frozen=True)
class Download:
    """name: of the file as it is published. It unpacks to `result`, a file or a folder, or else is the result."""

    name: str
    url: str
    result: str
    md5: str | None = None
    images: bool = False


def _dropbox(key: str, name: str, result: str, images: bool = False) -> Download:
    return Download(name, f"{DROPBOX}/{key}/{name}?dl=1", result, images=images)


def _file(name: str, url: str, md5: str | None = None) -> Download:
    return Download(name, url, name, md5)


DENSE = "visdial_1.0_val_dense_annotations.json"
COLLECTIONS = {
    "visdial": [
        _dropbox("ix8keeudqrd8hn8", "visdial_1.0_train.zip", "visdial_1.0_train.json"),
        _dropbox("ibs3a0zhw74zisc", "visdial_1.0_val.zip", "visdial_1.0_val.json"),
        _dropbox("o7mucbre2zm7i5n", "visdial_1.0_test.zip", "visdial_1.0_test.json"),
        _dropbox("3knyk09ko4xekmc", DENSE, DENSE),
        _dropbox("twmtutniktom7tu", "VisualDialog_val2018.zip", "VisualDialog_val2018", images=True),
        _dropbox("mwlrg31hx0430mt", "VisualDialog_test2018.zip", "VisualDialog_test2018", images=True),
        Download("train2014.zip", f"{COCO}/train2014.zip", "train2014", "0da8c0bd3d6becc4dcb32757491aca88", True),
        Download("val2014.zip", f"{COCO}/val2014.zip", "val2014", "a3d79f5ed8d289b7a7554ce06a5782b3", True),
    ],
    "guesswhat": [
        _file(f"guesswhat.{split}.jsonl.gz", f"https://florian-strub.com/guesswhat.{split}.jsonl.gz")
        for split in ("train", "valid", "test")
    ],
    "word2vec": [
        _file(
            "GoogleNews-vectors-negative300.bin.gz",
            f"{GENSIM}/word2vec-google-news-300.gz",
            "a5e5354d40acb95f9ec66d5977d140ef",
        )
    ],
}


def download(collection: str, folder: Path, images: bool, mirror: str | None, say: Callable[[str], None]) -> None:
    """Get all that can be got, and then name what is left. mirror: an address that has the files under their names."""
    pooch.get_logger().setLevel("WARNING")
    folder.mkdir(parents=True, exist_ok=True)
    failures = []
    for each in COLLECTIONS[collection]:
        if each.images and not images:
            continue
        if (folder / each.result).is_file() or any((folder / each.result).glob("*")):
            say(f"{each.result} is already there")
            continue
        url = f"{mirror.rstrip('/')}/{each.name}" if mirror else each.url
        say(f"Unpacking {each.name}" if (folder / each.name).exists() else f"Fetching {url}")
        try:
            _provide(each, url, folder)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            failures.append(f"{each.name}: {error}\n  Fetch it by hand from {url}, and save it as {folder / each.name}")
    if failures:
        raise UserError("\n".join([*failures, "Then run this command again."]))


def _provide(wanted: Download, url: str, folder: Path) -> None:
    """The result appears only once it is whole. An archive that the user put there stays."""
    with TemporaryDirectory(prefix=".download-", dir=folder) as scratch:
        file, known = folder / wanted.name, wanted.md5 and f"md5:{wanted.md5}"
        if not file.exists():
            fetcher = pooch.HTTPDownloader(progressbar=True, chunk_size=2**20, timeout=60)
            file = Path(pooch.retrieve(url, known, wanted.name, scratch, downloader=fetcher))
        elif known and pooch.file_hash(str(file), "md5") != wanted.md5:
            raise ValueError(f"{file} does not have the MD5 checksum {wanted.md5}")
        _check(file)
        # An archive is kept until it is unpacked, so that a full disk does not cost the download.
        by_hand, file = file.parent == folder, file.rename(folder / wanted.name)
        if wanted.name != wanted.result:
            _unpacked(file, wanted.result, Path(scratch, "unpacked")).rename(folder / wanted.result)
            if not by_hand:
                file.unlink()


def _unpacked(archive: Path, result: str, target: Path) -> Path:
    """zipfile keeps every member inside the target, and makes no links."""
    with zipfile.ZipFile(archive) as packed:
        members = [member for member in packed.infolist() if not Path(member.filename).name.startswith("._")]
        if (size := sum(member.file_size for member in members)) > shutil.disk_usage(target.parent).free:
            raise OSError(f"unpacked it takes {size / 1e9:.1f} GB, which the disk does not have")
        packed.extractall(target, members)
    found = sorted(path for path in target.rglob(result) if "__MACOSX" not in path.parts)
    if not found:
        raise ValueError(f"it does not hold {result}")
    return found[0]


def _check(file: Path) -> None:
    """A dead link often answers with a web page, and no error."""
    if file.suffix == ".json":
        json.loads(file.read_bytes())
    elif file.suffix == ".zip":
        zipfile.ZipFile(file).close()
    else:
        with gzip.open(file) as content:
            content.read(1)
