"""`flipdial ui`: the workspace's MLflow and Prefect pages, on loopback."""

import os
import socket
import subprocess
import sys
import time
import webbrowser
from contextlib import suppress

from flipdial.errors import UserError
from tasks import environment, processes
from tasks.tracking import tracking_uri
from tasks.workspace import Workspace

HOST = "127.0.0.1"


def serve(workspace: Workspace, open_browser: bool) -> None:
    """Runs until it is interrupted."""
    if not workspace.prefect.is_dir() and not workspace.mlflow.is_dir():
        raise UserError(f"{workspace.path}: no run has used this workspace. Pass --workspace, or start a run first.")
    environment.prepare(workspace.prefect)
    workspace.mlflow.mkdir(exist_ok=True)
    ports = {"MLflow": _free_port(5000), "Prefect": _free_port(4200)}
    urls = {name: f"http://{HOST}:{port}" for name, port in ports.items()}
    os.environ.update(
        PREFECT_API_URL=f"{urls['Prefect']}/api",
        PREFECT_SERVER_CORS_ALLOWED_ORIGINS=urls["Prefect"],  # by default, any web page could call it
        PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT="false",
        PREFECT_UI_STATIC_DIRECTORY=str(workspace.prefect / "ui"),
        MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
    )
    commands = {
        "MLflow": [
            "mlflow",
            "server",
            "--backend-store-uri",
            tracking_uri(workspace),
            "--workers",
            "1",
            "--no-serve-artifacts",
        ],
        "Prefect": ["prefect", "server", "start", "--no-services"],
    }
    processes.exit_on_interrupt(lambda: None, lambda: None)
    log = workspace.path / "ui.log"
    with log.open("w") as output:
        servers = {
            name: subprocess.Popen(
                [sys.executable, "-P", "-m", *command, "--host", HOST, "--port", str(ports[name])],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=workspace.mlflow,
                start_new_session=True,
            )
            for name, command in commands.items()
        }
    print("Starting. Ctrl-C stops both.", file=sys.stderr)
    starting = list(servers)
    while not (stopped := [name for name, server in servers.items() if server.poll() is not None]):
        for name in list(starting):
            with suppress(OSError), socket.create_connection((HOST, ports[name]), timeout=1):
                starting.remove(name)
                print(f"{name}: {urls[name]}", flush=True)
                if open_browser:
                    webbrowser.open(urls[name])
        time.sleep(0.3)
    processes.end(processes.descendants())
    raise UserError(f"the {stopped[0]} server stopped. Its output is in {log}.")


def _free_port(preferred: int) -> int:
    with suppress(OSError), socket.create_server((HOST, preferred)):
        return preferred
    with socket.create_server((HOST, 0)) as spare:
        return int(spare.getsockname()[1])
