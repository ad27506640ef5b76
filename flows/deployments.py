"""`flipdial deploy`: the pipeline, and each stage alone, as deployments that start from Prefect's interface."""

import json
import os
import signal
from pathlib import Path
from typing import Literal

from prefect import flow, serve
from prefect.types.entrypoint import EntrypointType

from flipdial.storage import locate
from flows import commands
from flows.request import Request
from tasks.capacity import Device
from tasks.stage import KINDS, Kind

# Where runs work is for whoever serves the deployments to choose. It reaches each run's process in this variable.
PLACES = "FLIPDIAL_DEPLOYED_PLACES"


@flow(name="flipdial-run", persist_result=False)
def run(
    data: str | None = None,
    models: str | None = None,
    preset: Literal["quick", "small", "full", "paper"] | None = None,
    settings: list[str] | None = None,
    no_image: bool = False,
    no_caption: bool = False,
    ablate: bool = False,
    only: Kind | None = None,
    force: list[Kind] | None = None,
    workers: int = 1,
    device: Device = "auto",
    out: str | None = None,
) -> None:
    """Preprocess, train, evaluate and report, skipping whatever is cached.

    Args:
        data: A folder or s3:// URI of dialogues and images. Without it, scenes are drawn.
        models: The variants to train, with commas between. By default, all.
        preset: quick without data; else small, or full on a GPU.
        settings: One KEY=VALUE each, such as train.epochs=5.
        no_image: Train without images.
        no_caption: Train without captions.
        ablate: Also train each variant without the image, the caption, and both.
        only: Run this stage alone, on the earlier stages' cached results.
        force: Run these stages again, and what follows them.
        workers: Data-parallel workers for each model.
        device: What the workers reserve. By default, GPUs if the cluster has any.
        out: A folder or s3:// URI for the results.
    """
    workspace, store, address = json.loads(os.environ[PLACES])
    request = Request(
        locate(data) if data else None,
        Path(workspace),
        store and locate(store),
        locate(out) if out else None,
        settings or [],
        address,
        device,
        workers,
        only,
        tuple(force or ()),
    )
    commands.run(request, models or None, preset, None, ["image"] * no_image + ["caption"] * no_caption, ablate)


def deploy(workspace: Path, store: str | None, address: str | None, limit: int) -> None:
    """Runs until it is interrupted."""
    os.environ[PLACES] = json.dumps([str(workspace), store, address])
    deployments = [
        run.to_deployment(name, parameters={"only": only}, entrypoint_type=EntrypointType.MODULE_PATH)
        for name, only in {"pipeline": None, **{kind: kind for kind in KINDS}}.items()
    ]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell script starts it with Ctrl-C ignored
    serve(*deployments, limit=limit)  # type: ignore[arg-type]
