"""The real command on real PostgreSQL, S3, Prefect and MLflow, and Ray nodes that cannot see the driver's files."""

import json
import os
import re
import signal
import socket
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import suppress
from uuid import uuid4

import httpx
import pytest
from local_stack import NODES, Stack, postgres_folder
from samples import TINY, setting_flags
from watching import Watched, addresses_of, flipdial, is_loopback, results, stages

from flipdial.data.scenes import write_scenes
from flipdial.errors import UserError
from flipdial.storage import copy_folder, listing, locate
from tasks import locks
from tasks.locks import Busy, locked
from tasks.store import Store, is_finished
from tasks.workspace import Workspace

DATA, EPOCHS = "s3://flipdial/my data", 12
SETTINGS = [*TINY, f"a.epochs={EPOCHS}", "a.batch_size=5", "a.image_size=32", "train.checkpoint_seconds=0"]
RUN = ["run", "--data", DATA, "--preset", "quick", "--models", "a", "--workers", 2, *setting_flags(SETTINGS)]
STAGES = {"tokenize train", "tokenize val", "vocab", "word2vec", "candidates", "summary", "features vgg16 32px"}
STAGES |= {"train a", "evaluate a", "evaluate baselines", "report"}


@pytest.fixture(scope="module", autouse=True)
def stack(tmp_path_factory):
    from huggingface_hub import hf_hub_download

    hf_hub_download("timm/vgg16.tv_in1k", "model.safetensors")
    stack = Stack(tmp_path_factory.mktemp("stack") / "running.json")
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("HF_HUB_OFFLINE", "1")
            stack.start()
            for name, value in stack.variables.items():
                patch.setenv(name, value)
            write_scenes(stack.driver / "data", train=70, val=125, seed=0)
            copy_folder(stack.driver / "data", locate(DATA))
            yield stack
    finally:
        stack.stop()
    assert not stack.processes()


@pytest.fixture
def cwd(stack):
    return new_folder(stack)


def new_folder(stack):
    (folder := stack.driver / uuid4().hex).mkdir()
    return folder


@pytest.fixture(scope="module")
def first_runs(stack):
    """Two drivers that run the same command at once, on one store."""
    runs = [Watched(*RUN, "--out", f"s3://flipdial/out/{name}", cwd=new_folder(stack)) for name in ("one", "two")]
    # Meanwhile, note the addresses that the other driver and the stack use too.
    runs[0].watch(lambda: runs[1].addresses.update(addresses_of(runs[1].alive() + stack.processes())), every=3)
    for run in runs:
        run.watch().assert_private_and_gone(status=0)
    return runs


def out(name):
    return locate(f"s3://flipdial/out/{name}")


def assert_as_if_undisturbed(name):
    weights = [(out(each) / "models" / "a" / "weights.safetensors").read_bytes() for each in (name, "one")]
    assert weights[0] == weights[1]
    assert [row["metrics"] for row in results(out(name))] == [row["metrics"] for row in results(out("one"))]


def assert_tracked_whole(run_id):
    from mlflow import MlflowClient

    client = MlflowClient(os.environ["MLFLOW_TRACKING_URI"])
    run = client.get_run(run_id)
    assert (run.info.status, run.data.params["train.epochs"]) == ("FINISHED", str(EPOCHS))
    assert sorted(metric.step for metric in client.get_metric_history(run_id, "dev/loss")) == [*range(1, EPOCHS + 1)]
    assert run.data.metrics["val/lw/mrr"] == results(out("one"))[0]["metrics"]["mrr"]
    assert "model/weights.safetensors" in [file.path for file in client.list_artifacts(run_id, "model")]


