"""The `flipdial` command. Each subcommand imports what it needs when it runs, so that --help is quick."""

import json
import os
import signal
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import click

from flipdial.errors import UserError
from flipdial.presets import PRESETS
from flipdial.settings import SceneSettings
from flipdial.storage import Location, absolute, explaining_failures
from flows.options import (
    FOLDER,
    MODEL,
    PATH,
    PLACE,
    address_option,
    caption_option,
    data_option,
    device_option,
    dry_run_option,
    json_option,
    out_option,
    seed_option,
    set_option,
    store_option,
    workers_option,
    workspace_option,
)
from tasks.environment import keep_private
from tasks.stage import GAME_KINDS, KINDS


@click.group(
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="""\b
Example: flipdial run
Completion in bash: eval "$(_FLIPDIAL_COMPLETE=bash_source flipdial)"
""",
)
@click.version_option(package_name="flipdial")
def cli() -> None:
    """Train and evaluate models that answer questions about an image, and ask their own."""


@cli.command(epilog="Example: flipdial run --data visdial --models a,b --set a.epochs=5")
@click.option("--data", type=PLACE, help="A folder or s3:// URI of dialogues and images. Without it, scenes are drawn.")
@workspace_option
@store_option
@out_option
@click.option("--models", metavar="NAMES", help="The variants to train, with commas between. By default, all.")
@click.option("--preset", type=click.Choice(list(PRESETS)), help="quick without --data; else small, or full on a GPU.")
@click.option("--config", type=PATH, help="A YAML file of settings.")
@set_option
@click.option("--no-image", is_flag=True, help="Train without images.")
@click.option("--no-caption", is_flag=True, help="Train without captions.")
@click.option("--ablate", is_flag=True, help="Also train each variant without the image, the caption, and both.")
@click.option("--only", type=click.Choice(KINDS), help="Run this stage alone, on the earlier stages' cached results.")
@click.option("--force", type=click.Choice(KINDS), multiple=True, help="Run this stage again, and what follows it.")
@dry_run_option
@workers_option
@device_option
@address_option
def run(
    models: str | None,
    preset: str | None,
    config: Path | None,
    no_image: bool,
    no_caption: bool,
    ablate: bool,
    **request: Any,
) -> None:
    """Preprocess, train, evaluate and report, skipping whatever is cached."""
    from flows import commands
    from flows.request import Request

    without = ["image"] * no_image + ["caption"] * no_caption
    commands.run(Request(**request), models, preset, config, without, ablate)


@cli.command(epilog="Example: flipdial evaluate runs/latest/models/a runs/latest/models/b --data visdial")
@click.argument("models", metavar="MODEL...", type=MODEL, nargs=-1, required=True)
@data_option
@workspace_option
@store_option
@out_option
@set_option
@workers_option
@device_option
@address_option
def evaluate(models: tuple[Path, ...], **request: Any) -> None:
    """Score saved models side by side, with the same results and report as a run."""
    from flows import commands
    from flows.request import Request

    commands.evaluate(Request(**request), models)


@cli.command(epilog="Example: flipdial rank runs/latest/models/a --data visdial --split test --output ranks.json")
@click.argument("model", type=MODEL)
@data_option
@click.option("--split", type=click.Choice(["val", "test"]), required=True)
@click.option("--output", type=click.Path(path_type=Path, dir_okay=False), required=True, help="The file to write.")
@click.option("--protocol", metavar="NAME", help="How to rank. By default, lw for A and likelihood for the others.")
@workspace_option
def rank(model: Path, data: Location, split: str, output: Path, protocol: str | None, workspace: Path) -> None:
    """Write a model's ranks as a submission to the VisDial challenge."""
    from flipdial.data.folder import DataFolder
    from flipdial.evaluation.challenge import rank_split
    from flipdial.files import write_json
    from tasks.terminal import Terminal

    output.parent.mkdir(parents=True, exist_ok=True)
    with closing(Terminal()) as terminal:
        submission = rank_split(model, DataFolder(data), split, protocol, terminal.progress)
    write_json(output, submission, indent=None)
    terminal.say(f"Ranked {len(submission)} rounds into {output}")


