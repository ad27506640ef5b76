"""`flipdial run` and `flipdial evaluate`: from the user's choices to a graph, a plan, and a folder of results."""

import os
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from flipdial.config import Settings, load_settings, nearest
from flipdial.data.folder import DataFolder
from flipdial.errors import UserError
from flipdial.models.card import ModelCard
from flipdial.models.registry import VARIANTS
from flipdial.settings import ABLATIONS, Recipe
from flipdial.training.job import require_enough_for_each
from flows.carrying import carry_out
from flows.fetching import fetched
from flows.graph import Graph
from flows.publish import publish
from flows.request import Request
from flows.tables import print_results
from tasks.fingerprints import FileFacts


def run(
    request: Request, models: str | None, preset: str | None, config: Path | None, without: list[str], ablate: bool
) -> None:
    preset = preset or ("quick" if request.data is None else "full" if _device(request) == "GPU" else "small")
    settings = load_settings(preset, config, request.assignments)
    with ExitStack() as downloads:
        starts = {
            given: downloads.enter_context(fetched(given, request.workspace))
            for given in dict.fromkeys(recipe.train.init for recipe in settings.recipes.values())
            if given
        }
        cards = {given: ModelCard.load(folder) for given, folder in starts.items()}
        own = [card for given, card in cards.items() if settings.recipes[card.variant].train.init == given]
        settings = load_settings(preset, config, request.assignments, own)
        models = models if models is not None or not cards else ",".join(card.variant for card in cards.values())
        recipes = choose_models(settings, models, without, ablate)
        for name, (variant, recipe) in recipes.items():
            require_enough_for_each(variant, recipe.train.batch_size, request.workers)
            if given := recipe.train.init:
                _require_same_model(name, variant, recipe, cards[given])
                recipes[name] = variant, replace(recipe, train=replace(recipe.train, init=str(starts[given])))
        graph = dialogue_graph(request, settings, FileFacts(request.home.file_facts))
        graph.add_training(recipes)
        _score(request, graph, preset, f"Preset {preset}, on {where(request)}")


def _require_same_model(name: str, variant: str, recipe: Recipe, saved: ModelCard) -> None:
    start = f"{name} cannot start from {recipe.train.init}"
    if saved.variant != variant:
        raise UserError(
            f"{start}, which is a saved {saved.variant}. Pass --models {saved.variant}, or set {saved.variant}.init."
        )
    if saved.recipe.model.image != recipe.model.image:
        raise UserError(f"{start}, which was trained {'with' if saved.recipe.model.image else 'without'} images.")


def evaluate(request: Request, models: Sequence[Path]) -> None:
    for assignment in request.assignments:
        if not assignment.strip().startswith(("evaluate.", "candidates.", "split.")):
            raise UserError(f"--set {assignment}: saved models take only the evaluate, candidates and split settings.")
    # The first model's splits, so that baselines and built candidates are those of the run that trained it.
    own = [f"split.{name}={value}" for name, value in vars(ModelCard.load(models[0]).split).items()]
    settings = load_settings("small", None, [*own, *request.assignments])
    graph = dialogue_graph(request, settings, FileFacts(request.home.file_facts))
    graph.add_saved(_named(models))
    _score(request, graph, "evaluation", f"Evaluating on {where(request)}")


def where(request: Request) -> str:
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


def dialogue_graph(request: Request, settings: Settings, facts: FileFacts) -> Graph:
    return Graph(DataFolder(request.data) if request.data else None, settings, request.home.store, facts)


def _score(request: Request, graph: Graph, purpose: str, heading: str) -> None:
    with carry_out(request, graph.in_order(), graph.facts, purpose, heading) as done:
        if done:
            print_results(publish(done.plan, request.home.store, done.out))
