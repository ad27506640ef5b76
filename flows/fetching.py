"""A command's MODEL, wherever it is kept, as a local folder for as long as the command runs."""

import os
from contextlib import AbstractContextManager
from pathlib import Path

from flipdial.storage import local_copy, locate
from tasks import environment, registry
from tasks.tracking import tracking_uri
from tasks.workspace import Workspace


def fetched(model: str, workspace: Path) -> AbstractContextManager[Path]:
    """model: a folder, an s3:// URI, or a models:/ URI in the workspace's MLflow or the one that is configured."""
    if not model.startswith(registry.SCHEME):
        return local_copy(locate(os.path.expanduser(model)))
    home = Workspace(workspace.resolve())
    environment.prepare(home.prefect, local_ray=False)
    return registry.downloaded(model, tracking_uri(home))
