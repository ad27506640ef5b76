"""The team stack without containers, on loopback: PostgreSQL, S3, Prefect, MLflow, and Ray with two worker nodes.

    python infra/local_stack.py install          SeaweedFS and Compose from conda-forge, PostgreSQL from Debian
    python infra/local_stack.py start [NAME...]  prints the variables that point FlipDial at the stack
    python infra/local_stack.py stop [NAME...]   without names, also deletes the stack's data

Each Ray node sees empty folders in place of the project's code and of the stack's `driver` folder, as another
machine would. That takes a mount namespace, so Linux. The worker nodes declare one CPU and one logical GPU each.
"""

import argparse
import json
import os
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil

from tasks import environment, processes

PROJECT = Path(__file__).resolve().parents[1]
TOOLS = PROJECT / ".stack" / "tools"
HOST, BUCKET, USER = "127.0.0.1", "flipdial", "flipdial"
NODES = ("ray-1", "ray-2")
# Each group starts once the one before it answers. Two Ray nodes that start at once take the same socket.
ORDER = (("postgres", "s3", "ray-head"), ("prefect", "mlflow", "ray-1"), ("ray-2",))
SERVICES = [name for group in ORDER for name in group]
SEAWEED_PORTS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
PORTS = ("postgres", "prefect", "mlflow", "ray-head", "ray-client", *SEAWEED_PORTS)
MARK = "FLIPDIAL_STACK"
START_SECONDS = 300
# The `ray` command. As it comes, it either refuses a second node or swaps 127.0.0.1 for the machine's own address.
RAY_ON_LOOPBACK = f"""
from ray._private import ray_constants, services
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER = True
services.get_node_ip_address = lambda address=None: "{HOST}"
main()
"""


def postgres_folder() -> Path | None:
    return max((file.parent for file in Path("/usr/lib/postgresql").glob("*/bin/initdb")), default=None)


def install() -> None:
    if not postgres_folder():
        as_root = ["sudo"] * (os.geteuid() != 0)
        subprocess.run([*as_root, "apt-get", "update"], check=True)
        subprocess.run([*as_root, "apt-get", "install", "--yes", "postgresql"], check=True)
    if not (TOOLS / "bin" / "weed").exists():
        if not shutil.which("micromamba"):
            sys.exit("error: SeaweedFS is installed with micromamba, which is not on the PATH")
        packages = "--override-channels", "--channel", "conda-forge", "seaweedfs=4.18", "docker-compose"
        subprocess.run(["micromamba", "create", "--yes", "--quiet", "--prefix", TOOLS, *packages], check=True)


