"""The stages from prepared data to models, scores and a report."""

from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from flipdial.models.card import ModelCard
from flipdial.models.registry import VARIANTS
from flipdial.settings import FeatureSettings, ModelSettings, Recipe
from flipdial.storage import absolute
from flows.data_graph import DataGraph
from flows.stages import Source
from tasks.stage import KINDS, Stage
from tasks.store import result_files


class Graph(DataGraph):
    def in_order(self) -> list[Stage]:
        return sorted(self.stages, key=lambda stage: KINDS.index(stage.kind))

    def add_model(self, name: str, variant: str, recipe: Recipe, tokens: Stage | None = None) -> Stage:
        """tokens: what it is trained on, if not the train split."""
        precomputed = self._takes_precomputed(recipe)
        if precomputed or not recipe.model.image:  # then no encoder is used, and changing it retrains nothing
            recipe = replace(recipe, features=FeatureSettings())
        upstream = {section: asdict(getattr(self.settings, section)) for section in ("split", "vocab", "word2vec")}
        return self.stages.add(
            "train",
            "flipdial.training.loop",
            VARIANTS[variant].module,
            label=name,
            on_ray=True,
            content=self._named_folders(recipe.model),
            context={"upstream": upstream},
            variant=variant,
            recipe=replace(recipe, train=replace(recipe.train, init="")),  # it counts by its content
            split=self.settings.split,
            precomputed_features=precomputed,
            tokens=tokens or self.train_split,
            vocabulary=self.vocabulary,
            vectors=self.vectors,
            init=self._start(recipe),
            **self.features(recipe),
        )

    def add_training(self, recipes: dict[str, tuple[str, Recipe]]) -> None:
        """recipes: each model's variant and settings, by the model's name."""
        models = {
            name: (variant, Source(self.add_model(name, variant, recipe)), self.features(recipe))
            for name, (variant, recipe) in recipes.items()
        }
        starts = {f"model {name}": init for name, (_, recipe) in recipes.items() if (init := self._start(recipe))}
        trained = {name: recipe.model for name, (_, recipe) in recipes.items()}
        self._add_results(models, Source(self.vectors), self._summary(trained, vocabulary=self.vocabulary, **starts))

    def add_saved(self, folders: dict[str, Path]) -> None:
        """Evaluate saved models. S_w2v uses the first one's word vectors for all, so that they can be compared."""
        models = {}
        splits = ("train" if self.settings.evaluate.split == "dev" else self._held_out,)
        for name, folder in folders.items():
            card = ModelCard.load(folder)
            models[name] = (
                card.variant,
                self.saved(folder),
                self.features(card.recipe, card.precomputed_features, splits),
            )
        summary = self._summary({}, **{f"model {name}": model for name, (_, model, _) in models.items()})
        self._add_results(models, next(iter(models.values()))[1], summary)

    def saved(self, model: Path) -> Source:
        return Source(model.absolute(), self._digests(model))

    def _start(self, recipe: Recipe) -> Source | None:
        return self.saved(Path(recipe.train.init)) if recipe.train.init else None

    def _digests(self, folder: Path) -> list[str]:
        return [self.facts.digest(file) for file in result_files(folder) if file.is_file()]

    def _named_folders(self, settings: ModelSettings) -> list[list[str]]:
        """The content of the folders that a model's settings name, such as a pretrained base."""
        names = [getattr(settings, setting.name) for setting in fields(settings) if setting.metadata.get("path")]
        return [self._digests(Path(name)) for name in names if name and Path(name).is_dir()]

    def _summary(self, trained: dict[str, ModelSettings], **folders: Any) -> Stage:
        """It reads a model's lengths alone, so other settings are left out of its key."""
        lengths = {name: type(settings)(length=settings.length) for name, settings in trained.items()}
        return self.stages.add("summary", "flipdial.data.summary", tokens=self.tokens, trained=lengths, **folders)

    def _add_results(
        self, models: dict[str, tuple[str, Source, dict[str, Any]]], vectors: Source, summary: Stage
    ) -> None:
        candidates = self.stages.add(
            "candidates",
            "flipdial.data.candidates",
            tokens=self.tokens,
            split=self._held_out,
            settings=self.settings.candidates,
        )
        shared: dict[str, Any] = {"tokens": self.tokens, "candidates": candidates, "vectors": vectors}
        scoring: dict[str, Any] = shared | {"settings": self.settings.evaluate}
        for name, (variant, model, features) in models.items():
            modules = "flipdial.evaluation.evaluator", VARIANTS[variant].module
            shared[f"model {name}"] = model
            shared[f"evaluation {name}"] = self.stages.add(
                "evaluate", *modules, label=name, on_ray=True, model=model, **scoring, **features
            )
        if self._train:
            shared["evaluation baselines"] = self.stages.add(
                "evaluate", "flipdial.evaluation.baselines", task="stages:baselines", label="baselines", **scoring
            )
        title = absolute(self.data.path).name if self.data else "drawn scenes"
        self.stages.add(
            "report",
            "flipdial.evaluation.report",
            content=list(models),
            title=title,
            split=self.settings.evaluate.split,
            data=self.files(self._held_out),
            summary=summary,
            **shared,
        )
