"""The package as people install it, into a new environment, and used from a folder that is not the project's."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from samples import TINY, setting_flags
from watching import results

PROJECT = Path(__file__).parents[2]
OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation"]


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A repository of the project's files as they are now, committed or not."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=PROJECT).splitlines():
        if (PROJECT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(PROJECT / name, folder / name)
    for command in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "Copy"]):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, repository, cwd=(folder := tmp_path_factory.mktemp("wheel")))
    return next(folder.glob("flipdial-*.whl"))


def test_the_wheel_holds_every_file_of_the_three_packages(repository, wheel):
    sources = run("git", "ls-files", "flipdial", "flows", "tasks", cwd=repository).splitlines()
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name} == set(sources)
    assert "flipdial/py.typed" in sources


def test_every_dependency_is_pinned_within_its_range():
    lines = (PROJECT / "constraints.txt").read_text().lower().replace("_", "-").splitlines()
    pins = dict(line.split("==") for line in lines if "==" in line)
    for needed in map(Requirement, tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["dependencies"]):
        assert needed.specifier and pins[needed.name] in needed.specifier


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_from_an_unrelated_folder(request, repository, data, tmp_path, monkeypatch, source):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    environment, cwd = tmp_path / "environment", tmp_path / "some work"
    run(sys.executable, "-m", "venv", "--without-pip", environment, cwd=tmp_path)
    # The dependencies' gigabytes are borrowed. A folder that is named this way does not bring its editable installs.
    (next(environment.glob("lib/*/site-packages")) / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    package = request.getfixturevalue("wheel") if source == "wheel" else f"git+{repository.as_uri()}"
    run(environment / "bin" / "python", "-m", "pip", "install", *OFFLINE, "--ignore-installed", package, cwd=tmp_path)
    assert str(environment) in run(
        environment / "bin" / "python", "-c", "import flows; print(flows.__file__)", cwd=tmp_path
    )

    cwd.mkdir()
    for name in ("tasks.py", "flows.py"):
        (cwd / name).write_text("raise SystemExit('a file of the user was imported')")
    command = environment / "bin" / "flipdial"
    assert run(command, "--version", cwd=cwd).split()[-1] == version("flipdial")
    run(command, "run", "--data", data, "--models", "a", *setting_flags(TINY), cwd=cwd)
    assert results(cwd / "runs" / "latest")[0]["model"] == "a"
    assert sorted(os.listdir(cwd)) == ["flows.py", "runs", "tasks.py"]
