"""`flipdial run` and `flipdial evaluate`: from the user's choices to a graph, a plan, and a folder of results."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from flipdial.config import Settings, load_settings, nearest
from flipdial.data.folder import DataFolder
from flipdial.errors import UserError
from flipdial.models.card import ModelCard
from flipdial.models.registry import VARIANTS
from flipdial.settings import ABLATIONS, Recipe
from flows.graph import Graph
from flows.plan import make_plan
from flows.publish import link_latest, publish
from flows.tables import print_results
from tasks.fingerprints import FileFacts
from tasks.store import discard
from tasks.terminal import Terminal
from tasks.workspace import Workspace


@dataclass(frozen=True)
class Request:
    """The options that `run` and `evaluate` have in common."""

    data: Path | None
    workspace: Path
    out: Path | None
    assignments: Sequence[str]
    address: str | None
    only: str | None = None
    force: tuple[str, ...] = ()
    dry_run: bool = False
    workers: int = 1


def run(
    request: Request, models: str | None, preset: str | None, config: Path | None, without: list[str], ablate: bool
) -> None:
    device = local_device()
    preset = preset or ("quick" if request.data is None else "full" if device == "GPU" else "small")
    settings = load_settings(preset, config, request.assignments)
    graph = _graph(request, settings)
    graph.add_training(choose_models(settings, models, without, ablate))
    _carry_out(
        request,
        graph,
        preset,
        f"Preset {preset}, on {f'Ray at {request.address}' if request.address else f'the {device}'}",
    )


def evaluate(request: Request, models: Sequence[Path]) -> None:
    for assignment in request.assignments:
        if not assignment.strip().startswith(("evaluate.", "candidates.", "dev.")):
            raise UserError(f"--set {assignment}: saved models take only the evaluate, candidates and dev settings.")
    # The first model's dev slice, so that baselines and built candidates are those of the run that trained it.
    dev = ModelCard.load(models[0]).dev
    own = [f"dev.{name}={value}" for name, value in vars(dev).items()]
    graph = _graph(request, load_settings("small", None, [*own, *request.assignments]))
    graph.add_saved(_named(models))
    _carry_out(request, graph, "evaluation", f"Evaluating on the {local_device()}")


def local_device() -> str:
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
    workspace = Workspace(request.workspace.resolve())
    return Graph(
        DataFolder(request.data) if request.data else None, settings, workspace.store, FileFacts(workspace.file_facts)
    )


def _carry_out(request: Request, graph: Graph, purpose: str, heading: str) -> None:
    workspace, terminal = Workspace(request.workspace.resolve()), Terminal()
    plan = make_plan(graph.in_order(), workspace.store, request.only, request.force)
    data = request.data.resolve().name if request.data else "scenes"
    out = (request.out or workspace.path / f"{data}-{purpose}-{list(plan.folders)[-1].intent[:8]}").resolve()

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

    out.mkdir(parents=True, exist_ok=True)
    workspace.store.create()
    used = [*plan.folders.values(), *plan.shards(list(plan.folders))]
    workspace.claim(out, used, only=False)
    graph.facts.save()
    for folder in [*(plan.folders[stage] for stage in plan.forced), *plan.shards(plan.forced)]:
        discard(folder)
    if plan.to_run:
        from flows.execute import execute
        from tasks.cluster import Cluster

        tags = {"data": data, "preset": purpose, "out": str(out)}
        execute(out.name, plan, workspace, Cluster(request.address, request.workers), terminal, tags)

    rows = publish(plan, out)
    workspace.claim(out, used, only=request.only is None)
    link_latest(workspace.path, out)
    print_results(rows)
    if written := [name for name in ("report.html", "results.json", "models") if (out / name).exists()]:
        terminal.say(f"In {out}: {', '.join(written)}")
