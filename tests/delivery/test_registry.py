"""A model in MLflow's registry, under MLflow's own tools."""

import base64
import io
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pandas as pd
import psutil
import pytest
from samples import SAVED
from test_saved_models import SCENE
from watching import flipdial

from flipdial import load
from tasks import processes
from tasks.registry import downloaded
from tasks.store import result_files
from tasks.tracking import Tracker, tracking_uri
from tasks.workspace import Workspace

QUESTIONS = ["what color is the background", "is there a star"]
HISTORY = [{"question": "is there a circle", "answer": "yes"}]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("runs"))
    tracker = Tracker(workspace, {}, pytest.fail)
    for name, key in (("a", "first"), ("transformer", "other"), ("a", "second"), ("a", "second")):
        with tracker.run(name, key) as run:
            run.log_model(result_files(SAVED / name))
    return workspace


@pytest.fixture(scope="module")
def photo():
    SCENE.draw().save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def expected(variant, photo):
    model = load(SAVED / variant)
    return [
        model.answer(photo, QUESTIONS[0]),
        model.answer(photo, QUESTIONS[1], "a star", [("is there a circle", "yes")]),
    ]


def test_each_training_is_one_version_that_pyfunc_loads(workspace, photo, monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri(workspace))
    monkeypatch.setattr(sys, "path", list(sys.path))  # to which MLflow adds the model's code
    versions = mlflow.MlflowClient().search_model_versions()
    assert sorted((each.name, int(each.version)) for each in versions) == [
        ("flipdial-a", 1),
        ("flipdial-a", 2),
        ("flipdial-transformer", 1),
    ]
    rows = [
        {"image": photo, "question": QUESTIONS[0], "history": []},
        {"image": photo, "question": QUESTIONS[1], "caption": "a star", "history": HISTORY},
    ]
    assert mlflow.pyfunc.load_model("models:/flipdial-a/2").predict(pd.DataFrame(rows)) == expected("a", photo)
    assert not list(workspace.path.rglob("*.pkl"))


def test_mlflow_serves_it_and_takes_no_path_for_an_image(workspace, photo, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    variables = {
        "MLFLOW_TRACKING_URI": tracking_uri(workspace),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    command = (
        f"mlflow models serve -m models:/flipdial-transformer/latest --env-manager local --host 127.0.0.1 --port {port}"
    )
    server = subprocess.Popen(command.split(), cwd=tmp_path, env=os.environ | variables)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client:
            for _ in range(360):
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0 or server.poll() is not None:
                        break
                time.sleep(0.5)
            image = base64.b64encode(photo).decode()
            rows = [
                {"image": image, "question": QUESTIONS[0], "history": []},
                {"image": image, "question": QUESTIONS[1], "caption": "a star", "history": HISTORY},
            ]
            answered = client.post("/invocations", json={"dataframe_records": rows})
            assert answered.json() == {"predictions": expected("transformer", photo)}
            (tmp_path / "private.png").write_bytes(photo)
            for path in (named := str(tmp_path / "private.png"), base64.b64encode(named.encode()).decode()):
                assert client.post("/invocations", json={"dataframe_records": [rows[0] | {"image": path}]}).is_error
    finally:
        processes.end([(parent := psutil.Process(server.pid)), *parent.children(recursive=True)])


@pytest.mark.parametrize(("uri", "name"), [("/1", "1"), ("/latest", "2"), ("@chosen", "1")])
def test_a_uri_names_a_version_or_an_alias(workspace, tmp_path, monkeypatch, uri, name):
    from mlflow import MlflowClient

    monkeypatch.chdir(tmp_path)
    MlflowClient(database := tracking_uri(workspace), database).set_registered_model_alias("flipdial-a", "chosen", "1")
    with downloaded(f"models:/flipdial-a{uri}", database) as folder:
        assert (folder.name, load(folder).card.variant) == (f"flipdial-a-{name}", "a")
    assert not list(tmp_path.iterdir())


def test_a_model_that_is_not_in_the_registry_is_named(workspace, tmp_path):
    ask = "ask", "models:/flipdial-b/1", "photo.jpg", "why"
    assert "flipdial-b" in flipdial(*ask, "--workspace", workspace.path, cwd=tmp_path, status=2).stderr
    assert "there is no registry" in flipdial(*ask, cwd=tmp_path, status=2).stderr
    assert not list(tmp_path.iterdir())
