"""The kinds of argument, and the options, that several commands take."""

from pathlib import Path
from typing import Any

import click

from flipdial.errors import UserError
from flipdial.storage import Location, explaining_failures, local_copy, locate


class Folder(click.Path):
    """A local folder. `s3` says what an s3:// URI is here: refused, kept as it is, or fetched for this command."""

    def __init__(self, s3: str) -> None:
        super().__init__(path_type=Path, file_okay=False)
        self.s3 = s3

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        location: Location = locate(value)
        if isinstance(location, Path):
            return super().convert(value, param, ctx)
        if self.s3 == "refused" or not ctx:
            raise UserError(f"{value}: this must be a local folder. --data, --store and --out take s3:// URIs.")
        with explaining_failures(location):
            return ctx.with_resource(local_copy(location)) if self.s3 == "fetched" else location


PATH = click.Path(path_type=Path)
FOLDER, PLACE, MODEL = Folder("refused"), Folder("kept"), Folder("fetched")

workspace_option = click.option(
    "--workspace",
    type=FOLDER,
    default="runs",
    envvar="FLIPDIAL_WORKSPACE",
    show_default=True,
    show_envvar=True,
    help="The folder that all runs share: cached stages, MLflow and Prefect.",
)
store_option = click.option(
    "--store",
    type=PLACE,
    envvar="FLIPDIAL_STORE",
    show_envvar=True,
    help="A folder or s3:// URI for cached stages and checkpoints, in place of the workspace.",
)
data_option = click.option("--data", type=PLACE, required=True, help="A folder or s3:// URI of dialogues and images.")
out_option = click.option(
    "--out", type=PLACE, help="This run's own folder or s3:// URI. By default, a new folder in the workspace."
)
set_option = click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Change one setting.")
caption_option = click.option("--caption", default="", help="What the photo shows.")
seed_option = click.option("--seed", type=click.IntRange(0), default=0, help="For sampling.")
dry_run_option = click.option("--dry-run", is_flag=True, help="Say what is cached and what would run, and stop.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print only JSON.")
workers_option = click.option(
    "--workers", type=click.IntRange(1), default=1, help="Data-parallel workers for each model."
)
device_option = click.option(
    "--device",
    type=click.Choice(["auto", "cpu", "gpu"], case_sensitive=False),
    default="auto",
    help="What the workers reserve. By default, GPUs if Ray has any.",
)
address_option = click.option(
    "--address",
    envvar="RAY_ADDRESS",
    show_envvar=True,
    help="A running Ray cluster: ray://HOST:10001, or on one of its nodes HOST:6379.",
)