def sql(stack, database, query):
    command = [postgres_folder() / "psql", "--tuples-only", "--no-align", "--command", query, stack.database(database)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


def in_store(pattern, store="s3://flipdial/stages"):
    return {name: found["LastModified"] for name, found in listing(locate(store)).items() if re.search(pattern, name)}


def last_checkpoint(store="s3://flipdial/stages"):
    return max((int(name[-21:-12]) for name in in_store(r"step-\d+\.safetensors$", store)), default=0)


def test_the_pipeline_runs_from_s3_to_s3_with_its_runs_and_models_in_the_servers(stack, first_runs):
    rows = results(out("one"))
    assert [row["count"] for row in rows] == [1250] * 7
    assert "data:image/jpeg" in (out("one") / "report.html").read_text()
    assert_tracked_whole(rows[0]["run_id"])
    assert in_store("weights.safetensors$", "s3://flipdial/mlflow")
    assert sql(stack, "mlflow", "select run_uuid from runs where name = 'a'") == [rows[0]["run_id"]]
    assert sql(stack, "prefect", "select state_type from flow_run") == ["COMPLETED"] * 2
    assert sql(stack, "prefect", "select distinct state_type from task_run") == ["COMPLETED"]


def test_two_runs_on_one_store_do_each_stage_once_and_agree(first_runs):
    logs = [run.log.read_text() for run in first_runs]
    assert sorted(stage for log in logs for stage in stages(log, "done")) == sorted(STAGES)
    assert any("train a" in stages(log, "waiting for another run") for log in logs)
    assert_as_if_undisturbed("two")


@pytest.mark.parametrize("stage", ["features vgg16 32px", "train a", "evaluate a"])
def test_each_worker_reserves_a_gpu_of_its_own(first_runs, stage):
    log = "".join(run.log.read_text() for run in first_runs)
    one, other = re.search(rf"{stage} +on (node \w+ GPU \d), (node \w+ GPU \d)$", log, re.MULTILINE).groups()
    assert one != other


def test_the_nodes_have_neither_the_drivers_files_nor_the_code(stack, first_runs):
    import flipdial

    for name in ("ray-head", *NODES):
        root = f"/proc/{stack.processes(name)[0].pid}/root"
        assert os.listdir(f"{root}{stack.driver}") == os.listdir(f"{root}{flipdial.__path__[0]}") == []


def test_the_stack_is_on_loopback_and_every_server_asks_for_a_password(stack):
    assert all(map(is_loopback, addresses_of(stack.processes())))
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for url in (
        "{AWS_ENDPOINT_URL}/flipdial/.ready",
        "{PREFECT_API_URL}/admin/version",
        "{MLFLOW_TRACKING_URI}/api/2.0/mlflow/experiments/search?max_results=1",
    ):
        with pytest.raises(urllib.error.HTTPError, match=r"40[13]"):
            direct.open(url.format(**stack.variables))


def test_a_model_in_s3_can_be_asked(stack, first_runs, cwd):
    photo = next((stack.driver / "data" / "val").iterdir())
    done = flipdial("ask", out("one") / "models" / "a", photo, "is there a star", "--json", cwd=cwd)
    assert json.loads(done.stdout)["dialog"][0]["answer"] in ("yes", "no")


def test_the_pipeline_runs_as_a_deployment_from_outside_the_cluster(stack, first_runs, cwd):
    served = Watched("deploy", "--address", f"ray://127.0.0.1:{stack.ports['ray-client']}", cwd=cwd)
    login = tuple(os.environ["PREFECT_API_AUTH_STRING"].split(":"))
    with httpx.Client(base_url=os.environ["PREFECT_API_URL"], auth=login, timeout=60, trust_env=False) as api:

        def deployments():
            return {each["name"]: each["id"] for each in api.post("/deployments/filter").json()}

        def start(name, **parameters):
            parameters |= {"data": DATA, "preset": "quick", "models": "a", "workers": 2, "settings": SETTINGS}
            run = api.post(f"/deployments/{deployments()[name]}/create_flow_run", json={"parameters": parameters})
            url = f"/flow_runs/{run.raise_for_status().json()['id']}"
            served.watch(until=lambda: api.get(url).json()["state_type"] in ("COMPLETED", "FAILED", "CRASHED"))
            assert api.get(url).json()["state_type"] == "COMPLETED", served.log.read_text()

        try:
            served.watch(until=lambda: len(deployments()) == 11)
            start("pipeline", force=["train"], out=str(out("deployed")))
            assert stages(served.log.read_text(), "done") == {"train a", "evaluate a", "report"}
            before = len(served.log.read_text())
            start("report", force=["report"])
            assert stages(served.log.read_text()[before:], "done") == {"report"}
        finally:
            served.interrupt()
    assert served.alive() == []
    assert_as_if_undisturbed("deployed")
    assert results(out("deployed"))[0]["run_id"] != results(out("one"))[0]["run_id"]
    assert_tracked_whole(results(out("deployed"))[0]["run_id"])


def test_after_the_driver_is_killed_in_any_stage_the_same_command_carries_on(stack, first_runs, cwd):
    store = "s3://flipdial/killed"
    command, kept = [*RUN, "--store", store, "--out", out("killed")], {}
    trainings = sql(stack, "mlflow", "select run_uuid from runs where name = 'a'")
    for reached in (
        lambda: in_store("^shards/.*parquet", store),
        lambda: last_checkpoint(store) > 20,
        lambda: in_store("part-.*json", store),
    ):
        run = Watched(*command, cwd=cwd).watch(until=reached, every=0.1)
        run.process.kill()
        assert run.process.wait() == -signal.SIGKILL, run.log.read_text()
        kept |= in_store("^shards/.*parquet", store)
    assert stages(run.log.read_text(), "resumed from step") == {"train a"}

    assert stages(flipdial(*command, cwd=cwd).stderr, "resumed with") == {"evaluate a"}
    assert kept.items() <= in_store("^shards/", store).items()
    assert_as_if_undisturbed("killed")
    (run_id,) = set(sql(stack, "mlflow", "select run_uuid from runs where name = 'a'")) - set(trainings)
    assert results(out("killed"))[0]["run_id"] == run_id
    assert_tracked_whole(run_id)


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["--address", "127.0.0.1:{closed}"], {}, "cannot reach the Ray cluster at 127.0.0.1"),
        (["--address", "127.0.0.1:{silent}"], {}, "did not answer as a Ray cluster"),
        ([], {"RAY_AUTH_TOKEN": "wrong"}, "cannot join the Ray cluster"),
        (["--workers", "3"], {}, "needs 3 GPUs, but Ray can have at most 2"),
        (["--store", "here"], {}, "cannot see"),
        ([], {"AWS_SECRET_ACCESS_KEY": "wrong"}, f"{DATA}: "),
        ([], {"AWS_ENDPOINT_URL": "http://127.0.0.1:{closed}"}, "Could not connect"),
        (
            ["--only", "tokenize", "--force", "tokenize", "--set", "split.seed=1"],
            {"MLFLOW_TRACKING_PASSWORD": "wrong"},
            "cannot use the MLflow server",
        ),
        ([], {"PREFECT_API_AUTH_STRING": "flipdial:wrong"}, "cannot use the Prefect server"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(cwd, arguments, variables, message):
    with socket.create_server(("127.0.0.1", 0)) as silent, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        ports = {"silent": silent.getsockname()[1], "closed": closed.getsockname()[1]}
        command = "run", "--data", DATA, "--preset", "quick", "--models", "a", "--set", "a.image_size=33"
        said = flipdial(
            *command,
            *(argument.format(**ports) for argument in arguments),
            variables={name: value.format(**ports) for name, value in variables.items()},
            cwd=cwd,
            status=2,
        ).stderr
    assert message in said.partition("error: ")[2]


def test_a_truncated_object_does_not_count_and_a_stale_copy_is_fetched_again(tmp_path):
    here, there = (Store(locate("s3://flipdial/small"), tmp_path / name) for name in ("here", "there"))
    folder = here.root / "vocab" / "key"
    for content in ("first", "again"):
        with there.writing(folder) as written:
            (written / "result").write_text(content)
        assert (here.local(folder) / "result").read_text() == content
    (folder / "result").write_text("aga")
    assert not is_finished(folder)


def test_a_stalled_run_loses_its_lock_and_cannot_overwrite_the_others_result(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1)
    monkeypatch.setattr(locks.Lease, "_keep", lambda lease: None)
    stalled, other = (Store(locate("s3://flipdial/small"), tmp_path / name) for name in ("stalled", "other"))
    folder = stalled.root / "train" / "key"
    with (
        pytest.raises(UserError, match="took this stage over"),
        locked(folder) as confirm,
        stalled.writing(folder, confirm) as late,
    ):
        (late / "result").write_text("late")
        with locked(folder) as confirm_other, other.writing(folder, confirm_other) as written:
            (written / "result").write_text("whole")
    assert is_finished(folder) and (folder / "result").read_text() == "whole"


def test_a_live_run_keeps_its_lock_for_longer_than_a_lease(monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 3)
    with locked(folder := locate("s3://flipdial/small/train/held")):
        time.sleep(5)
        with pytest.raises(Busy), locked(folder, on_wait=None):
            pass
    with locked(folder, on_wait=None) as confirm:
        confirm()


def test_clean_keeps_what_another_machines_run_uses(tmp_path, monkeypatch):
    workspace = Workspace(tmp_path, locate("s3://flipdial/cleaned"))
    theirs, in_s3, unused = (workspace.store.root / "vocab" / (digit * 16) for digit in "123")
    for folder in (theirs, in_s3, unused):
        with workspace.store.writing(folder) as written:
            (written / "result").write_text("whole")
    workspace.claim(locate(DATA), [in_s3], only=True)
    workspace.claim(tmp_path / "deleted", [unused], only=True)
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "another")
        workspace.claim(tmp_path / "on another machine", [theirs], only=True)
    workspace.clean(dry_run=False)
    assert list(map(is_finished, (theirs, in_s3, unused))) == [True, True, False]


