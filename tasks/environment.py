"""Environment variables that keep Prefect, Ray, MLflow, Gradio and Hugging Face on this machine, and quiet.

By default they report usage to their makers. These must be set before any of them is imported.
"""

import os
from pathlib import Path

from flipdial.storage import keep_off_metadata

NO_REPORTING = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # Ray also reports that reporting is off
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "GRADIO_ANALYTICS_ENABLED": "False",
}
LOOPBACK_ONLY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this holds on Linux too
    "GLOO_SOCKET_IFNAME": "lo" if os.uname().sysname == "Linux" else "lo0",
    "NCCL_SOCKET_IFNAME": "lo",
}
DEFAULTS = {
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",  # the command reports failures itself
    "MLFLOW_LOGGING_LEVEL": "WARNING",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_RECORD_ENV_VARS_IN_MODEL_LOGGING": "false",
    # MLflow would wait minutes for a server that is gone.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
}
FOR_WORKERS = {
    # glibc would hand a step's tensors back to the system, and fault them in again for the next.
    "MALLOC_MMAP_THRESHOLD_": str(2**27),
    "MALLOC_TRIM_THRESHOLD_": str(2**29),
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",  # how soon it notices that a training has ended
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # one process less for each training
}
FOR_NODES = NO_REPORTING | FOR_WORKERS


def keep_private() -> None:
    os.environ.update(NO_REPORTING)
    keep_off_metadata()


def prepare(prefect_home: Path, local_ray: bool = True) -> None:
    keep_private()
    if local_ray:
        os.environ.update(LOOPBACK_ONLY)
    for name, value in (DEFAULTS | FOR_WORKERS | {"PREFECT_HOME": str(prefect_home)}).items():
        os.environ.setdefault(name, value)
