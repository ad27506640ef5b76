"""A Prefect server for one run: on loopback, behind a password, and gone when the run's process is."""

import os
import secrets
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from filelock import FileLock

from flipdial.errors import UserError


def require_server() -> None:
    import httpx
    from prefect import get_client

    try:
        with get_client(sync_client=True, httpx_settings={"timeout": 4}) as client:
            client.api_version()
    except (httpx.HTTPError, RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0] or "no answer"
        raise UserError(
            f"cannot use the Prefect server that PREFECT_API_URL names: {cause}. "
            "Its password goes in PREFECT_API_AUTH_STRING."
        ) from None


@contextmanager
def prefect_server() -> Iterator[None]:
    """The server that PREFECT_API_URL names, or else one that starts meanwhile. Enter before Prefect is imported."""
    if os.environ.get("PREFECT_API_URL"):
        require_server()
        yield
        return
    password = f"flipdial:{secrets.token_hex(16)}"
    os.makedirs(os.environ["PREFECT_HOME"], exist_ok=True)
    environment = os.environ | {
        "PREFECT_SERVER_API_AUTH_STRING": password,
        "PREFECT_SERVER_UI_ENABLED": "false",
        "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",  # less is rounded to 0, and takes a whole CPU
    }
    # Requests queue on the socket until the server is ready for them.
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        open(f"{os.environ['PREFECT_HOME']}/server.log", "a") as log,
    ):
        server = subprocess.Popen(
            [sys.executable, "-P", __file__, str(listener.fileno())],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=[listener.fileno()],
            env=environment,
            start_new_session=True,  # Ctrl-C must leave it up long enough to record the cancellation
        )
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
    os.environ.update(PREFECT_API_URL=url, PREFECT_API_AUTH_STRING=password)
    for name in ("no_proxy", "NO_PROXY"):
        os.environ[name] = f"127.0.0.1,{os.environ.get(name, '')}"
    with server:
        yield


def _serve(listener: int) -> None:
    def exit_with_parent() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=exit_with_parent, daemon=True).start()

    import uvicorn
    from prefect.server.api.server import create_app

    config = uvicorn.Config(create_app(ephemeral=True, final=True), log_level="error")
    server = uvicorn.Server(config)
    # Two runs that start at once must not both create the database.
    (starting := FileLock(f"{os.environ['PREFECT_HOME']}/starting.lock", thread_local=False)).acquire()

    def release_once_started() -> None:
        while not server.started:
            time.sleep(0.1)
        starting.release()

    threading.Thread(target=release_once_started, daemon=True).start()
    server.run([socket.socket(fileno=listener)])


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
