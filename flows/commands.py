"""`flipdial run` and `flipdial evaluate`: from the user's choices to a graph, a plan, and a folder of results."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from flipdial.config import Settings, load_settings, nearest
from flipdial.data.folder import DataFolder
from flipdial.errors import UserError
from flipdial.models.card import ModelCard
from flipdial.models.registry import VARIANTS
from flipdial.settings import ABLATIONS, Recipe
from flipdial.storage import absolute, explaining_failures, make_folder
from flipdial.training.job import require_enough_for_each
from flows.graph import Graph
from flows.plan import make_plan
from flows.publish import link_latest, publish
from flows.request import Request
from flows.tables import print_results
from tasks import environment
from tasks.fingerprints import FileFacts
from tasks.store import discard
from tasks.terminal import Terminal
from tasks.tracking import Tracker


def run(
    request: Request, models: str | None, preset: str | None, config: Path | None, without: list[str], ablate: bool
) -> None:
    preset = preset or ("quick" if request.data is None else "full" if _device(request) == "GPU" else "small")
    settings = load_settings(preset, config, request.assignments)
    graph, recipes = _graph(request, settings), choose_models(settings, models, without, ablate)
    for variant, recipe in recipes.values():
        require_enough_for_each(variant, recipe.train.batch_size, request.workers)
    graph.add_training(recipes)
    _carry_out(request, graph, preset, f"Preset {preset}, on {_where(request)}")


def evaluate(request: Request, models: Sequence[Path]) -> None:
    for assignment in request.assignments:
        if not assignment.strip().startswith(("evaluate.", "candidates.", "dev.")):
            raise UserError(f"--set {assignment}: saved models take only the evaluate, candidates and dev settings.")
    # The first model's dev slice, so that baselines and built candidates are those of the run that trained it.
    dev = ModelCard.load(models[0]).dev
    own = [f"dev.{name}={value}" for name, value in vars(dev).items()]
    graph = _graph(request, load_settings("small", None, [*own, *request.assignments]))
    graph.add_saved(_named(models))
    _carry_out(request, graph, "evaluation", f"Evaluating on {_where(request)}")


def _where(request: Request) -> str:
    return f"Ray at {request.address}" if request.address else f"the {_device(request)}"


def _device(request: Request) -> str:
    """A cluster is not asked, so that the same command means the same settings whichever nodes are up."""
    if request.device != "auto":
        return request.device.upper()
    if not shutil.which("nvidia-smi"):  # spares a cached run the seconds that importing torch takes
        return "CPU"
    import torch

    return "GPU" if torch.cuda.is_available() else "CPU"


def choose_models(
    settings: Settings, models: str | None, without: list[str], ablate: bool
) -> dict[str, tuple[str, Recipe]]:
    """Each model's variant and recipe, by its name."""
    chosen: dict[str, tuple[str, Recipe]] = {}
    for variant in VARIANTS if models is None else [name.strip().lower() for name in models.strip(", ").split(",")]:
        if variant not in VARIANTS:
            raise UserError(
                f"--models: there is no variant {variant!r}. Did you mean {nearest(variant, VARIANTS)!r}? "
                f"There are {', '.join(VARIANTS)}."
            )
        for suffix, ablation in [("", {}), *(ABLATIONS.items() if ablate else [])]:
            recipe = settings.recipes[variant]
            recipe = replace(recipe, model=replace(recipe.model, **dict.fromkeys(without, False) | ablation))
            if (variant, recipe) not in chosen.values():  # with --no-image, -noimage would be the same model again
                chosen[variant + suffix] = variant, recipe
    return chosen


def _named(models: Sequence[Path]) -> dict[str, Path]:
    """Models are called after their folders, with as much of the path as tells them apart."""
    folders = list(dict.fromkeys(model.resolve() for model in models))
    names = [folder.name for folder in folders]
    common = os.path.commonpath([folder.parent for folder in folders])
    unique = {folder for folder in folders if names.count(folder.name) == 1 and folder.name != "baselines"}
    return {folder.name if folder in unique else f"./{folder.relative_to(common)}": folder for folder in folders}


def _graph(request: Request, settings: Settings) -> Graph:
    workspace = request.home
    return Graph(
        DataFolder(request.data) if request.data else None, settings, workspace.store, FileFacts(workspace.file_facts)
    )


def _carry_out(request: Request, graph: Graph, purpose: str, heading: str) -> None:
    workspace, terminal = request.home, Terminal()
    with explaining_failures(workspace.store.root):
        plan = make_plan(graph.in_order(), workspace.store, request.only, request.force)
    data = absolute(request.data).name if request.data else "scenes"
    out = absolute(request.out or workspace.path / f"{data}-{purpose}-{list(plan.folders)[-1].intent[:8]}")

    terminal.say(f"{heading}, with {request.data or 'drawn scenes'}.", "bold")
    for stage in plan.cached:
        older = stage in plan.by_older_code
        terminal.status(
            stage.name, "cached, but made by older code" if older else "cached", "yellow" if older else "dim"
        )
    if request.dry_run:
        for stage in plan.to_run:
            terminal.status(stage.name, "would run")
        return

    used = [*plan.folders.values(), *plan.shards(list(plan.folders))]
    with explaining_failures(out):
        make_folder(out)
        if not isinstance(out, Path):  # this makes the folder in S3, and shows now that it can be written to
            (out / ".flipdial").write_bytes(b"")
    with explaining_failures(workspace.store.root):
        workspace.path.mkdir(parents=True, exist_ok=True)
        workspace.store.create()
        workspace.claim(out, used, only=False)
        graph.facts.save()
        for folder in [*(plan.folders[stage] for stage in plan.forced), *plan.shards(plan.forced)]:
            discard(folder)
    tracker = Tracker(
        workspace, {"data": data, "preset": purpose, "out": str(out)}, lambda text: terminal.say(text, "yellow")
    )
    if plan.to_run:
        from flows.execute import execute

        execute(out.name, plan, request, tracker, terminal)
    if tracker.has_unsent():
        environment.prepare(workspace.prefect, local_ray=False)
        tracker.send_unsent()

    with explaining_failures(out):
        rows = publish(plan, workspace.store, out)
        workspace.claim(out, used, only=request.only is None)
    if isinstance(out, Path):
        link_latest(workspace.path, out)
    print_results(rows)
    if written := [name for name in ("report.html", "results.json", "models") if (out / name).exists()]:
        terminal.say(f"In {out}: {', '.join(written)}")