@cli.command(epilog="Example: flipdial score ranks.json --data visdial")
@click.argument("ranks", type=PATH)
@data_option
@json_option
def score(ranks: Path, data: Location, as_json: bool) -> None:
    """Score anyone's submission for the val split."""
    from flipdial.data.folder import DataFolder
    from flipdial.evaluation.submission import score_submission
    from flows.tables import print_results

    row = score_submission(ranks, DataFolder(data))
    click.echo(json.dumps(row)) if as_json else print_results([row])


@cli.command(epilog='Example: flipdial ask runs/latest/models/a photo.jpg "is it sunny" "any people" --samples 5')
@click.argument("folder", metavar="MODEL", type=MODEL)
@click.argument("image", type=PATH)
@click.argument("questions", metavar="QUESTION...", nargs=-1, required=True)
@caption_option
@click.option("--samples", type=click.IntRange(0), default=0, help="Also sample this many answers to each question.")
@seed_option
@json_option
@workspace_option
def ask(workspace: Path, **options: Any) -> None:
    """Ask a saved model questions about a photo. It remembers the earlier ones."""
    from flows import talk

    talk.ask(**options)


@cli.command(epilog="Example: flipdial imagine runs/latest/models/transformer photo.jpg --samples 3")
@click.argument("folder", metavar="MODEL", type=MODEL)
@click.argument("image", type=PATH)
@caption_option
@click.option("--samples", type=click.IntRange(1), default=1, help="How many dialogues.")
@seed_option
@json_option
@workspace_option
def imagine(workspace: Path, **options: Any) -> None:
    """Have a saved model write whole dialogues about a photo."""
    from flows import talk

    talk.imagine(**options)


@cli.command(epilog="Example: flipdial serve runs/latest/models/transformer --pool photos")
@click.argument("model", type=MODEL)
@click.option("--port", type=click.IntRange(0, 65535), help="By default 7860, or any free one if that is taken.")
@click.option("--host", default="127.0.0.1", show_default=True, help="Any other needs a password in FLIPDIAL_PASSWORD.")
@click.option("--pool", type=FOLDER, help="A folder of pictures for the guessing game. By default, drawn scenes.")
@workspace_option
def serve(model: Path, port: int | None, host: str, pool: Path | None, workspace: Path) -> None:
    """Try a saved model on a page, or call it over HTTP."""
    from flipdial.serving.server import serve

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the uploads are deleted then too
    with suppress(KeyboardInterrupt):
        serve(model, pool, host, port, lambda url: click.echo(f"Serving on {url} until Ctrl-C"))


@cli.command(epilog="Example: flipdial download visdial --to visdial")
@click.argument("collection", type=click.Choice(["visdial", "guesswhat", "word2vec"], case_sensitive=False))
@click.option("--to", type=FOLDER, required=True, help="The folder to fill. What it already has is not fetched.")
@click.option("--no-image", is_flag=True, help="Leave out VisDial's images, which are nearly all of its size.")
@click.option(
    "--mirror", metavar="URL", help="An address that has the same files, to use in place of the official ones."
)
def download(collection: str, to: Path, no_image: bool, mirror: str | None) -> None:
    """Fetch VisDial, GuessWhat?! or the GoogleNews word vectors."""
    from flipdial.data.downloads import download

    download(collection, to, not no_image, mirror, lambda text: click.echo(text, err=True))


