"""Running the real command, and looking at what it does."""

import ipaddress
import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

import psutil

FLIPDIAL = str(Path(sys.executable).with_name("flipdial"))


def flipdial(*arguments, cwd, status=0, variables=None):
    done = subprocess.run(
        [FLIPDIAL, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | (variables or {}),
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def addresses_of(processes):
    found = set()
    for process in processes:
        with suppress(psutil.Error):
            found |= {end.ip for each in process.net_connections() for end in (each.laddr, each.raddr) if end}
    return found


def is_loopback(address):
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


class Watched:
    """A command whose processes, however they are reparented, can be told by a mark in their environment."""

    def __init__(self, *arguments, cwd, variables=None):
        self.mark, self.log, self.addresses = uuid4().hex, cwd.parent / f"{uuid4().hex}.log", set()
        with self.log.open("w") as log:
            environment = (
                os.environ | (variables or {}) | {"FLIPDIAL_TEST": self.mark, "SPT_NOENV": "1", "HF_HUB_OFFLINE": "1"}
            )
            self.process = subprocess.Popen(
                [FLIPDIAL, *map(str, arguments)],
                cwd=cwd,
                env=environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def alive(self):
        found = psutil.process_iter(["environ"])
        return [process for process in found if (process.info["environ"] or {}).get("FLIPDIAL_TEST") == self.mark]

    def watch(self, until=lambda: False, every=1):
        deadline, looked = time.monotonic() + 900, 0
        while self.process.poll() is None and not until():
            if time.monotonic() > deadline:
                self.interrupt()
            if time.monotonic() - looked > 1:
                self.addresses |= addresses_of(self.alive())
                looked = time.monotonic()
            time.sleep(every)
        return self

    def interrupt(self):
        os.killpg(self.process.pid, signal.SIGINT)  # as a terminal does
        self.process.wait(60)

    def assert_private_and_gone(self, status):
        assert self.process.returncode == status, self.log.read_text()
        assert self.alive() == []
        assert "Traceback" not in self.log.read_text()
        assert self.addresses
        assert all(map(is_loopback, self.addresses)), self.addresses


def results(out):
    return json.loads((out / "results.json").read_text())


def stages(output, status):
    return set(re.findall(rf"^  (\S+(?: \S+)*)  +{status}", output, re.MULTILINE))
