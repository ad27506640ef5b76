"""`flipdial download`, against a server on loopback that has small files in the published layouts."""

import gzip
import hashlib
import json
import threading
import zipfile
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from samples import save, visdial
from watching import flipdial

from flipdial.data import downloads
from flipdial.data.folder import DataFolder
from flipdial.errors import UserError

GAMES = [f"guesswhat.{split}.jsonl.gz" for split in ("test", "train", "valid")]


def pack(archive, members):
    with zipfile.ZipFile(archive, "w") as packed:
        for name, content in members.items():
            packed.writestr(name, content)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    (folder := tmp_path / "mirror").mkdir()
    for split, ids in (("train", [1, 2]), ("val", [3]), ("test", [4])):
        text = json.dumps(visdial([(image_id, "", [("why", "no")]) for image_id in ids]))
        pack(
            folder / f"visdial_1.0_{split}.zip",
            {f"visdial_1.0_{split}.json": text, f"__MACOSX/._visdial_1.0_{split}.json": ""},
        )
    for number, name in enumerate(["train2014", "val2014", "VisualDialog_val2018", "VisualDialog_test2018"], 1):
        pack(
            folder / f"{name}.zip", {f"{name}/": "", f"{name}/{'COCO_' * (number < 3)}{name}_{number:012}.jpg": "photo"}
        )
    save(folder / "visdial_1.0_val_dense_annotations.json", [])
    for name in [*GAMES, "GoogleNews-vectors-negative300.bin.gz"]:
        (folder / name).write_bytes(gzip.compress(b"content"))
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path[1:])

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield SimpleNamespace(folder=folder, asked=asked, url=f"http://127.0.0.1:{server.server_port}")
        server.shutdown()


@pytest.fixture
def download(mirror, tmp_path, monkeypatch):
    """With the small archives' checksums in place of the real ones."""
    files = [
        replace(each, md5=each.md5 and hashlib.md5((mirror.folder / each.name).read_bytes()).hexdigest())
        for each in downloads.COLLECTIONS["visdial"]
    ]
    monkeypatch.setitem(downloads.COLLECTIONS, "visdial", files)
    return lambda images=True: downloads.download("visdial", tmp_path / "data", images, mirror.url, print)


def test_visdial_arrives_ready_to_use_and_is_not_fetched_twice(download, mirror, tmp_path):
    download(images=False)
    assert len(mirror.asked) == 4
    download(), download()
    assert len(mirror.asked) == len(set(mirror.asked)) == 8
    folder = DataFolder(tmp_path / "data")
    assert set(folder.images_for(folder.image_ids("train", "val", "test"))) == {1, 2, 3, 4}
    assert folder.dense_annotations("val") and len(list(folder.path.iterdir())) == 8


def test_a_dead_link_says_what_to_fetch_by_hand_and_that_file_is_then_used(download, mirror, tmp_path):
    real = (mirror.folder / "visdial_1.0_val.zip").rename(tmp_path / "by hand.zip")
    (mirror.folder / "visdial_1.0_test.zip").write_text("<html>This link has expired</html>")
    with pytest.raises(
        UserError, match=r"(?s)404.*by hand from http.*as .*data/visdial_1\.0_val\.zip.*test\.zip: File is not a zip"
    ):
        download()
    assert (tmp_path / "data" / "train2014").is_dir() and not list((tmp_path / "data").glob("*1.0_test*"))
    real.rename(tmp_path / "data" / "visdial_1.0_val.zip")
    with pytest.raises(UserError):
        download()
    assert mirror.asked.count("visdial_1.0_val.zip") == 1
    assert {file.suffix for file in (tmp_path / "data").glob("visdial_1.0_val.*")} == {".json", ".zip"}


def test_an_archive_cannot_write_outside_its_folder(download, mirror, tmp_path):
    pack(
        mirror.folder / "visdial_1.0_val.zip",
        {"../../../out.txt": "", f"{tmp_path}/out.txt": "", "visdial_1.0_val.json": "{}"},
    )
    download(images=False)
    assert (tmp_path / "data" / "visdial_1.0_val.json").exists() and not list(tmp_path.rglob("out.txt"))


def test_the_command_fetches_guesswhat_and_refuses_a_wrong_checksum(mirror, tmp_path):
    done = flipdial("download", "guesswhat", "--to", "my data", "--mirror", mirror.url, cwd=tmp_path)
    assert "100%" in done.stderr
    refused = flipdial("download", "word2vec", "--to", "my data", "--mirror", mirror.url, cwd=tmp_path, status=2)
    assert "MD5" in refused.stderr and "by hand" in refused.stderr
    assert sorted(file.name for file in (tmp_path / "my data").iterdir()) == GAMES
