"""Starting Ray on this machine, or joining a cluster and sending it the library's code."""

import logging
import os
import secrets
import shutil
import site
import socket
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from flipdial.errors import UserError
from tasks import environment, processes
from tasks.fingerprints import LIBRARY

REACH_SECONDS, JOIN_SECONDS = 5, 20
QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
HINT = "From outside it, use ray://HOST:10001, its token in RAY_AUTH_TOKEN, and its releases of Ray and Python."


def host_and_port(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if parts.scheme in ("", "ray") and parts.hostname:
            return parts.hostname, parts.port or (10001 if parts.scheme else 6379)
    except ValueError:
        pass
    raise UserError(
        f"--address {address}: expected ray://HOST:10001, or on one of the cluster's nodes HOST:6379 or auto."
    )


class Connection:
    """Made before Ray is started, which happens once, and only if a stage needs it."""

    def __init__(self, address: str | None) -> None:
        self.address = None if address == "local" else address
        self._home: Path | None = None
        self._opened = False
        self._not_rays = processes.descendants()

    @property
    def on_loopback(self) -> bool:
        return not self.address or (
            self.address != "auto" and host_and_port(self.address)[0] in ("127.0.0.1", "localhost")
        )

    def open(self) -> None:
        self._not_rays = processes.descendants()
        if self.address:
            self._join(self.address)
        else:
            import ray

            with self._own_home() as home:
                ray.init("local", include_dashboard=False, _temp_dir=str(home), **QUIET)
        self._opened = True

    def close(self) -> None:
        if not self._opened:  # a join that is still trying holds the lock that shutting down needs
            return
        import ray

        # Listed first: a worker that outlives its node is no longer a descendant.
        started = [process for process in processes.descendants() if process not in self._not_rays]
        ray.shutdown()
        processes.end(started)

    def remove_files(self) -> None:
        if self._home:
            shutil.rmtree(self._home, ignore_errors=True)

    def _join(self, address: str) -> None:
        if address != "auto":
            host, port = host_and_port(address)
            try:
                socket.create_connection((host, port), REACH_SECONDS).close()
            except OSError as error:
                raise UserError(f"cannot reach the Ray cluster at {address}: {error.strerror or error}") from None
            address = f"{'ray://' * address.startswith('ray://')}{f'[{host}]' if ':' in host else host}:{port}"
        import ray

        joined: Future[Any] = Future()
        # Credentials are not among these: Ray shows a job's variables to everyone who can see the cluster.
        job = {"py_modules": [str(LIBRARY)], "excludes": ["__pycache__"], "env_vars": environment.FOR_NODES}

        def join() -> None:
            try:
                joined.set_result(ray.init(address, runtime_env=job, **QUIET))
            except Exception as error:
                joined.set_exception(error)

        # In a thread that can be left behind, since Ray would keep trying for many minutes.
        threading.Thread(target=join, daemon=True).start()
        try:
            joined.result(JOIN_SECONDS)
        except TimeoutError:
            raise UserError(f"{address} did not answer as a Ray cluster within {JOIN_SECONDS} s. {HINT}") from None
        except Exception as error:
            raise UserError(f"cannot join the Ray cluster at {address}: {str(error).strip()} {HINT}") from None

    @contextmanager
    def _own_home(self) -> Iterator[Path]:
        """A head node asks the cloud providers' metadata addresses where it is, unless its home holds this file."""
        self._home = Path(tempfile.mkdtemp(prefix="flipdial-", dir="/tmp"))  # short, for the paths of Ray's sockets
        (self._home / "ray_bootstrap_config.yaml").write_text("{}\n")
        token = self._home / ".ray" / "auth_token"  # Ray would announce one that it made itself
        token.parent.mkdir(mode=0o700)
        token.touch(mode=0o600)
        token.write_text(secrets.token_hex(32))
        home = os.environ.get("HOME", str(Path.home()))
        # Workers keep the new home, and must still find the user's downloads and packages.
        os.environ.setdefault("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", f"{home}/.cache"), "huggingface")))
        os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
        os.environ["HOME"] = str(self._home)
        try:
            yield self._home
        finally:
            os.environ["HOME"] = home