class Stack:
    """`record` is a file that remembers the stack's folder, ports and secrets from one command to the next."""

    def __init__(self, record: Path) -> None:
        self.record = record
        if not record.exists():
            with ExitStack() as held:
                ports = {name: held.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for name in PORTS}
            keys = {name: secrets.token_hex(16) for name in ("postgres", "s3", "prefect", "mlflow", "flask", "ray")}
            folder = tempfile.mkdtemp(prefix="flipdial-", dir="/tmp")  # short, for the paths of Ray's sockets
            record.parent.mkdir(parents=True, exist_ok=True)
            record.touch(mode=0o600)
            record.write_text(json.dumps([folder, ports, keys]))
        folder, self.ports, self.secrets = json.loads(record.read_text())
        self.folder = Path(folder)
        self.driver = self.folder / "driver"

    @property
    def node_variables(self) -> dict[str, str]:
        return {
            "AWS_ENDPOINT_URL": f"http://{HOST}:{self.ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": USER,
            "AWS_SECRET_ACCESS_KEY": self.secrets["s3"],
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self.secrets["ray"],
            "no_proxy": f"{HOST},{os.environ.get('no_proxy', '')}",
        }

    @property
    def variables(self) -> dict[str, str]:
        """What a driver needs."""
        return self.node_variables | {
            "FLIPDIAL_STORE": f"s3://{BUCKET}/stages",
            "RAY_ADDRESS": f"{HOST}:{self.ports['ray-head']}",
            "PREFECT_API_URL": f"http://{HOST}:{self.ports['prefect']}/api",
            "PREFECT_API_AUTH_STRING": f"{USER}:{self.secrets['prefect']}",
            "MLFLOW_TRACKING_URI": f"http://{HOST}:{self.ports['mlflow']}",
            "MLFLOW_TRACKING_USERNAME": "admin",
            "MLFLOW_TRACKING_PASSWORD": self.secrets["mlflow"],
        }

    def processes(self, name: str = "") -> list[psutil.Process]:
        """Those of one service, or of all. A mark in their environment tells them, however they are reparented."""
        marks = {f"{self.folder}:{each}" for each in SERVICES if name in ("", each)}
        return [each for each in psutil.process_iter(["environ"]) if (each.info["environ"] or {}).get(MARK) in marks]

    def start(self, names: Sequence[str] = ()) -> None:
        self.driver.mkdir(parents=True, exist_ok=True)
        self.folder.chmod(0o711)  # PostgreSQL may run as another user
        for group in ORDER:
            wanted = [name for name in group if name in (names or group) and not self.processes(name)]
            started = {name: self._launch(name) for name in wanted}
            for name, process in started.items():
                self._await(name, process)
            if "s3" in started:
                self._retry("s3", started["s3"], self._make_bucket)

    def stop(self, names: Sequence[str] = ()) -> None:
        """Without warning, as when a machine dies."""
        for name in names or [""]:
            while alive := self.processes(name):
                processes.end([*alive, *(child for each in alive for child in _children(each))])
        if not names:
            shutil.rmtree(self.folder, ignore_errors=True)
            self.record.unlink()

    def _launch(self, name: str) -> "subprocess.Popen[bytes]":
        (home := self.folder / name).mkdir(mode=0o700, exist_ok=True)
        command, variables = getattr(self, f"_{'ray_node' if name in NODES else name.replace('-', '_')}")(home)
        inherited = {
            key: value for key, value in os.environ.items() if key not in self.variables and key != "PYTHONPATH"
        }
        private = environment.NO_REPORTING | environment.LOOPBACK_ONLY | self.node_variables
        cache = os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
        own = {"HOME": str(home), "HF_HOME": cache, MARK: f"{self.folder}:{name}", "SPT_NOENV": "1"}
        with (self.folder / f"{name}.log").open("ab") as log:
            return subprocess.Popen(
                list(map(str, command)),
                cwd=home,
                env=inherited | private | own | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                user=_postgres_user() if name == "postgres" else None,
            )

    def _await(self, name: str, process: "subprocess.Popen[bytes]") -> None:
        def answers() -> None:
            if name.startswith("ray"):
                if (
                    "Ray runtime started"
                    not in (self.folder / f"{name}.log").read_text().rpartition("Local node IP")[2]
                ):
                    raise OSError
            elif name == "postgres":
                tool = Path(postgres_folder() or "", "pg_isready")
                subprocess.run([tool, "-q", "-h", HOST, "-p", str(self.ports[name])], check=True)
            else:
                socket.create_connection((HOST, self.ports["s3.port" if name == "s3" else name]), 1).close()

        self._retry(name, process, answers)

    def _retry(self, name: str, process: "subprocess.Popen[bytes]", action: Callable[[], None]) -> None:
        deadline = time.monotonic() + START_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError, subprocess.CalledProcessError):
                return action()
            time.sleep(0.5)
        raise RuntimeError(f"{name} did not start:\n{(self.folder / f'{name}.log').read_text()[-3000:]}")

    def _make_bucket(self) -> None:
        import s3fs

        url = self.node_variables["AWS_ENDPOINT_URL"]
        files = s3fs.S3FileSystem(endpoint_url=url, key=USER, secret=self.secrets["s3"], skip_instance_cache=True)
        if not files.exists(BUCKET):
            files.mkdir(BUCKET)
        files.pipe_file(f"{BUCKET}/.ready", b"ready")  # its volumes come up after its port

    def database(self, name: str, driver: str = "") -> str:
        return f"postgresql{driver}://{USER}:{self.secrets['postgres']}@{HOST}:{self.ports['postgres']}/{name}"

    # Each service's command and variables

    def _postgres(self, home: Path) -> tuple[list[object], dict[str, str]]:
        tools, data = postgres_folder() or Path(), home / "data"
        if user := _postgres_user():
            shutil.chown(home, user)
        if not data.exists():
            (home / "password").write_text(self.secrets["postgres"])
            options: dict[str, Any] = {"user": user, "cwd": home, "check": True, "capture_output": True, "text": True}
            login = "--username", USER, "--pwfile", home / "password", "--auth", "scram-sha-256"
            subprocess.run(
                [tools / "initdb", *login, "--encoding", "UTF8", "--locale", "C", "--no-sync", data], **options
            )
            databases = (PROJECT / "infra" / "databases.sql").read_text()
            subprocess.run([tools / "postgres", "--single", "-D", data, "postgres"], input=databases, **options)
        return [tools / "postgres", "-D", data, "-h", HOST, "-p", self.ports["postgres"], "-k", ""], {}

    def _s3(self, home: Path) -> tuple[list[object], dict[str, str]]:
        flags = {
            **{name: self.ports[name] for name in SEAWEED_PORTS},
            **{"dir": home, "ip": HOST, "ip.bind": HOST, "s3.ip.bind": HOST, "s3.port.iceberg": 0},
            **{"master.telemetry": "false", "master.volumeSizeLimitMB": 512, "volume.max": 100},
            **{"filer.localSocket": home / "filer.sock", "s3.localSocket": home / "s3.sock"},
            **{"filer.allowedOrigins": "none", "s3.allowedOrigins": "none", "volume.minFreeSpace": "200MiB"},
        }
        return [TOOLS / "bin" / "weed", "server", "-s3", *(f"-{flag}={value}" for flag, value in flags.items())], {}

    def _prefect(self, home: Path) -> tuple[list[object], dict[str, str]]:
        command = [sys.executable, "-m", "prefect", "server", "start", "--host", HOST, "--port", self.ports["prefect"]]
        return command, {
            "PREFECT_API_URL": self.variables["PREFECT_API_URL"],
            "PREFECT_SERVER_DATABASE_CONNECTION_URL": self.database("prefect", "+asyncpg"),
            "PREFECT_SERVER_API_AUTH_STRING": self.variables["PREFECT_API_AUTH_STRING"],
            "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": f"http://{HOST}:{self.ports['prefect']}",
            "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
            "PREFECT_UI_STATIC_DIRECTORY": str(home / "ui"),
        }

    def _mlflow(self, home: Path) -> tuple[list[object], dict[str, str]]:
        command = [sys.executable, "-m", "mlflow", "server", "--app-name", "basic-auth", "--workers", 1]
        command += ["--host", HOST, "--port", self.ports["mlflow"], "--artifacts-destination", f"s3://{BUCKET}/mlflow"]
        return command, {
            "MLFLOW_BACKEND_STORE_URI": self.database("mlflow", "+psycopg2"),
            "MLFLOW_AUTH_ADMIN_PASSWORD": self.secrets["mlflow"],
            "MLFLOW_FLASK_SERVER_SECRET_KEY": self.secrets["flask"],
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        }

    def _ray_head(self, home: Path) -> tuple[list[object], dict[str, str]]:
        ports = f"--port={self.ports['ray-head']}", f"--ray-client-server-port={self.ports['ray-client']}"
        return self._ray(
            home,
            "--head",
            *ports,
            "--num-cpus=0",
            "--num-gpus=0",
            "--include-dashboard=false",
            f"--temp-dir={self.folder}/ray",
        )

    def _ray_node(self, home: Path) -> tuple[list[object], dict[str, str]]:
        return self._ray(home, f"--address={self.variables['RAY_ADDRESS']}", "--num-cpus=1", "--num-gpus=1")

    def _ray(self, home: Path, *flags: str) -> tuple[list[object], dict[str, str]]:
        # A head asks the cloud providers' metadata addresses where it is, unless its home holds this file.
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
        (self.folder / f"{home.name}.log").unlink(missing_ok=True)
        hidden = [self.driver, *(PROJECT / package for package in ("flipdial", "flows", "tasks"))]
        hide = " && ".join(shlex.join(["mount", "-t", "tmpfs", "none", str(folder)]) for folder in hidden)
        apart = [
            "unshare",
            "--mount",
            *["--map-root-user"] * (os.geteuid() != 0),
            "sh",
            "-c",
            f'{hide} && exec "$@"',
            "-",
        ]
        ray = [sys.executable, "-c", RAY_ON_LOOPBACK, "start", "--block", f"--node-ip-address={HOST}", *flags]
        # Port 0 lets the system choose, so that nodes on one machine do not collide.
        ray += [
            "--dashboard-agent-listen-port=0",
            "--min-worker-port=0",
            "--max-worker-port=0",
            f"--object-store-memory={2**27}",
        ]
        return [*apart, *ray], {"PYTHONUNBUFFERED": "1"}


def _postgres_user() -> str | None:
    return "postgres" if os.geteuid() == 0 else None  # it refuses to run as root


def _children(process: psutil.Process) -> list[psutil.Process]:
    """PostgreSQL's overwrite their environment, and the mark with it."""
    with suppress(psutil.NoSuchProcess):
        return process.children(recursive=True)
    return []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["install", "start", "stop"])
    parser.add_argument("names", metavar="NAME", nargs="*", help=", ".join(SERVICES))
    given = parser.parse_args()
    if unknown := set(given.names) - set(SERVICES):
        parser.error(f"there is no service {min(unknown)!r}. There are {', '.join(SERVICES)}.")
    if given.action == "install":
        return install()
    stack = Stack(PROJECT / ".stack" / "running.json")
    getattr(stack, given.action)(given.names)
    if given.action == "start":
        print("\n".join(f"export {name}={shlex.quote(value)}" for name, value in stack.variables.items()))


if __name__ == "__main__":
    main()
