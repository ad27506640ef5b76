"""There is no container engine to run these, so they are checked by Compose itself and against their schemas."""

import json
import os
import re
import subprocess
import sys
from importlib.metadata import version

import pytest
import yaml
from kubernetes_validate import validate
from local_stack import PROJECT, TOOLS

from tasks.environment import NO_REPORTING

INFRA = PROJECT / "infra"
SECRETS = sorted(set(re.findall(r"\$\{(\w+):\?", (INFRA / "compose.yaml").read_text())))


def compose(secrets):
    command = [TOOLS / "bin" / "docker-compose", "--env-file", os.devnull, "--file", INFRA / "compose.yaml", "config"]
    variables = {"PATH": os.environ["PATH"]} | {name: f"the-{name}" for name in secrets}
    return subprocess.run([*command, "--format", "json"], env=variables, capture_output=True, text=True)


def test_the_compose_file_meets_its_schema():
    check = [
        sys.executable,
        "-m",
        "check_jsonschema",
        "--builtin-schema",
        "vendor.compose-spec",
        INFRA / "compose.yaml",
    ]
    done = subprocess.run(check, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_compose_publishes_on_loopback_only_and_writes_no_secret_down():
    done = compose(SECRETS)
    assert done.returncode == 0, done.stderr
    services = json.loads(done.stdout)["services"].values()
    assert {port["host_ip"] for service in services for port in service.get("ports", [])} == {"127.0.0.1"}
    for service in services:
        for name, value in service["environment"].items():
            assert "the-" in value or not re.search("PASSWORD|SECRET|TOKEN|AUTH_STRING|CONNECTION|STORE_URI", name)


@pytest.mark.parametrize("missing", SECRETS)
def test_no_secret_has_a_default(missing):
    done = compose(set(SECRETS) - {missing})
    assert done.returncode != 0 and missing in done.stderr


def test_the_kuberay_manifests_pods_and_policy_meet_kubernetes_schemas():
    cluster, policy = yaml.safe_load_all((INFRA / "kuberay.yaml").read_text())
    spec = cluster["spec"]
    for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"]):
        validate({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, **group["template"]}, "1.32", True)
    validate(policy, "1.32", strict=True)
    assert (spec["rayVersion"], spec["authOptions"]) == (version("ray"), {"mode": "token"})


def test_the_image_reports_to_no_one_and_copies_files_that_exist():
    dockerfile = (INFRA / "Dockerfile").read_text()
    variables = {name: value.strip('"') for name, value in re.findall(r"\b([A-Z_]+)=(\S+)", dockerfile)}
    assert NO_REPORTING.items() <= variables.items()
    copied = [name for line in re.findall(r"^COPY (.*) \S+$", dockerfile, re.MULTILINE) for name in line.split()]
    assert copied and all((PROJECT / name).exists() for name in copied)
