import struct
import tracemalloc
import zlib

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torchvision import transforms

from flipdial.data.encoders import IMAGENET, ImageEncoder
from flipdial.data.features import load_features
from flipdial.data.folder import DataFolder
from flipdial.data.images import open_image
from flipdial.data.precomputed import adopt_precomputed
from flipdial.data.shards import Shards
from flipdial.errors import UserError
from flipdial.settings import FeatureSettings


@pytest.mark.parametrize(
    ("name", "mode", "colour", "expected"),
    [
        ("grey.jpg", "L", 128, (128, 128, 128)),
        ("cmyk.jpg", "CMYK", (0, 255, 255, 0), (255, 0, 0)),
        ("clear.png", "RGBA", (0, 0, 0, 0), (255, 255, 255)),
        ("deep.png", "I;16", 32896, (128, 128, 128)),
    ],
)
def test_every_kind_of_image_opens_with_its_colours(tmp_path, name, mode, colour, expected):
    Image.new(mode, (8, 8), colour).save(tmp_path / name)
    assert open_image(tmp_path / name).getpixel((4, 4)) == pytest.approx(expected, abs=2)


def test_a_phone_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (20, 10)).save(tmp_path / "phone.jpg", exif=exif)
    assert open_image(tmp_path / "phone.jpg").size == (10, 20)


def png_claiming(width, height):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
        + chunk(b"IDAT", b"")
    )


