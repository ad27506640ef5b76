"""The command line, the Python API and the page, as users call them."""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx

from benchmarks import inputs
from benchmarks.measuring import Line, apart, median_seconds

COMMAND = str(Path(sys.executable).with_name("flipdial"))
VISDIAL_TRAIN, VISDIAL_VAL = 123_287, 2_064
QUESTION = "what color is the background"


def preprocessing(folder: Path) -> Iterator[Line]:
    """From the command's start to the start of training, with the peak of the process that does the text stages."""
    for share in (10, 1):
        data = inputs.write_dialogues(
            folder / str(share), VISDIAL_TRAIN // share, VISDIAL_VAL // share, train_options=True
        )
        arguments = ("run", "--data", ".", "--models", "a", "--no-image")
        with _running(data, *arguments, until="train a +started") as (process, said):
            peak = _peak_so_far(process)
        yield f"{VISDIAL_TRAIN // share:,} dialogues", f"{max(said.values()):.0f} s", peak
        for line, seconds in said.items():
            if done := re.match(r"  (\w+(?: \w+)?) +done in (\d+ s)", line):
                yield f"  {done[1]}", f"{done[2]}, ending at {seconds:.0f} s", 0


def commands(folder: Path) -> Iterator[Line]:
    tiny = ["--set", "scenes.train=40", "--set", "scenes.val=2", "--set", "train.max_steps=1"]
    yield _timed("--help", folder, "--help", times=5)
    yield _timed("run of 5 variants, one step each on 40 scenes", folder, "run", *tiny)
    yield _timed("the same, cached", folder, "run", *tiny, times=3)
    yield _timed("scenes, 2,150", folder, "scenes", "--to", "scenes")

    # Trained, since a model that knows nothing never ends a sentence.
    _timed("", folder, "run", "--models", "transformer", "--set", "scenes.train=400", "--set", "scenes.val=2")
    model, (photo,) = folder / "runs" / "latest" / "models" / "transformer", inputs.write_photos(folder, 1)
    yield _timed("ask", folder, "ask", model, photo, QUESTION)
    yield _timed("imagine", folder, "imagine", model, photo)
    yield _timed(
        "rank, 1,500 rounds", folder, "rank", model, "--data", "scenes", "--split", "val", "--output", "ranks.json"
    )
    yield _timed("score, 1,500 rounds", folder, "score", "ranks.json", "--data", "scenes")
    calls, peak = apart(_call_the_api, model, photo)
    yield from ((f"Python: {what}", f"{1000 * seconds:.0f} ms", peak) for what, seconds in calls.items())
    yield from _visit_the_page(folder, model, photo)


def _call_the_api(folder: Path, photo: Path) -> dict[str, float]:
    from flipdial.api import Dialogue, Model  # not at the top: a command starts out with the peak of whoever started it

    model = Model(folder)
    features = model.features([photo])[0]
    return {
        "answer, from a photo": median_seconds(lambda: model.answer(photo, QUESTION), 9),
        "answer, from features": median_seconds(lambda: model.answer(features, QUESTION), 9),
        "answer_batch of 1,000": median_seconds(
            lambda: model.answer_batch([Dialogue(features)] * 1000, [QUESTION] * 1000), 3
        ),
        "imagine": median_seconds(lambda: model.imagine(features), 3),
    }


def _visit_the_page(folder: Path, model: Path, photo: Path) -> Iterator[Line]:
    with (
        _running(folder, "serve", model, "--port", 0, until="Serving") as (process, said),
        httpx.Client(
            base_url=f"{re.findall(r'http://[^ ]+', [*said][-1])[0]}/gradio_api", trust_env=False, timeout=60
        ) as client,
    ):
        (path,) = client.post("/upload", files={"files": (photo.name, photo.read_bytes())}).json()
        upload, history = {"path": path, "meta": {"_type": "gradio.FileData"}}, [{"question": QUESTION, "answer": "no"}]
        calls: dict[str, tuple[str, list[Any]]] = {
            "first answer of a dialogue": ("answer", [upload, QUESTION, "", [], 0]),
            "thirtieth answer": ("answer", [upload, QUESTION, "", 29 * history, 0]),
            "a turn of the game": ("guess", [history]),
        }
        for what, (name, data) in calls.items():
            request = client.build_request("POST", f"/run/{name}", json={"data": data})
            seconds = median_seconds(lambda: client.send(request).raise_for_status(), 9)  # noqa: B023 (called at once)
            yield f"page: {what}", f"{1000 * seconds:.0f} ms", _peak_so_far(process)


def _timed(what: str, folder: Path, *arguments: Any, times: int = 1) -> Line:
    """The least of that many times. The peak is that of the largest single process."""
    seconds = []
    for _ in range(times):
        started = time.perf_counter()
        process = _start(folder, arguments)
        assert process.stdout
        said, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
        seconds.append(time.perf_counter() - started)
        if status:
            raise SystemExit(said)
    return what, f"{min(seconds):.2f} s", 1024 * usage.ru_maxrss


@contextmanager
def _running(folder: Path, *arguments: Any, until: str) -> Iterator[tuple["subprocess.Popen[str]", dict[str, float]]]:
    """The command once it has printed that, and its lines with the seconds at which they came. It is then ended."""
    started, said = time.perf_counter(), {}
    with _start(folder, arguments) as process:
        try:
            assert process.stdout
            for line in process.stdout:
                said[line] = time.perf_counter() - started
                if re.search(until, line):
                    break
            else:
                raise SystemExit("".join(said))
            yield process, said
        finally:
            process.send_signal(signal.SIGTERM)
            process.communicate()


def _start(folder: Path, arguments: tuple[Any, ...]) -> "subprocess.Popen[str]":
    # Whatever servers and folders the user has set up are no place for a benchmark's runs.
    theirs = ("FLIPDIAL_", "MLFLOW_", "PREFECT_", "RAY_ADDRESS")
    variables = {name: value for name, value in os.environ.items() if not name.startswith(theirs)}
    command = [COMMAND, *map(str, arguments)]
    return subprocess.Popen(
        command, cwd=folder, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def _peak_so_far(process: "subprocess.Popen[str]") -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0])
