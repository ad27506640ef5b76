"""The real command, with real Prefect, Ray and MLflow, on tiny data."""

import json
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import urllib.request
from contextlib import closing

import numpy as np
import psutil
import pytest
from PIL import Image
from samples import TINY, setting_flags
from watching import Watched, addresses_of, flipdial, results, stages

from flipdial import load
from flipdial.data.features import load_features

SCENES = ["run", "--models", "a,bar8", *setting_flags([*TINY, "scenes.train=24", "scenes.val=4"])]


def query(database, sql):
    with closing(sqlite3.connect(database)) as connection:
        return connection.execute(sql).fetchall()


@pytest.fixture(scope="module")
def default_run(tmp_path_factory):
    from huggingface_hub import hf_hub_download

    hf_hub_download("timm/vgg16.tv_in1k", "model.safetensors")  # the one outside contact that a run may make
    cwd = tmp_path_factory.mktemp("a folder")
    (cwd / "tasks.py").write_text("raise SystemExit('a file of the user was imported')")
    return cwd, Watched(*SCENES, cwd=cwd).watch()


def test_a_run_stays_on_loopback_and_leaves_only_its_workspace(default_run):
    cwd, run = default_run
    run.assert_private_and_gone(status=0)
    assert sorted(path.name for path in cwd.iterdir()) == ["runs", "tasks.py"]


def test_a_run_leaves_results_models_and_a_report(default_run):
    cwd, run = default_run
    out, rows = cwd / "runs" / "latest", results(cwd / "runs" / "latest")
    assert [row["model"] for row in rows].count("a") == 4
    assert [row["model"] for row in rows].count("bar8") == 5
    assert all(
        {"model", "protocol", "split", "count", "metrics", "intervals", "seed", "run_id"} <= set(r) for r in rows
    )
    assert (out / "models" / "bar8" / "weights.safetensors").is_file()
    assert "data:image/jpeg" in (out / "report.html").read_text()
    assert "Preset quick" in run.log.read_text() and "baseline-question-type" in run.log.read_text()


def test_mlflow_and_prefect_hold_the_run(default_run):
    from mlflow import MlflowClient

    workspace = default_run[0] / "runs"
    client, row = MlflowClient(f"sqlite:///{workspace}/mlflow/mlflow.db"), results(workspace / "latest")[0]
    tracked = client.get_run(row["run_id"])
    assert (tracked.info.status, tracked.data.params["train.epochs"]) == ("FINISHED", "2")
    assert tracked.data.metrics["val/lw/mrr"] == row["metrics"]["mrr"]
    assert [metric.step for metric in client.get_metric_history(row["run_id"], "train/kl")] == [1, 2]
    assert "model/weights.safetensors" in [file.path for file in client.list_artifacts(row["run_id"], "model")]
    assert list((workspace / "mlflow").rglob("report.html"))

    prefect = workspace / "prefect" / "prefect.db"
    assert query(prefect, "select state_type, count(*) from task_run group by 1") == [("COMPLETED", 14)]
    assert "baseline-constant" in query(prefect, "select data from artifact")[0][0]


def test_a_cached_run_loads_nothing_heavy_and_restores_its_folder(default_run, tmp_path):
    cwd, _ = default_run
    code = "import sys; from flows.cli import cli; cli(standalone_mode=False); print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-P", "-c", code, *SCENES, "--out", tmp_path], cwd=cwd, capture_output=True, text=True
    )
    assert len(stages(done.stderr, "cached")) == 14
    assert not {"prefect", "ray", "mlflow", "numpy"} & set(done.stdout.split()) or shutil.which("nvidia-smi")
    assert results(tmp_path) == results(next((cwd / "runs").glob("scenes-quick-*")))


def test_a_dry_run_writes_nothing(tmp_path):
    done = flipdial("run", "--dry-run", "--ablate", "--models", "b", cwd=tmp_path)
    assert {"train b", "train b-nocondition", "report"} <= stages(done.stderr, "would run")
    assert not list(tmp_path.iterdir())


def test_saved_models_evaluate_and_rank_as_in_their_run(default_run, tmp_path):
    ran = next((default_run[0] / "runs").glob("scenes-quick-*"))
    model = shutil.copytree(ran / "models" / "a", tmp_path / "a")
    flipdial("scenes", "--to", "data", "--train", 24, "--val", 4, cwd=tmp_path)
    flipdial("evaluate", model, "--data", "data", "--out", "out", cwd=tmp_path)
    expected = [row for row in results(ran) if row["model"] != "bar8"]
    for again, before in zip(results(tmp_path / "out"), expected, strict=True):
        assert again["metrics"] == pytest.approx(before["metrics"], rel=1e-3, abs=1e-4)
    assert "Sampled answers" in (tmp_path / "out" / "report.html").read_text()

    flipdial("rank", model, "--data", "data", "--split", "val", "--output", "ranks.json", cwd=tmp_path)
    scored = json.loads(flipdial("score", "ranks.json", "--data", "data", "--json", cwd=tmp_path).stdout)
    assert scored["metrics"]["r1"] == pytest.approx(expected[0]["metrics"]["r1"], abs=0.03)  # but for broken ties


def test_the_api_prepares_a_photo_as_the_features_stage_did(default_run):
    stored = default_run[0] / "runs" / "stages"
    model = load(next(stored.parent.glob("scenes-quick-*")) / "models" / "a")
    (photo,), (features,) = stored.glob("scenes/*/val/*25.png"), stored.glob("features/*/features.npy")
    extracted = load_features(features.parent, np.array([25]))[:][0]
    scores = [
        dict(model.rank(image, "is there a star", ["yes", "no"])) for image in (extracted, photo, Image.open(photo))
    ]
    assert scores[1] == scores[2] == pytest.approx(scores[0], abs=1e-3)


