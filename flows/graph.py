"""The stages from dialogues and images to models, scores and a report."""

from dataclasses import asdict, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from flipdial.config import Settings
from flipdial.data.folder import DataFolder
from flipdial.models.card import ModelCard
from flipdial.models.registry import VARIANTS
from flipdial.settings import FeatureSettings, ModelSettings, Recipe
from flipdial.storage import absolute
from flows.stages import Source, Stages
from tasks.fingerprints import FileFacts, code_fingerprint, fingerprint
from tasks.stage import KINDS, Stage
from tasks.store import Store, result_files

EXTRACTION = ("flipdial.data.encoders", "flipdial.data.shards")


class Graph:
    """Each stage is added when it is first asked for. Without `data`, scenes are drawn."""

    def __init__(self, data: DataFolder | None, settings: Settings, store: Store, facts: FileFacts) -> None:
        self.data, self.settings, self.store, self.facts, self.stages = data, settings, store, facts, Stages()
        self._scenes = None if data else self.stages.add("scenes", "flipdial.data.scenes", settings=settings.scenes)
        has_train = not data or data.find_dialogues("train")
        self._train = self._tokenize("train", dev=settings.dev) if has_train else None
        self.tokens = self._tokenize("val", train=self._train)

    def in_order(self) -> list[Stage]:
        return sorted(self.stages, key=lambda stage: KINDS.index(stage.kind))

    @property
    def train_split(self) -> Stage:
        if self.data:
            self.data.dialogues("train")  # the error, if there is none
        assert self._train
        return self._train

    @cached_property
    def vocabulary(self) -> Stage:
        return self.stages.add(
            "vocab", "flipdial.data.vocabulary", tokens=self.train_split, settings=self.settings.vocab
        )

    @cached_property
    def vectors(self) -> Stage:
        settings = self.settings.word2vec
        file = settings.file and self.facts.digest(Path(settings.file))
        tokens = self.tokens if file else self.train_split
        return self.stages.add("word2vec", "flipdial.data.word2vec", content=file, tokens=tokens, settings=settings)

    def add_model(self, name: str, variant: str, recipe: Recipe, tokens: Stage | None = None) -> Stage:
        """tokens: what it is trained on, if not the train split."""
        if self._precomputed or not recipe.model.image:  # then no encoder is used, and changing it retrains nothing
            recipe = replace(recipe, features=FeatureSettings())
        upstream = {section: asdict(getattr(self.settings, section)) for section in ("dev", "vocab", "word2vec")}
        return self.stages.add(
            "train",
            "flipdial.training.loop",
            VARIANTS[variant].module,
            label=name,
            on_ray=True,
            content=self._named_folders(recipe.model),
            context={"upstream": upstream},
            variant=variant,
            recipe=recipe,
            dev=self.settings.dev,
            precomputed_features=self._precomputed,
            tokens=tokens or self.train_split,
            vocabulary=self.vocabulary,
            vectors=self.vectors,
            **self.features(recipe),
        )

    def add_training(self, recipes: dict[str, tuple[str, Recipe]]) -> None:
        """recipes: each model's variant and settings, by the model's name."""
        models = {
            name: (variant, Source(self.add_model(name, variant, recipe)), self.features(recipe))
            for name, (variant, recipe) in recipes.items()
        }
        self._add_results(models, Source(self.vectors))

    def add_saved(self, folders: dict[str, Path]) -> None:
        """Evaluate saved models. S_w2v uses the first one's word vectors for all, so that they can be compared."""
        models = {}
        splits = ("val",) if self.settings.evaluate.split == "val" else ("train",)
        for name, folder in folders.items():
            card = ModelCard.load(folder)
            models[name] = (
                card.variant,
                self.saved(folder),
                self.features(card.recipe, card.precomputed_features, splits),
            )
        self._add_results(models, next(iter(models.values()))[1])

    def saved(self, model: Path) -> Source:
        return Source(model.absolute(), self._digests(model))

    def files(self, split: str) -> Source:
        """The data folder, as far as one split's dialogues and annotations go."""
        if self.data is None:
            assert self._scenes
            return Source(self._scenes)
        files = [self.data.dialogues(split), self.data.dense_annotations(split) if split == "val" else None]
        return Source(self.data.path, [file and self.facts.digest(file) for file in files])

    @cached_property
    def _precomputed(self) -> bool:
        return bool(self.data and self.data.has_precomputed_features())

    def _digests(self, folder: Path) -> list[str]:
        return [self.facts.digest(file) for file in result_files(folder) if file.is_file()]

    def _named_folders(self, settings: ModelSettings) -> list[list[str]]:
        """The content of the folders that a model's settings name, such as a pretrained base."""
        names = [getattr(settings, setting.name) for setting in fields(settings) if setting.metadata.get("path")]
        return [self._digests(Path(name)) for name in names if name and Path(name).is_dir()]

    def _tokenize(self, split: str, **arguments: Any) -> Stage:
        return self.stages.add(
            "tokenize",
            "flipdial.data.splits",
            task=f"tokenize_{split}",
            label=split,
            data=self.files(split),
            **arguments,
        )

    def _add_results(self, models: dict[str, tuple[str, Source, dict[str, Any]]], vectors: Source) -> None:
        candidates = self.stages.add(
            "candidates", "flipdial.data.candidates", tokens=self.tokens, settings=self.settings.candidates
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
                "evaluate", "flipdial.evaluation.baselines", task="baselines", label="baselines", **scoring
            )
        title = absolute(self.data.path).name if self.data else "drawn scenes"
        self.stages.add(
            "report",
            "flipdial.evaluation.report",
            content=list(models),
            title=title,
            split=self.settings.evaluate.split,
            data=self.files("val"),
            **shared,
        )

    def features(
        self, recipe: Recipe, precomputed: bool | None = None, splits: tuple[str, ...] = ("train", "val")
    ) -> dict[str, Any]:
        """The `features` argument of a model's stages, if it takes images. By default, the data's own if it has any."""
        precomputed = self._precomputed if precomputed is None else precomputed
        if not recipe.model.image:
            return {}
        label = "precomputed" if precomputed else f"{recipe.features.encoder} {recipe.features.image_size}px"
        if made := [stage for stage in self.stages if (stage.kind, stage.label) == ("features", label)]:
            return {"features": made[0]}

        # Keyed by the images and not by the dialogues about them, so that editing text extracts nothing.
        images = self.files("val")
        if self.data:
            wanted = {file: self.facts.image_ids(file) for file in map(self.data.dialogues, splits)}
            ids = sorted({image_id for ids in wanted.values() for image_id in ids})
            if precomputed:
                images = Source(self.data.path, fingerprint(ids, self.facts.digest(self.data.precomputed_features())))
            else:
                stamps = sorted(map(self.data.stamp, self.data.images(set(ids)).values()))
                images = Source(self.data.path, fingerprint(ids, stamps))
        if precomputed:
            stage = self.stages.add(
                "features",
                "flipdial.data.features",
                task="precomputed_features",
                label=label,
                data=images,
                splits=splits,
            )
        else:
            place = str(absolute(self.data.path)) if self.data else self.settings.scenes
            shards = self.store.shards(fingerprint(place, recipe.features, code_fingerprint(EXTRACTION)))
            stage = self.stages.add(
                "features",
                *EXTRACTION,
                label=label,
                on_ray=True,
                context={"shards": shards},
                data=images,
                splits=splits,
                settings=recipe.features,
            )
        return {"features": stage}