@cli.command(epilog="Example: flipdial play mnist --turns 6 --set mnist.accuracy=0.9")
@click.argument("game", type=click.Choice(["mnist", "guesswhat", "guesswhich"], case_sensitive=False))
@click.option("--data", type=PLACE, help="GuessWhat?!'s games, or dialogues and images. GuessWhich can draw scenes.")
@click.option("--turns", type=click.IntRange(1), help="Questions in a game. By default 8, 5 and 10.")
@workspace_option
@store_option
@out_option
@set_option
@json_option
@click.option(
    "--force",
    type=click.Choice([*KINDS, *GAME_KINDS]),
    multiple=True,
    help="Run this stage again, and what follows it.",
)
@dry_run_option
@workers_option
@device_option
@address_option
def play(game: str, turns: int | None, as_json: bool, **request: Any) -> None:
    """Play a guessing game, asking each question for its information gain."""
    from flows import games
    from flows.request import Request

    games.play(Request(**request), game, turns, as_json)


@cli.command(epilog="Example: flipdial scenes --to shapes --train 5000")
@click.option("--to", type=FOLDER, required=True, help="A new or empty folder.")
@click.option("--train", type=click.IntRange(2), default=SceneSettings.train, show_default=True)
@click.option("--val", type=click.IntRange(1), default=SceneSettings.val, show_default=True)
@click.option("--seed", type=click.IntRange(0), default=SceneSettings.seed, show_default=True)
def scenes(to: Path, train: int, val: int, seed: int) -> None:
    """Draw scenes of shapes, with captions and dialogues, in VisDial's format."""
    from flipdial.data.scenes import write_scenes

    if to.exists() and any(to.iterdir()):
        raise UserError(f"{to} is not empty. Give --to a new folder, so that nothing is overwritten.")
    write_scenes(to, train, val, seed)
    click.echo(f"Drew {train} train and {val} val scenes in {to}", err=True)


@cli.command(epilog="Example: flipdial ui --workspace runs")
@workspace_option
def ui(workspace: Path) -> None:
    """Open the workspace's MLflow and Prefect pages, on this machine only."""
    from flows.interfaces import serve
    from tasks.workspace import Workspace

    serve(Workspace(workspace.resolve()), open_browser=sys.stdout.isatty())


@cli.command(epilog="Example: flipdial deploy --store s3://team/stages --address ray://head:10001")
@workspace_option
@store_option
@address_option
@click.option("--limit", type=click.IntRange(1), default=2, show_default=True, help="How many runs at once.")
def deploy(workspace: Path, store: Location | None, address: str | None, limit: int) -> None:
    """Serve the pipeline, and each stage alone, as deployments on the Prefect server at PREFECT_API_URL."""
    from tasks import environment, prefect_server
    from tasks.workspace import Workspace

    if not os.environ.get("PREFECT_API_URL"):
        raise UserError("deployments need a Prefect server. Set PREFECT_API_URL, as docs/cluster.md describes.")
    home = Workspace(workspace.resolve())
    home.prefect.mkdir(parents=True, exist_ok=True)
    environment.prepare(home.prefect, local_ray=False)
    prefect_server.require_server()

    from flows.deployments import deploy

    deploy(home.path, str(absolute(store)) if store else None, address, limit)


@cli.command(epilog="Example: flipdial clean --dry-run")
@workspace_option
@store_option
@click.option("--dry-run", is_flag=True, help="Say what would be removed, and stop.")
def clean(workspace: Path, store: Location | None, dry_run: bool) -> None:
    """Free the cached stages that no run's folder uses. Saved models stay."""
    from tasks.workspace import Workspace

    freed = Workspace(workspace.resolve(), store and absolute(store)).clean(dry_run)
    for folder, size in freed.items():
        click.echo(f"{size / 1e6:9.1f} MB  {folder.parent.name}/{folder.name}")
    click.echo(f"{'Would free' if dry_run else 'Freed'} {sum(freed.values()) / 1e6:.1f} MB in {len(freed)} stages.")


def main() -> None:
    keep_private()
    try:
        with explaining_failures("flipdial"):
            cli()
    except UserError as error:
        click.echo(f"error: {error}", err=True)
        sys.exit(2)