def test_an_unreadable_image_fails_the_flow_and_finished_stages_stay_cached(tmp_path):
    flipdial("scenes", "--to", "data", "--train", 3, "--val", 1, cwd=tmp_path)
    (tmp_path / "data" / "val" / "scene_000000000004.png").write_text("not a picture")
    command = ["run", "--data", "data", "--preset", "quick", "--models", "a"]
    failed = flipdial(*command, cwd=tmp_path, status=2).stderr
    assert re.search(r"^error: .*scene_000000000004\.png: cannot be read", failed, re.MULTILINE)
    assert "train a" not in failed
    assert query(tmp_path / "runs" / "prefect" / "prefect.db", "select state_type from flow_run") == [("FAILED",)]
    cached = stages(flipdial(*command, "--dry-run", cwd=tmp_path).stderr, "cached")
    assert cached == {"tokenize train", "tokenize val", "vocab", "word2vec", "candidates", "summary"}


@pytest.mark.skipif(os.cpu_count() < 2, reason="two workers need two CPUs")
def test_ctrl_c_leaves_no_process_and_two_workers_resume_in_the_same_mlflow_run(data, tmp_path):
    (cwd := tmp_path / "cwd").mkdir()
    command = ["run", "--data", data, "--models", "a", "--workers", 2, *setting_flags([*TINY, "a.epochs=60"])]
    first = Watched(*command, cwd=cwd)
    first.watch(until=lambda: len(list(cwd.glob("runs/stages/train/*/.scratch/checkpoints/*.safetensors"))) > 1)
    first.interrupt()
    first.assert_private_and_gone(status=130)
    mlflow = cwd / "runs" / "mlflow" / "mlflow.db"
    assert query(mlflow, "select status from runs where name = 'a'") == [("KILLED",)]
    assert query(cwd / "runs" / "prefect" / "prefect.db", "select state_type from flow_run") == [("CANCELLED",)]

    second = flipdial(*command, cwd=cwd).stderr
    assert stages(second, "resumed from step") == {"train a"}
    assert query(mlflow, "select status from runs where name = 'a'") == [("FINISHED",)]
    assert query(mlflow, "select step from metrics where key = 'dev/loss' order by 1") == [(n,) for n in range(1, 61)]


def test_two_runs_can_start_at_once_in_a_new_workspace(data, tmp_path):
    (cwd := tmp_path / "cwd").mkdir()
    runs = [Watched("run", "--data", data, "--only", "tokenize", cwd=cwd) for _ in range(2)]
    runs[0].watch(lambda: runs[1].addresses.update(addresses_of(runs[1].alive())))
    for run in runs:
        run.watch().assert_private_and_gone(status=0)
    done = [stage for run in runs for stage in stages(run.log.read_text(), "done")]
    assert sorted(done) == ["tokenize train", "tokenize val"]


def test_a_signal_that_lands_on_another_thread_ends_the_run(tmp_path):
    (cwd := tmp_path / "cwd").mkdir()
    run = Watched("run", "--only", "scenes", "--set", "scenes.train=1000000", cwd=cwd)
    try:
        run.watch(until=lambda: len(list(cwd.rglob("*.png"))) > 500, every=0.2)
        drawing = max(psutil.Process(run.process.pid).threads()[1:], key=lambda thread: thread.user_time)
        os.kill(drawing.id, signal.SIGTERM)
        run.process.wait(30)
    finally:
        if run.process.poll() is None:
            run.interrupt()
    run.assert_private_and_gone(status=143)


def test_ui_serves_both_interfaces_on_loopback(default_run):
    ui = Watched("ui", cwd=default_run[0])
    try:
        ui.watch(until=lambda: ui.log.read_text().count("http://") == 2)
        urls = dict(re.findall(r"(\w+): (http://127\.0\.0\.1:\d+)", ui.log.read_text()))
        local = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert b"flipdial" in local.open(f"{urls['MLflow']}/api/2.0/mlflow/experiments/search?max_results=9").read()
        assert b"flipdial" in local.open(f"{urls['Prefect']}/api/flows/name/flipdial").read()
        ui.addresses |= {c.laddr.ip for process in ui.alive() for c in process.net_connections()}
    finally:
        ui.interrupt()
    ui.assert_private_and_gone(status=130)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--data", "nowhere"], "nowhere: no such folder"),
        (["run", "--data", "."], "there is no train.jsonl or visdial_1.0_train.json"),
        (["run", "--models", "bar9"], "Did you mean 'bar8'"),
        (["run", "--only", "train"], "Run --only scenes first"),
        (["run", "--workers", "9"], "Raise train.batch_size above 18"),
        (["run", "--workspace", "s3://bucket/runs"], "must be a local folder"),
        (["run", "--store", "gs://bucket"], "expected a local path or s3://BUCKET/FOLDER"),
        (["deploy"], "Set PREFECT_API_URL"),
        (["evaluate", ".", "--data", "."], "not a saved model"),
    ],
)
def test_a_mistake_exits_2_with_one_message(tmp_path, arguments, message):
    (line,) = flipdial(*arguments, cwd=tmp_path, status=2).stderr.splitlines()
    assert line.startswith("error: ") and message in line