def test_a_run_outlives_a_worker_a_node_and_the_tracking_server(stack, first_runs, cwd):
    """Last, since it leaves the stack with one node."""
    trainings = sql(stack, "mlflow", "select run_uuid from runs where name = 'a'")
    run = Watched(*RUN, "--force", "train", "--out", out("shaken"), cwd=cwd)
    run.watch(until=lambda: last_checkpoint() > 20, every=0.1)
    for process in stack.processes("ray-1"):
        with suppress(Exception):
            if "RayTrainWorker" in " ".join(process.cmdline()):
                process.kill()
    first_loss = last_checkpoint()
    run.watch(until=lambda: last_checkpoint() > first_loss + 20, every=0.1)
    stack.stop(["ray-2", "mlflow"])
    run.watch().assert_private_and_gone(status=0)
    log = run.log.read_text()
    assert log.count("lost a worker") == log.count("resumed from step") == 2, log
    assert "room for 1 of 2 workers" in log and "MLflow failed" in log
    assert_as_if_undisturbed("shaken")

    stack.start(["mlflow"])
    assert stages(flipdial(*RUN, cwd=cwd).stderr, "cached") == STAGES
    (run_id,) = set(sql(stack, "mlflow", "select run_uuid from runs where name = 'a'")) - set(trainings)
    assert_tracked_whole(run_id)
