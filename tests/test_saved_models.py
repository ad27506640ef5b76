"""Models that an earlier release saved must keep giving what they gave. Never make these fixtures again."""

import json
import pickle
import shutil

import numpy as np
import pytest
from samples import SAVED

import flipdial
from flipdial.data.features import load_features
from flipdial.data.scenes import Figure, Scene
from flipdial.errors import UserError
from flipdial.models.registry import VARIANTS

SCENE = Scene("white", [Figure("star", "red", "large", "top left"), Figure("circle", "blue", "small", "bottom right")])
ASKED = "what color is the background", ["yes", "the background is white", "the background is black", "it is red"]
SAID = "a picture with a red star", [("is there a circle", "yes")]


def behaviour(model):
    features = model.features([SCENE.draw()])[0]
    return {"scores": dict(model.rank(features, *ASKED, *SAID)), "answer": model.answer(features, ASKED[0], *SAID)}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_model_in_format_1_gives_the_scores_that_it_gave(variant):
    expected, found = (
        json.loads((SAVED / "expected.json").read_text())[variant],
        behaviour(flipdial.load(SAVED / variant)),
    )
    assert found == expected | {"scores": pytest.approx(expected["scores"], abs=0.02)}


def flip_a_byte(content):
    return content[:-9] + bytes([content[-9] ^ 1]) + content[-8:]


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("weights.safetensors", flip_a_byte, "damaged: weights.safetensors has changed"),
        ("vocabulary.parquet", lambda content: content[:50], "damaged: vocabulary.parquet has changed"),
        ("vectors.parquet", None, "damaged: vectors.parquet is missing"),
        ("model.json", lambda content: content[:50], "not valid JSON"),
        ("model.json", lambda content: b"[]", "damaged"),
        ("model.json", lambda content: content.replace(b'"latent": ', b'"latent": 1'), "damaged"),
        ("model.json", lambda content: content.replace(b'"variant": "a"', b'"variant": "os"'), "damaged"),
        ("model.json", lambda content: b'{"format": 99}', "format 99, but this release reads 1"),
    ],
)
def test_a_damaged_or_newer_model_is_refused(tmp_path, name, spoil, message):
    file = shutil.copytree(SAVED / "a", tmp_path / "a") / name
    file.write_bytes(spoil(file.read_bytes())) if spoil else file.unlink()
    with pytest.raises(UserError, match=message):
        flipdial.load(file.parent)


def test_a_pickle_in_a_model_or_a_stage_is_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    folder = shutil.copytree(SAVED / "a", tmp_path / "a")
    (folder / "weights.safetensors").write_bytes(pickle.dumps(Trap()))
    (folder / "model.json").write_text(json.dumps(json.loads((folder / "model.json").read_text()) | {"checksums": {}}))
    with pytest.raises(UserError, match="damaged"):
        flipdial.load(folder)
    np.save(tmp_path / "image_ids.npy", np.array([Trap()]))
    with pytest.raises(ValueError, match="allow_pickle"):
        load_features(tmp_path, np.array([1]))
    assert not (tmp_path / "ran").exists()
