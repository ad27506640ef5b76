"""The kinds of argument, and the options, that several commands take."""

import os
from pathlib import Path
from typing import Any

import click

from flipdial.errors import UserError
from flipdial.storage import Location, explaining_failures, locate


class Folder(click.Path):
    def __init__(self, may_be_in_s3: bool) -> None:
        super().__init__(path_type=Path, file_okay=False)
        self.may_be_in_s3 = may_be_in_s3

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        location: Location = locate(value)
        if isinstance(location, Path):
            return super().convert(os.path.expanduser(value), param, ctx)
        if not self.may_be_in_s3:
            raise UserError(f"{value}: this must be a local folder. --data, --store and --out take s3:// URIs.")
        return location


class SavedModel(click.Path):
    """A folder. One in S3 or in the registry is fetched for this command."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not ctx or ctx.resilient_parsing:  # the shell is only completing
            return value
        from flows.fetching import fetched

        with explaining_failures(value):
            return ctx.with_resource(fetched(str(value), ctx.params["workspace"]))


PATH = click.Path(path_type=Path)
FOLDER, PLACE, MODEL = Folder(may_be_in_s3=False), Folder(may_be_in_s3=True), SavedModel()

workspace_option = click.option(
    "--workspace",
    type=FOLDER,
    default="runs",
    envvar="FLIPDIAL_WORKSPACE",
    is_eager=True,  # a MODEL may be in its registry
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
