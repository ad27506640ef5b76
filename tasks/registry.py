"""MLflow's model registry: trained models go in as versions, and `models:/` URIs come out as folders."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from flipdial.errors import UserError
from tasks.fingerprints import LIBRARY

if TYPE_CHECKING:
    from mlflow import MlflowClient

SCHEME, ARTIFACTS = "models:/", "model"
URI = re.compile(r"models:/(?P<name>[^/@]+)(?:/(?P<version>[0-9]+|latest)|@(?P<alias>[^/]+))/?")
# What the library needs in order to answer. It goes along as code, so no package of its own name is looked up.
NEEDED = ("torch", "torchvision", "transformers", "safetensors", "pyarrow", "pillow", "num2words")


def register(client: "MlflowClient", run_id: str, name: str) -> None:
    """Make the saved model among the run's artifacts an MLflow model, and the next version of `name`."""
    from mlflow import MlflowException

    if client.search_model_versions(f"run_id = '{run_id}'"):
        return
    with TemporaryDirectory() as parent:
        _describe(folder := Path(parent, ARTIFACTS))
        client.log_artifacts(run_id, str(folder), ARTIFACTS)
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    client.create_model_version(name, f"{client.get_run(run_id).info.artifact_uri}/{ARTIFACTS}", run_id)


@contextmanager
def downloaded(uri: str, tracking_uri: str) -> Iterator[Path]:
    if tracking_uri.startswith("sqlite:///") and not os.path.exists(
        database := tracking_uri.removeprefix("sqlite:///")
    ):
        raise UserError(f"{uri}: there is no registry at {database}. Pass --workspace, or set MLFLOW_TRACKING_URI.")
    if not (parts := URI.fullmatch(uri)):
        raise UserError(f"{uri}: expected models:/NAME/VERSION, models:/NAME/latest or models:/NAME@ALIAS")
    from mlflow import MlflowClient, MlflowException
    from mlflow.artifacts import download_artifacts

    with TemporaryDirectory() as parent:
        try:
            # Resolved here, since MLflow's own way would open a new database in the working directory.
            client, name, number = MlflowClient(tracking_uri, tracking_uri), parts["name"], parts["version"]
            if parts["alias"]:
                number = client.get_model_version_by_alias(name, parts["alias"]).version
            elif number == "latest":
                number = max(
                    (int(each.version) for each in client.get_registered_model(name).latest_versions), default=1
                )
            source = client.get_model_version_download_uri(name, str(number))
            fetched = download_artifacts(source, dst_path=str(Path(parent, "download")), tracking_uri=tracking_uri)
        except MlflowException as error:
            raise UserError(f"{uri}: {error.message}") from None
        yield Path(fetched).rename(Path(parent, f"{name}-{number}"))


def _describe(folder: Path) -> None:
    """Write MLflow's own files. They name `flipdial.pyfunc` as the loader, so nothing is pickled."""
    from mlflow.models import ModelSignature
    from mlflow.pyfunc import save_model
    from mlflow.types.schema import Array, ColSpec, Object, Property, Schema

    # MLflow would load the model to try an example, and with it an image encoder.
    warnings.filterwarnings("ignore", ".*An input example was not provided")
    exchange = Object([Property("question", "string"), Property("answer", "string")])
    optional = {"image": "binary", "caption": "string", "history": Array(exchange), "features": Array("double")}
    inputs = [ColSpec("string", "question"), *(ColSpec(kind, name, required=False) for name, kind in optional.items())]
    save_model(
        str(folder),
        loader_module="flipdial.pyfunc",
        code_paths=[str(LIBRARY)],
        signature=ModelSignature(Schema(inputs), Schema([ColSpec("string")])),
        pip_requirements=[f"{name}=={version(name).partition('+')[0]}" for name in NEEDED],
    )