@pytest.mark.parametrize("side", [10_001, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    with pytest.raises(UserError, match="limit"):
        open_image(png_claiming(side, side))


def test_a_large_jpeg_is_decoded_at_a_fraction_of_its_size(tmp_path):
    Image.new("L", (8192, 6144), 99).save(tmp_path / "large.jpg")
    assert open_image(tmp_path / "large.jpg").size == (2048, 1536)


def test_a_truncated_image_is_named(tmp_path):
    Image.effect_noise((64, 64), 50).save(tmp_path / "cut.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:900])
    with pytest.raises(UserError, match=r"cut\.jpg: cannot be read as an image"):
        open_image(tmp_path / "cut.jpg")


def test_images_are_found_by_their_trailing_digits_in_any_folder(tmp_path):
    (tmp_path / "a b" / "c").mkdir(parents=True)
    for name in ("a b/c/COCO_train2014_000000000007.JPG", "a b/._COCO_train2014_000000000007.JPG", "9.png", "11.txt"):
        (tmp_path / name).write_text(name)
    folder = DataFolder(tmp_path)
    assert {i: path.name for i, path in folder.images({7, 9, 11}).items()} == {
        7: "COCO_train2014_000000000007.JPG",
        9: "9.png",
    }
    with pytest.raises(UserError, match=r"val\.json: no image found for 1 of 2 dialogues .*first: 11\).*--no-image"):
        folder.images_for({tmp_path / "val.json": [7, 11]})


def test_vgg_features_are_the_penultimate_layer_of_the_published_weights():
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    encoder = ImageEncoder(FeatureSettings(), torch.device("cpu"))
    image = Image.effect_mandelbrot((672, 448), (-2, -1, 1, 1), 30)
    features = encoder([image])

    weights = load_file(hf_hub_download("timm/vgg16.tv_in1k", "model.safetensors"))
    plain = transforms.Compose(
        [transforms.Resize(224), transforms.CenterCrop(224), transforms.ToTensor(), transforms.Normalize(*IMAGENET)]
    )
    with torch.no_grad():
        hidden = encoder.network.features(plain(image.convert("RGB"))[None])
        for layer in ("pre_logits.fc1", "pre_logits.fc2"):
            hidden = torch.conv2d(hidden, weights[f"{layer}.weight"], weights[f"{layer}.bias"]).relu()
    assert features.shape == (1, 4096)
    np.testing.assert_allclose(features[0], hidden.flatten() / hidden.norm(), atol=1e-5)


@pytest.mark.parametrize(("encoder", "size"), [("dinov2", 384), ("siglip", 768), ("vgg16-grid", 2048)])
def test_another_encoder_gives_unit_features_that_tell_images_apart(encoder, size):
    plain, pattern = Image.new("RGB", (80, 70), "red"), Image.effect_mandelbrot((80, 70), (-2, -1, 1, 1), 30)
    images = [plain, pattern, Image.new("RGB", (1, 500_000), "red")]
    features = ImageEncoder(FeatureSettings(encoder, image_size=64), torch.device("cpu"))(images)
    assert features.shape == (3, size)
    assert features[0] @ features[2] == pytest.approx(1, abs=1e-4)
    assert features[0] @ features[1] < 0.99


def adopt(tmp_path, ids, features):
    pq.write_table(pa.table({"image_id": ids, "features": features}), tmp_path / "features.parquet")
    adopt_precomputed(DataFolder(tmp_path), {tmp_path / "val.json": [1, 2]}, tmp_path)


def test_precomputed_features_follow_their_ids(tmp_path):
    adopt(tmp_path, ["2", "5", "1"], [[2, 2], [5, 5], [1, 1]])
    assert load_features(tmp_path, np.array([1, 2, 1]))[:].tolist() == [[1, 1], [2, 2], [1, 1]]


@pytest.mark.parametrize(
    ("ids", "features", "message"),
    [
        ([1, 2, 3], [[1.0, 1], [2.0], [3.0, 3]], r"row 1 \(image 2\): features has 1 numbers, but other rows have 2"),
        ([1, 2], [[1.0], [float("nan")]], r"row 1 \(image 2\): .*not a finite number"),
        ([1, 2], [[1.0], None], r"row 1 \(image 2\): features is empty"),
        ([1, 2, 2], [[1.0], [2.0], [3.0]], r"row 2 \(image 2\): an earlier row has other features"),
        ([1], [[1.0]], r"no features for 1 of the 2 dialogues in .*val\.json \(first: image 2\)"),
        ([1, 2], [[[1.0]], [[2.0]]], "lists of numbers"),
    ],
)
def test_faulty_precomputed_features_are_named(tmp_path, ids, features, message):
    with pytest.raises(UserError, match=rf"features\.parquet: .*{message}"):
        adopt(tmp_path, ids, features)


@pytest.mark.parametrize(
    "shape", [(3,), (5, 3), (3, 2, 2), (2, 2, 3)], ids=["vector", "regions", "map", "channels last"]
)
def test_hdf5_features_in_a_file_for_each_split_are_averaged_over_places(tmp_path, shape):
    for name, image_id in (("features_train.h5", 1), ("features_val.hdf5", 2)):
        channels = np.array([1, 2, 3]).reshape([3 if size == 3 else 1 for size in shape])
        with h5py.File(tmp_path / name, "w") as file:
            file["image_id"], file["features"] = [image_id], np.broadcast_to(image_id * channels, (1, *shape))
    (tmp_path / "._features_train.h5").write_text("from a Mac")
    adopt_precomputed(DataFolder(tmp_path), {tmp_path / "val.json": [1, 2]}, tmp_path)
    assert load_features(tmp_path, np.array([2, 1]))[:].tolist() == [[2, 4, 6], [1, 2, 3]]


def test_an_hdf5_file_of_another_kind_is_named(tmp_path):
    with h5py.File(tmp_path / "data_img.h5", "w") as file:
        file["images_train"] = [[1.0]]
    with pytest.raises(UserError, match=r"data_img\.h5: 'image_id' is missing. It has \['images_train'\]"):
        adopt_precomputed(DataFolder(tmp_path), {tmp_path / "val.json": [1]}, tmp_path)


def test_features_are_never_all_in_memory(tmp_path):
    with h5py.File(tmp_path / "features.h5", "w") as file:
        file["image_id"], file["features"] = range(8000), np.ones((8000, 1024), dtype=np.float32)
    tracemalloc.start()
    adopt_precomputed(DataFolder(tmp_path), {tmp_path / "val.json": list(range(8000))}, tmp_path)
    assert load_features(tmp_path, np.arange(8000))[np.array([7999])].sum() == 1024
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8000 * 1024


def test_a_truncated_shard_counts_as_missing(tmp_path):
    shards = Shards(tmp_path / "shards")
    shards.add(["one"], np.ones((1, 2)))
    (broken,) = shards.folder.iterdir()
    shards.add(["two", "three"], np.array([[2, 2], [3, 3]]))
    broken.write_bytes(broken.read_bytes()[:40])
    assert shards.stamps() == {"two", "three"}
    shards.gather({3: "three", 2: "two"}, tmp_path)
    assert load_features(tmp_path, np.array([2, 3]))[:].tolist() == [[2, 2], [3, 3]]
