"""`flipdial play`: each guessing game's stages, and its results."""

import json
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from flipdial.aqm.results import TITLES, game_table
from flipdial.config import Settings, load_settings
from flipdial.data.folder import DataFolder
from flipdial.errors import UserError
from flipdial.models.card import ModelCard
from flipdial.models.registry import VARIANTS
from flipdial.settings import TransformerSettings
from flipdial.storage import Location
from flipdial.training.job import require_enough_for_each
from flows.carrying import carry_out
from flows.commands import dialogue_graph, where
from flows.fetching import fetched
from flows.publish import publish_game
from flows.request import Request
from flows.stages import Source, Stages
from flows.tables import print_table
from tasks.fingerprints import FileFacts
from tasks.stage import Stage

# The other settings that GuessWhich reads: those of its data and of its two transformers.
DIALOGUE_SECTIONS = ("scenes", "split", "vocab", "word2vec", "model", "train", "features", "transformer")
LARGER_POOL = "scenes.val=300"


def play(request: Request, game: str, turns: int | None, as_json: bool) -> None:
    for assignment in request.assignments:
        if assignment.strip().partition(".")[0] not in (game, *(DIALOGUE_SECTIONS if game == "guesswhich" else ())):
            load_settings("small", None, [assignment])  # names the nearest key, if this one is mistyped
            raise UserError(f"--set {assignment}: {TITLES[game]} does not read it. Its own settings start with {game}.")
    assignments = [LARGER_POOL, *request.assignments, *([f"{game}.turns={turns}"] if turns else [])]
    settings = load_settings("small" if request.data else "quick", None, assignments)
    if settings.recipes["transformer"].train.init:
        raise UserError("GuessWhich does not take train.init. To play with a saved model, set guesswhich.answerer.")
    with ExitStack() as downloads:
        if answerer := settings.guesswhich.answerer:
            folder = downloads.enter_context(fetched(answerer, request.workspace))
            settings = replace(settings, guesswhich=replace(settings.guesswhich, answerer=str(folder)))
        _play(request, game, settings, as_json)


def _play(request: Request, game: str, settings: Settings, as_json: bool) -> None:
    facts = FileFacts(request.home.file_facts)
    stages = {"mnist": _mnist, "guesswhat": _guesswhat, "guesswhich": _guesswhich}[game](request, settings, facts)
    data = "" if game == "mnist" else None
    with carry_out(request, stages, facts, game, f"{TITLES[game]}, on {where(request)}", data) as done:
        if done:
            rows = publish_game(done.plan, request.home.store, done.out)
            click.echo(json.dumps(rows)) if as_json else print_table(game_table(rows), words=3, dim="random")


def _mnist(request: Request, settings: Settings, facts: FileFacts) -> Stages:
    if request.data:
        raise UserError("MNIST Counting Dialog draws its own images, so it takes no --data.")
    stages, own = Stages(), settings.mnist
    likelihood = _on_ray(stages, "fit", "mnist:fit", "depA", images=own.train, accuracy=own.accuracy, seed=own.seed)
    _add_report(stages, "mnist", _on_ray(stages, "play", "mnist:play", "mnist", settings=own, likelihood=likelihood))
    return stages


def _guesswhat(request: Request, settings: Settings, facts: FileFacts) -> Stages:
    if not request.data:
        raise UserError("GuessWhat?! needs --data, a folder with guesswhat.train.jsonl.gz and guesswhat.test.jsonl.gz.")
    stages, own, files = Stages(), settings.guesswhat, DataFolder(request.data).games()
    games = stages.add(
        "games",
        "flipdial.data.guesswhat",
        task="games:games",
        files=Source(files, {split: facts.digest(file) for split, file in files.items()}),
    )

    def oracle(name: str, seed: int, **teacher: Stage) -> Stage:
        return _on_ray(
            stages, "fit", "oracle:fit", name, games=games, epochs=own.epochs, seed=3 * own.seed + seed, **teacher
        )

    answerer = oracle("answerer", 0)
    models = {"trueA": answerer, "indA": oracle("indA", 1), "depA": oracle("depA", 2, answerer=answerer)}
    _add_report(
        stages, "guesswhat", _on_ray(stages, "play", "guesswhat:play", "guesswhat", settings=own, games=games, **models)
    )
    return stages


def _guesswhich(request: Request, settings: Settings, facts: FileFacts) -> Stages:
    own, recipe, graph = settings.guesswhich, settings.recipes["transformer"], dialogue_graph(request, settings, facts)
    assert isinstance(recipe.model, TransformerSettings)
    require_enough_for_each("transformer", recipe.train.batch_size, request.workers)
    card = ModelCard.load(Path(own.answerer)) if own.answerer else None
    if not recipe.model.image or (card and not card.recipe.model.image):
        raise UserError("GuessWhich needs an answerer, and a model of it, that look at the image.")
    stages, features = graph.stages, graph.features(recipe)["features"]
    answerer: Stage | Source
    if card:
        answerer, sees = (
            graph.saved(Path(own.answerer)),
            graph.features(card.recipe, card.precomputed_features)["features"],
        )
    else:
        answerer, sees = graph.add_model("answerer", "transformer", recipe), features
    speaker = VARIANTS[card.variant if card else "transformer"].module
    learnt = graph.train_split
    if own.answer_model == "depA":
        learnt = _on_ray(
            stages, "relabel", "relabel:relabel", "", speaker, tokens=learnt, answerer=answerer, features=sees
        )
    apart = replace(
        recipe, model=replace(recipe.model, image_tokens=0), train=replace(recipe.train, seed=recipe.train.seed + 1)
    )
    inputs = {
        "answer_model": graph.add_model(own.answer_model, "transformer", apart, learnt),
        "prior": _on_ray(
            stages,
            "fit",
            "prior:fit",
            "prior",
            tokens=graph.train_split,
            vocabulary=graph.vocabulary,
            features=features,
            epochs=own.prior_epochs,
            seed=own.seed,
        ),
        "answer_tokens": learnt,
        "answerer": answerer,
        "answerer_features": sees,
    }
    # The answerer counts by its content, and not by its path.
    played = _on_ray(
        stages,
        "play",
        "guesswhich:play",
        "guesswhich",
        speaker,
        settings=replace(own, answerer=""),
        tokens=graph.tokens,
        features=features,
        **inputs,
    )
    _add_report(stages, "guesswhich", played, images=graph.files("val"))
    return stages


def _on_ray(stages: Stages, kind: str, function: str, label: str, *modules: str, **arguments: Any) -> Stage:
    """A stage that is one function of `flipdial.aqm`, given as MODULE:NAME."""
    function = f"flipdial.aqm.{function}"
    return stages.add(
        kind,
        function.partition(":")[0],
        *modules,
        task="games:play" if kind == "play" else "games:fit",
        label=label,
        on_ray=True,
        function=function,
        **arguments,
    )


def _add_report(stages: Stages, game: str, played: Stage, **images: Source | Location) -> None:
    arguments: dict[str, Any] = {"game": game, "played": played, **images}
    stages.add("report", "flipdial.aqm.report", task="games:report", **arguments)
